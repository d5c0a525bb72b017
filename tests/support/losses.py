"""Small models under many spellings of a loss, with PyTorch's figures for them."""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

ROWS = 300
Pair = namedtuple("Pair", "hidden logits")


@dataclass
class Output:
    loss: None
    logits: torch.Tensor
    hidden: tuple


class Net(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, x):
        return self.run(self, x, *self.layers)


@dataclass
class Case:
    """`judged(output, y)` gives the scores and classes of the labels that count, if there is an accuracy."""

    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    loss: Callable
    judged: Callable | None = None
    is_poolable: bool = True

    def example(self):
        rows = torch.arange(8, ROWS, 19)
        return self.x[rows], self.y[rows]

    def expected(self):
        """The metrics of all the rows as one batch, with the perplexity as the stop metric."""
        with torch.no_grad():
            output = self.model.eval()(self.x)
            metrics = {"loss": self.loss(output, self.y).item(), "accuracy": None}
            if self.judged:
                scores, classes = self.judged(self.model(self.x), self.y)
                chosen = scores.argmax(1) if scores.ndim == 2 else scores > 0
                metrics["accuracy"] = (chosen == classes).double().mean().item()
                if scores.ndim == 2:
                    metrics["perplexity"] = F.cross_entropy(scores, classes).exp().item()
        self.model.train()
        return metrics


CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


def build(name):
    torch.manual_seed(0)
    return CASES[name]()


def features():
    return torch.randn(ROWS, 6)


def classes():
    """Sorted and unbalanced, so that no batch is like the whole."""
    return torch.tensor([0] * 200 + [1] * 60 + [2] * 40)


def bits():
    return (classes() > 0).float()[:, None]


def tokens(pad=None):
    ids = torch.randint(3, 40, (ROWS, 6))
    if pad is not None:
        ids[:150, 2:] = pad
    return ids


def plain(output, y):
    return output, y


def all_but(label):
    return lambda output, y: (output[y != label], y[y != label])


def shifted(label):
    return lambda output, y: all_but(label)(output[:, :-1], y[:, 1:])


def yes_or_no(output, y):
    return output.flatten(), y.flatten() > 0.5


def classifier(loss, judged=plain, y=None, run=None, **settings):
    model = Net(run, nn.Linear(6, 3), nn.Linear(6, 3)) if run else nn.Linear(6, 3)
    return Case(model, features(), classes() if y is None else y, loss, judged, **settings)


def regression(loss, **settings):
    return Case(nn.Linear(6, 1), features(), torch.randn(ROWS, 1) * (1 + 3 * bits()), loss, **settings)


def language_model(loss, judged, y, run=lambda _, x, table: table(x), **settings):
    return Case(Net(run, nn.Embedding(40, 40)), y.clamp(min=0), y, loss, judged, **settings)


WEIGHTS = torch.tensor([0.1, 1.5, 2.5])


@case
def class_weights():
    return classifier(nn.CrossEntropyLoss(WEIGHTS))


@case
def summed():
    return regression(nn.MSELoss(reduction="sum"))


@case
def dict_output():
    y = classes()
    y[:130] = -100
    return classifier(
        lambda o, y: F.cross_entropy(o["out"], y),
        lambda o, y: all_but(-100)(o["out"], y),
        y,
        lambda _, x, a, b: {"out": a(x)},
    )


@case
def smoothed_binary_labels():
    return Case(
        nn.Linear(6, 1), features(), bits() * 0.9 + 0.05, nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0)), yes_or_no
    )


@case
def auxiliary_head():
    def loss(output, y):
        return sum(F.cross_entropy(each, y) for each in (output if isinstance(output, tuple) else [output]))

    return classifier(loss, run=lambda model, x, a, b: (a(x), b(x)) if model.training else a(x))


@case
def one_hot_labels():
    return classifier(F.cross_entropy, lambda o, y: (o, y.argmax(1)), F.one_hot(classes()).float())


@case
def shifted_language_model():
    def loss(output, y):
        scores = output.logits[:, :-1].transpose(1, 2)
        return F.cross_entropy(scores, y[:, 1:], ignore_index=1, label_smoothing=0.1) + output.logits.square().mean()

    def run(_, x, table):
        return Output(None, table(x), (table(x).tanh(),))

    return language_model(loss, lambda o, y: shifted(1)(o.logits, y), tokens(pad=1), run)


@case
def two_heads():
    def loss(output, y):
        return F.cross_entropy(output[0], y[:, 0]) + F.cross_entropy(output[1], y[:, 1], ignore_index=2)

    y = torch.stack([classes(), classes().flip(0)], 1)
    y[:130, 0] = -100
    return classifier(loss, None, y, lambda _, x, a, b: (a(x), b(x)))


@case
def root_of_masked_mean_and_penalty():
    def loss(output, y):
        known = y > 0
        return (output - y)[known].square().mean().sqrt() + 0.1 * built.model.weight.square().sum()

    built = regression(loss)
    return built


@case
def dice():
    def loss(p, y):
        return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)

    model = nn.Sequential(nn.Linear(6, 4), nn.Sigmoid())
    y = (torch.rand(ROWS, 4) < 0.1 + 0.6 * bits()).float()
    return Case(model, features(), y, loss, lambda p, y: yes_or_no(p - 0.5, y))


@case
def focal():
    def loss(output, y):
        log_p = output.logits.log_softmax(1)[torch.arange(len(y)), y]
        return -((1 - log_p.exp()) ** 2 * log_p * WEIGHTS[y]).mean()

    return classifier(loss, lambda o, y: (o.logits, y), run=lambda _, x, a, b: Pair(b(x), a(x)))


@case
def contrastive():
    def loss(output, y):
        return ((output @ output.T).sigmoid() - (y[:, None] == y).float()).square().mean()

    return classifier(loss, None, is_poolable=False)


@case
def correlation():
    def loss(output, y):
        a, b = output - output.mean(), y - y.mean()
        return 1 - (a * b).sum() / (a.norm() * b.norm())

    return regression(loss, is_poolable=False)


@case
def largest_error():
    return regression(lambda o, y: (o - y).abs().max() + F.l1_loss(o, y), is_poolable=False)


@case
def neighbouring_rows():
    return regression(lambda o, y: F.mse_loss(o[1:] - o[:-1], y[1:]), is_poolable=False)


@case
def model_with_batch_statistics():
    model = nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3, track_running_stats=False))
    return Case(model, features(), classes(), F.cross_entropy, plain, is_poolable=False)


@case
def probabilities():
    def loss(p, y):
        return F.nll_loss(p.log(), y, WEIGHTS)

    return classifier(loss, lambda p, y: (p.log(), y), run=lambda _, x, a, b: a(x).softmax(1))


@case
def weights_in_a_column():
    def loss(output, y):
        return (F.cross_entropy(output, y[:, 0].long(), reduction="none") * y[:, 1]).sum() / y[:, 1].sum()

    return classifier(loss, lambda o, y: (o, y[:, 0].long()), torch.column_stack([classes(), torch.rand(ROWS)]))


@case
def unlabelled_rows_below_zero():
    def loss(output, y):
        known = y >= 0
        return F.cross_entropy(output[known], y[known])

    y = classes()
    y[:130] = -1
    return classifier(loss, all_but(-1), y)


@case
def scores_pooled_in_the_loss():
    def loss(output, y):
        return F.cross_entropy(output.mean(1), y, WEIGHTS)

    return Case(nn.Linear(6, 3), torch.randn(ROWS, 4, 6), classes(), loss, lambda o, y: (o.mean(1), y))


@case
def margin_taken_in_place():
    def loss(output, y):
        output[torch.arange(len(y)), y] -= 0.5
        return F.cross_entropy(output, y)

    return classifier(loss)


@case
def later_rows_weigh_more():
    def loss(output, y):
        return ((output - y).square()[:, 0] * torch.arange(len(y)).clamp(min=20)).mean()

    return regression(loss, is_poolable=False)


@case
def hinge_on_distant_rows():
    def loss(output, y):
        """Hardly any pair of rows is this far apart, so a small trial sees no term that relates rows."""
        return F.mse_loss(output, y) + F.relu((y - y.flip(0)).abs() - 4).mean()

    return regression(loss, is_poolable=False)


@case
def mask_in_the_output():
    def loss(output, y):
        each = F.cross_entropy(output["logits"].transpose(1, 2), y, reduction="none")
        return (each * output["mask"]).sum() / output["mask"].sum()

    def judged(output, y):
        return output["logits"][output["mask"]], y[output["mask"]]

    return language_model(loss, judged, tokens(), lambda _, x, table: {"logits": table(x), "mask": x > 9})
