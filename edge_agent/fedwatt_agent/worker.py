"""The thread that trains, so that the agent keeps answering the network meanwhile."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fedwatt_agent.data import DataError, Dataset
from fedwatt_agent.download import Cache
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.choice import Choice
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.training import Progress, delta, train
from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.files import blob_at
from fedwatt_wire.manifest import Manifest, step_kind
from fedwatt_wire.messages import Assign, Blob

log = logging.getLogger(__name__)


@dataclass
class Job:
    result: "Future[Blob | None]" = field(init=False)
    progress: Progress = field(default_factory=Progress)
    runtime: str = ""
    cancelled: threading.Event = field(default_factory=threading.Event)


class Worker:
    """Keeps the loaded graph and data between sessions, for as long as they stay the same."""

    def __init__(self, data_path: Path, cache: Cache, folder: Path, choice: Choice) -> None:
        self.delta_path = folder / "delta.bin"
        self._data_path, self._cache, self._folder, self._choice = data_path, cache, folder, choice
        self._executor = ThreadPoolExecutor(1, "training")
        self._trainer: tuple[object, Trainer] | None = None
        self._data: tuple[object, Dataset] | None = None
        self._misfit: tuple[object, str] | None = None

    def submit(self, assign: Assign, on_done: Callable[[], None]) -> Job:
        job = Job()
        job.result = self._executor.submit(self._run, assign, job)
        job.result.add_done_callback(lambda _: on_done())
        return job

    def refuse_known_misfit(self, assign: Assign) -> None:
        """Spare the download when this very file has already failed to fit this model."""
        if self._misfit and self._misfit[0] == self._data_key(assign):
            raise DataError(self._misfit[1])

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        if self._data:
            self._data[1].close()

    def _run(self, assign: Assign, job: Job) -> Blob | None:
        if job.cancelled.is_set():
            return None
        manifest = self._cache.manifest(assign)
        data, trainer = self._load_data(assign, manifest), self._load_trainer(assign, manifest)
        job.runtime = trainer.label
        weights = partial(read_tensors, manifest.weights, self._cache.path(assign.weights))
        try:
            for job.progress in train(trainer, manifest, data, weights(), assign.recipe, assign.seed):
                if job.cancelled.is_set():
                    return None
        except GraphError as error:
            raise DataError(f"{self._data_path} does not fit the model: {error}") from None
        with self.delta_path.open("wb") as file:
            for change in delta(trainer, weights()):
                change.tofile(file)
        return blob_at(self.delta_path)

    def _data_key(self, assign: Assign) -> object:
        try:
            stat = self._data_path.stat()
        except OSError:
            return object()
        return assign.manifest, stat.st_mtime_ns, stat.st_size

    def _load_data(self, assign: Assign, manifest: Manifest) -> Dataset:
        key = self._data_key(assign)
        if self._data is None or self._data[0] != key:
            if self._data:
                self._data[1].close()
            self._data = None
            try:
                self._data = key, Dataset(self._data_path, manifest, self._folder)
            except DataError as error:
                self._misfit = key, str(error)
                raise
        return self._data[1]

    def _load_trainer(self, assign: Assign, manifest: Manifest) -> Trainer:
        kind = step_kind(assign.recipe)
        runtime = self._choice.runtime(manifest, kind, assign.recipe.batch_size)
        if self._trainer is None or self._trainer[0] != (assign.manifest, kind, runtime):
            self._trainer = None  # free the old one first
            trainer = self._choice.open(runtime, manifest, kind, lambda name: self._cache.path(manifest.files[name]))
            self._trainer = (assign.manifest, kind, runtime), trainer
            log.info("training on %s", trainer.label)
        return self._trainer[1]
