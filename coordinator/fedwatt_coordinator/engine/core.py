"""The engine: the coordinator's decisions, as a state machine without I/O.

Theory of operation
-------------------
A driver calls `Engine.handle` with an event and the time, and carries out the actions that come back. The service
drives the engine with MQTT and the wall clock, and the simulator with a virtual clock, so what was simulated is what is
deployed. Times are seconds on the run's clock, which counts only while the run is served.

                 Committed                        a stop rule is met
    committing <-----------> training ---------------------------------------> finished
                 Aggregate       |                                                ^
                                 +--> scoring the last version on the devices ----+

While *training*, each `Tick` asks the round policy how many devices should start, and the selector which ones. Each
gets a lease. A lease ends in one of two ways: with an update (`Release`), which joins the open round, or without one
(`End`), because the device failed, the deadline passed or the session became too stale. When the policy closes the
round, the engine hands its updates to the driver (`Aggregate`).

While the driver is *committing* that version, no new session starts. Sessions that are under way go on, and their
updates queue for the next round. `Committed` brings the version's scores, which the stop rules then judge.

Every handler ignores an event about a lease that has ended, so messages may be late or repeated.
"""

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from random import Random

from fedwatt_coordinator.algorithms import Round, RoundPolicy, Selector, Update
from fedwatt_coordinator.algorithms.builtin.synchronous import Synchronous
from fedwatt_coordinator.engine import events
from fedwatt_coordinator.engine.backoff import Backoff
from fedwatt_coordinator.engine.events import Action, Event, Lease, Verdict
from fedwatt_coordinator.engine.pacing import Pacer
from fedwatt_coordinator.engine.participation import ParticipationQuota
from fedwatt_coordinator.engine.pool import Pool
from fedwatt_coordinator.engine.stopping import Goal, budget_spent
from fedwatt_coordinator.task.lr_schedule import scheduled
from fedwatt_wire import FedwattError

# After the first device checks in, a round waits this long for others, so that the first does not have it to itself.
GATHER_S = 2.0


class Engine:
    """Decides which devices train when, for the task in `policy.context`.

    Args:
        policy: Says how many devices train, and when a round closes.
        selector: Chooses the devices, with the random generator `rng`.
        prefix: Starts every session's name. It must differ each time that a run is served, to keep the names unique.
        history: The scores of a resumed run's earlier versions, for the stop rule's moving average.
        reserve: Takes a session's name for each of some devices, and returns those devices that no other task has. The
            engine leaves the others out until they are `Freed`.
    """

    def __init__(
        self,
        policy: RoundPolicy,
        selector: Selector,
        rng: Random,
        prefix: str,
        history: Iterable[Mapping[str, float | None]] = (),
        reserve: Callable[[dict[str, str]], set[str]] = set,
    ) -> None:
        self._reserve = reserve
        self._task = task = policy.context.task
        self._policy, self._selector, self._rng, self._prefix = policy, selector, rng, prefix
        # `_goal` tracks `stop.target`, and is not the aggregation goal. `_quota` applies only under a green schedule,
        # where it gives each device a share of the versions, so that those with early windows do not make them all.
        self._goal, self._quota, self._backoff = Goal(task, history), ParticipationQuota(), Backoff()
        # The pacer sets each device's local steps from its speed, so that sessions take about equally long.
        self._pacer = Pacer(task) if task.auto_steps else None
        self.pool = Pool()
        # The engine starts out committing, as the driver's first event is `Committed` for the version to start from.
        self.is_finished, self._is_committing = False, True
        self._stop_reason: str | None = None  # set while devices score the last version
        self._version = self._sessions_named = 0
        self._has_started = False  # whether any session has
        self._scheduled_version: int | None = None  # the version at the last call of `_schedule`
        # No round opens before `_gather_until_s` unless enough devices are online. At `_retry_s`, that wait, a
        # backoff or an idle round's wait ends, so scheduling is worth trying again.
        self._gather_until_s, self._retry_s = 0.0, math.inf

        # A lease moves from `leases` to `_queued` to `_in_round`.
        self.leases: OrderedDict[str, Lease] = OrderedDict()  # under way, the earliest deadline first
        self._queued: deque[tuple[Lease, Update]] = deque()  # delivered, but in no round yet
        self._in_round: list[Lease] = []  # its update is in the open round
        self._round: Round | None = None  # the open round
        self._busy: set[str] = set()  # the devices with a lease in `leases` or `_queued`
        self._busy_offline: set[str] = set()  # the busy devices that have gone offline
        self._aggregated: list[str] = []  # the devices behind the version that is being committed
        self._share = 0.0  # the fraction of that version with which the quota has credited each of its updates
        # A device adds the quantisation error (residual) of its last update to its next one. These two dicts give each
        # device's last session in this round and in the one before. An older residual is of no use.
        self._residuals: deque[dict[str, str]] = deque([{}, {}], maxlen=2)

    @property
    def wake_s(self) -> float:
        """When the next `Tick` is due, if nothing else happens."""
        first_lease = next(iter(self.leases.values()), None)
        deadlines_s = (each.deadline_s for each in (self._round, first_lease) if each)
        return min(*deadlines_s, self._retry_s, self._task.stop.max_hours * 3600)

    @property
    def is_settled(self) -> bool:
        """Whether the engine has had a `Tick` since the last version, and so has started all that it can."""
        return self._scheduled_version == self._version

    @property
    def devices_needed_next(self) -> int:
        """How many free devices the next version will start with, if work towards it is under way. Otherwise 0."""
        server, is_training = self._task.server, len(self._busy) > len(self._busy_offline)
        awaits_other_tasks = self._round and self._awaits_other_tasks(self._round)
        if self.is_finished or self._stop_reason or not (self._is_committing or is_training or awaits_other_tasks):
            return 0
        return server.max_concurrent - (len(self.leases) if self._policy.max_staleness else 0)

    @property
    def versions_in_use(self) -> set[int]:
        """The versions from which updates may yet be aggregated."""
        return {lease.version for lease in (*self.leases.values(), *(lease for lease, _ in self._queued))}

    @property
    def residuals_in_use(self) -> set[str | None]:
        """The sessions whose quantisation errors a lease names or may yet name."""
        current, previous = self._residuals
        return {*current.values(), *previous.values(), *(lease.residual_of for lease in self.leases.values())}

    def handle(self, event: Event, now_s: float) -> list[Action]:
        """Take in one event, and return what the driver must do."""
        match event:
            case events.CheckedIn(device):
                if not self.pool and self._round is None:
                    self._gather_until_s = now_s + GATHER_S
                self.pool.add(device)
                self._busy_offline.discard(device)
            case events.Left(device):
                self.pool.remove(device)
                self._busy_offline |= self._busy & {device}
            case events.Restarted(device):
                self.pool.end_backoff(device)  # its owner may have mended what made it fail
            case events.Freed(device) if device in self.pool.taken:
                self.pool.taken.remove(device)
                if self._round and device not in self._policy.excluded(self._round):
                    # The wait for another task must not shorten the time that this device gets.
                    self._round.deadline_s = max(self._round.deadline_s, now_s + self._policy.max_duration_s)
            case _ if self.is_finished:
                pass
            case events.Delivered(update) if update.session in self.leases:
                return self._on_delivered(update, now_s)
            case events.Failed(session, verdict, detail) if session in self.leases:
                return [self._end(self.leases.pop(session), verdict, now_s, detail)]
            case events.Unanswered(session) if session in self.leases:
                return [self._withdraw(self.leases.pop(session))]
            case events.Gathering() if not self._has_started:
                self._gather_until_s = max(self._gather_until_s, now_s + GATHER_S / 2)
            case events.Committed():
                return self._on_committed(event, now_s)
            case events.Planned(devices, is_new_day):
                self._quota.plan(devices, self._task.stop.max_versions - self._version, is_new_day)
            case events.Tick(co2e_g, room):
                return self._on_tick(co2e_g, room, now_s)
            case events.Interrupted(reason):
                return self._finish(reason)
        return []

    def _on_delivered(self, update: Update, now_s: float) -> list[Action]:
        """Queue a session's update for a round, unless it came after its deadline."""
        if now_s > self.leases[update.session].deadline_s:
            return self._expire(now_s)
        lease = self.leases.pop(update.session)
        if self._pacer and not lease.only_scores:
            self._pacer.delivered(lease, update, now_s)
        self._queued.append((lease, update))
        return [events.Release(lease), *self._fill_round(now_s)]

    def _on_committed(self, committed: events.Committed, now_s: float) -> list[Action]:
        """Move on to the new version, update the backoffs of its devices, and apply the stop rules."""
        self._version, self._is_committing = committed.version, False
        # Back off a device whose update was rejected. Otherwise one that only pretends to train would check in at once
        # and crowd out honest devices. The session's duration is not added to the backoff, as an honest device with
        # much data would then miss many rounds for one failed check.
        for device in self._aggregated:
            if device in committed.suspects:
                self._back_off(device, 0.0, now_s)
            else:
                self._backoff.succeeded(device)
        for device in committed.unused:
            self._quota.take_back(device, self._share)

        self._goal.add(committed.metrics)
        reason = self._goal.reason(self._version, self._quota.has_covered_fleet) or committed.stop_reason
        if reason is None:
            return []
        return self._score_last_version(reason, now_s) if committed.awaits_scores else self._finish(reason)

    def _on_tick(self, co2e_g: float, room: int | None, now_s: float) -> list[Action]:
        """Stop if the budget of time or CO2e is spent. Otherwise act on deadlines, and start sessions."""
        if not self._is_committing and (reason := budget_spent(self._task.stop, now_s, co2e_g)):
            return self._finish(self._stop_reason or reason)
        actions = self._expire(now_s)
        if not self._is_committing and not self.is_finished:
            actions += self._schedule(room, now_s)
            actions += self._fill_round(now_s)
        return actions

    def _expire(self, now_s: float) -> list[Action]:
        """Act on the deadlines that have passed."""
        self.pool.expire(now_s)
        if self._round and now_s >= self._round.deadline_s:
            return self._close(self._round, "timed_out", now_s)
        actions: list[Action] = []
        while self.leases and next(iter(self.leases.values())).deadline_s <= now_s:
            actions.append(self._end(self.leases.popitem(last=False)[1], "timed_out", now_s))
        return actions

    def _schedule(self, room: int | None, now_s: float) -> list[Action]:
        """Start the sessions that the policy has room for, and close a round that can get no more updates."""
        self._scheduled_version = self._version
        if self._round is None and now_s < self._gather_until_s and len(self.pool) < self._task.server.max_concurrent:
            self._retry_s = self._gather_until_s
            return []
        round = self._round or Round(now_s + self._policy.max_duration_s)
        vacancies = int(self._policy.vacancies(round, len(self._busy) - len(self._busy_offline), now_s))
        actions = self._start_sessions(round, vacancies if room is None else min(vacancies, room), now_s)
        self._retry_s = self.pool.next_backoff_end_s
        if not self._busy and not (vacancies > 0 and (room == 0 or self._awaits_other_tasks(round))):
            idle_deadline_s = self._policy.idle_deadline_s(round)
            if now_s >= idle_deadline_s or self._policy.is_exhausted(round, self.pool.backed_off):
                actions += self._close(round, "discarded", now_s)
            else:
                self._retry_s = min(self._retry_s, idle_deadline_s)
        return actions

    def _start_sessions(self, round: Round, count: int, now_s: float) -> list[Action]:
        """Start up to `count` sessions. If other tasks have some of the selected devices, select others for them."""
        actions: list[Action] = []
        while True:
            chosen = enumerate(self._select(round, count - len(actions)), start=self._sessions_named + 1)
            sessions = {device: f"{self._prefix}-{number}" for number, device in chosen}
            self._sessions_named += len(sessions)
            reserved = self._reserve(sessions) if sessions else set()
            actions += [
                self._start(round, device, name, now_s) for device, name in sessions.items() if device in reserved
            ]
            if len(reserved) == len(sessions):
                return actions
            self.pool.taken |= sessions.keys() - reserved

    def _awaits_other_tasks(self, round: Round) -> bool:
        """Return whether a device that could join the round is with another task. The round then stays open for it."""
        excluded = self._policy.excluded(round)
        return any(device not in excluded for device in self.pool.awaited)

    def _select(self, round: Round, count: int) -> list[str]:
        """Ask the selector for up to `count` of the free devices, and check its answer."""
        if count <= 0:
            return []
        excluded, has_quota = self._policy.excluded(round), self._task.schedule and not self._stop_reason

        def is_free(device: str) -> bool:
            if device in self._busy or device in excluded or not self.pool.is_available(device):
                return False
            return not has_quota or self._quota.allows(device, self._goal.is_met)

        candidates = self.pool.candidates(is_free)
        if self._selector.needs_enough_candidates:
            count = min(count, len(candidates))
        answer = self._selector.select(candidates, count, self._rng) if count else ()
        chosen = list(dict.fromkeys(map(str, answer))) if isinstance(answer, Iterable) else None  # without repeats
        if chosen is None or len(chosen) > count or not all(map(is_free, chosen)):
            rule = f"it must list at most {count} names, all from the candidates"
            raise FedwattError(f"server.selector chose {chosen!s:.200}; {rule}")
        return chosen

    def _start(self, round: Round, device: str, session: str, now_s: float) -> events.Start:
        """Give a device a lease in `round`, which becomes the open round if there was none."""
        self._has_started = True
        # The seed depends on nothing that timing can change. Each "+" stands for an earlier session of the device in
        # this round. 53 bits are the most that a JSON number is sure to hold exactly.
        seed = Random(f"{self._task.seed}/{self._version}/{device}" + "+" * round.started[device]).getrandbits(53)
        local = scheduled(self._task.local_config_for(device), self._version, self._task.stop.max_versions)
        if self._pacer and device not in self._task.devices:  # a [devices.NAME] table overrides the pacer
            local = replace(local, steps=self._pacer.steps(device))
        deadline_s = now_s + self._task.server.session_timeout_s
        if not self._policy.max_staleness:  # then the session cannot outlast its round
            deadline_s = min(deadline_s, round.deadline_s)
        current, previous = self._residuals
        lease = Lease(
            session,
            device,
            self._version,
            seed,
            now_s,
            deadline_s,
            local,
            residual_of=current.get(device) or previous.get(device),
            only_scores=bool(self._stop_reason),
        )
        self.leases[lease.session], self._round = lease, round
        self._busy.add(device)
        round.started[device] += 1
        return events.Start(lease)

    def _fill_round(self, now_s: float) -> list[Action]:
        """Move queued updates into the open round, and close the round once it is full. Discard those too stale."""
        actions: list[Action] = []
        while self._queued and not self._is_committing:
            lease, update = self._queued.popleft()
            staleness = self._version - lease.version
            if staleness > self._policy.max_staleness:
                actions.append(self._end(lease, "discarded", now_s, "too stale"))
                continue
            self._free(lease.device)
            self._round = round = self._round or Round(now_s + self._policy.max_duration_s)
            round.updates.append(replace(update, staleness=staleness) if staleness else update)
            round.longest_session_s = max(round.longest_session_s, now_s - lease.started_s)
            round.last_update_s = now_s
            self._in_round.append(lease)
            self._residuals[0][lease.device] = lease.session
            if self._task.schedule and self._policy.buffer_size:
                # With a fixed buffer, the fraction of a version that an update makes is known before the round closes.
                self._quota.add([lease.device], 1 / self._policy.buffer_size)
            if self._policy.is_full(round):
                actions += self._close(round, "discarded", now_s)
        return actions

    def _close(self, round: Round, verdict: Verdict, now_s: float) -> list[Action]:
        """Close the round, and hand its updates to the driver.

        The sessions that the next version would make too stale are ended, with `verdict` as their outcome. Closing the
        final round, in which devices only score, finishes the run.
        """
        oldest_version, actions = self._version + 1 - self._policy.max_staleness, list[Action]()
        # In a synchronous round, the slowest sessions are cut off as a matter of course, which needs no explanation.
        detail = "too stale" if self._policy.buffer_size or self._policy.max_staleness else ""
        while self.leases and next(iter(self.leases.values())).version < oldest_version:
            actions.append(self._end(self.leases.popitem(last=False)[1], verdict, now_s, detail))
        self._round, self._in_round = None, []
        if self._pacer:
            self._pacer.plan()
        updates = tuple(sorted(round.updates, key=lambda update: update.device))
        if self._stop_reason:
            return [*actions, events.AddScores(updates), *self._finish(self._stop_reason)]
        if not updates:
            return actions
        self._is_committing, self._aggregated = True, sorted({update.device for update in updates})
        self._share = 1 / (self._policy.buffer_size or len(updates))
        if self._task.schedule and not self._policy.buffer_size:
            self._quota.add([update.device for update in updates], self._share)
        self._residuals.appendleft({})
        return [*actions, events.Aggregate(updates, len(self.pool))]

    def _end(self, lease: Lease, verdict: Verdict, now_s: float, detail: str = "") -> events.End:
        """End a session that gives no update. Back its device off, unless the session was merely discarded."""
        self._free(lease.device)
        if self._pacer and verdict in ("discarded", "timed_out"):
            self._pacer.overran(lease, now_s)
        if verdict not in ("discarded", "rejected"):
            self.pool.remove(lease.device)  # it may be dead, so it has to check in again
        backoff_s = 0.0 if verdict == "discarded" else self._back_off(lease.device, now_s - lease.started_s, now_s)
        return events.End(lease, verdict, detail, backoff_s)

    def _withdraw(self, lease: Lease) -> events.End:
        """End a session that never began. The round goes on as if its device had left before it was selected."""
        self._free(lease.device)
        self.pool.remove(lease.device)
        if round := self._round:
            round.started -= Counter([lease.device])
            if not (round.started or round.updates or self._stop_reason):
                self._round = None
        return events.End(lease, "dropped", events.UNANSWERED)

    def _free(self, device: str) -> None:
        self._busy.remove(device)
        self._busy_offline.discard(device)

    def _back_off(self, device: str, wasted_s: float, now_s: float) -> float:
        """Keep a device from being selected after a failure that wasted `wasted_s`. Return the length of the wait."""
        backoff_s = self._backoff.failed(device, wasted_s)
        self.pool.back_off(device, now_s + backoff_s)
        return backoff_s

    def _score_last_version(self, reason: str, now_s: float) -> list[Action]:
        """Open a final round in which devices only score the last version. The run then stops for `reason`.

        Devices score the version that they train from, so none has scored the last version yet.
        """
        actions, server = self._end_all("discarded"), self._task.server
        self._policy = Synchronous(server.max_concurrent, None, server.session_timeout_s)
        self._stop_reason, self._round = reason, Round(now_s + server.session_timeout_s)
        return actions

    def _end_all(self, verdict: Verdict) -> list[Action]:
        """End every session that is not yet part of a version, and drop the open round."""
        leases = [*self.leases.values(), *(lease for lease, _ in self._queued), *self._in_round]
        self._round, self._in_round, self._busy, self._busy_offline = None, [], set(), set()
        self.leases.clear()
        self._queued.clear()
        return [events.End(lease, verdict, "the run stopped") for lease in leases]

    def _finish(self, reason: str | None) -> list[Action]:
        self.is_finished = True
        return [*self._end_all("discarded" if reason else "interrupted"), events.Finish(reason)]
