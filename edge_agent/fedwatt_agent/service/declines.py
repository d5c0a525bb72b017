"""The runs that this device has ruled out for now. Its check-ins list them, so that it is given other work instead.

A run is declined if its terms break what the owner has pinned, or if the dataset that it names is missing, broken, too
short or unsuited to its model. The device tries again after a wait, and sooner if that dataset's file changes or the
run's task starts again.
"""

import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedwatt_agent.data import DataError
from fedwatt_agent.data.source import Source, fingerprint
from fedwatt_wire.messages import DECLINED, MAX_LISTED, Assign, Decline

# It is the same whatever is wrong with the data, as the coordinator must learn nothing about that.
UNUSABLE_DATA = f"{DECLINED}it cannot use its data for this task; the agent's output says why"
FIRST_WAIT_S, MAX_WAIT_S = 60.0, 3600.0  # the wait doubles with each failure on a run's data
MAX_FUNCTION_WAIT_S = 300.0  # for data from an app's function, whose changes cannot be seen
LOOK_EVERY_S, MAX_LOOKING_SHARE = 5.0, 0.01  # for changed files; a large folder is looked at less often


def _stamp(path: Path) -> object:
    """Return a value that changes with the data. Unlike its fingerprint, it stays equal while that is unreadable."""
    with suppress(DataError, OSError):
        if os.access(path, os.R_OK):
            return fingerprint(path)
    return None


@dataclass
class _Entry:
    """A declined run, which is tried again at `until_s`, or once the data at `path` no longer has this `stamp`."""

    reason: str
    has_task: bool
    wait_s: float
    until_s: float
    path: Path | None = None
    stamp: object = None
    is_lifted: bool = False  # it is then kept only for its `wait_s`


class Declines:
    """The declined runs of a device with these datasets. Times are on the monotonic clock."""

    def __init__(self, sources: Mapping[str, Source]) -> None:
        self._sources, self._look_s = sources, -math.inf
        self._entries: dict[str, _Entry] = {}  # by run, the latest last

    @property
    def listed(self) -> tuple[Decline, ...]:
        return tuple(Decline(run, entry.reason) for run, entry in self._entries.items() if not entry.is_lifted)

    @property
    def idle(self) -> str:
        """Why the device is idle for a coordinator with one task, or "". An older one does not read `listed`."""
        return next((entry.reason for entry in self._in_force if not entry.has_task), "")

    @property
    def wake_s(self) -> float:
        """When `review` is next needed."""
        times_s = (min(entry.until_s, self._look_s if entry.path else math.inf) for entry in self._in_force)
        return min(times_s, default=math.inf)

    def add(self, assign: Assign, reason: str, now_s: float) -> None:
        """Decline a run for a `reason` that no change of the data would remove."""
        self._put(assign.run, _Entry(reason, bool(assign.task), MAX_WAIT_S, now_s + MAX_WAIT_S))

    def add_for_data(self, assign: Assign, now_s: float) -> None:
        """Decline a run whose session has failed on its dataset."""
        source, before = self._sources[assign.dataset], self._entries.get(assign.run)
        longest_s = MAX_FUNCTION_WAIT_S if callable(source) else MAX_WAIT_S
        wait_s = min(2 * before.wait_s, longest_s) if before else FIRST_WAIT_S
        entry = _Entry(UNUSABLE_DATA, bool(assign.task), wait_s, now_s + wait_s)
        if isinstance(source, Path):
            entry.path, entry.stamp = source, _stamp(source)
        self._put(assign.run, entry)

    def forget(self, run: str) -> None:
        """Note that a session of this run has succeeded, or that its task has started again."""
        self._entries.pop(run, None)

    def forget_without_task(self, keeping: str | None = None) -> None:
        """Forget the runs of a coordinator with one task, apart from `keeping`. It has another now, or other terms."""
        self._entries = {run: entry for run, entry in self._entries.items() if entry.has_task or run == keeping}

    def review(self, now_s: float) -> None:
        """Lift the declines whose wait is over, or whose data has changed."""
        stamps, start_s = {}, time.monotonic()
        if now_s >= self._look_s:
            stamps = {path: _stamp(path) for path in {entry.path for entry in self._in_force} if path}
            self._look_s = now_s + max(LOOK_EVERY_S, (time.monotonic() - start_s) / MAX_LOOKING_SHARE)
        for entry in self._in_force:
            entry.is_lifted = now_s >= entry.until_s or (entry.path in stamps and stamps[entry.path] != entry.stamp)

    @property
    def _in_force(self) -> list[_Entry]:
        return [entry for entry in self._entries.values() if not entry.is_lifted]

    def _put(self, run: str, entry: _Entry) -> None:
        self.forget(run)
        self._entries = dict([*self._entries.items(), (run, entry)][-MAX_LISTED:])
