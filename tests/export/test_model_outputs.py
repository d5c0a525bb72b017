"""The evaluation graph offers the model's own outputs, for users' metrics."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_agent.runtimes.onnx import ort
from fedwatt_export import export
from tests.support.blocks import Fn

_rng = torch.Generator().manual_seed(0)
X, CLASSES = torch.randn(13, 6, generator=_rng), torch.arange(13) % 3


def offered_outputs(bundle, x=X, y=CLASSES):
    """Run the evaluation graph on the initial weights, and return the model's outputs by name."""
    session = ort.InferenceSession(bundle.folder / "evaluate.onnx")
    arrays = {"d": [x.numpy(), y.numpy()], "w": bundle.initial_weights(), "f": bundle.frozen()}
    feeds = {value.name: arrays[value.name[0]][int(value.name[1:])] for value in session.get_inputs()}
    names = [value.name for value in session.get_outputs() if value.name.startswith("output")]
    return dict(zip(names, session.run(names, feeds), strict=True))


def assert_outputs(bundle, expected, *batch):
    offered = offered_outputs(bundle, *batch)
    assert list(offered) == ["output", "output1", "output2", "output3"][: len(expected)]
    for array, tensor in zip(offered.values(), expected, strict=True):
        np.testing.assert_allclose(array, tensor.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


def first_is_scores(output, y):
    return F.cross_entropy(output[0], y)


def test_the_output_is_that_of_eval_mode_before_the_loss_changes_it(tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    bundle = export(model, (X, CLASSES), tmp_path / "bundle", lambda o, y: F.cross_entropy(o.mul_(2), y)).bundle
    assert_outputs(bundle, [model.eval()(X)])


@pytest.mark.slow
def test_an_image_comes_out_in_the_models_own_layout(tmp_path):
    model, x, y = nn.Conv2d(2, 3, 3, padding=1), torch.randn(7, 2, 4, 5), torch.randint(3, (7, 4, 5))
    assert_outputs(export(model, (x, y), tmp_path / "bundle").bundle, [model(x)], x, y)


@pytest.mark.slow
def test_further_outputs_are_numbered_and_cost_nothing_in_the_manifest(tmp_path):
    def forward(x, head, unused):
        scores = head(x)
        return scores, {"class": scores.argmax(1), "side": unused(x).tanh()}, x

    layers = nn.Linear(6, 3), nn.Linear(6, 2)
    bundle = export(Fn(forward, *layers), (X, CLASSES), tmp_path / "all", first_is_scores).bundle
    scores, more, _ = forward(X, *layers)
    assert_outputs(bundle, [scores, *more.values(), X])
    plain = export(layers[0], (X, CLASSES), tmp_path / "plain").bundle
    assert bundle.manifest.eval_operations == plain.manifest.eval_operations
    assert bundle.manifest.scoring.parts == plain.manifest.scoring.parts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unfit", "cause"),
    [
        (lambda x, scores, decoder: scores.mean(0), "no batch dimension"),
        (lambda x, scores, decoder: scores > 0, "boolean"),
        (lambda x, scores, decoder: scores.lgamma(), "needs the operator"),
        (lambda x, scores, decoder: scores.bfloat16(), "computes in bfloat16"),
        (lambda x, scores, decoder: scores.double().erf(), "Erf"),
        (lambda x, scores, decoder: scores * (len(x) % 3), "from a size"),
        (lambda x, scores, decoder: decoder(x), "slow evaluation"),
    ],
)
def test_no_output_moves_up_into_the_place_of_one_that_cannot_be_offered(tmp_path, unfit, cause):
    def forward(x, head, decoder):
        scores = head(x)
        return scores, scores.softmax(1), unfit(x, scores, decoder), scores.tanh()

    model = Fn(forward, nn.Linear(6, 3), nn.Sequential(nn.Linear(6, 400), nn.Linear(400, 400)))
    with pytest.warns(UserWarning, match=f"will not get the model's output 3 or any later one .*{cause}"):
        bundle = export(model, (X, CLASSES), tmp_path / "bundle", first_is_scores).bundle
    assert_outputs(bundle, model(X)[:2])
