"""The convergence model: how many versions a setting needs, from the learning curves of pilots."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedwatt_coordinator.tuning.space import Setting
from fedwatt_wire.manifest import Array

# For the logarithms of batch size, steps, learning rate and concurrency, then for async and for int8.
# At a fixed learning rate the batch size hardly changes the versions, and steps count nearly as much as the rate.
_SLOPES = np.array([-0.1, -0.75, -0.6, -0.15, 0.5, 0.0])
_SLOPE_SPREADS = np.array([0.15, 0.25, 0.3, 0.2, 0.4, 0.05])
_REACHES = np.array([3.0, 2.5, 1.5, 2.0, 1.5, 10.0])
_BEND, _LEVEL, SCATTER = 0.5, 5.0, 0.15
_FLATTEST, _USUAL_DECAY = -0.1, -0.3


@dataclass(frozen=True)
class Curve:
    """The error after some versions, and the one wanted. An accuracy's error is what it lacks of 1."""

    versions: Sequence[int]
    errors: Sequence[float]
    wanted: float

    @property
    def least_error(self) -> float:
        return min(self.errors, default=math.inf)

    def crossing(self) -> float:
        """When a curve that met its target did so, in fractions of a version."""
        if len(self.errors) < 2 or not self.errors[-1] <= self.wanted < self.errors[-2]:
            return max(self.versions[-1] - 0.5, 0.5)
        share = (self.errors[-2] - self.wanted) / (self.errors[-2] - self.errors[-1])
        return self.versions[-2] + max(share, 0.1) * (self.versions[-1] - self.versions[-2])

    def shortfall(self) -> float:
        """How many times as long it must go on, if its least error keeps falling as a power of the version."""
        versions, errors = np.array(self.versions), np.minimum.accumulate(self.errors)
        if not len(versions) or not versions[-1] or min(self.wanted, errors[-1]) <= 0:
            return 1.0 if len(errors) and errors[-1] <= self.wanted else math.inf
        earlier = np.flatnonzero((versions > 0) & (versions <= versions[-1] / 2))
        decay = _USUAL_DECAY
        if len(earlier):
            decay = math.log(errors[-1] / errors[earlier[-1]]) / math.log(versions[-1] / versions[earlier[-1]])
        return math.exp(min(max(math.log(self.wanted / errors[-1]) / min(decay, _FLATTEST), 0), 50))


def _places(settings: Sequence[Setting]) -> Array:
    sizes = np.log([(each.batch_size, each.steps, each.lr, each.concurrency) for each in settings])
    return np.hstack([sizes, [(each.mode == "async", each.compression == "int8") for each in settings]])


class Convergence:
    """A Gaussian process for the logarithm of the versions needed: a power law in each setting, that may bend."""

    def __init__(self, settings: Sequence[Setting], versions: Sequence[float], doubts: Sequence[float]) -> None:
        """A doubt is the standard deviation of a logarithm that was extrapolated."""
        self._origin = _places(settings).mean(0)
        self._known = _places(settings) - self._origin
        noise = np.diag(SCATTER**2 + np.square(doubts))
        self._inverse = np.linalg.inv(self._covariance(self._known, self._known) + noise)
        self._weights = self._inverse @ (np.log(versions) - self._known @ _SLOPES)

    @staticmethod
    def _covariance(a: Array, b: Array) -> Array:
        apart = 5**0.5 * np.linalg.norm((a[:, None] - b) / _REACHES, axis=2)
        bends = _BEND**2 * (1 + apart + apart**2 / 3) * np.exp(-apart)  # Matern 5/2
        return np.asarray(_LEVEL**2 + (a * _SLOPE_SPREADS**2) @ b.T + bends)

    def log_versions(self, settings: Sequence[Setting]) -> tuple[Array, Array]:
        """The mean and the standard deviation for one more run of each setting."""
        places = _places(settings) - self._origin
        shared = self._covariance(places, self._known)
        prior = _LEVEL**2 + _BEND**2 + (np.square(places * _SLOPE_SPREADS)).sum(1)
        variance = np.maximum(prior - ((shared @ self._inverse) * shared).sum(1), 0)
        return places @ _SLOPES + shared @ self._weights, np.sqrt(variance + SCATTER**2)
