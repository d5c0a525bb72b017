"""Carbon intensity over time, from the user's files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedwatt_power.analysis.tables import Column, Spelling, Table
from fedwatt_power.countries import find_country, grid_of, known_country
from fedwatt_power.errors import PowerError
from fedwatt_power.pricing import Grid

MIN_PEAK_G_PER_KWH, MAX_G_PER_KWH = 2, 5000
MAX_SHARED_TIMES = 0.1
Source = str | os.PathLike[str]
MAX_GAP_STEPS = 3
_EVERYWHERE = ""


def _recognise(name: str) -> Column | None:
    if re.fullmatch(r"(time|date|date_?time|timestamp|from|start)(_utc|_gmt)?", name):
        return Column("time", "time")
    if "intensity" in name or re.search(r"g_?(co2(e|eq)?_)?(per_)?kwh$", name):
        return Column("g_per_kwh", "amount")
    return (
        Column("country", "text", rank=name != "country_code")
        if re.fullmatch("country(_code|_name)?|zone", name)
        else None
    )


def _read(path: Path, spelling: Spelling) -> pd.DataFrame:
    table = Table(path, _recognise, spelling)
    series = pd.concat([pd.DataFrame(), *table])
    if not {"time", "g_per_kwh"} <= set(series) or len(series := series.dropna(subset=["time", "g_per_kwh"])) < 2:
        raise PowerError(f"{path}: it needs two or more rows under time and carbon_intensity, but has {table.listing}")
    if not MIN_PEAK_G_PER_KWH <= series.g_per_kwh.max() <= MAX_G_PER_KWH:
        raise PowerError(f"{path}: a peak of {series.g_per_kwh.max():g} is no grid's; give g CO2e/kWh")
    if "country" in series and (series.country == "").any():
        raise PowerError(f"{path}: some rows have no country; fill them in, or remove the column")
    return series


def _by_time(series: pd.DataFrame, name: str) -> Any:
    """The hour that local clocks repeat each year may have two values. More than that means several regions."""
    values = series.groupby("time").g_per_kwh
    if (values.nunique() > 1).mean() > MAX_SHARED_TIMES:
        raise PowerError(f"the intensity for {name or 'all'} has several values for one time; add a country column")
    return values.mean()


class Intensity:
    """Each source is FILE, for every country or those in its country column, or COUNTRY=FILE.

    A value holds until the next one, for at most three of the series' usual steps.
    """

    def __init__(self, sources: Source | Iterable[Source] = (), spelling: Spelling | None = None) -> None:
        parts: dict[str, list[pd.DataFrame]] = {}
        for source in map(str, [sources] if isinstance(sources, str | os.PathLike) else sources):
            country, file = _split(source)
            series = _read(Path(file), spelling or Spelling())
            for name, part in series.groupby("country") if "country" in series else [(country, series)]:
                if not country or known_country(str(name)) in (None, find_country(country)):
                    parts.setdefault(find_country(country or str(name)).code if name else _EVERYWHERE, []).append(part)
        self._series = {}
        for code, frames in parts.items():
            values = _by_time(pd.concat(frames), code)
            times_s = values.index.to_numpy(float)
            step_s = float(np.median(np.diff(times_s))) if len(times_s) > 1 else 0.0
            ends_s = np.minimum(np.append(times_s[1:], times_s[-1] + step_s), times_s + MAX_GAP_STEPS * step_s)
            self._series[code] = times_s, ends_s, values.to_numpy(float)

    def __bool__(self) -> bool:
        return bool(self._series)

    @property
    def start_unix_s(self) -> float:
        """When every series has begun."""
        return float(max(times_s[0] for times_s, _, _ in self._series.values()))

    def at(self, country: str | None, unix_s: Any) -> tuple[Grid, Any]:
        """The grid at these times, and where the series covers them. Elsewhere it is the country's yearly mean."""
        yearly, known = grid_of(country), known_country(country)
        series = self._series.get(known.code if known else _EVERYWHERE) or self._series.get(_EVERYWHERE)
        if series is None:
            return yearly, np.zeros(np.shape(unix_s), bool)
        times_s, ends_s, values = series
        at = np.searchsorted(times_s, unix_s, "right") - 1
        covered = (at >= 0) & (unix_s < ends_s[at])
        return Grid(
            *(np.where(covered, values[at], other) for other in (yearly.g_per_kwh, yearly.low, yearly.high))
        ), covered


def _split(source: str) -> tuple[str, str]:
    country, _, file = source.partition("=")
    return (country, file) if file and not Path(source).exists() else ("", source)
