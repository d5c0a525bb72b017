"""Keeps what a device has computed from its rows between sessions: features, and decoded photos.

Each is a file beside the downloads, so it counts towards --max-disk-mb and outlives a restart. Data that an app gave in
memory never goes to disk, so its features stay in memory.
"""

import io
import logging
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from fedwatt_agent.data import Dataset
from fedwatt_agent.data.row_store import RowStore, open_private, store_bytes
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.runtimes.prefix import PrefixRunner
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.row_files import RowFiles
from fedwatt_agent.training.feed import FeatureCache, Feed, flipped_key, record_type
from fedwatt_agent.training.scoring import warn_once
from fedwatt_wire.manifest import PREFIX_GRAPH, Manifest
from fedwatt_wire.messages import LocalConfig

log = logging.getLogger(__name__)

MAX_IN_MEMORY_BYTES = 2**27  # of features


def _features_facts(manifest: Manifest) -> tuple[object, ...]:
    """Return the prefix, its weights and the preprocessing. Tasks that share those share a dataset's features."""
    assert manifest.prefix is not None
    weights = [manifest.frozen_hashes[index] for index in manifest.prefix.constants]
    return manifest.files[PREFIX_GRAPH].sha256, weights, manifest.images


class RowCaches:
    """Opens the stores of each session of one task, among its dataset's `files`. Use it on the training thread only.

    `computing_s` is the CPU time of the sessions that computed the features which are held only in memory.
    """

    def __init__(self, cache: Cache, runtimes: RuntimeSelection, files: RowFiles) -> None:
        self._cache, self._runtimes, self.files = cache, runtimes, files
        self._runner: PrefixRunner | None = None
        self._in_memory: RowStore | None = None
        self.computing_s = 0.0

    def unload(self) -> None:
        """Free the prefix and the features that are in memory."""
        self._runner, self._in_memory, self.computing_s = None, None, 0.0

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
            # Pictures are read once for their features, but in every pass if they are cropped or there is no prefix.
            if data.photos and (features is None or local.crop):
                pixels = self.files.path("pixels", data.photos.pixel_bytes, manifest.images)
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
        if self._runner is None:
            graph = self._cache.path(manifest.files[PREFIX_GRAPH])
            self._runner = PrefixRunner(graph, manifest, self._runtimes.threads)
        return self._runner

    def _feature_store(self, manifest: Manifest, data: Dataset, local: LocalConfig, stack: ExitStack) -> RowStore:
        value_bytes = record_type(manifest).itemsize
        keys = {*data.keys, *map(flipped_key, data.keys if local.flip else ())}
        if not isinstance(data.source, Arrays):
            path = self.files.path("features", value_bytes, *_features_facts(manifest))
            return self._on_disk(path, value_bytes, keys, stack)
        if self._in_memory is None:
            self._in_memory = RowStore(io.BytesIO(), value_bytes, MAX_IN_MEMORY_BYTES)
        self._in_memory.retain(keys)
        return self._in_memory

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
