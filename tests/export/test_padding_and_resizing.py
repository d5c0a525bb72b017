"""Layers that pad, enlarge or transpose a map against PyTorch in float64, on seeded random settings."""

import math
from itertools import permutations
from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_export.decompositions import channels_first, convolution, zero_padding
from fedwatt_export.graph import Geometry, aten
from fedwatt_export.tracing.cost_model import working_bytes
from tests.export.test_convolution_forms import assert_same_step, random_convolution
from tests.support import vision
from tests.support.blocks import Branches, Fn, classify


def count(graph, operator):
    return len(graph.module.graph.find_nodes(op="call_function", target=operator))


@pytest.mark.parametrize("kind", ["depthwise", "grouped", "dense", "winograd"])
def test_a_convolution_takes_over_any_zero_padding(kind):
    for seed in range(25):
        torch.manual_seed(seed)
        rng = Random(seed)
        layer, shape = random_convolution(rng, kind)
        layer, x = layer.double(), torch.randn(2, *shape, dtype=torch.float64, requires_grad=True)
        amounts = [rng.choice([0, 0, 1, 2, 7]) for _ in range(2 * rng.randint(1, len(shape) - 1))]
        padded = zero_padding.note_padding(F.pad(x, amounts), x, amounts)
        geometry = Geometry(*map(list, (layer.stride, layer.padding, layer.dilation)), False, [0], layer.groups)
        ours = convolution.convolution(padded, layer.weight, layer.bias, *geometry)
        if ours is NotImplemented:
            assert kind == "dense"
            continue
        expected, sources = layer(F.pad(x, amounts)), [x, *layer.parameters()]
        grad = torch.randn_like(expected)
        results = ([y, *torch.autograd.grad(y, sources, grad)] for y in (ours, expected))
        torch.testing.assert_close(*results, msg=lambda text, about=(layer, shape, amounts): f"{about}: {text}")


@pytest.mark.slow
def test_tensorflows_padding_costs_no_copy():
    torch.manual_seed(0)
    layers = (
        *(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 4, 3, 2), nn.SiLU()),
        *(nn.ZeroPad2d(1), nn.Conv2d(4, 4, 3, groups=4), nn.SiLU()),
        *(nn.ZeroPad2d((1, 2, 1, 2)), nn.Conv2d(4, 4, 5, 2, groups=4), nn.SiLU()),
        *(nn.Conv2d(4, 4, 2, padding="same", groups=4), nn.SiLU()),
    )
    graph = assert_same_step(*classify(nn.Sequential(*layers, *vision.pooled(nn.Linear(4, 5))), 3, 32, 48))
    assert count(graph, aten.constant_pad_nd.default) == 0
    assert count(graph, channels_first.reorder) == 1  # for the image itself


def changed_after_padding(x):
    source = x * 2
    padded = F.pad(source, (1, 0))
    source.add_(1)
    return padded


@pytest.mark.slow
def test_other_padding_stays():
    pads = (
        lambda x: F.pad(x, (1, 1), value=2),
        lambda x: F.pad(x, (-1, 2, 1, -2)),
        lambda x: F.pad(x, (1, 1, 0, 0, 1, 1)),
        lambda x: F.pad(x, (1, 1)).add_(1),
        lambda x: F.pad(F.pad(x, (1, 0)), (0, 0, 0, 2)),
        changed_after_padding,
    )
    torch.manual_seed(0)
    branches = [nn.Sequential(Fn(pad), nn.LazyConv2d(4, 3, groups=2)) for pad in pads]
    assert_same_step(*classify(Branches((4, 7, 8), branches), 4, 7, 8))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_resizing_needs_no_scatter(axes):
    rng, layers = Random(axes), []
    torch.manual_seed(0)
    smooth = {1: ["linear"], 2: ["bilinear", "bicubic"], 3: ["trilinear"]}[axes]
    for mode in 4 * ["nearest", "nearest-exact", *smooth]:
        sizes = tuple(rng.randint(1, 12) for _ in range(axes))
        # If a factor just over 1 keeps the size, PyTorch's gradient of "nearest" does not match its result.
        factors = tuple(rng.choice([0.6, 1, 1.5, 2, 2.7, 3 if mode == "nearest" else 1.1]) for _ in range(axes))
        corners = rng.random() < 0.5 if mode in smooth else None
        layers.append(nn.Upsample(*rng.choice([(sizes, None), (None, factors)]), mode, corners))
    shape = 2, *(rng.randint(3, 7) for _ in range(axes))
    graph = assert_same_step(*classify(Branches(shape, layers), *shape))
    assert count(graph, aten.scatter_add.default) == 1  # that of the loss


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear"])
def test_resizing_data_does_not_spread_its_missing_values(mode):
    torch.manual_seed(0)
    layers = nn.Upsample(scale_factor=2, mode=mode), Fn(lambda x: x[..., 6:].flatten(1)), nn.LazyLinear(5)
    model, (x, y) = classify(nn.Sequential(*layers), 2, 8)
    x[..., 0] = torch.nan
    assert_same_step(model, (x, y))


def test_a_transposed_convolution_into_a_stored_map():
    decomposed = 0
    for seed in range(60):
        torch.manual_seed(seed)
        rng = Random(seed)
        plain, shape = random_convolution(rng, "dense")
        plain, wide = plain.double(), torch.zeros(2, *shape, dtype=torch.float64)
        x = torch.randn_like(plain(wide), requires_grad=True)
        bias = rng.choice([None, torch.randn(shape[0], dtype=torch.float64)])
        extra = [
            rng.randrange(step) if size > 3 else step - 1 for size, step in zip(shape[1:], plain.stride, strict=True)
        ]
        geometry = Geometry(*map(list, (plain.stride, plain.padding, plain.dilation)), True, extra, 1)
        expected = aten.convolution(x, plain.weight, bias, *geometry)
        maps = (tuple(each.shape[2:]) for each in (x, expected))
        with channels_first.storing({each: tuple(math.gcd(n, rng.randint(1, 6)) for n in each) for each in maps}):
            ours = convolution.convolution(x, plain.weight, bias, *geometry)
        if ours is not NotImplemented:
            decomposed, grad = decomposed + 1, torch.randn_like(expected)
            results = ([y, *torch.autograd.grad(y, [x, plain.weight], grad)] for y in (ours, expected))
            torch.testing.assert_close(*results, msg=lambda text, about=(plain, shape): f"{about}: {text}")
    assert decomposed > 20


@pytest.mark.slow
def test_a_decoder_joins_maps_of_different_layouts():
    def joined(x, down, up):
        small = down(x)
        return torch.cat([x, up(small), F.interpolate(small, scale_factor=2, mode="bilinear")], 1)[:, 1:]

    torch.manual_seed(0)
    decoder = Fn(joined, nn.Conv2d(4, 4, 3, 2, 1, groups=4), nn.ConvTranspose2d(4, 3, 4, 2, 1))
    layers = *vision.conv_norm(3, 4, 3), decoder, *vision.conv_norm(10, 10, 3, groups=10), nn.SiLU()
    graph = assert_same_step(*classify(nn.Sequential(*layers, *vision.pooled(nn.Linear(10, 5))), 3, 24, 32))
    assert count(graph, aten.convolution.default) == 0


@pytest.mark.slow
def test_a_pool_far_larger_than_its_input_gathers_no_padding():
    """The EfficientNet of `transformers` averages its last map in this way."""
    torch.manual_seed(0)
    graph = assert_same_step(*classify(Branches((4, 3, 5), [nn.AvgPool2d(1280, ceil_mode=True)]), 4, 3, 5))
    assert working_bytes(graph.module).per_example < 4 * 1280


@pytest.mark.slow
def test_layer_norm_over_the_channels_keeps_the_tile_order():
    torch.manual_seed(0)
    norm = Fn(lambda x, layer: layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.LayerNorm(4))
    layers = nn.Conv2d(3, 4, 1), norm, nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.SiLU()
    graph = assert_same_step(*classify(nn.Sequential(*layers, *vision.pooled(nn.Linear(4, 5))), 3, 16, 24))
    assert count(graph, channels_first.reorder) == 1  # for the image itself


@pytest.mark.slow
def test_every_transpose_of_four_axes():
    def permuted(order):
        return Fn(lambda x: x.permute(order).flatten().cumsum(0).mul(1e-3).reshape(x.shape))

    torch.manual_seed(0)
    layers = map(permuted, permutations(range(4)))
    assert_same_step(*classify(Branches((8, 3, 9), list(layers)), 8, 3, 9))
