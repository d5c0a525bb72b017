"""What the training thread has loaded for one task: its data, its trainer and its caches of rows."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from fedwatt_agent.data import DataError, Dataset, Examples, hold_out
from fedwatt_agent.data.dataset import MAX_IN_MEMORY_BYTES
from fedwatt_agent.data.source import Arrays, Source, fetch, fingerprint
from fedwatt_agent.data.text.batches import bundled_tokenizer, check_first_text
from fedwatt_agent.data.text.token_store import TokenStore
from fedwatt_agent.privacy.demands import check_buffers
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.row_caches import RowCaches
from fedwatt_agent.service.trainers import Trainers
from fedwatt_agent.training import row_floor
from fedwatt_agent.training.feed import Feed
from fedwatt_agent.training.scoring import warn_once
from fedwatt_wire import FedwattError
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import Assign, LocalConfig

# What is loaded is kept, unused, for this many times the CPU time that loading took, and at least `MIN_KEEP_S`.
# So loading again keeps a core busy for at most a twentieth of the pause before it.
KEEP_PER_LOADING, MIN_KEEP_S = 20, 10.0


def _row_terms(assign: Assign) -> object:
    """Return the settings that decide how many rows a session uses. Under a schedule, the rate differs each time."""
    local = assign.recipe
    return local.batch_size, local.steps, local.epochs, local.holdout, assign.only_scores


class Workspace:
    """The sessions of one task, with one bundle, on the data from one `source`. It cannot reach any other data.

    The data stays loaded for as long as it is unchanged. Use this on the training thread, apart from `screen`.
    `used_s` is when its last session ended, or None if nothing is loaded.
    """

    def __init__(self, source: Source, cache: Cache, trainers: Trainers, row_caches: RowCaches, min_rows: int) -> None:
        self._source, self._cache, self._min_rows = source, cache, min_rows
        self.trainers, self._row_caches, self._files = trainers, row_caches, row_caches.files
        self.used_s: float | None = None
        self._reading_s = 0.0  # the CPU time of the longest reading of the data
        # Caches of one entry, as (key, value). A value is reused while its key stays the same.
        self._data: tuple[object, Dataset] | None = None
        self._tokens: tuple[float, TokenStore] | None = None
        self._failure: tuple[object, FedwattError] | None = None

    @property
    def keep_s(self) -> float:
        """For how long to keep what is loaded when no session of this task follows."""
        loading_s = self._reading_s + self.trainers.loading_s + self._row_caches.computing_s
        return max(MIN_KEEP_S, KEEP_PER_LOADING * loading_s)

    @property
    def held_bytes(self) -> int:
        return self.trainers.held_bytes

    def screen(self, assign: Assign) -> None:
        """Raise if the session is sure to fail on this data, to break --min-rows or its terms, or to lack memory.

        The agent calls this before it downloads the model, which spares a download that would be wasted.
        """
        # `split_data` remembers its last failure under one of two keys. Data that does not fit the model fails every
        # session, so its key is `stamp` alone. Too few rows depends on the session's settings as well.
        if failure := self._failure:
            stamp = fingerprint(self._source)  # slow for a large folder, so only after a failure
            if failure[0] in (stamp, (stamp, _row_terms(assign))):
                raise failure[1].with_traceback(None)
        if not assign.only_scores:
            self._check_source(self._source)
            manifest = self._cache.manifest(assign)
            row_floor.check_steps(assign.recipe, manifest.min_batch, self._min_rows)
            check_first_text(self._source, manifest)
            check_buffers(assign, manifest)
        self.trainers.screen(assign, self._cache.manifest(assign))

    def fetch_data(self) -> Path | Arrays:
        """Return the data for one session."""
        if callable(self._source) and self._data and isinstance(self._data[1].source, Arrays):
            self.close_data()  # free the copy of the function's last arrays before making the next
        return fetch(self._source)

    def split_data(
        self, source: Path | Arrays, assign: Assign, manifest: Manifest, checkpoint: Callable[[], None]
    ) -> tuple[Examples, Examples | None]:
        """Return the rows to train on and the rows to score, both subject to the row floor.

        Too few to train on raise `DeclinedError`. Too few to score are left out, as their score would reveal them.
        """
        if callable(self._source) and not assign.only_scores:  # `screen` could not see this data
            self._check_source(source)
        stamp = fingerprint(source)
        try:
            if self._data is None or self._data[0] != stamp:
                self.close_data()
                start_s = time.thread_time()
                self._data = stamp, self._read_data(source, manifest, checkpoint)
                self._reading_s = max(self._reading_s, time.thread_time() - start_s)
                self._files.erase_removed(self._data[1], stamp)
            training, held_out = hold_out(self._data[1], assign.recipe.holdout, manifest.min_batch)
            if not assign.only_scores:
                row_floor.check_data(self._data[1], training, manifest, assign.recipe, self._min_rows)
        except DataError as error:
            self._files.erase_removed(None, stamp)
            self._failure = stamp, DataError(str(error))  # a copy, as its traceback would keep the data alive
            raise
        except row_floor.DeclinedError as error:
            self._failure = (stamp, _row_terms(assign)), error
            raise
        if held_out and not row_floor.has_rows(held_out, manifest, self._min_rows):
            warn_once(f"sending no score, as local.holdout holds out fewer rows than --min-rows ({self._min_rows})")
            return training, None
        return training, held_out

    def feed(
        self, manifest: Manifest, local: LocalConfig, checkpoint: Callable[[], None]
    ) -> AbstractContextManager[Feed]:
        """Open the caches of the data that `split_data` has loaded, for one session."""
        assert self._data
        return self._row_caches.feed(manifest, self._data[1], local, checkpoint)

    def close_data(self) -> None:
        if self._data:
            self._data[1].close()
        self._data = None

    def close(self) -> None:
        """Release the data and its tokens."""
        self.close_data()
        self._close_tokens()

    def unload(self) -> None:
        """Give the memory of the trainer, the data and their caches back to the system."""
        self.close()
        self._reading_s, self.used_s = 0.0, None
        self._row_caches.unload()
        self.trainers.unload()

    def _check_source(self, source: Source) -> None:
        """Raise if the data is surely too short or unreadable. Its owner may have deleted it, so its caches go too."""
        try:
            row_floor.check_source(source, self._min_rows)
        except (DataError, row_floor.DeclinedError):
            self._files.erase()
            raise

    def _read_data(self, source: Path | Arrays, manifest: Manifest, checkpoint: Callable[[], None]) -> Dataset:
        """Read the data. The tokens of texts are kept for the next reading, even if this one is cancelled."""
        scratch, memory_bytes = self._files.scratch, MAX_IN_MEMORY_BYTES if isinstance(source, Path) else math.inf
        scratch.mkdir(parents=True, exist_ok=True)
        if self._tokens is None or self._tokens[0] != memory_bytes:
            self._close_tokens()
            self._tokens = memory_bytes, TokenStore(memory_bytes, scratch)
        tokenizer = bundled_tokenizer(manifest, lambda name: self._cache.path(manifest.files[name]))
        try:
            return Dataset(source, manifest, scratch, memory_bytes, checkpoint, tokenizer, self._tokens[1])
        except (DataError, OSError):  # after a full disk, the store may hold half a text
            self._close_tokens()
            raise

    def _close_tokens(self) -> None:
        tokens, self._tokens = self._tokens, None
        if tokens:
            tokens[1].close()
