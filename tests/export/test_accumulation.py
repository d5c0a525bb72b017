"""A step in micro-batches is the whole batch's step, or else the bundle or the trainer refuses it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_agent.data import Dataset
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.training import loop
from fedwatt_agent.training.accumulation import MicroBatchTrainer, UnevenSharesError
from fedwatt_export import export
from fedwatt_wire.messages import LocalConfig
from tests.support.losses import Net
from tests.support.reference import trainer_for

pytestmark = pytest.mark.slow

ROWS, CLASSES = 12, 3
WEIGHTS = torch.tensor([0.1, 1.5, 2.5])


def classes():
    """The example has the first four rows, none of which is ignored. A micro-batch of the rest has no label at all."""
    return torch.tensor([0, 1, 2, 0, -100, -100, -100, -100, 2, 2, -100, 1])


def numbers():
    """Losses below skip negative targets, which the example does not have."""
    return torch.rand(ROWS, CLASSES) + 0.1 - 2 * (classes() < 0)[:, None]


def masked_mean(output, y):
    return ((output - y).square() * (y > 0)).sum() / ((y > 0).sum() + 1e-3)


def with_hinge(partners):
    """Return a loss that compares each row with another, by a term that is 0 on most data."""
    return lambda output, y: F.mse_loss(output, y) + F.relu((output - partners(output)).square() - 1e3).mean()


class ClipsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-100, 100))


class CentresGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad - grad.mean(0))


EXACT = {
    "ignored labels": (F.cross_entropy, classes),
    "class weights and smoothing": (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), classes),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), classes),
    "mean and a constant": (lambda output, y: F.mse_loss(output, y) + 0.5 * output.abs().mean(0).sum() + 1, numbers),
    "masked mean": (masked_mean, numbers),
    "selection": (lambda output, y: F.l1_loss(output[y > 0], y[y > 0]), numbers),
    "each row looks itself up": (lambda output, y: output[torch.arange(len(y)), y.argmax(1)].square().mean(), numbers),
    "over the batch size": (lambda output, y: (output - y).square().sum() * (1 / y.max()) / len(y), numbers),
}
UNEVEN = {
    "two divisors": (lambda output, y: F.cross_entropy(output, y) + output.square().mean(), classes),
    "a term without a count": (lambda output, y: (output - y).square().sum() / (y > 0).sum(), numbers),
}
NOT_EXACT = {
    "root": lambda output, y: F.mse_loss(output, y).sqrt(),
    "sum and mean": lambda output, y: F.mse_loss(output, y) + 1e-6 * output.square().sum(),
    "faint batch statistics": lambda output, y: F.mse_loss(output + 1e-6 * output.mean(0), y),
    "pairs of rows": lambda output, y: (output @ y.T).logsumexp(1).mean(),
    "rows reversed": lambda output, y: F.mse_loss(output.flip(0), y),
    "hinge on reversed rows": with_hinge(lambda output: output.flip(0)),
    "hinge on the next row": with_hinge(lambda output: output[(torch.arange(len(output)) + 1) % len(output)]),
    "divisor from the output": lambda output, y: (output - y).square().sum() / (output > -1e6).sum(),
    "clipped gradient": lambda output, y: F.mse_loss(ClipsGradient.apply(output), y),
    "centred gradient": lambda output, y: F.mse_loss(CentresGradient.apply(output), y),
}


def exported_with(folder, loss_fn, targets, model=None):
    torch.manual_seed(0)
    x, y = torch.randn(ROWS, 6), targets()
    bundle = export(model or nn.Linear(6, CLASSES), (x[:4], y[:4]), folder / "bundle", loss_fn).bundle
    return bundle, [x.numpy(), y.numpy()]


def stepped(bundle, batch, most_rows=None):
    local = LocalConfig(lr=0.1)
    trainer = trainer_for(bundle, local)
    if most_rows:
        trainer = MicroBatchTrainer(trainer, bundle.manifest, lambda _: most_rows)
    trainer.start(bundle.initial_weights(), local)
    return [trainer.step(batch), *trainer.weights()]


def assert_all_close(ours, theirs):
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("name", EXACT)
def test_micro_batches_give_the_step_of_the_whole_batch(tmp_path, name):
    bundle, batch = exported_with(tmp_path, *EXACT[name])
    for most_rows in 1, 4, 5:
        assert_all_close(stepped(bundle, batch, most_rows), stepped(bundle, batch))


@pytest.mark.parametrize("name", UNEVEN)
def test_a_batch_is_split_only_if_all_terms_weigh_its_rows_alike(tmp_path, name):
    bundle, batch = exported_with(tmp_path, *UNEVEN[name])
    even = [column[:4] for column in batch]
    assert_all_close(stepped(bundle, even, 3), stepped(bundle, even))
    with pytest.raises(UnevenSharesError):
        stepped(bundle, batch, 4)


@pytest.mark.parametrize("name", NOT_EXACT)
def test_a_loss_that_relates_rows_is_never_split(tmp_path, name):
    assert exported_with(tmp_path, NOT_EXACT[name], numbers)[0].manifest.accumulation is None


@pytest.mark.parametrize("has_buffers", [True, False])
def test_batch_normalisation_is_never_split(tmp_path, has_buffers):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4, track_running_stats=has_buffers), nn.Linear(4, CLASSES))
    assert exported_with(tmp_path, F.cross_entropy, classes, model)[0].manifest.accumulation is None


def noisy_tokens(_, ids, table, head):
    """Draws large and small arrays, with the rows first, the places first, or no rows."""
    hidden = F.dropout(table(ids), 0.3).transpose(0, 1).contiguous()
    hidden = F.dropout(hidden.tanh(), 0.2) * (1 + 0.1 * torch.randn(hidden.shape[-1]))
    return F.dropout(head(hidden).transpose(0, 1).contiguous(), 0.1).transpose(1, 2)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    torch.manual_seed(0)
    ids = torch.randint(1, 20, (40, 15)) * (torch.arange(15) < torch.randint(4, 16, (40, 1)))
    labels = torch.where(ids > 0, ids % CLASSES, -100)
    model = Net(noisy_tokens, nn.Embedding(20, 601, padding_idx=0), nn.Linear(601, CLASSES))
    bundle = export(model, (ids, labels), tmp_path_factory.mktemp("tagger") / "bundle", max_length=15).bundle
    return bundle, Dataset(Arrays((ids.numpy(), labels.numpy())), bundle.manifest)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"momentum": 0.9, "weight_decay": 0.1, "proximal_mu": 0.5},
        {"momentum": 0.5, "clip_norm": 0.5},
        {"optimizer": "adamw", "lr": 1e-3, "eps": 1e-5, "weight_decay": 0.1, "proximal_mu": 0.5, "clip_norm": 1.0},
    ],
)
def test_a_session_has_the_same_dropout_and_optimiser_in_micro_batches(tagger, settings):
    (bundle, data), local = tagger, LocalConfig(**{"batch_size": 17, "epochs": 2, "lr": 0.01} | settings)
    assert bundle.manifest.max_length
    whole = trainer_for(bundle, local)
    split = MicroBatchTrainer(trainer_for(bundle, local), bundle.manifest, lambda length: 70 // length)
    results = []
    for trainer in split, whole:
        losses = [done.loss for done in loop.train(trainer, bundle.manifest, data, bundle.initial_weights(), local, 5)]
        results.append([losses, *trainer.weights()])
    assert_all_close(*results)
    assert not np.allclose(results[0][-2], bundle.initial_weights()[-2], atol=1e-4)
