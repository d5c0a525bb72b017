"""What this device tells the coordinator about itself. Options override what it can find out."""

import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from fedwatt_agent.device.location import checked_zone, country_code, location_notes
from fedwatt_power import default_profile, find_phone, read_profile
from fedwatt_power.devices.android import this_phone
from fedwatt_power.devices.boards import find_board
from fedwatt_power.devices.machines import BOARD, board_model, machine_named, this_machine, with_watts
from fedwatt_power.devices.standby import as_standby, with_owners_figures
from fedwatt_power.model import Link, Part, Profile
from fedwatt_power.sensors import Sensor, find_sensors
from fedwatt_wire.messages import Device, Power
from fedwatt_wire.schema import as_text


@dataclass(frozen=True)
class Description:
    """A device as the coordinator sees it, and the power sensors that measure its sessions.

    `energy_source` and `standby_source` tell the owner where the joules come from. `notes` are for the log: those
    sentences again, and any corrections that were made to the power profile.
    """

    device: Device
    sensors: list[Sensor]
    notes: tuple[str, ...]
    energy_source: str = ""
    standby_source: str = ""


def describe_device(
    threads: int,
    model: str | None = None,
    country: str | None = None,
    power_profile: Path | None = None,
    link: Link = "wifi",
    use_sensors: bool = True,
    root: Path = Path("/"),
    watts: float | None = None,
    *,
    zone: str | None = None,
    standby_watts: float | None = None,
) -> Description:
    """Find out what this machine is and how much power it draws. `root` is where sysfs is mounted.

    `model` and `power_profile` are the owner's, and override what is detected. `link` is the kind of radio whose watts
    count. `watts` is the owner's figure for the machine while it trains, and takes precedence over sensors and power
    profiles. `standby_watts` is the owner's figure for it while it is idle.
    """
    zone = checked_zone(zone)
    code = country_code(country, zone)
    named = read_profile(power_profile) if power_profile else find_phone(model or "")
    # A profile that the owner gives or names is used even where the machine has sensors or a profile of its own. A
    # name whose watts are only imputed, such as a board's, gives way to both.
    chosen = named if power_profile or _is_from_profile(named) else None
    sensors = find_sensors(root) if use_sensors and not chosen and watts is None else []
    # `phone` is this Android phone's name and profile. It is None on other machines, or if the owner gave both.
    phone = None if model and chosen else this_phone(root)
    own_name, own_profile = phone or (board_model(root) or f"{platform.system()} {platform.machine()}", None)
    profile = chosen or (own_profile if _is_from_profile(own_profile) else named or own_profile)

    # Use the best watts that there are: the device's own profile, else those of a like phone, board or machine.
    if profile and _is_from_profile(profile):
        power, standby, source = profile.power(link), profile.standby, "energy comes from its power profile"
    elif phone or (profile and not find_board(model or "")):
        profile = profile or default_profile()
        is_median = profile.cpu == default_profile().cpu
        source = _imputed_as("a median phone" if is_median else "a similar phone", "--power-profile")
        power, standby = profile.power(link), profile.standby
    else:
        power, standby, source = _machine_estimate(model or "", own_name, link, root)
    if watts is not None:
        power, source = with_watts(power, watts), f"training is priced at the {watts:g} W of --watts"
    elif sensors:
        source = f"measuring energy with {' and '.join(sensor.name for sensor in sensors)}"

    standby = with_owners_figures(standby, standby_watts, watts)

    name = as_text(" ".join((model or own_name).split()))
    memory_bytes = max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 0)
    device = Device(name, code, threads, power, memory_bytes, zone, as_standby(standby))
    standby_source = _standby_source(standby)
    notes = source, standby_source, *location_notes(code, zone), *(profile.findings if profile else ())
    return Description(device, sensors, notes, source, standby_source)


def _is_from_profile(profile: Profile | None) -> bool:
    """Tell whether a CPU's figures come from its own power profile, and were not imputed."""
    return profile is not None and profile.cpu.basis == "profile"


def _machine_estimate(model: str, own_name: str, link: Link, root: Path) -> tuple[Power, Part[float], str]:
    """Return the watts and standby watts of a machine that is no phone, and a sentence on their source.

    They are those of a known board, by the owner's name for it or else its own, or failing that of its kind.
    """
    name = model if find_board(model) else own_name
    board, profile, kind = find_board(name), find_phone(name), machine_named(model)
    if board and profile and (name == model or kind in (None, BOARD)):
        typical = f"a single-board computer like it: {board.cpu.origin}"
        return profile.power(link), profile.standby, _imputed_as(typical, "--watts")
    machine = kind or this_machine(root)
    return machine.power(link), machine.standby, _imputed_as(f"{machine}, without any GPU", "--watts")


def _standby_source(standby: Part[float]) -> str:
    stated = f"standby power is {standby.watts:.3g} W"
    if standby.basis == "profile":
        return f"{stated}, from {standby.origin}"
    low, high = standby.spread
    return (
        f"{stated} (likely x{low:.2g} to x{high:.2g}), imputed from {standby.origin}; give --standby-watts for its own"
    )


def _imputed_as(typical: str, option: str) -> str:
    return f"no power sensor or usable profile: its watts are imputed, as those of {typical}; give {option} for its own"


def release() -> str:
    """Return fedwatt's release, or "" for a copy that was never installed, such as one inside an app."""
    try:
        return metadata.version("fedwatt")
    except metadata.PackageNotFoundError:
        return ""
