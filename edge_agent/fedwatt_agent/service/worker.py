"""The thread that trains, so that the agent keeps answering the network meanwhile.

Each task has a `Workspace`, so tasks that take turns do not load their data and trainers again. Memory goes to the
current session first: the others are unloaded when little is free, and before a step is split or declined.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from queue import SimpleQueue

from fedwatt_agent.data.names import as_datasets
from fedwatt_agent.data.source import Source
from fedwatt_agent.device.final_model import ModelStore
from fedwatt_agent.device.memory import MemoryLimits
from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.job import Job
from fedwatt_agent.service.masking import Masker
from fedwatt_agent.service.row_caches import RowCaches
from fedwatt_agent.service.row_files import RowFiles, erase_other_datasets
from fedwatt_agent.service.trainers import Trainers
from fedwatt_agent.service.workspace import MIN_KEEP_S, Workspace
from fedwatt_agent.training.transforms import DeviceTransform
from fedwatt_wire.messages import DECLINED, MAX_LISTED, Assign

log = logging.getLogger(__name__)

MAX_OTHERS_LOADED = 3  # tasks that stay loaded beside the current one
MIN_ROOM_BYTES = 500 * 10**6  # and only while this much memory is free, for what the next session has yet to read


class NoSuchDatasetError(UnusableError):
    """A session names a dataset that the device does not have."""


class Worker:
    """Runs one `Job` at a time. `data` is the device's only dataset, or all of them by name."""

    def __init__(
        self,
        device: str,
        data: Source | Mapping[str, Source],
        cache: Cache,
        folder: Path,
        runtimes: RuntimeSelection,
        min_rows: int,
        transforms: Mapping[str, DeviceTransform],
        limits: MemoryLimits | None = None,
        masker: Masker | None = None,
    ) -> None:
        self.device, self.cache, self.folder, self.delta_path = device, cache, folder, folder / "delta.bin"
        self.runtimes, self.min_rows, self.transforms = runtimes, min_rows, transforms
        self.models, self._limits, self.masker = ModelStore(folder), limits or MemoryLimits(), masker or Masker()
        self._sources = as_datasets(data)
        self._row_files = {name: RowFiles(cache.folder, folder, name) for name in self._sources}
        erase_other_datasets(cache.folder, folder, self._sources)
        # The most recently asked for comes last. Only the agent's thread sets this, and always to a new dict.
        self._workspaces: dict[object, Workspace] = {}
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # A daemon thread and not a `ThreadPoolExecutor`, for which Python would wait before it lets an app exit.
        self._thread = threading.Thread(target=self._run_jobs, name="training", daemon=True)
        self._thread.start()

    @property
    def keep_s(self) -> float:
        """For how long to keep what is loaded when no session follows."""
        return max((each.keep_s for each in self._workspaces.values()), default=MIN_KEEP_S)

    def source_of(self, assign: Assign) -> Source:
        """Return the dataset that a session names, or raise. No other may stand in for it."""
        if assign.dataset not in self._sources:
            fix = f"its owner can give it one with --data {assign.dataset}=PATH"
            raise NoSuchDatasetError(f"{DECLINED}it has no dataset {assign.dataset!r}; {fix}")
        return self._sources[assign.dataset]

    def workspace(self, assign: Assign) -> Workspace:
        """Return the workspace of a session's task. Call it on the agent's thread."""
        key, workspaces = (assign.task, assign.dataset, assign.manifest), dict(self._workspaces)
        if (workspace := workspaces.pop(key, None)) is None:
            source = self.source_of(assign)
            trainers = Trainers(self.cache, self.runtimes, self._limits, lambda: self._loaded_beside(workspace))
            row_caches = RowCaches(self.cache, self.runtimes, self._row_files[assign.dataset])
            workspace = Workspace(source, self.cache, trainers, row_caches, self.min_rows)
        if len(workspaces) >= MAX_LISTED:
            self._jobs.put(workspaces.pop(next(iter(workspaces))).unload)
        self._workspaces = workspaces | {key: workspace}
        return workspace

    def screen(self, assign: Assign) -> None:
        """Raise if the session is sure to fail or to be declined; see `Workspace.screen`."""
        self.workspace(assign).screen(assign)

    def submit(self, assign: Assign, on_done: Callable[[], None]) -> Job:
        """Queue a session whose files are all in the cache. `on_done` is called on the training thread."""
        workspace = self.workspace(assign) if assign.uses_data else None
        job = Job(self, assign, workspace)
        job.result.add_done_callback(lambda _: on_done())
        self._jobs.put(partial(self._run, job, workspace) if workspace else job.resolve)
        return job

    def unload(self) -> None:
        """Give the memory of every task back to the system, after any current job."""
        self._jobs.put(self._unload_idle)

    def close(self) -> None:
        """Wait for the current job, which the caller has cancelled, and release the data."""
        self._jobs.put(None)
        self._thread.join()
        for workspace in self._workspaces.values():
            workspace.close()

    def _run(self, job: Job, workspace: Workspace) -> None:
        """Unload the other tasks that are not worth their memory, the least recently used first. Then run the job."""
        now_s = workspace.used_s = time.monotonic()
        for other in self._loaded_beside(workspace):
            if now_s > (other.used_s or 0) + other.keep_s or self._is_crowded(workspace):
                other.unload()
        job.resolve()
        workspace.used_s = time.monotonic()

    def _loaded_beside(self, workspace: Workspace | None) -> list[Workspace]:
        return [each for each in self._workspaces.values() if each is not workspace and each.used_s is not None]

    def _is_crowded(self, workspace: Workspace) -> bool:
        others = self._loaded_beside(workspace)
        held_bytes = sum(other.held_bytes for other in others)
        room_bytes = self._limits.room(other_bytes=held_bytes).size_bytes
        return len(others) > MAX_OTHERS_LOADED or room_bytes < max(MIN_ROOM_BYTES, held_bytes)

    def _unload_idle(self) -> None:
        loaded = self._loaded_beside(None)
        has_trained = any(workspace.trainers.loading_s for workspace in loaded)
        for workspace in loaded:
            workspace.unload()
        if has_trained:
            log.info("no session has followed, so the agent gave its memory back")

    def _run_jobs(self) -> None:
        while work := self._jobs.get():  # until `close` queues None
            work()
