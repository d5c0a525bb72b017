"""Writes what a service's dispatcher sees of the devices to the inventory, in batches and from a thread of its own."""

import functools
import json
import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.inventory import sources
from fedwatt_coordinator.inventory.database import json_rows, opened
from fedwatt_wire import FedwattError
from fedwatt_wire.aggregators import Status
from fedwatt_wire.messages import Hello

log = logging.getLogger(__name__)

WRITE_EVERY_S = 2.0  # while anything has changed
ALIVE_EVERY_S = 5.0  # the most by which a last contact is too early after a kill
SOURCES_EVERY_S, SOURCES_CPU_SHARE = 5.0, 0.005  # runs and the register are copied this often, within this share
BATCH_ROWS, MAX_AGGREGATORS = 20_000, 1000

# A row without a description is of a device that has left. If it was not online, as when an absent device is revoked,
# that is no contact.
_WRITE = f"""
    INSERT INTO devices (name, description, state, contact_unix_s, start) SELECT {json_rows(5)}
        AND (json_extract(value, '$[1]') IS NOT NULL
            OR (SELECT start FROM devices WHERE name = json_extract(value, '$[0]')) = :start)
    ON CONFLICT (name) DO UPDATE SET description = coalesce(excluded.description, description), state = excluded.state,
        contact_unix_s = excluded.contact_unix_s, start = excluded.start
"""
_Row = tuple[str, str | None, str, float, int | None]  # the columns of `_WRITE`


@functools.lru_cache(maxsize=4096)  # most devices are alike, and so share one string
def _description(*values: object) -> str:
    keys = "version", "model", "threads", "memory_bytes", "country", "zone", "datasets", "tags"
    return json.dumps(
        {key: value for key, value in zip(keys, values, strict=True) if value},
        separators=(",", ":"),
        ensure_ascii=False,
    )


class Recorder:
    """Keeps the inventory of the service in `folder`.

    `changed`, `left` and `aggregator_reported` are for the dispatcher's observer.
    They only note the news, so they are quick and cannot fail.
    """

    def __init__(self, folder: ServiceFolder) -> None:
        self._folder, self._start = folder, secrets.randbits(48)
        self._unwritten: dict[str, _Row] = {}
        self._aggregators: dict[str, tuple[object, ...]] = {}  # the rows of their table
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._alive_due_s = self._sources_due_s = 0.0
        self._connected_unix_s, self._has_warned = time.time(), False

    def note_connected(self) -> None:
        """Note that the service is working and has its broker, and so is in contact with every online device."""
        self._connected_unix_s = time.time()

    def changed(self, device: str, hello: Hello, state: str) -> None:
        """Note that a device is online, in this `state`."""
        stated = hello.device
        hardware = stated.model, stated.threads, stated.memory_bytes, stated.country, stated.zone
        description = _description(hello.version, *hardware, hello.datasets, hello.tags)
        with self._lock:
            self._unwritten[device] = device, description, state, time.time(), self._start

    def left(self, device: str, state: str, silent_s: float) -> None:
        """Note that a device is no longer online. It was last heard `silent_s` ago."""
        with self._lock:
            description = self._unwritten[device][1] if device in self._unwritten else None
            self._unwritten[device] = device, description, state, time.time() - silent_s, None

    def aggregator_reported(self, name: str, status: Status | None) -> None:
        """Note an aggregator's latest `status`, or that it has left if that is None."""
        with self._lock:
            if status is None:
                self._aggregators.pop(name, None)
            elif name in self._aggregators or len(self._aggregators) < MAX_AGGREGATORS:
                machine = status.machine and status.machine.model
                sessions = min(sum(status.sessions.values()), 2**53)  # so that SQLite can store any claim
                self._aggregators[name] = name, machine, sessions, status.capacity, status.fault, time.time()

    @contextmanager
    def running(self) -> Iterator["Recorder"]:
        """Write in the background for the length of a `with` block, and a last time as it ends."""
        thread = threading.Thread(target=self._keep_writing, name="inventory", daemon=True)
        self.write()
        thread.start()
        try:
            yield self
        finally:
            self._stopped.set()
            thread.join()
            self._sources_due_s = 0.0
            self.write()

    def write(self) -> None:
        """Write what has changed. If that fails, warn once and keep it for the next time."""
        try:
            with opened(self._folder.path) as db:
                db.execute("PRAGMA synchronous = NORMAL")  # a power cut may lose the last seconds
                self._write_devices(db)
                self._write_aggregators(db)
                self._copy_sources_if_due(db)
        except (FedwattError, OSError) as error:
            if not self._has_warned:
                log.warning("the inventory is out of date, but training goes on: %s", error)
            self._has_warned = True
        else:
            self._has_warned = False

    def _keep_writing(self) -> None:
        while not self._stopped.wait(WRITE_EVERY_S):
            if self._unwritten or time.monotonic() >= self._alive_due_s:
                self.write()

    def _write_devices(self, db: sqlite3.Connection) -> None:
        with self._lock:
            taken, self._unwritten = self._unwritten, {}
        try:
            with db:
                rows = iter(taken.values())
                while batch := list(islice(rows, BATCH_ROWS)):
                    db.execute(_WRITE, {"rows": json.dumps(batch), "start": self._start})
                db.execute("REPLACE INTO starts VALUES (?, ?)", (self._start, self._connected_unix_s))
        except sqlite3.Error:
            with self._lock:
                self._unwritten = taken | self._unwritten
            raise
        self._alive_due_s = time.monotonic() + ALIVE_EVERY_S - WRITE_EVERY_S

    def _write_aggregators(self, db: sqlite3.Connection) -> None:
        with self._lock:
            rows = json.dumps(list(self._aggregators.values()))
        with db:
            db.execute("DELETE FROM aggregators")
            db.execute(f"INSERT INTO aggregators SELECT {json_rows(6)}", {"rows": rows})

    def _copy_sources_if_due(self, db: sqlite3.Connection) -> None:
        if time.monotonic() >= self._sources_due_s:
            cpu_s = time.thread_time()
            sources.copy_changed(db, self._folder)
            wait_s = max(SOURCES_EVERY_S, (time.thread_time() - cpu_s) / SOURCES_CPU_SHARE)
            self._sources_due_s = time.monotonic() + wait_s
