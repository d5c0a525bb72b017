"""Reads and writes `queue.db`, the SQLite database with an entry for each task of a service.

Each call uses a connection of its own, so any thread or process may make it.
"""

import sqlite3
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, fields
from pathlib import Path

from fedwatt_coordinator.daemon.states import Entry, State
from fedwatt_coordinator.store.sqlite_errors import explaining_errors
from fedwatt_wire import FedwattError

SERVICE_FORMAT = 1  # of the service folder, stored as SQLite's user_version
BUSY_S = 30.0  # how long to wait for another process's transaction
_COLUMNS = ", ".join(field.name for field in fields(Entry))
# `Entry` explains the columns. Names must differ by more than case, which some file systems ignore.
_TABLE = """CREATE TABLE tasks (
    name TEXT PRIMARY KEY COLLATE NOCASE,
    task_json TEXT NOT NULL,
    inputs TEXT NOT NULL,
    priority INTEGER NOT NULL,
    submitted_unix_s REAL NOT NULL,
    state TEXT NOT NULL,
    detail TEXT NOT NULL,
    number INTEGER NOT NULL,
    first_started_unix_s REAL,
    started_unix_s REAL,
    due_unix_s REAL,
    yielded_unix_s REAL NOT NULL
)"""


class Queue:
    """The queue in the file `path`, which is created if it is missing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._connected("rwc") as db:
            if not _format_of(db):
                db.execute("BEGIN IMMEDIATE")
                if not _format_of(db):  # another process may have been quicker
                    db.execute(_TABLE)
                    db.execute(f"PRAGMA user_version = {SERVICE_FORMAT}")
            if _format_of(db) > SERVICE_FORMAT:
                raise FedwattError(f"{path}: its format is newer than {SERVICE_FORMAT}; upgrade fedwatt")

    def entries(self, states: Collection[State] = ()) -> list[Entry]:
        """Return the entries in any of these `states`, or else all, in the order in which they were submitted."""
        where = f"WHERE state IN ({','.join('?' * len(states))})" if states else ""
        with self._connected() as db:
            rows = db.execute(f"SELECT {_COLUMNS} FROM tasks {where} ORDER BY submitted_unix_s", tuple(states))
            return [Entry(*row) for row in rows]

    def find(self, name: str) -> Entry | None:
        """Return the entry of that name, in any letter case."""
        with self._connected() as db:
            return _find(db, name)

    def get(self, name: str) -> Entry:
        return _existing(self.find(name), name)

    def put(self, name: str, make: Callable[[Entry | None], Entry]) -> Entry:
        """Store what `make` returns for the entry called `name`, or for None if there is none, in one transaction."""
        with self._connected() as db:
            db.execute("BEGIN IMMEDIATE")
            row = astuple(entry := make(_find(db, name)))
            db.execute(f"REPLACE INTO tasks ({_COLUMNS}) VALUES ({','.join('?' * len(row))})", row)
        return entry

    def change(self, name: str, change: Callable[[Entry], Entry]) -> Entry:
        """Apply `change` to an entry in one transaction, and return the result."""
        return self.put(name, lambda entry: change(_existing(entry, name)))

    def remove(self, name: str) -> None:
        with self._connected() as db:
            db.execute("DELETE FROM tasks WHERE name = ?", (name,))

    @contextmanager
    def _connected(self, mode: str = "rw") -> Iterator[sqlite3.Connection]:
        """Yield a connection. A transaction that the block begins is committed, or rolled back after an exception."""
        with (
            explaining_errors(self.path, "restore it from a backup"),
            closing(sqlite3.connect(f"{self.path.as_uri()}?mode={mode}", BUSY_S, uri=True)) as db,
            db,
        ):
            yield db


def _format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _existing(entry: Entry | None, name: str) -> Entry:
    if entry is None:
        raise FedwattError(f"no task is called {name!r}; `fedwatt tasks` lists them")
    return entry


def _find(db: sqlite3.Connection, name: str) -> Entry | None:
    if not name.isascii():  # no name is, and SQLite refuses what is not valid Unicode
        return None
    row = db.execute(f"SELECT {_COLUMNS} FROM tasks WHERE name = ?", (name.strip(),)).fetchone()
    return Entry(*row) if row else None
