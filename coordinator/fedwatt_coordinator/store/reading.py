"""Opens a run's database for reading, and has the queries that several readers share. `schema.sql` has the tables."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from fedwatt_coordinator.privacy.plan import Plan
from fedwatt_coordinator.store.connection import DATABASE_FILE, connect, explaining_damage
from fedwatt_coordinator.store.migration import add_empty_tables
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import SchemaError, from_json


class NoRunError(FedwattError):
    """A folder holds no run, or one that has not begun."""


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[sqlite3.Connection]:
    """Open a finished, live or killed run for reading. The connection sees one consistent state of it."""
    if not (folder / DATABASE_FILE).is_file():
        cause = "it is a file" if folder.exists() else "no such folder"
        if folder.is_dir():
            cause = f"it has no {DATABASE_FILE}"
        raise NoRunError(
            f"{folder}: not a run ({cause}); give the --out folder of `fedwatt serve` or `simulate`, "
            "or a service's DIR/runs/NAME"
        )
    db, run_format = connect(folder, "ro")
    with contextlib.closing(db), explaining_damage(folder):
        db.execute("BEGIN")
        if not run_format or db.execute("SELECT task FROM run").fetchone() is None:
            raise NoRunError(
                f"{folder}: {DATABASE_FILE} is empty; start the run with `fedwatt serve` or `simulate`, or if it was "
                f"copied, copy it again with {DATABASE_FILE}-wal"
            )
        add_empty_tables(db, run_format)
        yield db


def latest_version(db: sqlite3.Connection) -> int | None:
    """Return the number of the run's latest version, or None if it has none yet."""
    version: int | None = db.execute("SELECT max(version) FROM versions").fetchone()[0]
    return version


def devices_without(db: sqlite3.Connection, version: int) -> set[str]:
    """Return the devices that have checked in to a run, and have not been given `version` as its final model."""
    given = "SELECT device FROM sessions WHERE outcome = 'delivered' AND version = ?"
    query = f"SELECT device FROM devices WHERE state != 'revoked' EXCEPT {given}"
    return {row["device"] for row in db.execute(query, (version,))}


def stamp_of(folder: Path) -> list[int]:
    """Return a value that changes whenever a run's database may have."""
    stamp = []
    for name in DATABASE_FILE, f"{DATABASE_FILE}-wal":
        with contextlib.suppress(OSError):
            if (stat := (folder / name).stat()).st_size:  # a reader may leave an empty log
                stamp += [stat.st_mtime_ns, stat.st_size]
    return stamp


def stored_task(db: sqlite3.Connection) -> Task:
    """Return the task with which the run was last served or simulated."""
    try:
        return from_json(db.execute("SELECT task FROM run").fetchone()["task"], Task)
    except SchemaError as error:
        raise sqlite3.DatabaseError(f"its task: {error}") from None


def stored_plan(db: sqlite3.Connection) -> Plan | None:
    """Return the run's privacy plan, or None if it has none yet. A run of format 3 or earlier never has."""
    text = dict(db.execute("SELECT * FROM run").fetchone()).get("privacy")
    try:
        return from_json(text, Plan) if text else None
    except SchemaError as error:
        raise sqlite3.DatabaseError(f"its privacy plan: {error}") from None
