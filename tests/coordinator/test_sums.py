"""Versions from partial sums: the same weights however the updates are spread, and whichever of them are lost."""

import math
from contextlib import closing
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwatt_coordinator.aggregation import sums
from fedwatt_coordinator.aggregation.checks import measure_norms
from fedwatt_coordinator.aggregation.model import GlobalModel
from fedwatt_coordinator.aggregation.pipeline import NEGATIVE_VARIANCE, Pipeline
from fedwatt_coordinator.aggregation.uploads import FETCHING
from fedwatt_coordinator.algorithms import Context, Selector, ServerTransform, Update
from fedwatt_coordinator.algorithms.builtin.fedavg import WeightedMean
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.algorithms.state import save_state
from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.run.base import LOST_DETAIL
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.task import Task
from fedwatt_wire.blocks import BLOCK_VALUES
from fedwatt_wire.compression import encode
from fedwatt_wire.manifest import Tensor
from tests.support.fleet import rows_of
from tests.support.private_fleet import moved
from tests.support.sums import Holders, fixed_noise

PARAMETERS = [Tensor(f"w{at}", (), "float32", shape) for at, shape in enumerate([(30, 20), (), (0, 4)])]
BUFFERS = [
    Tensor("running_mean", (), "float32", (9,)),
    Tensor("running_var", (), "float32", (9,)),
    Tensor("num_batches_tracked", (), "int64", ()),
]
MANIFEST = SimpleNamespace(
    parameters=PARAMETERS,
    buffers=BUFFERS,
    weights=PARAMETERS + BUFFERS,
    scoring=None,
    target=PARAMETERS[1],
    has_perplexity=False,
)
SESSIONS = [f"s{number}" for number in range(7)]


class Clipping(ServerTransform):
    """Reads each delta, and counts its calls."""

    def apply(self, updates):
        self.state["calls"] = self.state.get("calls", 0) + 1
        return [each.with_delta({name: x.clip(-0.01, 0.01) for name, x in each.delta.items()}) for each in updates]


class Careless(WeightedMean):
    """Goes on after any error that it can catch."""

    def add(self, update):
        try:
            super().add(update)
        except Exception:
            return


class Curious(Selector):
    def select(self, candidates, count, rng):
        return []

    def observe(self, updates):
        for update in updates:
            self.state[update.device] = self.state.get(update.device, 0) + float(update.delta["w1"])


SUMMED = [
    {},
    {"optimizer": "adam"},
    {"fednova": True},
    {"mode": "async", "optimizer": "momentum"},
    {"mode": "async", "weighting": "examples", "fednova": True},
]
FETCHED = [
    {"aggregator": "median"},
    {"aggregator": "trimmed_mean", "mode": "async"},
    {"aggregator": Careless},
    {"transforms": [Clipping]},
    {"selector": Curious},
]


class Training:
    """A model whose rounds are drawn from a seed. One update in each is an outlier, and one has a negative variance."""

    def __init__(self, server, seed, folder, has_eval_data=False, auto_steps=False):
        self.rng, self.folder, self.has_eval_data = np.random.default_rng(seed), folder, has_eval_data
        self.parts = Parts(Context(Task("bundle", server=server, auto_steps=auto_steps), MANIFEST))
        weights = [np.asarray(self.rng.uniform(0.5, 1, each.shape), each.dtype) for each in MANIFEST.weights]
        self.model = GlobalModel(self.parts.context, weights, 0)

    def step(self, aggregators, doomed=(), patience=0, without=()):
        """Make a version through so many aggregators. Return the step, and keep those aggregators as `holders`."""
        rng, changes, updates = self.rng, {}, []
        for session in SESSIONS:
            size = 3 if session == "s2" else 0.01
            changes[session] = [np.asarray(rng.normal(0, size, each.shape), np.float32) for each in PARAMETERS]
            changes[session] += [*rng.normal(0, 0.3, (2, 9)).astype(np.float32), np.array(3)]
            if session == "s4":
                changes[session][-2][0] = -3
            examples, steps, staleness = rng.integers([1, 1, 0], [50, 9, self.model.version + 1]).tolist()
            norms = measure_norms(MANIFEST, changes[session])
            staleness = staleness if self.parts.policy.buffer_size else 0
            updates.append(Update(session, f"d{session}", examples, None, steps, 60, norms=norms, staleness=staleness))
        updates = [update for update in updates if update.session not in without]
        self.holders = holders = Holders(aggregators, MANIFEST, changes.get, self.folder, doomed, patience)
        where = (holders.read, holders) if aggregators else (changes.get,)
        pipeline = Pipeline(self.parts, self.model, updates, *where)
        if self.has_eval_data:
            self.parts.context.held_out_loss = lambda some: float(np.square(pipeline.preview(some)[0]).mean())
        step = pipeline.run()
        self.model.advance(step.weights, range(9))
        return step


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sums")


def assert_close(found, expected, atol=1e-6):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=0, atol=atol, strict=True)


def verdicts(step):
    return [(each.session, each.intervention, each.rejection) for each in (*step.counted, *step.rejected)]


@pytest.mark.parametrize("server", SUMMED + FETCHED, ids=str)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32), has_eval_data=st.booleans())
def test_any_number_of_aggregators_gives_the_same_weights(folder, server, seed, has_eval_data):
    alone, one, four = trainings = [Training(server, seed, folder, has_eval_data) for _ in range(3)]
    for _ in range(3):
        steps = [training.step(count) for training, count in zip(trainings, (0, 1, 4), strict=True)]
        assert_close(one.model.weights, alone.model.weights)
        assert_close(four.model.weights, one.model.weights, atol=0)
        assert verdicts(steps[0]) == verdicts(steps[1]) == verdicts(steps[2])
        assert len(set(four.holders.fetched)) == len(four.holders.fetched)
        assert bool(four.holders.fetched) == (server in FETCHED) == (FETCHING in four.parts.context.warnings)


def test_aggregators_find_outliers_and_negative_variances_without_the_coordinator_reading_any_update(folder):
    training = Training({}, 0, folder, has_eval_data=True)
    step = training.step(4)
    assert [update.session for update in step.rejected] == ["s2"]
    assert {update.session: update.intervention for update in step.counted}["s4"] == NEGATIVE_VARIANCE
    assert (len(training.holders.requests), training.holders.fetched) == (3, [])


def test_the_log_says_once_that_updates_are_fetched(folder, caplog):
    training = Training({"aggregator": "median"}, 0, folder)
    training.step(2), training.step(2)
    assert caplog.text.count(FETCHING) == 1


@settings(max_examples=20)
@given(
    server=st.sampled_from([each for each in SUMMED + FETCHED if "mode" not in each]),
    doomed=st.sets(st.sampled_from(SESSIONS), min_size=1, max_size=4),
    patience=st.integers(0, 5),
    has_eval_data=st.booleans(),
    auto_steps=st.booleans(),
)
def test_a_version_and_its_state_are_as_if_the_lost_updates_had_never_come(
    folder, server, doomed, patience, has_eval_data, auto_steps
):
    auto_steps = auto_steps and "fednova" not in server
    losing, spared = (Training(server, 1, folder, has_eval_data, auto_steps) for _ in range(2))
    for _ in range(2):
        step = losing.step(3, doomed, patience)
        lost = {update.session for update in step.lost}
        assert lost <= doomed
        assert patience or lost
        assert verdicts(step) == verdicts(spared.step(3, without=lost))
        assert_close(losing.model.weights, spared.model.weights, atol=0)
        (state, arrays), (spared_state, spared_arrays) = (save_state(each.parts.by_role) for each in (losing, spared))
        assert state == spared_state
        assert_close(arrays, spared_arrays, atol=0)


def test_a_loss_does_not_undo_what_the_selector_has_noted_meanwhile(folder):
    class Selecting(ServerTransform):
        def apply(self, updates):
            training.parts.selector.state["turn"] = training.parts.selector.state.get("turn", 0) + 1
            return updates

    training = Training({"transforms": [Selecting]}, 1, folder)
    assert training.step(3, {"s1"}).lost
    assert training.parts.selector.state["turn"] == 2


def test_under_fedbuff_a_lost_update_does_not_make_the_others_count_for_more(folder):
    training = Training({"mode": "async", "max_norm_ratio": 0}, 0, folder)
    training.step(2, doomed=SESSIONS[:5])
    assert [term.factor for term in training.holders.requests[0].terms] == pytest.approx([1 / 7] * 2)


def test_if_all_are_lost_nothing_changes(folder):
    training = Training({"optimizer": "adam"}, 0, folder)
    before = training.model.weights, save_state(training.parts.by_role)
    step = training.step(2, doomed=SESSIONS)
    assert (step.counted, len(step.lost)) == ([], 7)
    assert step.weights is before[0]
    assert save_state(training.parts.by_role) == before[1]


@pytest.mark.parametrize("encoding", ["none", "fp16", "int8"])
def test_files_of_several_blocks_add_up_to_the_exact_sum(tmp_path, encoding):
    manifest = SimpleNamespace(parameters=[Tensor("w", (), "float32", (2 * BLOCK_VALUES + 3,))], buffers=[])
    rng = np.random.default_rng(0)
    for session in SESSIONS:
        change = rng.normal(size=manifest.parameters[0].shape).astype(np.float32)
        (tmp_path / session).write_bytes(b"".join(encode(manifest, encoding, [change])))

    def read(session):
        return sums.read_upload(manifest, encoding, tmp_path / session, is_masked=False)

    request = sums.SumRequest(tuple(sums.Term(session, rng.uniform(-1, 1)) for session in SESSIONS))
    exact = sum(term.factor * next(read(term.session)).astype(float) for term in request.terms)
    for total in Holders(4, manifest, read, tmp_path).total(request), sums.add_up(request, manifest, read):
        np.testing.assert_allclose(total.parameters["w"], exact, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("counts", "mean"),
    [([100_000_001] * 6, 100_000_001), ([1, 2, 3, 4, 5, 6], 4), ([0, 0, 0, 1, 7, 7], 2), ([5, 11, 2, 13, 7, 1], 6)],
)
@pytest.mark.parametrize("aggregators", [0, 1, 4])
def test_a_counter_grows_by_the_exact_mean_with_a_half_rounded_to_even(folder, aggregators, counts, mean):
    training = Training({}, 0, folder)
    zeros = [np.zeros(each.shape, each.dtype) for each in MANIFEST.weights[:-1]]
    changes = {session: [*zeros, np.array(count)] for session, count in zip(SESSIONS, counts, strict=False)}
    updates = [Update(session, session, 1, None) for session in changes]
    holders = Holders(aggregators, MANIFEST, changes.get, folder) if aggregators else None
    step = Pipeline(training.parts, training.model, updates, changes.get, holders).run()
    assert step.weights[-1] - training.model.weights[-1] == mean


def test_masked_words_wrap_around(tmp_path):
    words = np.random.default_rng(0).integers(2**32, size=(len(SESSIONS), BLOCK_VALUES + 1), dtype=np.uint32)
    request = sums.SumRequest(tuple(map(sums.Term, SESSIONS)), words.shape[1])
    total = Holders(4, MANIFEST, lambda session: [words[SESSIONS.index(session)]], tmp_path).total(request)
    assert total.words.tolist() == (words.astype(np.int64).sum(0) % 2**32).tolist()


@pytest.mark.parametrize("is_partial", [False, True])
@pytest.mark.parametrize("fault", ["short", "long", math.nan, math.inf])
def test_an_answer_of_the_wrong_size_or_that_is_not_finite_is_refused(tmp_path, is_partial, fault):
    request, path = sums.SumRequest((sums.Term("s", 1.0),)), tmp_path / "answer"
    data = bytes(sums.sum_bytes(request, MANIFEST, is_partial=is_partial))
    if isinstance(fault, str):
        path.write_bytes(data[:-1] if fault == "short" else data + b"\0")
    else:
        value = np.array(fault, np.float64 if is_partial else np.float32).tobytes()
        path.write_bytes(value + data[len(value) :])

    def use():
        if is_partial:
            return sums.write_total(request, MANIFEST, tuple, (), tmp_path / "total", [path])
        return sums.read_total(request, MANIFEST, path)

    with pytest.raises(sums.InvalidSumError, match=r"bytes instead of|not finite") as raised:
        use()
    assert raised.value.path == path


def simulate(lab, monkeypatch, aggregators, doomed=(), **keys):
    """Simulate with the same noise each time, and with the updates on so many aggregators."""

    def aggregate(run, batch, read, versions_in_use):
        run.aggregators = Holders(aggregators, run.split.shared, read, lab.folder, doomed)
        return usual(run, batch, run.aggregators.read, versions_in_use)

    usual = SimulatedRun.aggregate
    with monkeypatch.context() as patch:
        patch.setattr("fedwatt_coordinator.privacy.noise.masks", fixed_noise())
        if aggregators:
            patch.setattr(SimulatedRun, "aggregate", aggregate)
        keys = {"local": {"steps": 1}, "stop": {"max_versions": 2, "deliver": False}, "eval_data": None} | keys
        lab.simulate(simulation={"devices": 6}, **keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"privacy": {"epsilon": 50}},
        {"privacy": {"epsilon": 50, "masking": True}},
        {"privacy": {"masking": True}, "server": {"mode": "async", "aggregation_goal": 3}},
        {"personal": {"local": ["4.bias"]}, "compression": {"upload": "int8"}},
    ],
    ids=str,
)
def test_whole_runs_give_the_same_weights(lab, monkeypatch, mlp_bundle, keys):
    changes = []
    for aggregators in 0, 1, 4:
        simulate(lab, monkeypatch, aggregators, **keys)
        changes.append(moved(lab.run, mlp_bundle))
    assert np.abs(changes[0]).max() > 1e-3
    assert_close(changes[1:], changes[:1] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("masking", [False, True])
@pytest.mark.parametrize(("lost", "first_round"), [(2, {"accepted": 4}), (3, {"too few": 3})])
def test_a_private_version_is_made_from_the_rest_only_if_they_are_enough(lab, monkeypatch, masking, lost, first_round):
    privacy = {"epsilon": 50, "masking": masking, "min_devices": 4, "max_participations": 2, "min_separation": 1}
    simulate(lab, monkeypatch, 2, [f"s-{number + 1}" for number in range(lost)], privacy=privacy)
    sessions = lab.sessions()
    endings = [(row["detail"] or row["outcome"]) for row in sessions[:6]]
    assert endings.count(LOST_DETAIL) == lost
    assert {key: sum(ending.startswith(key) for ending in endings) for key in first_round} == first_round
    # No device is backed off or charged, so all six are in the last version.
    assert [row["outcome"] for row in sessions[-6:]] == ["accepted"] * 6
    sizes = [row["updates"] for row in rows_of(lab.run, "SELECT updates FROM versions WHERE version")]
    assert sizes == [first_round.get("accepted", 6), 6]


@pytest.mark.slow
def test_the_noise_is_drawn_once_for_a_version_that_is_tried_twice(tmp_path, monkeypatch, mlp_bundle):
    server = {"mode": "async", "aggregation_goal": 4, "optimizer": "sgd", "lr": 1}
    task, weights = Task(str(mlp_bundle.folder), server=server, privacy={"epsilon": 50, "devices": 9}), []
    updates = tuple(Update(session, session, 0, None) for session in SESSIONS[:4])
    for sent in updates, updates[1:]:
        monkeypatch.setattr("fedwatt_coordinator.privacy.noise.masks", fixed_noise())
        with closing(ServedRun(task, tmp_path / f"run-{len(sent)}")) as run:
            run.protection.make_plan(9)
            ones = [np.ones_like(array) for array in run.model.weights]
            run.aggregators = Holders(2, run.split.shared, lambda _, ones=ones: ones, tmp_path, ["s0"])
            run.aggregate(events.Aggregate(sent), run.aggregators.read, ())
            weights.append(run.model.weights)
    assert_close(*weights, atol=0)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_lost_update_does_not_use_up_the_quota_of_a_green_schedule(mode):
    server = {"mode": mode, "concurrency": 2, "aggregation_goal": 2}
    task = Task("bundle", server=server, stop={"max_versions": 2}, schedule={}, carbon={"intensity": "series.csv"})
    parts = Parts(Context(task, MANIFEST))
    engine = Engine(parts.policy, parts.selector, Random(0), "s")
    for event in events.Committed(0, {}), events.Planned(4, True), *map(events.CheckedIn, "ab"), events.Tick(0):
        engine.handle(event, 0)
    for lease in list(engine.leases.values()):
        engine.handle(events.Delivered(Update(lease.session, lease.device, 1, None)), 1)
    engine.handle(events.Committed(1, {}, unused=("a",)), 1)
    assert [action.lease.device for action in engine.handle(events.Tick(0), 1)] == ["a"]
