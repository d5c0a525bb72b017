"""FedAvg's aggregation (McMahan et al., 2017): the weighted mean of the updates."""

import numpy as np

from fedwatt_coordinator.algorithms import Aggregator, Update
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.manifest import Array


class WeightedMean(Aggregator):
    """Keeps a running sum, so its memory does not depend on the number of updates.

    The sum is already the mean, because a version's `update.weight` values add up to 1.

    It sums in the deltas' own type, usually float32. That is exact enough, as deltas are small beside the weights.
    """

    def __init__(self) -> None:
        self._sums: dict[str, Array] = {}

    def add(self, update: Update) -> None:
        factor = update.weight * update.scale  # `update.delta` is `scale` times what `read_unscaled` yields
        for name, change in update.read_unscaled():
            if name not in self._sums:
                self._sums[name] = np.zeros(change.shape, np.result_type(change, np.float32))
            for total, values in zip(blocks_of(self._sums[name]), blocks_of(change), strict=True):
                np.add(total, np.multiply(values, factor, dtype=total.dtype), out=total)

    def result(self) -> dict[str, Array]:
        sums, self._sums = self._sums, {}
        return sums
