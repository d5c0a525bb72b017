"""Export's check, and the tests' own, catch a wrong gradient in any one tensor and let rounding errors pass."""

import re

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import is_fake

from fedwatt_agent.runtimes import known_answer
from fedwatt_export import ExportError, export
from fedwatt_export.inspection.example import Example
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.verification.known_answers import RAISED_BIASES, find_known_answer
from fedwatt_export.verification.tolerance import MismatchError
from tests.support import zoo
from tests.support.blocks import Fn, classify
from tests.support.reference import FAULTS, RECIPES, WrongGradient, assert_same_steps, eager_for, trainer_for


class WrongInTheTrace(torch.autograd.Function):
    """The identity, whose gradient is multiplied by `factor` in the exported graph but not in PyTorch."""

    @staticmethod
    def forward(context, x, factor):
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.factor if is_fake(gradient) else 1), None


class FaintBranch(nn.Module):
    """The gradient of `gain` is about 1e-5 of the others."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.gain, self.head = factor, nn.Parameter(torch.ones(5)), nn.Linear(5, 5)

    def forward(self, x):
        return self.head(x) + 1e-5 * WrongInTheTrace.apply(self.gain, self.factor) * x


class Adapter(nn.Module):
    """As in LoRA, `down` gets no gradient until `up` has moved from zero."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.down, self.up = factor, nn.Parameter(torch.randn(5, 2)), nn.Parameter(torch.zeros(2, 5))

    def forward(self, x):
        return x + 0.01 * x @ WrongInTheTrace.apply(self.down, self.factor) @ self.up


@pytest.mark.slow
@pytest.mark.parametrize(("build", "name"), [(FaintBranch, "gain"), (Adapter, "down")])
def test_a_tiny_gradient_that_is_wrong_is_refused(tmp_path, build, name):
    torch.manual_seed(0)
    export(*classify(build(1), 5), tmp_path / "right")
    for factor in 0, 1.1, -1:
        with pytest.raises(ExportError, match=f"disagrees with PyTorch.*the update of {name} is off"):
            export(*classify(build(factor), 5), tmp_path / "wrong")


@pytest.mark.slow
def test_gradients_that_are_only_rounding_error_pass(tmp_path):
    """A bias before a BatchNorm has a true gradient of 0, and a shut gate's is below what the runtime resolves."""

    def gated(x, gate, norm, head):
        return head(norm(x).float() + torch.zeros(5) + x * (gate(x) - 20).sigmoid())

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.BatchNorm1d(5))
    model.append(Fn(gated, nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5)))
    bundle = export(*classify(model, 5), tmp_path / "bundle").bundle
    assert set(bundle.manifest.known_answers) == {"sgd", "momentum"}


@pytest.mark.slow
@pytest.mark.parametrize("scale", [10, 14, 18, 30])
def test_a_model_that_already_fits_its_example_passes(tmp_path, scale):
    """Its softmax is saturated, so float32 keeps few digits of any gradient."""
    model, y = nn.Linear(5, 5), torch.arange(20) % 5
    with torch.no_grad():
        model.weight.copy_(scale * torch.eye(5))
        model.bias.zero_()
    x = torch.eye(5)[y] + 0.01 * torch.randn(20, 5, generator=torch.Generator().manual_seed(0))
    assert export(model, (x, y), tmp_path / "bundle").max_abs_diff < 1e-5


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["mlp", pytest.param("next_word", marks=pytest.mark.slow)])
def test_the_tests_own_comparison_notices_a_fault_in_any_one_tensor(exported, name, fault):
    bundle, built, recipe = exported(name), zoo.build(name), RECIPES[0]
    trainer, eager = trainer_for(bundle, recipe), eager_for(bundle, *built)
    assert_same_steps(WrongGradient(trainer, 0, lambda update: update), eager, bundle, built[1], recipe)
    for index, tensor in enumerate(bundle.manifest.parameters):
        with pytest.raises(AssertionError, match=re.escape(tensor.name)):
            assert_same_steps(WrongGradient(trainer, index, FAULTS[fault]), eager, bundle, built[1], recipe)


@pytest.mark.slow
def test_a_loss_that_is_nan_while_its_gradient_is_finite_passes(tmp_path):
    """The second head has no label in many batches."""

    def loss_fn(scores, y):
        first = nn.functional.cross_entropy(scores[:, :3], y[:, 0])
        return first + nn.functional.cross_entropy(scores[:, 3:], y[:, 1], label_smoothing=0.1)

    torch.manual_seed(0)
    x, classes = torch.randn(40, 6), torch.randint(3, (40,))
    y = torch.stack([classes, torch.where(torch.arange(40) % 8 == 0, classes, -100)], 1)
    assert export(nn.Linear(6, 6), (x, y), tmp_path / "bundle", loss_fn).max_abs_diff < 1e-6


def test_a_second_runtime_that_is_wrong_on_other_weights_is_refused(mlp_bundle):
    model, example = zoo.build("mlp")
    right, other = (trainer_for(mlp_bundle, RECIPES[0]) for _ in range(2))
    wrong = WrongGradient(other, 0, lambda change: 5 * change)
    with pytest.raises(MismatchError, match="wrong on other weights"):
        find_known_answer(ModelSpec(model, Example(example), None), mlp_bundle, [right, wrong], RECIPES[0])


@pytest.mark.slow
def test_the_known_answer_of_a_network_that_amplifies_rounding_shows_a_fault_in_any_convolution(tmp_path):
    torch.manual_seed(0)
    layers = [layer for at in range(20) for layer in (*zoo.conv_norm(24 if at else 3, 24, 1), nn.ReLU())]
    model, example = classify(nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(5)), 3, 16, 16)
    bundle = export(model, example, tmp_path / "bundle").bundle
    manifest, known = bundle.manifest, bundle.manifest.known_answers["sgd"]
    assert RAISED_BIASES in known.ranges
    trainer = trainer_for(bundle, known.recipe)
    assert known_answer.find_error(manifest, known_answer.solve(trainer, manifest, known), known) is None
    for index in (at for at, tensor in enumerate(manifest.parameters) if len(tensor.shape) == 4):
        given = known_answer.solve(WrongGradient(trainer, index, FAULTS["zeroed"]), manifest, known)
        assert known_answer.find_error(manifest, given, known), manifest.parameters[index].name
