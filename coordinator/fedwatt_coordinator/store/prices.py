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

    def write(self, db: sqlite3.Connection, row: Mapping[str, Any], power: Power) -> float:
        """Price a session from its raw columns, and return its grams."""
        grid, is_timed = (
            self._series.at(row["country"], row["started_unix_s"]) if self._series else (grid_of(row["country"]), False)
        )
        figures = pricing.price(row, power, grid, self._carbon.method, self._carbon.network_nj_per_bit)
        values = {name: float(figure) for name, figure in figures.items()}
        db.execute(
            f"UPDATE sessions SET {_ASSIGNMENTS}, from_series = :from_series WHERE session = :session",
            values | {"from_series": bool(is_timed), "session": row["session"]},
        )
        return values["co2e_g"]

    def rewrite(self, db: sqlite3.Connection) -> None:
        """Price every session again, and each version's running total."""
        for row in db.execute("SELECT * FROM sessions WHERE power IS NOT NULL"):
            self.write(db, row, from_json(row["power"], Power))
        cpu_s, elapsed_s = db.execute("SELECT server_cpu_s, elapsed_s FROM run").fetchone()
        db.execute("UPDATE run SET server_j = ?", (self.server_j(cpu_s),))
        server_g_per_s = pricing.co2e_g(self.server_j(cpu_s), self.server_grid.g_per_kwh) / (elapsed_s or 1)
        by_version = dict(map(tuple, db.execute("SELECT version + 1, total(co2e_g) FROM sessions GROUP BY version")))
        so_far_g = 0.0
        for version, at_s in db.execute("SELECT version, elapsed_s FROM versions ORDER BY version").fetchall():
            so_far_g += by_version.get(version, 0)
            db.execute("UPDATE versions SET co2e_g = ? WHERE version = ?", (so_far_g + server_g_per_s * at_s, version))
