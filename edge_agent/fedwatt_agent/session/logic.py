"""The state machine of a device's sessions. The package's docstring has its theory of operation."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any, Literal, get_args

from fedwatt_agent.session.actions import Action, Download, Forget, Halt, Record, Send, Train
from fedwatt_agent.session.check_ins import CheckIns
from fedwatt_agent.session.events import (
    Availability,
    Downloaded,
    Event,
    Faulted,
    HasModels,
    Metered,
    Online,
    Stopping,
    Tick,
    Trained,
)
from fedwatt_agent.session.undelivered import Undelivered
from fedwatt_wire import messages
from fedwatt_wire.messages import (
    Assign,
    Bye,
    Call,
    Census,
    Device,
    Ending,
    Hello,
    Log,
    Noted,
    Offer,
    Probe,
    Receipt,
    Release,
    Usage,
)

Phase = Literal["download_s", "compute_s", "upload_s"]  # each is named after the field of `Usage` that holds its time


@dataclass
class _Session:
    """The session that is under way.

    `since_s` is the time of the last progress, which is when bytes last moved or the phase changed. `spent_s` holds
    each phase's seconds up to then. `repeat_s` is when next to store the "died" log and to repeat any `offer`.
    """

    assign: Assign
    started_s: float
    deadline_s: float
    since_s: float
    repeat_s: float
    phase: Phase = "download_s"
    spent_s: dict[Phase, float] = field(default_factory=lambda: dict.fromkeys(get_args(Phase), 0.0))
    counters: Usage = field(default_factory=Usage)
    offer: Offer | None = None

    def usage(self, now_s: float) -> Usage:
        """Return the driver's counters, with the time that each phase has taken so far."""
        gap_s, spent_s = now_s - self.since_s, dict(self.spent_s)
        # In a transfer, the radio stays on only briefly after the latest chunk. The time since then counts as waiting.
        spent_s[self.phase] += gap_s if self.phase == "compute_s" else min(gap_s, messages.RADIO_TAIL_S)
        waiting_s = max(now_s - self.started_s - sum(spent_s.values()), 0.0)
        return replace(self.counters, waiting_s=waiting_s, **spent_s)  # type: ignore[arg-type]

    def timeout_detail(self) -> str:
        """Say in which phase the lease ended, how far that had got, and which setting gives more time."""
        done = self.counters
        if self.assign.privacy and self.phase == "compute_s":
            return "the lease ended during training; server.session_timeout_s sets its length"
        if self.assign.final and self.phase == "compute_s" and self.assign.uses_data:
            return f"the lease ended after {done.steps:,} steps of fine-tuning; raise server.session_timeout_s"
        if self.assign.final:
            return f"the final model's delivery stalled, after {done.download_bytes / 1e6:,.2f} MB"
        if self.offer:
            total_bytes = self.offer.delta.size_bytes
            sent_bytes = min(done.upload_bytes, total_bytes)  # lost chunks are sent again
            where = f"the upload, after {sent_bytes / 1e6:,.2f} of {total_bytes / 1e6:,.2f} MB"
        elif self.phase == "compute_s":
            planned = f" of {self.assign.recipe.steps:,}" if self.assign.recipe.steps else ""
            where = f"training, after {done.steps:,}{planned} steps"
        else:
            weights_mb = self.assign.weights.size_bytes / 1e6
            where = f"the download, after {done.download_bytes / 1e6:,.2f} MB (the weights are {weights_mb:,.2f} MB)"
        return f"the lease ended during {where}; server.session_timeout_s sets its length"

    def advance(self, now_s: float, phase: Phase | None = None) -> None:
        """Record progress: add the time since the last progress to the current phase, then enter any new `phase`.

        In a transfer, only the time for which the radio was on is added. The rest of a long pause counts as waiting.
        """
        gap_s = now_s - self.since_s
        self.spent_s[self.phase] += gap_s if self.phase == "compute_s" else messages.radio_s(gap_s)
        self.phase, self.since_s = phase or self.phase, now_s
        if self.assign.final:
            self.deadline_s = now_s + self.assign.lease_s


class SessionLogic:
    """The state machine. `undelivered` are the logs that an earlier start of the agent left on disk.

    `instance` is a random token for this start of the agent, which tells apart two agents with the same name. It goes
    into every `Hello`, as do the `capabilities` and the further fields in `about`.
    """

    def __init__(
        self,
        device: Device,
        undelivered: Iterable[Log],
        rng: Random,
        instance: str | None = None,
        capabilities: tuple[str, ...] | None = None,
        **about: Any,
    ) -> None:
        self._device, self._instance = device, instance
        self._hello: Callable[..., Hello] = partial(
            Hello, device, instance=instance, capabilities=capabilities, **about
        )
        logs = list(undelivered)
        self._undelivered = Undelivered(logs)
        self._ended = deque((log.session for log in logs), maxlen=1000)  # to recognise a late repeat of an `Assign`
        self._run: str | None = None
        self._finals: tuple[str, ...] = ()
        self._session: _Session | None = None
        self.check_ins, self._availability = CheckIns(rng), Availability()

    @property
    def wake_s(self) -> float:
        """When the next `Tick` is needed."""
        if self._session is None:
            return self.check_ins.due_s
        return min(self.check_ins.due_s, self._session.deadline_s, self._session.repeat_s)

    def handle(self, event: Event, now_s: float) -> list[Action]:
        """Take one event, and return the actions that the driver must carry out, in order."""
        session = self._session
        if isinstance(event, Online | Call):
            self._undelivered.hurry()
        match event:
            case Online():
                return self._check_in(now_s)
            case Availability() if event != self._availability:
                self._availability = event
                obstacle = event.obstacle_to(session.assign) if session else ""
                return (self._end("dropped", obstacle, now_s) if obstacle else []) + self._check_in(now_s)
            case HasModels(tags) if tags != self._finals:
                self._finals = tags
                self.check_ins.hurry(now_s + messages.SNAPSHOT_EVERY_S)
            case Call(run, has_census=False):
                self.check_ins.on_call()
                return self._join(run, now_s) + self._check_in(now_s)
            case Noted(self._instance):
                self.check_ins.on_noted(event, now_s, has_logs=bool(self._undelivered))
            case Census() if self.check_ins.on_census(event, now_s):
                self._undelivered.hurry()
            case Probe(self._instance):
                return self._check_in(now_s)
            case Assign() if event.session not in self._ended and event.instance in (None, self._instance):
                return self._begin(event, now_s)
            case Receipt(name) if self._undelivered.remove(name):
                return [Forget(name)]
            case Stopping():
                return [*self._end("dropped", "the agent was stopped", now_s), Send(Bye())]
            case Tick():
                return self._tick(now_s)
        if session is None:
            return []
        # The remaining events matter only during a session. Any that matches no case is a repeat or is out of date.
        match event:
            case Metered(usage):
                before = session.counters
                # A transfer has made progress only if more bytes have moved.
                if usage.download_bytes + usage.upload_bytes > before.download_bytes + before.upload_bytes:
                    session.advance(now_s)
                session.counters = usage
            case Downloaded() if session.phase == "download_s":
                session.advance(now_s, "compute_s")
                return [Train(session.assign), *self._repeat(session, now_s)]
            case Trained(delta, rows, score, personal, ticket) if session.phase == "compute_s":
                session.advance(now_s, "upload_s")
                done = session.counters
                work = done.examples, done.steps, done.loss, rows, done.stepping_s
                session.offer = Offer(session.assign.session, delta, *work, score, personal)
                if session.assign.privacy:
                    session.offer = Offer(session.assign.session, delta, ticket=ticket)
                return self._repeat(session, now_s)
            case Faulted(detail):
                return self._end("failed", detail, now_s)
            case Release(name, "timed_out") if name == session.assign.session:
                return self._end("timed_out", session.timeout_detail(), now_s)
            case Release(name, verdict, detail) if name == session.assign.session:
                if verdict == "received":
                    session.advance(now_s)
                    return self._end("completed", detail, now_s)
                return self._end("failed" if verdict == "rejected" else "cancelled", detail, now_s)
        return []

    def _join(self, run: str, now_s: float) -> list[Action]:
        """Make `run` the current run. A session of another run is cancelled."""
        actions = self._end("cancelled", "another run took over", now_s) if run != self._run else []
        self._run = run
        return actions

    def _begin(self, assign: Assign, now_s: float) -> list[Action]:
        """Start the assigned session, and cancel any other. Do nothing if it is already under way."""
        if self._session and self._session.assign.session == assign.session:
            return []
        actions = self._join(assign.run, now_s) + self._end("cancelled", "a newer session began", now_s)
        self._session = _Session(assign, now_s, now_s + assign.lease_s, since_s=now_s, repeat_s=now_s)
        self.check_ins.begin_session(now_s)
        if obstacle := self._availability.obstacle_to(assign):  # the coordinator had not yet heard of it
            return actions + self._end("dropped", obstacle, now_s)
        return [*actions, *self._repeat(self._session, now_s), Download(assign)]

    def _end(self, outcome: Ending, detail: str, now_s: float) -> list[Action]:
        """End the current session, if there is one."""
        if self._session is None:
            return []
        log = self._log(self._session, outcome, detail, now_s)
        for_owner = replace(log, usage=self._session.usage(now_s))
        self._session = None
        self._ended.append(log.session)
        self._undelivered.add(log)
        # After a failure, the coordinator gives this device no work until it checks in again, so do that at once. After
        # a success, a check-in within a few seconds is enough.
        self.check_ins.end_session(now_s + (messages.SNAPSHOT_EVERY_S if outcome == "completed" else 0))
        return [Halt(for_owner), Record(log), Send(log)]

    def _tick(self, now_s: float) -> list[Action]:
        """Do whatever is due: end a session whose lease has run out, repeat its offer, or check in."""
        actions: list[Action] = []
        if self._session and now_s >= self._session.deadline_s:
            actions += self._end("timed_out", self._session.timeout_detail(), now_s)
        if self._session and now_s >= self._session.repeat_s:
            actions += self._repeat(self._session, now_s)
        if now_s >= self.check_ins.due_s:
            actions += self._check_in(now_s, is_repeat=True)
        return actions

    def _repeat(self, session: _Session, now_s: float) -> list[Action]:
        """Store the log that a kill would leave behind, and send the offer again in case it was lost."""
        session.repeat_s = now_s + messages.SNAPSHOT_EVERY_S
        if session.assign.final:
            self.check_ins.hurry(session.repeat_s)
        record = Record(self._log(session, "died", "the agent died", now_s))
        return [Send(session.offer), record] if session.offer else [record]

    def _check_in(self, now_s: float, *, is_repeat: bool = False) -> list[Action]:
        """Send the undelivered logs that are due, and a `Hello`."""
        is_delivery = self._session and self._session.assign.final
        every_s = messages.SNAPSHOT_EVERY_S if is_delivery else messages.HELLO_EVERY_S
        serial = self.check_ins.next_serial(now_s, every_s, is_repeat=is_repeat)
        # Logs go first: one of them may end a session whose lease the coordinator would otherwise renew on the `Hello`.
        logs = self._undelivered.take(self._run, now_s)
        current = self._session.assign.session if self._session else None
        final, state = self._finals[-1] if self._finals else None, vars(self._availability)
        hello = self._hello(self._run, current, final=final, finals=self._finals, serial=serial, **state)
        return [*map(Send, logs), Send(hello)]

    def _log(self, session: _Session, outcome: Ending, detail: str, now_s: float) -> Log:
        """Return the usage record as the coordinator is to get it."""
        assign, usage = session.assign, session.usage(now_s)
        usage = usage.without_counts() if assign.privacy else usage
        return Log(assign.run, assign.session, self._device, usage, outcome, detail)
