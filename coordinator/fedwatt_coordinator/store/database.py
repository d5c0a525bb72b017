"""`run.db`. Writes gather in one transaction until `commit`."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from importlib.resources import files
from pathlib import Path
from typing import Any

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.store.prices import Prices
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Device, Ending, Usage
from fedwatt_wire.schema import to_json

RUN_FORMAT = 1
DATABASE_FILE = "run.db"


@dataclass(frozen=True)
class Version:
    version: int
    sha256: str
    elapsed_s: float
    co2e_g: float
    updates: int
    examples: float
    train_loss: float | None
    metrics: Mapping[str, float | None]

    @classmethod
    def of(cls, row: sqlite3.Row) -> "Version":
        return cls(**dict(row) | {"metrics": json.loads(row["metrics"])})


def connect(folder: Path, mode: str) -> tuple[sqlite3.Connection, int]:
    """Open the database in one of SQLite's modes. Also return its format, which is 0 while it is empty."""
    path = folder / DATABASE_FILE
    try:
        connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode={mode}", uri=True)
        (found,) = connection.execute("PRAGMA user_version").fetchone()
    except sqlite3.DatabaseError as error:
        raise FedwattError(f"{path}: {error}; give a folder that `fedwatt serve` wrote") from None
    if found > RUN_FORMAT:
        raise FedwattError(f"{path}: run format {found} is newer than {RUN_FORMAT}; upgrade fedwatt")
    connection.row_factory = sqlite3.Row
    return connection, found


class Database:
    def __init__(self, folder: Path, prices: Prices) -> None:
        self._prices = prices
        self._db, found = connect(folder, "rwc")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        if not found:
            self._db.executescript(files(__package__).joinpath("schema.sql").read_text("utf-8"))
        (self.sessions_co2e_g,) = self._db.execute("SELECT total(co2e_g) FROM sessions").fetchone()

    def commit(self) -> None:
        self._db.commit()

    def close(self) -> None:
        self._db.rollback()
        # One plain file can be copied, and read where nothing may be written. A reader can prevent this.
        with contextlib.suppress(sqlite3.OperationalError):
            self._db.execute("PRAGMA journal_mode = DELETE")
        self._db.close()

    def run(self) -> Any:
        """The row of the run, or None."""
        return self._db.execute("SELECT * FROM run").fetchone()

    def create_run(self, **columns: Any) -> None:
        self._insert("run", columns)

    def update_run(self, **columns: Any) -> None:
        self._db.execute(f"UPDATE run SET {_assignments(columns)}", columns)

    def latest_version(self) -> Version | None:
        row = self._db.execute("SELECT * FROM versions ORDER BY version DESC LIMIT 1").fetchone()
        return Version.of(row) if row else None

    def add_version(self, version: Version, sessions: Iterable[str]) -> None:
        self._insert("versions", asdict(version) | {"metrics": json.dumps(version.metrics)})
        for session in sessions:
            self.settle(session, "accepted", "")

    def session(self, session: str, device: str) -> sqlite3.Row | None:
        query = "SELECT * FROM sessions WHERE session = ? AND device = ?"
        row: sqlite3.Row | None = self._db.execute(query, (session, device)).fetchone()
        return row

    def usage(self, session: str) -> Usage:
        row = self._db.execute("SELECT * FROM sessions WHERE session = ?", (session,)).fetchone()
        return Usage(**{field.name: row[field.name] for field in fields(Usage)})

    def add_session(self, lease: Lease, unix_s: float) -> None:
        columns = {key: getattr(lease, key) for key in ("session", "device", "version", "started_s")}
        self._insert("sessions", columns | {"started_unix_s": unix_s})

    def settle(self, session: str, outcome: str, detail: str) -> None:
        self._db.execute("UPDATE sessions SET outcome = ?, detail = ? WHERE session = ?", (outcome, detail, session))

    def settle_abandoned(self) -> None:
        self._db.execute(
            "UPDATE sessions SET outcome = 'interrupted', detail = 'the coordinator died' WHERE outcome = 'running'"
        )

    def record(self, session: str, device: Device, usage: Usage, ending: Ending | None) -> None:
        """Replace an estimate with a newer one or, given an `ending`, with the device's log. A log is final."""
        old = self._db.execute("SELECT * FROM sessions WHERE session = ? AND imputed", (session,)).fetchone()
        if old is None:
            return
        columns = vars(usage) | {
            "imputed": ending is None,
            "device_outcome": ending,
            "device_model": device.model,
            "country": device.country,
            "threads": device.threads,
            "power": to_json(device.power),
        }
        row = dict(old) | columns
        self._db.execute(f"UPDATE sessions SET {_assignments(columns)} WHERE session = :session", row)
        self.sessions_co2e_g += self._prices.write(self._db, row, device.power) - old["co2e_g"]

    def price_again(self) -> None:
        self._prices.rewrite(self._db)
        (self.sessions_co2e_g,) = self._db.execute("SELECT total(co2e_g) FROM sessions").fetchone()

    def devices_owing_logs(self) -> set[str]:
        return {row["device"] for row in self._db.execute("SELECT DISTINCT device FROM sessions WHERE imputed")}

    def _insert(self, table: str, columns: Mapping[str, Any]) -> None:
        values = ", ".join(f":{name}" for name in columns)
        self._db.execute(f"REPLACE INTO {table} ({', '.join(columns)}) VALUES ({values})", columns)


def _assignments(columns: Iterable[str]) -> str:
    return ", ".join(f"{name} = :{name}" for name in columns)
