"""Keeps open pages up to date, within a small share of a core.

The run's condition is cheap to read, so every reply has it fresh. The figures are read again as often as
`MAX_CPU_SHARE` allows, and not at all while the run's files are unchanged.
"""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedwatt_coordinator.dashboard import page, sessions
from fedwatt_coordinator.dashboard.rendering import render
from fedwatt_coordinator.dashboard.updates import Edition
from fedwatt_coordinator.dashboard.view import View, Watcher
from fedwatt_coordinator.report.condition import Condition, condition_of, for_a_service
from fedwatt_coordinator.store.folder import locked_since_unix_s
from fedwatt_coordinator.store.reading import reading, stamp_of
from fedwatt_wire import FedwattError

MAX_CPU_SHARE = 0.03  # of one core, for reading and sending the figures
# With no page open, the run is still read this often, but within this share, so that the first page is quick.
READ_AHEAD_EVERY_S, READ_AHEAD_SHARE = 30.0, 0.005
MIN_AGE_S = 0.9  # the least time for which figures are reused
PAGE_SESSIONS = 20  # as in static/device.js


def _stamp(folder: Path) -> list[object]:
    """Return a value that changes whenever the run may have."""
    return [locked_since_unix_s(folder), *stamp_of(folder)]


class LiveRuns:
    """The runs of one served dashboard, of which the first is the main one. Its methods are safe from any thread.

    The page of a run that `is_in_service` links to the service's.
    """

    def __init__(self, folders: Sequence[Path], *, is_in_service: bool = False) -> None:
        self._is_in_service = is_in_service
        self._watchers, self._edition = list(map(Watcher, folders)), Edition(folders)
        self._views: dict[Path, tuple[list[object], View]] = {}  # the latest of each run, with its stamp
        self._server = secrets.token_hex(8)  # tells a page that the server has restarted
        self._lock = threading.Lock()
        self._due_s = 0.0  # when the figures may be read again, on the monotonic clock
        self._last_words: dict[str, Any] | None = None  # set by `close`

    def read_ahead(self, stopped: threading.Event) -> None:
        """Keep the copy of the main run nearly up to date, until `stopped` is set."""
        watcher, wait_s = self._watchers[0], 0.0
        while not stopped.wait(wait_s):
            cpu_s = time.thread_time()
            with suppress(FedwattError), self._lock, reading(watcher.folder) as db:
                watcher.catch_up(db)
            wait_s = max(READ_AHEAD_EVERY_S, (time.thread_time() - cpu_s) / READ_AHEAD_SHARE)

    def view(self) -> View:
        """Return the main run, as lately read."""
        with self._lock:
            self._refresh()
            return self._edition.views[0]

    def condition(self) -> Condition:
        """Return the main run's condition as it is now."""
        folder = self._watchers[0].folder
        task, locked_unix_s = self.view().task, locked_since_unix_s(folder)
        with reading(folder) as db:
            return condition_of(db, task, locked_unix_s)

    def page(self) -> bytes:
        condition = self.condition()
        with self._lock:
            self._refresh(condition)
            first = self._position() | (self._last_words or self._state(condition))
            first["figures"] = self._edition.changes_after(0)
            return page.assemble(self._edition, first.pop("state"), first)

    def update(self, server: str, number: int) -> dict[str, Any]:
        """Return the update for a page that has the update `number` from `server`."""
        try:
            condition = self.condition()
        except FedwattError as error:
            cause, _, remedy = str(error).partition("; ")
            condition = Condition("problem", "The run cannot be read", cause, remedy)
        with self._lock:
            with suppress(FedwattError):
                self._refresh(condition)
            if not self._edition.number:
                raise FedwattError(f"{condition.cause}; {condition.remedy}")
            update = self._position() | self._state(condition)
            known = number if server == self._server else 0
            if known < self._edition.number:
                with self._metered(is_free=not known):
                    update |= {"body": self._edition.body, "figures": self._edition.changes_after(known)}
                update |= self._last_words or {}
            return update

    def sessions_of(self, device: str, skipped: int) -> list[tuple[Any, ...]]:
        """Return a page of a device's sessions, the latest first."""
        with self._lock:
            rowids = sessions.rowids_of(self._watchers[0].ledger, device)[skipped : skipped + PAGE_SESSIONS]
        with reading(self._watchers[0].folder) as db:
            return sessions.listing(db, rowids)

    def close(self, error: str | None) -> None:
        """Make the last update, with all that a page needs once the server is gone. `error` ended the run, if any."""
        with self._lock, reading(self._watchers[0].folder) as db:
            self._views.clear()
            self._publish()
            condition = self._edition.views[0].condition
            if error and condition.is_over:
                cause, _, remedy = error.partition("; ")
                condition = replace(condition, level="problem", title="Failed", cause=f"{cause}.", remedy=remedy)
            kept_sessions = sessions.latest_of_each(db, self._watchers[0].ledger)
            self._last_words = self._state(condition) | {"keptSessions": kept_sessions}

    def has_last_update(self, server: str, number: int) -> bool:
        return self._last_words is not None and (server, number) == (self._server, self._edition.number)

    def _position(self) -> dict[str, Any]:
        view = self._edition.views[0]
        return {"run": f"{view.name} {view.summary['run']}", "server": self._server, "number": self._edition.number}

    def _state(self, condition: Condition) -> dict[str, Any]:
        """Return the bar at the top, and with it whether that stays true once the server is gone."""
        if self._is_in_service:
            condition = for_a_service(condition, self._watchers[0].folder)
        values = {"view": self._edition.views[0], "checked_unix_s": time.time(), "is_in_service": self._is_in_service}
        bar = render("state.html", condition=condition, **values)
        return {"state": bar, "isOver": condition.is_over}

    def _refresh(self, condition: Condition | None = None) -> None:
        """Read the figures again if that is due, or if by its `condition` the run has ended or resumed since."""
        if self._last_words:
            return
        # The first reading is far dearer than any later one, and must not hold those up.
        is_first = not self._edition.number
        has_turned = not is_first and condition and condition.is_over != self._edition.views[0].condition.is_over
        if has_turned or time.monotonic() >= self._due_s:
            self._due_s = time.monotonic()
            with self._metered(is_free=is_first):
                self._publish()
            self._due_s = max(self._due_s, time.monotonic() + MIN_AGE_S)

    def _publish(self) -> None:
        """Make a new update, if any run has changed."""
        has_changed = False
        for watcher in self._watchers:
            stamp, (known_stamp, _) = _stamp(watcher.folder), self._views.get(watcher.folder, (None, None))
            if stamp != known_stamp:
                self._views[watcher.folder], has_changed = (stamp, watcher.view()), True
        if has_changed:
            self._edition.publish([self._views[watcher.folder][1] for watcher in self._watchers])

    @contextmanager
    def _metered(self, *, is_free: bool) -> Iterator[None]:
        """Put off the next reading for long enough that the block's CPU time stays within `MAX_CPU_SHARE`."""
        cpu_s = time.thread_time()
        yield
        if not is_free:
            self._due_s += (time.thread_time() - cpu_s) / MAX_CPU_SHARE
