"""What a device draws, and what that is in CO2e."""

from fedwatt_power.catalogue import DEFAULT_POWER, find_phone
from fedwatt_power.countries import Country, find_country
from fedwatt_power.errors import PowerError
from fedwatt_power.model import DevicePower
from fedwatt_power.profile import read_profile

__all__ = [
    "DEFAULT_POWER",
    "Country",
    "DevicePower",
    "PowerError",
    "find_country",
    "find_phone",
    "read_profile",
]
