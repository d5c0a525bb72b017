"""The coordinate-wise trimmed mean (Yin et al., 2018), which a minority of devices cannot move far."""

import math
from tempfile import SpooledTemporaryFile

import numpy as np

from fedwatt_coordinator.algorithms import Aggregator, Update
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.manifest import Array

IN_MEMORY_BYTES = 2**24  # the size of a block to sort, and the size beyond which the temporary file goes to disk


class TrimmedMean(Aggregator):
    """Drops the lowest and the highest share `trim` of each coordinate's values, and averages the rest.

    It needs every update at once, so the updates wait in a temporary file and are sorted a block at a time.
    """

    is_robust = True

    def __init__(self, trim: float = 0.1) -> None:
        self.trim, self._count = trim, 0
        self._shapes: dict[str, tuple[int, ...]] = {}

    def add(self, update: Update) -> None:
        if not self._count:
            self._file = SpooledTemporaryFile(IN_MEMORY_BYTES, dir=self.context.scratch_folder)  # noqa: SIM115
        self._count += 1
        for name, change in update.read_unscaled():
            self._shapes[name] = change.shape
            # `scale` is the factor by which transforms, such as clipping, have multiplied the update.
            for values in blocks_of(change):
                self._file.write(np.multiply(values, update.scale, dtype=np.float32).tobytes())

    def result(self) -> dict[str, Array]:
        count, shapes, self._count, self._shapes = self._count, self._shapes, 0, {}
        sizes = [math.prod(shape) for shape in shapes.values()]
        means = np.empty(sum(sizes), np.float32)
        # The values to drop at each end. This rounds up, ignoring floating-point error, but leaves at least one value.
        dropped = min(math.ceil(self.trim * count - 1e-9), (count - 1) // 2)
        # The file has one flattened update after another, at 4 bytes a value. A block has a row for each of some
        # coordinates, and a column for each update.
        block_size = max(IN_MEMORY_BYTES // (4 * count), 1)
        for start in range(0, means.size, block_size):
            block = np.empty((min(block_size, means.size - start), count), np.float32)
            for column in range(count):
                self._file.seek(4 * (column * means.size + start))
                block[:, column] = np.frombuffer(self._file.read(4 * len(block)), np.float32)
            block.sort()  # each row by itself
            means[start : start + block_size] = block[:, dropped : count - dropped].mean(axis=1, dtype=np.float64)
        self._file.close()
        del self._file
        pieces = np.split(means, np.cumsum(sizes)[:-1])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}

    def for_buffers(self) -> Aggregator:
        return TrimmedMean(self.trim)
