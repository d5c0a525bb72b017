"""What the page shows besides the report's figures."""

import sqlite3
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedwatt_coordinator.report import projection, summarise
from fedwatt_coordinator.settings import Task
from fedwatt_coordinator.store.database import reading
from fedwatt_wire.schema import from_json

MAX_SESSIONS, MAX_LANES = 400, 24
Row = dict[str, Any]


@dataclass(frozen=True)
class View:
    """`lanes` has the latest sessions of the latest devices."""

    name: str
    task: Task
    summary: Row
    status: Row
    devices: list[Row]
    lanes: dict[str, list[Row]]

    @property
    def states(self) -> Counter[str]:
        return Counter(device["state"] for device in self.devices)


def _lanes(db: sqlite3.Connection) -> dict[str, list[Row]]:
    columns = "device, version, outcome, detail, started_s, ended_s, download_s, compute_s, upload_s"
    lanes: dict[str, list[Row]] = {}
    for row in db.execute(f"SELECT {columns} FROM sessions ORDER BY rowid DESC LIMIT {MAX_SESSIONS}"):
        if row["device"] in lanes or len(lanes) < MAX_LANES:
            lanes.setdefault(row["device"], []).append(dict(row))
    return dict(sorted(lanes.items()))


def _devices(db: sqlite3.Connection, summary: Row, is_running: bool) -> list[Row]:
    """Those that need a look come first."""
    devices: dict[str, Row] = {}
    for row in (*summary["devices"], *map(dict, db.execute("SELECT * FROM devices"))):
        known = devices.get(row["device"], {"sessions": 0, "energy_j": 0.0, "co2e_g": 0.0, "state": "simulated"})
        devices[row["device"]] = (
            known | row | {key: known[key] + row.get(key, 0) for key in ("sessions", "energy_j", "co2e_g")}
        )
    open_sessions = db.execute("SELECT device FROM sessions WHERE outcome = 'running' AND ended_s IS NULL")
    for (name,) in open_sessions if is_running else ():
        if devices[name]["state"] == "ready":
            devices[name]["state"] = "training"
    return sorted(devices.values(), key=lambda row: (row["state"] in ("ready", "training"), row["device"]))


def view_of(run: Path, summary: Row | None = None) -> View:
    summary = summary or summarise(run)
    with reading(run) as db:
        task = from_json(db.execute("SELECT task FROM run").fetchone()["task"], Task)
        status = projection.status_of(run, task, summary)
        return View(
            run.resolve().name, task, summary, status, _devices(db, summary, status["state"] == "running"), _lanes(db)
        )
