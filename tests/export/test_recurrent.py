"""Recurrent layers, whose loops over time stay loops in the graph."""

from functools import partial
from itertools import product
from random import Random

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedwatt_agent.runtimes.onnx import session_with_constants
from fedwatt_coordinator.store.onnx_file import inference_graph
from fedwatt_export import ExportError, export
from fedwatt_export.to_onnx.convert import MAX_UNROLLED
from fedwatt_export.tracing.cost_model import count_operations, peak_bytes
from fedwatt_wire.messages import LocalConfig
from tests.export.test_free_length import CLASSES, EXAMPLE, WIDTH, WORDS, assert_steps_as_pytorch, masked_mean, texts
from tests.export.test_frozen import frozen_download_bytes
from tests.support.blocks import Fn
from tests.support.reference import assert_same_steps, eager_for, trainer_for
from tests.support.traced_steps import TracedStep

FEATURES, RUNTIMES = 3, ["onnx", "executorch"]
KINDS = "LSTM", "GRU", "tanh", "relu", "projected"


def random_rnn(rng, kind):
    layers = rng.choice([1, 2])
    settings = {
        "num_layers": layers,
        "bias": rng.random() < 0.7,
        "batch_first": rng.random() < 0.5,
        "bidirectional": rng.random() < 0.5,
        "dropout": rng.choice([0, 0.3]) if layers > 1 else 0,
    }
    width = rng.choice([3, 4, 7])
    if kind in ("tanh", "relu"):
        return nn.RNN(FEATURES, width, nonlinearity=kind, **settings)
    if kind == "projected":
        return nn.LSTM(FEATURES, width, proj_size=2, **settings)
    return getattr(nn, kind)(FEATURES, width, **settings)


class Reader(nn.Module):
    """Runs a random layer from a learned state or from zeros, and scores its outputs, its final state or both."""

    def __init__(self, rng, kind):
        super().__init__()
        self.before, self.rnn = nn.Linear(FEATURES, FEATURES), random_rnn(rng, kind)
        self.reads = rng.choice([slice(None), slice(1), slice(1, None)])
        widths = [self.rnn.proj_size or self.rnn.hidden_size, self.rnn.hidden_size][: 1 + (self.rnn.mode == "LSTM")]
        count = self.rnn.num_layers * (1 + self.rnn.bidirectional)
        self.initial = nn.ParameterList([torch.randn(count, 1, n) for n in widths] if rng.random() < 0.5 else [])

    def run(self, x, initial):
        """Return the outputs with the batch first, and the final state."""
        outputs, final = self.rnn(x if self.rnn.batch_first else x.transpose(0, 1), initial)
        return outputs if self.rnn.batch_first else outputs.transpose(0, 1), final

    def forward(self, x, *others):
        initial = tuple(part.expand(-1, len(x), -1) * x[:, 0, :1].cos() for part in self.initial)
        outputs, final = self.run(self.before(x), initial[0] if len(initial) == 1 else initial or None, *others)
        parts = [outputs, *(part.transpose(0, 1) for part in (final if isinstance(final, tuple) else [final]))]
        flat = torch.cat([part.flatten(1) for part in parts[self.reads]], 1)
        return flat @ torch.arange(flat.shape[1], dtype=flat.dtype).sin()


def rows(count, steps):
    return torch.randn(count, steps, FEATURES), torch.randn(count)


def last_output(x, rnn, head):
    return head(rnn(x)[0][:, -1]).squeeze(1)


def lstm_step(steps, width=16):
    model = Fn(last_output, nn.LSTM(FEATURES, width, batch_first=True), nn.Linear(width, 1))
    return TracedStep(model, rows(4, steps), functional.mse_loss)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_a_random_layer_matches_pytorch(seed):
    rng = Random(seed)
    torch.manual_seed(seed)
    steps = rng.choice([MAX_UNROLLED + 1, 40] if seed < len(KINDS) else [1, 2, 6])
    step = TracedStep(Reader(rng, KINDS[seed % len(KINDS)]), rows(4, steps), functional.mse_loss)
    for count in 1, 7:
        step.assert_same(rows(count, steps))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(KINDS)))
def test_a_random_layer_loops_on_executorch(tmp_path, seed):
    rng = Random(100 + seed)
    torch.manual_seed(seed)
    built, recipe = (Reader(rng, KINDS[seed]), rows(8, 40), functional.mse_loss), LocalConfig(lr=1e-4, momentum=0.5)
    bundle = export(*built[:2], tmp_path / "bundle", built[2], runtimes=["executorch"], max_batch=32).bundle
    assert bundle.manifest.files["train_sgd.pte"].size_bytes < 200_000
    assert_same_steps(trainer_for(bundle, recipe, "executorch"), eager_for(bundle, *built), bundle, built[1], recipe)


@pytest.mark.slow
def test_a_long_sequence_has_the_same_graph_and_costs_in_proportion():
    torch.manual_seed(0)
    short, long = lstm_step(50), lstm_step(1000)
    assert len(long.onnx) < 1.01 * len(short.onnx) < 20_000
    long.assert_same(rows(3, 1000))
    # The hidden weight is in three products, and the input weight in two. The gates add a fraction to that.
    products = 1000 * 2 * 4 * 16 * (3 * 16 + 2 * FEATURES)
    assert products < count_operations(long.graph.module).per_example < 1.25 * products
    # During the backward loop, a step holds seven saved values for each unit, and five gradients.
    held_bytes = 1000 * 12 * 16 * 4
    assert held_bytes <= peak_bytes(long.graph.module).per_example < 2 * held_bytes


@pytest.mark.slow
def test_a_saturated_gate_is_exact_before_a_logarithm():
    torch.manual_seed(0)
    lstm = nn.LSTM(FEATURES, 2, batch_first=True)
    lstm.bias_ih_l0.data[4:] = torch.tensor([5, 5, -20, -20])  # positive cells, and output gates of about 2e-9
    step = TracedStep(Fn(lambda x, lstm: lstm(x)[0].log().mean((1, 2)), lstm), rows(4, 20), functional.mse_loss)
    step.assert_same(rows(3, 20), tolerance=1e-2)


def test_a_layer_that_takes_the_rows_for_time_is_refused(tmp_path):
    with pytest.raises(ExportError, match=r"\(LSTM\).*loops over the batch.*batch_first"):
        export(Fn(last_output, nn.LSTM(FEATURES, 4), nn.Linear(4, 1)), rows(4, 6), tmp_path, functional.mse_loss)


@pytest.mark.slow
def test_a_recurrent_model_has_a_free_length_and_predicts_as_one_file(tmp_path):
    def forward(ids, words, gru, head):
        return head(masked_mean(gru(words(ids))[0], ids != 0))

    def loss_on(x, y, model):
        return functional.cross_entropy(model(x), y)

    torch.manual_seed(0)
    model = Fn(forward, nn.Embedding(WORDS, WIDTH), nn.GRU(WIDTH, 6, batch_first=True), nn.Linear(6, CLASSES))
    bundle = export(model, EXAMPLE, tmp_path / "bundle", max_length=300, runtimes=RUNTIMES).bundle
    assert bundle.manifest.max_length == 300
    x, y = texts([300, 1, 7], 300)
    for runtime, data in product(RUNTIMES, [(x[1:], y[1:]), (x, y), (x[2:], y[2:])]):
        assert_steps_as_pytorch(bundle, data, model, partial(loss_on, *data), runtime)

    graph, weights = inference_graph(bundle, bundle.initial_weights())
    graph.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.checker.check_model(graph, full_check=True)
    (scores,) = session_with_constants(graph.SerializeToString(), {}, 1, "cpu")[0].run(None, {"x": x.numpy()})
    np.testing.assert_allclose(scores, model(x).detach(), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_frozen_layer_is_cached_and_quantised(tmp_path, quantize):
    torch.manual_seed(0)
    lstm = nn.LSTM(FEATURES, 128, batch_first=True).requires_grad_(False)
    built = Fn(last_output, lstm, nn.Linear(128, 1)), rows(8, 30), functional.mse_loss
    bundle = export(*built[:2], tmp_path / "bundle", built[2], quantize=quantize).bundle
    assert [feature.shape for feature in bundle.manifest.prefix.features] == [(128,)]
    assert bundle.manifest.prefix.operations.per_example > 30 * 2 * lstm.weight_hh_l0.numel()
    if quantize:
        assert frozen_download_bytes(bundle) < 0.4 * lstm.weight_hh_l0.nbytes
    else:
        recipe = LocalConfig(lr=0.01)
        assert_same_steps(trainer_for(bundle, recipe), eager_for(bundle, *built), bundle, built[1], recipe)


def penalised(is_differentiated):
    """Return a model that adds the size of its input's gradient to its output."""

    @torch.enable_grad()
    def run(x, rnn):
        x = x.clone().requires_grad_()
        output = rnn(x)[0][:, -1]
        (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return output + 1e-3 * (gradient if is_differentiated else gradient.detach()).square().sum(1)

    return Fn(run, nn.GRU(FEATURES, FEATURES, batch_first=True))


def test_a_second_derivative_is_refused(tmp_path):
    example = torch.randn(4, 2, FEATURES), torch.randn(4, FEATURES)
    with pytest.raises(ExportError, match="second derivative of a recurrent layer"):
        export(penalised(True), example, tmp_path / "bundle", functional.mse_loss)
    TracedStep(penalised(False), example, functional.mse_loss).assert_same(example)
