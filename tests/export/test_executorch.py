"""The programs that export writes for ExecuTorch, against PyTorch."""

import math
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_agent.runtimes import selection
from fedwatt_agent.training.step_memory import RUNTIME_BYTES, StepMemory
from fedwatt_export import export
from fedwatt_export.decompositions.unfolding import unfolded
from fedwatt_export.passes import recomputation
from fedwatt_wire.manifest import graph_file
from fedwatt_wire.messages import LocalConfig
from tests.support import zoo
from tests.support.blocks import Fn, classify
from tests.support.pretrained import tiny, with_lora
from tests.support.reference import RECIPES, assert_same_steps, eager_for, trainer_for
from tests.support.samples import EXAMPLES


def exported_for_executorch(folder, model, example, *loss_fn):
    return export(model, example, folder / "bundle", *loss_fn, runtimes=["executorch"], max_batch=32).bundle


def assert_trains_as_pytorch(folder, model, example, *loss_fn):
    bundle = exported_for_executorch(folder, model, example, *loss_fn)
    for recipe in RECIPES:
        ours, theirs = trainer_for(bundle, recipe, "executorch"), eager_for(bundle, model, example, *loss_fn)
        assert_same_steps(ours, theirs, bundle, example, recipe)


@pytest.mark.parametrize("transposed", [False, True])
def test_unfolding_is_the_convolution(transposed):
    for seed in range(60):
        torch.manual_seed(seed)
        rng = Random(seed)
        axes, groups = rng.randint(1, 3), rng.randint(1, 3)
        kernel, stride, dilation = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
        padding = [rng.randint(0, length // 2) for length in kernel]
        extra = [rng.randrange(step) if transposed else 0 for step in stride]
        sizes = [gap * length + rng.randrange(5) for gap, length in zip(dilation, kernel, strict=True)]
        inputs, outputs = rng.randint(1, 3), rng.randint(1, 3)
        channels = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
        shapes = (rng.randint(1, 3), groups * inputs, *sizes), (*channels, *kernel), (groups * outputs,)
        operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        settings = stride, padding, dilation, transposed, extra, groups
        ours, expected = unfolded(*operands, *settings), torch.convolution(*operands, *settings)
        grad = torch.randn_like(expected)
        torch.testing.assert_close(*([y, *torch.autograd.grad(y, operands, grad)] for y in (ours, expected)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name not in EXAMPLES])
def test_every_kind_of_layer_trains(tmp_path, name):
    assert_trains_as_pytorch(tmp_path, *zoo.build(name))


@pytest.mark.slow
def test_recomputed_activations_train_alike_in_less_memory(tmp_path, monkeypatch):
    from executorch.exir._serialize._program import deserialize_pte_binary

    sizes_bytes = []
    for min_kept_bytes in math.inf, 0:
        monkeypatch.setattr(recomputation, "MIN_KEPT_BYTES", min_kept_bytes)
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU()) for _ in range(4))
        assert_trains_as_pytorch(tmp_path, *classify(nn.Sequential(*blocks, nn.Flatten()), 4, 6, 6))
        file = deserialize_pte_binary((tmp_path / "bundle" / graph_file("executorch", "sgd")).read_bytes())
        sizes_bytes.append(sum(file.program.execution_plan[0].non_const_buffer_sizes))
    assert sizes_bytes[1] < 0.8 * sizes_bytes[0]


@pytest.mark.slow
def test_an_agent_counts_the_memory_that_a_program_sets_aside(tmp_path):
    """A large kernel takes far more memory on ExecuTorch than on ONNX Runtime."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    layers = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 5, 9, padding=4), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, example = classify(nn.Sequential(*layers), 2, 12, 12)
    bundle = export(model, example, tmp_path / "bundle", runtimes=["onnx", "executorch"], max_batch=32).bundle
    file = deserialize_pte_binary((bundle.folder / graph_file("executorch", "sgd")).read_bytes())
    planned_bytes = sum(file.program.execution_plan[0].non_const_buffer_sizes)
    memory = StepMemory(bundle.manifest, bundle.manifest, LocalConfig(batch_size=2), "executorch")
    assert planned_bytes < memory.needed_bytes(2, None) - RUNTIME_BYTES < 1.5 * planned_bytes


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "llama", "vit"])
def test_attention_exports_for_any_length(tmp_path, family):
    model = with_lora(tiny(family)) if family == "llama" else tiny(family)
    exported = export(model, out=tmp_path / "bundle", runtimes=["executorch"])
    assert exported.max_abs_diff < 1e-5
    assert (exported.bundle.manifest.max_length is None) == (family == "vit")


def random_operations(rng, shape):
    """Return functions of a tensor whose rows have this shape, with random axes and bounds."""
    rank = 1 + len(shape)
    axis, other = rng.randrange(1, rank), rng.randrange(rank)
    axes = rng.sample(range(rank), rng.randint(1, rank))
    order = rng.sample(range(rank), rank)
    start = rng.randrange(shape[axis - 1])
    length = rng.randint(1, shape[axis - 1] - start)
    amounts = rng.randint(0, 2), -rng.randrange(shape[-1])
    return [
        lambda x: x.sum(axes),
        lambda x: x.mean(axes),
        lambda x: x.amax(axes),
        lambda x: x.max(axis).values,
        lambda x: x.softmax(other),
        lambda x: x.log_softmax(other),
        lambda x: x.permute(order).flatten().cumsum(0) / x.numel() ** 0.5,
        lambda x: x.narrow(axis, start, length) ** 3,
        lambda x: x.select(axis, -1 - start).exp(),
        lambda x: x[1:] * x[:-1],
        lambda x: F.pad(x, amounts, value=0.5),
        lambda x: x.mT @ x.tanh(),
        lambda x: x.mT @ x[..., :1],
        lambda x: x @ x.sigmoid().mT,
        lambda x: F.gelu(x) + F.hardswish(4 * x) + F.relu6(6 * x),
        lambda x: x * (x >= x.mean(axes, keepdim=True) + 0.01).float(),
        lambda x: x * (x.round() == 1).float() + (x != x.flip(axis)).float(),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_the_vectorised_operators_on_random_shapes(tmp_path, seed):
    torch.manual_seed(seed)
    rng = Random(seed)
    shape = [rng.choice([1, 2, 3, 5]) for _ in range(rng.randint(0, 2))] + [rng.choice([3, 7, 32, 80])]
    rng.shuffle(shape)
    operations = random_operations(rng, shape)

    def loss(x, _):
        return sum((operation(x) + 0.5).sin().sum() for operation in operations) / x.numel()

    model = nn.Sequential(nn.Linear(4, math.prod(shape)), nn.Unflatten(1, shape))
    assert_trains_as_pytorch(tmp_path, model, (torch.randn(20, 4), torch.zeros(20)), loss)


@pytest.mark.slow
def test_missing_values_infinities_and_counts_are_exact(tmp_path):
    def loss(scores, y):
        known = torch.maximum(y.relu().clamp(max=2), y.flip(1)).nan_to_num(5)
        masked = scores.masked_fill(y.isnan(), -math.inf)
        pooled = F.max_pool1d(masked[:, None], 2).clamp(min=-1)
        counts = (y > 0).float().expand(41, -1, -1).sum(0).long()
        return (scores * (known + (y <= 0).float() + counts % 2)).mean() + pooled.square().mean()

    torch.manual_seed(0)
    y = torch.randn(20, 8)
    y[::2, 2:5] = math.nan
    assert_trains_as_pytorch(tmp_path, nn.Linear(3, 8), (torch.randn(20, 3), y), loss)


@pytest.mark.slow
def test_comparisons_of_undefined_quotients_and_logarithms(tmp_path):
    def loss(scores, y):
        overlap, logs = y / (y + y.flip(1)), y.log()
        masks = overlap >= 0.6, overlap < 0.6, overlap.isnan(), logs == logs.flip(1), logs > logs.roll(1, 1)
        return (scores * sum(2**at * mask.float() for at, mask in enumerate(masks)) / 10).square().mean()

    torch.manual_seed(0)
    assert_trains_as_pytorch(tmp_path, nn.Linear(3, 8), (torch.randn(20, 3), torch.randn(20, 8).relu()), loss)


@pytest.mark.slow
def test_a_mask_may_select_no_rows(tmp_path):
    def loss(scores, y):
        some, none = scores[y == 4], scores[y > 4]
        parts = some @ scores.T, some.softmax(1) * some, none.T @ none.exp(), none.log_softmax(1), scores[scores > 9]
        return sum((part + 0.5).sin().sum() for part in parts) / len(y) + scores.square().mean()

    torch.manual_seed(0)
    assert_trains_as_pytorch(tmp_path, *classify(nn.Linear(3, 5), 3), loss)


@pytest.mark.slow
def test_buffers_that_take_each_others_values_are_not_overwritten_early(tmp_path):
    def forward(x, layer):
        older = layer.old.clone()
        layer.old.copy_(layer.new)
        layer.new.copy_(older.flip(0) + x.mean(0))
        layer.grid.add_(layer.grid.t() * 0.5)
        return layer(x + older)

    layer = nn.Linear(4, 5)
    for name, shape in {"old": 4, "new": 4, "grid": (4, 4)}.items():
        layer.register_buffer(name, torch.randn(shape))
    assert_trains_as_pytorch(tmp_path, *classify(Fn(forward, layer), 4))


@pytest.mark.slow
def test_a_program_leaves_its_inputs_alone_and_runs_on_two_threads(exported):
    """An earlier agent passes tensors of its own, and copies the results."""
    from executorch.runtime import Runtime

    bundle, batch = exported("consumer_mlp"), [tensor.numpy() for tensor in zoo.build("consumer_mlp")[1]]
    path = bundle.folder / graph_file("executorch", "sgd")
    trainer = selection.load("executorch", "cpu", path, bundle.manifest, bundle.frozen(), threads=2)
    trainer.start(bundle.initial_weights(), LocalConfig(lr=0.1))
    program, state = Runtime.get().load_program(path), list(map(torch.tensor, bundle.initial_weights()))
    for _ in range(3):
        before = [tensor.clone() for tensor in state]
        given = [*map(torch.tensor, (*batch, 0.1, 0.0, 0.0)), *state]
        loss, *following = program.load_method("forward").execute(given)
        torch.testing.assert_close(state, before, rtol=0, atol=0)
        assert trainer.step(batch) == pytest.approx(float(loss))
        state = following
    weights = trainer.weights()
    del trainer
    torch.testing.assert_close(list(map(torch.from_numpy, weights)), state)


@pytest.mark.slow
def test_the_thread_pool_is_resized_only_when_no_trainer_uses_it(exported):
    from executorch.extension.pybindings.portable_lib import _threadpool_get_thread_count as thread_count

    bundle, batch = exported("consumer_mlp"), [tensor.numpy() for tensor in zoo.build("consumer_mlp")[1]]

    def started(threads):
        path = bundle.folder / graph_file("executorch", "sgd")
        trainer = selection.load("executorch", "cpu", path, bundle.manifest, bundle.frozen(), threads)
        trainer.start(bundle.initial_weights(), LocalConfig())
        return trainer

    first, second = started(2), started(3)
    assert thread_count() == 2
    assert first.step(batch) == second.step(batch)
    del first, second
    started(1)
    assert thread_count() == 1


@pytest.mark.slow
def test_a_program_from_executorchs_compiler_still_trains(tmp_path):
    """Earlier bundles hold such programs, in which an output may lie where an input is copied to."""
    from executorch.exir import to_edge

    class Step(nn.Module):
        def forward(self, x, lr, _momentum, _decay, a, b):
            return (x * a * b).sum(), a - lr * x * b, b - lr * x * a

    x, weights = torch.arange(4.0), [torch.ones(4), torch.full((4,), 2.0)]
    scalars = [torch.tensor(value) for value in (0.1, 0.0, 0.0)]
    path = tmp_path / "step.pte"
    path.write_bytes(to_edge(torch.export.export(Step(), (x, *scalars, *weights))).to_executorch().buffer)
    manifest = SimpleNamespace(parameters=weights, weights=weights, quantization=None)
    trainer = selection.load("executorch", "cpu", path, manifest, [], threads=1)
    trainer.start([tensor.numpy() for tensor in weights], LocalConfig(lr=0.1))
    for _ in range(3):
        loss, *weights = Step()(x, *scalars, *weights)
        assert trainer.step([x.numpy()]) == pytest.approx(float(loss))
    np.testing.assert_allclose(trainer.weights(), torch.stack(weights), rtol=1e-6)
