"""The thread that trains, so that the agent keeps answering the network meanwhile."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from queue import SimpleQueue

from fedwatt_agent.data import DataError, Dataset, Examples, hold_out
from fedwatt_agent.data.dataset import MAX_IN_MEMORY_BYTES
from fedwatt_agent.data.source import Arrays, Source, fetch, fingerprint
from fedwatt_agent.data.text.batches import bundled_tokenizer, check_first_text
from fedwatt_agent.data.text.token_store import TokenStore
from fedwatt_agent.device.final_model import ModelStore
from fedwatt_agent.device.memory import MemoryLimits
from fedwatt_agent.privacy.demands import check_buffers
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.job import Job
from fedwatt_agent.service.masking import Masker
from fedwatt_agent.service.row_caches import RowCaches
from fedwatt_agent.service.trainers import Trainers
from fedwatt_agent.training import row_floor
from fedwatt_agent.training.feed import Feed
from fedwatt_agent.training.scoring import warn_once
from fedwatt_agent.training.transforms import DeviceTransform
from fedwatt_wire import FedwattError
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import Assign, LocalConfig

log = logging.getLogger(__name__)

# An idle agent keeps what it has loaded for this many times the CPU time that loading took, and at least `MIN_KEEP_S`.
# So loading again keeps a core busy for at most a twentieth of the pause before it.
KEEP_PER_LOADING, MIN_KEEP_S = 20, 10.0


def _row_terms(assign: Assign) -> object:
    """Return the settings that decide how many rows a session uses. Under a schedule, the rate differs each time."""
    local = assign.recipe
    return local.batch_size, local.steps, local.epochs, local.holdout, assign.only_scores


class Worker:
    """Runs one `Job` at a time, and keeps the loaded graph and data between jobs for as long as they stay the same."""

    def __init__(
        self,
        device: str,
        source: Source,
        cache: Cache,
        folder: Path,
        runtimes: RuntimeSelection,
        min_rows: int,
        transforms: Mapping[str, DeviceTransform],
        limits: MemoryLimits | None = None,
        masker: Masker | None = None,
    ) -> None:
        self.device, self.source, self.cache, self.delta_path = device, source, cache, folder / "delta.bin"
        self.runtimes, self.min_rows, self.transforms = runtimes, min_rows, transforms
        self.models, self._row_caches = ModelStore(folder), RowCaches(cache, runtimes)
        self.trainers, self.masker = Trainers(cache, runtimes, limits or MemoryLimits()), masker or Masker()
        self._reading_s = 0.0  # the CPU time of the longest reading of the data
        # Caches of one entry, as (key, value). A value is reused while its key stays the same.
        self._data: tuple[object, Dataset] | None = None
        self._tokens: tuple[object, TokenStore] | None = None
        self._failure: tuple[object, FedwattError] | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        # A daemon thread and not a `ThreadPoolExecutor`, for which Python would wait before it lets an app exit.
        self._thread = threading.Thread(target=self._run_jobs, name="training", daemon=True)
        self._thread.start()

    def submit(self, assign: Assign, on_done: Callable[[], None]) -> Job:
        """Queue a session whose files are all in the cache. `on_done` is called on the training thread."""
        job = Job(self, assign)
        job.result.add_done_callback(lambda _: on_done())
        self._jobs.put(job.resolve)
        return job

    def screen(self, assign: Assign) -> None:
        """Raise if the session is sure to fail on this data, to break --min-rows or its terms, or to lack memory.

        The agent calls this before it downloads the model, which spares a download that would be wasted.
        """
        # `split_data` remembers its last failure under one of two keys. Data that does not fit the model fails every
        # session, so its key is `data_key` alone. Too few rows depends on the session's settings as well.
        if failure := self._failure:
            data_key = assign.manifest, fingerprint(self.source)  # slow for a large folder, so only after a failure
            if failure[0] in (data_key, (data_key, _row_terms(assign))):
                raise failure[1].with_traceback(None)
        if not assign.only_scores:
            self._check_source(self.source)
            manifest = self.cache.manifest(assign)
            row_floor.check_steps(assign.recipe, manifest.min_batch, self.min_rows)
            check_first_text(self.source, manifest)
            check_buffers(assign, manifest)
        self.trainers.screen(assign, self.cache.manifest(assign))

    def _check_source(self, source: Source) -> None:
        """Raise if the data is surely too short or unreadable. Its owner may have deleted it, so its caches go too."""
        try:
            row_floor.check_source(source, self.min_rows)
        except (DataError, row_floor.DeclinedError):
            self._row_caches.erase_removed(None)
            raise

    def close(self) -> None:
        """Wait for the current job, which the caller has cancelled, and release the data."""
        self._jobs.put(None)
        self._thread.join()
        self.close_data()
        self._close_tokens()

    def fetch_data(self) -> Path | Arrays:
        """Return the data for one session."""
        if callable(self.source) and self._data and isinstance(self._data[1].source, Arrays):
            self.close_data()  # free the copy of the function's last arrays before making the next
        return fetch(self.source)

    def split_data(
        self, source: Path | Arrays, assign: Assign, manifest: Manifest, checkpoint: Callable[[], None]
    ) -> tuple[Examples, Examples | None]:
        """Return the rows to train on and the rows to score, both subject to the row floor.

        Too few to train on raise `DeclinedError`. Too few to score are left out, as their score would reveal them.
        """
        if callable(self.source) and not assign.only_scores:  # `screen` could not see this data
            self._check_source(source)
        data_key = assign.manifest, fingerprint(source)
        try:
            if self._data is None or self._data[0] != data_key:
                self.close_data()
                start_s = time.thread_time()
                self._data = data_key, self._read_data(source, manifest, checkpoint)
                self._reading_s = max(self._reading_s, time.thread_time() - start_s)
                self._row_caches.erase_removed(self._data[1])
            training, held_out = hold_out(self._data[1], assign.recipe.holdout, manifest.min_batch)
            if not assign.only_scores:
                row_floor.check_data(self._data[1], training, manifest, assign.recipe, self.min_rows)
        except DataError as error:
            self._row_caches.erase_removed(None)
            self._failure = data_key, DataError(str(error))  # a copy, as its traceback would keep the data alive
            raise
        except row_floor.DeclinedError as error:
            self._failure = (data_key, _row_terms(assign)), error
            raise
        if held_out and not row_floor.has_rows(held_out, manifest, self.min_rows):
            warn_once(f"sending no score, as local.holdout holds out fewer rows than --min-rows ({self.min_rows})")
            return training, None
        return training, held_out

    def _read_data(self, source: Path | Arrays, manifest: Manifest, checkpoint: Callable[[], None]) -> Dataset:
        """Read the data. The tokens of texts are kept for the next reading, even if this one is cancelled."""
        scratch, memory_bytes = self.delta_path.parent, MAX_IN_MEMORY_BYTES if isinstance(source, Path) else math.inf
        if self._tokens is None or self._tokens[0] != (manifest, memory_bytes):
            self._close_tokens()
            self._tokens = (manifest, memory_bytes), TokenStore(memory_bytes, scratch)
        tokenizer = bundled_tokenizer(manifest, lambda name: self.cache.path(manifest.files[name]))
        try:
            return Dataset(source, manifest, scratch, memory_bytes, checkpoint, tokenizer, self._tokens[1])
        except (DataError, OSError):  # after a full disk, the store may hold half a text
            self._close_tokens()
            raise

    def _close_tokens(self) -> None:
        tokens, self._tokens = self._tokens, None
        if tokens:
            tokens[1].close()

    def feed(
        self, manifest: Manifest, local: LocalConfig, checkpoint: Callable[[], None]
    ) -> AbstractContextManager[Feed]:
        """Open the caches of the data that `split_data` has loaded, for one session."""
        assert self._data
        return self._row_caches.feed(manifest, self._data[1], local, checkpoint)

    @property
    def keep_s(self) -> float:
        """For how long to keep what is loaded when no session follows."""
        loading_s = self._reading_s + self.trainers.loading_s + self._row_caches.computing_s
        return max(MIN_KEEP_S, KEEP_PER_LOADING * loading_s)

    def unload(self) -> None:
        """Give the memory of the trainer, the data and their caches back to the system, after any current job."""
        self._jobs.put(self._unload)

    def _unload(self) -> None:
        has_trained = self.trainers.loading_s > 0
        self.close_data()
        self._close_tokens()
        self._reading_s = 0.0
        self._row_caches.unload()
        self.trainers.unload()
        if has_trained:
            log.info("no session has followed, so the agent gave its memory back")

    def _run_jobs(self) -> None:
        while work := self._jobs.get():  # until `close` queues None
            work()

    def close_data(self) -> None:
        if self._data:
            self._data[1].close()
        self._data = None
