"""Losses and gradients far from the example's values, against PyTorch."""

import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_agent.data import Dataset
from fedwatt_agent.training.loop import DivergedError, train
from fedwatt_export.decompositions.normalisation import var_mean
from fedwatt_export.tracing.noise import ExplicitNoise
from fedwatt_wire.messages import LocalConfig
from tests.support.blocks import Fn
from tests.support.steps import SideBySide

LOGITS = [
    sign * size for size in (1e-6, 1e-3, 0.9, 1.1, 3, 6, 8.5, 10, 15, 17, 20, 40, 85, 110, 200) for sign in (-1, 1)
]
SATURATING = {
    "sigmoid": lambda z, y: F.binary_cross_entropy(z.sigmoid(), y),
    "two sigmoids": lambda z, y: F.binary_cross_entropy(z.sigmoid() * (z / 4).sigmoid(), y),
    "fixed mixture": lambda z, y: F.binary_cross_entropy(z.sigmoid() @ torch.full((1, 1), 0.5), y),
    "softmax": lambda z, y: F.binary_cross_entropy(torch.cat([z, 0 * z], 1).softmax(1)[:, :1], y),
    "tanh": lambda z, y: F.binary_cross_entropy((z.tanh() + 1) / 2, y),
    "focal": lambda z, y: -(y * (1 - z.sigmoid()) ** 2 * (z.sigmoid() + 1e-12).log()).mean(),
    "ratio": lambda z, y: (z.sigmoid() / (z.sigmoid() + (z - 1).sigmoid() + 1e-20)).mean(),
    "logits": F.binary_cross_entropy_with_logits,
    "softplus": lambda z, y: ((F.softplus(z) + 1e-30).log() + F.logsigmoid(z) + F.mish(z) + F.silu(z)).mean(),
}


def one_weight():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    "name", [name if name == "sigmoid" else pytest.param(name, marks=pytest.mark.slow) for name in SATURATING]
)
def test_a_saturated_output_has_pytorchs_loss_and_gradient(tmp_path, name):
    torch.manual_seed(0)
    example = torch.randn(16, 1), torch.randint(2, (16, 1)).float()
    steps = SideBySide(tmp_path, one_weight(), example, SATURATING[name])
    for logit in LOGITS:
        for label in 0.0, 1.0:
            steps.assert_same(torch.full((4, 1), float(logit)), torch.full((4, 1), label), rtol=2e-3)


@pytest.mark.slow
def test_gates_keep_the_runtimes_fast_kernels(exported):
    operators = [node.op_type for node in onnx.load(exported("next_word").folder / "train_sgd.onnx").graph.node]
    assert "Sigmoid" in operators
    assert "Reciprocal" not in operators


@pytest.mark.slow
def test_gates_before_a_normalisation_keep_them_too(tmp_path):
    model = nn.Sequential(nn.Linear(3, 8), nn.GLU(), nn.LayerNorm(4), nn.Linear(4, 3))
    bundle = SideBySide(tmp_path, model, (torch.randn(8, 3), torch.arange(8) % 3)).bundle
    assert "Sigmoid" in [node.op_type for node in onnx.load(bundle.folder / "train_sgd.onnx").graph.node]


INVERSES = {
    torch.acos: (-0.999, -0.5, 0, 1e-4, 0.71, 0.999),
    torch.asin: (-0.999, -0.5, 0, 1e-4, 0.71, 0.999),
    torch.atanh: (-0.999, -0.5, 0, 1e-4, 0.71, 0.999),
    torch.atan: (-1e6, -1, 0, 1e-4, 0.67, 30),
    torch.asinh: (-1e6, -1, 0, 1e-4, 0.67, 30),
    torch.acosh: (1.001, 1.1, 2, 5, 30, 1e6),
    lambda z: torch.atan2(z, z - 1) + torch.atan2(-z, z + 1): (-5, -1, -0.2, 0.3, 1, 4),
    lambda z: torch.hypot(z, z - 1): (-5, -1, 0, 0.3, 1, 4),
}


@pytest.mark.slow
def test_inverse_functions_match_over_their_domains(tmp_path):
    def loss(z, y):
        return sum((function(z[:, at, 0]) * y[:, at]).mean() for at, function in enumerate(INVERSES))

    usual = torch.tensor([[2.0 if function is torch.acosh else 0.3] for function in INVERSES])
    example = usual + 0.3 * torch.rand(8, len(INVERSES), 1), torch.rand(8, len(INVERSES))
    steps = SideBySide(tmp_path, one_weight(), example, loss)
    for at, values in enumerate(INVERSES.values()):
        for value in values:
            x = usual.clone()[None]
            x[0, at] = value
            steps.assert_same(x, torch.eye(len(INVERSES))[at : at + 1], atol=1e-6)


UNLABELLED_HEADS = {
    "smoothed": lambda o, y: F.cross_entropy(o, y, label_smoothing=0.1),
    "weighted": lambda o, y: F.cross_entropy(o, y, torch.tensor([1.0, 2, 3])),
    "nll": lambda o, y: F.nll_loss(o.log_softmax(1), y),
    "selected rows": lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0], label_smoothing=0.1),
    "selected numbers": lambda o, y: F.mse_loss(o[:, 0][y >= 0], y[y >= 0].float()),
    "selected bits": lambda o, y: F.binary_cross_entropy_with_logits(o[y >= 0, 0], (y[y >= 0] > 0).float()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNLABELLED_HEADS)
def test_a_head_without_labels_does_not_stop_the_other(tmp_path, name):
    torch.manual_seed(0)
    model = Fn(lambda x, body, a, b: (a(body(x).relu()), b(body(x).relu())), *(nn.Linear(3, 3) for _ in range(3)))
    x, y = torch.randn(16, 3), torch.randint(3, (16, 2))
    steps = SideBySide(
        tmp_path, model, (x, y), lambda o, y: F.cross_entropy(o[0], y[:, 0]) + UNLABELLED_HEADS[name](o[1], y[:, 1])
    )
    y[:, 1] = -100
    assert math.isnan(steps.pytorch(x, y)[0])
    for ours, expected in zip(steps.ours(x, y)[1], steps.pytorch(x, y)[1], strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5, equal_nan=False)

    def session(lr):
        manifest, weights = steps.bundle.manifest, steps.bundle.initial_weights()
        data = Dataset(tmp_path / "data.npz", manifest)
        return list(train(steps.trainer, manifest, data, weights, LocalConfig(lr=lr, steps=5), seed=0))[-1]

    np.savez(tmp_path / "data.npz", x=x, y=y)
    progress = session(lr=0.1)
    assert progress.steps == 5
    assert progress.loss is None or math.isfinite(progress.loss)
    with pytest.raises(DivergedError):
        session(lr=1e30)


def test_explicit_noise_draws_as_pytorch_does():
    with ExplicitNoise():
        drawn = torch.normal(torch.zeros(3, 1), torch.ones(3, 4))
        kept, _ = torch.native_dropout(torch.ones(50), 0.5, False)
    assert len(drawn.unique()) == 12
    assert kept.tolist() == [1] * 50


def test_a_variance_keeps_a_fractional_correction():
    x = torch.tensor([[0.0, 2.0], [1.0, 5.0]])
    torch.testing.assert_close(var_mean(x, [1], correction=0.5), torch.var_mean(x, 1, correction=0.5))
