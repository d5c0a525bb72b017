"""What a device draws, and what that is in CO2e. `fedwatt_power.analysis` has the parts that need pandas."""

from fedwatt_power.catalogue import default_profile, find_phone, read_profile
from fedwatt_power.countries import Country, find_country
from fedwatt_power.errors import PowerError
from fedwatt_power.model import DevicePower, Profile

__all__ = [
    "Country",
    "DevicePower",
    "PowerError",
    "Profile",
    "default_profile",
    "find_country",
    "find_phone",
    "read_profile",
]
