"""Starts and stops the tasks' processes until they agree with the queue, and records in the queue how each has ended.

Up to `max_tasks` run at once. The others wait in order of priority, and then of submission. While any waits, a running
task that has had no session for `MAX_IDLE_S` gives up its place, so tasks that have no device cannot block the queue.

A process that crashes or hangs is started again after a backoff. Its task fails once that has happened `MAX_CRASHES`
times with no new version in between. A task that reports an error of its own fails at once.

One more process may be sending a finished run's model to devices that have returned. That changes no entry.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedwatt_common.logs import event
from fedwatt_coordinator.daemon.folder import ServiceFolder, version_reached
from fedwatt_coordinator.daemon.late_models import LateModels
from fedwatt_coordinator.daemon.process import MAX_HOLDING_S, TaskProcess
from fedwatt_coordinator.daemon.states import ACTIVE, AT_REST, Entry, State
from fedwatt_coordinator.store.heartbeat import last_heartbeat
from fedwatt_coordinator.store.reading import reading
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked

log = logging.getLogger(__name__)

MAX_IDLE_S, IDLE_CHECK_EVERY_S = 120.0, 10.0
LATE_CHECK_EVERY_S = 1.0
MAX_CRASHES, BACKOFF_S = 4, 1.0  # the backoff doubles with each crash


class _Crashes(NamedTuple):
    """How often a task's process has crashed at this `version` of its run, and when it may start again."""

    times: int = 0
    version: int | None = None
    retry_s: float = 0.0


class Supervisor:
    """Keeps a process running for each task that should have one. `start(entry, stays_finished)` starts one.

    Attributes:
        processes: By the task's name, including those that have been told to stop.
        late_models: Must be told of each device that comes online.
    """

    def __init__(self, folder: ServiceFolder, start: Callable[[Entry, bool], TaskProcess], max_tasks: int) -> None:
        self._folder, self._start_process, self._max_tasks = folder, start, max_tasks
        self.processes: dict[str, TaskProcess] = {}
        self._ended: dict[str, TaskProcess] = {}  # until their ends are in the queue
        self._crashes: dict[str, _Crashes] = {}
        self.late_models = LateModels(folder)
        self._next_idle_check_s = self._next_late_check_s = 0.0

    def poll(self) -> None:
        """Pass on the processes' messages, and note those that have ended. This is quick, and reads no file."""
        for name, process in list(self.processes.items()):
            if process.poll():
                process.close()
                self._ended[name] = self.processes.pop(name)

    def record_ends(self) -> list[Path]:
        """Enter in the queue how processes have ended. Return the runs that may have been left with open sessions."""
        killed = [process.run_path for process in self._ended.values() if process.outcome is None]
        for name, process in list(self._ended.items()):
            self._record_end(name, process)
            self.late_models.reread(process.run_path)
            del self._ended[name]
        return killed

    def reconcile(self, *, may_start: bool) -> None:
        """Stop the processes that should not run, queue the repeats that are due, and start tasks if it `may_start`."""
        entries = self._folder.queue.entries(ACTIVE)
        running = [entry for entry in entries if entry.state == "running"]
        for name, process in self.processes.items():
            self._folder.trim_log(name)
            is_wanted = self._is_at_rest(name) if process.stays_finished else any(e.name == name for e in running)
            if not is_wanted and not process.is_stopping:
                log.info("%s: stopping its process", name)
                process.stop()
        self._repeat([entry for entry in entries if entry.state == "waiting"])
        queued = sorted((entry for entry in entries if entry.state == "queued"), key=lambda entry: entry.rank)
        # Tasks that were running when their process or the service died keep their places.
        in_order = sorted(running, key=lambda entry: (entry.name not in self.processes, entry.rank)) + queued
        placed, unplaced = in_order[: self._max_tasks], in_order[self._max_tasks :]
        for entry in placed:
            if may_start and self._can_start(entry):
                self._start(entry)
        for entry in unplaced:
            if entry.state == "running":  # the service had a higher `max_tasks` before
                self._change(entry.name, "running", Entry.requeued)
        self._make_room(placed, len(unplaced))
        if may_start:
            self._send_late_model()

    def stop_all(self) -> None:
        """Tell every process to stop. Their tasks stay "running", so the next service resumes them."""
        for process in self.processes.values():
            process.stop()

    def _is_at_rest(self, name: str) -> bool:
        entry = self._folder.queue.find(name)
        return entry is not None and entry.state in AT_REST

    def _repeat(self, waiting: list[Entry]) -> None:
        """Queue the repeats that are due. If the clock has been set back to before a task's last run, schedule anew."""
        now_unix_s = time.time()
        for entry in waiting:
            if now_unix_s >= (entry.due_unix_s or 0.0):
                self._change(entry.name, "waiting", Entry.repeated)
            elif now_unix_s < (entry.started_unix_s or 0.0) and entry.rescheduled(now_unix_s) != entry:
                self._change(entry.name, "waiting", lambda entry: entry.rescheduled(now_unix_s))

    def _send_late_model(self) -> None:
        """Serve a finished run again for a device that has returned, unless one is being served for that."""
        if not self.late_models.has_news or time.monotonic() < self._next_late_check_s:
            return
        self._next_late_check_s = time.monotonic() + LATE_CHECK_EVERY_S
        due = self.late_models.due(self._folder.queue.entries(AT_REST))
        entry = next(filter(self._can_start, due), None)
        if entry and not any(process.stays_finished for process in self.processes.values()):
            log.info("%s: sending its final model to devices that have returned", entry.name)
            self.late_models.serve(self._folder.latest_run(entry))
            self.processes[entry.name] = self._start_process(entry, True)

    def _make_room(self, placed: list[Entry], count: int) -> None:
        """Queue up to `count` of the `placed` tasks again, the last first, if they have been idle for long."""
        if not count or time.monotonic() < self._next_idle_check_s:
            return
        self._next_idle_check_s = time.monotonic() + IDLE_CHECK_EVERY_S
        for entry in [*filter(self._has_been_idle, reversed(placed))][:count]:
            self._change(entry.name, "running", lambda entry: entry.yielded(time.time()))

    def _can_start(self, entry: Entry) -> bool:
        if entry.name in self.processes or time.monotonic() < self._crashes.get(entry.name, _Crashes()).retry_s:
            return False
        return not is_locked(self._folder.latest_run(entry))

    def _start(self, entry: Entry) -> None:
        if entry.state == "queued":
            self._crashes.pop(entry.name, None)
        if self._change(entry.name, entry.state, lambda entry: entry.started(time.time())):
            try:
                self.processes[entry.name] = self._start_process(entry, False)
            except OSError as error:
                self._count_crash(entry, f"could not start ({error})", BACKOFF_S)

    def _record_end(self, name: str, process: TaskProcess) -> None:
        outcome = process.outcome
        entry = self._folder.queue.find(name)
        # If a stopped process has finished its run all the same, that finishes again once it is resumed.
        if process.is_stopping or process.stays_finished or entry is None:
            return
        if outcome is None:
            # A task that hangs again would keep devices from the others again, so it stays away for as long.
            backoff_s = MAX_HOLDING_S if process.has_hung else BACKOFF_S
            self._count_crash(entry, process.cause, backoff_s)
        elif outcome.has_failed:
            self._change(name, "running", lambda entry: entry.failed(outcome.reason))
        else:
            self._change(name, "running", lambda entry: entry.finished(outcome.reason))

    def _count_crash(self, entry: Entry, cause: str, backoff_s: float) -> None:
        before, version = self._crashes.pop(entry.name, _Crashes()), version_reached(self._folder.latest_run(entry))
        times = before.times + 1 if version == before.version else 1
        if times >= MAX_CRASHES:
            reason = f"its process ended {times} times with no new version, and last {cause}; see its log"
            self._change(entry.name, "running", lambda entry: entry.failed(reason))
            return
        backoff_s *= 2 ** (times - 1)
        self._crashes[entry.name] = _Crashes(times, version, time.monotonic() + backoff_s)
        log.warning("%s: its process %s; starting it again in %g s", entry.name, cause, backoff_s)

    def _change(self, name: str, state: State, change: Callable[[Entry], Entry]) -> bool:
        """Change an entry and log that, if no command has taken it out of `state`. Return whether it was changed."""
        is_changed = False

        def if_in_state(entry: Entry) -> Entry:
            nonlocal is_changed
            is_changed = entry.state == state
            return change(entry) if is_changed else entry

        entry = self._folder.queue.change(name, if_in_state)
        if is_changed:
            level = logging.WARNING if entry.state == "failed" else logging.INFO
            detail = f" ({entry.detail})" if entry.detail else ""
            log.log(level, "%s: %s%s", name, entry.state, detail, extra=event("task", task=name, state=entry.state))
        return is_changed

    def _has_been_idle(self, entry: Entry) -> bool:
        """Return whether a task's present process has had no session for `MAX_IDLE_S`."""
        with suppress(FedwattError), reading(self._folder.latest_run(entry)) as db:
            beat, process = last_heartbeat(db), self.processes.get(entry.name)
            if beat and process and beat.activity.phase == "idle":
                return time.time() - max(beat.activity.since_unix_s, process.started_unix_s) > MAX_IDLE_S
        return False
