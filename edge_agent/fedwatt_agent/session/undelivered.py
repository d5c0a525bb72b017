"""Chooses the usage records that go with a check-in, among those that have no receipt yet. It does no I/O.

The current run's go with every check-in. Any other run may be one that no coordinator knows any more, so the wait
before its records are sent again doubles each time, up to a day. A receipt for one of them ends that wait.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from fedwatt_wire.messages import HELLO_EVERY_S, Log

LOGS_AT_ONCE = 50  # in one check-in, which keeps it within the coordinator's rate limit
LOGS_OF_OTHER_RUNS = 10  # of those, how many the current run must leave to the others
FIRST_WAIT_S, MAX_WAIT_S = HELLO_EVERY_S / 2, 86_400.0


@dataclass
class _Run:
    """One run's records by session, the oldest first. They are next sent at `due_s`, and `wait_s` after that."""

    logs: dict[str, Log] = field(default_factory=dict)
    due_s: float = -math.inf
    wait_s: float = FIRST_WAIT_S


class Undelivered:
    """The records that await a receipt."""

    def __init__(self, logs: Iterable[Log]) -> None:
        self._runs: dict[str, _Run] = {}
        for log in logs:
            self.add(log)

    def __len__(self) -> int:
        return sum(len(run.logs) for run in self._runs.values())

    def add(self, log: Log) -> None:
        run = self._runs.setdefault(log.run, _Run())
        run.logs[log.session], run.due_s, run.wait_s = log, -math.inf, FIRST_WAIT_S

    def remove(self, session: str) -> bool:
        """Take in a receipt. Return whether its record was still here."""
        for name, run in self._runs.items():
            if run.logs.pop(session, None):
                run.due_s, run.wait_s = -math.inf, FIRST_WAIT_S
                if not run.logs:
                    del self._runs[name]
                return True
        return False

    def hurry(self) -> None:
        """Give each run one try ahead of its time, as the broker or a coordinator has just come back."""
        for run in self._runs.values():
            run.due_s -= MAX_WAIT_S  # this keeps their order

    def take(self, current: str | None, now_s: float) -> list[Log]:
        """Return the records to send now: the `current` run's, then those of the runs that are longest overdue."""
        others = [run for name, run in self._runs.items() if name != current and run.due_s <= now_s]
        room = LOGS_AT_ONCE - LOGS_OF_OTHER_RUNS if others else LOGS_AT_ONCE
        logs = list(islice(self._runs[current].logs.values(), room)) if current in self._runs else []
        for run in sorted(others, key=lambda run: run.due_s):
            if len(logs) == LOGS_AT_ONCE:
                break
            logs += islice(run.logs.values(), LOGS_AT_ONCE - len(logs))
            run.due_s, run.wait_s = now_s + run.wait_s, min(2 * run.wait_s, MAX_WAIT_S)
        return logs
