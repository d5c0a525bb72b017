"""Recognises the columns of a session log, under the names and units that fedwatt and other systems give them."""

import re
from collections.abc import Container

from fedwatt_common.spreadsheet import plain_name
from fedwatt_power.analysis.tables import Column, Table
from fedwatt_power.errors import PowerError
from fedwatt_power.pricing import PHASES

# The size of each unit that a header may state, in seconds and in bytes.
_SECONDS = {"s": 1, "sec": 1, "secs": 1, "seconds": 1, "ms": 1e-3, "min": 60, "minutes": 60, "h": 3600, "hours": 3600}
_BYTES = {"bytes": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# Each table maps the words that a header may use to our own.
_TRANSFERS = dict.fromkeys(["download", "downloaded", "down", "downlink"], "download")
_TRANSFERS |= dict.fromkeys(["upload", "uploaded", "up", "uplink"], "upload")
_TIMED = _TRANSFERS | dict.fromkeys(["compute", "train", "training", "processing"], "compute") | {"cpu": "cpu"}
_SYNONYMS = dict.fromkeys(["model", "phone", "phone_model", "device"], "device_model")
_SYNONYMS |= {"country_code": "country", "country_name": "country", "network_type": "link"}
_SYNONYMS |= {"status": "outcome", "result": "outcome"}
_START_TIME = re.compile("start(ed)?|start_time|started_at|started_unix_s|time|timestamp|datetime|date")
_ZONES = ("zone", "zone_id", "zone_key")  # headers for a zone of the electricity grid, the preferred one first

# Our names for the columns of a log: `USAGE`, `MEASURED` and `SETTINGS` hold numbers, and `TEXTS` hold text.
USAGE = ("download_s", "compute_s", "upload_s", "download_bytes", "upload_bytes")
MEASURED = tuple(f"measured_{phase}_j" for phase in PHASES)
# The numbers with which fedwatt priced a log that it wrote.
SETTINGS = ("g_per_kwh", "from_series", "network_nj_per_bit", "server_cpu_share_s", "server_core_w", "server_pue")
TEXTS = ("device_model", "country", "outcome", "link", "power", "sensor", "imputed", "carbon_method", "server_country")


def recognise(name: str, with_times: bool) -> Column | None:
    """Return the column that a header stands for, or None. `name` is the header in snake case.

    Start times are recognised only if `with_times`, as they serve only to look up a carbon intensity series.
    If two headers stand for one column, that with the lower `rank` is read.
    """
    if name in SETTINGS or name in MEASURED or name == "screen_s":
        return Column(name, "amount")
    if _SYNONYMS.get(name, name) in TEXTS:
        # "device" may hold an id, so any other header for the model comes first.
        return Column(_SYNONYMS.get(name, name), "text", rank=1 if name == "device" else 0)
    if name in _ZONES:
        return Column("zone", "text", rank=_ZONES.index(name))
    if with_times and _START_TIME.fullmatch(name):
        return Column("started_unix_s", "time")
    # What is left is a phase and a unit, in either order: upload_time_ms, or bytes_up.
    words = [word for word in name.split("_") if word not in ("time", "duration", "size", "in")]
    for phase, unit in (words, words[::-1]) if len(words) == 2 else ():
        if phase in _TIMED and unit in _SECONDS:
            return Column(f"{_TIMED[phase]}_s", "amount", _SECONDS[unit])
        if phase in _TRANSFERS and unit in _BYTES:
            return Column(f"{_TRANSFERS[phase]}_bytes", "count" if unit == "bytes" else "amount", _BYTES[unit])
    return None


def _unit_problem(header: str, given: Container[str]) -> str | None:
    """Say why a header's unit is unclear, or return None.

    `given` has our names of the columns that were recognised. A header with no unit, such as upload_time, is harmless
    if another column gives the same quantity.
    """
    if re.search(r"(?<![A-Za-z])[KMG]b(?![A-Za-z])", header):
        return "may be in bits or bytes"
    name = plain_name(header)
    # A header of one word, such as "upload", is taken for the time of that phase.
    phase, _, quantity = name.rpartition("_") if "_" in name else (name, "", "time")
    lacks_bytes = quantity == "size" and phase in _TRANSFERS and f"{_TRANSFERS[phase]}_bytes" not in given
    lacks_seconds = quantity in ("time", "duration") and phase in _TIMED and f"{_TIMED[phase]}_s" not in given
    return "has no unit" if (lacks_bytes or lacks_seconds) and name != "cpu" else None  # "cpu" may name the processor


def check(table: Table) -> None:
    """Refuse a log that has no compute time, or has a column whose unit is unclear.

    Only the headers that have been read so far are checked. Later lines of a JSON Lines file may bring more.
    """
    given = {column.name for column in table.headers.values() if column}
    for header, column in table.headers.items():
        # Check headers that were not recognised, and recognised sizes too, as "Mb" may mean megabits.
        # A size with a negative rank is trusted: the user chose its header, or that is exactly our name.
        is_unconfirmed = column is None or (column.name.endswith("_bytes") and column.rank >= 0)
        if is_unconfirmed and (problem := _unit_problem(header, given)):
            raise PowerError(
                f"{table.path}: the column {header!r} {problem}; rename it, or give "
                f"--column NAME={header} with a NAME such as compute_s, upload_ms or download_mb"
            )
    if "compute_s" not in given:
        raise PowerError(
            f"{table.path}: no compute_s among its columns ({table.listing}); name it with --column compute_s=HEADER"
        )
