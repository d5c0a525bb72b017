"""The round policy of a task with [privacy]: FedAvg's or FedBuff's rounds, within the limits on participation."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from fedwatt_coordinator.algorithms import Round, RoundPolicy
from fedwatt_coordinator.privacy.plan import Plan
from fedwatt_privacy.participation import Participations

BUDGET_SPENT = "the privacy budget is spent"
OUT_OF_DEVICES = "the limits on participation leave too few of the devices that are online"


@dataclass(frozen=True)
class _Either:
    """The devices that are in one of two sets. A union would copy a large set at every selection."""

    first: Container[str]
    second: Container[str]

    def __contains__(self, device: object) -> bool:
        return device in self.first or device in self.second


class PrivateRounds(RoundPolicy):
    """Takes one update from each device that the limits allow, until the round has the plan's goal.

    A short round gets the full noise, so a round has no deadline of its own, and devices that fail are replaced. It
    closes short only with at least the plan's `min_devices`, and when no session is under way. If the task states an
    `aggregation_goal`, it first waits `session_timeout_s` after its last update for more devices.

    It starts nothing until `follow` has given it the plan, and `is_paused` is cleared. `usual` is the policy that
    the task would have without privacy.
    """

    def __init__(self, usual: RoundPolicy) -> None:
        self.max_staleness, self.buffer_size = usual.max_staleness, usual.buffer_size
        self.is_paused = True  # until the run's keepers are ready, and any version that a crash cut short is made
        self._plan: Plan | None = None
        self._participations, self._held_back = Participations(), set[str]()

    def follow(self, plan: Plan, participations: Participations) -> None:
        """Take the plan, and the participations in the versions that the run has made so far."""
        self._plan, self._participations = plan, participations
        self.buffer_size = self.buffer_size and plan.goal
        self._held_back = participations.held_back(self.context.version + 1, plan.terms.mechanism)

    def record(self, devices: Iterable[str]) -> None:
        """Count the devices whose updates made the latest version."""
        assert self._plan
        self._participations.add(devices, self.context.version)
        self.follow(self._plan, self._participations)

    def participations_of(self, device: str) -> int:
        return self._participations.counts.get(device, 0)

    @property
    def is_spent(self) -> bool:
        """Whether the limits allow no further version."""
        if self._plan is None or (mechanism := self._plan.terms.mechanism) is None:
            return False
        return self.context.version >= mechanism.versions or self._allowed(self._plan) < self._plan.min_devices

    def vacancies(self, round: Round, working: int, now_s: float) -> int:
        if self._plan is None or self.is_paused:
            return 0
        server = self.context.task.server
        if self.buffer_size:
            return server.max_concurrent - working
        over_selected = server.max_concurrent - len(round.started) if server.aggregation_goal else 0
        return max(over_selected, self._plan.goal - len(round.updates) - working)

    def is_full(self, round: Round) -> bool:
        return self._plan is not None and len(round.updates) >= min(self._plan.goal, self._allowed(self._plan))

    def idle_deadline_s(self, round: Round) -> float:
        if self._plan is None or len(round.updates) < self._plan.min_devices:
            return math.inf
        server = self.context.task.server
        return round.last_update_s + (server.session_timeout_s if server.aggregation_goal else 0)

    def excluded(self, round: Round) -> Container[str]:
        # A device that may enter the next version may also enter any later one, so a stale update needs no new check.
        return _Either(self._held_back, {update.device for update in round.updates})

    def _allowed(self, plan: Plan) -> int:
        """Return how many devices of the whole fleet, online or not, may enter the next version."""
        return max(plan.devices, len(self._participations.counts)) - len(self._held_back)
