"""Goes through a tensor a block at a time, as one tensor may be most of a model and a copy of it would be too large."""

import mmap
from collections.abc import Iterable, Iterator

import numpy as np

from fedwatt_wire.manifest import Array

BLOCK_VALUES = 2**16  # few enough for a block and what is computed from it to stay in the processor's cache
MAPPED_BLOCKS = 16  # how many blocks of a mapped file are read before their pages are given back


def blocks_of(array: Array) -> Iterable[Array]:
    """Return the values in row-major order, in flat blocks. They are views of the array, if it is contiguous.

    If the array is a read-only mapping of a file, the pages that were read are given back on the way. Otherwise the
    whole file would come to count as this process's memory. The array stays valid, and is read again if it is used.
    """
    flat = array.reshape(-1)
    return [flat] if 0 < flat.size <= BLOCK_VALUES else _slices(flat)  # a list is quicker, and most tensors are small


def _slices(flat: Array) -> Iterator[Array]:
    mapping = _read_only_mapping(flat)
    for count, start in enumerate(range(0, flat.size, BLOCK_VALUES), start=1):
        yield flat[start : start + BLOCK_VALUES]
        if mapping is not None and (count % MAPPED_BLOCKS == 0 or start + BLOCK_VALUES >= flat.size):
            mapping.madvise(mmap.MADV_DONTNEED)


def _read_only_mapping(array: Array) -> mmap.mmap | None:
    """Return the mapped file of which the array is a view, if any. One that can be written to may hold changes."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) and memoryview(owner).readonly else None
