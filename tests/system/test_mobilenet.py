"""A stock MobileNetV2, whose 52 BatchNorm layers amplify rounding errors about a thousand times."""

import re
from contextlib import closing

import numpy as np
import pytest
import torch

from fedwatt_agent.runtimes import selection
from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_export import ExportError, export
from fedwatt_export.inspection.example import Example
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.verification.parity import Parity
from tests.support.fleet import Fleet
from tests.support.reference import FAULTS, WrongGradient
from tests.support.vision import MobileNetV2

# The first layer; the tensor with the fewest values; and one whose gradient is about 1/2,000 of the largest.
PLANTED = (
    ("features.0.0.weight", "sign flipped"),
    ("classifier.1.bias", "zeroed"),
    ("features.18.1.weight", "a tenth too large"),
)


def images(cifar, part):
    x = cifar[f"x_{part}"].transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    return x, cifar[f"y_{part}"].ravel().astype(np.int64)


def plant(patch, bundle, name, fault):
    """Make every runtime that is loaded get one tensor's gradient wrong."""
    index = [tensor.name for tensor in bundle.manifest.weights].index(name)
    load = selection.load
    patch.setattr(selection, "load", lambda *arguments: WrongGradient(load(*arguments), index, FAULTS[fault]))


def test_mobilenet_v2_exports_and_learns_cifar_while_a_wrong_gradient_is_caught(tmp_path, real_data, mosquitto):
    """It is one test since all of it needs one export, and tests may run in different processes."""
    assert sum(parameter.numel() for parameter in MobileNetV2(1000).parameters()) == 3_504_872
    with np.load(real_data / "images/cifar10_jpeg_subset.npz") as cifar:
        (x, y), test = images(cifar, "train"), images(cifar, "test")
    order = np.random.default_rng(0).permutation(len(y))
    torch.manual_seed(0)
    model, example = MobileNetV2(10), (x[order[:32]], y[order[:32]])
    bundle = export(model, example, tmp_path / "bundle").bundle
    assert set(bundle.manifest.known_answers) == {"sgd", "momentum"}

    with closing(Fleet(tmp_path, mosquitto.url, bundle.folder)) as fleet:
        fleet.data("test", *test)
        for name, rows in zip("ab", np.array_split(order, 2), strict=True):
            fleet.data(name, x[rows], y[rows])
            fleet.agent(name)
        fleet.task(
            local={"steps": 40, "batch_size": 32, "lr": 0.01, "momentum": 0.9},
            server={"aggregation_goal": 2},
            stop={"target": 0.17, "max_versions": 15},
        )
        fleet.serve().ends(timeout_s=1200)
        report = fleet.report()
    assert report["metrics"]["accuracy"] >= 0.17, "guessing gives 0.1, with a standard error of 0.01"
    assert fleet.outcomes() == {"accepted": 2 * report["versions"]}
    assert report["interventions"] == []

    spec = ModelSpec(model, Example(example), None)
    for name, fault in PLANTED:
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, bundle, name, fault)
            with pytest.raises(ExportError, match=f"the update of {re.escape(name)} is off"):
                Parity(spec, bundle, []).check()
    for name, fault in PLANTED[:2]:  # a device's check is coarser than the last needs
        with pytest.MonkeyPatch.context() as patch:
            plant(patch, bundle, name, fault)
            with pytest.raises(UnusableError, match="known-answer"):
                selection.RuntimeSelection(1, provider="cpu").open(
                    "onnx", bundle.manifest, "sgd", bundle.folder.joinpath
                )
