"""An agent's two decisions. They take many agents at once: the solver gives a level of the tree, and a device itself.

For the variance they work out only how each option changes it, which ranks the options alike.
Every vector ends in two more numbers, the sum of the local costs and that of their squares.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedwatt_epos.costs import Array, CentredVariance, Cost, Variance
from fedwatt_epos.errors import EposError

MAX_EXHAUSTIVE_CHILDREN = 8
# Closer than this share of the scores is a tie, so that rounding never decides.
TIE = 1e-11
PRICE_MEMORY, PRICE_WEIGHT, PRICED_SHARE = 0.9, 0.1, 0.8


@dataclass(frozen=True)
class Weights:
    """Of unfairness, of local cost, and the paper's lambda: each a column with a row for every agent, or None for 0."""

    alpha: Array | None = None
    beta: Array | None = None
    lam: Array | None = None

    def __getitem__(self, agents: slice) -> "Weights":
        return Weights(*(None if column is None else column[agents] for column in (self.alpha, self.beta, self.lam)))

    def combined(self, cost: Array, sums: Array, count: Array | int, rows: Array | slice = slice(None)) -> Array:
        """J, from the global cost and the last two numbers of the total over `count` agents."""
        if self.alpha is None or self.beta is None:
            return cost
        alpha, beta, (mean, spread) = self.alpha[rows], self.beta[rows], local_moments(sums, count)
        return np.asarray((1 - alpha - beta) * cost + alpha * spread + beta * mean)


def local_moments(sums: Array, count: Array | int) -> tuple[Array, Array]:
    """The mean local cost, and the unfairness."""
    mean, square = sums[..., -2] / count, sums[..., -1] / count
    # Rounding leaves a trace where all are equal, which the root would magnify into a preference.
    return mean, np.sqrt(np.where(square - mean**2 > 1e-13 * square, square - mean**2, 0))


class Plans:
    """Several agents' plans, in one array."""

    def __init__(self, values: Array, counts: Array) -> None:
        self.values, self.counts = values, counts
        self.starts = np.cumsum(counts) - counts
        self.owners = np.repeat(np.arange(len(counts)), counts)
        self._variances: Array | None = None
        self._scales: Array | None = None
        self.is_even = bool((counts == counts[0]).all())

    @classmethod
    def of(cls, plans: Sequence[Array], local_costs: Sequence[Array]) -> "Plans":
        counts = np.array([len(each) for each in plans])
        values = np.empty((counts.sum(), plans[0].shape[1] + 2))
        np.concatenate(plans, out=values[:, :-2])
        values[:, -2] = np.concatenate(local_costs)
        values[:, -1] = np.square(values[:, -2])
        return cls(values, counts)

    def __getitem__(self, agents: slice) -> "Plans":
        counts, start = self.counts[agents], self.starts[agents][0]
        return Plans(self.values[start : start + counts.sum()], counts)

    def centre(self) -> Array:
        """Take each plan's mean out of it, and return the means."""
        means = self.values[:, :-2].mean(1)
        self.values[:, :-2] -= means[:, None]
        return np.asarray(means)

    def variances(self, cost: Variance) -> Array:
        if self._variances is None:
            centred = _centred(cost, self.values)
            self._variances = np.einsum("kd,kd->k", centred, centred) / centred.shape[1]
        return self._variances

    def scales(self, cost: Cost) -> Array:
        """For each agent, the size of a change in the variance that is more than rounding. Other costs show theirs."""
        if self._scales is None:
            totals = np.add.reduceat(self.variances(cost), self.starts) if isinstance(cost, Variance) else 0
            self._scales = totals / self.counts
        return self._scales

    def means(self, scores: Array) -> Array:
        """For each plan, the mean over its agent's."""
        return np.asarray((np.add.reduceat(scores, self.starts) / self.counts)[self.owners])


def luck(seed: int, sweep: int, agents: Array) -> Array:
    """Two numbers from 0 to below 1 for each agent, which it can work out by itself (SplitMix64)."""
    bits = (agents.astype(np.uint64) << np.uint64(24)) + np.uint64((seed * 0x9E3779B97F4A7C15 + sweep) % 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return np.stack([bits >> np.uint64(32), bits & np.uint64(2**32 - 1)]) / 2**32


def _lowest(scores: Array, chances: Array, scales: Array) -> Array:
    """In each row. Ties are broken at random: on sparse plans, always keeping the old state ends far worse."""
    scores = np.ascontiguousarray(scores.T)  # NumPy is slow along short rows
    least, most = scores.min(0), scores.max(0)
    # A forbidding penalty must not make the rest alike, so the largest score counts for little.
    is_tied = scores <= least + TIE * (np.abs(least) + np.minimum(np.abs(most), 1) + scales)
    if np.isnan(least).any():
        raise EposError("the cost is NaN for some response; make it a number for every one")
    if np.count_nonzero(is_tied) == len(least):
        return np.asarray(is_tied.argmax(0))
    tied = is_tied.cumsum(0)
    return np.asarray((tied <= chances * tied[-1]).sum(0))


def _centred(cost: Variance, vectors: Array) -> Array:
    """Without the local costs."""
    values = vectors[..., :-2]
    return values if isinstance(cost, CentredVariance) else values - values.mean(-1, keepdims=True)


@functools.cache
def _patterns(children: int) -> tuple[Array, Array]:
    """Each way to accept or reject, with the first child as the lowest bit; and each pair of children in it."""
    patterns = (np.arange(2**children)[:, None] >> np.arange(children) & 1).astype(float)
    return patterns, (patterns[:, :, None] * patterns[:, None]).reshape(len(patterns), -1)


def _judge_together(
    cost: Cost, weights: Weights, totals: Array, count: Array, changes: Array, chances: Array, scales: Array
) -> Array:
    (patterns, pairs), size = _patterns(changes.shape[1]), totals.shape[1] - 2
    if isinstance(cost, Variance):
        moves = _centred(cost, changes)
        linear, products = (
            np.einsum("mcd,md->mc", moves, _centred(cost, totals)),
            np.einsum("mad,mbd->mab", moves, moves),
        )
        costs = (2 * linear @ patterns.T + products.reshape(len(changes), -1) @ pairs.T) / size
    else:
        costs = cost(totals[:, None, :-2] + patterns @ changes[..., :-2])
    if weights.alpha is not None:
        sums = totals[:, None, -2:] + patterns @ changes[..., -2:]
        costs = weights.combined(costs.T, sums.transpose(1, 0, 2), count).T
    return np.asarray(patterns[_lowest(costs, chances, scales)], bool)


def judge(
    cost: Cost, weights: Weights, totals: Array, count: Array, changes: Array, chances: Array, scales: Array
) -> Array:
    """Which of its children's `changes` each agent accepts. Many children are judged a few at a time."""
    accepted: list[Array] = []
    for start in range(0, changes.shape[1], MAX_EXHAUSTIVE_CHILDREN):
        if accepted:
            totals = totals + (changes[:, start - MAX_EXHAUSTIVE_CHILDREN : start] * accepted[-1][..., None]).sum(1)
        group = changes[:, start : start + MAX_EXHAUSTIVE_CHILDREN]
        accepted.append(_judge_together(cost, weights, totals, count, group, chances, scales))
    return accepted[0] if len(accepted) == 1 else np.concatenate(accepted, 1)


def choose(cost: Cost, weights: Weights, others: Array, count: Array, plans: Plans, chances: Array) -> Array:
    """Each agent's best plan, given the total of the `others`."""
    values, owners, size = plans.values, plans.owners, others.shape[1] - 2
    if isinstance(cost, Variance):
        centred = _centred(cost, others)
        if plans.is_even:
            linear = (values.reshape(len(others), -1, size + 2)[..., :-2] @ centred[:, :, None]).ravel()
        else:
            linear = np.einsum("kd,kd->k", values[:, :-2], centred[owners])
        scores = linear * (2 / size) + plans.variances(cost)
    else:
        scores = cost(others[owners, :-2] + values[:, :-2])
    if weights.alpha is not None:
        scores = weights.combined(scores, others[owners, -2:] + values[:, -2:], count[owners], owners)
    if plans.is_even and weights.lam is None:
        return _lowest(scores.reshape(len(others), -1), chances, plans.scales(cost))
    places = np.arange(len(owners)) - plans.starts[owners]
    if weights.lam is not None:
        spread, lam = np.sqrt(plans.means(np.square(scores - plans.means(scores)))), weights.lam[owners]
        scores = (1 - lam) * scores + lam * places / plans.counts[owners] * spread
    table = np.full((len(others), plans.counts.max()), np.inf)
    table[owners, places] = scores
    return np.asarray(np.minimum(_lowest(table, chances, plans.scales(cost)), plans.counts - 1))


class Price:
    """The root's part in the priced variant. What stays high grows dearer, which leads out of local optima."""

    def __init__(self, iterations: int) -> None:
        self._iterations, self._memory = iterations, np.zeros(1)

    def added_to(self, total: Array, iteration: int) -> Array:
        """What to hand down for `iteration`, in place of the `total` of the one before."""
        self._memory = PRICE_MEMORY * self._memory + total[:-2]
        priced = total.copy()
        priced[:-2] += PRICE_WEIGHT * max(0, 1 - iteration / (PRICED_SHARE * self._iterations)) * self._memory
        return priced
