"""Reads a task file, finds the files that a task names, and writes a task in the form in which a run stores it."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedwatt_common.documents import read_toml
from fedwatt_coordinator.task.default_batch import with_batch_size
from fedwatt_coordinator.task.server import BUILT_IN_PARTS
from fedwatt_coordinator.task.settings import Task
from fedwatt_coordinator.task.values import PART_IN_FILE
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import SchemaError, to_json

_PART_LISTS = ("device_transforms", "metrics", "callbacks")  # the top-level keys that list parts


def map_parts(task: Task, change: Callable[[Any], Any]) -> Task:
    """Return the task with `change` applied to each choice of a part: a name, FILE.py:NAME or an object."""
    server = {key: change(choice) for key in BUILT_IN_PARTS if (choice := getattr(task.server, key)) is not None}
    server["transforms"] = tuple(map(change, task.server.transforms))
    lists: dict[str, Any] = {key: tuple(map(change, getattr(task, key))) for key in _PART_LISTS}
    return replace(task, server=replace(task.server, **server), **lists)


def part_choices(task: Task) -> list[Any]:
    """Return the task's choice for each part of the algorithm: a name, FILE.py:NAME or an object."""
    choices = [choice for key in BUILT_IN_PARTS if (choice := getattr(task.server, key)) is not None]
    return [*choices, *task.server.transforms, *(choice for key in _PART_LISTS for choice in getattr(task, key))]


def file_of_part(choice: object) -> str | None:
    """Return the FILE.py of a part that is chosen as FILE.py:NAME, or None for any other choice."""
    return choice.rpartition(":")[0] if isinstance(choice, str) and PART_IN_FILE.fullmatch(choice) else None


def part_files(task: Task) -> list[Path]:
    """Return the Python files that the task's parts are in."""
    return [Path(file) for file in map(file_of_part, part_choices(task)) if file]


def _file_of_series(source: str) -> str:
    """Return the file of an entry of `carbon.intensity`, which is FILE or PLACE=FILE."""
    place, equals, name = source.partition("=")
    # A slash before the "=" means that the whole entry is a path, which happens to have an "=" in it.
    return name if equals and "/" not in place else source


def series_files(task: Task) -> list[str]:
    """Return the files of the task's `carbon.intensity`."""
    return list(map(_file_of_series, task.carbon.intensity))


def map_series(source: str, change: Callable[[str], str]) -> str:
    """Return an entry of `carbon.intensity` with `change` applied to its file."""
    file = _file_of_series(source)
    return source.removesuffix(file) + change(file)


def map_paths(task: Task, change: Callable[[str], str]) -> Task:
    """Return the task with `change` applied to every file and folder that it names."""

    def changed_part(choice: Any) -> Any:
        file = file_of_part(choice)
        return change(file) + choice.removeprefix(file) if file else choice

    simulation = task.simulation and replace(
        task.simulation, data=tuple(map(change, task.simulation.data)), fit=tuple(map(change, task.simulation.fit))
    )
    return replace(
        map_parts(task, changed_part),
        bundle=change(task.bundle),
        start_from=task.start_from and change(task.start_from),
        eval_data=task.eval_data and change(task.eval_data),
        carbon=replace(task.carbon, intensity=tuple(map_series(each, change) for each in task.carbon.intensity)),
        simulation=simulation,
    )


def stored_form(task: Task) -> str:
    """Return the task as JSON. A part that is an object is described in angle brackets, as it cannot be stored."""

    def described(choice: Any) -> str:
        if isinstance(choice, str):
            return choice
        # `made_as` is the call that made a part, such as "Krum(faulty=2)". Other objects go by their name or class.
        text = getattr(choice, "made_as", None) or getattr(choice, "__name__", type(choice).__name__)
        return f"<{re.sub(' at 0x[0-9a-f]+', '', str(text))}>"  # an address differs from one process to the next

    return to_json(map_parts(task, described))


def dotted_keys(task: Task) -> dict[str, Any]:
    """Return the task's values by keys such as "server.lr". Files are given without their folders."""
    keys: dict[str, Any] = {}
    for name, value in json.loads(stored_form(map_paths(task, lambda path: Path(path).name or path))).items():
        keys |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
    return keys


def task_from(keys: Mapping[str, Any], path: Path, *, simulated: bool | None) -> Task:
    """Make a task from the keys of the file at `path`, or raise `SchemaError`. `simulated` is as in `load_task`.

    Relative paths are resolved against the file's folder. A [sweep] table is ignored, as it is no part of one task.
    """
    if simulated and not isinstance(keys.get("simulation"), dict):
        raise SchemaError('it has no [simulation] table; add one with data = "train.npz"')
    ignored = ("sweep", "simulation") if simulated is False else ("sweep",)
    task = Task(**{key: value for key, value in with_batch_size(keys, path.parent).items() if key not in ignored})
    # Unlike pathlib's, os.path's expanduser does not raise for a path such as ~unknown_user/file.
    return map_paths(task, lambda name: str(path.parent / os.path.expanduser(name)))  # noqa: PTH111


def load_task(file: str | os.PathLike[str], *, simulated: bool | None = False) -> Task:
    """Read and check a task file, and resolve its paths against its folder.

    Its [simulation] table is required if `simulated` is True, ignored if that is False, and optional if that is None.
    """
    path = Path(os.path.expanduser(file))  # noqa: PTH111
    try:
        return task_from(read_toml(path, "a task file"), path, simulated=simulated)
    except SchemaError as error:
        raise FedwattError(f"{path}: {error}") from None
