"""Carbon intensity of electricity by country, from Our World in Data."""

import csv
import difflib
import functools
from dataclasses import dataclass
from importlib.resources import files

from fedwatt_power.errors import PowerError

CREDIT = "Our World in Data (CC BY 4.0)"


@dataclass(frozen=True)
class Country:
    code: str
    name: str
    g_per_kwh: float
    year: int


@functools.cache
def _by_spelling() -> dict[str, Country]:
    table = {}
    for row in csv.DictReader(files(__package__).joinpath("data/countries.csv").read_text("utf-8").splitlines()):
        country = Country(row["code"], row["name"], float(row["g_per_kwh"]), int(row["year"]))
        for spelling in (row["code"], row["name"], *row["also"].split("|")):
            table[spelling.casefold()] = country
    table.pop("", None)
    return table


def find_country(name: str) -> Country:
    """Look up an English name or an ISO 3166 code, in any case."""
    spelling = " ".join(name.split()).casefold()
    if spelling in _by_spelling():
        return _by_spelling()[spelling]
    nearest = difflib.get_close_matches(spelling, _by_spelling(), n=1, cutoff=0.7)
    fix = f"did you mean {_by_spelling()[nearest[0]].name!r}?" if nearest else "give an ISO code such as FR"
    raise PowerError(f"no carbon intensity is known for the country {name!r}; {fix}")


def grid_of(code: str | None) -> Country:
    """The country with this code, or the world average."""
    return _by_spelling().get((code or "").casefold()) or _by_spelling()["world"]
