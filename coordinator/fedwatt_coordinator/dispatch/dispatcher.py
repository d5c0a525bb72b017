"""Holds the one connection to the fleet, and passes messages between its devices and the tasks that are served.

Theory of operation
-------------------
Each task has a coordinator of its own, which works as if it had the fleet to itself. It attaches to the dispatcher with
an `Interest`, and from then on is told of the devices that match. Only the dispatcher knows who is online, and which
agent holds each name. `Sharing` decides which task may use a device, as a device trains one session at a time.

A message from a device goes to the task that it concerns:

    Hello, Bye                  every task that the device works for
    Log                         the task of its run
    Want, Chunk, Offer          the task that has reserved the device
    a keeper's messages         every task that uses the keeper
    an aggregator's messages    the task of their run, or every task if they say that it is alive or gone
    answers in an I-EPOS plan   every task with a green schedule

`fedwatt serve` has one task, in the dispatcher's own thread. A service has a process for each. See `ports`.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from fedwatt_coordinator.dispatch import matching
from fedwatt_coordinator.dispatch.aggregators import FULL_BATCH, AggregatorRoutes, Pacer
from fedwatt_coordinator.dispatch.claim import FleetClaim, new_instance
from fedwatt_coordinator.dispatch.interning import shared
from fedwatt_coordinator.dispatch.names import Names
from fedwatt_coordinator.dispatch.notices import REVOKED, STOPPED, Interest, Left, Notice, Restarted, Turn
from fedwatt_coordinator.dispatch.observer import Observer
from fedwatt_coordinator.dispatch.presence import Presence, Present
from fedwatt_coordinator.dispatch.probes import Probes
from fedwatt_coordinator.dispatch.random_order import RandomOrder
from fedwatt_coordinator.dispatch.sharing import Sharing
from fedwatt_coordinator.store.session_kinds import DELIVERY_MARK
from fedwatt_wire import capabilities, messages
from fedwatt_wire.aggregators import Fetch, Status
from fedwatt_wire.broker import Broker
from fedwatt_wire.envelope import Message
from fedwatt_wire.inbox import Connected
from fedwatt_wire.link import Link, Received
from fedwatt_wire.planning import Placed, Tally
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.topics import COORDINATORS, EVERYONE, Topics, aggregator_name, is_aggregator

log = logging.getLogger(__name__)

SWEEP_EVERY_S = 3.0  # how often silent and revoked devices are looked for


class Dispatcher:
    """Serves one fleet on one broker. All its methods are for one thread.

    `revoked` returns the devices that the broker has shut out. The broker passes on none of their messages, not even
    that they have left. If it `has_aggregators`, its connection gets none of the devices' files or requests for files.

    Attributes:
        link: The connection, which the owner opens and closes.
        claim: The claim to be the fleet's only coordinator, which the owner makes once it is connected.
        heard_s: When a message last came through the broker, on the monotonic clock.
    """

    def __init__(
        self,
        broker: Broker,
        topics: Topics,
        revoked: Callable[[], Collection[str]] = tuple,
        observer: Observer | None = None,
        *,
        has_aggregators: bool = False,
    ) -> None:
        instance = new_instance()
        self.link = Link(broker, topics, f"{topics.fleet}._coordinator.{instance}", has_aggregators=has_aggregators)
        self._aggregators = AggregatorRoutes(self.link) if has_aggregators else None
        self._pacer = Pacer()
        self.claim = FleetClaim(self.link, instance, topics.fleet)
        self._revoked, self._observer = revoked, observer
        self._tasks: dict[str, Interest] = {}  # by run, the highest priority first
        self._tell: dict[str, Callable[[Notice], None]] = {}
        self._presence, self._probes, self._names = Presence(), Probes(self.link.send), Names()
        self._priorities: dict[str, float] = {}  # by run
        self._sharing = Sharing(self._priorities.__getitem__, lambda run, name: self._tell[run](Turn(name)))
        self._unmatched = RandomOrder(())  # the devices yet to be matched with the tasks, since those last changed
        self._known_revoked: set[str] = set()
        self._objections: dict[str, dict[str, str]] = {}  # by run, and then by device
        self._cpu_share_s = self._shared_cpu_s = 0.0
        self._warn, self._next_sweep_s = RateLimitedLog(log).warn, 0.0
        self.heard_s = time.monotonic()

    @property
    def is_gathering(self) -> bool:
        """Whether tasks have yet to be told of many devices, as a large fleet is returning or is being matched."""
        return bool(self._unmatched) or self._presence.is_returning(time.monotonic())

    def attach(self, task: Interest, tell: Callable[[Notice], None]) -> None:
        """Begin to serve a task. `tell` queues a notice for it, and must not call the dispatcher."""
        self.cpu_share_s()
        self._objections[task.run], self._priorities[task.run] = {}, task.priority
        by_priority = sorted([*self._tasks.values(), task], key=lambda each: -each.priority)
        self._tasks, self._tell[task.run] = {each.run: each for each in by_priority}, tell
        for keeper in task.keepers if self._aggregators else ():
            self.link.follow(keeper)
        for device in sorted(self._known_revoked):
            tell(Left(device, REVOKED))
        self._match_all()

    def detach(self, run: str) -> None:
        """Stop serving a task, and free its devices."""
        self.cpu_share_s()
        del self._tasks[run], self._tell[run], self._objections[run], self._priorities[run]
        if self._aggregators:
            self._aggregators.forget(run)
        self._sharing.forget(run, time.monotonic())
        self._presence.hide_from(run)
        self._match_all()

    def reserve(self, run: str, device: str, session: str) -> bool:
        """Reserve a device until the task sends `Release` for the session. If that fails, a `Turn` will follow."""
        if DELIVERY_MARK in session:  # a task that only has its final model left to send goes first, so that it ends
            self._priorities[run] = math.inf
        is_reserved = self._sharing.reserve(run, device, session)
        if is_reserved and (present := self._presence.get(device)):
            present.run = run
            self._pacer.note_session(time.monotonic())
            self._presence.expect_check_in(device, time.monotonic())
            self._probes.expect(device, present.hello)
            self._report(device)
        return is_reserved

    def has_reservations(self, run: str) -> bool:
        return any(reservation.run == run for reservation in self._sharing.reservations.values())

    def reserve_all(self, run: str, sessions: Mapping[str, str]) -> set[str]:
        """Reserve devices, each for the session that it maps to. Return those for which that succeeds."""
        return {device for device, session in sessions.items() if self.reserve(run, device, session)}

    def pass_on(self, run: str, device: str) -> None:
        """Answer a `Turn`. This does nothing if the task has reserved the device since."""
        self._sharing.pass_on(run, device, time.monotonic())

    def keep(self, run: str, device: str) -> None:
        """Answer a `Turn` for a device that the task will soon reserve or pass on. See `Sharing.keep`."""
        self._sharing.keep(run, device, time.monotonic())

    def object_to(self, run: str, device: str, reason: str) -> None:
        """Note why a task will not use a device, or with "" that it will. The device then counts as having declined."""
        objections = self._objections[run]
        if objections.pop(device, "") != reason:
            self._unmatched.append(device)
        if reason:
            objections[device] = reason

    def cpu_share_s(self) -> float:
        """Share this process's CPU time equally among the attached tasks. Return a running sum of one share."""
        cpu_s = time.process_time()
        if self._tasks:
            self._cpu_share_s += (cpu_s - self._shared_cpu_s) / len(self._tasks)
        self._shared_cpu_s = cpu_s
        return self._cpu_share_s

    def send(self, run: str, device: str, message: Message) -> None:
        """Send a task's message."""
        self.link.send(device, message)
        if isinstance(message, Fetch) and self._aggregators:
            self._aggregators.note(run, device, message)
        if isinstance(message, messages.Release):
            self._sharing.release(run, device, message.session, time.monotonic())
            self._report(device)

    def call_devices(self) -> None:
        """Ask all devices to check in. With several tasks a `Call` would end other runs' sessions, so none is sent."""
        self.claim.repeat()
        self._presence.begin_census(time.monotonic())
        self._sweep(time.monotonic())
        self._send_census_if_due(time.monotonic())
        if len(self._tasks) == 1:
            self.link.send(EVERYONE, messages.Call(next(iter(self._tasks)), has_census=True))

    def poll(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` for messages, pass them to the tasks, and do whatever is due."""
        has_unsent = not self.link.has_room()
        if self._aggregators:
            self.link.pause_reading(self._pacer.pause_s(len(self._sharing.reservations), time.monotonic()))
        events = list(self.link.poll(min(timeout_s, self._unmatched.due_s - time.monotonic())))
        self._pacer.note_batch(events, time.monotonic())
        for event in events:
            self.heard_s = time.monotonic()
            if isinstance(event, Connected):
                self.call_devices()
            else:
                self._route(event)
        now_s = time.monotonic()
        self.claim.repeat_if_due()
        self._sharing.expire(now_s)
        # A new agent takes over a device's name once the agent that held it has stayed silent, as after a restart.
        for name in self._names.hand_over(now_s):
            self._tell_all(Restarted(name))
            if self._tasks:
                self.link.send(name, messages.Call(next(iter(self._tasks))))
            elif instance := self._names.holder(name):
                self.link.send(name, messages.Probe(instance))
        for name in self._unmatched.batch():
            if device := self._presence.get(name):
                self._match(name, device, is_news=False)
        self._send_census_if_due(now_s)
        has_backlog = has_unsent or len(events) >= FULL_BATCH
        for name in self._probes.tick(now_s, is_connected=self.link.is_online, has_backlog=has_backlog):
            device = self._presence.get(name)
            self._leave(Left(name, silent_s=now_s - device.heard_s if device else 0.0, is_unanswered=True))
        if now_s >= self._next_sweep_s:
            self._sweep(now_s)

    def _route(self, received: Received) -> None:
        name = received.device
        if not isinstance(received.message, messages.Bye):
            self._probes.hear(name)
        if served := [run for run, task in self._tasks.items() if name in task.keepers]:
            for run in served:
                self._tell[run](received)
            return
        match received.message:
            case messages.Claim() as other if name == COORDINATORS:
                self.claim.hear(other)
            case message if self._aggregators and is_aggregator(name):
                if self._observer and isinstance(message, Status | messages.Bye):
                    status = message if isinstance(message, Status) else None
                    self._observer.aggregator_reported(aggregator_name(name), status)
                for run in self._aggregators.runs_for(name, message, self._tasks):
                    self._tell[run](received)
            case _ if is_aggregator(name):
                fix = "add --remote-aggregators to this command"
                self._warn("aggregator", f"the aggregator {aggregator_name(name)} gets no work; {fix}")
            case _ if not messages.NAME.holds(name):
                pass  # the sender is not a valid device name
            case messages.Chunk() | messages.Want() if reservation := self._sharing.reservations.get(name):
                self._tell[reservation.run](received)
            case messages.Offer() as offer:
                self._on_offer(name, offer)
            case messages.Hello() as hello if hello.idle == STOPPED:
                self._on_sign_off(name, hello)
            case messages.Hello() as hello:
                self._on_hello(name, capabilities.with_implied(hello))
            case messages.Bye():
                self._leave(Left(name))
            case messages.Log() as record if record.run in self._tell:
                self._tell[record.run](received)
            case messages.Log() as record if self._observer:
                self._observer.logged(name, record)
            case Placed() | Tally():
                for run in (run for run, task in self._tasks.items() if task.is_scheduled):
                    self._tell[run](received)

    def _on_offer(self, name: str, offer: messages.Offer) -> None:
        """Pass an offer to its task. One for a session that has ended goes to the task that the device last had."""
        reservation, device = self._sharing.reservations.get(name), self._presence.get(name)
        run = reservation.run if reservation else device and device.run
        if run and run in self._tell:
            self._tell[run](Received(name, offer))
        elif device:  # otherwise its check-in will soon say which run it is in
            self.link.send(name, messages.Release(offer.session, "unknown", "its task is not running"))

    def _on_sign_off(self, name: str, hello: messages.Hello) -> None:
        """Take in a browser's last check-in, which claims no name. If it lacks the run for its logs, tell it that."""
        if hello.run in self._tell:
            self._tell[hello.run](Received(name, hello))
        elif tasks := matching.tasks_of(hello, list(self._tasks.values())):
            self.link.send(name, messages.Call(tasks[0].run))
        self._leave(Left(name))

    def _on_hello(self, name: str, hello: messages.Hello) -> None:
        """Record a check-in, unless its agent does not hold the name. An agent that has lost the name is told so."""
        now_s, known = time.monotonic(), self._presence.get(name)
        if known and known.hello.instance != hello.instance:
            self._names.recall(name, known.hello.instance, now_s)
        standing = self._names.check_in(name, hello.instance, now_s)
        if standing != "holds":  # work that is sent to this name now would reach the wrong agent
            self._leave(Left(name, is_contested=standing == "waits"))
        elif device := self._presence.check_in(name, hello, now_s):
            self._probes.found(name)
            if self._observer and not known:
                self._observer.arrived(name, hello)
            is_settled = self._match(name, device, is_news=True)
            is_free = not hello.session and name not in self._sharing.reservations
            if is_settled and is_free and (noted := self._presence.note(name, now_s)):
                self.link.send(name, noted)
            if hello.session and hello.run not in self._tasks:  # save the energy of work that nobody will take
                self.link.send(name, messages.Release(hello.session, "unknown", "its task is not running"))
        if standing == "refused" and hello.instance:
            detail = f"another agent is running as {name}; give each device its own --id or identity"
            self.link.send(name, messages.Refusal(hello.instance, detail))
            self._warn("name", f"two agents use the name {name}, so one was refused; give each its own")

    def _match_all(self) -> None:
        """Queue all devices to be matched again. The order is random, as a new task starts with the first it gets."""
        self._unmatched = RandomOrder(self._presence)

    def _match(self, name: str, device: Present, *, is_news: bool) -> bool:
        """Show a device to its tasks, and take it from any others. Those that know it get its check-in if it `is_news`.

        A client that knows one run at a time is first called to its task's run. Then the result is False. It is also
        called to a run that has started again, as a task takes its check-in to mean that all its logs have come.
        """
        hello, all_tasks = device.hello, list(self._tasks.values())
        tasks = matching.tasks_of(self._with_objections(name, hello), all_tasks)
        if all_tasks and not tasks and is_news and self._observer is None:
            self._warn("match", f"{name} gets no work, as it {matching.state_among(all_tasks, hello)}")
        known_run = hello.run if is_news or hello.run in device.shown_to else None
        if is_called := bool(tasks and matching.knows_one_run(hello) and known_run != tasks[0].run):
            self.link.send(name, messages.Call(tasks[0].run))
            self._probes.expect(name, hello)  # in case the call is lost
            tasks = []
        was_shown_to, device.shown_to = device.shown_to, shared(tuple(task.run for task in tasks))
        for run in was_shown_to:
            if run not in device.shown_to:
                self._tell[run](Left(name))
        for task in tasks:
            if is_news or task.run not in was_shown_to:
                self._tell[task.run](Received(name, matching.as_seen_by(task, hello)))
            if task.run not in was_shown_to and hello.instance and matching.has_declined(hello, task):
                self.link.send(name, messages.Probe(hello.instance, retry=task.run))  # the task may have been replaced
        self._report(name)
        return not is_called

    def _with_objections(self, name: str, hello: messages.Hello) -> messages.Hello:
        declines = [messages.Decline(run, each[name]) for run, each in self._objections.items() if name in each]
        return replace(hello, declines=(*hello.declines, *declines)) if declines else hello

    def _report(self, name: str) -> None:
        """Tell the observer the state of a device, if that is online."""
        if self._observer and (device := self._presence.get(name)):
            if reservation := self._sharing.reservations.get(name):
                state = f"training for {self._tasks[reservation.run].name}"
            else:
                state = matching.state_among(list(self._tasks.values()), self._with_objections(name, device.hello))
            self._observer.changed(name, device.hello, state)

    def _leave(self, left: Left) -> None:
        """Take a device offline. Every task is told, as it may have a session with a device that was offline before."""
        now_s, refresh_s = time.monotonic(), self._presence.refresh_s
        if (device := self._presence.leave(left.device)) and left.state != REVOKED:
            self._names.recall(left.device, device.hello.instance, now_s)
            self._probes.miss(left.device, device.hello, now_s, until_s=now_s + refresh_s)
        self._tell_all(left)
        if self._observer:
            self._observer.left(left.device, left.state, left.silent_s)

    def _tell_all(self, notice: Notice) -> None:
        for tell in self._tell.values():
            tell(notice)

    def _send_census_if_due(self, now_s: float) -> None:
        if self.claim.is_defended and (census := self._presence.census_if_due(now_s)):
            self.link.send(EVERYONE, census)

    def _sweep(self, now_s: float) -> None:
        """Take the devices offline that are silent, or newly revoked. One that answers probes gets a probe first."""
        for name, device in self._presence.overdue(now_s):
            if not self._probes.expect(name, device.hello):
                self._leave(Left(name, silent_s=now_s - device.heard_s))
        revoked = set(self._revoked())
        for name in sorted(revoked - self._known_revoked):
            self._leave(Left(name, REVOKED))
        self._names.forget_silent(now_s)
        self._known_revoked, self._next_sweep_s = revoked, now_s + SWEEP_EVERY_S
