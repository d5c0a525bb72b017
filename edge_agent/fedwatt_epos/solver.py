"""I-EPOS for a whole fleet in one process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from fedwatt_epos.costs import Array, CentredVariance, Cost, Variance, on_batches
from fedwatt_epos.errors import EposError
from fedwatt_epos.results import Solution, Variant
from fedwatt_epos.state import State
from fedwatt_epos.step import Plans, Price, Weights, local_moments
from fedwatt_epos.tree import Tree, placement

Scheme = Literal["initialization", "runtime", "termination"]
DEFAULT_ITERATIONS = 40
MAX_ITERATIONS = 100_000
MAX_MAGNITUDE = 1e100
MAX_FINAL_CLIMBS = 5


@dataclass(frozen=True)
class Holarchy:
    """With a `branch` of the root, from 0, the scale is partial. `tau` iterations run in each holon."""

    scheme: Scheme
    branch: int | None = None
    tau: int = 5


def _default_variant(cost: Cost, tree: Tree, values: int, iterations: int, *, is_weighted: bool) -> Variant:
    """Priced where `benchmarks/epos.py` found it to hold up."""
    is_large = tree.size >= 100 and values >= 50 and iterations >= 40 and 2 <= tree.children <= 5
    return "priced" if isinstance(cost, Variance) and is_large and not is_weighted else "classic"


def weights_of(alpha: ArrayLike, beta: ArrayLike, lam: ArrayLike, agents: Array) -> Weights:
    """For `agents`, from one value for all or one for each."""
    try:
        a, b, lambdas = (np.broadcast_to(np.asarray(each, float), len(agents))[agents] for each in (alpha, beta, lam))
    except ValueError:
        raise EposError(f"alpha, beta and lambda must each be one number, or {len(agents)}, one an agent") from None
    if not ((a >= 0) & (b >= 0) & (a + b <= 1 + 1e-12) & (lambdas >= 0) & (lambdas <= 1)).all():
        raise EposError("alpha, beta, their sum and lambda must each be from 0 to 1")
    if (a + b).any() and lambdas.any():
        raise EposError("lambda is the paper's way to weigh local costs, and alpha and beta another; keep one")
    return Weights(a, b) if (a + b).any() else Weights(lam=lambdas if lambdas.any() else None)


def checked_plans(plans: Sequence[ArrayLike], local_costs: Sequence[ArrayLike] | None, agents: Array) -> Plans:
    try:
        arrays = [np.asarray(plans[agent], float) for agent in agents]
        if not all(each.ndim == 2 and each.size and each.shape[1] == arrays[0].shape[1] for each in arrays):
            raise ValueError
    except (ValueError, TypeError):
        raise EposError(
            "each agent needs one or more plans, as rows of numbers, and all must be equally long"
        ) from None
    if local_costs is None:
        costs: list[Array] = [np.arange(len(each)) for each in arrays]
    else:
        costs = [np.asarray(local_costs[agent], float) for agent in agents] if len(local_costs) == len(agents) else []
    if [each.shape for each in costs] != [each.shape[:1] for each in arrays]:
        raise EposError("local_costs must have one number for each plan of each agent")
    joined = Plans.of(arrays, costs)
    if not -MAX_MAGNITUDE < joined.values.min() <= joined.values.max() < MAX_MAGNITUDE:
        raise EposError("a plan or local cost is NaN, infinite or absurdly large; mend it")
    return joined


def _check_holarchy(holarchy: Holarchy, tree: Tree, variant: Variant | None) -> None:
    if not isinstance(holarchy, Holarchy) or holarchy.scheme not in get_args(Scheme) or holarchy.tau < 1:
        raise EposError(f"give Holarchy(scheme) with one of {get_args(Scheme)}, and a tau of 1 or more")
    if holarchy.branch is not None and not 0 <= holarchy.branch < max(len(tree.children_of(0)), 1):
        raise EposError(f"the root has {len(tree.children_of(0))} branches; number them from 0")
    if variant == "priced":
        raise EposError("holons have no prices; use the classic variant with a holarchy")


def solve(
    plans: Sequence[ArrayLike],
    *,
    cost: Cost | None = None,
    iterations: int = DEFAULT_ITERATIONS,
    children: int = 2,
    seed: int | None = None,
    variant: Variant | None = None,
    local_costs: Sequence[ArrayLike] | None = None,
    alpha: ArrayLike = 0,
    beta: ArrayLike = 0,
    lam: ArrayLike = 0,
    holarchy: Holarchy | None = None,
) -> Solution:
    """`plans[i]` has a row for each plan of agent i. A plan's local cost is its index, unless `local_costs` are given.

    `cost` is by default the variance, and may be any function of a response. A `seed` shuffles the agents' places.
    """
    if not len(plans) or children < 1 or not 1 <= iterations <= MAX_ITERATIONS or (seed or 0) < 0:
        raise EposError(f"it needs 1 or more agents and children, 1 to {MAX_ITERATIONS:,} iterations and a seed from 0")
    if variant not in (None, *get_args(Variant)):
        raise EposError(f"variant must be one of {get_args(Variant)}, not {variant!r}")
    agents, tree = placement(len(plans), seed), Tree(len(plans), min(children, max(len(plans) - 1, 1)))
    joined, weights = checked_plans(plans, local_costs, agents), weights_of(alpha, beta, lam, agents)
    cost = on_batches(cost or Variance(), joined.values[0, :-2])
    if holarchy:
        _check_holarchy(holarchy, tree, variant)
    is_weighted = bool(holarchy) or weights.alpha is not None or weights.lam is not None
    variant = variant or _default_variant(cost, tree, joined.values.shape[1] - 2, iterations, is_weighted=is_weighted)
    means = joined.centre() if type(cost) is Variance else None
    cost = cost if means is None else CentredVariance()
    state, price, slots = (
        State(tree, agents, joined, cost, weights, int(seed or 0)),
        Price(iterations),
        np.argsort(agents),
    )
    picks, totals, costs, messages = list[Array](), list[Array](), list[float](), list[tuple[int, int]]()

    def note() -> None:
        picks.append(state.picks[slots].astype(np.int32))
        totals.append(total := state.sums[0].copy())
        costs.append(weights[:1].combined(cost(total[None, :-2]), total[None], len(agents)).item())
        messages.append((state.messages, state.synchronised_messages))

    for iteration in range(iterations):
        climbs = holarchy and (holarchy.scheme == "runtime" or (holarchy.scheme == "initialization" and not iteration))
        if not climbs or not iteration:
            state.iterate(priced=price.added_to(totals[-1], iteration) if variant == "priced" and iteration else None)
        if holarchy and climbs:
            state.climb(holarchy.branch, holarchy.tau)
        note()
    while holarchy and holarchy.scheme == "termination" and len(costs) < iterations + MAX_FINAL_CLIMBS:
        state.climb(holarchy.branch, holarchy.tau)
        note()
        if costs[-1] >= costs[-2]:
            break
    if variant == "priced" and costs[best := int(np.argmin(costs))] < costs[-1]:
        picks[-1], totals[-1], costs[-1] = picks[best], totals[best], costs[best]
    sums = np.array(totals)
    responses = sums[:, :-2]
    if means is not None:
        responses = responses + np.array([[means[joined.starts + each[agents]].sum()] for each in picks])
    counted = np.diff(messages, axis=0, prepend=0).T
    return Solution(
        variant,
        slots,
        np.array(picks),
        responses,
        cost(sums[:, :-2]),
        *local_moments(sums, len(agents)),
        np.array(costs),
        *counted,
    )
