"""Parts that a user writes, in simulations. tests/system/test_own_parts.py has them on real devices."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy.spatial.distance import cdist

from fedwatt import Task
from fedwatt_coordinator import algorithms
from fedwatt_coordinator.algorithms.builtin.fedavg import WeightedMean
from fedwatt_coordinator.algorithms.state import load_state, save_state
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.simulation import simulate
from fedwatt_coordinator.task.server import Server
from fedwatt_wire import FedwattError
from fedwatt_wire.tensor_bytes import pack
from tests.support.models import mlp
from tests.support.samples import blobs

EXAMPLES = Path(__file__).parents[2] / "examples/algorithms"


@pytest.fixture
def run(lab):
    """Simulates a task that is written in Python, and returns its report."""

    def simulated(out=None, **keys):
        lab.run = lab.folder / (out or f"run-{len(list(lab.folder.iterdir()))}")
        simulation = {"data": lab.folder / "train.npz", "devices": 6} | keys.pop("simulation", {})
        usual = {"bundle": lab.bundle, "eval_data": lab.folder / "test.npz", "stop": {"max_versions": 3}}
        simulate(Task(**usual | keys, simulation=simulation), lab.run, 1)
        return summarise(lab.run)

    return simulated


class Recorder(algorithms.ServerTransform):
    """Keeps each version's weights before it, its deltas and its aggregate."""

    def __init__(self):
        self.weights, self.deltas, self.aggregates = [], [], []

    def apply(self, updates):
        self.weights.append(dict(self.context.weights))
        self.deltas.append([update.delta for update in updates])
        return updates

    def apply_to_aggregate(self, delta):
        self.aggregates.append(delta)
        return delta


class Mean(algorithms.Aggregator):
    def __init__(self):
        self.updates = []

    def add(self, update):
        self.updates.append(update)

    def result(self):
        updates, self.updates = self.updates, []
        return {name: sum(each.weight * each.delta[name] for each in updates) for name in updates[0].delta}


def flat(tensors):
    return np.concatenate([np.ravel(tensors[name]) for name in sorted(tensors)])


def test_the_examples_are_short_and_use_only_the_front_door():
    for path in EXAMPLES.glob("*.py"):
        assert len(path.read_text().splitlines()) <= 40
        assert "fedwatt_" not in path.read_text()


def test_krum_matches_an_independent_calculation(run, lab):
    recorder = Recorder()
    run(server={"aggregator": f"{EXAMPLES}/krum.py:Krum", "transforms": [recorder]}, simulation={"alpha": 0.5})
    expected = flat(recorder.weights[0])
    for deltas in recorder.deltas:
        vectors = np.stack(list(map(flat, deltas)))
        distances = cdist(vectors, vectors, "sqeuclidean") + np.diag([np.inf] * 6)
        expected = expected + vectors[min(range(6), key=lambda row: sum(sorted(distances[row])[:3]))]
    np.testing.assert_allclose(flat(lab.weights()), expected, atol=1e-6)


def test_fedadagrad_matches_pytorchs_adagrad(run, lab):
    recorder = Recorder()
    run(server={"optimizer": f"{EXAMPLES}/fedadagrad.py:FedAdagrad", "lr": 0.02, "transforms": [recorder]})
    weights = torch.tensor(flat(recorder.weights[0]))
    optimizer = torch.optim.Adagrad([weights], lr=0.02, eps=1e-3)
    for delta in recorder.aggregates:
        weights.grad = -torch.tensor(flat(delta))
        optimizer.step()
    np.testing.assert_allclose(flat(lab.weights()), weights, atol=1e-6)


def test_a_metric_of_ones_own_matches_pytorch_and_stops_the_run(run, lab):
    x, y = blobs(700, 5)
    x, y = x[(y > 0) | (np.arange(700) < 40)], y[(y > 0) | (np.arange(700) < 40)]
    lab.data("test", x, y)
    stop = {"metric": "balanced_accuracy", "target": 0.7, "maximise": True}
    report = run(metrics=f"{EXAMPLES}/balanced_accuracy.py:BalancedAccuracy", stop=stop, local={"lr": 0.01})
    model, _ = mlp()
    model.load_state_dict(lab.weights())
    predicted = model(torch.tensor(x)).argmax(1).numpy()
    scores = [point["metrics"]["balanced_accuracy"] for point in report["curve"]]
    assert scores[-1] == pytest.approx(np.mean([np.mean(predicted[y == label] == label) for label in range(4)]))
    assert scores[-1] != report["metrics"]["accuracy"]
    assert max(scores[:-1]) < 0.7 <= scores[-1]
    assert report["stop_reason"] == "balanced_accuracy reached 0.7"


@pytest.mark.parametrize("server", [{}, {"mode": "async"}, {"fednova": True}])
def test_a_users_weighted_mean_equals_the_built_in_one_with_buffers_too(run, lab, awkward_bundle, server):
    keys = {"bundle": awkward_bundle.folder, "simulation": {"alpha": 1.0}, "stop": {"max_versions": 6}}
    run(server=server, **keys)
    built_in = flat(lab.weights())
    run(server=server | {"aggregator": Mean()}, **keys)
    np.testing.assert_allclose(flat(lab.weights()), built_in, atol=1e-5)


def test_the_outlier_check_does_not_feed_a_users_aggregator(run, lab):
    callers = []

    class Counting(Mean):
        def result(self):
            callers.append(self)
            return super().result()

    (lab.folder / "devices").mkdir()
    for number in range(5):
        lab.data(f"devices/d{number}", *blobs(50 if number else 1000, number))
    aggregator = Counting()
    run(server={"aggregator": aggregator}, simulation={"data": lab.folder / "devices", "devices": None})
    assert callers.count(aggregator) == 3 < len(callers)


def test_selection_weighting_and_a_round_policy(run, lab):
    class LeastUsed(algorithms.Selector):
        def select(self, candidates, count, rng):
            french = [name for name in candidates if self.context.devices[name].country == "FR"]
            return sorted(french, key=lambda name: self.state.get(name, 0))[:count]

        def observe(self, updates):
            self.state.update({update.device: self.state.get(update.device, 0) + 1 for update in updates})

    class Growing(algorithms.RoundPolicy):
        def vacancies(self, round, working, now_s):
            return self.context.version + 1 - len(round.started)

        def is_full(self, round):
            return len(round.updates) == self.context.version + 1

    class OnlyTheFirst(algorithms.Weighting):
        def weight(self, update):
            return update.device == "device-1"

    report = run(server={"selector": LeastUsed, "mode": Growing}, simulation={"countries": ["FR", "DE"]})
    assert [point["updates"] for point in report["curve"]] == [0, 1, 2, 3]
    assert Counter(row["device"] for row in lab.sessions()) == {"device-1": 2, "device-3": 2, "device-5": 2}
    recorder = Recorder()
    run(server={"weighting": OnlyTheFirst(), "transforms": [recorder]})
    np.testing.assert_array_equal(flat(recorder.aggregates[0]), flat(recorder.deltas[0][0]))


def test_server_transforms_scale_edit_and_reject(run, lab):
    class Mixed(algorithms.ServerTransform):
        def apply(self, updates):
            if self.context.version:
                return updates
            clipped, edited, replaced, rejected, *_ = updates
            for change in edited.delta.values():
                change[...] = 1
            return [
                clipped.scaled(0.01 / clipped.norm).with_note("it was clipped"),
                edited.scaled(2),
                replaced.with_delta({name: np.zeros(change.shape) for name, change in replaced.delta.items()}),
                rejected.rejected("not today"),
            ]

    recorder = Recorder()
    report = run(server={"transforms": [Mixed, recorder]}, stop={"max_versions": 1})
    clipped, edited, replaced = map(flat, recorder.deltas[0])
    assert (np.linalg.norm(clipped), set(edited), set(replaced)) == (pytest.approx(0.01, rel=1e-4), {2}, {0})
    assert [row["detail"] for row in lab.sessions("outcome = 'rejected'")] == ["not today", *["Mixed left it out"] * 2]
    assert [(row["device"], row["latest"]) for row in report["interventions"]] == [("device-1", "it was clipped")]


@pytest.mark.parametrize("keys", [{}, {"eval_data": None, "local": {"holdout": 0.2}}])
def test_callbacks_see_each_version_with_its_metrics_and_may_stop_the_run(run, keys):
    seen = []
    callbacks = [seen.append, lambda version: 7, lambda version: version.version == 2]
    report = run("out", callbacks=callbacks, stop={"max_versions": 5}, **keys)
    assert report["stop_reason"] == "a callback asked to stop"
    assert report["versions"] == 2 + bool(keys)
    assert [(each.version, each.metrics) for each in seen] == [(p["version"], p["metrics"]) for p in report["curve"]]
    assert run("out", stop={"max_versions": 5}, **keys)["versions"] == 5


def test_an_object_starts_each_run_afresh_and_its_arguments_name_the_simulation(run):
    @dataclass
    class Decaying(algorithms.ServerOptimizer):
        rate: float
        calls: list = field(default_factory=list)

        def step(self, name, delta):
            self.calls.append(name)
            self.state[name] = self.state.get(name, 1) * self.rate
            return self.state[name] * delta

    optimizer = Decaying(0.5)
    assert run("out", server={"optimizer": optimizer})["curve"] == run("out", server={"optimizer": optimizer})["curve"]
    assert len(optimizer.calls) == 2 * 3 * 6
    with pytest.raises(FedwattError, match="another simulation"):
        run("out", server={"optimizer": Decaying(0.9)})


RULES = """import fedwatt_coordinator.algorithms as fedwatt

class Raises(fedwatt.ServerOptimizer):
    def step(self, name, delta):
        return 1 / 0

class Infinite(fedwatt.ServerOptimizer):
    def step(self, name, delta):
        return delta + float("inf")

class Forgets(fedwatt.Aggregator):
    def add(self, update):
        pass

class Empty(Forgets):
    def result(self):
        pass

class Needs(Empty):
    def __init__(self, faulty):
        pass

class Unsaved(Raises):
    def step(self, name, delta):
        self.state["seen"] = {name} if self.context.version else None
        return delta

class Stranger(fedwatt.Selector):
    def select(self, candidates, count, rng):
        return ["nobody"]

class Writes(fedwatt.ServerTransform):
    def apply(self, updates):
        self.context.weights["0.bias"] += 1

class Keeps(fedwatt.ServerTransform):
    def apply(self, updates):
        self.first = getattr(self, "first", updates[0])
        return updates if self.first is updates[0] else [self.first.delta]

instance = Raises()

class Numbered(Raises):
    def step(self, name, delta):
        self.state["seen"] = {1: name}
        return delta
"""


@pytest.mark.parametrize(
    ("key", "name", "more", "message"),
    [
        ("optimizer", "Raises", {}, r"rules\.py, line 5: ZeroDivisionError"),
        ("optimizer", "Infinite", {}, "Infinite gave no finite array"),
        ("optimizer", "Unsaved", {}, "Unsaved: its state holds a set"),
        ("optimizer", "Numbered", {}, "its state has the key 1; keys must be text"),
        ("optimizer", "Raises", {"lr": 0.1}, "Raises cannot be made .*'lr'"),
        ("optimizer", "instance", {"lr": 0.1}, "server.lr has no effect"),
        ("aggregator", "Forgets", {}, "Forgets lacks the method result"),
        ("aggregator", "Empty", {}, "Empty gave no finite array of shape"),
        ("aggregator", "Needs", {}, "Needs cannot be made .*'faulty'"),
        ("aggregator", "Raises", {}, "must be a subclass of fedwatt.Aggregator"),
        ("aggregator", "Krum", {}, "defines no 'Krum'"),
        ("selector", "Stranger", {}, "server.selector chose .*nobody"),
        ("transforms", "Writes", {}, "line 34: .*read-only"),
        ("transforms", "Keeps", {}, "delta is gone"),
    ],
)
def test_a_mistake_in_a_part_is_explained(lab, key, name, more, message):
    (lab.folder / "rules.py").write_text(RULES)
    with pytest.raises(FedwattError, match=message):
        lab.simulate(server={key: f"rules.py:{name}"} | more, simulation={"devices": 3})


def test_a_simulation_that_can_make_no_version_says_why(run):
    class Nobody(algorithms.Selector):
        def select(self, candidates, count, rng):
            return []

    class Nothing(algorithms.ServerTransform):
        def apply(self, updates):
            return []

    assert "server.selector and server.mode started no device" in run(server={"selector": Nobody})["stop_reason"]
    assert run(server={"transforms": Nothing})["stop_reason"] == "no session succeeds: every update is rejected"


def test_a_changed_file_makes_another_simulation(lab):
    (path := lab.folder / "rules.py").write_text((EXAMPLES / "fedadagrad.py").read_text())
    lab.simulate("out", server={"optimizer": "rules.py:FedAdagrad"}, simulation={"devices": 3})
    path.write_text(path.read_text().replace("0.01", "0.02"))
    with pytest.raises(FedwattError, match="another simulation"):
        lab.simulate("out", server={"optimizer": "rules.py:FedAdagrad"}, simulation={"devices": 3})


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
ARRAYS = arrays(st.sampled_from(["f4", "f8", "i8", "?"]), array_shapes(min_dims=0, min_side=0, max_side=3))
STATES = st.recursive(LEAVES | ARRAYS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@given(st.dictionaries(st.text(), STATES, max_size=3))
def test_any_state_comes_back_as_it_was(tmp_path_factory, state):
    before, after, path = WeightedMean(), WeightedMean(), tmp_path_factory.getbasetemp() / "state.bin"
    before.state.update(state)
    after.state["stale"] = 1
    text, stored = save_state({"part": before})
    path.write_bytes(pack(stored))
    load_state({"part": after}, text, path)
    np.testing.assert_equal(after.state, state)


def test_python_and_the_file_give_the_same_task(tmp_path):
    (tmp_path / "task.toml").write_text(
        'bundle = "b"\n[local]\nsteps = "auto"\n[server]\nmode = "async"\nconcurrency = 4\n'
        '[carbon]\nserver_country = "DE"\n[simulation]\ndata = "d"\nstart = 2020-01-31'
    )
    assert Task.load(tmp_path / "task.toml") == Task(
        bundle=tmp_path / "b",
        local={"steps": "Auto"},
        server=Server(mode="Async", concurrency=np.int64(4)),
        carbon={"server_country": "Germany"},
        simulation={"data": tmp_path / "d", "start": "2020-01-31"},
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"server": {"aggregator": "krum"}}, "server.aggregator: must be 'mean' or"),
        ({"server": {"aggregator": 3}}, "server.aggregator: must be"),
        ({"local": {"lr": "fast"}}, "local.lr: must be a finite number"),
        ({"sever": {}}, "did you mean 'server'"),
        ({"max_versions": 3}, "it belongs under [stop]"),
        ({"stop": {"metric": "f1"}}, "stop.metric: must be 'accuracy'"),
        ({"stop": {"metric": "f1"}, "metrics": "m.py:F1"}, "maximise = true or false"),
    ],
)
def test_a_task_in_python_is_checked_like_a_file(keys, message):
    with pytest.raises(FedwattError, match=re.escape(message)):
        Task(bundle="b", **keys)
    with pytest.raises(FedwattError, match="aggregator: must be"):
        Server(aggregator="krum")
