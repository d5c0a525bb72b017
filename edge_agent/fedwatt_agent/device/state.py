"""The agent's database: facts such as its name, and the usage records that the coordinator does not have yet.

A "log" here is one session's usage record, after its message `Log`. It is not the output of `logger`.
"""

import logging
import sqlite3
from pathlib import Path

from fedwatt_wire import FedwattError
from fedwatt_wire.files import lock_folder
from fedwatt_wire.messages import Log
from fedwatt_wire.schema import from_json, to_json

logger = logging.getLogger(__name__)

# The format of the whole state folder. 2 added the final model in `model/`, and 3 the account in privacy.json. 4 has a
# final model for each task and caches for each dataset, and keeps residuals in the cache; see `Residuals.adopt`.
STATE_FORMAT = 4
MAX_LOGS = 10_000  # undelivered logs to keep; beyond that, the oldest are deleted

_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE logs (session TEXT PRIMARY KEY, log TEXT NOT NULL);
PRAGMA user_version = {STATE_FORMAT};
COMMIT;
"""


class State:
    """The database in an agent's state folder. It locks the folder against other agents until `close`."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder, self._last_error = folder, ""
        self._lock = lock_folder(folder, "another agent is using this folder; give each its own --id or --state")
        path = folder / "agent.db"
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            (stored_format,) = self._db.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            self._lock.close()
            raise FedwattError(f"{path}: {error}; move it away to start afresh") from None
        if stored_format > STATE_FORMAT:
            self.close()
            raise FedwattError(f"{path}: state format {stored_format} is newer than {STATE_FORMAT}; upgrade fedwatt")
        self._db.execute("PRAGMA journal_mode = WAL")
        # A kill loses nothing. A power cut may lose the last log, which the coordinator then estimates.
        self._db.execute("PRAGMA synchronous = NORMAL")
        if stored_format == 0:  # a new database
            self._db.executescript(_SCHEMA)
        elif stored_format < STATE_FORMAT:  # the tables are the same, and an older folder only lacks some files
            self._write(f"PRAGMA user_version = {STATE_FORMAT}", ())

    def close(self) -> None:
        self._db.close()
        self._lock.close()

    def recall(self, key: str) -> str | None:
        """Return a stored fact, or None."""
        row = self._db.execute("SELECT value FROM facts WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def remember(self, key: str, value: str) -> str:
        """Store a fact, and return its value."""
        self._write("REPLACE INTO facts VALUES (?, ?)", (key, value))
        return value

    def logs(self) -> list[Log]:
        """Return the undelivered logs, the oldest first."""
        return [from_json(text, Log) for (text,) in self._db.execute("SELECT log FROM logs ORDER BY rowid")]

    def record(self, log: Log) -> None:
        """Store a session's usage record, replacing any earlier one of that session."""
        self._write("REPLACE INTO logs VALUES (?, ?)", (log.session, to_json(log)))
        # Delete all but the newest `MAX_LOGS`. Logs pile up only from runs whose coordinator never came back.
        self._write(
            "DELETE FROM logs WHERE rowid IN (SELECT rowid FROM logs ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            (MAX_LOGS,),
        )

    def forget(self, session: str) -> None:
        """Delete a session's usage record. Unlike `remember` and `recall`, this does not concern facts."""
        self._write("DELETE FROM logs WHERE session = ?", (session,))

    def _write(self, statement: str, values: tuple[object, ...]) -> None:
        """Run a statement, and only log a failure. On a full disk the agent still sends its logs, from memory."""
        try:
            self._db.execute(statement, values)
        except sqlite3.OperationalError as error:
            if str(error) != self._last_error:
                logger.error("%s: %s; free some space there", self.folder, error)
            self._last_error = str(error)
