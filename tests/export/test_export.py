import copy
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_export import ExportError, decompositions, export
from fedwatt_export.inspection.example import Example
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.source import load
from fedwatt_wire import FedwattError
from tests.support import models
from tests.support.blocks import Fn
from tests.support.fleet import command


def test_the_manifest_sorts_the_state(awkward_bundle):
    manifest = awkward_bundle.manifest
    assert [t.name for t in manifest.buffers] == ["norm.running_mean", "norm.running_var", "norm.num_batches_tracked"]
    assert {t.name.split(".")[0] for t in manifest.frozen} == {"frozen", "unused", "floor", "scale"}
    assert ("first.weight", "second.weight") in [tensor.keys for tensor in manifest.parameters]
    assert manifest.min_batch == 2


def test_export_leaves_no_trace_in_the_model_and_none_of_the_user_in_the_bundle(tmp_path):
    model, (x, y) = models.awkward()
    before, random_state = copy.deepcopy(model.eval().state_dict()), torch.get_rng_state()
    bundle = export(model, (x, y), tmp_path / "bundle").bundle
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    for tensor, array in zip(bundle.manifest.weights, bundle.initial_weights(), strict=True):
        np.testing.assert_array_equal(array, before[tensor.name].numpy(), strict=True)
    for file in bundle.folder.iterdir():
        assert x[0].numpy().tobytes()[:8] not in file.read_bytes()
        assert str(Path(__file__).parents[2]).encode() not in file.read_bytes()


def test_a_gradient_that_is_slightly_wrong_writes_nothing(tmp_path, monkeypatch, mlp_bundle):
    monkeypatch.setattr(decompositions.activations, "threshold_backward", lambda g, x, t: 1.05 * g * (x > t))
    with pytest.raises(ExportError, match="disagrees with PyTorch"):
        export(*models.mlp(), tmp_path / "bundle")
    assert list(tmp_path.iterdir()) == []


OUTSIDER = nn.Parameter(torch.ones(4))


def renormalised(x, layer):
    layer.weight.data = layer.weight.data.clamp(-5, 5)
    return layer(x)


def counting(x, layer):
    layer.calls = getattr(layer, "calls", 0) + 1
    return layer(x) * min(layer.calls / 20, 1)


class FixedBatch(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(8, 20))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(7, 4), "cannot train the model on its example"),
        (FixedBatch(20, 4), "take the batch size from its input"),
        (nn.Sequential(Branching(20, 4)), r"layer '0' \(Branching\) has a branch or shape that depends on the values"),
        (nn.Sequential(nn.Linear(20, 4), Fn(torch.lgamma)), r"layer '1' \(Fn\) needs the operator aten.lgamma"),
        (Fn(lambda x, layer: layer(x).digamma(), nn.Linear(20, 4)), r"Fn.forward .*aten.digamma"),
        (Fn(lambda x, layer: torch.stack([layer(row) for row in x]), nn.Linear(20, 4)), "loops over the batch"),
        (Fn(lambda x, layer: layer(x) * (2 if x.size(0) > 100 else 1), nn.Linear(20, 4)), r"batch sizes \[101\]"),
        (Fn(lambda x, layer: layer(x) * random.random(), nn.Linear(20, 4)), "Python's or NumPy's random"),
        (Fn(lambda x, layer: layer(x) * OUTSIDER, nn.Linear(20, 4)), r"shape \(4,\) is not the model's"),
        (Fn(counting, nn.Linear(20, 4)), "inner.0.calls counts calls in Python"),
        (Fn(renormalised, nn.Linear(20, 4)), r"assigns to inner.0.weight.data"),
        (nn.Linear(20, 4).double(), "float32"),
        (nn.Linear(20, 4).requires_grad_(False), "no parameter gets a gradient"),
        (nn.LazyLinear(4), "not initialised"),
        (print, "torch.nn.Module"),
    ],
)
def test_an_unfit_model_is_explained(tmp_path, model, message):
    with pytest.raises(ExportError, match=message):
        export(model, models.mlp()[1], tmp_path / "bundle")


def test_a_learned_temperature_outside_the_model_is_refused(tmp_path):
    temperature = nn.Parameter(torch.tensor(2.0))
    with pytest.raises(ExportError, match=r"shape \(\) is not the model's"):
        export(nn.Linear(20, 4), models.mlp()[1], tmp_path / "b", lambda o, y: F.cross_entropy(o / temperature, y))
    assert temperature.grad is None


def test_a_loss_may_start_its_sum_from_a_scalar_with_a_gradient():
    def loss(output, y):
        return torch.tensor(0.0, requires_grad=True) + F.cross_entropy(output, y)

    assert ModelSpec(nn.Linear(20, 4), Example(models.mlp()[1]), loss).trained == ["weight", "bias"]


@pytest.mark.parametrize(
    ("layer", "y", "loss_fn", "scores", "labels"),
    [
        (
            nn.Linear(4, 1),
            torch.arange(8.0) % 2,
            lambda o, y: F.binary_cross_entropy_with_logits(o[:, 0], y),
            [1],
            {"threshold": 0},
        ),
        (nn.Linear(4, 3), torch.arange(8)[:, None] % 3, lambda o, y: F.cross_entropy(o, y[:, 0]), [3], {"axis": 1}),
        (
            nn.Linear(4, 9),
            torch.arange(24).view(8, 3) % 3,
            lambda o, y: F.cross_entropy(o, y, ignore_index=255),
            [3, 3],
            {"axis": 1, "ignored": 255},
        ),
        (
            nn.Linear(4, 9),
            torch.arange(24).view(8, 3) % 3,
            lambda o, y: F.cross_entropy(o.view(-1, 3), y.view(-1)),
            [3, 3],
            {"axis": 2},
        ),
    ],
)
def test_the_classes_are_found_from_the_loss(layer, y, loss_fn, scores, labels):
    spec = ModelSpec(nn.Sequential(layer, nn.Unflatten(1, scores)), Example((torch.randn(8, 4), y)), loss_fn)
    assert labels.items() <= vars(spec.labels).items()


def test_a_folder_of_the_user_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ExportError, match="something other than a bundle"):
        export(*models.mlp(), tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "SyntaxError"),
        ("def other(): pass", "defines no 'build'"),
        ("build = 1", "not callable"),
        ("def build(): return 1", "must return"),
        ("def build():\n    return 1 / 0", "line 2: ZeroDivisionError"),
    ],
)
def test_a_mistake_in_the_users_file_is_explained(tmp_path, source, message):
    (tmp_path / "model.py").write_text(source)
    with pytest.raises(FedwattError, match=f"model.py.*{message}"):
        load(f"{tmp_path}/model.py:build")


def test_the_command_replaces_a_bundle_and_prints_only_json(tmp_path, mlp_bundle):
    shutil.copytree(mlp_bundle.folder, tmp_path / "bundle")
    (tmp_path / "sizes.py").write_text("FEATURES = 3")
    (tmp_path / "export.py").write_text(
        "import torch\nfrom sizes import FEATURES\n"
        "def build():\n    print('hello')\n"
        "    return torch.nn.Linear(FEATURES, 1), (torch.zeros(1, 3), torch.ones(1, 1)), torch.nn.MSELoss()"
    )
    result = command("fedwatt", "export", "export.py:build", "--out", "bundle", "--json", cwd=tmp_path)
    assert [line for line in result.stderr.splitlines() if not line.startswith("[")] == ["hello"]  # [ starts progress
    figures = json.loads(result.stdout)
    assert figures["parameters"] == 4
    assert figures["max_abs_diff"] < 1e-6
