"""Drives the engine with a virtual clock, as a discrete-event simulation.

The engine decides who trains when, and does no I/O: it takes events and returns actions. Here virtual devices carry out
those actions, as real devices do under `fedwatt serve`.

When a session starts, its duration and cost follow from its device's hardware, and its end goes on the agenda, a queue
of future events. The clock then jumps from one entry of the agenda to the next. A session's training is needed only
when it delivers its update, though threads may do it sooner. Nothing reads the wall clock, so the task's seed fixes the
result.

That is also why sessions may train on a Dask cluster (`cluster.py`), and why an interrupted simulation can be replayed
up to its checkpoint (`checkpoint.py`).
"""

import heapq
import math
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from itertools import count
from random import Random

from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.engine.stopping import HOPELESS
from fedwatt_coordinator.run.delivery import has_final_model
from fedwatt_coordinator.simulation.checking import outcome_of
from fedwatt_coordinator.simulation.checkpoint import Checkpoints
from fedwatt_coordinator.simulation.costs import SessionCosts
from fedwatt_coordinator.simulation.delivery import SimulatedDeliveries
from fedwatt_coordinator.simulation.journal import Outcome, ReplayError
from fedwatt_coordinator.simulation.masking import SimulatedMasking
from fedwatt_coordinator.simulation.patience import Patience
from fedwatt_coordinator.simulation.personal import Personaliser
from fedwatt_coordinator.simulation.presence import HOURS_ENDED, Presence
from fedwatt_coordinator.simulation.sessions import SimulatedSession, SimulatedSessions
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.spool import Spool
from fedwatt_coordinator.simulation.trainers import HaltedError, Trainers
from fedwatt_coordinator.simulation.training import Result
from fedwatt_coordinator.simulation.world import World
from fedwatt_wire.messages import HELLO_EVERY_S


class _StoppedInReplayError(Exception):
    """The simulation was stopped before it had caught up with its checkpoint, and so has no model to write."""


class Driver:
    """Takes a `run` from time 0 to its end, once, on the devices of a `world`. `stack` closes what it opens.

    `on_version` is called after each version is made. `is_stopped` is asked between any two events.

    Attributes:
        stop_reason: Why the run ended, unless it is unfinished.
        halt: The failure of the `trainers` that left it unfinished, if any.
    """

    def __init__(
        self,
        run: SimulatedRun,
        world: World,
        engine: Engine,
        trainers: Trainers,
        masking: SimulatedMasking | None,
        stack: ExitStack,
        *,
        on_version: Callable[[], None],
        is_stopped: Callable[[], bool],
    ) -> None:
        self._run, self._task, self._world, self._engine, self._masking = run, run.task, world, engine, masking
        self._on_version, self._is_stopped = on_version, is_stopped
        self._rng = Random(f"{run.task.seed}/sessions")
        # A heap of (time, tie-breaker from `_order`, handler, the name of the session or device to call it with).
        self._agenda: list[tuple[float, int, Callable[[str], None], str]] = []
        self._order = count()
        self.now_s = 0.0
        # For each session whose update waits for the next version, the total number of rows in all its batches.
        self._trained_rows: dict[str, int] = {}
        self.stop_reason: str | None = None
        self.halt: HaltedError | None = None
        self._patience = Patience(len(world.members), run.task.server.max_concurrent)
        # A spool stores arrays by name, in memory at first and then on disk.
        self._deltas = Spool([masking.upload] if masking else run.split.shared.weights, run.folder.spool)
        # A residual is what compression lost of a delta. The device adds it to its next delta (error feedback).
        self._residuals = Spool(run.split.shared.weights, lambda name: run.folder.spool(f"{name}.residual"))
        # A device's name may come from a column of the data, so its file is named by a number instead.
        numbers = {name: number for number, name in enumerate(world.members)} if run.split.local else {}
        self._local = Spool(run.split.local_tensors, lambda name: run.folder.spool(f"{numbers[name]}.local"))
        self._sessions = SimulatedSessions(trainers, self._residuals, self._local)
        self._costs = SessionCosts(run, world)
        personaliser = Personaliser(run, trainers, self._local, self._costs.model) if run.task.personal else None
        self.deliveries = SimulatedDeliveries(run, world, self._costs.cached_figures, personaliser)
        if self.deliveries.budget.is_limited:
            self.deliveries.expect_all(self.now_s)
        self._checkpoints = Checkpoints(run, (self._deltas, self._residuals, self._local), lambda: self.now_s, stack)

    def drive(self) -> bool:
        """Run until the end or a stop. Return False if the replay of a checkpoint failed, which is then deleted."""
        with suppress(_StoppedInReplayError):
            try:
                self._begin()
                while not self._engine.is_finished:
                    self._handle_due()
            except ReplayError as error:
                self._checkpoints.give_up(error)
                return False
        return True

    def _begin(self) -> None:
        """Make version 0, put the devices' comings and goings on the agenda, and let the server's start-up pass."""
        run, server = self._run, self._world.server
        committed = run.start()
        self._on_version()
        self.dispatch(committed)
        self._presence = Presence(self, self._world, run)
        self.now_s, run.server_cpu_s = server.start_s, server.start_cpu_s

    def _handle_due(self) -> None:
        """Handle all that is due, and then move the clock on, or end the run.

        Making a version moves the clock on, and that ends the loop early, so that the engine can start sessions before
        any later entry is handled.
        """
        now_s = self.now_s
        while not self._engine.is_finished:
            if self._pause():
                self.dispatch(events.Interrupted(None))
            elif self._agenda and self._agenda[0][0] <= self.now_s == now_s:
                *_, handler, name = heapq.heappop(self._agenda)
                handler(name)
            elif self._patience.has_run_out:
                self.dispatch(events.Interrupted(f"{HOPELESS}: {self._patience.cause}"))
            else:
                self._advance()
                return

    def _pause(self) -> bool:
        """Mark a moment between two events, at which a checkpoint can be written. Return whether to stop there."""
        self._checkpoints.pause()
        if not (self.halt or self._is_stopped()):
            return False
        if self._run.journal.is_replaying:
            raise _StoppedInReplayError
        self._checkpoints.write_last()
        return True

    def _on_halt(self, error: HaltedError) -> None:
        """Stop as of the last pause, as a result that was waited for will not come."""
        self.halt = None if self._is_stopped() else error
        self._checkpoints.write_last()

    def _advance(self) -> None:
        """Let the engine act, and move the clock to the next thing that happens."""
        now_s, limit_g = self.now_s, self._task.stop.max_co2e_g
        self.dispatch(events.Tick(self._co2e_g()))
        # If the tick made a version, the engine needs another tick before the clock may jump.
        if self.now_s == now_s and self._engine.is_settled and not self._engine.is_finished:
            next_s = min(self._agenda[0][0] if self._agenda else math.inf, self._engine.wake_s)
            # Do not jump past the moment at which the open sessions use up the CO2e budget.
            if limit_g and self._sessions.g_per_s > 0:
                next_s = min(next_s, now_s + max((limit_g - self._co2e_g()) / self._sessions.g_per_s, 0) + 1e-6)
            self.now_s = max(now_s, next_s)

    def _co2e_g(self) -> float:
        """Return what counts against the budget: the CO2e so far, also of open sessions, and room for the delivery."""
        return self._run.co2e_g + self._sessions.co2e_g(self.now_s) + self.deliveries.budget.reserve_g

    def at(self, when_s: float, handler: Callable[[str], None], name: str) -> None:
        """Put a call of `handler(name)` on the agenda."""
        heapq.heappush(self._agenda, (when_s, next(self._order), handler, name))

    def _drop_out(self, session: str) -> None:
        self.dispatch(events.Failed(session, "dropped", "it dropped out"))

    def _deliver(self, name: str) -> None:
        """Tell the engine the outcome of a session that has reached its end."""
        if (session := self._sessions.get(name)) is None:  # the engine has ended it already
            return
        try:
            outcome = self._run.journal.session(session.lease, lambda: self._train(session))
        except HaltedError as error:
            self._on_halt(error)
            return
        session.result = session.result or Result(progress=outcome.progress)  # a replayed session has no arrays
        if outcome.has_local:  # like a real device, it keeps them whatever becomes of its update
            self._local.put(session.lease.device, session.result.local)
        if outcome.update:
            self.dispatch(events.Delivered(outcome.update))
        else:
            self.dispatch(events.Failed(name, outcome.verdict, outcome.detail))

    def _train(self, session: SimulatedSession) -> Outcome:
        """Train a session, leave its arrays in its `result`, and check its update as `serve` would."""
        result = self._sessions.train(session)
        session.result = self._masking.masked(session, result) if self._masking and result.offer else result
        return outcome_of(self._run, session.lease, session.result, self.now_s)

    def dispatch(self, event: events.Event) -> None:
        """Give the engine an event, and carry out its actions."""
        run, actions = self._run, deque(self._engine.handle(event, self.now_s))
        while actions:
            match actions.popleft():
                case events.Start(lease):
                    self._start(lease)
                case events.Release(lease):
                    self._release(lease)
                case events.End() as end:
                    self._end(end)
                case events.Aggregate() as batch:
                    committed = self._aggregate(batch)
                    actions += self._engine.handle(committed, self.now_s)
                case events.AddScores(updates):
                    run.add_scores(updates)
                case events.Finish(reason):
                    # Time ran out with devices available, yet no device ever had a session.
                    if self._engine.pool and self.now_s >= self._task.stop.max_hours * 3600 and not run.db.devices():
                        reason = f"{HOPELESS}: server.selector and server.mode started no device"
                    self._finish(reason)

    def _finish(self, reason: str | None) -> None:
        """Deliver the final model if the run has one, and end the run. A stop meanwhile leaves it unfinished."""
        run = self._run
        run.elapsed_s = self.now_s
        delivers = reason and not reason.startswith(HOPELESS) and has_final_model(run, reason)
        try:
            if delivers and not self.deliveries.deliver(self._pause):
                reason = None
        except HaltedError as error:
            self._on_halt(error)
            reason = None
        if run.journal.is_replaying:
            raise ReplayError("it now ends before its checkpoint")
        self.stop_reason = reason
        run.finish(reason)
        if reason:
            self._checkpoints.delete()

    def _start(self, lease: events.Lease) -> None:
        """Open a session, and put its delivery or its dropout on the agenda."""
        jitter = self._rng.choice(self._world.members[lease.device].hardware.jitters)
        session, drops = self._costs.session_for(lease, jitter), self._rng.random() < self._world.dropout
        self._sessions.add(session, will_deliver=not drops and session.ends_s <= lease.deadline_s)
        if drops:
            self.at(lease.started_s + session.duration_s * self._rng.random(), self._drop_out, lease.session)
        else:
            self.at(session.ends_s, self._deliver, lease.session)

    def _release(self, lease: events.Lease) -> None:
        """Close a session that has delivered: keep its delta for aggregation, and add it to the ledger."""
        if (session := self._sessions.remove(lease.session)) and (result := session.result):
            self._deltas.put(lease.session, result.delta)
            if result.residual:
                self._residuals.put(lease.session, result.residual)
            self._trained_rows[lease.session] = result.progress.batched
            self._patience.delivered()
            self._costs.record_delivered(session, result, self.now_s)
            self._expect_delivery(lease.device)

    def _end(self, end: events.End) -> None:
        """Record the engine's verdict on a session.

        The device of an open session then checks in again, to get more work. A "discarded" session needs no check-in:
        the engine merely had no more use for it, and still counts its device as available.
        """
        lease, session = end.lease, self._sessions.remove(end.lease.session)
        if session is None:  # it had already delivered
            self._run.db.settle(lease.session, end.verdict, end.detail)
            return
        detail = self._costs.record_cut_short(session, end, self.now_s)
        self._expect_delivery(lease.device)
        if end.verdict in ("failed", "rejected", "timed_out") or detail == HOURS_ENDED:
            # A dropout counts towards giving up only if the device's available hours ended during the session.
            cause = f"they time out; in the last, {detail}" if end.verdict == "timed_out" else detail
            self._patience.failed(cause)
        if end.verdict != "discarded":
            away_s = HELLO_EVERY_S if end.verdict == "dropped" else 0.0  # until its next regular check-in
            self.at(self.now_s + away_s, self._presence.check_in, lease.device)

    def _expect_delivery(self, device: str) -> None:
        """Estimate anew what the final model will cost on a device, as its session has changed what it has cached."""
        if self.deliveries.budget.is_limited:
            self.deliveries.expect(device, self.now_s)

    def _aggregate(self, batch: events.Aggregate) -> events.Committed:
        """Try to make a version from a round's updates, and move the clock on by the time that the server takes."""
        run, before = self._run, self._run.latest.version
        if run.baseline:
            run.baseline.catch_up(sum(self._trained_rows.values()), before, is_replayed=run.journal.is_replaying)
        # Open sessions are not in the ledger yet, so lend the run their CO2e while it records the version.
        run.elapsed_s, run.open_co2e_g = self.now_s, self._sessions.co2e_g(self.now_s)
        committed = run.aggregate(batch, self._deltas.read, self._engine.versions_in_use)
        run.open_co2e_g = 0.0
        self._trained_rows.clear()
        self._deltas.keep_only(())
        if self._task.compression.keeps_residual:
            self._residuals.keep_only(self._engine.residuals_in_use)
        self.now_s = run.elapsed_s + self._world.server.version_s  # any keepers have moved the run's clock on
        if committed.version > before:
            self._patience.made_version()
            self._on_version()
        else:
            self._patience.rejected(update.device for update in batch.updates)
        return committed
