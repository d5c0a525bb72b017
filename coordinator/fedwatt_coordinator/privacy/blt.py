"""Fits the buffers of correlated noise to a run's length and participation limits.

The noise is buffered linear Toeplitz (BLT), after McMahan, Xu and Zhang (2024). The weights are a running sum of the
versions' steps, so what harms them is the running sum of the noise. Each version takes back part of the earlier noise,
which keeps that sum small, but raises the sensitivity. The fit minimises the product of the two.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, signal, special

from fedwatt_privacy.accounting import coefficients, sensitivity
from fedwatt_wire.manifest import Array

Buffers = tuple[tuple[float, ...], tuple[float, ...]]  # theta and omega
_DECIMALS = 6  # that are kept of the fitted values
_BOUND = 12.0  # on the logits that are fitted, so that no theta rounds to 0


def running_error(theta: Sequence[float], omega: Sequence[float], versions: int) -> float:
    """Return the root mean square of the noise's running sum over all versions, for fresh noise of deviation 1."""
    # As a filter, C is 1 + sum(omega x / (1 - theta x)). The noise is fresh noise through the inverse of that filter.
    denominator = np.atleast_1d(np.poly(theta))
    numerator = denominator.copy()
    for index, weight in enumerate(omega):
        numerator[1:] += weight * np.poly(np.delete(theta, index))
    response = signal.lfilter(denominator, numerator, np.ones(versions))  # of the running sum to one fresh value
    return math.sqrt(np.cumsum(response**2).mean())


def fit(versions: int, max_participations: int, min_separation: int) -> Buffers:
    """Return two buffers, as more gain nothing. Return none if they gain under 1%, as when all join every version."""

    def error(theta: Sequence[float], omega: Sequence[float]) -> float:
        reach = sensitivity(coefficients(theta, omega, versions), max_participations, min_separation)
        return reach * running_error(theta, omega, versions)

    def from_logits(logits: Array) -> Buffers:
        # The softmax has a third share, which is unused, so that the two omega add up to less than 1.
        return tuple(special.expit(logits[:2])), tuple(special.softmax([*logits[2:], 0])[:2])

    start = [0.0, math.log(min_separation + 1), -1.0, -1.0]  # one short memory, and one as long as the separation
    found = optimize.minimize(
        lambda logits: math.log(error(*from_logits(logits))), start, method="L-BFGS-B", bounds=[(-_BOUND, _BOUND)] * 4
    )
    theta, omega = (tuple(math.floor(x * 10**_DECIMALS) / 10**_DECIMALS for x in each) for each in from_logits(found.x))
    return (theta, omega) if error(theta, omega) < 0.99 * error((), ()) else ((), ())
