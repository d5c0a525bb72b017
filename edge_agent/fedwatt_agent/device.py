"""What this device tells the coordinator about itself. Options override what it can find out."""

import contextlib
import os
import platform
from dataclasses import dataclass
from pathlib import Path

from fedwatt_power import default_profile, find_country, find_phone, read_profile
from fedwatt_power.android import this_phone
from fedwatt_power.model import Link
from fedwatt_power.sensors import Sensor, find_sensors
from fedwatt_wire.messages import Device, Power
from fedwatt_wire.schema import as_text


@dataclass(frozen=True)
class Description:
    """`notes` say what was mended or assumed for the watts."""

    device: Device
    sensors: list[Sensor]
    notes: tuple[str, ...]


def _board_name(root: Path) -> str:
    with contextlib.suppress(OSError):
        return (root / "proc/device-tree/model").read_text("utf-8", "replace")
    return f"{platform.system()} {platform.machine()}"


def describe_device(
    threads: int,
    model: str | None = None,
    country: str | None = None,
    power_profile: Path | None = None,
    link: Link = "wifi",
    use_sensors: bool = True,
    root: Path = Path("/"),
) -> Description:
    code = find_country(country).code if country else None
    profile = read_profile(power_profile) if power_profile else find_phone(model or "")
    # An agent that is told to be a phone is priced as that phone, whatever it runs on.
    sensors = find_sensors(root) if use_sensors and not profile else []
    own_name, own_profile = (None if model and profile else this_phone(root)) or (_board_name(root), None)
    profile = profile or own_profile
    notes = [f"measuring energy with {sensor.name}" for sensor in sensors]
    if profile:
        notes += profile.findings
    elif not sensors:
        notes.append("no power sensor, profile or known device model: the watts are those of a median phone")
    power = Power(**vars((profile or default_profile()).power(link)))
    memory_bytes = max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0)
    return Description(
        Device(as_text(" ".join((model or own_name).split())), code, threads, power, memory_bytes),
        sensors,
        tuple(notes),
    )
