"""Watts from an Android 9+ power profile, by Android's own accounting."""

import os
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from fedwatt_power.catalogue import DEFAULT_POWER
from fedwatt_power.model import DevicePower
from fedwatt_power.profile_xml import Values, read_values

BATTERY_V = 3.8
CORE_MA = (1, 3000)
OVERHEAD_MA = (0, 1000)
WIFI_MA = (10, 2000)
WIFI_V = (2.5, 5.0)
MAX_CORES = 64
# Vendors copy tables from Android's unit tests, and stretch them between the same two ends.
_SAMPLE_ENDS_MA = ([10, 30], [25, 60])


class _UnusableError(Exception):
    pass


@dataclass(frozen=True, order=True)
class _Cluster:
    top_khz: float
    core_ma: float
    own_ma: float
    cores: int


def _within(value: float, limits: tuple[float, float]) -> bool:
    return limits[0] <= value <= limits[1]


def _overhead_ma(values: Values, key: str) -> float:
    current_ma, *rest = values.get(key, [0.0])
    if rest:  # in the oldest dialect, cpu.active is a table of core currents
        return 0.0
    if not _within(current_ma, OVERHEAD_MA):
        raise _UnusableError(f"{key} is not a plausible current")
    return current_ma


def _cluster(values: Values, number: int, index: int, findings: list[str]) -> _Cluster:
    key = f"cpu.core_power.cluster{number}"
    currents_ma, speeds_khz = values[key], values.get(f"cpu.core_speeds.cluster{number}", [])
    if sorted((currents_ma[0], currents_ma[-1])) in _SAMPLE_ENDS_MA or len(currents_ma) == 1:
        raise _UnusableError(f"{key} holds placeholders")
    if not speeds_khz or not all(value >= 0 for value in currents_ma + speeds_khz):
        raise _UnusableError(f"{key} lacks its speeds, or holds something that is not a current")
    top_khz = max(speed / 10 if speed > 6e6 else speed for speed in speeds_khz)
    # The fastest step is at the costlier end, whichever way the vendor ordered the two arrays.
    core_ma = max(currents_ma[0], currents_ma[-1])
    if not _within(core_ma, CORE_MA):
        raise _UnusableError(f"{key} has an implausible {core_ma:g} mA a core")
    counts = values.get("cpu.clusters.cores", [])
    if index < len(counts) and _within(counts[index], (1, MAX_CORES)):
        cores = int(counts[index])
    else:
        cores = 4
        findings.append(f"cluster {index} has no core count: 4 assumed")
    return _Cluster(top_khz, core_ma, _overhead_ma(values, f"cpu.cluster_power.cluster{number}"), cores)


def _cpu_w(values: Values, findings: list[str]) -> tuple[float, ...]:
    numbers = [number for number in range(16) if f"cpu.core_power.cluster{number}" in values]
    if not numbers:
        raise _UnusableError("no cpu.core_power tables, which profiles have since Android 9")
    steps_ma = []
    for cluster in sorted((_cluster(values, n, i, findings) for i, n in enumerate(numbers)), reverse=True):
        steps_ma += [cluster.own_ma + cluster.core_ma] + [cluster.core_ma] * (cluster.cores - 1)
    steps_ma[0] += _overhead_ma(values, "cpu.active")
    awake_ma = _overhead_ma(values, "cpu.suspend") + _overhead_ma(values, "cpu.idle")
    awake_w = awake_ma * BATTERY_V / 1000 or DEFAULT_POWER.cpu_w[0]
    return tuple(round(w, 6) for w in accumulate((ma * BATTERY_V / 1000 for ma in steps_ma), initial=awake_w))


def _wifi_w(values: Values, findings: list[str]) -> tuple[float, float]:
    def item(key: str) -> float:
        return values.get(f"wifi.{key}", [0.0])[-1]

    rx_ma, tx_ma = item("controller.rx"), item("controller.tx")
    if item("controller.idle") > 0 and _within(rx_ma, WIFI_MA) and _within(tx_ma, WIFI_MA):
        stated = item("controller.voltage")
        volts = stated if stated < 10 else stated / 1000
        if not _within(volts, WIFI_V):
            findings.append(f"wifi.controller.voltage is {stated:g}: {BATTERY_V} V assumed")
            volts = BATTERY_V
        return round(rx_ma * volts / 1000, 6), round(tx_ma * volts / 1000, 6)
    if not _within(item("active"), WIFI_MA):
        raise _UnusableError("neither wifi.controller.* nor wifi.active holds a plausible current")
    active_w = round((item("active") + _overhead_ma(values, "wifi.on")) * BATTERY_V / 1000, 6)
    return active_w, active_w


def read_profile(path: str | os.PathLike[str]) -> DevicePower:
    """A part of the file that is unusable gets the default's figures, labelled "imputed" and explained."""
    values = read_values(Path(path))
    findings: list[str] = []
    cpu_w = wifi_w = None
    try:
        cpu_w = _cpu_w(values, findings)
    except _UnusableError as cause:
        findings.append(f"{cause}: the CPU figures are those of a median phone")
    try:
        wifi_w = _wifi_w(values, findings)
    except _UnusableError as cause:
        findings.append(f"{cause}: the Wi-Fi figures are those of a median phone")
    return DevicePower(
        cpu_w or DEFAULT_POWER.cpu_w,
        *(wifi_w or (DEFAULT_POWER.wifi_rx_w, DEFAULT_POWER.wifi_tx_w)),
        cpu_basis="profile" if cpu_w else "imputed",
        wifi_basis="profile" if wifi_w else "imputed",
        findings=tuple(findings),
    )
