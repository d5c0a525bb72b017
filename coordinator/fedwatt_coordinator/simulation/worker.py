"""What a Dask worker runs for one simulation. The public functions are the Dask tasks that `cluster.py` sends.

The worker's process keeps a workspace for each simulation, under a token: the bundle, the devices' data, and the
weights of the versions in use. These are not left to Dask, which would drop its copies whenever the worker is idle.
A task raises `MissingError` if what it needs is not here, and the caller then sends that again.
"""

import tempfile
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import numpy as np

from fedwatt_agent.data import hold_out
from fedwatt_agent.training.feed import Feed
from fedwatt_agent.training.transforms import load_transform
from fedwatt_coordinator.simulation.shards import load_shards
from fedwatt_coordinator.simulation.shipping import unpack_input, with_users_paths
from fedwatt_coordinator.simulation.trainers import Job
from fedwatt_coordinator.simulation.training import Result, Training
from fedwatt_coordinator.task.loading import file_of_part
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import Array
from fedwatt_wire.privacy import Terms
from fedwatt_wire.schema import from_json
from fedwatt_wire.statistics import Statistic

IDLE_S = 900.0  # a workspace that is unused for this long is deleted, as its caller may have been killed


class MissingError(Exception):
    """The worker lacks a simulation's workspace, or some weights. Its one argument is "workspace" or "weights"."""


@dataclass(frozen=True)
class Setup:
    """What a worker needs, besides the files, to train as the caller would.

    `inputs` are the paths of those files as the user gave them. `transforms` are the task's device transforms, which
    `task_json` cannot hold if they are objects. `fitted_devices` is the number of devices in `simulation.fit`.
    """

    task_json: str
    inputs: tuple[str, ...]
    transforms: tuple[object, ...]
    fitted_devices: int | None
    statistics: tuple[Statistic, ...]
    terms: Terms | None
    runtime: str


class _Workspace:
    """One simulation's files, data and weights on this worker."""

    def __init__(self) -> None:
        self.stack = ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="fedwatt-")))
        self.paths: dict[str, str] = {}  # this worker's path for each of the user's
        self.weights: dict[int, list[Array]] = {}
        self.used_s = time.monotonic()
        self.running: list[None] = []  # an item for each job under way, as threads can share a list safely

    def load(self, setup: Setup) -> None:
        """Unpack the files, and give each device the rows that it has in the caller."""
        for number, name in enumerate(setup.inputs):
            with (path := self.folder / f"{number}.zip").open("rb") as file:
                self.paths[name] = unpack_input(name, file, self.folder / str(number))
            path.unlink()
        task = from_json(setup.task_json, Task)
        assert task.simulation
        bundle = Bundle.open(Path(self.paths[task.bundle]))
        simulation = replace(task.simulation, data=tuple(self.paths[name] for name in task.simulation.data))
        shards = load_shards(simulation, bundle, task.seed, setup.fitted_devices, self.stack)
        holdout, min_batch = task.local.holdout, bundle.manifest.min_batch
        self.rows = {name: hold_out(data, holdout, min_batch) for name, data in shards.items()}
        feed = self.stack.enter_context(closing(Feed.temporary(bundle, threads=1)))
        transforms = [load_transform(self._here(choice)) for choice in setup.transforms]
        self.training = Training(bundle, task, transforms, setup.statistics, feed)
        self.training.terms = setup.terms
        if self.training.runtime != setup.runtime:
            runtimes = f"it would train on {self.training.runtime}, and this machine on {setup.runtime}"
            raise FedwattError(f"{runtimes}; install the same extras of fedwatt on both")
        # As in the caller, only ONNX Runtime trains on several threads at once.
        self.turn: AbstractContextManager[object] = nullcontext() if setup.runtime == "onnx" else threading.Lock()

    def _here(self, choice: object) -> object:
        """Return the choice of a part with this worker's copy of its file."""
        file = file_of_part(choice)
        return self.paths[file] + str(choice).removeprefix(file) if file else choice


_workspaces: dict[str, _Workspace] = {}


def _workspace(token: str) -> _Workspace:
    if (workspace := _workspaces.get(token)) is None:
        raise MissingError("workspace")
    workspace.used_s = time.monotonic()
    return workspace


def _delete_when_unused(token: str, workspace: _Workspace) -> None:
    """Delete a workspace once it is released or has been idle for long, and its last job has ended."""
    while _workspaces.get(token) is workspace:
        if not workspace.running and time.monotonic() - workspace.used_s > IDLE_S:
            release(token)
        time.sleep(0.5)
    while workspace.running:
        time.sleep(0.5)
    workspace.stack.close()


def software() -> dict[str, str]:
    """Return the versions of the packages that decide a session's result."""
    versions = {"fedwatt": version("fedwatt"), "numpy": np.__version__}
    with suppress(PackageNotFoundError):  # its builds for GPUs have other names
        versions["onnxruntime"] = version("onnxruntime")
    return versions


def begin(token: str) -> dict[str, str]:
    """Make an empty workspace, and return this worker's `software`."""
    workspace = _workspaces[token] = _Workspace()
    threading.Thread(target=_delete_when_unused, args=(token, workspace), daemon=True).start()
    return software()


def receive(token: str, number: int, offset: int, chunk: bytes) -> None:
    """Store a part of the archive of `Setup.inputs[number]`."""
    (path := _workspace(token).folder / f"{number}.zip").touch()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(chunk)


def load(token: str, setup: Setup) -> None:
    """Make the workspace ready for jobs, once all its archives are here."""
    workspace = _workspace(token)
    try:
        workspace.load(setup)
    except FedwattError as error:
        raise FedwattError(with_users_paths(str(error), workspace.paths)) from None


def keep_weights(token: str, key: int, weights: Sequence[Array], in_use: Collection[int]) -> None:
    """Keep weights under a `key`, and drop those whose keys are no longer `in_use`."""
    workspace = _workspace(token)
    kept = {other: arrays for other, arrays in workspace.weights.items() if other in in_use}
    workspace.weights = kept | {key: _writable(weights)}


def train(token: str, job: Job, key: int) -> Result:
    """Run a job from the weights that are kept under `key`."""
    workspace = _workspace(token)
    if (weights := workspace.weights.get(key)) is None:
        raise MissingError("weights")
    job = replace(job, carried=_writable(job.carried), own=_writable(job.own))
    workspace.running.append(None)
    try:
        with workspace.turn:
            result = job.run(workspace.training, *workspace.rows[job.lease.device], weights)
    except FedwattError as error:
        raise FedwattError(with_users_paths(str(error), workspace.paths)) from None
    finally:
        workspace.used_s = time.monotonic()
        workspace.running.pop()
    return replace(result, fault=result.fault and with_users_paths(result.fault, workspace.paths))


def release(token: str) -> None:
    """Have a simulation's workspace deleted."""
    _workspaces.pop(token, None)


def _writable(arrays: Sequence[Array]) -> list[Array]:
    """Return arrays that ONNX Runtime takes. Those that Dask has received may be read-only, or not aligned."""
    return [np.require(array, requirements=["W", "A"]) for array in arrays]
