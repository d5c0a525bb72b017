"""Keeps what a device has computed from its rows between sessions: features, and decoded photos.

Each is a file beside the downloads, so it counts towards --max-disk-mb and outlives a restart. Data that an app gave in
memory never goes to disk, so its features stay in memory.

A file is called `NAME.VALUE_BYTES.features` or `.pixels`. With the size of its values in its name, what belongs to
removed rows can be erased from an earlier task's file too, whose model is no longer at hand.
"""

import hashlib
import io
import logging
import math
import os
import re
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from fedwatt_agent.data import Dataset
from fedwatt_agent.data.row_store import RowStore, open_private, store_bytes
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.runtimes.prefix import PrefixRunner
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.training.feed import FeatureCache, Feed, flipped_key, record_type
from fedwatt_agent.training.scoring import warn_once
from fedwatt_wire.manifest import PREFIX_GRAPH, Manifest
from fedwatt_wire.messages import LocalConfig

log = logging.getLogger(__name__)

MAX_IN_MEMORY_BYTES = 2**27  # of features
_SIZED_NAME = re.compile(r"\w+\.([0-9]+)\.\w+")


def _name(*facts: object) -> str:
    """Return a file name that changes with any of the `facts` that decide the file's content."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _features_name(manifest: Manifest) -> str:
    """Name the features by the prefix, its weights and the preprocessing. Tasks that share those share the features."""
    assert manifest.prefix is not None
    weights = [manifest.frozen_hashes[index] for index in manifest.prefix.constants]
    return _name(manifest.files[PREFIX_GRAPH].sha256, weights, manifest.images)


def _retain(path: Path, value_bytes: int, keys: set[bytes]) -> None:
    """Erase all but `keys` from a store's file, and delete it if it is then empty. This does not count as using it."""
    status = path.stat()
    with closing(RowStore(path.open("r+b", buffering=0), value_bytes, math.inf)) as store:
        store.retain(keys)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if not path.stat().st_size:
        path.unlink()


class RowCaches:
    """Opens the stores of each session. Use it on the training thread only.

    `computing_s` is the CPU time of the sessions that computed the features which are held only in memory.
    """

    def __init__(self, cache: Cache, runtimes: RuntimeSelection) -> None:
        self._cache, self._runtimes = cache, runtimes
        # Caches of one entry, as (key, value).
        self._runner: tuple[Manifest, PrefixRunner] | None = None
        self._in_memory: tuple[str, RowStore] | None = None
        self.computing_s = 0.0

    def unload(self) -> None:
        """Free the prefix and the features that are in memory."""
        self._runner, self._in_memory, self.computing_s = None, None, 0.0

    def erase_removed(self, data: Dataset | None) -> None:
        """Erase from every task's files what belongs to rows that are not in `data`.

        None stands for data that is gone or unusable, and erases everything. Any thread may give that.
        """
        paths = [*self._cache.folder.glob("*.features"), *self._cache.folder.glob("*.pixels")]
        keys = {*data.keys, *map(flipped_key, data.keys)} if paths and data else set()
        for path in paths:
            with suppress(FileNotFoundError):  # the agent's thread may have evicted it
                if keys and (sized := _SIZED_NAME.fullmatch(path.name)):
                    _retain(path, int(sized[1]), keys)
                else:
                    path.unlink()

    @contextmanager
    def feed(
        self, manifest: Manifest, data: Dataset, local: LocalConfig, checkpoint: Callable[[], None]
    ) -> Iterator[Feed]:
        """Give the feed of one session."""
        with ExitStack() as stack:
            features = None
            # The prefix needs ONNX Runtime. Without that, the whole model's graph runs.
            if manifest.prefix and self._runtimes.can_score():
                features = FeatureCache(
                    self._prefix_runner(manifest), self._feature_store(manifest, data, local, stack)
                )
            else:
                self.unload()
            # Pictures are read once for their features, but in every pass if they are cropped or there is no prefix.
            pixels = None
            if data.photos and (features is None or local.crop):
                pixels = self._cache.folder / f"{_name(manifest.images)}.{data.photos.pixel_bytes}.pixels"
            for path in set(self._cache.folder.glob("*.pixels")) - {pixels}:
                path.unlink(missing_ok=True)
            if data.photos and pixels:
                data.photos.pixel_store = self._on_disk(pixels, data.photos.pixel_bytes, set(data.keys), stack)
            start_s = time.thread_time()
            yield Feed(manifest, features, checkpoint)
            if features and features.computed_rows:
                if self._in_memory and not local.crop:
                    self.computing_s += time.thread_time() - start_s
                log.info("ran the frozen prefix on %d rows", features.computed_rows)
            elif features:
                features.runner.unload()

    def _prefix_runner(self, manifest: Manifest) -> PrefixRunner:
        if self._runner is None or self._runner[0] != manifest:
            graph = self._cache.path(manifest.files[PREFIX_GRAPH])
            self._runner = manifest, PrefixRunner(graph, manifest, self._runtimes.threads)
        return self._runner[1]

    def _feature_store(self, manifest: Manifest, data: Dataset, local: LocalConfig, stack: ExitStack) -> RowStore:
        name, value_bytes = _features_name(manifest), record_type(manifest).itemsize
        keys = {*data.keys, *map(flipped_key, data.keys if local.flip else ())}
        if not isinstance(data.source, Arrays):
            return self._on_disk(self._cache.folder / f"{name}.{value_bytes}.features", value_bytes, keys, stack)
        if self._in_memory is None or self._in_memory[0] != name:
            self._in_memory = name, RowStore(io.BytesIO(), value_bytes, MAX_IN_MEMORY_BYTES)
        self._in_memory[1].retain(keys)
        return self._in_memory[1]

    def _on_disk(self, path: Path, value_bytes: int, keys: set[bytes], stack: ExitStack) -> RowStore:
        """Open a store with room for as many of `keys` as the disk limit allows, until `stack` is closed."""

        def fits(count: int) -> bool:
            return self._cache.reserve(path, store_bytes(count, value_bytes))

        count = len(keys)
        if not fits(count):
            count = bisect_left(range(1, count), True, key=lambda fewer: not fits(fewer))
            fits(count)
            warn_once(f"only some rows' {path.suffix[1:]} fit on the disk, so sessions take longer; see --max-disk-mb")
        store = RowStore(open_private(path), value_bytes, store_bytes(count, value_bytes))
        stack.enter_context(closing(store)).retain(keys)
        return store
