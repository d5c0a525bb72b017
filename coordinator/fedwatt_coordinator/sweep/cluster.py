"""Runs a sweep's simulations on a Dask cluster.

The workers need fedwatt, but no shared file system: input files and run folders travel as zip archives. The Python
file of a user's own algorithm travels too, but any module that it imports must be installed on the workers.
"""

import functools
import io
import logging
import shutil
import sqlite3
import tempfile
import zipfile
from collections.abc import Mapping
from concurrent.futures import CancelledError, as_completed
from contextlib import closing
from pathlib import Path
from typing import Any

from fedwatt_coordinator.run.starting import starting_weights, with_start_file
from fedwatt_coordinator.simulation.shipping import archive, archive_input, connected, unpack_input, with_users_paths
from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.sweep.local import Outcomes, try_simulating
from fedwatt_coordinator.task.loading import map_paths, stored_form
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.schema import from_json

log = logging.getLogger(__name__)


def _paths_in(task: Task) -> list[str]:
    """Return every file and folder that the task names."""
    paths: dict[str, str] = {}
    # `map_paths` is used only to visit each path. The dict keeps them in order, without repeats.
    map_paths(task, lambda name: paths.setdefault(name, name))
    return list(paths)


def _simulate_on_worker(task_json: str, inputs: Mapping[str, bytes]) -> bytes | str:
    """Simulate a task on a Dask worker. Return the zipped run folder as bytes, or an error message.

    `inputs` maps each path that the task names to a zip archive of that file or folder.
    """
    with tempfile.TemporaryDirectory(prefix="fedwatt-") as scratch:
        worker_paths = {
            name: unpack_input(name, io.BytesIO(data), Path(scratch, str(number)))
            for number, (name, data) in enumerate(inputs.items())
        }
        run = Path(scratch, "run")
        if problem := try_simulating(map_paths(from_json(task_json, Task), worker_paths.__getitem__), run, threads=1):
            return with_users_paths(problem, worker_paths)
        with closing(sqlite3.connect(run / DATABASE_FILE)) as db, db:
            db.execute("UPDATE run SET task = ?", (task_json,))  # record the user's paths, not the worker's
        archive(filter(Path.is_file, run.rglob("*")), run, buffer := io.BytesIO())
        return buffer.getvalue()


def _store(data: bytes, folder: Path) -> None:
    """Unpack a run so that its folder appears whole or not at all."""
    with tempfile.TemporaryDirectory(prefix=".fedwatt-", dir=folder.parent) as scratch:
        zipfile.ZipFile(io.BytesIO(data)).extractall(Path(scratch, "run"))
        shutil.rmtree(folder, ignore_errors=True)
        Path(scratch, "run").rename(folder)


def _start_error(task: Task) -> str | None:
    """Return why `start_from` does not fit the bundle, if so. A worker gets only the weights, and cannot check all."""
    try:
        if task.start_from:
            starting_weights(task, Bundle.open(Path(task.bundle)))
    except FedwattError as error:
        return str(error)
    return None


def run_on_cluster(tasks: Mapping[Path, Task], scheduler: str) -> Outcomes:
    """Simulate each task on the cluster, and store the run in the folder that is the task's key in `tasks`.

    Yield (folder, error message or None) as each run ends. Dask redoes the work of a worker that dies.
    """
    from distributed import KilledWorker

    with connected(scheduler) as client:
        if not client.nthreads():
            log.warning("the cluster has no workers; waiting for one")

        @functools.cache
        def uploaded(name: str) -> Any:
            # Send each file or folder to the cluster only once, and return a future of its archive. The Dask task
            # `bytes(archive)` just returns its argument, and so leaves the archive on the cluster.
            archive_input(name, buffer := io.BytesIO())
            return client.submit(bytes, buffer.getvalue(), pure=False)

        executor, futures = client.get_executor(pure=False), {}
        for folder, task in tasks.items():
            if problem := _start_error(task):
                yield folder, problem
                continue
            sent = with_start_file(task)
            inputs = {name: uploaded(name) for name in _paths_in(sent)}
            futures[executor.submit(_simulate_on_worker, stored_form(sent), inputs)] = folder
        for future in as_completed(futures):
            folder = futures.pop(future)
            try:
                result = future.result()
            except (KilledWorker, CancelledError, ImportError) as error:
                raise FedwattError(
                    f"{scheduler}: the cluster could not finish a run ({type(error).__name__}); check its memory, and "
                    "that its workers have this version of fedwatt[cluster]; the same command resumes"
                ) from None
            if isinstance(result, bytes):
                _store(result, folder)
            yield folder, result if isinstance(result, str) else None
