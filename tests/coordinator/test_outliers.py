import math
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_coordinator.aggregation.checks import RejectedError, check_offer
from fedwatt_coordinator.algorithms import Context, Update
from fedwatt_coordinator.algorithms.builtin import trimmed_mean
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.simulation.training import Training
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.messages import Offer, Score
from tests.support.runs import scalar_manifest
from tests.support.samples import blobs

LIFTED = {"max_norm_ratio": 0, "max_weight_ratio": 0}


def update(device, norm=0.1, examples=100, **more):
    return Update(f"s-{device}", device, examples, None, **{"steps": 4, "norms": (norm, 0, 0)} | more)


def parts_of(fleet_size=10, held_out_loss=None, **server):
    """The model's norm is 5."""
    task, weights = Task("bundle", server=Server(**server)), {"w": np.array(5, np.float32)}
    return Parts(Context(task, scalar_manifest(), 0, weights, {}, fleet_size, held_out_loss))


def guarded(*versions, fleet_size=10, held_out_loss=None, **server):
    """The last version's updates, as they count."""
    guard = parts_of(fleet_size, held_out_loss, **server).guards[0]
    return [guard.apply(updates) for updates in versions][-1]


def harmed_by(*devices, loss=2.0):
    return lambda updates: loss if any(each.device in devices for each in updates) else 1.0


USUAL = [update(name) for name in "abcde"]


@given(st.lists(st.tuples(st.floats(0.05, 0.45), st.integers(1, 90)), min_size=1, max_size=12))
def test_unlike_but_honest_devices_are_not_touched(devices):
    updates = [update(f"d{n}", norm, 50 * size, steps=2 * size) for n, (norm, size) in enumerate(devices)]
    assert guarded(updates) == updates


def test_without_held_out_data_a_norm_is_shrunk_and_a_claim_capped():
    *rest, large = guarded([*USUAL, update("large", 6.0, 10**6, score=Score(10**5, 10))])
    assert rest == USUAL
    assert (large.scale, large.examples, large.rejection) == (pytest.approx(1 / 16), 10_000, "")
    assert large.score == Score(10**5, 10)
    assert "40 times the usual, and was shrunk to 2.5 times (server.max_norm_ratio)" in large.intervention
    assert "1,000,000 examples counted as 10,000 (server.max_weight_ratio)" in large.intervention


@given(st.integers(1, 10**6), st.integers(0, 10**6))
def test_more_rows_never_count_for_less(rows, more):
    small, large = (guarded([*USUAL, update("x", examples=count)])[-1] for count in (rows, rows + more))
    assert small.examples <= large.examples


@pytest.mark.parametrize("outlier", [update("x", 3.3), update("x", examples=9800, steps=400)])
@pytest.mark.parametrize(("loss", "is_left_out"), [(0.5, False), (1.09, False), (1.11, True), (math.inf, True)])
def test_held_out_data_decides_on_an_outlier(outlier, loss, is_left_out):
    *rest, judged = guarded([*USUAL, outlier], held_out_loss=harmed_by("x", loss=loss))
    assert rest == USUAL
    assert bool(judged.rejection) == is_left_out
    assert ("server.max_" in judged.intervention) if is_left_out else judged == outlier


def test_a_negative_loss_has_the_same_tolerance():
    def loss(updates):
        return -0.95 if len(updates) > len(USUAL) else -1.0

    assert not guarded([*USUAL, update("x", 3.3)], held_out_loss=loss)[-1].rejection


@given(st.sets(st.sampled_from("vwxyz")))
def test_a_faulty_outlier_does_not_take_an_honest_one_with_it(faulty):
    updates = [*USUAL, update("f"), *(update(name, 5.0) for name in "vwxyz")]
    judged = guarded(updates, held_out_loss=harmed_by(*faulty))
    assert {each.device for each in judged if each.rejection} == faulty


@pytest.mark.parametrize(("factors", "counted"), [([1.03], 3), ([1.06, 1 / 1.06], 20), ([0.99], 20)])
def test_small_harm_adds_up_but_noise_does_not(factors, counted):
    guard, loss, kept = parts_of().guards[0], 1.0, 0
    for factor in islice(cycle(factors), 20):

        def held_out_loss(updates, loss=loss, factor=factor):
            return loss * (factor if len(updates) > len(USUAL) else 0.98 if updates else 1)

        guard.context.held_out_loss = held_out_loss
        if not guard.apply([*USUAL, update("x", examples=9800)])[-1].rejection:
            loss, kept = loss * factor, kept + 1
    assert kept == counted


def test_without_held_out_data_neither_converged_devices_nor_short_sessions_hold_back_another():
    converged = [update(name, 1e-4) for name in "abcde"]
    for updates in [*converged, update("new class", 1.0)], [*USUAL, update("large", 10.0, 10_000, steps=400)]:
        assert guarded(updates) == updates


def test_nothing_is_evaluated_without_an_outlier():
    assert guarded(USUAL, held_out_loss=lambda _: 1 / 0) == USUAL


def test_a_quick_liar_gets_no_majority_by_delivering_first_or_often():
    first = [replace(update("x", 100.0), session=f"s-{n}") for n in range(5)]
    assert all(each.rejection for each in guarded(first, held_out_loss=harmed_by("x"), mode="async"))
    second = guarded(first, [*first[:4], update("a")], mode="async")
    assert [each.scale for each in second] == pytest.approx([(1.5 / 100) ** 2] * 4 + [1])


def test_large_updates_count_if_they_are_usual_or_the_device_is_alone():
    agreed = [update(name, 100.0) for name in "abcd"]
    assert guarded(agreed) == agreed
    assert guarded(agreed[:2]) == agreed[:2]
    assert guarded(agreed[:1], fleet_size=1) == agreed[:1]


def test_a_device_that_sends_nothing_cannot_shrink_the_others():
    for norm in 0.0, 1e-9:
        updates = [update("a"), update("lazy", norm, 1)]
        assert guarded(updates) == updates


def test_fednova_allows_less_for_a_session_that_it_will_magnify():
    updates = [update("a", steps=100), update("b", steps=100), update("short", 0.5, steps=2)]
    assert [guarded(updates, fednova=fednova)[-1].scale < 1 for fednova in (False, True)] == [False, True]


@pytest.mark.parametrize("held_out_loss", [None, harmed_by()])
def test_buffers_are_bounded_by_themselves(held_out_loss):
    updates = [update(name, norms=(0.1, 1, 4)) for name in "abcd"]
    others = [update("x", norms=(0.1, 1e3, 4)), update("y", norms=(0.1, 1, 1e9))]
    others.append(update("z", norms=(0.1, 1, 400), steps=400))
    *_, wild, miscounting, busy = guarded([*updates, *others], held_out_loss=held_out_loss)
    assert (wild.has_buffers, wild.scale, miscounting.has_buffers, busy.has_buffers) == (False, 1, False, True)


@pytest.mark.parametrize("held_out_loss", [None, harmed_by("giant")])
def test_a_ratio_of_0_lifts_its_bound(held_out_loss):
    for giant, key in (update("giant", 100.0), "max_norm_ratio"), (update("giant", 0.1, 10**7), "max_weight_ratio"):
        assert guarded([*USUAL, giant], held_out_loss=held_out_loss)[-1] != giant
        assert guarded([*USUAL, giant], held_out_loss=held_out_loss, **{key: 0})[-1] == giant


@pytest.mark.parametrize(
    ("claims", "session_s", "flaw"),
    [
        ({"examples": 10**9, "steps": 10**9}, 1000, "the limit is 100,000,000"),
        ({"rows": 10**9}, 1000, "the limit is 100,000,000"),
        ({"score": Score(10**9)}, 1000, "the limit is 100,000,000"),
        ({"examples": 10**8, "steps": 10**7}, 1, "more steps than the time allows"),
        ({"examples": 10**6, "steps": 10**5}, 1, None),
    ],
)
def test_a_claim_that_no_device_could_meet_is_refused(mlp_bundle, claims, session_s, flaw):
    offer = Offer("s", mlp_bundle.manifest.files["weights.bin"], **{"examples": 10, "steps": 1} | claims)
    with pytest.raises(RejectedError, match=flaw) if flaw else nullcontext():
        checked = check_offer(mlp_bundle.manifest, "none", Lease("s", "a", 0, 0, 0, 1000), offer, session_s)
        assert checked.examples == offer.examples


@pytest.mark.parametrize("count", [1, 2, 5, 10, 21])
def test_the_median_and_trimmed_mean_match_numpy_and_scipy(count, monkeypatch, tmp_path):
    from scipy.stats import trim_mean

    monkeypatch.setattr(trimmed_mean, "IN_MEMORY_BYTES", 256)
    rng, like = np.random.default_rng(count), [np.zeros((7, 9)), np.zeros(()), np.zeros(30)]
    stacks = [rng.normal(size=(count, *array.shape)).astype(np.float32) for array in like]

    def middle(**server):
        aggregator = parts_of(**server).aggregator
        aggregator.context.scratch_folder = str(tmp_path)
        for n in range(count):
            aggregator.add(update("a", read_unscaled={str(at): stack[n] for at, stack in enumerate(stacks)}.items))
        return aggregator.result().values()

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
    ],
)
@pytest.mark.slow
def test_honest_runs_give_the_same_bytes_without_the_bounds(lab, keys):
    report = lab.simulate(stop={"max_versions": 40}, **keys)
    lifted = keys | {"server": keys.get("server", {}) | LIFTED}
    assert report["interventions"] == []
    assert report["curve"] == lab.simulate(stop={"max_versions": 40}, **lifted)["curve"]


@pytest.mark.slow
def test_noisy_honest_updates_are_seldom_left_out_and_cost_no_accuracy(lab):
    """Eight rows at a high rate can do real harm to a model that has converged, and the check then sees that."""
    keys = {"simulation": {"devices": 20}, "local": {"steps": 2, "batch_size": 4, "lr": 0.2}}
    report, lifted = (lab.simulate(stop={"max_versions": 40}, server=server, **keys) for server in ({}, LIFTED))
    assert sum(row["sessions"] for row in report["interventions"]) <= 0.01 * report["sessions"]["total"]
    assert report["metrics"]["accuracy"] >= lifted["metrics"]["accuracy"]
    assert report["metrics"]["loss"] <= 1.05 * lifted["metrics"]["loss"]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_one_device_with_most_of_the_data_counts_in_full(lab, mode, caplog):
    (lab.folder / "devices").mkdir()
    for number, rows in enumerate([5050] + [50] * 9):
        lab.data(f"devices/d{number}", *blobs(rows, number))
    keys = {"simulation": {"data": "devices"}, "stop": {"max_versions": 3}}
    server = {"mode": mode, "aggregation_goal": 10, "weighting": "examples"}
    assert lab.simulate(server=server, **keys)["curve"] == lab.simulate(server=server | LIFTED, **keys)["curve"]
    if mode == "sync":
        lab.simulate(eval_data=None, **keys)
        assert "d0: the examples that it claims make it 92% of a version" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("is_quick", [False, True])
@pytest.mark.parametrize(
    ("server", "factor"),
    [
        ({}, -1000),
        ({"aggregation_goal": 1}, 1000),
        ({"optimizer": "adam"}, -1000),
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
        return result

    monkeypatch.setattr(Training, "session", lying)
    report = lab.simulate(**keys)
    assert report["metrics"]["accuracy"] >= clean - 0.02 > 0.9
    assert {row["device"] for row in report["interventions"]} == (set() if "aggregator" in server else {"device-1"})
    if not server:
        unguarded = lab.simulate(**keys | {"server": {"max_norm_ratio": 0}, "stop": {"max_versions": 3}})
        assert unguarded["metrics"]["accuracy"] < 0.7
