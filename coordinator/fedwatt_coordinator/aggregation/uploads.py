"""How a run gets at the updates of a round, whether it holds them itself or its aggregators do."""

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from fedwatt_coordinator.aggregation.sums import ReadChanges, Sum, SumRequest, add_up
from fedwatt_coordinator.algorithms import Context, Update
from fedwatt_wire.manifest import Array

log = logging.getLogger(__name__)

FETCHING = (
    "this task's rules read single updates, so the coordinator fetches those from the aggregators; that works, but "
    "forgoes most of the CPU time and traffic that aggregators save it"
)


class LostError(BaseException):
    """The updates of these `sessions` cannot be had, as their aggregator has died or has given a faulty answer.

    It is no `Exception`, as it passes through users' parts, which must not catch it and go on without the arrays.
    """

    def __init__(self, sessions: Collection[str]) -> None:
        super().__init__(f"the updates of {len(sessions)} sessions are lost")
        self.sessions = frozenset(sessions)

    def split(self, updates: Sequence[Update]) -> tuple[list[Update], list[Update]]:
        """Return the updates that are left, and those that are lost."""
        lost = [update for update in updates if update.session in self.sessions]
        assert lost, "trying again would fail in the same way"
        return [update for update in updates if update.session not in self.sessions], lost


class Aggregators(Protocol):
    """The processes that hold a run's updates.

    Both methods are called on the thread for slow work. They wait for the answer, and may raise `LostError`.
    """

    def total(self, request: SumRequest) -> Sum:
        """Return the request's sum, as `sums.read_total` gives it. An answer that is not valid counts as a loss."""

    def fetch(self, session: str) -> None:
        """Bring a session's upload to where the run's `ReadChanges` finds it, until its version is made."""


class Uploads:
    """The updates of one round. `read` reads those that are here, which all are unless the run has `aggregators`."""

    def __init__(self, context: Context, read: ReadChanges, aggregators: Aggregators | None = None) -> None:
        self._context, self._read, self._aggregators = context, read, aggregators
        self._fetched: set[str] = set()

    @property
    def can_be_lost(self) -> bool:
        return self._aggregators is not None

    def sum(self, request: SumRequest) -> Sum:
        """Return a weighted sum of the updates. May raise `LostError`."""
        if self._aggregators is None or request.is_empty:
            return add_up(request, self._context.manifest, self._read)
        return self._aggregators.total(request)

    def read(self, session: str) -> Iterable[Array]:
        """Return one update's change to each parameter and buffer, fetching it if need be. May raise `LostError`."""
        if self._aggregators and session not in self._fetched:
            if FETCHING not in self._context.warnings:
                self._context.warnings.add(FETCHING)
                log.warning("%s", FETCHING)
            self._aggregators.fetch(session)
            self._fetched.add(session)
        return self._read(session)
