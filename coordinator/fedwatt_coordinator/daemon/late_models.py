"""Decides when a finished run is served again, to give its final model to devices that were off when it ended.

That happens when a device comes online which the run had seen and has not given the model. It applies to a task's
latest run, for `MAX_AGE_S` after its last training. The pause between two such deliveries grows with the run's age, so
a device that cannot take the model causes only about a hundred of them.
"""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.dispatch.matching import knows_one_run
from fedwatt_coordinator.store.reading import devices_without, latest_version, reading, stored_task
from fedwatt_coordinator.store.session_kinds import TRAINING_SESSIONS
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Hello

MAX_AGE_S = 30 * 86400.0
MIN_PAUSE_S, PAUSE_SHARE = 10.0, 0.1  # the share is of the run's age


@dataclass
class _Owed:
    """The `devices` that lack a run's model. Once any have `returned`, it may be served from `next_s`."""

    devices: set[str] = field(default_factory=set)
    trained_unix_s: float = 0.0
    returned: set[str] = field(default_factory=set)
    next_s: float = 0.0

    @classmethod
    def read(cls, path: Path) -> "_Owed":
        with suppress(FedwattError), reading(path) as db:
            version = latest_version(db)
            (trained_unix_s,) = db.execute(f"SELECT max(started_unix_s) FROM {TRAINING_SESSIONS}").fetchone()
            if version and stored_task(db).stop.deliver and time.time() - (trained_unix_s or 0.0) < MAX_AGE_S:
                return cls(devices_without(db, version), trained_unix_s)
        return cls()


class LateModels:
    """Follows the finished runs of the service's `folder`."""

    def __init__(self, folder: ServiceFolder) -> None:
        self._folder = folder
        self._arrived: set[str] = set()
        self._owed: dict[Path, _Owed] = {}  # by the run's folder

    @property
    def has_news(self) -> bool:
        """Whether `due` may have anything to return."""
        return bool(self._arrived) or any(owed.returned for owed in self._owed.values())

    def arrived(self, device: str, hello: Hello) -> None:
        """Note that a device has come online. One that knows one run at a time is sent no late model."""
        if not knows_one_run(hello):
            self._arrived.add(device)

    def reread(self, path: Path) -> None:
        """Take in what a process has done to the run at `path`."""
        if old := self._owed.get(path):
            self._owed[path] = new = _Owed.read(path)
            new.returned, new.next_s = old.returned & new.devices, old.next_s

    def due(self, entries: Iterable[Entry]) -> list[Entry]:
        """Return those of the `entries`, whose latest runs have finished, that should be served again now."""
        by_path = {self._folder.latest_run(entry): entry for entry in entries}
        self._owed = {path: self._owed.get(path) or _Owed.read(path) for path in by_path}
        for owed in self._owed.values():
            if time.time() - owed.trained_unix_s < MAX_AGE_S:
                owed.returned |= owed.devices & self._arrived
        self._arrived.clear()
        now_s = time.monotonic()
        return [by_path[path] for path, owed in self._owed.items() if owed.returned and now_s >= owed.next_s]

    def serve(self, path: Path) -> None:
        """Note that a run which was `due` is being served."""
        owed = self._owed[path]
        owed.returned.clear()
        owed.next_s = time.monotonic() + max(MIN_PAUSE_S, PAUSE_SHARE * (time.time() - owed.trained_unix_s))
