"""Carbon intensity of electricity by country, from Our World in Data."""

import csv
import difflib
import functools
import re
import statistics
import unicodedata
from dataclasses import dataclass
from importlib.resources import files

from fedwatt_power.errors import PowerError
from fedwatt_power.pricing import Grid

CREDIT = "Our World in Data (CC BY 4.0)"
WORLD = "ZZ"


@dataclass(frozen=True)
class Country:
    code: str
    name: str
    g_per_kwh: float
    year: int


def _key(name: str) -> str:
    """Without case, accents, punctuation or a leading article."""
    plain = unicodedata.normalize("NFKD", name.casefold().replace("&", "and")).strip().removeprefix("the ")
    return re.sub(r"[\W_]", "", plain)


@functools.cache
def _by_spelling() -> dict[str, Country]:
    table: dict[str, Country] = {}
    for row in csv.DictReader(files(__package__).joinpath("data/countries.csv").read_text("utf-8").splitlines()):
        country = Country(row["code"], row["name"], float(row["g_per_kwh"]), int(row["year"]))
        table |= {
            _key(spelling): country for spelling in (row["code"], row["name"], *row["also"].split("|")) if spelling
        }
    return table


def known_country(name: str | None) -> Country | None:
    is_missing = not name or re.search(r"(?i)\bn[/.]a\b", name)  # unlike NA, which is Namibia
    return None if is_missing else _by_spelling().get(_key(name or ""))


def find_country(name: str) -> Country:
    """Look up an English name or an ISO 3166 code, in any case."""
    if country := known_country(name):
        return country
    nearest = difflib.get_close_matches(_key(name), _by_spelling(), n=1, cutoff=0.7)
    fix = f"did you mean {_by_spelling()[nearest[0]].name!r}?" if nearest else "give an ISO code such as FR"
    raise PowerError(f"no carbon intensity is known for the country {name!r}; {fix}")


@functools.lru_cache(maxsize=1024)
def grid_of(name: str | None) -> Grid:
    """An unknown country gets the world's mean, and a range from the cleanest tenth of countries to the dirtiest."""
    country = known_country(name)
    if country and country.code != WORLD:
        return Grid(country.g_per_kwh, country.g_per_kwh, country.g_per_kwh)
    low, *_, high = statistics.quantiles((each.g_per_kwh for each in set(_by_spelling().values())), n=10)
    return Grid(find_country(WORLD).g_per_kwh, low, high)
