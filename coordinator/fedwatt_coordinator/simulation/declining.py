"""Warns when real agents would refuse a simulated task, for data below the default row floor or for lack of memory."""

import logging

import numpy as np

from fedwatt_agent.data.subset import Examples, text_numbers
from fedwatt_agent.device.memory import Room
from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS, distinct_rows
from fedwatt_agent.training.step_memory import StepMemory, TooLittleMemoryError
from fedwatt_coordinator.simulation.world import World
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.prefix import suffix_of

log = logging.getLogger(__name__)


def _counted_rows(data: Examples, manifest: Manifest) -> int:
    """Return the rows of `data` as the floor counts them: the windows of one text are one row."""
    texts = text_numbers(data, np.arange(data.size)) if manifest.text else None
    return data.size if texts is None else len(np.unique(texts))


def warn_of_memory(task: Task, world: World) -> None:
    """Warn if real devices with the task's `simulation.memory_mb` would decline to train.

    A device that would take micro-batches needs no warning, as its update is the same.
    """
    if not task.simulation or not task.simulation.memory_mb:
        return
    whole, reasons = world.bundle.manifest, []
    manifest = suffix_of(whole) if whole.prefix else whole
    longest = None if world.lengths is None else int(world.lengths[-1])
    for name, member in world.members.items():
        memory = StepMemory(whole, manifest, task.local_config_for(name), whole.runtimes[0])
        try:
            memory.plan(Room(member.hardware.memory_bytes, "simulation.memory_mb"), member.data.size, lambda: longest)
        except TooLittleMemoryError as error:
            reasons.append(f"{name} would have {error}")
    if reasons:
        count = f"{len(reasons):,} of {len(world.members):,}"
        log.warning(
            "%s devices lack the memory to train, though in this simulation they take part. %s", count, reasons[0]
        )


def count_declining(task: Task, world: World) -> int:
    """Return how many devices would decline to train, and warn about them.

    They still train in the simulation, because their owners could lower the floor.
    """
    members, manifest = world.members, world.bundle.manifest
    declining = sum(
        distinct_rows(member.data.size, task.local_config_for(name), manifest.min_batch) < DEFAULT_MIN_ROWS
        or _counted_rows(member.data, manifest) < DEFAULT_MIN_ROWS
        for name, member in members.items()
    )
    # The floor also applies to held-out rows: an agent with too few of them sends no score.
    unscored = sum(
        _counted_rows(member.held, manifest) < DEFAULT_MIN_ROWS for member in members.values() if member.held
    )
    for count, refusal in (declining, "decline to train"), (unscored, "withhold their score"):
        if count:
            log.warning(
                "%s, as an agent by default requires %d distinct rows (--min-rows); in this simulation they take part",
                f"{count:,} of {len(members):,} devices would {refusal}",
                DEFAULT_MIN_ROWS,
            )
    return declining
