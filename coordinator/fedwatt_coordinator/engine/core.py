"""The engine. `now_s` is the run's own clock: the seconds for which it has been served."""

from random import Random

from fedwatt_coordinator.engine import events
from fedwatt_coordinator.engine.events import Action, Event, Lease, Verdict
from fedwatt_coordinator.engine.pool import Pool
from fedwatt_coordinator.engine.stopping import budget_spent, goal_reached
from fedwatt_coordinator.engine.sync import Round
from fedwatt_coordinator.settings import Task

GATHER_S = 2.0
MAX_REST_S = 300.0


class Engine:
    """`prefix` starts every session name. It must differ each time that a run is served."""

    def __init__(self, task: Task, rng: Random, prefix: str) -> None:
        self._task, self._rng, self._prefix = task, rng, prefix
        self.pool = Pool()
        self.leases: dict[str, Lease] = {}
        self.round: Round | None = None
        self.is_finished = False
        self._version: int | None = None  # None while the driver commits one
        self._sessions = self._empty_rounds = 0
        self._gathered_s = 0.0

    @property
    def wake_s(self) -> float:
        return min(self.round.deadline_s if self.round else float("inf"), self._task.stop.max_hours * 3600)

    def handle(self, event: Event, now_s: float) -> list[Action]:
        match event:
            case events.CheckedIn(device):
                if not self.pool and self.round is None:
                    self._gathered_s = now_s + GATHER_S
                self.pool.add(device, now_s)
            case events.Left(device):
                self.pool.remove(device)
            case _ if self.is_finished:
                pass
            case events.Delivered(update) if self.round and update.session in self.leases:
                if now_s > self.round.deadline_s:
                    return self._close(self.round, "timed_out", now_s)
                lease = self.leases.pop(update.session)
                self.round.deliver(lease, update, now_s)
                closing = self._close(self.round, "discarded", now_s) if self.round.has_reached_goal() else []
                return [events.Release(lease), *closing]
            case events.Failed(session, verdict, detail) if session in self.leases:
                return [self._end(session, verdict, detail)]
            case events.Committed(version, metrics):
                self._version = version
                if reason := goal_reached(self._task.stop, version, metrics):
                    return self._finish(reason)
            case events.Tick(co2e_g) if self._version is not None:
                if reason := budget_spent(self._task.stop, now_s, co2e_g):
                    return self._finish(reason)
                return self._schedule(self._version, now_s)
            case events.Interrupted():
                return self._finish(None)
        return []

    def _schedule(self, version: int, now_s: float) -> list[Action]:
        server = self._task.server
        self.pool.expire(now_s)
        if self.round and now_s >= self.round.deadline_s:
            return self._close(self.round, "timed_out", now_s)
        # The first device to check in should not have a round to itself.
        if self.round is None and now_s < self._gathered_s and len(self.pool) < server.slots:
            return []
        current = self.round or Round(server, now_s + server.session_timeout_s)
        working = sum(lease.device in self.pool for lease in self.leases.values())
        vacancies = current.vacancies(working, now_s)
        actions: list[Action] = []
        for device in self.pool.draw(vacancies, current.tried, self._rng) if vacancies else ():
            self._sessions += 1
            # The seed depends on nothing that timing can change.
            seed = Random(f"{self._task.seed}/{version}/{device}").getrandbits(53)
            lease = Lease(f"{self._prefix}-{self._sessions}", device, version, seed, now_s, current.deadline_s)
            self.leases[lease.session] = lease
            current.tried.add(device)
            self.round = current
            actions.append(events.Start(lease))
        return self._close(current, "discarded", now_s) if current.is_spent(len(self.leases)) else actions

    def _end(self, session: str, verdict: Verdict, detail: str = "") -> events.End:
        lease = self.leases.pop(session)
        if verdict not in ("discarded", "rejected"):
            self.pool.remove(lease.device)  # it may be dead, so it has to check in again
        return events.End(lease, verdict, detail)

    def _close(self, closing: Round, verdict: Verdict, now_s: float) -> list[Action]:
        actions: list[Action] = [self._end(session, verdict) for session in list(self.leases)]
        self.round = None
        if not closing.delivered:
            # The same devices would fail the same way at once, and burn energy doing so.
            self._empty_rounds += 1
            for device in closing.tried:
                self.pool.rest(device, now_s + min(2 ** min(self._empty_rounds - 1, 16), MAX_REST_S))
            return actions
        self._version, self._empty_rounds = None, 0
        updates = sorted((update for _, update in closing.delivered), key=lambda update: update.device)
        return [*actions, events.Aggregate(tuple(updates))]

    def _finish(self, reason: str | None) -> list[Action]:
        unused = [
            *self.leases.values(),
            *(lease for lease, _ in (self.round.delivered if self.round else ())),
        ]
        self.leases, self.round, self.is_finished = {}, None, True
        verdict: Verdict = "discarded" if reason else "interrupted"
        return [*(events.End(lease, verdict, "the run stopped") for lease in unused), events.Finish(reason)]
