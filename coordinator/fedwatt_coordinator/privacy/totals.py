"""`privacy.db` in a service folder: the privacy that each device has spent over all runs, and the fleet's total.

The service and its tasks' processes all open it. Runs compose as in an agent's own account: each is charged in full,
and the squares of their mu add up. A charge is never taken back. So that restoring a backup cannot undo one either,
each is also written to a copy in the user's state folder, which the service merges when it starts.
"""

import logging
import math
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from fedwatt_agent.cli.options import default_state_root
from fedwatt_privacy.accounting import DEFAULT_DELTA, total_epsilon
from fedwatt_wire import FedwattError
from fedwatt_wire.topics import check_name

log = logging.getLogger(__name__)

TOTALS_FILE, TOTALS_FORMAT = "privacy.db", 1
BUSY_S = 60.0  # the longest wait for another process's transaction
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS fleet (id TEXT NOT NULL, max_epsilon REAL);
    CREATE TABLE IF NOT EXISTS charges (
        device TEXT, run TEXT, mu REAL, unprotected TEXT, PRIMARY KEY (device, run, mu, unprotected)
    ) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS holds (
        device TEXT, run TEXT, mu REAL NOT NULL, folder BLOB NOT NULL, PRIMARY KEY (device, run)
    ) WITHOUT ROWID;
    PRAGMA user_version = {TOTALS_FORMAT};
    COMMIT;"""
_ADD_CHARGE = "INSERT OR IGNORE INTO charges VALUES (?, ?, ?, ?)"


class Charge(NamedTuple):
    """A device has trained for a run.

    Without differential privacy, `mu` is 0, `unprotected` is the dataset, and `run` is empty. So a task that repeats
    without end adds only one charge to each device.
    """

    device: str
    run: str
    mu: float
    unprotected: str


@dataclass(frozen=True)
class Total:
    """What one device has spent in `runs` runs with differential privacy.

    That says nothing of its `unprotected` datasets, on which it has also trained without noise.
    """

    epsilon: float
    delta: float
    runs: int
    unprotected: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.epsilon:.3g}" + (f"; unbounded for {', '.join(self.unprotected)}" if self.unprotected else "")


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise FedwattError(f"{path}: {error}; check the disk, or restore it from a backup") from None


def _connect(path: Path) -> sqlite3.Connection:
    """Open an account's database, and create it if it is new."""
    db = sqlite3.connect(path, timeout=BUSY_S, isolation_level=None)
    (stored_format,) = db.execute("PRAGMA user_version").fetchone()
    if stored_format > TOTALS_FORMAT:
        raise FedwattError(f"{path}: format {stored_format} is newer than {TOTALS_FORMAT}; upgrade fedwatt")
    if not stored_format:
        db.executescript(_SCHEMA)
    return db


class Totals:
    """The account of the service in `service_dir`. `max_epsilon` is the fleet's total, if it has one."""

    max_epsilon: float | None

    def __init__(self, service_dir: Path) -> None:
        self._path = service_dir / TOTALS_FILE
        with _explaining(self._path):
            self._db = _connect(self._path)
        with self.transaction(is_durable=True) as db:
            db.execute(
                "INSERT INTO fleet SELECT ?, NULL WHERE NOT EXISTS (SELECT 1 FROM fleet)", [secrets.token_hex(8)]
            )
            name, self.max_epsilon = db.execute("SELECT id, max_epsilon FROM fleet").fetchone()
        self.copy_path = default_state_root() / "_privacy" / f"{check_name(f'{self._path}: its id', name)}.db"
        self._copy: sqlite3.Connection | None = None
        self._has_warned = False

    def close(self) -> None:
        for db in filter(None, (self._db, self._copy)):
            db.close()

    @contextmanager
    def transaction(self, *, is_durable: bool = False) -> Iterator[sqlite3.Connection]:
        """Shut out other writers for a `with` block, and then commit. Unless `is_durable`, a power cut may undo it."""
        with _explaining(self._path), self._db:
            self._db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db

    def add(self, charges: Sequence[Charge]) -> None:
        """Put charges on disk, in place of any holds for them. One that is there already counts only once."""
        with self.transaction(is_durable=True) as db:
            db.executemany(_ADD_CHARGE, charges)
            db.executemany("DELETE FROM holds WHERE device = ? AND run = ?", [charge[:2] for charge in charges])
        self._add_to_copy(charges)

    def start_service(self, max_epsilon: float | None) -> None:
        """Merge the copy, and set the fleet's total. None keeps the stored total, and infinity lifts it."""
        with self.transaction(is_durable=True) as db:
            if max_epsilon is not None:
                self.max_epsilon = max_epsilon if math.isfinite(max_epsilon) else None
                db.execute("UPDATE fleet SET max_epsilon = ?", [self.max_epsilon])
            if self.copy_path.exists():
                with _explaining(self.copy_path), closing(_connect(self.copy_path)) as copy:
                    db.executemany(_ADD_CHARGE, copy.execute("SELECT * FROM charges"))
        if self.max_epsilon:
            log.info("the fleet's total is epsilon %g at delta %g for each device", self.max_epsilon, DEFAULT_DELTA)

    def _add_to_copy(self, charges: Sequence[Charge]) -> None:
        try:
            if self._copy is None:
                self.copy_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._copy = _connect(self.copy_path)
            with self._copy:
                self._copy.execute("BEGIN IMMEDIATE")
                self._copy.executemany(_ADD_CHARGE, charges)
        except (OSError, sqlite3.DatabaseError) as error:
            if not self._has_warned:
                log.warning("%s: %s; restoring a backup would forget the privacy spent since", self.copy_path, error)
            self._has_warned = True


def _rows(service_dir: Path, query: str) -> Iterator[Any]:
    """Yield the rows of a query, or none if the service has no account yet."""
    if (path := service_dir / TOTALS_FILE).exists():
        with _explaining(path), closing(_connect(path)) as db:
            yield from db.execute(query)


def read_max_epsilon(service_dir: Path) -> float | None:
    """Return the fleet's total, or None if it has none."""
    totals: list[float | None] = [row[0] for row in _rows(service_dir, "SELECT max_epsilon FROM fleet")]
    return totals[0] if totals else None


def read_totals(service_dir: Path) -> dict[str, Total]:
    """Return the total of each device that has trained for the service, whether or not that is running."""

    @cache  # most devices have been in the same runs
    def total_of(runs: tuple[tuple[float, str], ...]) -> Total:
        mus = [mu for mu, _ in runs if mu]
        unprotected = sorted({dataset for mu, dataset in runs if not mu})
        return Total(total_epsilon(mus), DEFAULT_DELTA, len(mus), tuple(unprotected))

    rows = _rows(service_dir, "SELECT device, mu, unprotected FROM charges ORDER BY device, run")
    return {device: total_of(tuple(row[1:] for row in own)) for device, own in groupby(rows, lambda row: row[0])}
