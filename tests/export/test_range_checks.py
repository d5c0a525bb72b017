"""A label or index is refused exactly where PyTorch raises on it."""

from contextlib import closing

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_agent.data import DataError
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_coordinator.run.evaluation import Evaluation
from fedwatt_export import export
from tests.support.blocks import Fn
from tests.support.runs import built_in_metrics
from tests.support.steps import SideBySide

TABLE = torch.arange(9.0).view(3, 3)


def assigned(scores, index):
    scores = scores.clone()
    scores[torch.arange(len(index)), index] = 0
    return scores


# Each takes scores of shape (N, 3), and N indices that came from a column of floats.
USES = {
    "embedding": lambda s, i: s * F.embedding(i, TABLE),
    "subscript": lambda s, i: s * TABLE[i],
    "inner subscript": lambda s, i: s[torch.arange(len(i)), i],
    "cross-entropy": lambda s, i: F.cross_entropy(s, i, ignore_index=-2, reduction="sum"),
    "binary cross-entropy": lambda s, i: F.binary_cross_entropy(s[:, 0].sigmoid(), i / 2),
    "shifted": lambda s, i: s * F.embedding((i + 1).int(), TABLE),
    "bag": lambda s, i: s * F.embedding_bag(i[:, None], TABLE),
    "index_select": lambda s, i: s * TABLE.index_select(0, i),
    "gather": lambda s, i: s.gather(1, i[:, None]),
    "take_along_dim": lambda s, i: s.take_along_dim(i[:, None], 1),
    "take": lambda s, i: s[:, 0] * TABLE[0].take(i),
    "scatter": lambda s, i: s * torch.zeros_like(s).scatter_(1, i[:, None], 1.0),
    "scatter_add": lambda s, i: s.scatter_add(1, i[:, None], s[:, :1]),
    "index_add": lambda s, i: torch.zeros(3, 3).index_add_(0, i, s).square(),
    "index_fill": lambda s, i: s.index_fill(1, i, 0),
    "assignment": assigned,
    "one_hot": lambda s, i: s * F.one_hot(i, 3),
    "mean cross-entropy": F.cross_entropy,
    "smoothed": lambda s, i: F.cross_entropy(s, i, TABLE[1], label_smoothing=0.1),
    "nll": lambda s, i: F.nll_loss(s, i),
    "nll of images": lambda s, i: F.nll_loss(s[..., None, None], i[:, None, None]),
    "margin": F.multi_margin_loss,
    "categorical": lambda s, i: torch.distributions.Categorical(logits=s).log_prob(i),
    "probability": lambda s, i: F.binary_cross_entropy(s[:, 0].sigmoid() * i / 8 + (i > 1), torch.ones(len(i))),
}


@pytest.mark.slow
@pytest.mark.parametrize(("runtime", "count"), [("onnx", len(USES)), ("executorch", 1)])
def test_the_step_fails_exactly_where_pytorch_does(tmp_path, runtime, count):
    torch.manual_seed(0)
    uses = dict(list(USES.items())[:count])

    def loss(output, y):
        return sum(use(output["scores"], y[:, at].long()).mean() for at, use in enumerate(uses.values()))

    model = Fn(lambda x, layer: {"scores": layer(x)}, nn.Linear(4, 3))
    x, valid = torch.randn(6, 4), torch.randint(2, (6, count)).float()
    steps = SideBySide(tmp_path, model, (x, valid), loss, runtime)
    for at, name in enumerate(uses):
        refused = 0
        for value in -4, -3, -2, -1, 2, 3, 255:
            y = valid.clone()
            y[3, at] = value
            try:
                steps.pytorch(x, y)
            except (IndexError, RuntimeError, ValueError):
                refused += 1
                with pytest.raises(GraphError, match=r"outside -?\d to \d|out of range"):
                    steps.ours(x, y)
                    pytest.fail(f"{name} took {value}")
            else:
                steps.assert_same(x, y)
        assert refused or name == "take_along_dim", name


def test_eval_data_with_a_missing_category_is_refused_by_the_layers_name(tmp_path):
    model = Fn(lambda x, table: table(x[:, 0].long()) * x[:, 1:], nn.Embedding(5, 3))
    x, y = torch.randint(5, (16, 2)).float(), torch.randint(3, (16,))
    bundle = export(model, (x, y), tmp_path / "bundle").bundle
    x[7, 0] = -1
    np.savez(tmp_path / "test.npz", x=x, y=y)
    message = r"test.npz does not fit the model: layer 'inner.0' \(Embedding\) got an index outside 0 to 4"
    with (
        pytest.raises(DataError, match=message),
        closing(Evaluation(bundle, tmp_path / "test.npz", built_in_metrics(bundle.manifest, "loss"), 1)) as held,
    ):
        held.score(bundle.initial_weights())


@pytest.mark.parametrize("name", ["mlp", pytest.param("transformer", marks=pytest.mark.slow)])
def test_what_the_data_file_was_checked_for_costs_the_step_nothing(exported, name):
    graph = onnx.load(exported(name).folder / "train_sgd.onnx").graph
    assert [node.name for node in graph.node if node.name.startswith("check")] == []
