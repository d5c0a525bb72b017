"""Expands the [sweep] table of a task file into one task for each combination of its values."""

import copy
import logging
import math
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fedwatt_common.documents import read_toml
from fedwatt_coordinator.task.loading import file_of_part, task_from
from fedwatt_coordinator.task.server import OPTIMIZER_KEYS
from fedwatt_coordinator.task.settings import Task
from fedwatt_coordinator.task.simulation import PARTITION_KEYS
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import ConflictError, SchemaError, to_json

log = logging.getLogger(__name__)

MAX_POINTS = 10_000
# Keys that exclude each other, so that setting one removes the other.
_ALTERNATIVES = {"steps": "epochs", "epochs": "steps"}
# For each key that chooses an optimiser or a partition: its parameters, each with the choices that take it.
_DEPENDENTS = {
    "server.optimizer": OPTIMIZER_KEYS,
    "local.optimizer": {"momentum": ["sgd"], **{key: ["adamw"] for key in ("beta1", "beta2", "eps")}},
    "simulation.partition": PARTITION_KEYS,
}


@dataclass(frozen=True)
class Point:
    """One combination: the swept `settings` by dotted key, and the task that they give."""

    settings: dict[str, Any]
    task: Task


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for every value in nested tables."""
    for key, value in table.items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def with_settings(keys: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Return a copy of a task file's keys with the dotted `settings` applied.

    Keys that would then be an error are dropped: `epochs` if `steps` is swept and the reverse, and the parameters of an
    optimiser or partition that is no longer chosen. A user's own optimiser keeps them all, as it may take any.
    """
    changed: Any = copy.deepcopy(keys)
    for dotted, value in settings.items():
        *tables, key = dotted.split(".")
        table = changed
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise SchemaError(f"{dotted}: {name} is not a table")
        if key in _ALTERNATIVES and ".".join([*tables, _ALTERNATIVES[key]]) not in settings:
            table.pop(_ALTERNATIVES[key], None)
        table[key] = value
    for dotted, dependents in _DEPENDENTS.items():
        choice = settings.get(dotted)
        for key, choices in dependents.items():
            if choice and str(choice).lower() not in choices and not file_of_part(choice):
                changed[dotted.partition(".")[0]].pop(key, None)
    return changed


def _combinations(table: object) -> list[dict[str, Any]]:
    """Return the settings, by dotted key, of each point of a [sweep] table.

    Each list in the table is an axis of the grid. The list `cases` is special: its items are tables, so that several
    keys change together along that axis.
    """
    if not isinstance(table, dict) or not table:
        raise SchemaError("it has no [sweep] table; add one with lists, such as server.concurrency = [10, 50]")
    axes = []
    for key, values in flatten(table):
        if not isinstance(values, list) or not values:
            raise SchemaError(f"sweep.{key}: must be a list of the values to try")
        if key == "cases" and not all(isinstance(case, dict) for case in values):
            raise SchemaError("sweep.cases: must be tables of keys that change together")
        axes.append([dict(flatten(value)) if key == "cases" else {key: value} for value in values])
    # Count on how many axes each key is set.
    swept = Counter(key for axis in axes for key in {key for part in axis for key in part})
    if repeated := [key for key, count in swept.items() if count > 1]:
        raise SchemaError(f"sweep.{repeated[0]} is both a list and in the cases; keep one")
    if (count := math.prod(map(len, axes))) > MAX_POINTS:
        raise SchemaError(f"the sweep has {count:,} settings, and the limit is {MAX_POINTS:,}; try fewer values")
    return [{key: value for part in parts for key, value in part.items()} for parts in product(*axes)]


def load_grid(file: str | os.PathLike[str]) -> list[Point]:
    """Return a point for each distinct combination in the file's [sweep] table, except those with conflicting keys."""
    path, points, conflicts = Path(file), [], []
    keys = read_toml(path, "a task file")
    try:
        for settings in _combinations(keys.pop("sweep", None)):
            try:
                points.append(Point(settings, task_from(with_settings(keys, settings), path, simulated=True)))
            except ConflictError as error:
                conflicts.append(error)
        if not points:
            raise conflicts[0]
    except (SchemaError, RecursionError) as error:
        raise FedwattError(f"{path}: {error}") from None
    if conflicts:
        log.warning("%d settings contradict themselves and are left out, such as: %s", len(conflicts), conflicts[0])
    # Combinations that give the same task count once.
    return [*{to_json(point.task): point for point in points}.values()]
