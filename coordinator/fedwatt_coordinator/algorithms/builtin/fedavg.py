"""FedAvg's aggregation (McMahan et al., 2017): the weighted mean of the updates."""

import numpy as np
from numpy.typing import DTypeLike

from fedwatt_coordinator.algorithms import Aggregator, Update
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.manifest import Array


def add_scaled(total: Array, change: Array, factor: float, product_type: DTypeLike) -> None:
    """Add `factor` times `change` to `total`, a block at a time. Each product is rounded to `product_type`."""
    for block, values in zip(blocks_of(total), blocks_of(change), strict=True):
        np.add(block, np.multiply(values, factor, dtype=product_type), out=block)


class WeightedMean(Aggregator):
    """Keeps a running sum, so its memory does not depend on the number of updates.

    The sum is already the mean, because a version's `update.weight` values add up to 1.

    It sums in the deltas' own type, usually float32. That is exact enough, as deltas are small beside the weights.

    Unless a transform has replaced a delta, the pipeline does not call it, but asks for the same sum where the updates
    lie. See `aggregation/sums.py`.
    """

    def __init__(self) -> None:
        self._sums: dict[str, Array] = {}

    def add(self, update: Update) -> None:
        factor = update.weight * update.scale  # `update.delta` is `scale` times what `read_unscaled` yields
        for name, change in update.read_unscaled():
            if name not in self._sums:
                self._sums[name] = np.zeros(change.shape, np.result_type(change, np.float32))
            add_scaled(self._sums[name], change, factor, self._sums[name].dtype)

    def result(self) -> dict[str, Array]:
        sums, self._sums = self._sums, {}
        return sums
