"""Sets a simulation up from its task and runs it. `driver.py` then drives the engine, and explains how."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from random import Random

import numpy as np

from fedwatt_agent.device.cores import big_cores
from fedwatt_common.user_code import errors_explained_in
from fedwatt_coordinator.engine import Engine
from fedwatt_coordinator.privacy.statement import announce
from fedwatt_coordinator.run.base import Run, headline
from fedwatt_coordinator.run.protection import Protection
from fedwatt_coordinator.simulation.baseline import CentralisedBaseline
from fedwatt_coordinator.simulation.cluster import ClusterTrainers
from fedwatt_coordinator.simulation.declining import count_declining, warn_of_memory
from fedwatt_coordinator.simulation.driver import Driver
from fedwatt_coordinator.simulation.inputs import stored_reason
from fedwatt_coordinator.simulation.masking import SimulatedMasking
from fedwatt_coordinator.simulation.presence import most_available
from fedwatt_coordinator.simulation.shipping import connected
from fedwatt_coordinator.simulation.simulated_run import Keeping, SimulatedRun
from fedwatt_coordinator.simulation.trainers import LocalTrainers, Trainers
from fedwatt_coordinator.simulation.training import Training
from fedwatt_coordinator.simulation.world import World
from fedwatt_coordinator.task.loading import part_files
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError

log = logging.getLogger(__name__)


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

    def stop(self) -> None:
        """Make `run` return. Safe from any thread and from a signal handler."""
        self._stopping = True

    @property
    def totals(self) -> tuple[float, float]:
        """The simulation's duration in seconds and its CO2e in grams, once `run` has carried it out."""
        return self._run.elapsed_s, self._run.co2e_g

    def delivery_estimates_g(self) -> tuple[float, float]:
        """Return the CO2e of delivering the final model now: the budget's assured part, and its optional one."""
        deliveries = self._driver.deliveries
        deliveries.expect_all(self._driver.now_s)
        return deliveries.budget.assured_g, deliveries.budget.optional_g

    def run(self) -> str | None:
        """Simulate to the end. Return why the run stopped, or None if `stop` was called first.

        The reason is the stop rule that was met, or starts with `HOPELESS` if the simulation was given up because
        sessions kept failing. If `out` already holds this same simulation, finished, its reason is returned at once.
        If it holds it unfinished, it is resumed. Raise `HaltedError` if the cluster fails.
        """
        if reason := stored_reason(self._task, self._out):
            return reason
        with errors_explained_in(part_files(self._task)):
            # A failed replay deletes the checkpoint. So the second attempt fails only on what a callback has kept.
            if not (self._attempt() or self._attempt()):
                raise FedwattError(
                    f"{self._out}: a callback has kept weights or deltas from the replay of a checkpoint, which had "
                    "none; simulate again with a new callback object"
                )
        if self._driver.halt:
            raise self._driver.halt
        return self._driver.stop_reason

    def _attempt(self) -> bool:
        """Run from time 0. Return False if the replay of a checkpoint failed."""
        with ExitStack() as stack:
            self._driver = self._set_up(stack)
            return self._driver.drive()

    def _set_up(self, stack: ExitStack) -> Driver:
        """Load the fleet, open the run folder and make the engine. `stack` closes what is opened."""
        task = self._task
        # Allocate and at once free 30 MiB, for speed. That raises glibc's threshold for using mmap, so that it reuses
        # freed memory instead of mapping new pages for every delta.
        np.empty(30 * 2**20, np.uint8)
        client = stack.enter_context(connected(self._scheduler)) if self._scheduler else None
        world = self._loaded_world or World(task, stack)
        world.reset()
        run = self._run = stack.enter_context(closing(SimulatedRun(task, self._out, self._keeping, world.eval_data)))
        training = Training(world.bundle, task, run.parts.device_transforms, run.parts.device_statistics, world.feed)
        masking = self._plan_privacy(world, run.protection) if run.protection else None
        training.terms = run.terms
        # A centralised baseline trains one model on all devices' rows, on as many as the sessions do, for comparison.
        if world.is_centralised:
            parts = [member.data for member in world.members.values()]
            run.baseline = CentralisedBaseline(task, training, parts, run.model.weights)
        run.db.update_run(declining_devices=count_declining(task, world))
        warn_of_memory(task, world)
        run.parts.context.devices = {name: member.hardware.device for name, member in world.members.items()}
        # Session ids start with "s". Virtual devices never fall silent, so silence has no time limit.
        engine = Engine(run.parts.policy, run.parts.selector, Random(task.seed), "s")
        trainers: Trainers
        if client:
            trainers = ClusterTrainers(
                client, task, training, lambda: engine.versions_in_use, self._is_stopped, run.folder.scratch
            )
            stack.callback(trainers.close)
        else:
            trainers = LocalTrainers(training, world, task.local, self._threads, stack)
        return Driver(run, world, engine, trainers, masking, stack, on_version=self._show, is_stopped=self._is_stopped)

    def _plan_privacy(self, world: World, protection: Protection) -> SimulatedMasking | None:
        """Plan the task's [privacy] for the virtual fleet. Return what masks its updates, if they are masked."""
        devices, masking = protection.settings.devices or len(world.members), None
        available = devices * most_available(world) // len(world.members)
        if protection.settings.masking:
            masking = SimulatedMasking(self._run, protection, devices, available)
        else:
            protection.make_plan(devices, available=available)
        if protection.plan and self._keeping != "none":
            announce(protection.plan, log)
        protection.rounds.is_paused = False
        return masking

    def _is_stopped(self) -> bool:
        return self._stopping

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
