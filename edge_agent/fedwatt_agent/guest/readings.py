"""What the platform tells of a device's state. None means that it cannot tell."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from fedwatt_agent.guest import termux

BUSY_SHARE, LOAD_WINDOW_S, FIRST_WINDOW_S = 0.5, 4.0, 0.5
# Other zones may be no temperatures at all: a Jetson's PMIC reports a constant.
_CHIP_ZONES = re.compile("cpu|gpu|soc|pkg|tj", re.IGNORECASE)
_MOBILE_INTERFACES = re.compile("ww|rmnet|ccmni|ppp")


@dataclass(frozen=True)
class Battery:
    is_charging: bool | None  # or at least plugged in
    temperature_c: float | None = None


def _text(path: Path) -> str:
    try:
        return path.read_text("ascii", "replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    return int(text) if re.fullmatch(r"-?\d+", text := _text(path)) else None


def _entries(folder: Path) -> list[Path]:
    with contextlib.suppress(OSError):  # Android denies much of sysfs
        return sorted(folder.iterdir())
    return []


def battery(root: Path) -> Battery | None:
    """None if there is none."""
    if termux.has(termux.BATTERY):
        reply = termux.ask(termux.BATTERY)
        plugged, degrees_c = reply.get("plugged"), reply.get("temperature")
        return Battery(
            plugged != "UNPLUGGED" if plugged else None, degrees_c if isinstance(degrees_c, int | float) else None
        )
    supplies = [supply for supply in _entries(root / "sys/class/power_supply") if _text(supply / "scope") != "Device"]
    own = [each for each in supplies if _text(each / "type") == "Battery" and _text(each / "present") != "0"]
    if not own:
        return None
    states = {_text(supply / "status") for supply in own}
    # A battery at its charge limit says "Not charging" or "Unknown".
    plugs = {_number(supply / "online") for supply in supplies if supply not in own} - {None}
    is_charging = "Discharging" not in states and (not plugs or any(plugs) or "Charging" in states)
    tenths_c = [value for supply in own if (value := _number(supply / "temp")) is not None]
    return Battery(is_charging, max(tenths_c) / 10 if tenths_c else None)


def chip_temperature_c(root: Path) -> float | None:
    zones = [zone for zone in _entries(root / "sys/class/thermal") if _CHIP_ZONES.search(_text(zone / "type"))]
    degrees_c = [value / 1000 for zone in zones if (value := _number(zone / "temp")) is not None]
    return max((value for value in degrees_c if 0 < value < 150), default=None)


def is_screen_on(root: Path) -> bool | None:
    screens = [each for each in _entries(root / "sys/class/drm") if _text(each / "status") == "connected"]
    if screens:
        return any(_text(each / "dpms") == "On" and _text(each / "enabled") != "disabled" for each in screens)
    lights = [*_entries(root / "sys/class/backlight"), root / "sys/class/leds/lcd-backlight"]
    levels = [
        level * (not _number(light / "bl_power"))
        for light in lights
        if (level := _number(light / "brightness")) is not None
    ]
    return any(levels) if levels else None


def is_metered(root: Path) -> bool | None:
    """Android does not tell Termux whether a Wi-Fi network is metered, so there any Wi-Fi counts as free."""
    if termux.has(termux.WIFI):
        state = termux.ask(termux.WIFI).get("supplicant_state")
        return state != "COMPLETED" if state else None
    routes = [line.split() for line in _text(root / "proc/net/route").splitlines()[1:]]
    defaults = [(int(route[6]), route[0]) for route in routes if len(route) > 7 and route[1] == route[7] == "00000000"]
    if not defaults:
        return None
    interface = min(defaults)[1]
    if _MOBILE_INTERFACES.match(interface) or "DEVTYPE=wwan" in _text(root / "sys/class/net" / interface / "uevent"):
        return True
    asked = (
        termux.output_of("env", "LC_ALL=C", "nmcli", "-g", "GENERAL.METERED", "device", "show", interface)
        if termux.has("nmcli")
        else ""
    )
    return asked.startswith("yes")


class Load:
    """Whether other programs keep the processor busy."""

    def __init__(self, root: Path) -> None:
        self._path = root / "proc/stat"
        self._last: tuple[float, float, float] | None = None
        self._is_busy: bool | None = None

    def is_busy(self) -> bool | None:
        if self._last is None and (first := self._sample()):
            self._last = first
            time.sleep(FIRST_WINDOW_S)
        now, last = self._sample(), self._last
        if now and last and (self._is_busy is None or now[0] - last[0] >= LOAD_WINDOW_S):
            self._is_busy, self._last = now[2] - last[2] > BUSY_SHARE * (now[1] - last[1]) > 0, now
        return self._is_busy

    def _sample(self) -> tuple[float, float, float] | None:
        """The time, the seconds of all cores, and those that other programs took."""
        if len(words := _text(self._path).split()) < 9:
            return None
        spent_s = [int(ticks) / os.sysconf("SC_CLK_TCK") for ticks in words[1:8]]
        return time.monotonic(), sum(spent_s), sum(spent_s) - sum(spent_s[3:5]) - time.process_time()
