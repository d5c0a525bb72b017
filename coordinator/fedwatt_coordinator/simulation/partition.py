"""Which device gets which row. Each function returns every row's owner, from 0."""

from collections.abc import Callable

import numpy as np

from fedwatt_wire.manifest import Array

MODERATE_HOME_SHARE = 0.8


def evenly(rows: int, devices: int, rng: np.random.Generator) -> Array:
    return rng.permutation(rows) % devices


def _by_label(labels: Array, weights: Callable[[int, int], Array], rng: np.random.Generator) -> Array:
    """Each label's rows go to the devices in proportion to `weights(label, labels)`."""
    owners, order = np.empty(len(labels), int), rng.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    groups = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    for label, rows in enumerate(groups):
        bounds = np.cumsum(weights(label, len(groups)))
        owners[rows] = np.searchsorted(bounds, (np.arange(len(rows)) + rng.random()) / len(rows) * bounds[-1], "right")
    return owners


def dirichlet(labels: Array, devices: int, alpha: float, rng: np.random.Generator) -> Array:
    return _by_label(labels, lambda *_: rng.dirichlet(np.full(devices, alpha)), rng)


def skewed(labels: Array, devices: int, home_share: float, rng: np.random.Generator) -> Array:
    """Each label has a home: one device, or several if there are more devices than labels."""

    def weights(label: int, count: int) -> Array:
        every = np.arange(devices)
        is_home = every == label * devices // count if devices <= count else every % count == label
        return np.where(is_home, home_share / is_home.sum(), (1 - home_share) / max((~is_home).sum(), 1))

    return _by_label(labels, weights, rng)


def topped_up(owners: Array, devices: int, least: int, rng: np.random.Generator) -> Array:
    """Give each device `least` rows, from those that others can spare."""
    sizes = np.bincount(owners, minlength=devices)
    needy = np.repeat(np.arange(devices), np.maximum(least - sizes, 0))
    ranks = np.arange(len(owners)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    spare = np.argsort(owners, kind="stable")[ranks >= least]
    owners[rng.choice(spare, len(needy), replace=False)] = needy
    return owners
