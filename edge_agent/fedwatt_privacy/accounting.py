"""The privacy accountant: it turns a run's noise and participation limits into epsilon.

With buffered linear Toeplitz (BLT) noise, a run publishes, in effect, `C x + g`. Here `x` has each version's sum, `g`
is independent Gaussian noise, and `C` is a lower-triangular Toeplitz matrix whose first column is `coefficients`. That
is one Gaussian mechanism, so it is mu-GDP (Gaussian differential privacy) with `mu = sensitivity / noise_multiplier`.
The squares of mu add up over runs.

It does without SciPy, as an agent keeps its owner's account with the same code.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedwatt_wire.manifest import Array
from fedwatt_wire.privacy import Mechanism

DEFAULT_DELTA = 1e-5
_ROUNDING = 1e-9  # so that a run of exactly a limit's epsilon fits on any processor
_MAX_DEVIATIONS = 30  # beyond this, the normal distribution's tail nears the smallest float


def coefficients(theta: Sequence[float], omega: Sequence[float], versions: int) -> Array:
    """Return c[0] = 1 and c[t] = sum(omega * theta ** (t - 1)), for this many versions."""
    powers = np.asarray(theta, float)[:, None] ** np.arange(versions - 1)
    return np.concatenate([[1.0], np.asarray(omega, float) @ powers])


def sensitivity(column: Array, max_participations: int, min_separation: int) -> float:
    """Return the most that one device can move `C x`, in units of the clipping norm. `column` is C's first.

    For a column that is non-negative and non-increasing, the worst case is a device that sends the same update as early
    and as often as it may (Kalinin and Lampert, 2024, theorem 2). So this is the norm of the column's shifted copies.
    """
    padded = np.concatenate([column, np.zeros(-len(column) % min_separation)])
    # Row i has the versions from i x min_separation on. Summing the rows so far adds one copy for each participation.
    sums = np.cumsum(padded.reshape(-1, min_separation), axis=0)
    sums[max_participations:] -= sums[:-max_participations].copy()
    return float(np.linalg.norm(sums.ravel()[: len(column)]))


@functools.lru_cache(maxsize=16)
def mu_of(mechanism: Mechanism) -> float:
    """Return a run's mu, for one device's updates being replaced by zeros."""
    column = coefficients(mechanism.theta, mechanism.omega, mechanism.versions)
    return sensitivity(column, mechanism.max_participations, mechanism.min_separation) / mechanism.noise_multiplier


def delta_for(mu: float, epsilon: float) -> float:
    """Return the least delta for which a mu-GDP mechanism is (epsilon, delta)-DP (Balle and Wang, 2018)."""
    near, far = epsilon / mu - mu / 2, epsilon / mu + mu / 2
    # delta = tail(near) - exp(epsilon) x tail(far). As exp(epsilon) x density(far) = density(near), the second term can
    # be had without that exponential, which would overflow. Far out, a lower bound stands in for tail / density.
    ratio = _tail(far) / _density(far) if far < _MAX_DEVIATIONS else far / (far * far + 1)
    return _tail(near) - _density(near) * ratio


@functools.lru_cache(maxsize=1024)
def epsilon_for(mu: float, delta: float) -> float:
    """Return the least epsilon for which a mu-GDP mechanism is (epsilon, delta)-DP."""
    if mu == 0 or delta_for(mu, 0) <= delta:
        return 0.0
    return _threshold(lambda epsilon: delta_for(mu, epsilon) <= delta)[1]


def mu_for(epsilon: float, delta: float) -> float:
    """Return the largest mu at which a mechanism is still (epsilon, delta)-DP."""
    return _threshold(lambda mu: delta_for(mu, epsilon) > delta)[0]


def total_epsilon(mus: Iterable[float]) -> float:
    """Return the epsilon of runs with these mu together, at `DEFAULT_DELTA`."""
    return epsilon_for(math.hypot(*mus), DEFAULT_DELTA)


def is_within(epsilon: float, limit: float) -> bool:
    return epsilon <= limit * (1 + _ROUNDING)


def _tail(deviations: float) -> float:
    return math.erfc(deviations / math.sqrt(2)) / 2


def _density(deviations: float) -> float:
    return math.exp(-deviations * deviations / 2) / math.sqrt(2 * math.pi)


def _threshold(holds: Callable[[float], bool]) -> tuple[float, float]:
    """Bisect for the positive number from which on a condition `holds`. Return the floats just below and above it."""
    low, high = 0.0, 1.0
    while not holds(high):
        low, high = high, 2 * high
    while low < (middle := (low + high) / 2) < high:
        low, high = (low, middle) if holds(middle) else (middle, high)
    return low, high
