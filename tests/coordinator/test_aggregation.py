from dataclasses import replace

import numpy as np
import pytest

from fedwatt_coordinator.aggregation.model import GlobalModel
from fedwatt_coordinator.aggregation.pipeline import Pipeline
from fedwatt_coordinator.algorithms import Context, Update
from fedwatt_coordinator.algorithms.builtin.fednova import effective_steps
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.messages import LocalConfig
from tests.support.runs import scalar_manifest

UNBOUNDED = {"max_norm_ratio": 0, "max_weight_ratio": 0}
UPDATE = Update("s", "a", 10, None)


def model_of(local=None, **server):
    """One parameter, one variance and one counter."""
    weights = [np.array(1, np.float32), np.array(1, np.float32), np.array(0)]
    return made(Task("bundle", local=local or LocalConfig(), server=Server(**UNBOUNDED, **server)), weights)


def made(task, weights):
    parts = Parts(Context(task, scalar_manifest(len(weights))))
    model = GlobalModel(parts.context, weights, 0)
    model.parts = parts
    return model


def step(model, *sent, in_use=(0,)):
    """Each is (changes, keys of the update). Returns the weights."""
    updates = [
        replace(UPDATE, session=str(at), norms=(abs(each[0]), 0, 0), **keys) for at, (each, keys) in enumerate(sent)
    ]
    changes = [[np.array(c, w.dtype) for c, w in zip(each, model.weights, strict=True)] for each, _ in sent]
    model.advance(Pipeline(model.parts, model, updates, lambda session: changes[int(session)]).run().weights, in_use)
    return [array.item() for array in model.weights]


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ({"lr": 0.5}, [2.0, 1.5]),
        # m = 2, then 0.9 x 2 - 1 = 0.8
        ({"optimizer": "momentum"}, [3.0, 3.8]),
        # m = 0.2, 0.08; v = 0.04, 0.0496; 0.1 x 0.2 / 0.201 = 0.0995025; 0.1 x 0.08 / 0.2237106 = 0.0357605
        ({"optimizer": "adam", "lr": 0.1}, [1.0995025, 1.1352630]),
        # v = 0.04, then 0.04 + 0.01 = 0.05; 0.1 x 0.08 / 0.2246068 = 0.0356178
        ({"optimizer": "yogi", "lr": 0.1}, [1.0995025, 1.1351203]),
        # v = 2, then 2 - 0.5 = 1.5, as the square has fallen below it; 2 / 2.4142136; -1 / 2.2247449
        ({"optimizer": "yogi", "lr": 1, "beta1": 0, "beta2": 0.5, "tau": 1}, [1.8284271, 1.3789374]),
    ],
)
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_optimisers_match_hand_computed_values_and_leave_buffers_alone(mode, server, expected):
    model = model_of(mode=mode, **server)
    assert step(model, ([1, -0.5, 3], {}), ([3, 0, 5], {})) == pytest.approx([expected[0], 0.75, 4])
    assert step(model, ([-1, 0.25, 2], {})) == pytest.approx([expected[1], 1, 6])


@pytest.mark.parametrize("server", [{}, {"mode": "async", "weighting": "examples"}])
def test_weighting_by_examples(server):
    assert step(model_of(**server), ([4, 0, 0], {"examples": 30}), ([0, 0, 0], {}))[0] == 4


def test_fedbuff_damps_stale_updates_and_divides_by_their_number():
    model = model_of(mode="async")
    for _ in range(3):
        step(model, ([0, 0, 0], {}))
    assert step(model, ([4, 0, 0], {"staleness": 3}), ([1, 0, 0], {"examples": 99}))[0] == 1 + (4 / 2 + 1) / 2


def test_stale_updates_cannot_make_a_variance_negative():
    model = model_of(mode="async")
    for staleness in range(4):
        assert step(model, ([0, -0.9, 1], {"staleness": staleness}))[1:] == pytest.approx([0.1, staleness + 1])


def test_fednova_gives_each_device_its_share_whatever_its_steps():
    sent = ([20, 0, 0], {"steps": 20, "rows": 100, "examples": 100}), ([-2, 0, 0], {"steps": 2, "rows": 300})
    # tau = 0.25 x 20 + 0.75 x 2 = 6.5, and the mean change a step is 0.25 - 0.75.
    assert step(model_of(fednova=True), *sent)[0] == pytest.approx(1 + 6.5 * -0.5)


@pytest.mark.parametrize(("fast_change", "expected"), [(-100, 0), (-10, 5 * (1 - 10**-0.15) * (1 + 10**0.15) / 2)])
def test_automatic_steps_are_evened_out_only_as_far_as_updates_grow_with_them(fast_change, expected):
    weights = [np.array(0, np.float32)]
    model = made(Task("bundle", auto_steps=True, server=UNBOUNDED), weights)
    assert step(model, ([10], {"steps": 10}), ([fast_change], {"steps": 100})) == pytest.approx([expected], abs=1e-5)


def test_effective_steps_follow_momentum_and_the_proximal_pull():
    assert effective_steps(3, LocalConfig(momentum=0.5)) == pytest.approx(1 + 1.5 + 1.75)
    assert effective_steps(3, LocalConfig(lr=0.5, proximal_mu=0.2)) == pytest.approx(1 + 0.9 + 0.81)


def test_a_lying_device_cannot_make_a_variance_negative():
    assert step(model_of(), ([0, -5, 0], {}), ([0, 0.5, 0], {}))[1] == pytest.approx((0 + 1.5) / 2)


def test_buffers_can_be_left_out_by_themselves():
    assert step(model_of(), ([8, 8, 8], {"has_buffers": False})) == [9, 1, 0]


@pytest.mark.parametrize("aggregator", ["mean", "median"])
def test_buffers_that_are_left_out_do_not_dilute_the_others(aggregator):
    sent = ([0, 2, 4], {}), ([0, 800, 800], {"has_buffers": False})
    assert step(model_of(aggregator=aggregator), *sent) == [1, 3, 4]


def test_a_preview_bypasses_the_optimiser_and_changes_nothing():
    model, changes = model_of(optimizer="adam"), [np.array(2, np.float32), np.array(1, np.float32), np.array(3)]
    pipeline = Pipeline(model.parts, model, [UPDATE], lambda _: changes)
    assert [array.item() for array in pipeline.preview(pipeline._updates)] == [3, 2, 3]
    assert step(model, ([1, 0, 0], {})) == step(model_of(optimizer="adam"), ([1, 0, 0], {}))
