"""Reads the task file to tune, and writes its tuned copy with the user's comments and layout kept."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomlkit

from fedwatt_common.documents import read_toml
from fedwatt_coordinator.sweep.grid import flatten
from fedwatt_coordinator.task.loading import load_task, map_paths, stored_form
from fedwatt_coordinator.task.metric_names import ALWAYS_REPORTED
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.files import write_atomically


class TaskFile:
    """The task file at `path`, checked for tuning. Its tuned copy will be written to `out`.

    `fit` has the paths given with --fit: run folders or outputs of `bench` to fit the fleet to. They are added to
    `simulation.fit`. `stated` has the keys that the file sets, such as "stop.target", as opposed to defaults.

    `task` is what the pilots (the tuner's short simulations) run. That task has no schedule, and no callbacks, as a
    callback would mistake every pilot for the real run.
    """

    def __init__(self, path: Path, out: Path, fit: Sequence[str]) -> None:
        self.path, self._out, self._fit = path, out, fit
        keys = read_toml(path, "a task file")
        if "simulation" not in keys:
            raise FedwattError(
                f'{path}: pilots need a [simulation] table with data like the fleet\'s; without any, use steps = "auto"'
            )
        task = load_task(path, simulated=True)
        if task.stop.target is None or task.simulation is None:
            raise FedwattError(f"{path}: it has no stop.target to tune for; add one")
        is_fraction_or_error = 0 <= task.stop.target < 1 if task.stop.is_maximised else task.stop.target > 0
        if task.stop.metric not in ALWAYS_REPORTED and not is_fraction_or_error:
            raise FedwattError(
                f"{path}: the tuner extrapolates a metric that rises from 0 towards 1, or falls towards 0, and "
                f"stop.target = {task.stop.target:g} fits neither; rescale {task.stop.metric}, or use `fedwatt sweep`"
            )
        if out.is_dir() or out.suffix.lower() != ".toml" or not out.parent.is_dir():
            raise FedwattError(f"{out}: it cannot be the tuned task; name a .toml file in a folder that exists")
        # Pilots leave out the centralised baseline that a simulation can train for comparison.
        simulation = replace(task.simulation, fit=(*task.simulation.fit, *fit), centralised=False)
        self.task = replace(task, schedule=None, callbacks=(), simulation=simulation)
        # Unlike `task`, this has its paths just as the user wrote them.
        self._as_typed = Task(**{key: value for key, value in keys.items() if key != "sweep"})
        self.stated = {*keys, *(dotted for dotted, _ in flatten(keys))}
        # The limit shapes a schedule of the rate, and the noise of differential privacy, so the tuner must leave it.
        if task.local.lr_schedule != "constant" or (task.privacy and task.privacy.epsilon):
            self.stated.add("stop.max_versions")

    def _rebased(self, name: str, folder: Path) -> str:
        """Rewrite a path that is relative to `folder`, so that it works from the tuned file's folder."""
        if Path(name).is_absolute() or name.startswith("~") or folder.samefile(self._out.parent):
            return name
        return os.path.relpath((folder / name).resolve(), self._out.parent.resolve())

    def _moved_paths(self) -> dict[str, Any]:
        """Return the keys whose paths must change for the tuned file's folder, with the files of --fit added."""
        moved = map_paths(self._as_typed, lambda name: self._rebased(name, self.path.parent))
        old, new = (dict(flatten(json.loads(stored_form(task)))) for task in (self._as_typed, moved))
        new["simulation.fit"] += [self._rebased(name, Path()) for name in self._fit]
        return {dotted: value for dotted, value in new.items() if value != old[dotted]}

    def write(self, changes: Mapping[str, Any]) -> None:
        """Write the tuned file, with these dotted keys changed. A value of None removes its key."""
        document: Any = tomlkit.parse(self.path.read_text("utf-8-sig"))
        for dotted, value in {**self._moved_paths(), **changes}.items():
            name, _, key = dotted.rpartition(".")
            table = document.setdefault(name, {}) if name else document
            if value is None:
                table.pop(key, None)
            elif isinstance(table.get(key), str) and isinstance(value, list) and len(value) == 1:
                table[key] = value[0]  # a single path stays without brackets
            else:
                table[key] = value
        write_atomically(self._out, tomlkit.dumps(document).encode())
