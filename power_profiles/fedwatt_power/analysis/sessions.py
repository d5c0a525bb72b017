"""A session log, from fedwatt or any other system, priced in joules and CO2e."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedwatt_power import pricing
from fedwatt_power.analysis import log_columns
from fedwatt_power.analysis.intensity import Intensity
from fedwatt_power.analysis.tables import Spelling, Table
from fedwatt_power.catalogue import default_profile, find_phone, name_key
from fedwatt_power.countries import CREDIT, find_country, grid_of, known_country
from fedwatt_power.errors import PowerError
from fedwatt_power.model import BUSY_CORES, DevicePower, Link, Method, Profile, check_method
from fedwatt_power.spreadsheet import plain_name

USEFUL_OUTCOMES = {
    "accepted",
    "aggregated",
    "complete",
    "completed",
    "done",
    "finished",
    "ok",
    "succeeded",
    "success",
    "successful",
    "true",
}
UNSETTLED_OUTCOMES = {"n_a", "na", "running", "unknown"}
_CELLULAR = re.compile(r"(^|_)(cell(ular)?|mobile|modem|lte|nr|[2-6]_?g)(_|$)")
_WIFI = re.compile(r"^$|wi_?fi|wlan")
MAX_BUSY_CORES = 256
_TEXTS = ("device_model", "country", "outcome", "link", "power", "sensor", "imputed")
_SUMS = ["sessions", "energy_j", "low_j", "high_j", "co2e_g", "low_g", "high_g", *(f"{b}_j" for b in pricing.BASES)]
_PARTS = {
    "client_compute": ["compute_j"],
    "upload": ["upload_j", "upload_network_j"],
    "download": ["download_j", "download_network_j"],
}
MAX_NAMED = 10


@dataclass(frozen=True)
class Assumptions:
    """`profiles` are by device model, and come before a log's own watts and the catalogue."""

    method: Method = "android"
    network_nj_per_bit: float = pricing.NETWORK_NJ_PER_BIT
    busy_cores: float = BUSY_CORES
    intensity: Intensity = field(default_factory=Intensity)
    profiles: Mapping[str, Profile] = field(default_factory=dict)
    server_cpu_s: float = 0.0
    server_core_w: float = pricing.SERVER_CORE_W
    server_pue: float = pricing.SERVER_PUE
    server_country: str | None = None
    useful_outcomes: Collection[str] = frozenset(USEFUL_OUTCOMES)

    def __post_init__(self) -> None:
        check_method(self.method)
        if self.server_country:
            find_country(self.server_country)


@dataclass(frozen=True)
class Ledger:
    """`total` and `by_phase` include the server. `notes` say what was assumed for lack of data."""

    total: "pd.Series[float]"
    by_phase: pd.DataFrame
    by_device: pd.DataFrame
    by_country: pd.DataFrame
    by_outcome: pd.DataFrame
    notes: list[str]


def _named(names: Counter[str]) -> str:
    listed = ", ".join(f"{name!r:.60} ({count:,})" for name, count in names.most_common(MAX_NAMED))
    return listed + (f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else "")


def _mapped(column: Any, function: Any) -> Any:
    """Apply a function once for each distinct value."""
    codes, values = pd.factorize(column)
    results, distinct = pd.factorize(pd.Series([function(value) for value in values], dtype=object))
    return pd.Categorical.from_codes(results[codes], pd.Index(distinct, dtype=object))


def _stated_power(text: str) -> DevicePower:
    """The watts that a fedwatt agent stated."""
    fields: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(text).items()}
    power = DevicePower(**fields)
    (_, _), (_, _), (_, _, _) = power.cpu_spread, power.radio_spread, power.paper_w or (1, 1, 1)
    watts = (*power.cpu_w, power.rx_w, power.tx_w, *power.cpu_spread, *power.radio_spread, *(power.paper_w or ()))
    if len(power.cpu_w) < 2 or not all(0 <= value <= 10_000 for value in watts):
        raise ValueError
    return power


class _Pricer:
    def __init__(self, table: Table, assumptions: Assumptions) -> None:
        self._table, self._assumptions = table, assumptions
        self._profiles = {name_key(name): profile for name, profile in assumptions.profiles.items()}
        self.gaps: Counter[str] = Counter()
        self.unknown_models: Counter[str] = Counter()
        self.unknown_links: Counter[str] = Counter()
        self.unknown_countries: Counter[str] = Counter()

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for batch in self._table:
            if len(batch):
                _check_columns(self._table)
                yield self._priced(self._filled(batch))
        _check_columns(self._table)

    def _filled(self, batch: pd.DataFrame) -> pd.DataFrame:
        batch = batch.assign(**{name: "" for name in _TEXTS if name not in batch})
        numbers = (
            *log_columns.AMOUNTS,
            "cpu_s",
            "started_unix_s",
            *(f"measured_{phase}_j" for phase in pricing.PHASES),
        )
        batch = batch.assign(**{name: np.nan for name in numbers if name not in batch})
        self.gaps.update({name: int(batch[name].isna().sum()) for name in (*log_columns.AMOUNTS, "cpu_s")})
        batch = batch.fillna(dict.fromkeys(log_columns.AMOUNTS, 0.0))
        batch["cpu_s"] = batch["cpu_s"].fillna(batch["compute_s"] * self._assumptions.busy_cores)
        if (excess := batch["cpu_s"] > MAX_BUSY_CORES * (batch["compute_s"] + 1)).any():
            raise PowerError(
                f"{self._table.path}: row {excess.idxmax() + 1} has too many busy cores; check the unit of cpu_s"
            )
        batch["imputed"] = np.asarray(
            _mapped(batch["imputed"], lambda text: text.lower() in ("1", "1.0", "true")), bool
        )
        batch["outcome"] = _mapped(batch["outcome"], lambda text: plain_name(text) or "unknown")
        batch["country"] = _mapped(
            batch["country"], lambda text: known.name if (known := known_country(text)) else text
        )
        return batch

    def _power(self, model: str, link_name: str, stated: str, count: int) -> DevicePower:
        is_wifi = bool(_WIFI.search(plain_name(link_name)))
        link: Link = "cellular" if not is_wifi and _CELLULAR.search(plain_name(link_name)) else "wifi"
        if link == "wifi" and not is_wifi:
            self.unknown_links[link_name] += count
        if profile := self._profiles.get(name_key(model)):
            self.gaps["own profile"] += count
            return profile.power(link)
        if stated.startswith("{"):
            try:
                return _stated_power(stated)
            except (ValueError, TypeError, AttributeError, RecursionError):
                raise PowerError(
                    f"{self._table.path}: the power of {model!r:.60} is damaged; remove that column"
                ) from None
        if (profile := find_phone(model)) is None:
            self.unknown_models[model] += count
        return (profile or default_profile()).power(link)

    def _grid(self, batch: pd.DataFrame) -> Any:
        grid, times_s = np.empty((3, len(batch))), batch["started_unix_s"].to_numpy()
        for country, rows in batch.groupby("country", observed=True).indices.items():
            found, covered = self._assumptions.intensity.at(str(country), times_s[rows])
            grid[0, rows], grid[1, rows], grid[2, rows] = found.g_per_kwh, found.low, found.high
            self.gaps["series"] += int((~covered).sum())
            if not known_country(str(country)):
                self.unknown_countries += {str(country): int((~covered).sum())}
        return grid

    def _priced(self, batch: pd.DataFrame) -> pd.DataFrame:
        grid, figures = self._grid(batch), {name: np.empty(len(batch)) for name in pricing.PRICED}
        work = {name: batch[name].to_numpy() for name in batch if name not in _TEXTS[:5]}
        groups: dict[DevicePower, list[Any]] = {}
        keys: Any = batch.groupby(["device_model", "link", "power"]).indices
        for (model, link, stated), rows in keys.items():
            groups.setdefault(self._power(model, link, stated, len(rows)), []).append(rows)
        for power, parts in groups.items():
            rows = np.concatenate(parts)
            some = {str(name): values[rows] for name, values in work.items()}
            priced = pricing.price(
                some,
                power,
                pricing.Grid(*grid[:, rows]),
                self._assumptions.method,
                self._assumptions.network_nj_per_bit,
            )
            for name, values in priced.items():
                figures[name][rows] = values
        return batch[["device_model", "country", "outcome"]].assign(sessions=1, **figures)

    def notes(self, sessions: int) -> Iterator[str]:
        for name in log_columns.AMOUNTS:
            if self.gaps[name]:
                yield f"{self.gaps[name]:,} of {sessions:,} sessions have no {name}: counted as 0"
        if self.gaps["cpu_s"] and self._assumptions.method == "android":
            yield f"{self.gaps['cpu_s']:,} sessions have no cpu_s: {self._assumptions.busy_cores:g} busy cores assumed"
        if self._table.skipped_rows:
            yield f"rows skipped as totals, notes or headers: {self._table.skipped_rows:,}"
        if self._profiles and not self.gaps["own profile"]:
            yield "none of the given profiles is named after a device model in the log"
        if self.unknown_links:
            yield f"unknown links, priced as Wi-Fi: {_named(self.unknown_links)}"
        if self.unknown_models:
            yield f"unknown or missing device models, priced as a median phone: {_named(self.unknown_models)}"
        if self.unknown_countries:
            yield f"unknown or missing countries, priced at the world's mean: {_named(self.unknown_countries)}"
        if self._assumptions.intensity and self.gaps["series"]:
            yield f"{self.gaps['series']:,} sessions lie outside the intensity series: their country's mean is used"
        if ignored := [header for header, column in self._table.headers.items() if header.strip() and not column]:
            yield f"columns not used: {', '.join(f'{header!r:.40}' for header in ignored[:40])}"
        if not self._assumptions.server_cpu_s:
            yield "the server is not included; give its CPU time"
        yield f"yearly intensities are from {CREDIT}; charger loss is left out"


def _check_columns(table: Table) -> None:
    given = {column.name for column in table.headers.values() if column}
    for header, column in table.headers.items():
        is_open = column is None or (column.name.endswith("_bytes") and column.rank >= 0)
        if is_open and (doubt := log_columns.doubt_about(header, plain_name(header), given)):
            raise PowerError(
                f"{table.path}: the column {header!r} {doubt}; rename it, or give "
                f"--column NAME={header} with a NAME such as compute_s, upload_ms or download_mb"
            )
    if "compute_s" not in given:
        raise PowerError(
            f"{table.path}: no compute_s among its columns ({table.listing}); name it with --column compute_s=HEADER"
        )


def _open(log: str | os.PathLike[str], assumptions: Assumptions, spelling: Spelling | None) -> tuple[Table, _Pricer]:
    recognise = partial(log_columns.recognise, with_times=bool(assumptions.intensity))
    table = Table(Path(log), recognise, spelling or Spelling())
    return table, _Pricer(table, assumptions)


def priced_sessions(
    log: str | os.PathLike[str], assumptions: Assumptions | None = None, spelling: Spelling | None = None
) -> pd.DataFrame:
    """One row for each session. Unlike `ledger`, it holds them all in memory."""
    return pd.concat([pd.DataFrame(), *_open(log, assumptions or Assumptions(), spelling)[1]])


def ledger(
    log: str | os.PathLike[str], assumptions: Assumptions | None = None, spelling: Spelling | None = None
) -> Ledger:
    """Price a log in CSV, JSON Lines or Parquet. It is read in batches, so memory does not grow with its length."""
    assumptions = assumptions or Assumptions()
    table, pricer = _open(log, assumptions, spelling)
    sums = {key: pd.DataFrame(columns=_SUMS, dtype=float) for key in ("device_model", "country", "outcome")}
    phases = pd.DataFrame(0.0, [*_PARTS, "server"], ["energy_j", "network_j", "co2e_g"])
    for priced in pricer:
        for key in sums:
            part = priced.groupby(key, observed=True)[_SUMS].sum()
            sums[key] = sums[key].add(part.set_axis(part.index.astype(object)), fill_value=0)
        for name, (own, *network) in _PARTS.items():
            energy_j = priced[[own, *network]].to_numpy().sum(1)
            phases.loc[name] += [
                energy_j.sum(),
                priced[network].to_numpy().sum(),
                pricing.co2e_g(energy_j, priced["g_per_kwh"]).sum(),
            ]
    total = sums["outcome"].sum()
    if not total["sessions"]:
        raise PowerError(f"{table.path}: it has no sessions; give a log with one row for each")
    if assumptions.intensity and pricer.gaps["series"] == total["sessions"]:
        raise PowerError(
            f"{table.path}: the intensity series covers no session; "
            "check its countries, and that the log has a start_time column"
        )

    server_j = pricing.server_energy_j(assumptions.server_cpu_s, assumptions.server_core_w, assumptions.server_pue)
    grid = grid_of(assumptions.server_country)
    phases.loc["server"] = [server_j, 0, pricing.co2e_g(server_j, grid.g_per_kwh)]
    total[["energy_j", "low_j", "high_j"]] += server_j
    total[["co2e_g", "low_g", "high_g"]] += pricing.co2e_g(server_j, np.array([grid.g_per_kwh, grid.low, grid.high]))
    by_device, by_country, by_outcome = (
        frame.astype({"sessions": int}).rename_axis(key).sort_values("co2e_g", ascending=False, kind="stable")
        for key, frame in sums.items()
    )
    by_outcome["wasted"] = ~by_outcome.index.isin({*map(plain_name, assumptions.useful_outcomes), *UNSETTLED_OUTCOMES})
    total["wasted_j"], total["wasted_g"] = by_outcome.loc[by_outcome["wasted"], ["energy_j", "co2e_g"]].sum()
    by_country["g_per_kwh"] = by_country["co2e_g"] / by_country["energy_j"] * pricing.J_PER_KWH
    by_country["year"] = pd.array(
        [known.year if (known := known_country(name)) else None for name in by_country.index], "Int64"
    )
    notes = list(pricer.notes(int(total["sessions"])))
    if wasted := by_outcome.loc[by_outcome["wasted"], "sessions"].to_dict():
        notes.insert(0, f"counted as wasted: {_named(Counter(wasted))}")
    return Ledger(total, phases.rename_axis("phase"), by_device, by_country, by_outcome, notes)
