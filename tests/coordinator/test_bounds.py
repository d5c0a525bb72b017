from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_coordinator.aggregation import robust
from fedwatt_coordinator.aggregation.bounds import Bounds
from fedwatt_coordinator.engine.events import Update
from fedwatt_coordinator.settings import Server, Task
from fedwatt_coordinator.simulation.training import Training
from fedwatt_wire.messages import Recipe, Score

WAITING = tuple("pqrstuvw")


def update(device, norm=0.1, examples=100, **more):
    return Update(f"s-{device}", device, examples, None, **{"steps": 4, "norms": (norm, 0, 0)} | more)


def bounded(*versions, others=(), **server):
    """The last version's updates, as they count."""
    bounds = Bounds(Task("bundle", server=Server(**server)))
    return [bounds.apply(updates, others, lambda: 5.0) for updates in versions][-1]


@given(st.lists(st.tuples(st.floats(0.05, 0.45), st.integers(1, 90)), min_size=1, max_size=12))
def test_unlike_but_honest_devices_are_not_touched(devices):
    updates = [update(f"d{n}", norm, 50 * size, steps=2 * size) for n, (norm, size) in enumerate(devices)]
    assert bounded(updates, others=WAITING) == updates


def test_more_steps_allow_a_longer_update():
    updates = [update("a"), update("b"), update("big", 5.0, 5000, steps=200)]
    assert bounded(updates) == updates


@pytest.mark.parametrize("honest", [1, 2, 9])
def test_a_long_update_is_left_out_and_a_vast_claim_counts_as_the_largest(honest):
    updates = [update(f"d{n}", examples=100 + n) for n in range(honest)]
    *rest, liar = bounded([*updates, update("liar", 100.0, 10**9, steps=10**9, score=Score(10, 10))])
    assert rest == updates
    assert (liar.examples, liar.steps, liar.is_left_out, liar.score) == (99 + honest, 4, True, None)
    assert "1,000 times" in liar.intervention


def test_quick_liars_get_no_majority_by_delivering_first_or_often():
    first = [update(name, 100.0) for name in "xyxyx"]
    assert all(each.is_left_out for each in bounded(first, others=WAITING, mode="async"))
    second = bounded(first, [*first[:4], update("a")], others=WAITING, mode="async")
    assert [each.is_left_out for each in second] == [True] * 4 + [False]


def test_long_updates_count_once_enough_devices_agree_or_nobody_else_comes():
    agreed = [update(name, 100.0) for name in "abcd"]
    assert bounded(agreed, others=WAITING) == agreed
    assert bounded(agreed[:1]) == agreed[:1]
    assert bounded(*[agreed[:1]] * 6, others=WAITING) == agreed[:1]


def test_a_device_that_sends_nothing_cannot_shrink_the_others():
    for norm in 0.0, 1e-9:
        updates = [update("a"), update("lazy", norm, 1)]
        assert bounded(updates) == updates


def test_an_update_of_a_size_that_was_once_usual_passes():
    late = [update("a", 1e-4), update("b", 1e-4), update("hard", 0.4)]
    assert bounded([update(name) for name in ("a", "b", "hard")], late) == late
    assert bounded([update("a"), update("b"), update("hard", 100.0)], late)[-1].is_left_out, "but not from a suspect"


def test_fednova_allows_less_for_a_session_that_it_will_magnify():
    updates = [update("a", steps=100), update("b", steps=100), update("short", 0.5, steps=2)]
    assert [bounded(updates, fednova=fednova)[-1].is_left_out for fednova in (False, True)] == [False, True]


def test_steep_but_small_updates_need_no_second_opinion():
    steep = [update("a", 2.0)]
    assert Bounds(Task("bundle", local=Recipe(lr=1e-5))).apply(steep, WAITING, lambda: 5.0) == steep


def test_statistics_and_scores_are_bounded_by_themselves():
    updates = [update(name, norms=(0.1, 1, 4), score=Score(20, 10)) for name in "abc"]
    *_, wild, boastful = bounded(
        [*updates, update("d", norms=(0.1, 1e3, 4)), replace(updates[0], device="e", score=Score(10**9, 10**9))]
    )
    assert (wild.has_buffers, wild.is_left_out, boastful.score, boastful.is_left_out) == (False, False, None, False)


def test_the_bounds_can_be_lifted():
    updates = [update("a"), update("b"), update("giant", 100.0, 10**9)]
    assert bounded(updates, max_norm_ratio=0, max_weight_ratio=0) == updates


@pytest.mark.parametrize("count", [1, 2, 5, 10, 21])
def test_the_median_and_trimmed_mean_match_numpy_and_scipy(count, monkeypatch, tmp_path):
    from scipy.stats import trim_mean

    monkeypatch.setattr(robust, "IN_MEMORY_BYTES", 256)
    rng, like = np.random.default_rng(count), [np.zeros((7, 9)), np.zeros(()), np.zeros(30)]
    stacks = [rng.normal(size=(count, *array.shape)).astype(np.float32) for array in like]

    def middle(**server):
        terms = ([(stack[n], 1.0) for stack in stacks] for n in range(count))
        return robust.middle(Server(**server), terms, like, tmp_path)

    share = {1: 0, 2: 0, 5: 0.2, 10: 0.1, 21: 3 / 21 + 1e-9}[count]
    for stack, median, trimmed in zip(
        stacks, middle(aggregator="median"), middle(aggregator="trimmed_mean"), strict=True
    ):
        np.testing.assert_allclose(median, np.median(stack, 0), atol=1e-6)
        np.testing.assert_allclose(trimmed, trim_mean(stack, share), atol=1e-6)


@pytest.mark.parametrize(
    "keys",
    [
        {"simulation": {"devices": 30, "alpha": 0.05}},
        {
            "simulation": {"devices": 30, "alpha": 0.1, "speed_spread": 10},
            "server": {"mode": "async", "aggregation_goal": 1},
        },
        {"simulation": {"devices": 10, "partition": "strong"}, "local": {"steps": 50, "lr": 0.05, "momentum": 0.9}},
        {"simulation": {"devices": 6, "alpha": 0.3, "speed_spread": 30}, "local": {"steps": "auto"}},
        {"simulation": {"devices": 20}, "local": {"steps": 2, "batch_size": 4, "lr": 0.2}},
    ],
)
def test_honest_runs_give_the_same_bytes_without_the_bounds(lab, keys):
    report = lab.simulate(stop={"max_versions": 40}, **keys)
    lifted = keys | {"server": keys.get("server", {}) | {"max_norm_ratio": 0, "max_weight_ratio": 0}}
    assert report["interventions"] == []
    assert report["curve"] == lab.simulate(stop={"max_versions": 40}, **lifted)["curve"]


@pytest.mark.parametrize("is_quick", [False, True])
@pytest.mark.parametrize(
    ("server", "factor"),
    [
        ({}, -1000),
        ({"aggregation_goal": 1}, 1000),
        ({"mode": "async"}, -1000),
        ({"mode": "async"}, 1000),
        ({"aggregator": "median", "max_norm_ratio": 0}, -1000),
        ({"aggregator": "trimmed_mean", "trim": 0.3, "mode": "async"}, -3),
    ],
)
def test_one_device_in_ten_cannot_wreck_the_model(lab, monkeypatch, server, factor, is_quick):
    simulation = {"devices": 10, "speed_spread": 1, "step_overhead_s": [0.1 if is_quick else 30] + [30] * 9}
    keys = {"stop": {"max_versions": 60}, "simulation": simulation, "server": server}
    clean, session = lab.simulate(**keys)["metrics"]["accuracy"], Training.session

    def lying(training, lease, *arguments):
        result = session(training, lease, *arguments)
        if lease.device == "device-1":
            result.delta = [factor * change for change in result.delta]
            result.norms = abs(factor) * result.norms[0], 0, 0
        return result

    monkeypatch.setattr(Training, "session", lying)
    report = lab.simulate(**keys)
    assert report["metrics"]["accuracy"] >= clean - 0.02 > 0.9
    assert {row["device"] for row in report["interventions"]} == (set() if "aggregator" in server else {"device-1"})
    if not server:
        assert (
            lab.simulate(**keys | {"server": {"max_norm_ratio": 0}, "stop": {"max_versions": 3}})["metrics"]["accuracy"]
            < 0.7
        )
