"""Losses that each runtime must be helped to compute as PyTorch does."""

import math

import pytest
import torch
from torch import nn

from fedwatt_export import export
from fedwatt_export.errors import ExportError
from tests.support.reference import RECIPES, assert_same_steps, eager_for, trainer_for

pytestmark = pytest.mark.slow


def assert_trains_on_both(folder, y, loss):
    model, example, runtimes = nn.Linear(3, 8), (torch.randn(len(y), 3), y), ["onnx", "executorch"]
    bundle = export(model, example, folder / "bundle", loss, runtimes=runtimes, max_batch=32).bundle
    for runtime in runtimes:
        ours, theirs = trainer_for(bundle, RECIPES[0], runtime), eager_for(bundle, model, example, loss)
        assert_same_steps(ours, theirs, bundle, example, RECIPES[0])
    return bundle


def test_the_extremes_of_missing_values_are_missing(tmp_path):
    def loss(scores, y):
        rows = y.amax(1, keepdim=True), y.amin(-1)[:, None], y.max(1).values[:, None], y.min(dim=1, keepdim=True)[0]
        extremes = *rows, y.amax(0), y.amax(), y.max(), y.min(), (y + scores.detach()).amax((0, 1), keepdim=True)
        return (scores * sum(each.nan_to_num(at) for at, each in enumerate(extremes)) / 20).square().mean()

    torch.manual_seed(0)
    y = torch.randn(20, 8)
    y[::2, 2:5] = math.nan
    assert_trains_on_both(tmp_path, y, loss)


def test_strided_slices_of_the_batch(tmp_path):
    def loss(scores, y):
        changed = scores.clone()
        changed[::3] = 2 * y[::3]
        errors = scores[::2] - y[::2], scores[1::2], changed
        return sum(error.square().sum() for error in errors) / y.numel()

    torch.manual_seed(0)
    assert_trains_on_both(tmp_path, torch.randn(20, 8), loss)


def test_rolls_along_the_batch(tmp_path):
    def loss(scores, y):
        rolled = scores.roll(1, 0), scores.roll((-5, 2), (0, 1)), scores.roll(3)
        return sum((each - y).square().mean() for each in rolled)

    torch.manual_seed(0)
    assert assert_trains_on_both(tmp_path, torch.randn(20, 8), loss).manifest.accumulation is None


@pytest.mark.parametrize("runtime", ["onnx", "executorch"])
def test_a_slice_that_needs_two_rows_is_explained(tmp_path, runtime):
    def loss(scores, y):
        return (scores - y).square().mean() + scores[:2].square().mean()

    torch.manual_seed(0)
    with pytest.raises(ExportError, match=r"batch of one row .*select rows by a mask"):
        export(nn.Linear(3, 8), (torch.randn(20, 3), torch.randn(20, 8)), tmp_path, loss, runtimes=[runtime])


def test_the_first_rows_may_be_selected_by_a_mask(tmp_path):
    def loss(scores, y):
        return (scores - y).square().mean() + scores[torch.arange(len(scores)) < 2].square().mean()

    torch.manual_seed(0)
    assert_trains_on_both(tmp_path, torch.randn(20, 8), loss)
