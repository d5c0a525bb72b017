import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from fedwatt_epos import EposError, Holarchy, Rss, read_folder, read_goal, solve
from fedwatt_epos.costs import named_cost

GOLDEN = Path(__file__).parent / "golden"
CASES = {name: case for name, case in json.loads((GOLDEN / "expected.json").read_text()).items() if "bug" not in name}


def gaussian(agents, plans=4, size=12, seed=0):
    return np.random.default_rng(seed).normal(size=(agents, plans, size))


def response_of(plans, picks):
    return sum(each[pick] for each, pick in zip(plans, picks, strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_reference_is_matched_at_every_iteration(name):
    case = CASES[name]
    agents = read_folder(GOLDEN / "plans")[: case["agents"]]
    solution = solve(
        [agent.values for agent in agents],
        cost=named_cost(case["global_cost_function"].lower(), read_goal(GOLDEN / "plans/goal.target")),
        local_costs=[agent.local_costs(case["local_cost"].lower()) for agent in agents],
        iterations=len(case["selected"]),
        **{key: case[key] for key in ("children", "alpha", "beta")},
    )
    assert solution.selections.tolist() == case["selected"]
    for ours, theirs in ("global_cost", "global_cost"), ("local_cost", "mean_local_cost"), ("unfairness", "unfairness"):
        np.testing.assert_allclose(getattr(solution, ours), case[theirs], rtol=1e-9)


def test_ten_agents_end_among_the_best_of_all_choices():
    ranks = []
    for seed in range(5):
        plans = gaussian(10, 4, 100, seed)
        plans -= plans.mean(2, keepdims=True)
        a, b = (np.array(list(map(sum, product(*half)))) for half in (plans[:5], plans[5:]))
        every = (np.square(a).sum(1)[:, None] + 2 * a @ b.T + np.square(b).sum(1)) / 100
        ranks.append((every < solve(plans, seed=seed).global_cost[-1] - 1e-9).mean())
    assert np.mean(ranks) < 0.001


@pytest.mark.parametrize("seed", range(60))
def test_on_any_tree_the_result_is_the_sum_of_the_picks_and_never_rises(seed):
    rng = np.random.default_rng(seed)
    count, children = rng.integers(1, 45), rng.choice([1, 2, 3, 5, 12, 100])
    plans = [rng.integers(-1, 2, (rng.integers(1, 6), 5)) * rng.choice([1, 0.37]) for _ in range(count)]
    holarchy = [
        None,
        *(Holarchy(scheme, rng.choice([None, 0]), 2) for scheme in ("initialization", "runtime", "termination")),
    ][seed % 4]
    cost = [None, Rss(np.arange(5), "min-max"), lambda x: np.abs(x).max()][seed % 3]
    weights = {"alpha": 0.2, "beta": 0.3} if seed % 5 == 0 else {}
    solution = solve(plans, cost=cost, children=children, seed=seed, iterations=6, holarchy=holarchy, **weights)
    for picks, response in zip(solution.selections, solution.responses, strict=True):
        np.testing.assert_allclose(response_of(plans, picks), response, atol=1e-9)
    assert (np.diff(solution.combined_cost) <= 1e-8).all()


def test_a_users_cost_equals_the_built_in_one():
    plans = [each[: 1 + at % 4] for at, each in enumerate(gaussian(30))]
    expected = solve(plans, children=3, iterations=8).selections
    for cost in np.var, lambda x: x.var(-1), lambda x: float(np.var(x)):
        np.testing.assert_array_equal(solve(plans, cost=cost, children=3, iterations=8).selections, expected)


def test_a_cost_that_only_seems_to_take_batches_and_a_forbidding_penalty():
    plans = gaussian(30)
    plans[:, 0] = 0
    solution = solve(plans, cost=lambda x: np.square(x - x.mean()).sum(-1), seed=np.int64(1))
    assert solution.global_cost[-1] == pytest.approx(12 * solution.response.var())
    plans[:, 3, 0] = 1000
    mild, harsh = (solve(plans, cost=lambda x, p=p: x.var(-1) + p * (x[..., 0] > 500)).selected for p in (1e3, 1e15))
    np.testing.assert_array_equal(mild, harsh)


@pytest.mark.parametrize("seed", range(10))
def test_priced_returns_the_best_state_that_it_saw(seed):
    plans = gaussian(40, seed=seed)
    solution = solve(plans, variant="priced", iterations=4 + seed, seed=seed)
    assert solution.global_cost[-1] == solution.global_cost.min()
    assert solution.global_cost[-1] == pytest.approx(response_of(plans, solution.selected).var())


def test_each_agent_has_its_own_weights_wherever_it_is_placed():
    is_selfish = np.arange(60) % 2
    for weights in {"beta": is_selfish}, {"lam": is_selfish}:
        picks = solve(gaussian(60), seed=3, **weights).selected
        assert picks[1::2].max() == 0 < picks[::2].mean()


def test_lambda_is_scaled_by_the_spread_of_the_costs():
    plans = [[[3, -3], [1, -1]]]  # variances 9 and 1, whose spread is 4: 9 (1 - l) against (1 - l) + 2 l
    assert [solve(plans, lam=lam).selected[0] for lam in (0.79, 0.81)] == [1, 0]


@pytest.mark.parametrize(("c", "levels"), [(2, 3), (3, 3), (5, 2)])
def test_messages_follow_equations_2_to_4(c, levels):
    def agents(j):
        return sum(c**i for i in range(j + 1))

    plans, tau = gaussian(agents(levels)), 5
    assert solve(plans, children=c, iterations=2).messages.tolist() == [2 * (agents(levels) - 1)] * 2
    runtime = solve(plans, children=c, iterations=2, holarchy=Holarchy("runtime"))
    assert runtime.messages[1] == 2 * tau * sum(c ** (levels - j) * (agents(j) - 1) for j in range(levels + 1))
    assert runtime.synchronised_messages[1] == 2 * tau * sum(agents(j) - 1 for j in range(levels + 1))
    if c == 2:
        assert (runtime.messages[1], runtime.synchronised_messages[1]) == (68 * tau, 44 * tau)
        assert solve(plans, iterations=2, holarchy=Holarchy("runtime", 1)).messages[1] == (8 + 12 + 28) * tau


@pytest.mark.parametrize(
    ("plans", "options", "message"),
    [
        ([], {}, "1 or more agents"),
        ([[[1, 2]], [[1, 2, 3]]], {}, "equally long"),
        ([[[1, np.nan]]], {}, "NaN"),
        ([[[1, 2]]], {"alpha": 0.6, "beta": 0.6}, "from 0 to 1"),
        ([[[1, 2]]], {"beta": [0, 0]}, "one an agent"),
        ([[[1, 2]]], {"cost": Rss([1, 2, 3])}, "the goal has 3 values"),
        ([[[1, 2]]], {"cost": lambda x: np.nan}, "NaN"),
        ([[[1, 2]]], {"local_costs": [[1, 2]]}, "one number for each plan"),
        ([[[1, 2]]], {"variant": "priced", "holarchy": Holarchy("runtime")}, "no prices"),
    ],
)
def test_a_mistake_is_explained(plans, options, message):
    with pytest.raises(EposError, match=message):
        solve(plans, **options)
