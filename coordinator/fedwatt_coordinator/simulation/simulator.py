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

import functools
import heapq
import logging
import math
import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from fedwatt_agent.device.cores import big_cores
from fedwatt_common.user_code import errors_explained_in
from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.engine.stopping import HOPELESS
from fedwatt_coordinator.engine.timeouts import timeout_detail
from fedwatt_coordinator.privacy.statement import announce
from fedwatt_coordinator.run.base import Run, headline
from fedwatt_coordinator.run.delivery import has_final_model
from fedwatt_coordinator.run.protection import Protection
from fedwatt_coordinator.simulation.baseline import CentralisedBaseline
from fedwatt_coordinator.simulation.checking import outcome_of
from fedwatt_coordinator.simulation.checkpoint import Checkpoints
from fedwatt_coordinator.simulation.cluster import ClusterTrainers
from fedwatt_coordinator.simulation.declining import count_declining, warn_of_memory
from fedwatt_coordinator.simulation.delivery import SimulatedDeliveries
from fedwatt_coordinator.simulation.hardware import SessionModel, busy_s, cut_short, phase_after
from fedwatt_coordinator.simulation.inputs import stored_reason
from fedwatt_coordinator.simulation.journal import Outcome, ReplayError
from fedwatt_coordinator.simulation.masking import SimulatedMasking
from fedwatt_coordinator.simulation.patience import Patience
from fedwatt_coordinator.simulation.personal import Personaliser
from fedwatt_coordinator.simulation.presence import HOURS_ENDED, Presence, most_available
from fedwatt_coordinator.simulation.sessions import SimulatedSession, SimulatedSessions
from fedwatt_coordinator.simulation.shipping import connected
from fedwatt_coordinator.simulation.simulated_run import Keeping, SimulatedRun
from fedwatt_coordinator.simulation.spool import Spool
from fedwatt_coordinator.simulation.trainers import HaltedError, LocalTrainers, Trainers
from fedwatt_coordinator.simulation.training import Result, Training
from fedwatt_coordinator.simulation.world import World
from fedwatt_coordinator.task.loading import part_files
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.messages import HELLO_EVERY_S, Device, Ending, Usage

log = logging.getLogger(__name__)

# What a device would log for each of the engine's verdicts on a session. For any other it would log "cancelled".
_ENDINGS: dict[str, Ending] = {"timed_out": "timed_out", "failed": "failed", "rejected": "failed", "dropped": "dropped"}


class _StoppedInReplayError(Exception):
    """The simulation was stopped before it had caught up with its checkpoint, and so has no model to write."""


class Simulator:
    """Simulates `task` into the run folder `out`.

    `threads` is how many sessions really train at once, and does not change the result. `world` is the task's virtual
    fleet if that is already loaded, as the tuner reuses it. `watch` is called with the run at each version, and may
    return True to stop the simulation. `keeping` says which results are written. With `scheduler`, the address of a
    Dask scheduler, sessions train on its workers instead of on `threads`.
    """

    def __init__(
        self,
        task: Task,
        out: Path,
        threads: int | None = None,
        *,
        world: World | None = None,
        watch: Callable[[Run], bool | None] | None = None,
        keeping: Keeping = "all",
        scheduler: str | None = None,
    ) -> None:
        self._loaded_world, self._watch, self._keeping = world, watch, keeping
        self._task, self._out, self._threads = task, out, threads or big_cores()
        self._scheduler, self._stopping = scheduler, False
        self._halt: HaltedError | None = None
        self._reset()

    def _reset(self) -> None:
        self._engine_rng, self._rng = Random(self._task.seed), Random(f"{self._task.seed}/sessions")
        # A heap of (time, tie-breaker from `_order`, handler, the name of the session or device to call it with).
        self._agenda: list[tuple[float, int, Callable[[str], None], str]] = []
        self._order = count()
        self.now_s = 0.0
        # For each session whose update waits for the next version, the total number of rows in all its batches.
        self._trained_rows: dict[str, int] = {}
        self._stop_reason: str | None = None

    def stop(self) -> None:
        """Make `run` return. Safe from any thread and from a signal handler."""
        self._stopping = True

    @property
    def totals(self) -> tuple[float, float]:
        """The simulation's duration in seconds and its CO2e in grams, once `run` has carried it out."""
        return self._run.elapsed_s, self._run.co2e_g

    def delivery_estimates_g(self) -> tuple[float, float]:
        """Return the CO2e of delivering the final model now: the budget's assured part, and its optional one."""
        self._deliveries.expect_all(self.now_s)
        return self._deliveries.budget.assured_g, self._deliveries.budget.optional_g

    def run(self) -> str | None:
        """Simulate to the end. Return why the run stopped, or None if `stop` was called first.

        The reason is the stop rule that was met, or starts with `HOPELESS` if the simulation was given up because
        sessions kept failing. If `out` already holds this same simulation, finished, its reason is returned at once.
        If it holds it unfinished, it is resumed. Raise `HaltedError` if the cluster fails.
        """
        if reason := stored_reason(self._task, self._out):
            return reason
        with errors_explained_in(part_files(self._task)):
            while not self._try_running():
                self._reset()
        if self._halt:
            raise self._halt
        return self._stop_reason

    def _try_running(self) -> bool:
        """Run from time 0. Return False if the replay of a checkpoint failed, in which case that is deleted."""
        with ExitStack() as stack, suppress(_StoppedInReplayError):
            try:
                self._set_up(stack)
                while not self._engine.is_finished:
                    self._handle_due()
            except ReplayError as error:
                self._checkpoints.give_up(error)
                return False
        return True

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
        if not self._stopping:
            return False
        if self._run.journal.is_replaying:
            raise _StoppedInReplayError
        self._checkpoints.write_last()
        return True

    def _on_halt(self, error: HaltedError) -> None:
        """Stop as of the last pause, as a result that was waited for will not come."""
        self._halt = None if self._stopping else error
        self._checkpoints.write_last()
        self.stop()

    def _set_up(self, stack: ExitStack) -> None:
        """Load the fleet, open the run folder, make version 0 and start the engine. `stack` closes what is opened."""
        task = self._task
        # Allocate and at once free 30 MiB, for speed. That raises glibc's threshold for using mmap, so that it reuses
        # freed memory instead of mapping new pages for every delta.
        np.empty(30 * 2**20, np.uint8)
        client = stack.enter_context(connected(self._scheduler)) if self._scheduler else None
        world = self._world = self._loaded_world or World(task, stack)
        world.reset()
        run = self._run = stack.enter_context(closing(SimulatedRun(task, self._out, self._keeping, world.eval_data)))
        training = Training(world.bundle, task, run.parts.device_transforms, run.parts.device_statistics, world.feed)
        self._masking = self._plan_privacy(run, run.protection) if run.protection else None
        training.terms = run.terms
        self._patience = Patience(len(world.members), task.server.max_concurrent)
        data = task.simulation.data if task.simulation else ()
        self._session_model = SessionModel(world.bundle, task.local, task.compression, task.personal, data, run.terms)
        # A centralised baseline trains one model on all devices' rows, on as many as the sessions do, for comparison.
        if world.is_centralised:
            parts = [member.data for member in world.members.values()]
            run.baseline = CentralisedBaseline(task, training, parts, run.model.weights)
        run.db.update_run(declining_devices=count_declining(task, world))
        warn_of_memory(task, world)
        run.parts.context.devices = {name: member.hardware.device for name, member in world.members.items()}
        # Session ids start with "s". Virtual devices never fall silent, so silence has no time limit.
        self._engine = Engine(run.parts.policy, run.parts.selector, self._engine_rng, "s")
        # A spool stores arrays by name, in memory at first and then on disk.
        self._deltas = Spool([self._masking.upload] if self._masking else run.split.shared.weights, run.folder.spool)
        # A residual is what compression lost of a delta. The device adds it to its next delta (error feedback).
        self._residuals = Spool(run.split.shared.weights, lambda name: run.folder.spool(f"{name}.residual"))
        # A device's name may come from a column of the data, so its file is named by a number instead.
        numbers = {name: number for number, name in enumerate(world.members)} if run.split.local else {}
        self._local = Spool(run.split.local_tensors, lambda name: run.folder.spool(f"{numbers[name]}.local"))
        trainers = self._open_trainers(training, client, stack)
        self._sessions = SimulatedSessions(trainers, self._residuals, self._local)
        personaliser = None
        if task.personal:
            personaliser = Personaliser(run, trainers, self._local, self._session_model)
        self._cached_figures = functools.lru_cache(maxsize=20_000)(self._figures)
        self._deliveries = SimulatedDeliveries(run, world, self._cached_figures, personaliser)
        if self._deliveries.budget.is_limited:
            self._deliveries.expect_all(self.now_s)
        spools = self._deltas, self._residuals, self._local
        self._checkpoints = Checkpoints(run, spools, lambda: self.now_s, stack)
        committed = run.start()
        self._show()
        self.dispatch(committed)
        # This puts the devices' comings and goings on the agenda.
        self._presence = Presence(self, world, run)
        self.now_s, run.server_cpu_s = world.server.start_s, world.server.start_cpu_s

    def _open_trainers(self, training: Training, client: Any, stack: ExitStack) -> Trainers:
        """Return what trains the sessions: the cluster of a Dask `client`, if there is one, or else this process."""
        if not client:
            return LocalTrainers(training, self._world, self._task.local, self._threads, stack)
        needs = lambda: self._engine.versions_in_use, lambda: self._stopping, self._run.folder.scratch
        return stack.enter_context(closing(ClusterTrainers(client, self._task, training, *needs)))

    def _plan_privacy(self, run: SimulatedRun, protection: Protection) -> SimulatedMasking | None:
        """Plan the task's [privacy] for the virtual fleet. Return what masks its updates, if they are masked."""
        devices, masking = protection.settings.devices or len(self._world.members), None
        available = devices * most_available(self._world) // len(self._world.members)
        if protection.settings.masking:
            masking = SimulatedMasking(run, protection, devices, available)
        else:
            protection.make_plan(devices, available=available)
        if protection.plan and self._keeping != "none":
            announce(protection.plan, log)
        protection.rounds.is_paused = False
        return masking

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
        return self._run.co2e_g + self._sessions.co2e_g(self.now_s) + self._deliveries.budget.reserve_g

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
            if delivers and not self._deliveries.deliver(self._pause):
                reason = None
        except HaltedError as error:
            self._on_halt(error)
            reason = None
        if run.journal.is_replaying:
            raise ReplayError("it now ends before its checkpoint")
        self._stop_reason = reason
        run.finish(reason)
        if reason:
            self._checkpoints.delete()

    def _start(self, lease: events.Lease) -> None:
        """Open a session: work out its duration and cost, and put its delivery or its dropout on the agenda."""
        member = self._world.members[lease.device]
        # The jitter has three factors, on the times to download, compute and upload, and then an extra lag in seconds.
        jitter = self._rng.choice(member.hardware.jitters)
        usage = self._session_model.usage(
            member.hardware,
            None if lease.only_scores else lease.local,
            member.data.size,
            member.held.size if member.held else 0,
            lengths=member.lengths,
            has_bundle=member.fetched is not None,
            has_weights=member.fetched == lease.version,
            uncached=member.uncached,
            jitter=jitter,
        )
        duration_s, drops = max(busy_s(usage) + jitter[3], 1e-6), self._rng.random() < self._world.dropout
        # Without a time series the price does not depend on the time, so a device's sessions share one cache entry.
        unix_s = self._run.start_unix_s + lease.started_s if self._task.carbon.intensity else 0.0
        figures = self._cached_figures(member.hardware.device, usage, unix_s)
        session = SimulatedSession(lease, member, self._run.received, usage, figures, lease.started_s + duration_s)
        self._sessions.add(session, will_deliver=not drops and session.ends_s <= lease.deadline_s)
        if drops:
            self.at(lease.started_s + duration_s * self._rng.random(), self._drop_out, lease.session)
        else:
            self.at(session.ends_s, self._deliver, lease.session)

    def _release(self, lease: events.Lease) -> None:
        """Close a session that has delivered: keep its delta for aggregation, and add it to the ledger.

        Its outcome stays "running" until its update goes into a version or is turned down.
        """
        if (session := self._sessions.remove(lease.session)) and (result := session.result):
            self._deltas.put(lease.session, result.delta)
            if result.residual:
                self._residuals.put(lease.session, result.residual)
            self._trained_rows[lease.session] = result.progress.batched
            self._patience.delivered()
            session.member.usual = session.usage  # green schedules estimate the device's watts from this
            self._run.server_cpu_s += self._world.server.update_cpu_s
            done = {} if self._task.privacy else {"examples": result.progress.examples, "loss": result.progress.loss}
            self._record(session, session.usage, session.figures, outcome="running", device_outcome="completed", **done)

    def _end(self, end: events.End) -> None:
        """Record the engine's verdict on a session. If it was still open, it costs only the work done so far.

        The device of an open session then checks in again, to get more work. A "discarded" session needs no check-in:
        the engine merely had no more use for it, and still counts its device as available.
        """
        lease, session = end.lease, self._sessions.remove(end.lease.session)
        if session is None:  # it had already delivered
            self._run.db.settle(lease.session, end.verdict, end.detail)
            return
        after_s = self.now_s - lease.started_s
        if end.verdict == "timed_out":
            phase = phase_after(session.usage, after_s)
            end = replace(end, detail=timeout_detail(phase, self._task.server.session_timeout_s))
        if end.verdict == "failed":  # training failed, so nothing was uploaded
            after_s = session.usage.download_s + session.usage.compute_s
        usage, ending = cut_short(session.usage, after_s), _ENDINGS.get(end.verdict, "cancelled")
        figures = self._figures(session.member.hardware.device, usage, self._run.start_unix_s + lease.started_s)
        self._record(session, usage, figures, outcome=end.verdict, detail=end.detail, device_outcome=ending)
        if end.verdict in ("failed", "rejected", "timed_out") or end.detail == HOURS_ENDED:
            # A dropout counts towards giving up only if the device's available hours ended during the session.
            cause = f"they time out; in the last, {end.detail}" if end.verdict == "timed_out" else end.detail
            self._patience.failed(cause)
        if end.verdict != "discarded":
            away_s = HELLO_EVERY_S if end.verdict == "dropped" else 0.0  # until its next regular check-in
            self.at(self.now_s + away_s, self._presence.check_in, lease.device)

    def _record(self, session: SimulatedSession, usage: Usage, figures: dict[str, Any], **ending: object) -> None:
        """Add a session to the ledger, with the `usage` that it got through and further columns in `ending`."""
        lease, run = session.lease, self._run
        if usage.download_bytes == session.usage.download_bytes:  # the download finished, so the version is cached
            session.member.fetched = lease.version
        if self._world.bundle.manifest.prefix and usage.compute_s:  # even a session that is cut short fills the cache
            member, done = session.member, usage.compute_s / session.usage.compute_s
            member.uncached = member.uncached.after(lease.local, member.data.size, usage.batched, done)
        if self._deliveries.budget.is_limited:
            self._deliveries.expect(lease.device, self.now_s)
        unix_s, device = run.start_unix_s + lease.started_s, session.member.hardware.device
        usage = usage.without_counts() if self._task.privacy else usage
        run.db.add_ended_session(lease, unix_s, device, usage, ended_s=self.now_s, **ending, **figures)

    def _figures(self, device: Device, usage: Usage, unix_s: float) -> dict[str, Any]:
        """Return the joules and CO2e of a session that began at `unix_s`, as columns of the ledger."""
        return self._run.prices.figures(vars(usage) | {"imputed": False}, device, unix_s)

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
            self._show()
        else:
            self._patience.rejected(update.device for update in batch.updates)
        return committed

    def _show(self) -> None:
        """Show the latest version to the `watch` and in the log."""
        run = self._run
        if self._watch and self._watch(run):
            self.stop()
        # Log only versions 1 to 9, 10, 20, ..., 100, 200 and so on, so that a long run does not flood the terminal.
        if len(str(run.latest.version).rstrip("0")) == 1 and not run.journal.is_replaying:
            log.info("%s", headline(run.as_shown(run.latest)))


def simulate(task: Task, out: str | os.PathLike[str], threads: int | None = None) -> str | None:
    """Simulate `task` into the run folder `out`, and return the stop rule that was met."""
    if task.carbon.feed:
        log.info("carbon.feed is for `serve`; a simulation uses carbon.intensity, or else yearly means")
    return Simulator(task, Path(out), threads).run()
