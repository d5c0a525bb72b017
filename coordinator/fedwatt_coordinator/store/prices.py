"""Prices sessions: works out the columns of `run.db` that hold their joules and CO2e.

Those figures follow from a session's times and bytes, and from the carbon intensity (g/kWh) that is stored with it.
`grids.py` chooses the intensity, from the user's time series, a live feed or the country's yearly mean. As it is
stored, a run can be priced under other assumptions long after that time series has been replaced.
"""

import functools
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from fedwatt_coordinator.feeds.feed import Feed
from fedwatt_coordinator.feeds.readings import DAY_S, FINAL, HISTORY_S, SLOT_S
from fedwatt_coordinator.store.grids import GridValue, Location, value_at
from fedwatt_coordinator.store.migration import add_pricing_columns, column_or_null
from fedwatt_coordinator.store.series import Series
from fedwatt_coordinator.task.settings import Carbon
from fedwatt_power import pricing
from fedwatt_power.countries import grid_of
from fedwatt_wire.messages import Device, Power
from fedwatt_wire.schema import from_json

log = logging.getLogger(__name__)

MAX_WARNED_PLACES = 100  # devices name their own zones, and so could fill the log


def update_session(db: sqlite3.Connection, session: str, columns: Mapping[str, Any]) -> None:
    """Set these columns in a session's row, such as those that `Prices.figures` returns."""
    db.execute(_update_statement(*columns), (*columns.values(), session))


@functools.cache
def _update_statement(*columns: str) -> str:
    return f"UPDATE sessions SET {', '.join(f'{name} = ?' for name in columns)} WHERE session = ?"


@functools.lru_cache(maxsize=1024)
def _stored_value(country: str | None, g_per_kwh: float, from_series: int, source: str | None) -> GridValue:
    """Return the carbon intensity that is stored with a session, with its low and high limits.

    The limits equal the value, unless the session's country is unknown and so the world's yearly mean was used. They
    then span the intensities of most countries.
    """
    grid = replace(grid_of(country), g_per_kwh=g_per_kwh)
    if from_series or grid.low == grid.high:
        grid = pricing.Grid(g_per_kwh, g_per_kwh, g_per_kwh)
    return GridValue(grid, bool(from_series), source)


class Prices:
    """Prices sessions and the server in joules and CO2e, under a task's [carbon] settings.

    With `reads_series=False` the user's time series is not opened. That is enough to price the server, and sessions
    that already have a stored intensity. No feed is contacted unless `follow` is called, which only `serve` does.
    """

    def __init__(self, carbon: Carbon, *, reads_series: bool = True) -> None:
        self._carbon = carbon
        self._series = Series(carbon) if carbon.intensity and reads_series else None
        self._feed: Feed | None = None
        self._on_refresh: Callable[[], None] = lambda: None
        self._warned: set[Location] = set()
        self.warns = True  # of places that have no carbon intensity of their own
        self.server_grid = grid_of(carbon.server_country)

    def follow(self, feed: Feed, on_refresh: Callable[[], None]) -> None:
        """Take intensities from a live feed too. `refresh` calls `on_refresh`, which may revise earlier sessions."""
        self._feed, self._on_refresh = feed, on_refresh

    def refresh(self) -> None:
        """Read the user's time series again if its files have changed. That affects only sessions priced later."""
        if self._series:
            self._series.refresh()
        self._on_refresh()

    def server_co2e_g(self, cpu_s: float) -> float:
        return float(pricing.co2e_g(self.server_j(cpu_s), self.server_grid.g_per_kwh))

    def server_j(self, cpu_s: float) -> float:
        return pricing.server_energy_j(cpu_s, self._carbon.server_core_w, self._carbon.server_pue)

    @property
    def start_unix_s(self) -> float | None:
        """When the user's time series begins, or None if there is no series."""
        return self._series.start_unix_s if self._series else None

    def value_at(self, location: Location, unix_s: float) -> GridValue:
        """Return the carbon intensity of a place at a time."""
        return value_at(location, unix_s, self._series, self._feed)

    def awaits_feed(self, devices: Iterable[Device]) -> bool:
        """Have the feed fetch these devices' places, and return whether a first reply is still to come."""
        if self._feed is None:
            return False
        for location in set(map(Location.of, devices)):
            for ahead_s in 0, DAY_S:  # the user's time series may cover the present, but not the coming day
                self.value_at(location, time.time() + ahead_s)
        return self._feed.is_waiting

    def figures(self, work: Mapping[str, Any], device: Device, unix_s: float) -> dict[str, Any]:
        """Return the priced columns of a session that began at `unix_s`.

        `work` maps the fields of `Usage` (times and bytes), and also `imputed`, to the session's values.
        """
        location = Location.of(device)
        value = self.value_at(location, unix_s)
        if value.lacks_place:
            self._warn(location, value)
        return self._figures(work, device.power, value)

    def figures_again(self, row: Mapping[str, Any], power: Power, *, use_series: bool = False) -> dict[str, Any]:
        """Return the priced columns of a session that was priced before, at the intensity stored in its `row`.

        With `use_series`, the time series' value is used instead, if the series covers the session's start.
        """
        value = _stored_value(row["country"], row["g_per_kwh"], row["from_series"], row["intensity_source"])
        if use_series:
            location = Location(row["country"], row["zone"])
            new = value_at(location, row["started_unix_s"], self._series, None)
            if new.from_series:
                value = new
            elif new.source and not value.from_series:
                value = replace(value, source=new.source)
            if new.lacks_place:
                self._warn(location, value)
        return self._figures(row, power, value)

    def rewrite(self, db: sqlite3.Connection, *, use_series: bool) -> None:
        """Price every session and the server again, and store the figures. `use_series` is as in `figures_again`."""
        add_pricing_columns(db)  # a report's copy of an older run lacks them
        for row in db.execute("SELECT * FROM sessions WHERE power IS NOT NULL"):
            figures = self.figures_again(row, from_json(row["power"], Power), use_series=use_series)
            update_session(db, row["session"], figures)
        (cpu_s,) = db.execute("SELECT server_cpu_s FROM run").fetchone()
        db.execute("UPDATE run SET server_j = ?", (self.server_j(cpu_s),))

    def revise(self, db: sqlite3.Connection) -> Iterator[sqlite3.Row]:
        """Price again the recent sessions for which the feed now has a better value. Yield their rows as they were."""

        @functools.cache
        def better(slot: int, country: str | None, zone: str | None, *stored: Any) -> GridValue | None:
            value = self.value_at(Location(country, zone), slot * SLOT_S)
            return value if value.improves_on(_stored_value(country, *stored)) else None

        power_of = functools.cache(lambda text: from_json(text, Power))
        # NOT IN also leaves out a NULL source: that of a session which the feed did not price and was not asked to.
        candidates = db.execute(
            f"SELECT rowid, CAST(started_unix_s / {SLOT_S} AS INTEGER), country, zone, g_per_kwh, from_series, "
            f"intensity_source FROM sessions WHERE started_unix_s > ? AND intensity_source NOT IN {FINAL}",
            (time.time() - HISTORY_S,),
        )
        for rowid, *key in candidates:
            if value := better(*key):
                row = db.execute("SELECT * FROM sessions WHERE rowid = ?", (rowid,)).fetchone()
                update_session(db, row["session"], self._figures(row, power_of(row["power"]), value))
                if value.lacks_place:
                    self._warn(Location(row["country"], row["zone"]), value)
                yield row

    def series_covers_any_session(self, db: sqlite3.Connection) -> bool:
        """Return whether the user's time series has a value for at least one session of the run."""
        sessions = db.execute(f"SELECT country, {column_or_null(db, 'sessions', 'zone')}, started_unix_s FROM sessions")
        return any(self.value_at(Location(country, zone), unix_s).from_series for country, zone, unix_s in sessions)

    def _warn(self, location: Location, value: GridValue) -> None:
        """Say once for each place that it has no carbon intensity of its own, and that `value` stands in."""
        if self.warns and location not in self._warned and len(self._warned) < MAX_WARNED_PLACES:
            self._warned.add(location)
            instead = value.source or "their earlier intensity"
            fix = "check the device's --zone and --country"
            log.warning("no carbon intensity is given for %s, so its sessions count at: %s; %s", location, instead, fix)

    def _figures(self, work: Mapping[str, Any], power: Power, value: GridValue) -> dict[str, Any]:
        figures = pricing.price(work, power, value.grid, self._carbon.method, self._carbon.network_nj_per_bit)
        origin = {"from_series": value.from_series, "intensity_source": value.source}
        return {name: float(figure) for name, figure in figures.items()} | origin
