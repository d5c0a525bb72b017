"""Sequences of free length give PyTorch's results, and a model that they would change keeps a fixed length."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedwatt
from fedwatt_agent.bench import bench
from fedwatt_agent.data import Dataset
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.runtimes import selection
from fedwatt_agent.runtimes.noise import draw
from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_agent.training import eval_batching
from fedwatt_agent.training.row_floor import has_rows
from fedwatt_agent.training.scoring import score
from fedwatt_export import ExportError
from fedwatt_export.inspection.example import Example
from fedwatt_export.inspection.free_length import LengthRequest, build_at_best_length
from fedwatt_wire.manifest import EVAL_GRAPH, PerBatch, graph_file
from fedwatt_wire.messages import LocalConfig

WORDS, WIDTH, CLASSES = 30, 8, 3


def texts(lengths, width, seed=0):
    """Return tokens from 1 up, padded with 0, and a class for each row."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, WORDS, (len(lengths), width)) * (np.arange(width) < np.array(lengths)[:, None])
    return torch.tensor(ids), torch.arange(len(lengths)) % CLASSES


def masked_mean(x, is_token):
    return (x * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)


class Classifier(nn.Module):
    def __init__(self, pool=masked_mean, positions=100, features=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(positions, WIDTH)
        self.pool, self.head = pool, nn.Linear(features, CLASSES)

    def forward(self, ids):
        return self.head(self.pool(torch.tanh(self.words(ids) + self.places(torch.arange(ids.shape[1]))), ids != 0))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(WIDTH, WIDTH)

    def forward(self, x, is_token):
        states = [self.cell(x[:, 0])]
        for at in range(1, x.shape[1]):
            states.append(self.cell(x[:, at], states[-1]))
        return masked_mean(torch.stack(states, 1), is_token)


class LanguageModel(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout, batch_first=True)

    def forward(self, ids):
        x, is_later = self.words(ids), torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        return self.head(x + self.attention(x, x, x, attn_mask=is_later, need_weights=False)[0])


def next_token_loss(scores, ids):
    return functional.cross_entropy(scores[:, :-1].transpose(1, 2), ids[:, 1:], ignore_index=0)


EXAMPLE = texts([16, 9, 4, 12], 16)


def scored(bundle, data):
    evaluator = OnnxEvaluator(bundle.folder / EVAL_GRAPH, bundle.frozen(), threads=1)
    return score(evaluator, bundle.manifest, Dataset(Arrays(data), bundle.manifest), bundle.initial_weights())


def assert_steps_as_pytorch(bundle, data, model, loss_of, runtime="onnx"):
    """Compare one step on all of `data` with that of `model`, whose loss on the untrimmed data is `loss_of(model)`."""
    manifest, model = bundle.manifest, copy.deepcopy(model)
    rows = Dataset(Arrays(data), manifest)
    batch = rows.take(np.arange(rows.size))
    trainer = selection.load(runtime, "cpu", bundle.folder / graph_file(runtime, "sgd"), manifest, bundle.frozen(), 1)
    trainer.start(bundle.initial_weights(), LocalConfig(lr=0.5))
    noise = draw(manifest.train_noise, rows.size, np.random.default_rng(0), manifest.length_of(batch))
    loss, expected = trainer.step(batch + noise), loss_of(model)
    expected.backward()
    torch.optim.SGD(model.parameters(), 0.5).step()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for tensor, ours in zip(manifest.weights, trainer.weights(), strict=True):
        np.testing.assert_allclose(ours, model.state_dict()[tensor.keys[0]], atol=2e-5)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return fedwatt.export(Classifier(), EXAMPLE, tmp_path_factory.mktemp("free") / "bundle", max_length=100).bundle


@pytest.mark.parametrize("lengths", [[1, 1], [2], [5, 3, 1], [100, 7]])
def test_a_step_at_any_length_is_pytorchs(bundle, lengths):
    x, y = texts(lengths, 100)
    assert (bundle.manifest.max_length, bundle.manifest.features) == (100, ["free_length"])
    assert_steps_as_pytorch(bundle, (x, y), Classifier(), lambda model: functional.cross_entropy(model(x), y))


@pytest.mark.parametrize("budget_bytes", [1, 10**5, 10**9])
def test_scores_do_not_depend_on_the_batches(bundle, monkeypatch, budget_bytes):
    monkeypatch.setattr(eval_batching, "BUDGET_BYTES", budget_bytes)
    x, y = texts(np.random.default_rng(0).integers(1, 101, 200), 100)
    result, output = scored(bundle, (x, y)), Classifier()(x)
    assert result.loss == pytest.approx(functional.cross_entropy(output, y).item(), rel=1e-5)
    assert (result.count, result.correct) == (200, int((output.argmax(1) == y).sum()))


def test_simulated_time_follows_the_rows_lengths(bundle, tmp_path):
    def simulated_s(name, length, **keys):
        x, y = texts(np.random.default_rng(0).integers(length // 2, length + 1, 40), 100)
        np.savez(tmp_path / f"{name}.npz", x=x, y=y)
        data = str(tmp_path / f"{name}.npz")
        fleet = keys or {"gflops": [1e-4], "step_overhead_s": [0.0]}
        simulation = {"data": data, "devices": 2, "centralised": True, **fleet}
        task = fedwatt.Task(
            bundle=bundle.folder,
            eval_data=data,
            local={"batch_size": 8},
            stop={"max_versions": 2},
            simulation=simulation,
        )
        return fedwatt.simulate(task, tmp_path / name).report()["duration_s"]

    short_s = simulated_s("short", 10)
    assert simulated_s("long", 100) > 4 * short_s
    assert simulated_s("fitted", 10, fit=str(tmp_path / "short")) == pytest.approx(short_s, rel=0.1)


def test_the_default_maximum_is_short_where_every_batch_would_cost_it():
    def default(model, example, loss_fn=functional.cross_entropy, **keys):
        request = LengthRequest(has_tokenizer=True, **keys)
        return build_at_best_length(lambda sized: sized.lengths[-1], model, Example(example), loss_fn, request)

    assert default(Classifier(positions=1000), EXAMPLE) == 512
    assert default(Classifier(positions=1000), EXAMPLE, is_for_executorch=True) == 128
    assert default(LanguageModel(), (EXAMPLE[0], None), next_token_loss) == 128


@pytest.mark.slow
def test_the_baseline_trains_on_the_cached_features_of_sequences(tmp_path):
    class Deep(Classifier):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(WIDTH, 512), nn.ReLU(), nn.Linear(512, 512), nn.Linear(512, WIDTH))

        def forward(self, ids, attention_mask):
            return self.head(masked_mean(self.layers(self.words(ids)), attention_mask))

    model, (x, y) = Deep().requires_grad_(False), texts(np.random.default_rng(0).integers(2, 17, 40), 16)
    model.head.requires_grad_(True)
    inputs, data = {"ids": x, "attention_mask": (x != 0).long()}, str(tmp_path / "data.npz")
    assert fedwatt.export(model, (inputs, y), tmp_path / "bundle", max_length=100).bundle.manifest.prefix
    np.savez(data, **inputs, y=y)
    simulation = {"data": data, "devices": 2, "centralised": True}
    task = fedwatt.Task(tmp_path / "bundle", eval_data=data, stop={"max_versions": 1}, simulation=simulation)
    assert len(fedwatt.simulate(task, tmp_path / "run").curve()) == 2


def test_bench_takes_a_length(bundle):
    short, long = (bench(bundle, 4, 1, "onnx", "cpu", duration_s=0, length=length) for length in (10, 100))
    assert (short.length, long.length) == (10, 100)
    assert long.operations > 4 * short.operations


@pytest.mark.parametrize(
    ("max_length", "message"), [(101, "at most 100 tokens; give --max-length 100"), (0, "whole number from 1")]
)
def test_a_maximum_that_the_model_cannot_take_is_refused(tmp_path, max_length, message):
    with pytest.raises(ExportError, match=message):
        fedwatt.export(Classifier(), EXAMPLE, tmp_path / "bundle", max_length=max_length)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Classifier(lambda x, is_token: x.mean(1)), "depends on how much padding"),
        (Classifier(lambda x, is_token: x.flatten(1), features=20 * WIDTH), "fails on rows of another length"),
        (Classifier(Recurrent()), "loops over the places"),
        (Classifier(lambda x, mask: masked_mean(x, mask) * (2 if x.shape[1] == 18 else 1)), "rows of length 18"),
    ],
)
def test_the_length_stays_fixed_where_a_free_one_would_be_wrong(tmp_path, model, cause):
    with pytest.warns(UserWarning, match=f"a length of 20.*{cause}"):
        bundle = fedwatt.export(model, EXAMPLE, tmp_path / "bundle", max_length=20).bundle
    x, y = texts([18, 3], 20)
    assert (bundle.manifest.max_length, bundle.manifest.inputs[0].shape) == (None, (20,))
    assert_steps_as_pytorch(bundle, (x, y), model, lambda model: functional.cross_entropy(model(x), y))


@pytest.mark.slow
def test_a_plain_language_model_with_a_large_maximum(tmp_path):
    model = LanguageModel(dropout=0.1)
    bundle = fedwatt.export(model, (EXAMPLE[0], None), tmp_path / "bundle", next_token_loss, max_length=10**6).bundle
    assert [noise.size(3, 50) for noise in bundle.manifest.train_noise] == [3 * 2 * 50**2]
    x, _ = texts([1500, 1, 2, 40, 41], 1500)
    result, output = scored(bundle, (x, None)), model.eval()(x)
    assert result.loss == pytest.approx(next_token_loss(output, x).item(), rel=1e-5)
    assert result.cross_entropy == pytest.approx(result.loss, rel=1e-5)
    assert result.correct == int(((output[:, :-1].argmax(2) == x[:, 1:]) & (x[:, 1:] != 0)).sum())
    # The row of one token has nothing to predict, and does not count towards the row floor.
    data = Dataset(Arrays((x, None)), bundle.manifest)
    assert [has_rows(data, bundle.manifest, rows) for rows in (4, 5)] == [True, False]


@pytest.mark.slow
def test_executorch_takes_every_batch_up_to_its_limits(tmp_path):
    from fedwatt_export.to_executorch.convert import planned_batch

    model, options = Classifier(), {"runtimes": ["executorch"], "max_length": 100}
    bundle = fedwatt.export(model, EXAMPLE, tmp_path / "bundle", max_batch=20, **options).bundle
    for lengths in [1], [100] * 20:
        x, y = texts(lengths, 100)
        loss_of = lambda model, x=x, y=y: functional.cross_entropy(model(x), y)  # noqa: E731
        assert_steps_as_pytorch(bundle, (x, y), model, loss_of, "executorch")
    for row_bytes, expected in (10**6, 32), (2**28, 16), (2**29, 8):
        assert planned_batch(PerBatch(0, row_bytes), 100, None) == expected
    with pytest.raises(ExportError, match="lower --max-batch or --max-length"):
        planned_batch(PerBatch(0, 2**29), 100, 9)


@pytest.mark.slow
def test_a_hugging_face_language_model_with_long_prompts_and_left_padding(tmp_path):
    from tests.support.pretrained import POSITIONS, tiny

    def encoded(ids, prompt):
        labels = ids.masked_fill((ids == 0) | (torch.arange(ids.shape[1]) < prompt), -100)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}

    model = tiny("gpt2", attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)
    bundle = fedwatt.export(model, encoded(texts([30, 28], 30)[0], prompt=25), tmp_path / "bundle").bundle
    assert bundle.manifest.max_length == POSITIONS
    lengths = [POSITIONS, 2, 17]
    right = encoded(texts(lengths, POSITIONS)[0], prompt=0)
    left = {
        name: torch.stack([row.roll(POSITIONS - length) for row, length in zip(array, lengths, strict=True)])
        for name, array in right.items()
    }
    assert scored(bundle, left).loss == pytest.approx(model(**right).loss.item(), rel=1e-5)
    assert_steps_as_pytorch(bundle, left, model, lambda model: model(**right).loss)
