"""The base of the built-in server optimisers, in which each value's step depends on no other value."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np

from fedwatt_coordinator.algorithms import ServerOptimizer
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.manifest import Array


class ElementwiseOptimizer(ServerOptimizer):
    """Steps a parameter a block at a time, so that it needs little memory beyond its state.

    The state of each parameter is a list of `moment_count` arrays in float64, which start at 0.
    """

    moment_count = 0

    @abstractmethod
    def step_block(self, delta: Array, *moments: Array) -> Array:
        """Return the step for a block of a delta, and update the same block of each moment in place.

        `delta` is a copy in float64, and may be overwritten. That is quicker than making a new array for each result.
        """

    def steps_in_blocks(self, name: str, delta: Array) -> Iterator[Array]:
        """Yield the step for each block of a parameter's `delta`, which is read no further ahead than that block."""
        stored = self.state.get(name) or [np.zeros(delta.shape) for _ in range(self.moment_count)]
        moments = [np.asarray(each, np.float64, "C") for each in stored]  # older runs hold numbers for a scalar
        if moments:
            self.state[name] = moments
        for values, *blocks in zip(blocks_of(delta), *map(blocks_of, moments), strict=True):
            yield self.step_block(values.astype(np.float64), *blocks)

    def step(self, name: str, delta: Array) -> Array:
        step = np.empty(delta.shape)
        for block, values in zip(blocks_of(step), self.steps_in_blocks(name, delta), strict=True):
            block[:] = values
        return step
