import math
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, linalg, stats

from fedwatt_coordinator.privacy import blt
from fedwatt_privacy.accounting import coefficients, delta_for, epsilon_for, mu_for, mu_of, sensitivity
from fedwatt_wire.privacy import Mechanism
from fedwatt_wire.schema import SchemaError

# From the PLD accountant of Google's dp-accounting: theta, omega, z, T, k, b, delta, the sensitivity and epsilon.
REFERENCE = [
    ((), (), 1, 1, 1, 1, 1e-5, 1.000000, 4.377178),
    ((), (), 7, 300, 12, 20, 1e-5, 3.464102, 1.970282),
    ((0.5,), (0.5,), 2, 4, 2, 2, 1e-5, 1.789728, 3.850770),
    ((0.9, 0.5), (0.3, 0.2), 10, 300, 12, 20, 1e-5, 4.867930, 1.934423),
    ((0.99, 0.8), (0.1, 0.3), 7, 2000, 6, 300, 1e-10, 3.553514, 3.149902),
]
buffers = st.lists(st.tuples(st.floats(0.01, 1), st.floats(0, 0.5)), max_size=2)


def strategy_matrix(theta, omega, versions):
    return np.tril(linalg.toeplitz(coefficients(theta, omega, versions)))


@pytest.mark.parametrize(("theta", "omega", "z", "versions", "k", "b", "delta", "reach", "epsilon"), REFERENCE)
def test_the_reference_values(theta, omega, z, versions, k, b, delta, reach, epsilon):
    mu = mu_of(Mechanism(z, versions, k, b, theta, omega))
    assert mu * z == pytest.approx(reach, abs=1e-6)
    assert epsilon_for(mu, delta) == pytest.approx(epsilon, abs=1e-6)


@given(buffers, st.integers(1, 9), st.integers(1, 4), st.integers(1, 4))
def test_no_allowed_pattern_of_participation_exceeds_the_sensitivity(pairs, versions, k, b):
    theta, omega = [each[0] for each in pairs], [each[1] for each in pairs]
    matrix = strategy_matrix(theta, omega, versions)
    patterns = [each for count in range(1, k + 1) for each in combinations(range(versions), count)]
    worst = max(np.linalg.norm(matrix[:, each].sum(1)) for each in patterns if (np.diff(each) >= b).all())
    assert sensitivity(matrix[:, 0], k, b) == pytest.approx(worst)


@pytest.mark.parametrize(("mu", "epsilon"), [(0.1, 0.3), (0.5, 2), (2, 8), (40, 900)])
def test_delta_is_the_area_by_which_one_density_exceeds_the_other(mu, epsilon):
    def excess(x):
        return stats.norm.pdf(x, mu) - math.exp(epsilon + stats.norm.logpdf(x))

    crossing = epsilon / mu + mu / 2
    assert delta_for(mu, epsilon) == pytest.approx(integrate.quad(excess, crossing, crossing + 20, epsabs=0)[0], 1e-4)


@given(st.floats(0.01, 1e9), st.floats(1e-30, 0.1))
def test_the_mu_for_an_epsilon_gives_that_epsilon(epsilon, delta):
    assert epsilon_for(mu_for(epsilon, delta), delta) == pytest.approx(epsilon, 1e-6)


@given(buffers, st.integers(1, 30))
def test_the_running_error_is_that_of_the_dense_matrices(pairs, versions):
    theta, omega = [each[0] for each in pairs], [each[1] for each in pairs]
    sums = np.cumsum(np.linalg.inv(strategy_matrix(theta, omega, versions)), axis=0)
    assert blt.running_error(theta, omega, versions) == pytest.approx(np.linalg.norm(sums) / versions**0.5)


@pytest.mark.parametrize(("limits", "gain"), [((300, 12, 20), 3.19), ((1000, 5, 100), 5.87), ((2000, 6, 300), 8.32)])
def test_fitted_buffers_cut_the_error_of_independent_noise(limits, gain):
    def error(theta, omega):
        versions, k, b = limits
        return sensitivity(coefficients(theta, omega, versions), k, b) * blt.running_error(theta, omega, versions)

    assert error((), ()) / error(*blt.fit(*limits)) > gain


def test_noise_stays_independent_if_every_device_joins_every_version():
    assert blt.fit(50, 50, 1) == ((), ())


@pytest.mark.parametrize(("theta", "omega"), [((0.5, 0.5), (0.6, 0.6)), ((0.5,), ())])
def test_buffers_for_which_the_accounting_would_not_hold_are_refused(theta, omega):
    with pytest.raises(SchemaError):
        Mechanism(1, 10, 2, 2, theta, omega)
