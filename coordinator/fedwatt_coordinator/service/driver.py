"""Drives the engine with real devices: turns messages into its events, and its actions into messages and records.

The usual exchange with a device is: it checks in with a `Hello`, which the dispatcher passes on to this task. An
`Assign` starts a session. The device downloads the model with `Want` and `Chunk`, trains, and announces its update with
an `Offer`, which the coordinator fetches in the same way. `Release` ends the session. The device then sends a `Log` of
its time and bytes, and gets a `Receipt`. docs/protocol.md has the details.
"""

import logging
import math
from collections import deque
from dataclasses import replace
from itertools import chain

from fedwatt_coordinator.dispatch.notices import REVOKED, STOPPED, Left, Notice, Restarted, Turn
from fedwatt_coordinator.dispatch.ports import FleetPort
from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.engine.stopping import budget_spent
from fedwatt_coordinator.run.delivery import has_final_model
from fedwatt_coordinator.run.offload import AbandonedError
from fedwatt_coordinator.service.assignments import Assignments
from fedwatt_coordinator.service.clocks import Clocks
from fedwatt_coordinator.service.delivery import Deliveries
from fedwatt_coordinator.service.eligibility import Eligibility
from fedwatt_coordinator.service.heartbeat import HeartbeatWriter
from fedwatt_coordinator.service.intake import Intake
from fedwatt_coordinator.service.keepers import WaitUntil
from fedwatt_coordinator.service.private_serving import PrivateServing
from fedwatt_coordinator.service.progress import Progress
from fedwatt_coordinator.service.remote.sessions import RemoteSessions
from fedwatt_coordinator.service.roster import Roster
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import LocalSessions, Session, Sessions
from fedwatt_coordinator.service.turns import Turns
from fedwatt_coordinator.store.heartbeat import Phase
from fedwatt_wire import messages
from fedwatt_wire.envelope import Message
from fedwatt_wire.link import Received
from fedwatt_wire.planning import Placed, Tally
from fedwatt_wire.topics import is_aggregator

log = logging.getLogger(__name__)

SAVE_EVERY_S = 3.0  # how often the estimated cost of open sessions is written to the ledger
MAX_SAVING_SHARE = 0.05  # in a very large fleet, that is done less often, to take at most this share of the time


class Driver:
    """Connects one run's engine to the fleet.

    The caller alternates between two methods. `exchange` handles messages, and is quick. Slow actions, such as making a
    version, are queued until `run_slow_actions`. `instance` is the coordinator's unique name.
    """

    def __init__(self, run: ServedRun, engine: Engine, port: FleetPort, instance: str, wait_until: WaitUntil) -> None:
        self._run, self._task, self._engine, self._port = run, run.task, engine, port
        self.clocks = Clocks(run, lambda: port.service_cpu_s)
        self.now_s = self.clocks.now_s
        sessions: Sessions = LocalSessions(run, port.has_room, self.now_s)
        if port.has_aggregators:
            sessions = RemoteSessions(run, port, instance, self.now_s)
        self.sessions, self._roster = sessions, (roster := Roster(run.db))
        self._contested: set[str] = set()  # the devices whose names a new agent waits to take over
        self._intake = intake = Intake(run, sessions, self.now_s)
        self._progress = Progress(run.task.server)
        self._outbox: list[tuple[str, Message]] = []
        self.deliveries = Deliveries(run, instance, sessions, intake, roster, self._queue, port.reserve)
        self._heart = HeartbeatWriter(run.db, engine, port, roster, sessions, self.deliveries.budget)
        self._turns = Turns(engine, port.pass_on, port.keep)
        self._is_aggregating = False
        self._slow_actions: deque[events.Aggregate | events.AddScores | events.Finish] = deque()
        self._next_save_s = 0.0
        self._private: PrivateServing | None = None
        if run.protection:
            self._private = PrivateServing(run, run.protection, instance, self.now_s, wait_until)
        self._assignments = Assignments(run, sessions, intake, self.deliveries, self._private, self._queue)
        self._eligibility = Eligibility(run, port, roster, self.deliveries, self._private, self.dispatch)
        self.stop_reason: str | None = None

    def start(self) -> None:
        """Give the engine the version from which the run starts. If a stop rule is met already, the run finishes."""
        run = self._run
        if self._task.schedule and run.latest.version and not run.had_finished:
            # A scheduled run that has met its target waits for the devices that have not trained yet. Tell the engine
            # that one device has a window today, or the resumed run would stop before any device has checked in.
            self.dispatch(events.Planned(1, is_new_day=False))
        try:
            committed = None if run.stays_finished else run.start()
            # `spent_limit` names a limit on versions, time or CO2e that ended this run before and still applies.
            self.dispatch(events.Interrupted(run.spent_limit) if run.spent_limit else committed)
        except AbandonedError:
            self.dispatch(events.Interrupted(run.spent_limit))
        self._tick()
        self.run_slow_actions()

    def begin_serving(self) -> None:
        """Log the first version and start any green schedule, once the fleet can be reached."""
        self._progress.version(self._run)
        if self._task.schedule and not self._engine.is_finished:
            self._eligibility.start_schedule()

    def start_privately(self) -> None:
        """Under [privacy], do what must come before the first session. Messages are handled meanwhile."""
        if self._private is None:
            return
        try:
            self.dispatch(self._private.start())
        except AbandonedError:
            self._give_up()
        self._progress.version(self._run)
        self._tick()
        self.run_slow_actions()

    @property
    def is_out_of_time(self) -> bool:
        """Whether `stop.max_hours` have passed, so that nothing more is worth waiting for."""
        return self.now_s() >= self._task.stop.max_hours * 3600

    @property
    def has_final_model(self) -> bool:
        """Whether the run has ended with a model that is to be sent to the devices."""
        return has_final_model(self._run, self.stop_reason)

    def begin_deliveries(self) -> None:
        """Start to send out the final model. Under a green schedule, devices make personal models in their windows."""
        self.deliveries.begin(self.now_s(), self._contested)
        if self._task.schedule and self._task.personal:
            self._eligibility.start_schedule()

    def close(self) -> None:
        """Send the last messages and log the last version. Warn of a [devices.NAME] table that was never used."""
        self._eligibility.lift_limits()
        if self.deliveries.has_worked:  # their CPU time counts, but the run's duration ends at its stop rule
            self.clocks.read_cpu()
            self._run.save_server_cost()
        self.sessions.close()
        self._flush()
        self.beat_once("ended")
        self._progress.log_version(self._run, is_due=True)
        if unseen := self._task.devices.keys() - self._run.db.devices():
            log.warning("[devices.%s] had no effect: no device of that name trained", min(unseen))

    def beat_once(self, phase: Phase) -> None:
        """Commit a heartbeat for a phase in which no messages are handled, and so no further ones are written."""
        self._heart.enter(phase)
        self._heart.beat(is_urgent=True)
        self._run.db.commit()

    def awaits_devices(self) -> bool:
        """Return whether a device that the run knows lacks the final model, and is not online."""
        return not self._run.db.devices_without(self._run.latest.version) <= self._roster.online.keys()

    def awaits_logs(self) -> bool:
        """Return whether a device that is still online has yet to send a session's log."""
        return any(device in self._roster.online for device in self._run.db.owed_logs())

    def exchange(self, timeout_s: float) -> None:
        """Send what is due, wait up to `timeout_s` for messages, handle them, and let the engine act."""
        self._heart.enter(self._phase)
        self._heart.beat()
        self._flush()
        self._port.set_needed(is_needed=self._is_serving)
        for notice in self._port.poll(timeout_s):
            self._receive(notice)
        if self._is_serving:
            self._act()
        self._turns.answer()

    def _act(self) -> None:
        """Do whatever is due by now."""
        self._outbox += self._eligibility.plan()
        if self._engine.is_finished:
            self.deliveries.tick(self.now_s())
            return
        if self._port.status.is_gathering:
            self.dispatch(events.Gathering())
            if self._private:
                self._private.keep_counting()
        self._tick()
        if self._private:
            self.dispatch(self._private.watch(self._is_stalled, self._roster.states.values()))
            self._heart.hold = self._private.hold
        if self._port.status.is_online and not self._heart.hold and not self.sessions.hold:
            self._progress.waiting(self._engine, len(self._roster.online), self.now_s())
        if self.now_s() >= self._next_save_s:
            self._save_estimates()

    def dispatch(self, event: events.Event | None) -> None:
        """Give the engine an event, if there is one. Carry out the quick actions that come back, and queue the rest."""
        for action in self._engine.handle(event, self.now_s()) if event else ():
            match action:
                case events.Start(lease):
                    self._turns.use(lease.device)
                    hello = self._eligibility.hellos[lease.device]
                    self._assignments.start(lease, self._roster.online[lease.device], hello)
                case events.Release(lease):
                    self._heart.count(action)
                    self._assignments.release(lease, "received", "")
                case events.End():
                    end = self._assignments.end(action)
                    self._heart.count(end)
                    self._progress.end(end)
                case _:
                    self._slow_actions.append(action)

    def run_slow_actions(self) -> None:
        """Make the versions and finish the run as the engine has asked. Messages are handled meanwhile."""
        while self._slow_actions:
            match self._slow_actions.popleft():
                case events.Aggregate() as batch:
                    self._aggregate(batch)
                case events.AddScores(updates):
                    self._run.add_scores(updates)
                case events.Finish(reason):
                    self.stop_reason = reason
                    self._eligibility.lift_limits()
                    self.clocks.read_cpu()
                    self._flush()  # which frees the devices, as writing the results may take long
                    self.beat_once("writing")
                    self._run.finish(reason)
                    self.beat_once("ended")

    @property
    def _is_serving(self) -> bool:
        """Whether the run still needs the fleet, to train or to deliver. Meanwhile no other coordinator may have it."""
        return not self._engine.is_finished or self.deliveries.is_busy

    @property
    def _phase(self) -> Phase:
        if self._engine.is_finished:
            return "delivering" if self.deliveries.is_busy else "ended"
        if self._is_aggregating:
            return "aggregating"
        return "training" if self._engine.leases else "idle"

    @property
    def _is_stalled(self) -> bool:
        """Whether devices are ready, and yet no work is under way or about to be."""
        pool = self._engine.pool
        is_waiting = self._slow_actions or self.sessions.room == 0 or any(chain(pool.backed_off, pool.awaited))
        return len(pool) > 0 and self._phase == "idle" and not is_waiting

    def _tick(self) -> None:
        """Let the engine act. The CO2e that it is told includes what sending out the final model will take."""
        for excuse in self.sessions.excuses():
            self.dispatch(excuse)
        self.dispatch(events.Tick(self._run.co2e_g + self.deliveries.budget.reserve_g, self.sessions.room))

    def _aggregate(self, batch: events.Aggregate) -> None:
        """Make a version, free its updates' files, and tell the engine. End the run if a stop cuts this short."""
        run, sessions = self._run, [update.session for update in batch.updates]
        self._is_aggregating = True
        try:
            committed = run.aggregate(batch, run.read_spooled, self._engine.versions_in_use)
        except AbandonedError:
            self._give_up()
            return
        finally:
            self._is_aggregating = False
        for session in sessions:
            self.sessions.free(session)
        self._progress.version(run, run.db.unlogged(sessions))
        self.dispatch(committed)
        if self._private:
            self._outbox += self._private.stale_notices(self._engine.leases.values())
        self._tick()

    def _give_up(self) -> None:
        """End the run in the midst of slow work: as finished if its time ran out, and otherwise to be resumed."""
        is_over = self.is_out_of_time and self._port.stopped_s == math.inf
        self.dispatch(events.Interrupted(budget_spent(self._task.stop, self.now_s(), 0) if is_over else None))

    def _queue(self, device: str, message: Message) -> None:
        self._outbox.append((device, message))

    def _flush(self) -> None:
        """Commit the database, and only then send: no device is told anything that a crash could undo."""
        self._run.db.commit()
        if self._run.budget:
            self._run.budget.save()
        if not self._engine.is_finished:
            self.clocks.read_cpu()
        self._progress.log_version(self._run)
        for_keepers = self._private.keepers.messages(self._port.has_room) if self._private else ()
        for device, message in chain(self._outbox, self.sessions.messages(), for_keepers):
            self._port.send(device, message)
        self._port.flush()
        self._outbox.clear()

    def _save_estimates(self) -> None:
        """Bring the ledger up to date, for a live report, for the CO2e budget and for what a kill would leave.

        As this runs every few seconds, it also picks up changes to carbon intensity files.
        """
        now_s = self.now_s()
        for session in self.sessions:
            self._intake.impute(session)
        self._run.save_clocks()
        self._next_save_s = now_s + max(SAVE_EVERY_S, (self.now_s() - now_s) / MAX_SAVING_SHARE)
        self._run.prices.refresh()
        self._eligibility.review_refusals()

    def _receive(self, notice: Notice) -> None:
        match notice:
            case Received(device, message):
                self._on_message(device, message)
            case Left():
                self._on_left(notice)
            case Restarted(device):
                self._contested.discard(device)
                self.dispatch(events.Restarted(device))
            case Turn(device):
                self._turns.offer(device)
                self.dispatch(events.Freed(device))
                self.deliveries.on_turn(device)

    def _on_message(self, device: str, message: Message) -> None:
        session = self.sessions.get(device)
        self.deliveries.hear(device, self.now_s())
        if session and session.is_served:
            session.seen.is_in_doubt = False
        match message:
            case _ if self._private and device in self._private.keepers.names:
                self._private.keepers.receive(device, message)
            case _ if isinstance(message, messages.Chunk | messages.Want) or is_aggregator(device):
                for arrival in self.sessions.receive(device, message):
                    self.dispatch(self._intake.arrival(arrival))
            case messages.Hello() as hello:
                for record in self._intake.unbegun(device, hello):
                    self._on_log(device, record)
                if hello.idle != STOPPED:
                    self._on_hello(device, hello, self.sessions.get(device))
            case messages.Offer() as offer if session and offer.session == session.lease.session:
                if session.assign.final:
                    self.deliveries.on_offer(session, offer, self.now_s())
                else:
                    self.dispatch(self._intake.offer(session, offer))
            case messages.Offer() as offer:
                self._assignments.repeat_release(device, offer.session)
            case messages.Log() as record:
                self._on_log(device, record)
            case Placed() | Tally() as planned:  # devices are planning their training windows
                self._outbox += self._eligibility.on_planned(device, planned)

    def _on_log(self, device: str, record: messages.Log) -> None:
        """Enter a usage record in the ledger, end its session if that is still open, and answer it."""
        self.dispatch(self._intake.log(device, record))
        self.deliveries.on_log(device, record)
        self._outbox.append((device, self._intake.receipt(device, record)))
        self._progress.awaited_logs.discard(record.session)

    def _on_hello(self, device: str, hello: messages.Hello, session: Session | None) -> None:
        """Record a check-in, and repeat any message that it shows the device to have missed."""
        self._contested.discard(device)
        if hello.session and not self.sessions.get(device, hello.session):
            self._assignments.repeat_release(device, hello.session)  # before a newer assignment, which would cancel it
        state = self._eligibility.check_in(device, hello)
        if session and session.assign.final:
            return
        if session:
            self.sessions.hurry(device)
            session.seen.left_s = None
            is_missed = session.is_served and hello.session != session.lease.session
            if self._eligibility.lacking(hello.capabilities):  # an agent that cannot do this task took the name over
                self.dispatch(events.Failed(session.lease.session, "dropped", f"it {state}"))
            elif is_missed and (assign := session.assignment(self.now_s())):  # it may have been lost
                self._outbox.append((device, replace(assign, instance=hello.instance)))

    def _on_left(self, left: Left) -> None:
        """Take a device offline. Its session stays open in case it comes back, unless it is revoked or never began."""
        device, session = left.device, self.sessions.get(left.device)
        if session and session.seen.left_s is None:
            session.seen.left_s = self.now_s()
        if left.is_contested:
            self._contested.add(device)
        self._eligibility.hellos.pop(device, None)
        self._roster.leave(device, left.state, left.silent_s)
        self.deliveries.leave(device)
        self.dispatch(events.Left(device))
        if left.is_unanswered and session and not session.seen.has_begun:
            self.dispatch(events.Unanswered(session.lease.session))
        if left.state == REVOKED:
            self._run.db.mark_device(device, REVOKED)
            if session:
                self.dispatch(events.Failed(session.lease.session, "dropped", "it was revoked"))
