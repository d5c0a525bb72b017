"""Lists a service's devices from its inventory, whether or not the service is running."""

import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.inventory import sources
from fedwatt_coordinator.inventory.database import opened
from fedwatt_coordinator.inventory.query import KINDS, Query

Row = dict[str, Any]
MAX_SILENT_S = 30.0  # a service that is frozen or without its broker for longer has no device online

# The devices as they are now. `:start` is that of the running service, or -1. An online device is in contact all the
# time, and one that was online when a service ended was so until that service's last sign of life.
_DEVICES = """
    SELECT *, CASE
        WHEN status IN ('ready', 'offline', 'revoked') THEN status
        WHEN status = 'never connected' THEN 'unseen'
        WHEN status LIKE 'training%' THEN 'training'
        ELSE 'idle' END AS kind
    FROM (
        SELECT name, description, enrolment, certificate_expires_unix_s,
            CASE
                WHEN enrolment = 'revoked' THEN 'revoked'
                WHEN start = :start THEN state
                WHEN state IS NULL AND NOT EXISTS (SELECT 1 FROM costs WHERE device = name) THEN 'never connected'
                ELSE 'offline' END AS status,
            CASE
                WHEN start = :start THEN :now
                ELSE max(contact_unix_s, (SELECT total(alive_unix_s) FROM starts WHERE starts.start = devices.start))
                END AS last_contact_unix_s
        FROM devices WHERE state IS NOT NULL OR name NOT IN keepers)
"""
# A condition for each field of a `Query` that is set.
_FILTERS = {
    "state": "kind = :state",
    "dataset": "EXISTS (SELECT 1 FROM json_each(description, '$.datasets') WHERE value = :dataset COLLATE NOCASE)",
    "tag": "EXISTS (SELECT 1 FROM json_each(description, '$.tags') WHERE value = :tag COLLATE NOCASE)",
    "search": """(instr(lower(name || ' ' || status), lower(:search))
        OR EXISTS (SELECT 1 FROM json_tree(description) WHERE type = 'text' AND instr(lower(atom), lower(:search))))""",
}
_COSTS = {key: f"(SELECT total({key}) FROM costs WHERE device = name)" for key in ("sessions", "energy_j", "co2e_g")}
# Each order puts first the devices that an operator would look at.
_ORDERS = {
    "name": "name",
    "contact": "last_contact_unix_s, name",
    "expiry": "certificate_expires_unix_s NULLS LAST, name",
    "sessions": f"{_COSTS['sessions']} DESC, name",
    "energy": f"{_COSTS['energy_j']} DESC, name",
    "co2e": f"{_COSTS['co2e_g']} DESC, name",
}


@dataclass(frozen=True)
class Listing:
    """One consistent state of an inventory.

    `moment` has the parameters of `_DEVICES`. `problems` says why any run, or the register, could not be read.
    """

    db: sqlite3.Connection
    moment: dict[str, float]
    problems: list[str]

    def task_costs(self) -> dict[str, dict[str, float]]:
        """Return the `energy_j` and `co2e_g` of all runs of each task."""
        rows = self.db.execute("SELECT task, total(energy_j), total(co2e_g) FROM runs GROUP BY 1")
        return {task: {"energy_j": energy_j, "co2e_g": co2e_g} for task, energy_j, co2e_g in rows}

    def aggregators(self) -> list[Row]:
        """Return the aggregators that are online."""
        query = "SELECT * FROM aggregators WHERE :start >= 0 AND heard_unix_s > :now - :max_silent_s ORDER BY name"
        return [dict(row) for row in self.db.execute(query, self.moment | {"max_silent_s": MAX_SILENT_S})]

    def counts(self) -> dict[str, int]:
        """Return how many devices are in each kind of state."""
        rows = self.db.execute(f"SELECT kind, count(*) FROM ({_DEVICES}) GROUP BY 1", self.moment)
        return dict.fromkeys(KINDS, 0) | dict(rows.fetchall())

    def count(self, query: Query) -> int:
        """Return how many devices match, whatever the query's limit."""
        return int(self._select("count(*)", query).fetchone()[0])

    def devices(self, query: Query) -> Iterator[Row]:
        """Yield the devices as `fedwatt devices --json` prints them, without holding them all in memory."""
        clauses = f"ORDER BY {_ORDERS[query.sort]} LIMIT coalesce(:limit, -1) OFFSET :offset"
        costs = ", ".join(f"{sql} AS {key}" for key, sql in _COSTS.items())
        return map(_device, self._select(f"*, {costs}", query, clauses))

    def _select(self, columns: str, query: Query, clauses: str = "") -> sqlite3.Cursor:
        values = asdict(query)
        where = " AND ".join(["1", *(sql for key, sql in _FILTERS.items() if values[key])])
        return self.db.execute(f"SELECT {columns} FROM ({_DEVICES}) WHERE {where} {clauses}", self.moment | values)


def _device(row: sqlite3.Row) -> Row:
    stated = json.loads(row["description"] or "{}")
    return {
        "name": row["name"],
        "state": row["status"],
        "online": row["kind"] in ("training", "ready", "idle"),
        "idle": row["status"].removeprefix("idle: ") if row["kind"] == "idle" else None,
        "last_contact_unix_s": row["last_contact_unix_s"],
        "version": stated.get("version"),
        "hardware": {key: stated.get(key) for key in ("model", "threads", "memory_bytes")},
        "country": stated.get("country"),
        "zone": stated.get("zone"),
        "datasets": stated.get("datasets", []),
        "tags": stated.get("tags", []),
        "enrolled": row["enrolment"] == "enrolled",
        "certificate_expires_unix_s": row["certificate_expires_unix_s"],
        "sessions": int(row["sessions"]),
        "energy_j": row["energy_j"],
        "co2e_g": row["co2e_g"],
    }


@contextmanager
def listing(folder: ServiceFolder) -> Iterator[Listing]:
    """Bring the inventory's costs and enrolments up to date, and yield it."""
    with opened(folder.path) as db:
        problems, is_served = sources.copy_changed(db, folder), folder.is_served
        db.execute("BEGIN")
        latest, now_unix_s = db.execute("SELECT * FROM starts ORDER BY rowid DESC LIMIT 1").fetchone(), time.time()
        is_in_contact = is_served and latest and now_unix_s - latest["alive_unix_s"] < MAX_SILENT_S
        yield Listing(db, {"start": latest["start"] if is_in_contact else -1, "now": now_unix_s}, problems)
