"""A model may change its gradients on their way back. The exported step must do so at any learning rate."""

import pytest
import torch
from torch import nn

from fedwatt_export import export
from fedwatt_export.inspection.example import Example
from fedwatt_export.inspection.linear_backward import has_linear_backward
from fedwatt_export.model_spec import ModelSpec
from tests.support.blocks import Fn, classify
from tests.support.reference import RECIPES, assert_same_steps, eager_for, trainer_for


class ChangedGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, change):
        context.change = change
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


def clipped_by_a_hook(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return x


LAYERS = {
    "reversed": lambda x: ChangedGradient.apply(x, lambda gradient: -0.3 * gradient),
    "clipped": lambda x: ChangedGradient.apply(x, lambda gradient: gradient.clamp(-0.01, 0.01)),
    "seldom clipped": lambda x: ChangedGradient.apply(x, lambda gradient: gradient.clamp(-100, 100)),
    "only positive": lambda x: ChangedGradient.apply(x, torch.relu),
    "clipped by a hook": clipped_by_a_hook,
    "rounded to float16": lambda x: x.half().float(),
    "clipped root of a ReLU": lambda x: clipped_by_a_hook(x.relu().sqrt()),
}


def build(name):
    torch.manual_seed(0)
    return classify(nn.Sequential(nn.Linear(6, 8), Fn(LAYERS[name]), nn.Linear(8, 5)), 6)


@pytest.mark.parametrize("name", LAYERS)
def test_a_backward_pass_that_is_not_linear_is_found_even_behind_a_layer_of_zeros(name):
    model, example = build(name)
    nn.init.zeros_(model[-1].weight)
    assert has_linear_backward(ModelSpec(model, Example(example), None)) == (name == "reversed")


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_changed_gradient_matches_pytorch(tmp_path, name):
    built = build(name)
    bundle = export(*built, tmp_path / "bundle").bundle
    for recipe in RECIPES:
        assert_same_steps(trainer_for(bundle, recipe), eager_for(bundle, *built), bundle, built[1], recipe)
