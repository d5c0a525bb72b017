"""Connects to `run.db`, a run's SQLite database, and explains what can go wrong with that file."""

import contextlib
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from fedwatt_wire import FedwattError

RUN_FORMAT = 5  # the version of the tables' layout, stored as SQLite's user_version
DATABASE_FILE = "run.db"
DAMAGE = (sqlite3.DatabaseError, UnicodeDecodeError, json.JSONDecodeError)  # what a damaged database can raise


class DamagedRunError(FedwattError):
    """A run's database cannot be read."""

    def __init__(self, folder: Path, cause: object) -> None:
        problem = f"damaged, or not a run's database ({cause}); restore it from a copy, or use another folder"
        if "is locked" in str(cause):
            problem = "another program has locked it; close that program"
        super().__init__(f"{folder / DATABASE_FILE}: {problem}")


class DiskError(FedwattError):
    """A run cannot be written, because the disk is full or failing."""

    def __init__(self, folder: Path, cause: object) -> None:
        fix = "free some space, and the same command resumes the run"
        super().__init__(f"{folder}: the disk is full or failing ({cause}); {fix}")

    @staticmethod
    def explains(error: Exception) -> bool:
        """Return whether this error is SQLite's "database or disk is full" or "disk I/O error"."""
        return isinstance(error, sqlite3.OperationalError) and "disk" in str(error)


@contextlib.contextmanager
def explaining_damage(folder: Path, errors: tuple[type[Exception], ...] = DAMAGE) -> Iterator[None]:
    """Within the block, turn `errors` into a `DiskError` if the disk is at fault, or else a `DamagedRunError`."""
    try:
        yield
    except errors as error:
        if DiskError.explains(error):
            raise DiskError(folder, error) from None
        raise DamagedRunError(folder, error) from None


def connect(folder: Path, mode: str) -> tuple[sqlite3.Connection, int]:
    """Open a run's database. Return the connection and the run format, which is 0 for an empty database.

    `mode` is SQLite's: "ro" to read, or "rwc" to read, write and create.
    """
    path, log_path = folder / DATABASE_FILE, folder / f"{DATABASE_FILE}-wal"
    # SQLite would delete the write-ahead log of an empty database, and the log may be all that is left of the run.
    if log_path.is_file() and log_path.stat().st_size and not (path.is_file() and path.stat().st_size):
        raise DamagedRunError(folder, f"it is empty beside its {log_path.name}")
    try:
        connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode={mode}", uri=True)
        (run_format,) = connection.execute("PRAGMA user_version").fetchone()
    except sqlite3.OperationalError as error:  # even to read a killed run, SQLite may have to write beside it
        if DiskError.explains(error):
            raise DiskError(folder, error) from None
        raise FedwattError(f"{path}: {error}; check that you may write to its folder, and that it has room") from None
    except DAMAGE as error:
        raise DamagedRunError(folder, error) from None
    if run_format > RUN_FORMAT:
        raise FedwattError(f"{path}: run format {run_format} is newer than {RUN_FORMAT}; upgrade fedwatt")
    connection.row_factory = sqlite3.Row
    return connection, run_format


def checked_latest_version(folder: Path) -> int | None:
    """Check the database for damage, and return the number of its latest version, or None if it has none."""
    db, run_format = connect(folder, "rwc")  # for a new run, this creates an empty database
    with contextlib.closing(db), explaining_damage(folder):
        if db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise DamagedRunError(folder, "SQLite's integrity check fails")
        if not run_format and db.execute("SELECT name FROM sqlite_master").fetchone():
            raise DamagedRunError(folder, "it has other tables")
        return db.execute("SELECT max(version) FROM versions").fetchone()[0] if run_format else None
