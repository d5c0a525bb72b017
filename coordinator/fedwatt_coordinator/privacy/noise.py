"""Draws the noise of differential privacy, for the coordinator or for a keeper."""

import numpy as np

from fedwatt_privacy import masks
from fedwatt_privacy.clipping import BLOCK
from fedwatt_wire.manifest import Array
from fedwatt_wire.privacy import Mechanism

_BITS = 52  # of each uniform value, so that a float64 holds it and the half that is added exactly


def _normal(stream: masks.Stream, count: int) -> Array:
    """Return standard normal values, by the inverse distribution function."""
    from scipy import special  # not at the top, as a run without privacy should not pay for loading it

    words = np.zeros(2 * count, np.uint32)
    stream.add_to(words)
    return np.asarray(special.ndtri(((words.view(np.uint64) >> np.uint64(64 - _BITS)) + 0.5) / 2**_BITS))


class CorrelatedNoise:
    """The noise of a run's versions, for `size` values, in units of the clipping norm.

    `buffers` has a row of decayed earlier noise for each of the mechanism's `theta`. They reveal that noise, so they
    must stay secret. Losing them costs only accuracy: starting again from zeros sets some entries of the mechanism's
    non-negative matrix to 0, which cannot raise the sensitivity.
    """

    def __init__(self, mechanism: Mechanism, size: int) -> None:
        self._mechanism, self.buffers = mechanism, np.zeros((len(mechanism.theta), size))

    def draw(self) -> Array:
        """Return the next version's noise, in float64.

        Its key comes fresh from the operating system, and is never stored: whoever could draw the same noise again
        could subtract it.
        """
        theta, omega = np.array(self._mechanism.theta)[:, None], np.array(self._mechanism.omega)
        stream, noise = masks.Stream(masks.new_seed()), np.empty(self.buffers.shape[1])
        for start in range(0, noise.size, BLOCK):
            block, buffers = noise[start : start + BLOCK], self.buffers[:, start : start + BLOCK]
            block[:] = self._mechanism.noise_multiplier * _normal(stream, block.size) - omega @ buffers
            buffers *= theta
            buffers += block
        return noise
