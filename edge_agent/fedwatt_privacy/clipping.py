"""Clips an update to an L2 norm, which bounds what one device can add to a version."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from fedwatt_wire.manifest import Array

BLOCK = 2**15  # values are worked on in blocks of this many, which stay in the processor's cache
# Clipping aims this far below the norm, so that float32's rounding here and in masking cannot carry an update over it.
_MARGIN = 1 - 1e-6


def blocks_of(arrays: Sequence[Array]) -> Iterator[Array]:
    """Yield all the arrays' values in order, in flat blocks."""
    for flat in map(np.ravel, arrays):
        yield from (flat[start : start + BLOCK] for start in range(0, flat.size, BLOCK))


def clip(changes: Sequence[Array], clip_norm: float) -> None:
    """Scale these arrays in place, so that their joint L2 norm is at most `clip_norm`. With NaN, they become zeros."""
    in_float64 = (block.astype(np.float64) for block in blocks_of(changes))
    norm = sum(float(block @ block) for block in in_float64) ** 0.5
    if not math.isfinite(norm):
        for change in changes:
            change[...] = 0
    elif norm > _MARGIN * clip_norm:
        factor = np.float64(_MARGIN * clip_norm / norm)  # after a near overflow, it would be too small for float32
        for change in changes:
            np.multiply(change, factor, out=change, dtype=np.float64, casting="same_kind")
