"""Models that pack their sequences, written in the usual ways."""

from random import Random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.training import eval_batching
from fedwatt_export import ExportError, export
from fedwatt_export.inspection.example import Example
from fedwatt_export.inspection.packing import padding_to_width_if_safe, pads_to_width, sorting_when_packing
from tests.export.test_free_length import CLASSES, WORDS, assert_steps_as_pytorch, scored, texts
from tests.export.test_recurrent import KINDS, Reader, rows
from tests.support.traced_steps import TracedStep

STEPS, IGNORED = 20, -100
EXAMPLE = texts([STEPS, 3, 9, 1, 12, 9, 17, 5], STEPS)
SHORT = texts([4, 11, 2, 11, 7], STEPS, seed=1)  # no row is as long as the input is wide


class PackedReader(Reader):
    def __init__(self, rng, kind):
        super().__init__(rng, kind)
        self.batch_first, self.padding_value = rng.random() < 0.5, rng.choice([0, -1.5])
        self.extra_steps = rng.choice([0, 2])

    def run(self, x, initial, lengths):
        padded = x if self.batch_first else x.transpose(0, 1)
        outputs, final = self.rnn(pack_padded_sequence(padded, lengths.cpu(), self.batch_first, False), initial)
        outputs, lengths = pad_packed_sequence(outputs, True, self.padding_value, x.shape[1] + self.extra_steps)
        return outputs / lengths[:, None, None], final


def ragged_rows(count, steps):
    x, y = rows(count, steps)
    return x, torch.randint(1, steps + 1, (count,)), y


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_a_random_layer_matches_pytorch(seed):
    rng = Random(seed)
    torch.manual_seed(seed)
    steps = STEPS if seed < len(KINDS) else 4
    step = TracedStep(PackedReader(rng, KINDS[seed % len(KINDS)]), ragged_rows(4, steps), functional.mse_loss)
    for count in 1, 9:
        step.assert_same(ragged_rows(count, steps))
    x, y = rows(2, steps)
    for length in -1, 0, steps + 1:
        with pytest.raises(GraphError, match=f"got a length outside 1 to {steps}"):
            step.ours((x, torch.tensor([2, length]), y))


class TextModel(nn.Module):
    """`read` takes this model, the tokens and their lengths, and returns what the last layer scores."""

    def __init__(self, read, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.read, self.words, self.dropout = read, nn.Embedding(WORDS, 4), nn.Dropout(dropout)
        self.gru, self.head = nn.GRU(4, 6, batch_first=True, bidirectional=True), nn.Linear(12, CLASSES)

    def packed(self, ids, lengths):
        return self.gru(pack_padded_sequence(self.words(ids), lengths, batch_first=True, enforce_sorted=False))[0]

    def padded(self, ids, lengths):
        return self.dropout(pad_packed_sequence(self.packed(ids, lengths), batch_first=True)[0])

    def forward(self, ids):
        return self.head(self.read(self, ids, (ids != 0).sum(1)))


def last_token(model, ids, lengths):
    return model.padded(ids, lengths)[torch.arange(len(ids)), lengths - 1]


def sorting_itself(model, ids, lengths):
    lengths, order = lengths.sort(descending=True)
    final = model.gru(pack_padded_sequence(model.words(ids[order]), lengths.tolist(), batch_first=True))[1]
    return final.transpose(0, 1).flatten(1)[order.argsort()]


def expecting_sorted_rows(model, ids, lengths):
    packed = pack_padded_sequence(ids, lengths, batch_first=True)
    return model.gru(PackedSequence(model.words(packed.data), packed.batch_sizes))[1].transpose(0, 1).flatten(1)


def tags_of(ids):
    return (ids % CLASSES).masked_fill(ids == 0, IGNORED)


def tag_loss(scores, tags):
    return functional.cross_entropy(scores.view(-1, CLASSES), tags[:, : scores.shape[1]].reshape(-1))


def packed_tag_loss(scores, tags):
    packed = pack_padded_sequence(tags, (tags != IGNORED).sum(1), batch_first=True, enforce_sorted=False)
    return functional.cross_entropy(scores, packed.data)


def assert_trains_and_scores(bundle, data, model, loss_of, monkeypatch, runtime="onnx"):
    assert_steps_as_pytorch(bundle, data, model, loss_of, runtime)
    monkeypatch.setattr(eval_batching, "BUDGET_BYTES", 1)  # so that the rows come in several batches
    assert scored(bundle, data).loss == pytest.approx(loss_of(model).item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "treats_rows_alone"),
    [
        (last_token, True),
        (lambda model, *text: model.padded(*text).mean(1), False),
        (lambda model, *text: model.padded(*text)[:, -1], False),
        (lambda model, *text: model.padded(*text).max(1).values, False),
        (sorting_itself, False),
    ],
)
def test_a_batch_of_short_rows_is_as_in_pytorch(tmp_path, monkeypatch, read, treats_rows_alone):
    model, (x, y) = TextModel(read), SHORT
    bundle = export(model, EXAMPLE, tmp_path / "bundle").bundle
    assert bundle.manifest.scoring.is_poolable == treats_rows_alone
    assert_trains_and_scores(bundle, SHORT, model, lambda each: functional.cross_entropy(each(x), y), monkeypatch)


@pytest.mark.parametrize(
    ("read", "is_safe"),
    [
        (lambda model, *text: model.padded(*text).amax(1), False),
        (lambda model, *text: model.padded(*text).amin(1), False),
        (lambda model, ids, lengths: model.padded(ids, lengths).sum(1) / lengths[:, None], True),
    ],
)
def test_an_extreme_over_time_gets_no_more_padding_even_if_the_example_hides_it(read, is_safe):
    model, (x, y) = TextModel(read), texts([60, 50, 55], 60)
    with torch.no_grad():  # without biases, each output takes both signs within a long row
        for name, weight in model.gru.named_parameters():
            weight.mul_("bias" not in name)
    with sorting_when_packing(), padding_to_width_if_safe(model, Example((x, y)), functional.cross_entropy):
        assert pads_to_width.get() == is_safe


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnx", "executorch"])
def test_a_model_that_expects_sorted_rows_takes_any(tmp_path, monkeypatch, runtime):
    model, (x, y) = TextModel(expecting_sorted_rows), texts([2, 4, 1, 4, 3], 5)
    bundle = export(model, texts([5, 4, 2, 1], 5), tmp_path / "bundle", runtimes=[runtime]).bundle
    order = [1, 3, 4, 0, 2]
    assert_trains_and_scores(
        bundle, (x, y), model, lambda each: functional.cross_entropy(each(x[order]), y[order]), monkeypatch, runtime
    )


@pytest.mark.slow
def test_a_tagger_that_expects_no_spare_padding_has_a_free_length(tmp_path, monkeypatch):
    def whole_loss(scores, tags):
        return functional.cross_entropy(scores.transpose(1, 2), tags)

    model, x = TextModel(TextModel.padded), SHORT[0]
    bundle = export(model, (EXAMPLE[0], tags_of(EXAMPLE[0])), tmp_path / "bundle", whole_loss, max_length=50).bundle
    assert bundle.manifest.max_length == 50
    assert_trains_and_scores(bundle, (x, tags_of(x)), model, lambda each: tag_loss(each(x), tags_of(x)), monkeypatch)

    full = texts([STEPS] * 4, STEPS)[0]  # these rows cannot show what the model does on shorter ones
    with pytest.raises(ExportError, match="give the input's width as total_length"):
        export(model, (full, tags_of(full)), tmp_path / "bundle", whole_loss)


@pytest.mark.slow
def test_a_loss_on_the_packed_data(tmp_path, monkeypatch):
    model, x = TextModel(lambda model, *text: model.packed(*text).data), SHORT[0]
    with pytest.warns(UserWarning, match="will not predict"):
        bundle = export(model, (EXAMPLE[0], tags_of(EXAMPLE[0])), tmp_path / "bundle", packed_tag_loss).bundle
    assert bundle.manifest.scoring.is_poolable
    data = x, tags_of(x)
    assert_trains_and_scores(bundle, data, model, lambda each: packed_tag_loss(each(x), data[1]), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(
    "read",
    [
        lambda model, *text: model.padded(*text).mean(1),
        lambda model, *text: model.dropout(model.packed(*text).data)[:, None].mean(0).expand(len(text[0]), -1),
    ],
)
def test_dropout_on_a_size_that_depends_on_the_lengths(read):
    TracedStep(TextModel(read, dropout=0.3), EXAMPLE, functional.cross_entropy).assert_same(SHORT)


def test_a_sequence_that_loses_its_order_is_refused(tmp_path):
    def read(model, *text):
        return pad_packed_sequence(PackedSequence(*model.packed(*text)[:2]), total_length=STEPS)[0][0]

    with pytest.raises(ExportError, match="must keep the batch_sizes and sorted_indices"):
        export(TextModel(read), EXAMPLE, tmp_path / "bundle")
    with pytest.raises(RuntimeError, match="sorted in decreasing order"):  # PyTorch's own function is back
        pack_padded_sequence(torch.zeros(3, 2), [1, 2])


@pytest.mark.slow
def test_a_mask_as_wide_as_the_largest_length_is_refused_with_a_fix(tmp_path):
    def read(model, ids, lengths):
        is_token = torch.arange(lengths.max()) < lengths[:, None]
        return (model.padded(ids, lengths) * is_token[..., None]).sum(1)

    with pytest.raises(ExportError, match=r"lengths.max\(\)\) do; use tensor operations, or a size"):
        export(TextModel(read), EXAMPLE, tmp_path / "bundle")
