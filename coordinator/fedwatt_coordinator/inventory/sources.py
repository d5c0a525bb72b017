"""Copies the devices' costs from a service's runs, and their enrolments from its fleet's register, to the inventory."""

import json
import sqlite3
from pathlib import Path

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.inventory.database import json_rows
from fedwatt_coordinator.store.database import DATABASE_FILE, IS_KEEPER, reading, stamp_of, stored_task
from fedwatt_wire import FedwattError

_COSTS = f"""
    SELECT total(n), json_group_array(json_array(device, n, j, g)) FROM (
        SELECT device, count(*) AS n, total(energy_j) AS j, total(co2e_g) AS g FROM sessions WHERE NOT {IS_KEEPER}
        GROUP BY device)
"""
_ENROL = f"""
    INSERT INTO devices (name, enrolment, certificate_expires_unix_s) SELECT {json_rows(3)}
    ON CONFLICT (name) DO UPDATE
    SET enrolment = excluded.enrolment, certificate_expires_unix_s = excluded.certificate_expires_unix_s
"""


def copy_changed(db: sqlite3.Connection, folder: Path, fleet_folder: Path | None) -> list[str]:
    """Copy each source whose files have changed. Return why any cannot be read, and keep its earlier figures."""
    runs = sorted(path.parent for path in folder.glob(f"runs/*/{DATABASE_FILE}"))
    sources = [(f"runs/{run.name}", run, stamp_of(run), _copy_run) for run in runs]
    if fleet_folder:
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
    return problems


def _copy_run(db: sqlite3.Connection, folder: Path) -> None:
    """Replace a run's costs, unless the folder is an older copy of the run. A ledger never loses a session."""
    with reading(folder) as ledger:
        run, simulation = ledger.execute("SELECT id, simulation FROM run").fetchone()
        (sessions, rows), privacy = ledger.execute(_COSTS).fetchone(), stored_task(ledger).privacy
    if simulation or sessions < db.execute("SELECT total(sessions) FROM costs WHERE run = ?", (run,)).fetchone()[0]:
        return
    columns = "run, device, sessions, energy_j, co2e_g"
    db.execute(f"REPLACE INTO costs ({columns}) SELECT :run, {json_rows(4)}", {"run": run, "rows": rows})
    db.execute("INSERT OR IGNORE INTO devices (name) SELECT device FROM costs WHERE run = ?", (run,))
    for address in privacy.keepers if privacy else ():
        db.execute("REPLACE INTO keepers VALUES (?)", (address.partition(":")[0],))


def _stamp_of_register(fleet_folder: Path) -> list[int]:
    path = FleetFolder(fleet_folder).register_file
    stat = path.stat() if path.exists() else None
    return [stat.st_ino, stat.st_mtime_ns, stat.st_size] if stat else []


def _copy_register(db: sqlite3.Connection, fleet_folder: Path) -> None:
    """Replace all enrolments. A browser has no certificate, and one from a file lasts as long as the authority."""
    fleet = FleetFolder(fleet_folder)
    register, last_unix_s = fleet.register(), int(fleet.authority().certificate.not_valid_after_utc.timestamp())
    rows: list[tuple[str, str, int | None]] = [(name, "revoked", None) for name in register.revoked]
    for name, member in register.enrolled.items():
        rows.append((name, "enrolled", None if member.link else member.expires_unix_s or last_unix_s))
    db.execute("UPDATE devices SET enrolment = NULL, certificate_expires_unix_s = NULL WHERE enrolment IS NOT NULL")
    db.execute(_ENROL, {"rows": json.dumps(rows)})
