"""The priced columns of `run.db`. They all follow from the raw ones, so a run can be priced again."""

import sqlite3
from collections.abc import Mapping
from typing import Any

from fedwatt_coordinator.settings import Carbon
from fedwatt_power import pricing
from fedwatt_power.countries import grid_of
from fedwatt_wire.messages import Power
from fedwatt_wire.schema import from_json

_ASSIGNMENTS = ", ".join(f"{name} = :{name}" for name in pricing.PRICED)


class Prices:
    def __init__(self, carbon: Carbon) -> None:
        self._carbon, self._series = carbon, None
        if carbon.intensity:
            from fedwatt_power.analysis import Intensity  # pandas, which a coordinator otherwise does without

            self._series = Intensity(carbon.intensity)
        self.server_grid = grid_of(carbon.server_country)

    def server_j(self, cpu_s: float) -> float:
        return pricing.server_energy_j(cpu_s, self._carbon.server_core_w, self._carbon.server_pue)

    @property
    def start_unix_s(self) -> float | None:
        """When the user's time series begin."""
        return self._series.start_unix_s if self._series else None

    def grid_at(self, country: str | None, unix_s: Any) -> tuple[pricing.Grid, Any]:
        """At one time or many, and whether that is from the user's time series."""
        return self._series.at(country, unix_s) if self._series else (grid_of(country), False)

    def figures(self, work: Mapping[str, Any], power: Power, country: str | None, unix_s: float) -> dict[str, float]:
        """The priced columns for `work`, which has the fields of a session's usage and `imputed`."""
        grid, is_timed = self.grid_at(country, unix_s)
        figures = pricing.price(work, power, grid, self._carbon.method, self._carbon.network_nj_per_bit)
        return {name: float(figure) for name, figure in figures.items()} | {"from_series": bool(is_timed)}

    def write(self, db: sqlite3.Connection, row: Mapping[str, Any], power: Power) -> float:
        """Price a session from its raw columns, and return its grams."""
        values = self.figures(row, power, row["country"], row["started_unix_s"])
        db.execute(
            f"UPDATE sessions SET {_ASSIGNMENTS}, from_series = :from_series WHERE session = :session",
            values | {"session": row["session"]},
        )
        return values["co2e_g"]

    def rewrite(self, db: sqlite3.Connection) -> None:
        """Price every session again, and each version's running total."""
        for row in db.execute("SELECT * FROM sessions WHERE power IS NOT NULL"):
            self.write(db, row, from_json(row["power"], Power))
        (cpu_s,) = db.execute("SELECT server_cpu_s FROM run").fetchone()
        db.execute("UPDATE run SET server_j = ?", (self.server_j(cpu_s),))
        begun = db.execute("SELECT started_s, total(co2e_g) FROM sessions GROUP BY 1 ORDER BY 1 DESC").fetchall()
        so_far_g = 0.0
        for version, at_s, cpu_s in db.execute("SELECT version, elapsed_s, server_cpu_s FROM versions").fetchall():
            while begun and begun[-1][0] < at_s:
                so_far_g += begun.pop()[1]
            server_g = pricing.co2e_g(self.server_j(cpu_s), self.server_grid.g_per_kwh)
            db.execute("UPDATE versions SET co2e_g = ? WHERE version = ?", (so_far_g + server_g, version))
