"""The files that hold what a device has computed from one dataset's rows, and the erasing of rows that are gone.

A cache of rows is called `KEY.VALUE_BYTES.DATASET.features` or `.pixels`, without `.DATASET` for the default one. With
the size of its values in its name, removed rows can be erased from it even if its model is no longer at hand.
"""

import hashlib
import math
import os
import re
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from fedwatt_agent.data import Dataset
from fedwatt_agent.data.images.photos import INDEX_FILE
from fedwatt_agent.data.row_store import RowStore
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.training.feed import flipped_key
from fedwatt_wire.messages import DEFAULT_DATASET

SCRATCH_FOLDER = "datasets"  # in the state folder, with a subfolder for each dataset but the default one
_NAME = re.compile(r"\w+(?:\.(?P<value_bytes>[0-9]+)(?:\.(?P<dataset>.+))?)?\.(?:features|pixels)")


def _row_caches(folder: Path) -> Iterator[tuple[Path, str, int]]:
    """Yield each cache of rows, with its dataset and the size of its values. That is 0 if an old name lacks it."""
    for path in list(folder.iterdir()):
        if parts := _NAME.fullmatch(path.name):
            yield path, parts["dataset"] or DEFAULT_DATASET, int(parts["value_bytes"] or 0)


def _retain(path: Path, value_bytes: int, keys: set[bytes]) -> None:
    """Erase all but `keys` from a store's file, and delete it if it is then empty. This does not count as using it."""
    status = path.stat()
    with closing(RowStore(path.open("r+b", buffering=0), value_bytes, math.inf)) as store:
        store.retain(keys)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if not path.stat().st_size:
        path.unlink()


def erase_other_datasets(cache: Path, state: Path, datasets: Collection[str]) -> None:
    """Delete what was computed from any dataset that the device no longer has."""
    for path, dataset, _ in _row_caches(cache):
        if dataset not in datasets:
            path.unlink()
    for folder in state.glob(f"{SCRATCH_FOLDER}/*"):
        if folder.name not in datasets:
            # The owner may keep data here too, so delete only the index, and the folder if it is then empty.
            with suppress(OSError):
                (folder / INDEX_FILE).unlink(missing_ok=True)
                folder.rmdir()


class RowFiles:
    """The files of one `dataset`, which all tasks on it share. `scratch` is the folder for reading it."""

    def __init__(self, cache: Path, state: Path, dataset: str) -> None:
        self._cache, self._dataset = cache, dataset
        self._named = () if dataset == DEFAULT_DATASET else (dataset,)
        self.scratch = state / SCRATCH_FOLDER / dataset if self._named else state
        self._stamp: object = None  # the fingerprint of the data when removed rows were last erased

    def path(self, kind: str, value_bytes: int, *facts: object) -> Path:
        """Return the path of a cache, which changes with any of the `facts` that decide its content."""
        key = hashlib.sha256(repr((*facts, *self._named)).encode()).hexdigest()
        return self._cache / ".".join([key, str(value_bytes), *self._named, kind])

    def erase_removed(self, data: Dataset | None, stamp: object) -> None:
        """If the data's fingerprint has changed to `stamp`, erase all but the rows of `data` from every task's files.

        None stands for data that could not be read, and erases everything.
        """
        if stamp != self._stamp:
            self.erase(keeping=data)
            self._stamp = None if isinstance(stamp, Arrays) else stamp  # which would keep an app's arrays in memory

    def erase(self, keeping: Dataset | None = None) -> None:
        """Erase the rows that are not in `keeping`. Without that, any thread may call this."""
        own = [(path, size) for path, dataset, size in _row_caches(self._cache) if dataset == self._dataset]
        keys = {*keeping.keys, *map(flipped_key, keeping.keys)} if own and keeping else set()
        for path, value_bytes in own:
            with suppress(FileNotFoundError):  # the agent's thread may have evicted it
                if keys and value_bytes:
                    _retain(path, value_bytes, keys)
                else:
                    path.unlink()
