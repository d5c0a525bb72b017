"""Copies the devices' costs from a service's runs, and their enrolments from its fleet's register, to the inventory."""

import json
import sqlite3
from pathlib import Path

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.inventory.database import json_rows, opened
from fedwatt_coordinator.report.summary import server_g_per_cpu_s
from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.reading import reading, stamp_of, stored_task
from fedwatt_coordinator.store.session_kinds import IS_AGGREGATOR, IS_KEEPER
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked

# A ledger's totals, and as JSON those of each device.
_COSTS = f"""
    SELECT total(n), total(j), total(g), json_group_array(json_array(device, n, j, g)) FILTER (WHERE is_device) FROM (
        SELECT device, NOT {IS_KEEPER} AND NOT {IS_AGGREGATOR} AS is_device,
            count(*) AS n, total(energy_j) AS j, total(co2e_g) AS g
        FROM sessions GROUP BY 1, 2)
"""
_ADD_RUN = """
    INSERT INTO runs VALUES (?, ?, ?, ?, ?)
    ON CONFLICT (run) DO UPDATE SET sessions = excluded.sessions, energy_j = excluded.energy_j, co2e_g = excluded.co2e_g
"""
_ENROL = f"""
    INSERT INTO devices (name, enrolment, certificate_expires_unix_s) SELECT {json_rows(3)}
    ON CONFLICT (name) DO UPDATE
    SET enrolment = excluded.enrolment, certificate_expires_unix_s = excluded.certificate_expires_unix_s
"""


def run_folders(folder: ServiceFolder) -> list[Path]:
    return sorted(path.parent for path in folder.runs.glob(f"*/{DATABASE_FILE}"))


def fleet_folder_of(folder: ServiceFolder) -> Path | None:
    """Return the folder of the service's fleet, if it has one."""
    return folder.fleet_dir or (folder.path if FleetFolder(folder.path).register_file.exists() else None)


def copy_changed(db: sqlite3.Connection, folder: ServiceFolder) -> list[str]:
    """Copy each source whose files have changed. Return why any cannot be read, and keep its earlier figures."""
    sources = [(f"runs/{run.name}", run, stamp_of(run), _copy_run) for run in run_folders(folder)]
    if fleet_folder := fleet_folder_of(folder):
        sources.append(("register", fleet_folder, _stamp_of_register(fleet_folder), _copy_register))
    known, problems = dict(db.execute("SELECT name, stamp FROM sources").fetchall()), []
    for name, path, stamp, copy in sources:
        if known.get(name) == str(stamp):
            continue
        try:
            with db:
                copy(db, path)
                # The stamp is from before the reading, so a change in between is copied next time.
                db.execute("REPLACE INTO sources VALUES (?, ?)", (name, str(stamp)))
        except (FedwattError, OSError) as error:
            problems.append(str(error))
        except sqlite3.OperationalError as error:  # such as a full disk, on which the rest can still be listed
            problems.append(f"{name}: the inventory cannot take it ({error})")
    return problems


def forget_run(folder: ServiceFolder, run_id: str) -> None:
    """Drop the costs that were copied under a run's id."""
    with opened(folder.path) as db, db:
        for table in "runs", "costs":
            db.execute(f"DELETE FROM {table} WHERE run = ?", (run_id,))


def rename_task(folder: ServiceFolder, name: str, new_name: str) -> None:
    """Move the costs that were copied under a task's name to `new_name`."""
    with opened(folder.path) as db, db:
        db.execute("UPDATE runs SET task = ? WHERE task = ?", (new_name, name))


def _copy_run(db: sqlite3.Connection, folder: Path) -> None:
    """Replace a run's costs, unless the folder is an older copy of the run. A ledger never loses a session."""
    try:
        with reading(folder) as ledger:
            run, task = ledger.execute("SELECT * FROM run").fetchone(), stored_task(ledger)
            sessions, energy_j, co2e_g, rows = ledger.execute(_COSTS).fetchone()
    except FedwattError:
        if is_locked(folder):  # a new run has no ledger for a moment
            return
        raise
    known = db.execute("SELECT sessions FROM runs WHERE run = ?", (run["id"],)).fetchone()
    if run["simulation"] or (known and sessions < known["sessions"]):
        return
    energy_j += run["server_j"]
    co2e_g += run["server_cpu_s"] * server_g_per_cpu_s(task.carbon)
    db.execute(_ADD_RUN, (run["id"], folder.name.partition("@")[0], sessions, energy_j, co2e_g))
    columns = "run, device, sessions, energy_j, co2e_g"
    db.execute(f"REPLACE INTO costs ({columns}) SELECT :run, {json_rows(4)}", {"run": run["id"], "rows": rows})
    db.execute("INSERT OR IGNORE INTO devices (name) SELECT device FROM costs WHERE run = ?", (run["id"],))
    for address in task.privacy.keepers if task.privacy else ():
        db.execute("REPLACE INTO keepers VALUES (?)", (address.partition(":")[0],))


def _stamp_of_register(fleet_folder: Path) -> list[int]:
    path = FleetFolder(fleet_folder).register_file
    stat = path.stat() if path.exists() else None
    return [stat.st_ino, stat.st_mtime_ns, stat.st_size] if stat else []


def _copy_register(db: sqlite3.Connection, folder: Path) -> None:
    """Replace all enrolments. A browser has no certificate, and one from a file lasts as long as the authority."""
    fleet = FleetFolder(folder)
    register, last_unix_s = fleet.register(), int(fleet.authority().certificate.not_valid_after_utc.timestamp())
    revoked = register.revoked & {member.name for member in register.members if not member.is_aggregator}
    rows: list[tuple[str, str, int | None]] = [(name, "revoked", None) for name in revoked]
    for name, member in register.devices.items():
        rows.append((name, "enrolled", None if member.link else member.expires_unix_s or last_unix_s))
    db.execute("UPDATE devices SET enrolment = NULL, certificate_expires_unix_s = NULL WHERE enrolment IS NOT NULL")
    db.execute(_ENROL, {"rows": json.dumps(rows)})
