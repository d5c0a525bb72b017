PHONE = {
    "cpu.clusters.cores": [2, 2],
    "cpu.suspend": 4,
    "cpu.idle": 6,
    "cpu.active": 20,
    "cpu.cluster_power.cluster0": 2,
    "cpu.cluster_power.cluster1": 10,
    "cpu.core_speeds.cluster0": [300000, 1800000],
    "cpu.core_speeds.cluster1": [800000, 2800000],
    "cpu.core_power.cluster0": [5, 50],
    "cpu.core_power.cluster1": [40, 200],
    "wifi.controller.idle": 1,
    "wifi.controller.rx": 100,
    "wifi.controller.tx": 300,
    "wifi.controller.voltage": 4000,
    "wifi.active": 50,
}


def as_xml(keys):
    parts = [
        f'<array name="{key}">{"".join(f"<value>{v}</value>" for v in value)}</array>'
        if isinstance(value, list)
        else f'<item name="{key}"> {value} <!-- mA --></item>'
        for key, value in keys.items()
        if value is not None
    ]
    return f'<device name="Android">{"".join(parts)}</device>'
