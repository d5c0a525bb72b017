"""A run's figures, as the plain data that `fedwatt report --json` prints."""

import json
import os
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedwatt_coordinator.store.database import DATABASE_FILE, Version, connect
from fedwatt_power.model import J_PER_KWH, co2e_g
from fedwatt_wire import FedwattError

_PARTS_J = {
    "client_compute": "compute_j",
    "upload": "upload_j + upload_network_j",
    "download": "download_j + download_network_j",
}
_COST = f"total({' + '.join(_PARTS_J.values())}) AS energy_j, total(co2e_g) AS co2e_g"


def _rows(db: sqlite3.Connection, query: str) -> list[dict[str, Any]]:
    return [dict(row) for row in db.execute(query)]


def _costs(db: sqlite3.Connection, run: sqlite3.Row) -> tuple[dict[str, float], dict[str, float]]:
    joules, grams = {}, {}
    for part, energy_j in _PARTS_J.items():
        query = f"SELECT total({energy_j}), total(({energy_j}) * g_per_kwh) / {J_PER_KWH} FROM sessions"
        joules[part], grams[part] = db.execute(query).fetchone()
    joules["server"], grams["server"] = run["server_j"], co2e_g(run["server_j"], run["server_g_per_kwh"])
    return joules | {"total": sum(joules.values())}, grams | {"total": sum(grams.values())}


def _summarise(db: sqlite3.Connection, run: sqlite3.Row) -> dict[str, Any]:
    curve = [Version.of(row) for row in db.execute("SELECT * FROM versions ORDER BY version")]
    joules, grams = _costs(db, run)
    outcomes = _rows(db, f"SELECT outcome, count(*) AS sessions, {_COST} FROM sessions GROUP BY 1 ORDER BY 2 DESC, 1")
    [totals] = _rows(
        db,
        """SELECT count(*) AS sessions, count(nullif(imputed, 0)) AS imputed,
            total(download_s) AS download_s, total(compute_s) AS compute_s, total(upload_s) AS upload_s,
            total(waiting_s) AS waiting_s,
            total(download_bytes) AS download_bytes, total(upload_bytes) AS upload_bytes FROM sessions""",
    )
    devices = _rows(
        db,
        f"""SELECT device, device_model, country, g_per_kwh, json_extract(power, '$.cpu_basis') AS cpu_basis,
            json_extract(power, '$.wifi_basis') AS wifi_basis, count(*) AS sessions, {_COST}
            FROM sessions GROUP BY 1, 2, 3, 4, 5, 6 ORDER BY 1""",
    )
    problems = _rows(
        db,
        """SELECT device, outcome, detail, count(*) AS sessions FROM sessions
            WHERE outcome IN ('rejected', 'failed', 'dropped', 'timed_out') GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1""",
    )
    return {
        "run": run["id"],
        "stop_reason": run["stop_reason"],
        "versions": curve[-1].version,
        "duration_s": run["elapsed_s"],
        "metrics": {"accuracy": None, "loss": None, **curve[-1].metrics},
        "sessions": {
            "total": totals["sessions"],
            "imputed": totals["imputed"],
            "by_outcome": {row["outcome"]: row["sessions"] for row in outcomes},
        },
        "time_s": {phase: totals[f"{phase}_s"] for phase in ("download", "compute", "upload", "waiting")},
        "bytes": {phase: int(totals[f"{phase}_bytes"]) for phase in ("download", "upload")},
        "energy_j": joules["total"],
        "energy_by_part_j": joules,
        "co2e_g": grams,
        "outcomes": outcomes,
        "devices": devices,
        "problems": problems,
        "curve": [asdict(version) for version in curve],
        "server": {"cpu_s": run["server_cpu_s"], "g_per_kwh": run["server_g_per_kwh"]},
        "assumptions": json.loads(run["task"])["carbon"],
    }


def summarise(run_folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a finished, live or killed run. It changes nothing."""
    folder = Path(run_folder)
    if not (folder / DATABASE_FILE).is_file():
        cause = (
            f"it has no {DATABASE_FILE}" if folder.is_dir() else "it is a file" if folder.exists() else "no such folder"
        )
        raise FedwattError(f"{folder}: not a run ({cause}); give the --out folder of `fedwatt serve`")
    db, found = connect(folder, "ro")
    with closing(db):
        try:
            db.execute("BEGIN")  # one snapshot, so that the figures of a live run agree
            run = db.execute("SELECT * FROM run").fetchone() if found else None
            if run is None:
                raise FedwattError(f"{folder}: the run has not begun; start it with `fedwatt serve`")
            return _summarise(db, run)
        except sqlite3.DatabaseError as error:
            raise FedwattError(f"{folder / DATABASE_FILE}: {error}; restore it from a copy") from None
