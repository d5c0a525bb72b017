"""The life cycle of a device's sessions, as a state machine without I/O.

Theory of operation
-------------------

`SessionLogic.handle(event, now_s)` takes one event and returns a list of actions. It reads no clock, opens no file
and sends nothing. Its driver, `fedwatt_agent.service.Agent`, carries out the actions and feeds their results back as
events. So a test can play through any order of messages and failures without a network.

A *log* here is a `Log` message, which the glossary calls a usage record. A `Hello` is a check-in, and a
`Call` names the coordinator's run and asks for one. `Assign` gives the device a session, `Offer` says that its delta is
ready, and `Release` ends it. A `Receipt` says that the coordinator has stored a log.

**States.** A device has at most one session, which passes through three phases:

    no session --Assign--> download --Downloaded--> compute --Trained--> upload --Release--> no session

A session can end early in any phase: on `Release` or `Faulted`, when its lease (its time limit) runs out, when the
device becomes unavailable or is stopping, or when a newer `Assign` or another run takes over. A fleet service gives
a device sessions of several runs in turn. The *current run* is the one that was named last.

A *delivery* is a session whose `Assign` has `final` set: the device downloads a finished run's model and stores it, and
its `Offer` is empty. It goes ahead whether or not the device may train, unless the network is metered. Its lease starts
afresh with each chunk, as a large model may need long, and the device checks in often, to show that it is alive. One
in which the device also makes its personal model from its data needs the training conditions, like any session.

**Events** are either messages from the coordinator (`CoordinatorEvent`) or reports from the driver (`DriverEvent`).

**Actions** start a phase's work (`Download`, `Train`), stop it (`Halt`), publish a message (`Send`), or change the
logs on disk (`Record`, `Forget`). The upload needs no action: the coordinator pulls the delta once it has the `Offer`.

Any message may be lost, repeated or late, and the agent may be killed at any time. Three rules deal with that:

1. Whatever matters is repeated until it is answered: `Offer` until `Release`, and a session's `Log` until `Receipt`.
   `Hello` is repeated until `Noted`; `check_ins.py` has the rules.
2. Repeats are harmless. An `Assign` for the current session or for one that has ended is ignored.
3. While a session runs, a log with the outcome "died" is kept up to date on disk. The real log replaces it at the end.
   After a kill, the next start finds that log and delivers it, so the energy that was spent is still counted.

Under privacy terms, the offer and the log leave out every figure that comes from the data: its counts, loss and scores.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any, Literal, get_args

from fedwatt_agent.check_ins import CheckIns
from fedwatt_agent.undelivered import Undelivered
from fedwatt_wire import messages
from fedwatt_wire.envelope import Message
from fedwatt_wire.messages import (
    Assign,
    Blob,
    Bye,
    Call,
    Census,
    Decline,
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
from fedwatt_wire.privacy import Ticket


@dataclass(frozen=True)
class Online:
    """The connection to the broker is up, for the first time or again."""


@dataclass(frozen=True)
class Tick:
    """Time has passed. The driver sends one at `SessionLogic.wake_s` at the latest."""


@dataclass(frozen=True)
class Availability:
    """Whether the device may train. `idle` says why not, such as "on battery", and is empty if it may.

    Under a green schedule, `day` names the planned day for which the device has a training window, and `is_in_window`
    says whether that window is open now. `is_metered` says that the device is on a metered network, which its owner
    does not want it to use. `declines` has the runs that it has ruled out. All the fields go into `Hello`.
    """

    idle: str = ""
    day: str | None = None
    is_in_window: bool = False
    is_metered: bool = False
    declines: tuple[Decline, ...] = ()

    def obstacle_to(self, assign: Assign) -> str:
        """Return why the device cannot take part in this session now, or "" if it can."""
        if not assign.uses_data:
            return "on a metered network" if self.is_metered else ""
        return self.idle


@dataclass(frozen=True)
class HasModels:
    """The `tags` of the final models that the device keeps, the oldest first. They go into `Hello`."""

    tags: tuple[str, ...]


@dataclass(frozen=True)
class Metered:
    """The driver's latest counters for the current session. The times of the phases are filled in by the logic."""

    usage: Usage


@dataclass(frozen=True)
class Downloaded:
    """Every file that the session needs is in the cache."""


@dataclass(frozen=True)
class Trained:
    """Training is over and the delta is stored. The device has `rows` training rows.

    `score` is how the received weights did on its held-out rows, before training. `personal` is for a delivery, and
    `ticket` for a masked delta.
    """

    delta: Blob
    rows: int = 0
    score: messages.Score | None = None
    personal: messages.PersonalScores | None = None
    ticket: Ticket | None = None


@dataclass(frozen=True)
class Faulted:
    """The session cannot go on. `detail` goes to the coordinator, so it must say nothing about the data."""

    detail: str


@dataclass(frozen=True)
class Stopping:
    """The agent is shutting down."""


@dataclass(frozen=True)
class Send:
    """Publish a message to the coordinator."""

    message: Message


@dataclass(frozen=True)
class Download:
    """Fetch the session's files, then report `Downloaded` or `Faulted`."""

    assign: Assign


@dataclass(frozen=True)
class Train:
    """Run the session's training, then report `Trained` or `Faulted`."""

    assign: Assign


@dataclass(frozen=True)
class Halt:
    """The session has ended: stop its transfers and its training. `log` tells the driver its outcome and usage."""

    log: Log


@dataclass(frozen=True)
class Record:
    """Store a log durably, replacing any earlier one of its session."""

    log: Log


@dataclass(frozen=True)
class Forget:
    """Delete a session's stored log, because the coordinator has it."""

    session: str


DriverEvent = Online | Tick | Availability | HasModels | Metered | Downloaded | Trained | Faulted | Stopping
CoordinatorEvent = Call | Noted | Census | Probe | Assign | Release | Receipt
Event = DriverEvent | CoordinatorEvent
Action = Send | Download | Train | Halt | Record | Forget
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
            case Census():
                self.check_ins.on_census(event, now_s)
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
            actions += self._check_in(now_s)
        return actions

    def _repeat(self, session: _Session, now_s: float) -> list[Action]:
        """Store the log that a kill would leave behind, and send the offer again in case it was lost."""
        session.repeat_s = now_s + messages.SNAPSHOT_EVERY_S
        if session.assign.final:
            self.check_ins.hurry(session.repeat_s)
        record = Record(self._log(session, "died", "the agent died", now_s))
        return [Send(session.offer), record] if session.offer else [record]

    def _check_in(self, now_s: float) -> list[Action]:
        """Send the undelivered logs that are due, and a `Hello`."""
        is_delivery = self._session and self._session.assign.final
        every_s = messages.SNAPSHOT_EVERY_S if is_delivery else messages.HELLO_EVERY_S
        serial = self.check_ins.next_serial(now_s, every_s)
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
