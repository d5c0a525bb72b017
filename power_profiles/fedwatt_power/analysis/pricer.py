"""Prices the sessions of a log in batches, under the user's `Assumptions`.

It also counts what the log left unknown, so that the ledger can say so in its notes.

To price a session is to turn its seconds and bytes into joules and grams of CO2e. Here "the ledger" means the
report of `fedwatt-power ledger`, which sums those figures over a log, and not a run's table of sessions.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedwatt_common.spreadsheet import plain_name
from fedwatt_power import pricing
from fedwatt_power.analysis import log_columns
from fedwatt_power.analysis.intensity import Intensity
from fedwatt_power.analysis.log_columns import MEASURED, SETTINGS, TEXTS, USAGE
from fedwatt_power.analysis.tables import Hints, Table
from fedwatt_power.countries import CREDIT, country_of_zone, find_country, known_country
from fedwatt_power.devices.catalogue import default_profile, find_phone, name_key
from fedwatt_power.devices.machines import check_watts, machine_named, with_watts
from fedwatt_power.errors import PowerError
from fedwatt_power.model import BUSY_CORES, Link, Method, Profile, check_method
from fedwatt_wire.messages import Power
from fedwatt_wire.schema import SchemaError, from_json

_CELLULAR = re.compile(r"(^|_)(cell(ular)?|mobile|modem|lte|nr|[2-6]_?g)(_|$)")
_WIFI = re.compile(r"^$|wi_?fi|wlan")  # a blank link counts as Wi-Fi too, without a note
MAX_BUSY_CORES = 256  # more than this means that cpu_s has the wrong unit
MAX_LISTED = 10  # names in one note
# Formatted twice: first with the kind of machine that was assumed, and later with the list of device models.
_UNKNOWN_MODELS = "unknown or missing device models, priced as {}: {{}}; give --watts MODEL=W"
# What stands in for a column that a log lacks.
_BLANKS: dict[str, object] = dict.fromkeys((*TEXTS, "zone"), "")
_BLANKS |= dict.fromkeys((*USAGE, "cpu_s", "screen_s", "started_unix_s", *SETTINGS, *MEASURED), np.nan)
_DEFAULT_SETTINGS = {
    "network_nj_per_bit": pricing.NETWORK_NJ_PER_BIT,
    "server_core_w": pricing.SERVER_CORE_W,
    "server_pue": pricing.SERVER_PUE,
}
# The outcomes, in fedwatt's logs and those of other systems, of a session whose energy was not wasted.
USEFUL_OUTCOMES = frozenset(
    {"accepted", "aggregated", "complete", "completed", "delivered", "done", "finished", "ok", "scored", "unmasked"}
    | {"succeeded", "success", "successful", "true"}
)


@dataclass(frozen=True)
class Assumptions:
    """How to price a session log. The fields match the options of `fedwatt-power ledger`.

    A setting that is None comes from the log if the log states it, as fedwatt's own do, and otherwise is the default.
    `watts` and `profiles` are keyed by device model. They override a log's own watts and the catalogue, but not the
    log's measurements. `busy_cores` estimates the CPU time of a session that states none, as that many times its
    compute time. A session whose outcome is not among `useful_outcomes` counts as wasted.
    """

    method: Method | None = None
    network_nj_per_bit: float | None = None
    busy_cores: float = BUSY_CORES
    intensity: Intensity = field(default_factory=Intensity)
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    server_cpu_s: float | None = None
    server_core_w: float | None = None
    server_pue: float | None = None
    server_country: str | None = None
    useful_outcomes: Collection[str] = USEFUL_OUTCOMES
    watts: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.method is not None:
            check_method(self.method)
        if self.server_country:
            find_country(self.server_country)
        for watts in self.watts.values():
            check_watts(watts)


def listing(sessions: Counter[str]) -> str:
    """List the names that have the most sessions, each with its count, for a note."""
    listed = ", ".join(f"{name!r:.60} ({count:,})" for name, count in sessions.most_common(MAX_LISTED))
    return listed + (f" and {len(sessions) - MAX_LISTED:,} more" if len(sessions) > MAX_LISTED else "")


def _map_distinct(column: Any, function: Callable[[str], object]) -> Any:
    """Apply a function once for each distinct value. The result is categorical, which is quick to group by."""
    codes, values = pd.factorize(column)
    results, distinct = pd.factorize(pd.Series([function(value) for value in values], dtype=object))
    return pd.Categorical.from_codes(results[codes], pd.Index(distinct, dtype=object))


def _country_name(text: str) -> str:
    country = known_country(text)
    return country.name if country else text


class Pricer:
    """Iterates once over a log, and yields batches of sessions with the columns `pricing.PRICED`.

    Afterwards these attributes describe the whole log:

    - `counts`: how many sessions each note applies to, such as those with "no cpu_s" or those "outside series".
    - `server_usage`: for each batch, the `cpu_s` and `sessions` of each server. A log may join runs on several servers.
    """

    def __init__(self, log: Path, assumptions: Assumptions, hints: Hints) -> None:
        self._table = Table(log, partial(log_columns.recognise, with_times=bool(assumptions.intensity)), hints)
        self._assumptions = assumptions
        self._profiles = {name_key(name): profile for name, profile in assumptions.profiles.items()}
        self._watts = {name_key(name): watts for name, watts in assumptions.watts.items()}
        self.counts: Counter[str] = Counter()
        self.server_usage: list[pd.DataFrame] = []
        self._model_keys: set[str] = set()  # of every device model in the log
        # For each note about unknown links, models or countries: the number of sessions that have each unknown name.
        # The key is the note's text, with {} where those names will be listed.
        self._unknown: dict[str, Counter[str]] = defaultdict(Counter)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for batch in self._table:
            if len(batch):
                log_columns.check(self._table)
                batch = self._with_settings(self._without_gaps(batch))
                servers = batch.groupby(["server_core_w", "server_pue", "server_country"])["server_cpu_share_s"]
                self.server_usage.append(servers.agg(cpu_s="sum", sessions="size").reset_index())
                yield self._priced(batch)
        # Check the headers once more, as the loop skips that for batches that have no sessions.
        log_columns.check(self._table)

    def _without_gaps(self, batch: pd.DataFrame) -> pd.DataFrame:
        """Add the columns that the log lacks, fill the gaps in its usage, and give each value one spelling."""
        batch = batch.assign(**{name: blank for name, blank in _BLANKS.items() if name not in batch})
        self.counts.update({f"no {name}": batch[name].isna().sum() for name in (*USAGE, "cpu_s", "server_cpu_share_s")})
        batch = batch.fillna(dict.fromkeys((*USAGE, "screen_s"), 0.0))
        batch["cpu_s"] = batch["cpu_s"].fillna(batch["compute_s"] * self._assumptions.busy_cores)
        # The extra second keeps very short sessions from being refused for their rounding or overhead.
        is_impossible = batch["cpu_s"] > MAX_BUSY_CORES * (batch["compute_s"] + 1)
        if is_impossible.any():
            row = is_impossible.idxmax() + 1
            raise PowerError(f"{self._table.path}: row {row} has too many busy cores; check the unit of cpu_s")
        batch["imputed"] = batch["imputed"].str.lower().isin(["1", "1.0", "true"])
        batch["outcome"] = _map_distinct(batch["outcome"], lambda text: plain_name(text) or "unknown")
        implied = np.asarray(_map_distinct(batch["zone"], lambda zone: country_of_zone(zone) or ""))
        batch["country"] = _map_distinct(batch["country"].where(batch["country"] != "", implied), _country_name)
        return batch

    def _with_settings(self, batch: pd.DataFrame) -> pd.DataFrame:
        """Give each session the settings that price it: the assumptions, else the log's own, else the defaults."""
        assumed = self._assumptions
        # Count the sessions from an older fedwatt, which wrote the column from_series but no carbon_method.
        self.counts["no settings"] += batch.loc[batch["carbon_method"] == "", "from_series"].count()
        for name, default in _DEFAULT_SETTINGS.items():
            given = getattr(assumed, name)
            batch[name] = batch[name].fillna(default) if given is None else given
        batch["server_country"] = assumed.server_country or batch["server_country"]
        batch["carbon_method"] = assumed.method or batch["carbon_method"].str.lower().replace("", "android")
        self.counts["android method"] += (batch["carbon_method"] == "android").sum()
        return batch

    def _link(self, name: str, sessions: int) -> Link:
        """Tell from a link's name which radio it uses.

        An unknown link is priced as Wi-Fi, and its number of `sessions` is counted for the notes.
        """
        if _WIFI.search(plain_name(name)):
            return "wifi"
        if _CELLULAR.search(plain_name(name)):
            return "cellular"
        self._unknown["unknown links, priced as Wi-Fi: {}"][name] += sessions
        return "wifi"

    def _power(self, model: str, link: Link, stated: str, sessions: int) -> Power:
        """Return a device model's watts, from the first source that has them.

        The sources are the user's profiles, the JSON that a fedwatt log has `stated` in its column `power`, the
        catalogue of phones, and an estimate. The `sessions` of an estimated model are counted for the notes. The user's
        `watts` for the model then replace those of its CPU.
        """
        key = name_key(model)
        self._model_keys.add(key)
        if key not in self._profiles and stated.startswith("{"):
            try:
                power = from_json(stated, Power)
            except SchemaError:
                problem = f"the power of {model!r:.60} is damaged; remove that column"
                raise PowerError(f"{self._table.path}: {problem}") from None
        elif profile := self._profiles.get(key) or find_phone(model):
            power = profile.power(link)
        else:
            machine = machine_named(model)
            power = (machine or default_profile()).power(link)
            if key not in self._watts:
                self._unknown[_UNKNOWN_MODELS.format(machine.name if machine else "a median phone")][model] += sessions
        return with_watts(power, self._watts[key]) if key in self._watts else power

    def _intensities(self, batch: pd.DataFrame) -> Any:
        """Return an array of three rows: each session's g CO2e/kWh, and the low and the high end of its range.

        The figure comes from the user's series if that covers the session, else from the log's own column g_per_kwh,
        and otherwise is the country's yearly mean.
        """
        grid, times_s = np.empty((3, len(batch))), batch["started_unix_s"].to_numpy()
        # The log's own figure is exact, with one exception. If fedwatt stored it as the yearly mean (from_series is 0)
        # of an unknown country, it is the world's mean, and keeps the range of that.
        own_g_per_kwh, is_yearly = batch["g_per_kwh"].to_numpy(), (batch["from_series"] == 0).to_numpy()
        for (country, zone), rows in batch.groupby(["country", "zone"], observed=True).indices.items():
            found, is_covered = self._assumptions.intensity.at(country, times_s[rows], zone)
            self._note_zone(country, zone, len(rows))
            # `found.low` and `found.high` differ only where `found` is the world's mean.
            is_own = ~is_covered & ~np.isnan(own_g_per_kwh[rows])
            is_exact = is_own & ~(is_yearly[rows] & (found.low != found.high))
            grid[0, rows] = np.where(is_own, own_g_per_kwh[rows], found.g_per_kwh)
            grid[1, rows] = np.where(is_exact, own_g_per_kwh[rows], found.low)
            grid[2, rows] = np.where(is_exact, own_g_per_kwh[rows], found.high)
            self.counts.update({"outside series": np.count_nonzero(~is_covered), "own intensity": is_own.sum()})
            if not known_country(country) and (at_mean := int(np.count_nonzero(~is_covered & ~is_exact))):
                self._unknown["unknown or missing countries, priced at the world's mean: {}"][country] += at_mean
        return grid

    def _note_zone(self, country: str, zone: str, sessions: int) -> None:
        """Count sessions for a note, if the series does not have their own zone."""
        intensity = self._assumptions.intensity
        choices, zones = intensity.choices(country, zone), intensity.zones_in(country)
        if "own" in choices or not (choices or zones):
            return
        if "assumed" in choices:
            note = "sessions that name no zone, priced by their country's only zone in the series: {}"
        elif "country" in choices:
            note = "zones that the series lacks, priced by its figure for their country: {}"
        else:
            note = "missing zones, or zones that the series lacks, counted as outside it: {}"
        self._unknown[note][zone or f"none, in {country or 'no country'}"] += sessions

    def _priced(self, batch: pd.DataFrame) -> pd.DataFrame:
        """Price a batch, with one vectorised call for all the sessions that have the same watts and method."""
        grid, figures = self._intensities(batch), {name: np.empty(len(batch)) for name in pricing.PRICED}
        usage = {name: batch[name].to_numpy() for name in (*USAGE, "cpu_s", "screen_s", "sensor", "imputed", *MEASURED)}
        nj_per_bit = batch["network_nj_per_bit"].to_numpy()
        groups: dict[tuple[Power, Method], list[Any]] = defaultdict(list)
        devices = batch.groupby(["device_model", "link", "power", "carbon_method"])
        for (model, link, stated, method), rows in devices.indices.items():
            power = self._power(model, self._link(link, len(rows)), stated, len(rows))
            groups[power, check_method(method, f"{self._table.path}, column 'carbon_method': ")].append(rows)
        for (power, method), parts in groups.items():
            rows = np.concatenate(parts)
            work = {name: values[rows] for name, values in usage.items()}
            priced = pricing.price(work, power, pricing.Grid(*grid[:, rows]), method, nj_per_bit[rows])
            for name, values in priced.items():
                figures[name][rows] = values
        return batch[["device_model", "country", "outcome"]].assign(sessions=1, **figures)

    def notes(self, sessions: int) -> Iterator[str]:
        """Yield a line for each thing that was unknown or assumed, once all the log's `sessions` are priced."""
        assumed, counts = self._assumptions, self.counts
        for name in USAGE:
            if lacking := counts[f"no {name}"]:
                yield f"{lacking:,} of {sessions:,} sessions have no {name}: counted as 0"
        if counts["no cpu_s"] and counts["android method"]:
            yield f"{counts['no cpu_s']:,} sessions have no cpu_s: {assumed.busy_cores:g} busy cores assumed"
        if self._table.skipped_rows:
            yield f"rows skipped as totals, notes or headers: {self._table.skipped_rows:,}"
        if self._profiles and self._model_keys.isdisjoint(self._profiles):
            yield "none of the given profiles is named after a device model in the log"
        if unused := [name for name in assumed.watts if name_key(name) not in self._model_keys]:
            yield f"watts were given for {unused[0]!r}, which is no device model in the log"
        yield from (note.format(listing(names)) for note, names in self._unknown.items())
        if assumed.intensity and counts["outside series"]:
            instead = "their country's mean"
            if counts["own intensity"]:
                is_all = counts["own intensity"] >= counts["outside series"]
                instead = "the log's own g_per_kwh" if is_all else f"the log's own g_per_kwh, or else {instead},"
            yield f"{counts['outside series']:,} sessions lie outside the intensity series: {instead} is used"
        elif counts["own intensity"]:
            yield f"{counts['own intensity']:,} sessions are priced at the log's own g_per_kwh"
        if ignored := [header for header, column in self._table.headers.items() if header.strip() and not column]:
            yield f"columns not used: {', '.join(f'{header!r:.40}' for header in ignored[:40])}"
        if counts["no settings"] and None in (assumed.method, assumed.network_nj_per_bit):
            yield (
                "this fedwatt log does not state its run's method or network figure; if they were not the defaults, "
                "give --method and --network-nj-per-bit, or export it again"
            )
        if assumed.server_cpu_s is None and (lacking := counts["no server_cpu_share_s"]):
            part = "" if lacking == sessions else f" for {lacking:,} sessions"
            yield f"the server is not included{part}; give its CPU time with --server-cpu-s"
        yield f"yearly intensities are from {CREDIT}; charger loss is left out"
