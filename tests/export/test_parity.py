"""Bundles against eager PyTorch, at other batch sizes and rates than export's own check uses."""

from random import Random

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from fedwatt_agent.runtimes.noise import draw
from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_export import export
from fedwatt_export.decompositions import winograd
from fedwatt_wire.messages import LocalConfig
from tests.support import zoo
from tests.support.blocks import Fn, classify
from tests.support.cuda_kernels import CUDA_KERNELS
from tests.support.reference import RECIPES, assert_same_steps, eager_for, trainer_for
from tests.support.samples import EXAMPLES

QUICK_TO_EXPORT = ("mlp", "awkward", "missing_targets")
MODELS = [name if name in QUICK_TO_EXPORT else pytest.param(name, marks=pytest.mark.slow) for name in zoo.NAMES]


def assert_parity(bundle, built, runtime="onnx"):
    assert set(bundle.manifest.known_answers) == {"sgd", "momentum"}
    for recipe in RECIPES:
        assert_same_steps(trainer_for(bundle, recipe, runtime), eager_for(bundle, *built), bundle, built[1], recipe)


@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_matches_pytorch(exported, name):
    assert_parity(exported(name), zoo.build(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_executorch_matches_pytorch(exported, name):
    assert_parity(exported(name), zoo.build(name), "executorch")


@pytest.mark.slow
@pytest.mark.parametrize("where", ["executorch", "webgpu"])
def test_fedprox_is_the_same_on_every_runtime(request, exported, where):
    bundle, recipe = exported("consumer_mlp"), LocalConfig(lr=0.05, momentum=0.5, proximal_mu=2)
    if where == "webgpu":
        request.getfixturevalue("vulkan")
    other = trainer_for(bundle, recipe, **{"provider" if where == "webgpu" else "runtime": where})
    assert_same_steps(other, trainer_for(bundle, recipe), bundle, zoo.build("consumer_mlp")[1], recipe)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("consumer_mlp", 1), ("fashion_cnn", 0.5)])
def test_the_operation_count_is_near_pytorchs(exported, name, share):
    """Winograd needs a fifth of the products for the CNN's largest layer, but adds its transforms."""
    model, (x, y), *_ = zoo.build(name)
    with FlopCounterMode(display=False) as counter:
        nn.functional.cross_entropy(model(x), y).backward()
    ours = exported(name).manifest.train_operations["sgd"].of(1, len(x))
    assert ours == pytest.approx(share * counter.get_total_flops(), rel=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [*EXAMPLES, "resnet", "mobilenet", "transformer", "recurrent", "several_inputs", "denoiser", "spatial_transformer"],
)
def test_the_gpu_path_matches_the_cpu(vulkan, exported, name):
    bundle, recipe = exported(name), RECIPES[1]
    gpu = trainer_for(bundle, recipe, provider="webgpu")
    assert_same_steps(gpu, trainer_for(bundle, recipe), bundle, zoo.build(name)[1], recipe)
    assert {value.device_name() for state in gpu._states for value in state.values()} == {"webgpu"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_cuda_matches_the_cpu(exported, name):
    from fedwatt_agent.runtimes.onnx import installed_providers

    if "cuda" not in installed_providers():
        pytest.skip("needs a GPU and onnxruntime-gpu")
    bundle, recipe = exported(name), RECIPES[1]
    gpu = trainer_for(bundle, recipe, provider="cuda")
    assert_same_steps(gpu, trainer_for(bundle, recipe), bundle, zoo.build(name)[1], recipe)


def assert_cuda_kernels(bundle):
    for file in bundle.folder.glob("*.onnx"):
        model = onnx.load(file, load_external_data=False)  # a prefix leaves its weights to the device
        graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
        graphs = [graph, *(each.g for node in graph.node for each in node.attribute if each.name == "body")]
        values = [value for each in graphs for value in (*each.input, *each.value_info, *each.output)]
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {constant.name: constant.data_type for each in graphs for constant in each.initializer}
        for node in (node for each in graphs for node in each.node):
            data_type = onnx.TensorProto.DataType.Name(types[node.input[node.op_type == "Where"]]).lower()
            assert data_type in CUDA_KERNELS[node.op_type].split(), node.op_type


@pytest.mark.parametrize("name", MODELS)
def test_every_node_has_a_cuda_kernel(exported, name):
    assert_cuda_kernels(exported(name))


def random_layer(rng, channels, axes):
    def named(name, *args, **kwargs):
        return getattr(nn, f"{name}{axes}d")(*args, **kwargs)

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(axes))

    groups = rng.choice([1, 1, 1, channels, 2 - channels % 2])
    width, kernel = groups * rng.choice([1, 2] if groups > 2 else [3, 16, 18]), each(1, 2, 3, 3, 4, 5, 7)
    common = {"padding": each(0, 1, 2), "groups": groups, "bias": rng.random() < 0.7}
    window = each(2, 3, 5)
    return rng.choice(
        [
            lambda: named("Conv", channels, width, kernel, **common),
            lambda: named("Conv", channels, width, kernel, each(1, 2, 3), dilation=each(1, 2), **common),
            lambda: named("ConvTranspose", channels, width, kernel, each(1, 2), **common),
            lambda: named(
                rng.choice(["MaxPool", "AvgPool"]), window, each(1, 2, 3), each(0, 1), ceil_mode=rng.random() < 0.5
            ),
            lambda: named(rng.choice(["AdaptiveMaxPool", "AdaptiveAvgPool"]), each(3, 4, 7)),
            lambda: named(rng.choice(["BatchNorm", "InstanceNorm"]), channels, affine=True),
            lambda: nn.GroupNorm(1, channels),
            lambda: rng.choice([nn.ReLU(), nn.GELU(), nn.Hardswish(), nn.PReLU(channels), nn.Tanh(), nn.Dropout(0.2)]),
            lambda: Fn(lambda x, inner: (x + inner(x)).relu(), named("Conv", channels, channels, 3, padding=1)),
        ]
    )()


def random_stack(seed):
    rng = Random(seed)
    torch.manual_seed(seed)
    axes = rng.choice([1, 2, 2])
    shape = (rng.choice([1, 3, 16]), *(rng.randint(8, 14) for _ in range(axes)))
    layers, probe = [], torch.randn(2, *shape)
    while len(layers) < 6:
        layer = random_layer(rng, probe.shape[1], axes)
        try:
            output = layer(probe).detach()
        except (RuntimeError, ValueError):  # it does not fit what came before
            continue
        if 3 <= min(output.shape[2:]) <= max(output.shape[2:]) <= 20:
            layers, probe = [*layers, layer], output
    return classify(nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(5)), *shape, count=40)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_random_stack_of_layers_matches_pytorch(tmp_path, seed):
    built = random_stack(seed)
    assert_parity(export(*built, tmp_path / "bundle").bundle, built)


@pytest.mark.parametrize("kernel", range(2, winograd.MAX_KERNEL + 1))
@pytest.mark.parametrize("tile", range(2, winograd.MAX_TILE + 1))
def test_each_winograd_transform_is_a_correlation(tile, kernel):
    data, filters, results = winograd.transforms(tile, kernel)
    x, w = np.split(np.random.default_rng(0).normal(size=tile + 2 * kernel - 1), [tile + kernel - 1])
    np.testing.assert_allclose(results @ ((filters @ w) * (data @ x)), np.correlate(x, w), atol=1e-9)


def test_dropout_is_fresh_each_step_at_pytorchs_rate_and_off_in_evaluation(tmp_path):
    model = nn.Sequential(nn.Dropout(0.25), nn.Linear(4000, 1, bias=False))
    x, y = torch.ones(2, 4000), torch.zeros(2, 1)
    bundle = export(model, (x, y), tmp_path / "bundle", lambda output, _: output.mean()).bundle
    trainer, rng, masks = trainer_for(bundle, LocalConfig()), np.random.default_rng(0), []
    for _ in range(2):
        trainer.start([np.zeros((1, 4000), np.float32)], LocalConfig(lr=1))
        trainer.step([x[:1].numpy(), y[:1].numpy(), *draw(bundle.manifest.train_noise, 1, rng)])
        masks.append(-next(iter(trainer.weights())))
        assert np.unique(masks[-1]) == pytest.approx([0, 1 / 0.75])
        assert (masks[-1] == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert (masks[0] != masks[1]).mean() == pytest.approx(2 * 0.25 * 0.75, abs=0.03)
    evaluator = OnnxEvaluator(bundle.folder / "evaluate.onnx", [], 1)
    assert evaluator.run([np.ones((1, 4000), np.float32)], [x.numpy(), y.numpy()])[0] == 4000


class Entangled(nn.Module):
    """It reaches itself through a closure, an attribute and recomputation, and has a root of a ReLU."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(3, 6), nn.utils.weight_norm(nn.Linear(6, 6)), nn.Linear(6, 5)
        self.skip = lambda x: x + self.second(x)

    def forward(self, x):
        hidden = checkpoint(self.skip, self.first(x), use_reentrant=False)
        self.penalty = -torch.distributions.Normal(hidden, 1).log_prob(torch.zeros(())).mean()
        return self.head(hidden.relu().sqrt())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_closures_see_the_trained_weights_as_in_a_plain_training_loop(tmp_path):
    torch.manual_seed(0)
    model, (x, y) = classify(Entangled(), 3)

    def loss_fn(scores, y):
        return (
            nn.functional.cross_entropy(scores, y)
            + model.penalty
            + 0.1 * sum(p.square().sum() for p in model.parameters())
        )

    bundle = export(model, (x, y), tmp_path / "bundle", loss_fn).bundle
    assert all(parameter.grad is None for parameter in model.parameters())
    trainer, optimizer = trainer_for(bundle, LocalConfig()), torch.optim.SGD(model.parameters(), 0.02)
    trainer.start(bundle.initial_weights(), LocalConfig(lr=0.02))
    for _ in range(10):
        trainer.step([x.numpy(), y.numpy()])
        optimizer.zero_grad()
        loss_fn(model(x), y).backward()
        optimizer.step()
    for ours, theirs in zip(trainer.weights(), model.parameters(), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)


@pytest.mark.slow
def test_the_manifest_says_what_data_fits(exported):
    tagger, shop = exported("transformer").manifest, exported("several_inputs").manifest
    assert (tagger.inputs[0].limit, tagger.labels.axis, tagger.labels.ignored, tagger.has_perplexity) == (
        50,
        2,
        0,
        True,
    )
    assert {column.name: column.limit for column in shop.inputs} == {
        "values": None,
        "shop": 7,
        "items": 5000,
        "unused": None,
    }
    regression = exported("missing_targets").manifest
    assert (regression.labels, regression.target.allows_nan) == (None, True)
