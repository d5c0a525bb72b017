"""The simulated sessions that are under way.

A session is trained only when it is about to deliver, so work that the coordinator would discard costs no real time.
"""

import heapq
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.simulation.spool import Spool
from fedwatt_coordinator.simulation.trainers import Job, Trainers
from fedwatt_coordinator.simulation.training import Result
from fedwatt_coordinator.simulation.world import Member
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Usage


@dataclass(slots=True)
class SimulatedSession:
    """One session on the simulated device `member`, which starts from `weights`.

    `usage` has its times and bytes, and `figures` its joules and CO2e, for the case that it runs its whole
    `duration_s` on the virtual clock. To deliver is to hand the update to the coordinator at the end of that.
    `future` is set if it is being trained ahead of time, and `result` once it has delivered.
    """

    lease: Lease
    member: Member
    weights: list[Array]
    usage: Usage
    figures: dict[str, Any]
    duration_s: float
    result: Result | None = None
    future: Future[Result] | None = None

    @property
    def ends_s(self) -> float:
        return self.lease.started_s + self.duration_s

    @property
    def g_per_s(self) -> float:
        """The rate at which the session emits CO2e, taken as even over its length."""
        return float(self.figures["co2e_g"] / max(self.ends_s - self.lease.started_s, 1e-9))


class SimulatedSessions:
    """Tracks the open sessions and their emissions, and trains them on demand.

    The `trainers` may train the next few sessions to deliver in parallel. `residuals` holds what compression lost of
    earlier deltas, by the name of their session, for error feedback. `local` holds each device's local tensors, by its
    name.
    """

    def __init__(self, trainers: Trainers, residuals: Spool, local: Spool) -> None:
        self._trainers, self._residuals, self._local = trainers, residuals, local
        self._open: dict[str, SimulatedSession] = {}
        self._upcoming: list[tuple[float, str]] = []  # a heap of (end, session) for those not yet given to the trainers
        self._submitted = 0  # open sessions that the trainers have been given
        # The open sessions have emitted sum(rate x (now - start)), which is `g_per_s` x now - `_offset_g`.
        self.g_per_s = self._offset_g = 0.0

    def get(self, name: str | None) -> SimulatedSession | None:
        return self._open.get(name or "")

    def co2e_g(self, now_s: float) -> float:
        """Return what the open sessions have emitted so far, if each emits at an even rate."""
        return max(self.g_per_s * now_s - self._offset_g, 0.0)

    def add(self, session: SimulatedSession, *, will_deliver: bool) -> None:
        """Open a session. Only one that `will_deliver` is worth training ahead of time."""
        name = session.member.session = session.lease.session
        self._open[name] = session
        self._add_emission_rate(session, session.g_per_s)
        if self._trainers.ahead and will_deliver:
            heapq.heappush(self._upcoming, (session.ends_s, name))

    def remove(self, name: str) -> SimulatedSession | None:
        """Close a session and return it, or return None if it is not open."""
        if session := self._open.pop(name, None):
            session.member.session = None
            self._add_emission_rate(session, -session.g_per_s)
            if session.future:
                session.future.cancel()
                self._submitted -= 1
        return session

    def train(self, session: SimulatedSession) -> Result:
        """Return the session's result, after starting to train those that will deliver next."""
        trainers = self._trainers
        while self._upcoming and self._submitted < trainers.ahead:
            _, name = heapq.heappop(self._upcoming)
            if other := self._open.get(name):
                other.future = trainers.start(self._job(other), other.weights)
                self._submitted += 1
        result = trainers.wait(session.future) if session.future else trainers.run(self._job(session), session.weights)
        if result.offer:  # the message that describes the update must state simulated time, not real time
            result.offer = replace(result.offer, stepping_s=session.usage.stepping_s)
        return result

    def _job(self, session: SimulatedSession) -> Job:
        lease = session.lease
        return Job(lease, list(self._residuals.read(lease.residual_of)), list(self._local.read(lease.device)))

    def _add_emission_rate(self, session: SimulatedSession, g_per_s: float) -> None:
        """Add a session's rate to the totals behind `co2e_g`. A negative rate takes the session out again."""
        self.g_per_s += g_per_s
        self._offset_g += g_per_s * session.lease.started_s
        if not self._open:  # so that rounding does not pile up
            self.g_per_s = self._offset_g = 0.0
