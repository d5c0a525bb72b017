"""Finds the watts and the country of a device that cannot state them, such as a browser."""

import functools
from importlib.resources import files

from fedwatt_power import default_profile, find_phone
from fedwatt_power.countries import country_of_zone
from fedwatt_power.devices.machines import machine_named
from fedwatt_power.devices.standby import as_standby
from fedwatt_wire.messages import Device, UnpricedDevice

UNKNOWN_MODEL = "unknown phone"
# Former names that Chrome still reports, and that the database links to a zone with the same clock in another country.
_LINKED_ABROAD = {"Africa/Asmera": "ER", "America/Coral_Harbour": "CA", "Pacific/Ponape": "FM", "Pacific/Truk": "FM"}


def priced(device: Device | UnpricedDevice) -> Device:
    """Return a device with its watts. If it states none, they are its model's, or else imputed as for its kind."""
    return device if isinstance(device, Device) else _looked_up(device)


@functools.lru_cache(maxsize=4096)  # each device repeats its description at every check-in
def _looked_up(device: UnpricedDevice) -> Device:
    hardware = find_phone(device.model) or machine_named(device.model) or default_profile()
    country = device.country or country_of_zone(device.zone) or _countries_by_time_zone().get(device.time_zone or "")
    model, standby = device.model or UNKNOWN_MODEL, as_standby(hardware.standby)
    return Device(model, country, device.threads, hardware.power("wifi"), device.memory_bytes, device.zone, standby)


@functools.cache
def _countries_by_time_zone() -> dict[str, str]:
    """Return the country of each IANA time zone, also under its former names, which Chrome still reports."""

    def rows(name: str) -> list[list[str]]:
        lines = files("tzdata").joinpath(f"zoneinfo/{name}").read_text("utf-8").splitlines()
        return [line.split() for line in lines if line and not line.startswith("#")]

    countries = {zone: country for country, _, zone, *_ in rows("zone.tab")}
    links = (row[1:] for row in rows("tzdata.zi") if row[0] == "L")
    # A name with a row of its own comes first, as Europe/Oslo is also a link to Europe/Berlin.
    return {name: countries[target] for target, name in links if target in countries} | countries | _LINKED_ABROAD
