def lay_out(root, files):
    """Write a stand-in for sysfs. A file appears whole, as an agent may be reading."""
    for name, text in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "draft").write_text(f"{text}\n")
        (root / "draft").replace(path)
    return root


BATTERY, MAINS = "sys/class/power_supply/BAT0", "sys/class/power_supply/AC"
SCREEN, ZONE = "sys/class/drm/card0-eDP-1", "sys/class/thermal/thermal_zone0"


def routes(interface):
    return f"Iface Destination Gateway Flags RefCnt Use Metric Mask\n{interface} 00000000 0100000A 3 0 0 600 00000000 0"


RESTING_LAPTOP = {
    f"{BATTERY}/type": "Battery",
    f"{BATTERY}/status": "Charging",
    f"{BATTERY}/temp": 300,
    f"{MAINS}/type": "Mains",
    f"{MAINS}/online": 1,
    f"{SCREEN}/status": "connected",
    f"{SCREEN}/dpms": "Off",
    f"{ZONE}/type": "x86_pkg_temp",
    f"{ZONE}/temp": 50_000,
    "sys/class/thermal/thermal_zone1/type": "PMIC-Die",
    "sys/class/thermal/thermal_zone1/temp": 100_000,
    "proc/net/route": routes("wlan9"),
}
