"""Pools with indices, unpooling, grid sampling, scans and ranks against PyTorch, with their gradients."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_export.tracing.noise import ExplicitNoise
from tests.support import zoo
from tests.support.blocks import Fn
from tests.support.steps import SideBySide
from tests.support.traced import assert_as_in_pytorch, seeded

pytestmark = pytest.mark.slow


def with_ties(*shape):
    return torch.randn(shape).mul(1.5).round()


@pytest.mark.parametrize("seed", range(9))
def test_max_pools_give_pytorchs_indices(seed):
    pick, axes = seeded(seed), seed % 3 + 1
    kernel, stride, dilation, counts = ([pick.randint(1, most) for _ in range(axes)] for most in (6, 3, 2, 7))
    padding, ceil_mode = [pick.randint(0, length // 2) for length in kernel], pick.random() < 0.5

    def pools(x):
        x = x.relu() if seed % 2 else x
        sliding = getattr(F, f"max_pool{axes}d")(x, kernel, stride, padding, dilation, ceil_mode, return_indices=True)
        return *sliding, *getattr(F, f"adaptive_max_pool{axes}d")(x, counts, return_indices=True)

    assert_as_in_pytorch(pools, with_ties(3, 2, *(pick.randint(11, 14) for _ in range(axes))))


@pytest.mark.parametrize("seed", range(6))
def test_unpooling(seed):
    pick, axes = seeded(seed), seed % 3 + 1
    kernel = [pick.randint(2, 4) for _ in range(axes)]
    geometry = kernel, [pick.randint(1, length) for length in kernel], [pick.randint(0, 1) for _ in kernel]

    def unpooled(x):
        pooled, indices = getattr(F, f"max_pool{axes}d")(x, *geometry, return_indices=True)
        # The running sum gives different values to overlapping windows that have the same maximum.
        return getattr(F, f"max_unpool{axes}d")(pooled.cumsum(-1), indices, *geometry, x.shape[-axes:])

    channels = [2] if seed < 4 else []  # without them, the rows are the channels of a single example
    assert_as_in_pytorch(unpooled, with_ties(3, *channels, *(pick.randint(6, 9) for _ in range(axes))))


def test_an_index_outside_the_unpooled_map_fails_the_step(tmp_path):
    model = Fn(lambda x, layer: F.max_unpool1d(layer(x), x.long(), 2).flatten(1), nn.Linear(2, 2))
    x, y = torch.tensor([[[0.0, 3.0]], [[1.0, 2.0]]]), torch.tensor([0, 3])
    with pytest.raises(GraphError, match="an index outside 0 to 3"):
        SideBySide(tmp_path, model, (x, y)).ours(x - 1, y)


MODES = [*itertools.product([2], ["bilinear", "nearest", "bicubic"]), (3, "bilinear"), (3, "nearest")]


@pytest.mark.parametrize(("axes", "mode"), MODES)
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(axes, mode, padding):
    pick = seeded(sum(f"{axes}{mode}{padding}".encode()))
    x = torch.randn(3, pick.randint(1, 3), *(pick.randint(1, 6) for _ in range(axes)))
    grid = torch.randn(3, *(pick.randint(2, 5) for _ in range(axes)), axes) * 2
    grid[0] = grid[0].round()  # on the edges, their reflections, and the middle
    assert_as_in_pytorch(lambda *both: [F.grid_sample(*both, mode, padding, align) for align in (False, True)], x, grid)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_a_point_that_is_not_finite_affects_only_its_own_sample(mode, padding):
    seeded(0)
    x, grid = torch.randn(3, 2, 4, 5), torch.randn(3, 2, 2, 2)
    grid[:, 0, 0, 0] = grid[:, 1, 1, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf])

    def warped(x, grid):
        # With the other kinds of padding, PyTorch's own backward pass crashes the process on NaN.
        return F.grid_sample(x if padding == "zeros" else x.detach(), grid.detach(), mode, padding, False)

    assert_as_in_pytorch(warped, x, grid)


def test_a_missing_pixel_on_the_border_does_not_reach_points_outside():
    seeded(0)
    depth = torch.randn(3, 1, 4, 5).index_fill(2, torch.tensor(0), torch.nan)
    assert_as_in_pytorch(
        lambda x, grid: F.grid_sample(x, grid.detach(), align_corners=False), depth, with_ties(3, 4, 4, 2) + 0.1
    )


@pytest.mark.parametrize(("sizes", "align_corners"), [((5, 7), False), ((4, 3), True), ((3, 1, 4), False)])
def test_affine_grid(sizes, align_corners):
    seeded(0)
    theta = torch.randn(3, len(sizes), len(sizes) + 1)
    assert_as_in_pytorch(lambda theta: F.affine_grid(theta, (theta.shape[0], 2, *sizes), align_corners), theta)


def test_warping_and_unpooling_train_on_executorch(tmp_path):
    model, (x, y) = zoo.build("spatial_transformer")
    nn.init.normal_(model.inner[0].weight, std=0.01)  # on a pixel's centre, rounding picks one of two gradients
    SideBySide(tmp_path, model, (x, y), runtime="executorch").assert_same(x, y)


@pytest.mark.parametrize("seed", range(3))
def test_scans(seed):
    pick = seeded(seed)
    dim = pick.choice([1, 2, -1])

    def scans(x):
        return x.cumprod(dim), (x > -1).cumprod(dim), x.logcumsumexp(dim), *x.cummax(dim), *x.cummin(dim)

    assert_as_in_pytorch(scans, with_ties(3, pick.randint(1, 9), pick.randint(2, 9)))


def test_scans_of_masked_and_missing_values():
    seeded(0)
    masked, missing = torch.randn(2, 3, 6)
    masked[0, 3:] = masked[1, 1:3] = masked[2, :2] = -torch.inf
    missing[0, 2] = missing[1, 0] = missing[1, 4] = torch.nan

    def scans(masked, missing):
        # PyTorch's gradient is NaN for a leading -inf, so the last row gets none.
        has_gradient = masked[:, :1] > -torch.inf
        return masked.where(has_gradient, masked.detach()).logcumsumexp(1), *missing.cummax(1), *missing.cummin(1)

    assert_as_in_pytorch(scans, masked, missing)


def test_scans_along_the_batch():
    seeded(0)
    assert_as_in_pytorch(lambda x: (x.cumprod(0), *x.cummax(0)), with_ties(11, 3) + 0.5)


def test_the_cox_loss_trains_at_any_batch_size(tmp_path):
    def cox_loss(risk, days):
        risk = risk[days.argsort(descending=True), 0]
        return (risk.logcumsumexp(0) - risk).mean()

    seeded(0)
    x, days = torch.randn(70, 4), torch.rand(70)
    SideBySide(tmp_path, nn.Linear(4, 1, bias=False), (x[:8], days[:8]), cox_loss).assert_same(x, days)


@pytest.mark.parametrize("seed", range(3))
def test_ranks(seed):
    pick = seeded(seed)
    dim, keepdim, right = pick.choice([1, 2, -1]), pick.random() < 0.5, seed % 2 == 0

    def ranks(x, tied):
        counts = torch.bucketize(tied, torch.arange(-1.0, 2), right=right), torch.searchsorted(x.sort()[0], tied)
        return *tied.median(dim, keepdim), *x.median(0), tied.median(), *x.kthvalue(2, dim, keepdim), *counts

    shape = 3 + seed, pick.randint(2, 9), pick.randint(2, 9)
    assert_as_in_pytorch(ranks, torch.randn(shape), with_ties(*shape))


def test_masked_scatter_and_small_formulas():
    def function(x, source):
        upper = x.flatten(1)[:, torch.triu_indices(4, 5)[1]]
        return x.masked_scatter(x[:, :1] > 0, source), upper, x.exp2(), x.round(decimals=1)

    seeded(0)
    assert_as_in_pytorch(function, torch.randn(3, 4, 5), torch.randn(3, 20))


def test_random_integers_cover_their_range_evenly():
    noise = np.linspace(0, 1 - 2**-24, 12, dtype=np.float32)
    with ExplicitNoise([noise, noise, noise]):
        drawn = torch.randint(3, (12,)), torch.randint(-1, 2, (12,)) + 1, torch.randint_like(torch.empty(12), 3)
    assert [each.dtype for each in drawn] == [torch.int64, torch.int64, torch.float32]
    assert all(each.tolist() == [0] * 4 + [1] * 4 + [2] * 4 for each in drawn)
