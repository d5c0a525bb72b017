"""Drives the engine with real devices: turns messages into its events, and its actions into messages and records.

The usual exchange with a device is: the coordinator's `Call` asks devices to check in, and each answers `Hello`. An
`Assign` starts a session. The device downloads the model with `Want` and `Chunk`, trains, and announces its update with
an `Offer`, which the coordinator fetches in the same way. `Release` ends the session. The device then sends a `Log` of
its time and bytes, and gets a `Receipt`. docs/protocol.md has the details.
"""

import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import chain

from fedwatt_common import cpu_time
from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.engine.stopping import budget_spent
from fedwatt_coordinator.engine.timeouts import timeout_detail
from fedwatt_coordinator.planning.scheduler import Scheduler
from fedwatt_coordinator.run.base import AbandonedError
from fedwatt_coordinator.run.delivery import has_final_model
from fedwatt_coordinator.service import roster
from fedwatt_coordinator.service.claim import FleetClaim
from fedwatt_coordinator.service.delivery import Deliveries
from fedwatt_coordinator.service.estimates import ObservedUsage
from fedwatt_coordinator.service.heartbeat import HeartbeatWriter
from fedwatt_coordinator.service.intake import Intake
from fedwatt_coordinator.service.keepers import WaitUntil
from fedwatt_coordinator.service.lookup import priced
from fedwatt_coordinator.service.names import Names
from fedwatt_coordinator.service.needs import lacking_for
from fedwatt_coordinator.service.private_serving import PrivateServing
from fedwatt_coordinator.service.progress import Progress
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import Session, Sessions
from fedwatt_coordinator.store.heartbeat import Phase
from fedwatt_coordinator.task.personal import for_training
from fedwatt_wire import capabilities, messages
from fedwatt_wire.envelope import Message
from fedwatt_wire.frozen import Location, locations
from fedwatt_wire.inbox import Connected
from fedwatt_wire.link import Link, Received
from fedwatt_wire.planning import Placed, Tally
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.topics import COORDINATORS, EVERYONE

log = logging.getLogger(__name__)

SAVE_EVERY_S = 3.0  # how often the estimated cost of open sessions is written to the ledger
MAX_SAVING_SHARE = 0.05  # in a very large fleet, that is done less often, to take at most this share of the time


class Driver:
    """Connects one run's engine to the broker.

    The caller alternates between two methods. `exchange` handles messages, and is quick. Slow actions, such as making a
    version, are queued until `run_slow_actions`. `revoked` returns the devices that the broker has shut out.
    """

    def __init__(
        self,
        run: ServedRun,
        engine: Engine,
        link: Link,
        claim: FleetClaim,
        revoked: Callable[[], Collection[str]],
        wait_until: WaitUntil,
    ) -> None:
        self._run, self._task, self._engine = run, run.task, engine
        self._link, self._claim, self._revoked = link, claim, revoked
        self._sessions, self._names, self._roster = Sessions(), Names(), roster.Roster(run.db)
        self._intake = Intake(run, self._sessions, self.now_s)
        self._progress, self._warn = Progress(run.task.server), RateLimitedLog(log).warn
        self._bundle_files = locations(run.bundle.manifest, run.bundle.folder)
        self._scheduler: Scheduler | None = None
        self._outbox: list[tuple[str, Message]] = []
        self.deliveries = Deliveries(run, claim.instance, self._sessions, self._intake, self._roster, self._queue)
        self._heart = HeartbeatWriter(run.db, engine, link, self._roster, self._sessions, self.deliveries.budget)
        self._known_revoked: set[str] = set()
        self._is_aggregating = False
        self._slow_actions: deque[events.Aggregate | events.AddScores | events.Finish] = deque()
        self._transforms = tuple(transform.name for transform in run.parts.device_transforms)
        self._personal = for_training(run.task.personal, run.split)
        self._lacking = functools.lru_cache(maxsize=256)(lambda stated: ", ".join(lacking_for(run, stated)))
        # What to subtract from the monotonic clock and from the process's CPU clock, to get the run's elapsed time and
        # CPU time. It is None until `start_clocks`.
        self._clock_offsets_s: tuple[float, float] | None = None
        self._next_save_s = 0.0
        self._private: PrivateServing | None = None
        if run.protection:
            self._private = PrivateServing(run, run.protection, claim.instance, self.now_s, wait_until)
        self.stop_reason: str | None = None

    def start(self) -> None:
        """Give the engine the version from which the run starts. If a stop rule is met already, the run finishes."""
        run = self._run
        if self._task.schedule and run.latest.version and not run.had_finished:
            # A scheduled run that has met its target waits for the devices that have not trained yet. Tell the engine
            # that one device has a window today, or the resumed run would stop before any device has checked in.
            self.dispatch(events.Planned(1, is_new_day=False))
        try:
            committed = run.start()
            # `spent_limit` names a limit on versions, time or CO2e that ended this run before and still applies.
            self.dispatch(events.Interrupted(run.spent_limit) if run.spent_limit else committed)
        except AbandonedError:
            self.dispatch(events.Interrupted(run.spent_limit))
        self._tick()
        self.run_slow_actions()

    def start_clocks(self, start_cpu_s: float) -> None:
        """Let the run's time and the server's CPU time go on from where they stood."""
        self._clock_offsets_s = time.monotonic() - self._run.elapsed_s, start_cpu_s - self._run.server_cpu_s

    def call_devices(self) -> None:
        """Begin to serve, once the broker is connected: log the first version, and ask all devices to check in."""
        self._progress.version(self._run)
        if self._task.schedule and not self._engine.is_finished:
            self._scheduler = Scheduler(self._run, self._roster.online, self.dispatch)
        self._receive(Connected())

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
        """Start to send out the final model. Under a green schedule, plan a new day for the personal models."""
        if self._task.schedule and self._task.personal:
            self._scheduler = Scheduler(self._run, self._roster.online, self.dispatch)
        self.deliveries.begin(self.now_s(), self._names.contested)

    def close(self) -> None:
        """Send the last messages and log the last version. Warn of a [devices.NAME] table that was never used."""
        if self.deliveries.has_worked:  # their CPU time counts, but the run's duration ends at its stop rule
            self._read_cpu_clock()
            self._run.save_server_cost()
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

    def now_s(self) -> float:
        """Return the run's elapsed time, and bring `run.elapsed_s` up to date with it."""
        if self._clock_offsets_s:
            self._run.elapsed_s = time.monotonic() - self._clock_offsets_s[0]
        return self._run.elapsed_s

    def awaits_devices(self) -> bool:
        """Return whether a device that the run knows lacks the final model, and is not online."""
        return not self._run.db.devices_without(self._run.latest.version) <= self._roster.online.keys()

    def awaits_logs(self) -> bool:
        """Return whether a device that is still online has yet to send a session's log."""
        return not self._claim.lost and not self._run.db.devices_owing_logs().isdisjoint(self._roster.online)

    def exchange(self, timeout_s: float) -> None:
        """Send what is due, wait up to `timeout_s` for messages, handle them, and let the engine act."""
        self._heart.enter(self._phase)
        self._heart.beat()
        self._flush()
        for event in self._link.poll(timeout_s):
            self._receive(event)
        if not self._is_serving:
            return
        if self._scheduler:
            # Each day brings new training windows, so no device counts as ready until it checks in again.
            for device in self._roster.online if not self._engine.is_finished and self._scheduler.is_new_day() else ():
                self.dispatch(events.Left(device))
            self._outbox += self._scheduler.tick()
        self._claim.repeat_if_due()
        # A new agent takes over a device name once the agent that held it has stayed silent, as after a restart.
        for device in self._names.hand_over(self.now_s()):
            self.dispatch(events.Restarted(device))
            self._outbox.append((device, messages.Call(self._run.id)))
        if self._engine.is_finished:
            self.deliveries.tick(self.now_s())
            return
        self._tick()
        if self._private:
            self.dispatch(self._private.watch(self._is_stalled, self._roster.states))
            self._heart.hold = self._private.hold
        if self._link.is_online and not self._heart.hold:
            self._progress.waiting(self._engine, len(self._roster.online), self.now_s())
        if self.now_s() >= self._next_save_s:
            self._save_estimates()

    def dispatch(self, event: events.Event | None) -> None:
        """Give the engine an event, if there is one. Carry out the quick actions that come back, and queue the rest."""
        for action in self._engine.handle(event, self.now_s()) if event else ():
            match action:
                case events.Start(lease):
                    self._start_session(lease)
                case events.Release(lease):
                    self._heart.count(action)
                    self._release(lease, "received", "")
                case events.End():
                    self._end_session(action)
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
                    self.stop_reason, self._scheduler = reason, None
                    self._read_cpu_clock()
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
        return len(pool) > 0 and self._phase == "idle" and not self._slow_actions and not next(pool.backed_off, None)

    def _tick(self) -> None:
        """Let the engine act. The CO2e that it is told includes what sending out the final model will take."""
        self.dispatch(events.Tick(self._run.co2e_g + self.deliveries.budget.reserve_g))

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
            run.folder.free_spool(session)
        self._progress.version(run, run.db.unlogged(sessions))
        self.dispatch(committed)
        if self._private:
            self._outbox += self._private.stale_notices(self._engine.leases.values())
        self._tick()

    def _give_up(self) -> None:
        """End the run in the midst of slow work: as finished if its time ran out, and otherwise to be resumed."""
        is_over = self.is_out_of_time and not self._link.is_stopped
        self.dispatch(events.Interrupted(budget_spent(self._task.stop, self.now_s(), 0) if is_over else None))

    def _read_cpu_clock(self) -> None:
        """Update the coordinator's CPU time. What agents in the same process have used is not counted."""
        if self._clock_offsets_s:
            self._run.server_cpu_s = max(cpu_time.unclaimed_s() - self._clock_offsets_s[1], self._run.server_cpu_s)

    def _queue(self, device: str, message: Message) -> None:
        self._outbox.append((device, message))

    def _flush(self) -> None:
        """Commit the database, and only then send: no device is told anything that a crash could undo."""
        self._run.db.commit()
        if not self._engine.is_finished:
            self._read_cpu_clock()
        now_s = self.now_s()
        self._progress.log_version(self._run)
        wants, chunks = self._sessions.wants(now_s), self._sessions.chunks(self._link.has_room, now_s)
        for_keepers = self._private.keepers.messages(self._link.has_room) if self._private else ()
        for device, message in chain(self._outbox, wants, chunks, for_keepers):
            self._link.send(device, message)
        self._outbox.clear()

    def _save_estimates(self) -> None:
        """Bring the ledger up to date, for a live report, for the CO2e budget and for what a kill would leave.

        As this runs every few seconds, it also drops silent devices and picks up changes to carbon intensity files.
        """
        now_s = self.now_s()
        for session in self._sessions:
            self._intake.impute(session)
        for device, silent_s in self._roster.silent(now_s).items():
            self._leave(device, silent_s=silent_s)
        self._drop_revoked()
        self._names.forget_silent(now_s)
        self._run.save_clocks()
        self._next_save_s = now_s + max(SAVE_EVERY_S, (self.now_s() - now_s) / MAX_SAVING_SHARE)
        self._run.prices.refresh()

    def _drop_revoked(self) -> None:
        """Take newly revoked devices offline. The broker no longer passes on their `Bye`."""
        revoked = set(self._revoked())
        for device in sorted(revoked - self._known_revoked):
            self._leave(device, roster.REVOKED)
            self._run.db.mark_device(device, roster.REVOKED)
        self._known_revoked = revoked

    def _receive(self, event: Connected | Received) -> None:
        """Handle one message, or a new connection to the broker, after which all devices are called to check in."""
        self._heart.hear()
        if isinstance(event, Connected):
            self._claim.repeat()
            self._drop_revoked()
            self._outbox.append((EVERYONE, messages.Call(self._run.id)))
            return
        device, session = event.device, self._sessions.get(event.device)
        self.deliveries.hear(device, self.now_s())
        match event.message:
            case message if self._private and device in self._private.keepers.names:
                self._private.keepers.receive(device, message)
            case messages.Chunk() as chunk if session:
                self.dispatch(self._intake.chunk(session, chunk))
            case messages.Claim() as other if device == COORDINATORS and self._is_serving:
                self._claim.hear(other)
            case _ if not messages.NAME.holds(device):
                pass  # the sender is not a valid device name
            case messages.Hello() as hello if self._may_use_name(device, hello):
                self._on_hello(device, capabilities.with_implied(hello), session)
            case messages.Bye():
                self._leave(device)
            case messages.Want() as want if session:
                self._sessions.serve(session, want)
            case messages.Offer() as offer if session and offer.session == session.lease.session:
                if session.assign.final:
                    self.deliveries.on_offer(session, offer, self.now_s())
                else:
                    self.dispatch(self._intake.offer(session, offer))
            case messages.Offer() as offer:
                self._repeat_release(device, offer.session)
            case messages.Log() as record if record.run == self._run.id:
                self.dispatch(self._intake.log(device, record))
                self.deliveries.on_log(device, record)
                self._outbox.append((device, self._intake.receipt(device, record)))
                self._progress.awaited_logs.discard(record.session)
            case Placed() | Tally() as planned if self._scheduler:  # devices are planning their training windows
                self._outbox += self._scheduler.handle(device, planned)

    def _may_use_name(self, device: str, hello: messages.Hello) -> bool:
        """Return whether the agent that sent `hello` holds the name `device`.

        If it does not, the name is taken offline for now. An agent that has lost the name to another is told so.
        """
        standing = self._names.check_in(device, hello.instance, self.now_s())
        if standing == "holds":
            return True
        self._leave(device)  # work that is sent to this name now would reach the wrong agent
        if standing == "refused" and hello.instance:
            detail = f"another agent is running as {device}; give each device its own --id or identity"
            self._outbox.append((device, messages.Refusal(hello.instance, detail)))
            self._warn("name", f"two agents use the name {device}, so one was refused; give each its own")
        return False

    def _on_hello(self, device: str, hello: messages.Hello, session: Session | None) -> None:
        """Record a check-in, and repeat any message that it shows the device to have missed."""
        if hello.run != self._run.id:
            self._outbox.append((device, messages.Call(self._run.id)))
            return
        is_in_window = self._scheduler is None
        if self._scheduler and not self._lacking(hello.capabilities):
            is_in_window = self._scheduler.admits(device, hello)
        state = self._state_of(device, hello, is_in_window=is_in_window)
        # The roster refuses a new device only when it already has as many online as it allows.
        if not self._roster.check_in(device, priced(hello.device), state, self.now_s()):
            return
        self._run.parts.context.devices[device] = self._roster.online[device]
        if self._private and not self._lacking(hello.capabilities):
            self._private.count(device)
        self.dispatch(events.CheckedIn(device) if state == roster.READY else events.Left(device))
        self.deliveries.check_in(device, hello, is_in_window=is_in_window)
        if session and session.assign.final:
            return
        if session:
            self._sessions.hurry(device)
            session.seen.left_s = None
            lease_s = session.lease.deadline_s - self.now_s()
            if self._lacking(hello.capabilities):  # an agent that cannot do this task has taken over the name
                self.dispatch(events.Failed(session.lease.session, "dropped", f"it {state}"))
            elif hello.session != session.lease.session and lease_s > 0:  # the assignment may have been lost
                self._outbox.append((device, replace(session.assign, lease_s=lease_s, instance=hello.instance)))
        elif hello.session:
            self._repeat_release(device, hello.session)

    def _state_of(self, device: str, hello: messages.Hello, *, is_in_window: bool) -> str:
        """Return `READY`, or why the device cannot train now."""
        if lacking := self._lacking(hello.capabilities):
            fix = "upgrade or equip its agent" if isinstance(hello.device, messages.Device) else "use the Python agent"
            self._warn("capabilities", f"{device} gets no work, as it lacks {lacking}; {fix}")
            return f"lacks {lacking}"
        if hello.idle:
            return f"idle: {hello.idle}"
        return roster.READY if is_in_window else roster.OUTSIDE_WINDOW

    def _leave(self, device: str, state: str = roster.OFFLINE, silent_s: float = 0.0) -> None:
        """Take a device offline. Its session stays open in case it comes back, unless the device was revoked."""
        session = self._sessions.get(device)
        if session and session.seen.left_s is None:
            session.seen.left_s = self.now_s()
        self._roster.leave(device, state, silent_s)
        self.deliveries.leave(device)
        self.dispatch(events.Left(device))
        if session and state == roster.REVOKED:
            self.dispatch(events.Failed(session.lease.session, "dropped", "it was revoked"))

    def _repeat_release(self, device: str, name: str) -> None:
        """Tell a device again how the session called `name` ended, as the device has shown that it missed that."""
        row = self._run.db.session(name, device)
        outcome, detail = (row["outcome"], row["detail"]) if row else ("unknown", "")
        # A session that is closed but still "running" in the ledger has an update that awaits the next version.
        verdict = "received" if outcome in ("running", "accepted", "scored", "delivered") else outcome
        self._outbox.append((device, messages.Release(name, verdict, detail)))

    def _start_session(self, lease: events.Lease) -> None:
        """Open a session, enter it in the ledger, and queue the assignment for its device."""
        run = self._run
        assign = messages.Assign(
            run=run.id,
            session=lease.session,
            version=lease.version,
            manifest=run.manifest_download[0],
            weights=run.download[0],
            recipe=lease.local,
            seed=lease.seed,
            lease_s=lease.deadline_s - lease.started_s,
            compression=self._task.compression,
            residual_of=lease.residual_of,
            only_scores=lease.only_scores,
            instance=self._names.holder(lease.device),
            transforms=self._transforms,
            statistics=run.parts.device_statistics,
            personal=self._personal,
        )
        if self._private:
            assign = self._private.with_terms(assign, lease.device)
        # The device may download these files, by hash. A blob describes a file, and `run.manifest_download` and
        # `run.download` are the (blob, path) of the manifest and of the latest weights.
        own = {blob.sha256: Location(blob, path) for blob, path in (run.manifest_download, run.download)}
        files = self._bundle_files | own
        session = Session(lease, assign, self._roster.online[lease.device], files, ObservedUsage(lease.started_s))
        self._sessions.add(session)
        run.db.add_session(lease, time.time())
        run.warn_if_uncovered(session.device)
        self._intake.impute(session)
        self._outbox.append((lease.device, assign))

    def _end_session(self, end: events.End) -> None:
        """Record the outcome of a session that will not contribute, tell its device, and free its upload's file."""
        lease = end.lease
        session = self._sessions.get(lease.device, lease.session)
        if session and end.verdict == "timed_out":
            timeout_s, is_online = self._task.server.session_timeout_s, session.seen.left_s is None
            end = replace(end, detail=timeout_detail(session.seen.phase, timeout_s, is_online=is_online))
            self.deliveries.doubt(lease.device)
        elif session and end.verdict in ("discarded", "interrupted") and session.seen.left_s is not None:
            # The round or the run closed without it. That is routine for a slow device, but this one is lost.
            end = replace(end, verdict="dropped", detail="it went offline in mid-session")
        self._heart.count(end)
        self._run.db.settle(lease.session, end.verdict, end.detail)
        self._release(lease, end.verdict, end.detail)
        self._run.folder.free_spool(lease.session)
        self._progress.end(end)

    def _release(self, lease: events.Lease, verdict: str, detail: str) -> None:
        """Close a session if it is still open, estimate its cost one last time, and tell its device the `verdict`."""
        if session := self._sessions.remove(lease):
            self._intake.impute(session)
            self._run.db.end_session(lease.session, self._run.elapsed_s)
            if session.seen.phase != "download":
                self.deliveries.note_bundle(lease.device, session.seen.offer)
            self._outbox.append((lease.device, messages.Release(lease.session, verdict, detail)))
