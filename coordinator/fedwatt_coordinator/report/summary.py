"""Gathers a run's figures from its database into the plain data that `fedwatt report --json` prints.

The text report and the status are made from this summary. The dashboard shares its `headline`.
"""

import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from fedwatt_coordinator.privacy.statement import figures_of
from fedwatt_coordinator.report.curve import Point, read_curve
from fedwatt_coordinator.report.grids import grid_columns, grid_rows
from fedwatt_coordinator.report.personal import compare
from fedwatt_coordinator.report.sessions import write_sessions
from fedwatt_coordinator.report.sums import HAS_FAILED, IS_WASTED, PARTS_J, PHASES, cost_of, read_sums
from fedwatt_coordinator.store.migration import add_empty_tables
from fedwatt_coordinator.store.model_file import MODEL_FILE, weights_sha256
from fedwatt_coordinator.store.prices import Prices
from fedwatt_coordinator.store.reading import reading, stored_plan, stored_task
from fedwatt_coordinator.store.session_kinds import IS_AGGREGATOR
from fedwatt_coordinator.task.settings import SERIES_LAYOUT_KEYS, Carbon
from fedwatt_power.countries import WORLD, find_country, grid_of, known_country
from fedwatt_power.pricing import BASES, SCREEN_W, co2e_g
from fedwatt_wire import FedwattError
from fedwatt_wire.manifest import MANIFEST_FILE, parse_manifest
from fedwatt_wire.schema import to_json


def _totals(*columns: str) -> str:
    """Return SQL that sums each of the columns under its own name."""
    return ", ".join(f"total({column}) AS {column}" for column in columns)


# SQL for the count, energy and CO2e of a group of sessions.
_COST = f"count(*) AS sessions, {_totals('energy_j', 'co2e_g')}"
# SQL for a group's energy by basis, which is where a figure came from: a sensor, a power profile, or imputation.
_BY_BASIS = _totals(*(f"{basis}_j" for basis in BASES))


def _rows(db: sqlite3.Connection, columns: str, clauses: str = "") -> list[dict[str, Any]]:
    """Select `columns` from the table of sessions, with further SQL `clauses`, and return each row as a dict."""
    return [dict(row) for row in db.execute(f"SELECT {columns} FROM sessions {clauses}")]


def _costs(sums: Mapping[str, float], server_j: float, carbon: Carbon) -> dict[str, Any]:
    """Return the summary's entries on energy and CO2e: totals, parts, ranges and waste.

    `server_j` is the coordinator's energy. The part "server" also has the aggregators'.
    """
    grid = grid_of(carbon.server_country)
    joules = {part: sums[f"{part}_j"] for part in PARTS_J} | {"server": server_j + sums["aggregators_energy_j"]}
    server_g = co2e_g(server_j, grid.g_per_kwh) + sums["aggregators_co2e_g"]
    grams = {part: sums[f"{part}_g"] for part in PARTS_J} | {"server": server_g}
    return {
        "energy_j": sum(joules.values()),
        "energy_by_part_j": joules | {"total": sum(joules.values())},
        "co2e_g": grams | {"total": sum(grams.values())},
        "energy_range_j": [sums["low_j"] + server_j, sums["high_j"] + server_j],
        "co2e_range_g": [sums["low_g"] + co2e_g(server_j, grid.low), sums["high_g"] + co2e_g(server_j, grid.high)],
        "device_energy_by_basis_j": {basis: sums[f"{basis}_j"] for basis in BASES},
        "wasted": cost_of(sums, "wasted"),
    }


def _breakdowns(db: sqlite3.Connection) -> dict[str, Any]:
    """Return the summary's lists, which group the sessions by outcome, device, country and problem."""
    identity = "device, device_model, country, group_concat(DISTINCT nullif(runtime, '')) AS runtime"
    devices = _rows(db, f"{identity}, {_COST}, {_BY_BASIS}", f"WHERE NOT {IS_AGGREGATOR} GROUP BY 1, 2, 3 ORDER BY 1")
    # For each country, `from_series` counts the sessions that a time series priced, rather than the yearly mean.
    countries = _rows(
        db, f"country, {_COST}, count(nullif(from_series, 0)) AS from_series", "GROUP BY 1 ORDER BY co2e_g DESC"
    )
    for row in countries:
        country = known_country(row["country"]) or find_country(WORLD)
        row |= {"name": country.name, "yearly_g_per_kwh": country.g_per_kwh, "year": country.year}
    return {
        "outcomes": _rows(db, f"outcome, {_COST}, {IS_WASTED} AS wasted", "GROUP BY 1 ORDER BY 2 DESC, 1"),
        "devices": [row | {"basis": "+".join(basis for basis in BASES if row[f"{basis}_j"])} for row in devices],
        "countries": countries,
        "interventions": _rows(
            db,
            # Beside max(), SQLite takes a plain column from the row with the maximum: here, the latest intervention.
            "device, count(*) AS sessions, max(version) AS version, intervention AS latest",
            "WHERE intervention != '' GROUP BY 1 ORDER BY 2 DESC, 1",
        ),
        "problems": _rows(
            db,
            "device, outcome, detail, count(*) AS sessions",
            f"WHERE {HAS_FAILED} GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1",
        ),
    }


@contextmanager
def snapshot(folder: Path, changes: Mapping[str, Any]) -> Iterator[tuple[sqlite3.Connection, Carbon]]:
    """Yield a consistent view of the run's database, and the [carbon] settings that priced it.

    With `changes` to those settings, the view is a temporary copy that has been priced again. Its sessions keep the
    carbon intensity that priced them, unless the changes name a time series that covers them.
    """
    with reading(folder) as db:
        task = stored_task(db)
        if not changes:
            yield db, task.carbon
            return
        use_series = not changes.keys().isdisjoint({"intensity", *SERIES_LAYOUT_KEYS})
        # The task's column names and unit describe its own series files, so they are reset when other files are given.
        layout: dict[str, Any] = dict.fromkeys(SERIES_LAYOUT_KEYS) if "intensity" in changes else {}
        carbon = Carbon(**(vars(task.carbon) | layout | dict(changes)))
        prices = Prices(carbon, reads_series=use_series)
        if use_series and carbon.intensity and not prices.series_covers_any_session(db):
            raise FedwattError(
                f"{', '.join(carbon.intensity)}: it covers none of the run's sessions; {_coverage_advice(db)}"
            )
        with closing(sqlite3.connect("")) as copy:  # an empty name makes a temporary database
            db.backup(copy)
            copy.row_factory = sqlite3.Row
            add_empty_tables(copy, db.execute("PRAGMA user_version").fetchone()[0])
            copy.execute("UPDATE run SET task = ?", (to_json(replace(task, carbon=carbon)),))
            prices.rewrite(copy, use_series=use_series)
            yield copy, carbon


def _coverage_advice(db: sqlite3.Connection) -> str:
    """Say which period and countries a time series of carbon intensity must cover to price the run."""
    times = "datetime(min(started_unix_s), 'unixepoch'), datetime(max(started_unix_s), 'unixepoch')"
    query = f"SELECT {times}, group_concat(DISTINCT coalesce(country, 'devices with no country')) FROM sessions"
    first, last, countries = db.execute(query).fetchone()
    return f"give values from {first} to {last} UTC, for {countries}" if first else "it has none yet"


def _outdated_model_version(folder: Path, curve: list[Point]) -> int | None:
    """Return the version that the model file holds if it is an earlier one than the latest, and otherwise None.

    Release 0.1.0 left such a file when a resumed run was killed.
    """
    with suppress(OSError, FedwattError):
        if (folder / MODEL_FILE).exists():
            manifest = parse_manifest((folder / "bundle" / MANIFEST_FILE).read_bytes())
            if (sha256 := weights_sha256(folder / MODEL_FILE, manifest)) != curve[-1]["sha256"]:
                return next((point["version"] for point in reversed(curve) if point["sha256"] == sha256), None)
    return None


def _last_scored(curve: list[Point]) -> Point:
    """Return the last version with the scores that the stop rules judge, or else with any, or else the latest."""
    return max(curve, key=lambda point: ("loss" in point["metrics"], bool(point["metrics"]), point["version"]))


def server_g_per_cpu_s(carbon: Carbon) -> float:
    return Prices(carbon, reads_series=False).server_co2e_g(cpu_s=1)


class Tally(NamedTuple):
    """What `headline` needs of the sessions: their `read_sums`, counts, `grid_rows`, and who has the final model."""

    sums: Mapping[str, float]
    by_outcome: Mapping[str, int]
    grids: list[dict[str, Any]]
    delivered_devices: int


def headline(folder: Path, db: sqlite3.Connection, curve: list[Point], tally: Tally) -> dict[str, Any]:
    """Return the summary without its lists of devices, countries and problems. It does not read the sessions."""
    sums, by_outcome, grids, delivered_devices = tally
    run, task, scored = db.execute("SELECT * FROM run").fetchone(), stored_task(db), _last_scored(curve)
    days = db.execute("SELECT * FROM days ORDER BY start_unix_s")  # of a green schedule, if the run has one
    return {
        "run": run["id"],
        "simulated": bool(run["simulation"]),
        "stop_reason": run["stop_reason"],
        "versions": curve[-1]["version"],
        "outdated_model_version": None if run["stop_reason"] else _outdated_model_version(folder, curve),
        # This counts the simulated devices with too few rows for a real agent to train. Run format 1 lacks it.
        "declining_devices": dict(run).get("declining_devices"),
        "duration_s": run["elapsed_s"],
        "metrics": {"accuracy": None, "loss": None, **scored["metrics"]},
        "metrics_version": scored["version"],
        "personal": compare(db, task, curve[-1]["version"]),
        "sessions": {"total": sum(by_outcome.values()), "imputed": int(sums["imputed"]), "by_outcome": by_outcome},
        "has_unprofiled_devices": sums["unprofiled"] > 0,
        "time_s": {phase: sums[f"{phase}_s"] for phase in PHASES},
        "screens": {"lit_s": sums["screen_s"], "energy_j": SCREEN_W * sums["screen_s"]},
        "bytes": {phase: int(sums[f"{phase}_bytes"]) for phase in ("download", "upload")},
        **_costs(sums, run["server_j"], task.carbon),
        "delivery": cost_of(sums, "delivery") | {"devices": delivered_devices},
        "aggregators": cost_of(sums, "aggregators"),
        "privacy": figures_of(plan) | {"keeper_cost": cost_of(sums, "keepers")} if (plan := stored_plan(db)) else None,
        "grids": grids,
        "schedule": [dict(day) | {"devices": json.loads(day["devices"])} for day in days],
        "curve": curve,
        "server": {"cpu_s": run["server_cpu_s"], "g_per_kwh": grid_of(task.carbon.server_country).g_per_kwh},
        "assumptions": asdict(task.carbon),
    }


def summarise(
    run_folder: str | os.PathLike[str], sessions_file: str | os.PathLike[str] | None = None, **carbon_changes: Any
) -> dict[str, Any]:
    """Return the figures of a finished, live or killed run, without changing the run.

    With a `sessions_file`, also write the session log there. Keys of the task's [carbon] table, such as
    `method="paper"`, price the run under those assumptions instead of its own.
    """
    with snapshot(Path(run_folder), carbon_changes) as (db, carbon):
        if sessions_file:
            write_sessions(db, Path(sessions_file))
        curve, breakdowns = read_curve(db, server_g_per_cpu_s(carbon)), _breakdowns(db)
        by_outcome = {row["outcome"]: row["sessions"] for row in breakdowns["outcomes"]}
        query = "SELECT count(DISTINCT device) FROM sessions WHERE outcome = 'delivered' AND version = ?"
        (delivered_devices,) = db.execute(query, (curve[-1]["version"],)).fetchone()
        # These devices get no work because they lack a capability, which the rest of their state names.
        incapable = db.execute("SELECT device, state FROM devices WHERE state LIKE 'lacks %' ORDER BY device")
        grids = grid_rows(db.execute(f"SELECT {grid_columns(db)}, {_COST} FROM sessions GROUP BY 1, 2, 3"))
        [staleness] = _rows(db, "avg(staleness) AS mean, max(staleness) AS max")
        return {
            **headline(Path(run_folder), db, curve, Tally(read_sums(db), by_outcome, grids, delivered_devices)),
            **breakdowns,
            "staleness": staleness,
            "incapable": [dict(row) for row in incapable],
        }
