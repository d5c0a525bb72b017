"""Models as people write them: those that must export, and mistakes that must be named."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_agent.data import DataError, Dataset
from fedwatt_export import ExportError, export
from fedwatt_export.inspection.example import Example
from fedwatt_export.model_spec import ModelSpec
from tests.support.blocks import Fn
from tests.support.steps import SideBySide

_rng = torch.Generator().manual_seed(0)
X, NUMBERS = torch.randn(16, 6, generator=_rng), torch.randn(16, generator=_rng)
CLASSES, BITS, PAIRS = torch.arange(16) % 3, (NUMBERS > 0).float()[:, None], X[:, :2].flip(0)
HALF_TABLE, BFLOAT_TABLE = PAIRS[:2].half(), torch.ones(3).bfloat16()


def carrying(x, rnn):
    state = getattr(rnn, "state", None)
    output, state = rnn(x.view(-1, 3, 2), state if state is not None and state.shape[1] == len(x) else None)
    rnn.state = state.detach()
    return output[:, -1]


def centring(x, layer):
    means = vars(layer).setdefault("means", {})
    means["x"] = 0.9 * means.get("x", x.mean(0)) + 0.1 * x.mean(0)
    return layer(x - means["x"])


def cooling(x, layer):
    layer.temperature = getattr(layer, "temperature", 1.0) * 0.9999
    return layer(x) / layer.temperature


class Observer(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("high", torch.tensor(-torch.inf))

    def forward(self, x):
        self.high = torch.maximum(self.high, x.max())
        return super().forward(x)


@pytest.mark.parametrize(
    ("model", "y", "loss_fn", "message"),
    [
        (nn.Linear(6, 1), NUMBERS, nn.MSELoss(), r"mse_loss broadcasts \(6, 1\) against \(6,\) to \(6, 6\)"),
        (nn.Linear(6, 1), NUMBERS, lambda o, y: ((o - y) / y).abs().mean(), "sub broadcasts"),
        (nn.Linear(6, 1), BITS[:, 0], lambda o, y: -torch.where(y > 0, o, -o).sigmoid().log().mean(), "where broad"),
        (nn.Linear(6, 1), torch.zeros(16), nn.L1Loss(), "l1_loss broadcasts"),
        (nn.Linear(6, 2), PAIRS, lambda o, y: F.mse_loss(o[:, 0], y[:, 0]) + F.l1_loss(o[:, 1:], y[:, 1]), "l1_loss b"),
        (nn.Linear(6, 2), PAIRS, lambda o, y: 1 - (o[:, None].sigmoid() * y).sum() / y.abs().sum(), "mul broadcasts"),
        (nn.Linear(6, 1), NUMBERS.abs(), nn.PoissonNLLLoss(), "broadcasts"),
        (nn.Linear(6, 1), NUMBERS, lambda o, y: (y - o).abs().mean(), "sub broadcasts"),
        (nn.Linear(6, 2), PAIRS, lambda o, y: ((o - y).square().sum(1) * y[:, :1]).mean(), "mul broadcasts"),
        (nn.Linear(6, 1), BITS, None, "always 0 over one output"),
        (nn.Linear(6, 1), CLASSES % 2, nn.CrossEntropyLoss(), "always 0 over one output"),
        (nn.Sequential(nn.Linear(6, 1), nn.Softmax(1)), BITS, nn.BCELoss(), "every gradient is 0"),
        (nn.Linear(6, 1), BITS, lambda o, y: F.mse_loss(o.sigmoid().round(), y), "every gradient is 0"),
        (Fn(carrying, nn.RNN(2, 3, batch_first=True)), CLASSES, None, "inner.0.state carries a state"),
        (Fn(centring, nn.Linear(6, 3)), CLASSES, None, "inner.0.means carries a state"),
        (Fn(cooling, nn.Linear(6, 3)), CLASSES, None, "inner.0.temperature carries a state"),
        (Observer(), CLASSES, None, "the buffer high starts at infinity"),
        (nn.Linear(6, 3), (CLASSES, BITS), None, "pack them into one tensor"),
        (nn.Linear(6, 3), {"kind": CLASSES, "size": NUMBERS}, None, "pack them into one tensor"),
        (nn.Linear(6, 6), None, None, "without y needs a loss_fn"),
        (Fn(lambda x, layer: layer(x).bfloat16().tanh().float(), nn.Linear(6, 3)), CLASSES, None, "in bfloat16"),
        (Fn(lambda x, layer: layer(x).half().tanh().float(), nn.Linear(6, 3)), CLASSES, None, "in float16"),
        (Fn(lambda x, layer: layer(x) + BFLOAT_TABLE.float(), nn.Linear(6, 3)), CLASSES, None, "in bfloat16"),
    ],
)
def test_a_mistake_is_named(tmp_path, model, y, loss_fn, message):
    with pytest.raises(ExportError, match=message):
        export(model, (X, y), tmp_path / "bundle", loss_fn)


def discrepancy(o, y):
    def kernel(a, b):
        return (-(a[:, None] - b).square().sum(-1)).exp().mean()

    return F.mse_loss(o, y) + kernel(o, o) - 2 * kernel(o, torch.randn_like(o))


def matching(similarities):
    return F.cross_entropy(similarities, torch.arange(len(similarities)))


# The targets and the loss of a model with two outputs.
NO_MISTAKES = {
    "contrastive": (PAIRS, lambda o, y: matching(-(o[:, None] - y).square().sum(-1))),
    "expanded square": (PAIRS, lambda o, y: matching(2 * o @ y.T - (o.square().sum(1, True) + y.square().sum(1)))),
    "discrepancy from a prior": (PAIRS, discrepancy),
    "ranking": (NUMBERS, lambda o, y: (F.softplus(o[:, 0].detach() - o[:, :1]) * (y[:, None] > y)).mean()),
    "all pairs at one rank": (PAIRS, lambda o, y: (o[:, None] - y[None]).abs().mean()),
    "divergence from a prior": (PAIRS, lambda o, y: F.kl_div(o.log_softmax(1), torch.ones(2) / 2, reduction="sum")),
    "selected rows": (NUMBERS, lambda o, y: o[:, :1][y > -9].square().mean()),
    "placeholders that are masked": (0 * PAIRS, lambda o, y: ((o - y).square() * (y != 0)).mean()),
    "placeholders that tie": (0 * BITS, lambda o, y: (F.softplus(o[:, :1].T - o[:, :1]) * (y > y.T)).mean()),
}


@pytest.mark.parametrize("name", NO_MISTAKES)
def test_a_loss_that_only_looks_like_a_mistake_is_taken(name):
    torch.manual_seed(0)
    y, loss_fn = NO_MISTAKES[name]
    assert ModelSpec(nn.Linear(6, 2), Example((X, y)), loss_fn).trained == ["weight", "bias"]


def test_a_sparse_attribute_is_no_carried_state():
    model = nn.Linear(6, 2)
    model.adjacency = torch.eye(3).to_sparse()
    assert ModelSpec(model, Example((X, PAIRS)), F.mse_loss).trained == ["weight", "bias"]


def test_pytorchs_warning_of_a_broadcast_within_rows_is_passed_on(tmp_path):
    with pytest.warns(UserWarning, match="PyTorch warns of the loss: .*broadcasting") as caught:
        export(nn.Linear(6, 3), (X, BITS), tmp_path / "bundle", nn.HuberLoss())
    assert len(caught) == 1


HELPERS = {}
exec("def flatten(x): return x.view(len(x), -1)\ndef mean(x): return x.sum() / len(x)", HELPERS)  # another file's


def remembering(x, layer):
    layer.latest = layer(x)
    if not hasattr(layer, "ramp"):
        layer.ramp = torch.arange(2.0)
    return layer.latest + layer.ramp


def masked_twice(o, y):
    loss = F.mse_loss(o[y > 0], y[y > 0])
    loss += (o[~(y[:, 0] < -1)] - y[~(y[:, 0] < -1)]).abs().mean()
    return loss + F.l1_loss(o.masked_select(y < 1), y.masked_select(y < 1))


def cox(o, y):
    risks = o[y[:, 0].argsort(descending=True, stable=True), 0]
    return (risks.exp().cumsum(0).log() - risks).mean()


ORDINARY = {
    "len in helpers": (
        lambda x, layer: layer(HELPERS["flatten"](x)),
        lambda o, y: HELPERS["mean"]((o - y) ** 2),
    ),
    "a table in float16": (lambda x, layer: layer(x) + HALF_TABLE[(x[:, 0] > 0).long()].float(), F.mse_loss),
    "attributes that change nothing": (remembering, F.mse_loss),
    "masks written twice": (None, masked_twice),
    "sorted by the target": (None, cox),
    "sorted by a flag": (None, lambda o, y: o[(y[:, 0] > 0).argsort(stable=True)].cumsum(0).square().mean()),
    "hardest half": (None, lambda o, y: (o - y).square().sum(1).topk((len(o) + 1) // 2).values.mean()),
    "sorted on both sides": (None, lambda o, y: (o.sort(0).values - y.sort(0).values).abs().mean()),
    "all pairs": (None, lambda o, y: (o[:, :1] - y[None, :, 0]).square().mean() + (o[:, :1] - o[:, 1]).abs().mean()),
    "no gradient at first": (None, lambda o, y: (o.abs() - 3).relu().mean()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_model_trains_as_in_pytorch(tmp_path, name):
    torch.manual_seed(0)
    forward, loss_fn = ORDINARY[name]
    steps = SideBySide(tmp_path, Fn(forward, nn.Linear(6, 2)) if forward else nn.Linear(6, 2), (X, PAIRS), loss_fn)
    for rows in 2, 7, 40:
        steps.assert_same(
            3 * torch.randn(rows, 6), torch.randn(rows, 2).clamp(-0.9, 0.9).index_fill(0, CLASSES[:1], 0.5)
        )


@pytest.mark.slow
def test_labels_may_be_bytes(tmp_path):
    SideBySide(tmp_path, nn.Linear(6, 3), (X, CLASSES.byte())).assert_same(X, CLASSES.byte())


@pytest.mark.slow
def test_autocast_is_float32(tmp_path):
    inside = torch.autocast("cpu", dtype=torch.bfloat16)(lambda x, layer: layer(x).tanh().float())
    steps = SideBySide(tmp_path, Fn(inside, nn.Linear(6, 3)), (X, CLASSES))
    steps.model.function = inside.__wrapped__
    steps.assert_same(X, CLASSES)


@pytest.mark.slow
def test_a_model_without_labels_reads_a_file_with_only_x(tmp_path, mlp_bundle):
    steps = SideBySide(tmp_path, nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 6)), (X, None), nn.MSELoss())
    steps.assert_same(X, X)
    np.savez(tmp_path / "data.npz", x=X)
    np.testing.assert_array_equal(Dataset(tmp_path / "data.npz", steps.bundle.manifest).take(np.arange(16)), [X, X])

    np.savez(tmp_path / "data.npz", x=np.zeros((4, 20)))
    with pytest.raises(DataError, match=r"no array 'y', only 'x'; add the labels, or .* \(x, None\)"):
        Dataset(tmp_path / "data.npz", mlp_bundle.manifest)


class WithExtraState(nn.Linear):
    def __init__(self, make_state):
        super().__init__(6, 3)
        self.make_state, self.loaded = make_state, None

    def get_extra_state(self):
        return self.make_state(self)

    def set_extra_state(self, state):
        self.loaded = state


def saved_state(bundle):
    tensors = (*bundle.manifest.weights, *bundle.manifest.frozen)
    arrays = (*bundle.initial_weights(), *bundle.frozen())
    return {key: torch.tensor(array) for tensor, array in zip(tensors, arrays, strict=True) for key in tensor.keys}


def test_constant_extra_state_is_saved_with_the_weights(tmp_path):
    model = nn.Sequential(WithExtraState(lambda _: torch.tensor([1, 2])))
    model.load_state_dict(saved_state(export(model, (X, CLASSES), tmp_path / "bundle").bundle))
    assert model[0].loaded.tolist() == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("make_state", [lambda _: {"version": 2}, lambda layer: layer.weight.norm()])
def test_export_says_which_extra_state_it_cannot_save(tmp_path, make_state):
    with pytest.warns(UserWarning, match="will lack _extra_state.*strict=False"):
        bundle = export(WithExtraState(make_state), (X, CLASSES), tmp_path / "bundle").bundle
    assert saved_state(bundle).keys() == {"weight", "bias"}
