"""Writes `run.db`, the SQLite database with a run's versions and its ledger of sessions.

`schema.sql` explains the tables. A run writes through `Database`, and reports read through `reading.py`.
To price a session is to work out its joules and CO2e. A session is `imputed`, which means estimated by the coordinator,
until its device's usage record arrives. This file calls that record the device's *log*, as the wire protocol does.
"""

import contextlib
import functools
import json
import sqlite3
from collections.abc import Iterable, Mapping
from dataclasses import fields
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any

from fedwatt_coordinator.algorithms import Update, Version
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.privacy.plan import Plan
from fedwatt_coordinator.store.connection import RUN_FORMAT, connect
from fedwatt_coordinator.store.grids import Location
from fedwatt_coordinator.store.migration import migrate
from fedwatt_coordinator.store.prices import Prices, update_session
from fedwatt_coordinator.store.reading import devices_without, stored_plan, stored_task
from fedwatt_coordinator.store.session_kinds import DEVICE_SESSIONS, TRAINING_SESSIONS
from fedwatt_coordinator.task.settings import Task
from fedwatt_privacy.participation import Participations
from fedwatt_wire.messages import Device, Ending, Usage
from fedwatt_wire.schema import to_json


class Database:
    """A run's connection for writing `run.db`. It creates or migrates the tables as needed.

    Writes gather in one transaction until `commit`. With `is_durable`, each commit is synced to disk, so that it
    survives a power cut. A simulation does without that, as a replay rebuilds its database.

    Two running totals save a query: `sessions_co2e_g` covers all sessions, and `logged_co2e_g` only those whose device
    has sent its log.
    """

    def __init__(self, folder: Path, prices: Prices, *, is_durable: bool) -> None:
        self._prices, self._is_durable = prices, is_durable
        self._db, run_format = connect(folder, "rwc")
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
        if not run_format:
            self._db.executescript(files(__package__).joinpath("schema.sql").read_text("utf-8"))
        elif run_format < RUN_FORMAT:
            migrate(self._db, folder, run_format)
        self._add_up()

    def commit(self) -> None:
        self._db.commit()

    def rollback(self) -> None:
        self._db.rollback()

    def commit_version(self) -> None:
        """Commit, and for a durable run move the write-ahead log into run.db, so that run.db alone is complete."""
        self._db.commit()
        if self._is_durable:
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        """Discard the writes since the last commit, and close the database."""
        self._db.rollback()
        # Leave WAL mode, so that the run is one file that can be copied, or read in a read-only folder. This fails
        # harmlessly while another connection is reading, and the checkpoint then still completes that file.
        with contextlib.suppress(sqlite3.OperationalError):
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            self._db.execute("PRAGMA journal_mode = DELETE")
        self._db.close()

    def run(self) -> Any:
        """Return the one row of the table `run`, or None if the run is new."""
        return self._db.execute("SELECT * FROM run").fetchone()

    def task(self) -> Task:
        """Return the task with which the run was last served or simulated."""
        return stored_task(self._db)

    def plan(self) -> Plan | None:
        return stored_plan(self._db)

    def participations(self) -> Participations:
        """Return the versions that each device's updates have entered. They commit together with those versions."""
        query = (
            "SELECT device, count(*), max(version + staleness + 1) FROM sessions WHERE outcome = 'accepted' GROUP BY 1"
        )
        rows = self._db.execute(query).fetchall()
        return Participations({row[0]: row[1] for row in rows}, {row[0]: row[2] for row in rows})

    def create_run(self, **columns: Any) -> None:
        """Insert the one row of the table `run`."""
        self._insert("run", columns)

    def update_run(self, **columns: Any) -> None:
        """Set these columns in the one row of the table `run`."""
        assignments = ", ".join(f"{name} = :{name}" for name in columns)
        self._db.execute(f"UPDATE run SET {assignments}", columns)

    def note_rewrite(self) -> None:
        """Tell live readers to read the run anew. They assume that a logged session with an outcome never changes."""
        self._db.execute("UPDATE run SET revision = revision + 1")

    def version(self, number: int | None = None) -> Version | None:
        """Return the version of that number, by default the latest, or None if there is none."""
        query = "SELECT * FROM versions WHERE version = coalesce(?, (SELECT max(version) FROM versions))"
        row = self._db.execute(query, (number,)).fetchone()
        return Version(**dict(row) | {"metrics": json.loads(row["metrics"])}) if row else None

    def parts_state(self, version: int) -> str:
        """Return, as JSON, the state that the algorithm's parts (such as the optimiser) had at a version."""
        row = self._db.execute("SELECT state FROM parts_state WHERE version = ?", (version,)).fetchone()
        return row["state"] if row else "{}"

    def set_parts_state(self, version: int, state_json: str) -> None:
        """Store the parts' state at a version, and delete older states but the one just before.

        That one is kept in case the latest checkpoint is damaged, and the run must fall back by one version.
        """
        self._db.execute("DELETE FROM parts_state WHERE version < ?", (version - 1,))
        self._insert("parts_state", {"version": version, "state": state_json})

    def has_version(self, sha256: str | None) -> bool:
        """Return whether some version's weights have this hash."""
        return self._db.execute("SELECT 1 FROM versions WHERE sha256 = ?", (sha256,)).fetchone() is not None

    def drop_version(self, version: int) -> None:
        """Delete the latest version, whose checkpoint is damaged. Mark the sessions that made it as interrupted."""
        self._db.execute("DELETE FROM versions WHERE version = ?", (version,))
        self.note_rewrite()
        self._db.execute(
            "UPDATE sessions SET outcome = 'interrupted', detail = 'its version was damaged', staleness = NULL "
            # A session's `version + staleness` is the version that was the latest when its update was aggregated.
            "WHERE outcome = 'accepted' AND version + staleness = ?",
            (version - 1,),
        )

    def all_metrics(self) -> list[dict[str, float | None]]:
        """Return the metrics of each version, from version 0."""
        return [json.loads(text) for (text,) in self._db.execute("SELECT metrics FROM versions ORDER BY version")]

    def add_version(self, version: Version, updates: Iterable[Update]) -> None:
        """Insert or replace a version, and mark the sessions of its `updates` as accepted."""
        self._insert("versions", vars(version) | {"metrics": json.dumps(version.metrics)})
        self._db.executemany(
            "UPDATE sessions SET outcome = 'accepted', detail = '', staleness = ? WHERE session = ?",
            ((update.staleness, update.session) for update in updates),
        )

    def set_day(self, start_unix_s: float, cap: int, devices: list[float]) -> None:
        """Record a day of a green schedule.

        `devices` says how many devices plan to train in each half hour, and `cap` is the schedule's limit on that.
        """
        self._insert("days", {"start_unix_s": start_unix_s, "cap": cap, "devices": json.dumps([*map(round, devices)])})

    def set_personal_scores(
        self, device: str, version: int, tag: str, count: int, metrics: Mapping[str, Any], undone: str | None
    ) -> None:
        """Insert or replace a device's row in the table `personal_scores`."""
        row = device, version, tag, count, json.dumps(metrics), undone
        self._db.execute("REPLACE INTO personal_scores VALUES (?, ?, ?, ?, ?, ?)", row)

    def keep_personal_scores(self, tag: str) -> set[str]:
        """Delete the personal scores of any other model than `tag`, and return the devices that have scored that."""
        self._db.execute("DELETE FROM personal_scores WHERE tag != ?", (tag,))
        return {row["device"] for row in self._db.execute("SELECT device FROM personal_scores")}

    def clear(self) -> None:
        """Delete the run, its versions, its sessions and its schedule, so that a simulation can start again."""
        for table in "run", "versions", "sessions", "days", "personal_scores":
            self._db.execute(f"DELETE FROM {table}")
        self._add_up()

    def session(self, session: str, device: str) -> sqlite3.Row | None:
        """Return a session's row, or None if this device has had no such session."""
        query = "SELECT * FROM sessions WHERE session = ? AND device = ?"
        row: sqlite3.Row | None = self._db.execute(query, (session, device)).fetchone()
        return row

    def usage(self, session: str) -> Usage:
        """Return a session's times and bytes, as last recorded."""
        row = self._db.execute("SELECT * FROM sessions WHERE session = ?", (session,)).fetchone()
        return Usage(**{field.name: row[field.name] for field in fields(Usage)})

    def add_session(self, lease: Lease, unix_s: float, **more: Any) -> None:
        """Insert a session that began at `unix_s`, with any `more` columns."""
        columns = {key: getattr(lease, key) for key in ("session", "device", "version", "started_s")}
        self._insert("sessions", columns | more | {"started_unix_s": unix_s})

    def add_ended_session(self, lease: Lease, unix_s: float, device: Device, usage: Usage, **more: Any) -> None:
        """Insert a whole session at once, as the simulator does. `more` holds its outcome and its priced columns."""
        self.add_session(lease, unix_s, imputed=0, **(vars(usage) | _device_columns(device) | more))
        self.sessions_co2e_g += more["co2e_g"]
        self.logged_co2e_g += more["co2e_g"]

    def add_server_session(
        self, lease: Lease, unix_s: float, machine: Device, usage: Usage, outcome: str, detail: str = ""
    ) -> None:
        """Price and insert a keeper's or an aggregator's work, as a session that lasted until the lease's deadline."""
        figures = self._prices.figures(vars(usage) | {"imputed": False}, machine, unix_s)
        ending = {"outcome": outcome, "detail": detail, "device_outcome": "completed", "ended_s": lease.deadline_s}
        self.add_ended_session(lease, unix_s, machine, usage, **ending, **figures)

    def end_session(self, session: str, ended_s: float) -> None:
        """Record when a session ended, on the run's clock. Its outcome may come later, through `settle`."""
        self._db.execute("UPDATE sessions SET ended_s = ? WHERE session = ?", (ended_s, session))

    def settle(self, session: str, outcome: str, detail: str) -> None:
        """Record a session's outcome."""
        self._db.execute("UPDATE sessions SET outcome = ?, detail = ? WHERE session = ?", (outcome, detail, session))

    def add_intervention(self, session: str, what: str) -> None:
        """Note `what` the coordinator shrank, capped or left out in a session, unless that is noted already."""
        self._db.execute(
            "UPDATE sessions SET intervention = ltrim(intervention || '; ' || :what, '; ') "
            "WHERE session = :session AND NOT instr(intervention, :what)",
            {"session": session, "what": what},
        )

    def set_device(self, name: str, device: Device, state: str, unix_s: float) -> None:
        """Insert or replace a device's row, with the `state` that it has been in since `unix_s`."""
        row = name, device.model, device.country, state, unix_s
        self._db.execute("REPLACE INTO devices VALUES (?, ?, ?, ?, ?)", row)

    def mark_device(self, name: str, state: str) -> None:
        """Set the state of a device that is offline, if the run knows it."""
        # As in `set_device`, the row is replaced. That gives it a new rowid, by which live readers find changes.
        row = "SELECT device, device_model, country, ?, since_unix_s FROM devices WHERE device = ?"
        self._db.execute(f"REPLACE INTO devices {row}", (state, name))

    def mark_all_offline(self) -> None:
        """Take the devices that an earlier coordinator left online offline, as of its last heartbeat."""
        beat_s = "(SELECT total(unix_s) FROM heartbeat)"
        since = f"CASE WHEN state IN ('offline', 'revoked') THEN since_unix_s ELSE max(since_unix_s, {beat_s}) END"
        self._db.execute(f"UPDATE devices SET state = 'offline', since_unix_s = {since}")
        self._db.execute(f"UPDATE presence SET until_unix_s = max(from_unix_s, {beat_s}) WHERE until_unix_s IS NULL")
        self.note_rewrite()

    def begin_presence(self, name: str, device: Device, unix_s: float) -> int | None:
        """Record that a device has come online. Return the number of that spell, for `end_presence`."""
        row = name, device.model, device.country, device.zone, device.standby and to_json(device.standby), unix_s
        return self._db.execute("INSERT INTO presence VALUES (?, ?, ?, ?, ?, ?, NULL)", row).lastrowid

    def end_presence(self, spell: int | None, unix_s: float) -> None:
        self._db.execute("UPDATE presence SET until_unix_s = max(from_unix_s, ?) WHERE rowid = ?", (unix_s, spell))

    def set_heartbeat(self, unix_s: float, activity_json: str) -> None:
        self._insert("heartbeat", {"rowid": 1, "unix_s": unix_s, "activity": activity_json})

    def interrupt_running(self, detail: str) -> None:
        """Mark every session that has no outcome yet as interrupted."""
        self._db.execute("UPDATE sessions SET outcome = 'interrupted', detail = ? WHERE outcome = 'running'", (detail,))

    def record(self, session: str, device: Device, usage: Usage, ending: Ending | None) -> None:
        """Store a session's `usage`, price it, and update the running totals.

        Without an `ending`, the usage is the coordinator's latest estimate. With one, it is from the device's own log.
        A log is final: later calls for that session do nothing, as do calls for an unknown session.
        """
        old = self._db.execute("SELECT * FROM sessions WHERE session = ? AND imputed", (session,)).fetchone()
        if old is None:
            return
        columns = vars(usage) | _device_columns(device) | {"imputed": ending is None, "device_outcome": ending}
        row = dict(zip(old.keys(), old, strict=True)) | columns
        # A session that was priced before keeps its carbon intensity, unless its country or zone has changed.
        # The column `power` is NULL until the session is first priced.
        if old["power"] and (old["country"], old["zone"]) == Location.of(device):
            figures = self._prices.figures_again(row, device.power)
        else:
            figures = self._prices.figures(row, device, old["started_unix_s"])
        update_session(self._db, session, columns | figures)
        self.sessions_co2e_g += figures["co2e_g"] - old["co2e_g"]
        if ending:
            self.logged_co2e_g += figures["co2e_g"]

    def price_again(self, *, use_series: bool) -> None:
        """Price every session again under the task's [carbon] settings, and update the running totals.

        With `use_series`, a session that the user's time series covers takes its carbon intensity from there. Any other
        session keeps its stored intensity.
        """
        self._prices.rewrite(self._db, use_series=use_series)
        self.note_rewrite()
        self._add_up()

    def revise_by_feed(self, max_sessions: int | None = None) -> list[bool]:
        """Price again the sessions for which the feed now has a better value. Return whether each had finished."""
        revised = islice(self._prices.revise(self._db), max_sessions)
        were_finished = [row["outcome"] != "running" and not row["imputed"] for row in revised]
        if were_finished:
            self._add_up()
        if any(were_finished):
            self.note_rewrite()
        return were_finished

    def unlogged(self, sessions: Iterable[str]) -> list[str]:
        """Return those of the `sessions` whose device has not sent its log yet."""
        query = "SELECT 1 FROM sessions WHERE session = ? AND imputed"
        return [session for session in sessions if self._db.execute(query, (session,)).fetchone()]

    def devices(self) -> set[str]:
        """Return the names of the devices that have had a session."""
        return {row["device"] for row in self._db.execute(f"SELECT DISTINCT device FROM {DEVICE_SESSIONS}")}

    def screen_totals_s(self) -> dict[str, float]:
        """Return for how long each device has kept its screen lit, by its own logs, if it has at all."""
        query = "SELECT device, total(screen_s) FROM sessions WHERE screen_s AND NOT imputed GROUP BY device"
        return dict(self._db.execute(query).fetchall())

    def devices_with_bundle(self) -> set[str]:
        """Return the names of the devices that have got through a session's download."""
        query = "SELECT DISTINCT device FROM sessions WHERE compute_s > 0 OR outcome IN ('accepted', 'delivered')"
        return {row["device"] for row in self._db.execute(query)}

    def last_training_sessions(self) -> dict[str, str]:
        """Return the name of each device's last session in which, by its own log, it trained to the end."""
        completed = f"{TRAINING_SESSIONS} AND device_outcome = 'completed' AND (batched OR stepping_s)"
        rows = self._db.execute(f"SELECT device, session FROM {completed} ORDER BY started_s")
        return {row["device"]: row["session"] for row in rows}

    def devices_without(self, version: int) -> set[str]:
        return devices_without(self._db, version)

    def owed_logs(self) -> dict[str, set[str]]:
        """Return the sessions whose logs have not come, by device."""
        owed: dict[str, set[str]] = {}
        for row in self._db.execute("SELECT device, session FROM sessions WHERE imputed"):
            owed.setdefault(row["device"], set()).add(row["session"])
        return owed

    def _add_up(self) -> None:
        """Compute the two running totals, `sessions_co2e_g` and `logged_co2e_g`, from the table of sessions."""
        query = "SELECT total(co2e_g), total(CASE WHEN NOT imputed THEN co2e_g END) FROM sessions"
        self.sessions_co2e_g, self.logged_co2e_g = self._db.execute(query).fetchone()

    def _insert(self, table: str, columns: Mapping[str, Any]) -> None:
        """Insert a row, in place of any row with the same primary key."""
        statement = f"REPLACE INTO {table} ({', '.join(columns)}) VALUES ({','.join('?' * len(columns))})"
        self._db.execute(statement, tuple(columns.values()))


@functools.lru_cache(maxsize=1024)
def _device_columns(device: Device) -> dict[str, Any]:
    """Return the columns of the table `sessions` that describe the device."""
    columns = {key: getattr(device, key) for key in ("threads", "memory_bytes")} | Location.of(device)._asdict()
    return columns | {"device_model": device.model, "power": to_json(device.power)}
