"""The fast forms of convolution, BatchNorm and activations against PyTorch in float64, on seeded random layers."""

import copy
import math
from random import Random
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_export.bundling import _export_settings
from fedwatt_export.decompositions import channels_first, convolution, grouped, tiles, winograd
from fedwatt_export.graph import Geometry
from fedwatt_export.inspection.example import Example
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.passes import recomputation
from fedwatt_export.to_onnx.convert import to_onnx
from fedwatt_export.tracing.cost_model import working_bytes
from fedwatt_export.tracing.layouts import planned_layouts
from fedwatt_export.tracing.training_step import trace_training
from tests.support import vision
from tests.support.blocks import Branches, Fn, classify
from tests.support.steps import SideBySide

RATE = 2.0**20  # at which the rounding of the weights hides no gradient


def random_convolution(rng, kind):
    """Return a layer and the shape of a row that it takes."""
    axes = rng.choice([1, 2, 2] if kind == "winograd" else [1, 2, 2, 2, 3])

    def each(*choices):
        return [rng.choice(choices) for _ in range(axes)]

    groups, inputs, outputs = {
        "depthwise": (rng.randint(2, 5), 1, 1),
        "grouped": (rng.randint(2, 3), rng.randint(1, 3), rng.randint(1, 3)),
        "dense": (1, rng.randint(1, 4), rng.randint(1, 20)),
        "winograd": (1, rng.randint(16, 18), rng.randint(16, 18)),
    }[kind]
    kernel = each(1, 2, 3, 3, 4, 5) if kind == "winograd" or axes == 3 else each(1, 2, 3, 3, 5, 7)
    stride, dilation = (each(1), each(1)) if kind == "winograd" else (each(1, 1, 2, 2, 3), each(1, 1, 1, 2, 3))
    padding = [rng.choice([0, length // 2, length // 2, length + 1]) for length in kernel]
    least = [max(d * (k - 1) + 1 - 2 * p, 1) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    sizes = [size + rng.randrange({1: 60, 2: 24, 3: 6}[axes]) for size in least]
    settings = kernel, stride, padding, dilation, groups, rng.random() < 0.5
    return getattr(nn, f"Conv{axes}d")(groups * inputs, groups * outputs, *settings), (groups * inputs, *sizes)


@pytest.mark.parametrize("kind", ["depthwise", "grouped", "dense", "winograd"])
def test_each_form_is_the_convolution(monkeypatch, kind):
    for seed in range(60):
        torch.manual_seed(seed)
        rng = Random(seed)
        monkeypatch.setattr(winograd, "MAX_BAND_VALUES", rng.choice([1, 2000, 10**6]))
        layer, shape = random_convolution(rng, kind)
        layer, x = layer.double(), torch.randn(rng.randint(1, 3), *shape, dtype=torch.float64, requires_grad=True)
        geometry = Geometry(*map(list, (layer.stride, layer.padding, layer.dilation)), False, [0], layer.groups)
        planned = tiles.stored_tiles([tiles.forward_direction(x.shape, layer.weight.shape, geometry)])
        # Other layers may have chosen another order for these maps, or none.
        others = {sizes: tuple(math.gcd(size, rng.randint(1, 6)) for size in sizes) for sizes in planned}
        with channels_first.storing(rng.choice([planned, planned, others, {}])):
            ours = convolution.convolution(x, layer.weight, layer.bias, *geometry)
            if ours is NotImplemented:
                assert kind == "dense"
                continue
            expected, sources = layer(x), [x, *layer.parameters()]
            grad = torch.randn_like(expected)
            results = ([y, *torch.autograd.grad(y, sources, grad)] for y in (ours, expected))
            torch.testing.assert_close(*results, msg=lambda text, about=(layer, shape): f"{about}: {text}")


def traced_step(model, example):
    with _export_settings():
        spec = ModelSpec(model, Example(example), None)
        with planned_layouts(spec):
            return spec, trace_training(spec)


def assert_same_step(model, example):
    """Compare one step on ONNX Runtime with PyTorch's, and return the graph."""
    spec, step = traced_step(model, example)
    graph = step.graphs["sgd"]
    session = onnxruntime.InferenceSession(to_onnx(graph))
    state = dict(zip(step.input_names, spec.arrays(list(spec.tensors)), strict=True))
    for rows in 1 + (spec.min_batch > 1), 7:
        x, y = (column[:rows] for column in example)
        feeds = state | {"d0": x.numpy(), "d1": y.numpy(), "lr": np.array(RATE, np.float32)}
        loss, *weights = session.run(None, {name: feeds[name] for name in graph.inputs})
        exact = copy.deepcopy(model).double()
        expected = F.cross_entropy(exact(x.double()), y)
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=1e-4, abs=1e-5)
        tensors = exact.state_dict(keep_vars=True)
        largest = max(tensors[name].grad.norm() for name in spec.trained)
        for name, new in zip(spec.trained + step.buffers, weights, strict=True):
            if name in spec.trained:
                error = (spec.tensors[name].detach().double() - torch.from_numpy(new)) / RATE - tensors[name].grad
                assert error.norm() <= 1e-3 * tensors[name].grad.norm() + 1e-5 * largest, name
            else:
                np.testing.assert_allclose(new, tensors[name], rtol=1e-4, atol=1e-5, err_msg=name)
    return graph


def with_head(*layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(5))


def random_block(rng, before):
    """Return a block of a mobile network, and its channels. It is smooth, so that rounding changes no gradient much."""
    wide, after, stride = before * rng.choice([1, 2, 4]), rng.choice([before, 4, 6]), rng.choice([1, 1, 2])
    gate = vision.SqueezeExcitation(wide, 2, nn.SiLU, nn.Sigmoid) if rng.random() < 0.5 else None
    block = vision.MobileBlock(before, wide, after, rng.choice([3, 5]), stride, nn.SiLU, gate)
    attention = nn.Conv2d(after, 1, 3, padding=1)
    ends = (
        nn.Identity(),
        nn.Sequential(nn.BatchNorm2d(after).eval(), nn.GELU()),
        Fn(lambda x, layer: x * layer(x).sigmoid(), attention),
        Fn(lambda x: torch.cat([x[:, 2:].tanh(), x[:, :2]], 1)),
        Fn(lambda x: x * x.mean(2, keepdim=True).sigmoid() + x.mean(3, keepdim=True)),
        nn.Sequential(nn.ChannelShuffle(2), nn.AvgPool2d(3, 1, 1)),
        nn.Sequential(nn.Conv2d(after, after, 3, padding=1, groups=2), nn.GroupNorm(2, after)),
        nn.InstanceNorm2d(after, affine=True),
    )
    return nn.Sequential(block, rng.choice(ends)), after


def random_network(seed):
    rng = Random(seed)
    torch.manual_seed(seed)
    layers, channels = [*vision.conv_norm(2, 4, 3, rng.choice([1, 2])), nn.SiLU()], 4
    for _ in range(2):
        block, channels = random_block(rng, channels)
        layers.append(block)
    model = nn.Sequential(*layers, *rng.choice([vision.pooled(), [nn.Flatten()]]), nn.LazyLinear(5))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight), nn.init.normal_(module.bias)
    return classify(model, 2, rng.randint(14, 36), rng.choice([16, 24, 28, 37]))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_a_random_mobile_network_takes_pytorchs_step(seed):
    with patch.object(recomputation, "MIN_KEPT_BYTES", 0 if seed % 3 == 0 else math.inf):
        assert_same_step(*random_network(seed))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["depthwise", "grouped", "dense", "winograd"])
def test_random_convolutions_take_pytorchs_step_on_onnx_runtime(kind):
    for seed in range(100, 105):
        torch.manual_seed(seed)
        layer, shape = random_convolution(Random(seed), kind)
        assert_same_step(*classify(Branches(shape, [layer]), *shape))


def mobile_stack():
    torch.manual_seed(0)
    blocks = (vision.MobileBlock(4, 16, 4, 3, 1, nn.SiLU, None) for _ in range(3))
    head = vision.pooled(nn.Linear(4, 5))
    return classify(nn.Sequential(*vision.conv_norm(3, 4, 1), *blocks, nn.SiLU(), *head), 3, 16, 16)


@pytest.mark.slow
def test_maps_stay_in_one_layout_and_recomputing_saves_memory():
    plain = assert_same_step(*mobile_stack())
    # Only the image itself is put in tile order.
    assert len(plain.module.graph.find_nodes(op="call_function", target=channels_first.reorder)) == 1
    with patch.object(recomputation, "MIN_KEPT_BYTES", 0):
        lean = assert_same_step(*mobile_stack())
    assert working_bytes(lean.module).per_example < 0.8 * working_bytes(plain.module).per_example


@pytest.mark.slow
def test_recomputed_attention_and_pools_take_pytorchs_step():
    torch.manual_seed(0)
    stem = *vision.conv_norm(3, 8, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1), Fn(lambda x: x.flatten(2).transpose(1, 2))
    encoder = vision.EncoderBlock(8, 2), vision.EncoderBlock(8, 4)
    built = classify(with_head(*stem, *encoder), 3, 13, 16)
    with patch.object(recomputation, "MIN_KEPT_BYTES", 0):
        graph = assert_same_step(*built)
    softmaxes = graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten._softmax.default)
    assert len(softmaxes) == 2 * len(encoder)


@pytest.mark.slow
def test_batch_norm_is_right_on_constant_and_nearly_equal_channels():
    """The gradient of a widening layer uses its input's covariance, which such channels make singular."""

    def channels(x):
        return torch.cat([x + 50, x + 50 + 0.1 * x.roll(1, 2), 0 * x + 7], 1)

    torch.manual_seed(0)
    widening = nn.Conv2d(3, 8, 1, bias=False)
    widening.weight.data[:3, :, 0, 0] = torch.tensor([[1.0, -1, 0], [0, 0, 1], [0, 0, 0]])
    layers = Fn(channels), widening, nn.BatchNorm2d(8), nn.SiLU(), *vision.conv_norm(8, 8, 3, groups=8)
    assert_same_step(*classify(with_head(*layers), 1, 12, 12))


@pytest.mark.slow
def test_batch_norm_is_right_after_filters_that_cancel_a_large_slow_signal():
    torch.manual_seed(0)
    x = 1000 * (torch.arange(200) / 300 + 6 * torch.rand(20, 1, 1)).sin() + torch.randn(20, 1, 200)
    differences = nn.Conv1d(1, 8, 3, bias=False)
    differences.weight.data -= differences.weight.data.mean(2, keepdim=True)
    model = with_head(differences, nn.BatchNorm1d(8), nn.SiLU(), nn.Conv1d(8, 8, 3, padding=1, groups=8))
    model(x)
    assert_same_step(model, (x, torch.randint(5, (20,))))


def test_fixed_statistics_with_a_large_mean_leave_the_weights_gradient_its_digits():
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(4).eval()
    norm.running_mean += 1e5
    assert_same_step(nn.Sequential(norm, nn.Linear(4, 5)), (torch.randn(20, 4) + 1e5, torch.randint(5, (20,))))


def hooked(layer, x):
    y = layer(x)
    if y.requires_grad:
        y.register_hook(lambda grad: 2 * grad)
    return y


def clamped_unseen_by_autograd(layer, x):
    y = layer(x)
    y.data.clamp_(-0.5, 0.5)
    return y


def detached_in_place(layer, x):
    return layer(x).detach_()


def without_gradient(layer, x):
    with torch.no_grad():
        return layer(x)


@pytest.mark.slow
@pytest.mark.parametrize("call", [hooked, clamped_unseen_by_autograd, detached_in_place, without_gradient])
def test_what_a_model_does_between_two_layers_is_not_skipped(call):
    """BatchNorm is otherwise computed together with a widening layer, and a max pool with a ReLU."""

    def run(x, widening, norm, depthwise):
        x = depthwise(norm(call(widening, x)) + widening(x))
        return F.max_pool2d(call(F.relu, x), 2) + F.avg_pool2d(x, 2)

    torch.manual_seed(0)
    layers = nn.Conv2d(2, 8, 1, bias=False), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1, groups=8)
    assert_same_step(*classify(with_head(Fn(run, *layers)), 2, 8, 8))


@pytest.mark.slow
def test_convolutions_take_rows_that_a_mask_has_selected():
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 2, 1, padding=2))
    assert_same_step(*classify(with_head(Fn(lambda x, net: x + net(x[x[:, 0, 0, 0] > 0]).sum(0), layers)), 2, 8, 8))


def test_a_recomputed_sigmoid_is_as_exact_as_the_first():
    def scores(z):
        return z.sigmoid().mean(1, keepdim=True).log() / 20 + z.square().mean(1, keepdim=True) / 1000

    torch.manual_seed(0)
    saturating = nn.Linear(4, 4)
    saturating.bias.data -= 22
    with patch.object(recomputation, "MIN_KEPT_BYTES", 0):
        graph = assert_same_step(*classify(with_head(saturating, Fn(scores)), 4))
    assert len(graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten.sigmoid.default)) == 2


def test_the_layout_is_planned_for_a_map_as_it_is_before_padding():
    model, example = classify(with_head(nn.Conv2d(2, 4, 1), nn.ZeroPad2d(1), nn.Conv2d(4, 4, 5, groups=4)), 2, 8, 8)
    with planned_layouts(ModelSpec(model, Example(example), None)):
        assert [channels_first.is_channels_first((size, size)) for size in (6, 8, 10)] == [True, True, False]


class Thresholds(nn.Module):
    def __init__(self):
        super().__init__()
        self.limits = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        excess = (x - self.limits).relu()
        return excess.nan_to_num() + (excess > 0).to(x.dtype)


def test_a_missing_value_that_is_dropped_after_a_relu_spoils_no_gradient():
    torch.manual_seed(0)
    model, (x, y) = classify(with_head(Thresholds()), 4)
    x[::3, 1] = math.nan
    assert_same_step(model, (x, y))


def test_a_long_kernel_over_wide_groups_is_not_unfolded():
    """wav2vec 2.0's positional layer would have patches of 64 times its input."""
    layer = tiles.forward_direction((1, 768, 500), (768, 48, 128), Geometry([1], [64], [1], False, [0], 16))
    assert not grouped.suits(layer)
    assert grouped.suits(layer._replace(channels_read=1, channels_written=1))


def test_activations_have_pytorchs_slope_at_their_kinks(tmp_path):
    functions = F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.hardtanh, F.silu
    layer = nn.Linear(1, len(functions), bias=False)
    nn.init.ones_(layer.weight)

    def loss(z, _):
        return sum(function(z[:, at] - 10).mean() for at, function in enumerate(functions))

    steps = SideBySide(tmp_path, layer, (torch.randn(8, 1) + 10, torch.zeros(8)), loss)
    for value in -7, -3.001, -3, -2.999, -1, -0.001, 0, 0.001, 1, 2.999, 3, 3.001, 5.999, 6, 7:
        steps.assert_same(torch.full((2, 1), value + 10.0), torch.zeros(2))
    assert math.isnan(steps.ours(torch.full((2, 1), math.nan), torch.zeros(2))[0])
