"""Tensors of several blocks give the same bits as calculations on the whole tensor."""

from types import SimpleNamespace

import numpy as np
import pytest

from fedwatt_coordinator.aggregation.model import GlobalModel
from fedwatt_coordinator.aggregation.pipeline import Pipeline
from fedwatt_coordinator.algorithms import Context, ServerTransform, Update
from fedwatt_coordinator.algorithms.builtin.fedadam import FedAdam
from fedwatt_coordinator.algorithms.builtin.fedavg import WeightedMean
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.blocks import BLOCK_VALUES, MAPPED_BLOCKS, blocks_of
from fedwatt_wire.compression import encode, encode_in_pieces, view
from fedwatt_wire.files import blob_at, write_pieces
from fedwatt_wire.manifest import Tensor

SHAPES = (3, BLOCK_VALUES - 7), (), (0, 4), (BLOCK_VALUES,)
TENSORS = [Tensor(f"w{at}", (f"w{at}",), "float32", shape) for at, shape in enumerate(SHAPES)]
MANIFEST = SimpleNamespace(parameters=TENSORS, buffers=[], scoring=None, target=TENSORS[1], has_perplexity=False)


def drawn(seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape), np.float32) for shape in SHAPES]


def begun(**server):
    parts = Parts(Context(Task("bundle", server=Server(max_norm_ratio=0, **server)), MANIFEST))
    return parts, GlobalModel(parts.context, drawn(0), 0)


def add_version(parts, model, changes):
    model.advance(Pipeline(parts, model, [Update("s", "a", 1, None)], lambda _: changes).run().weights, ())


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def whole_step(optimizer, delta, first, second):
    """Return the step and both moments, with the default settings."""
    if optimizer == "sgd":
        return delta, 0, 0
    if optimizer == "momentum":
        return 0.9 * first + delta, 0.9 * first + delta, 0
    first, square = 0.9 * first + (1 - 0.9) * delta, delta * delta
    if optimizer == "adam":
        second = 0.99 * second + (1 - 0.99) * square
    else:
        second = second - (1 - 0.99) * square * np.sign(second - square)
    return 0.01 * first / (np.sqrt(second) + 1e-3), first, second


@pytest.mark.parametrize("aggregator", ["mean", "median"])
@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "yogi"])
def test_optimisers_give_the_bits_of_a_whole_step(optimizer, aggregator):
    parts, model = begun(optimizer=optimizer, aggregator=aggregator)
    expected, moments = drawn(0), [[0.0, 0.0] for _ in SHAPES]
    for version in 1, 2, 3:
        before, copies = model.weights, list(expected)
        add_version(parts, model, changes := drawn(version))
        for at, change in enumerate(changes):
            step, *moments[at] = whole_step(optimizer, change.astype(np.float64), *moments[at])
            expected[at] = np.asarray(expected[at] + step, np.float32)
        assert_same(model.weights, expected)
        assert_same(before, copies)
        assert_same(changes, drawn(version))


def test_the_moments_of_a_scalar_may_be_stored_as_plain_numbers():
    (parts, model), (older_parts, older_model) = begun(optimizer="adam"), begun(optimizer="adam")
    for version in 1, 2:
        add_version(parts, model, drawn(version))
        add_version(older_parts, older_model, drawn(version))
        older_parts.optimizer.state["w1"] = [moment.item() for moment in older_parts.optimizer.state["w1"]]
    assert_same(older_model.weights, model.weights)


def test_a_subclass_of_a_built_in_optimiser_gets_whole_tensors():
    class Watched(FedAdam):
        def step(self, name, delta):
            assert (delta.shape, delta.dtype) == (self.context.weights[name].shape, np.float64)
            self.state["calls"] = self.state.get("calls", 0) + 1
            return super().step(name, delta)

    runs = begun(optimizer=Watched()), begun(optimizer="adam")
    for parts, model in runs:
        add_version(parts, model, drawn(1))
    assert runs[0][0].optimizer.state["calls"] == len(SHAPES)
    assert_same(runs[0][1].weights, runs[1][1].weights)


@pytest.mark.parametrize("role", ["aggregator", "transforms"])
def test_an_aggregate_that_a_users_part_keeps_is_not_overwritten(role):
    kept = {}

    class KeepingMean(WeightedMean):
        def result(self):
            kept.update(super().result())
            return kept

    class KeepingTransform(ServerTransform):
        def apply_to_aggregate(self, delta):
            kept.update(delta)
            return kept

    add_version(*begun(**{role: KeepingMean() if role == "aggregator" else [KeepingTransform()]}), drawn(1))
    assert_same(kept.values(), drawn(1))


def test_a_step_that_fails_in_its_last_block_leaves_the_weights():
    parts, model = begun(optimizer="adam")
    add_version(parts, model, drawn(1))
    before = [array.copy() for array in model.weights]
    parts.optimizer.state["w0"][0][-1, -1] = np.nan
    with pytest.raises(FedwattError, match=r"FedAdam gave no finite array .* w0; the run stays"):
        add_version(parts, model, drawn(2))
    assert_same(model.weights, before)


@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_mapped_file_keeps_its_values_when_it_is_read_in_blocks(tmp_path, mode):
    values = np.arange((MAPPED_BLOCKS + 1) * BLOCK_VALUES + 5, dtype=np.float32)
    values.tofile(tmp_path / "values")
    mapped = np.memmap(tmp_path / "values", np.float32, mode)
    if mode == "c":  # the change is only in memory
        mapped[0] = values[0] = -1
    assert_same([np.concatenate(list(blocks_of(mapped))), np.array(mapped)], [values, values])


@pytest.mark.parametrize("encoding", ["none", "fp16", "int8"])
def test_weights_that_are_written_in_pieces_come_back(tmp_path, encoding):
    path, weights = tmp_path / "weights", drawn(0)
    assert write_pieces(path, encode_in_pieces(MANIFEST, encoding, weights)) == blob_at(path)
    assert path.read_bytes() == b"".join(encode(MANIFEST, encoding, weights))
    for found, sent in zip(view(MANIFEST, encoding, path), weights, strict=True):
        np.testing.assert_allclose(found, sent, rtol=0, atol={"none": 0, "fp16": 2e-3, "int8": 2e-2}[encoding])


def test_pieces_that_break_off_leave_the_old_file(tmp_path):
    def pieces():
        yield b"new"
        raise MemoryError

    (path := tmp_path / "weights").write_bytes(b"old")
    with pytest.raises(MemoryError):
        write_pieces(path, pieces())
    assert [(file, file.read_bytes()) for file in tmp_path.iterdir()] == [(path, b"old")]
