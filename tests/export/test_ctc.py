"""The CTC loss, against PyTorch's in float64."""

import math
from random import Random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.training import eval_batching
from fedwatt_export import ExportError, export
from fedwatt_wire.messages import LocalConfig
from tests.export.test_free_length import assert_steps_as_pytorch, scored
from tests.export.test_parity import assert_cuda_kernels
from tests.support.blocks import Fn
from tests.support.reference import assert_same_steps, trainer_for
from tests.support.traced_steps import TracedStep

FEATURES, CLASSES, PADDING = 3, 4, -1  # few classes, so that labels often repeat


def speller():
    """Return a model that gives (frames, rows, classes) log-probabilities."""
    return Fn(lambda x, layer: (3 * layer(x)).log_softmax(2).transpose(0, 1), nn.Linear(FEATURES, CLASSES))


def utterances(count, frames, width, blank=0, least_frames=None):
    """Return inputs, and targets that hold the padded labels, then the input's length, then the number of labels."""
    labels = (blank + torch.randint(1, CLASSES, (count, width))) % CLASSES
    lengths = torch.randint(width + 1, (count,))
    labels[torch.arange(width) >= lengths[:, None]] = PADDING
    input_lengths = torch.randint(2 * width if least_frames is None else least_frames, frames + 1, (count,))
    return torch.randn(count, frames, FEATURES), torch.column_stack([labels, input_lengths, lengths])


def ctc(is_concatenated=False, **settings):
    def loss(log_probs, y):
        labels = y[:, :-2]
        targets = labels[labels != PADDING] if is_concatenated else labels
        losses = functional.ctc_loss(log_probs, targets, y[:, -2], y[:, -1], **settings)
        return losses.square().mean() if losses.ndim else losses

    return loss


def all_frames(log_probs, labels):
    frames = torch.full((log_probs.size(1),), log_probs.size(0), dtype=torch.long)
    return nn.CTCLoss()(log_probs, labels, frames, (labels != PADDING).sum(1))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_random_settings_match_pytorch(seed):
    rng = Random(seed)
    torch.manual_seed(seed)
    blank, zero_infinity, width = rng.randrange(CLASSES), seed % 2 == 0, rng.choice([1, 2, 4])
    loss = ctc(
        rng.random() < 0.5, blank=blank, reduction=("mean", "sum", "none")[seed % 3], zero_infinity=zero_infinity
    )
    frames = rng.choice([2 * width, 25])
    step = TracedStep(speller(), utterances(8, frames, width, blank), loss)
    for count in 1, 30:  # with `zero_infinity`, some inputs are too short for their targets, or empty
        step.assert_same(utterances(count, frames, width, blank, 0 if zero_infinity else None))


@pytest.mark.slow
def test_a_long_input_keeps_its_digits():
    torch.manual_seed(0)
    TracedStep(speller(), utterances(2, 3000, 100), ctc()).assert_same(utterances(3, 3000, 100), tolerance=1e-4)


@pytest.mark.slow
def test_scores_that_are_not_normalised_get_pytorchs_gradient():
    torch.manual_seed(0)
    model = Fn(lambda x, layer: layer(x).transpose(0, 1), nn.Linear(FEATURES, CLASSES))
    TracedStep(model, utterances(4, 20, 3), ctc()).assert_same(utterances(5, 20, 3))


def test_bad_rows_fail_the_step():
    torch.manual_seed(0)
    step, x = TracedStep(speller(), utterances(4, 20, 2), ctc()), torch.randn(1, 20, FEATURES)
    for row, message in (
        ([1, CLASSES, 20, 2], "a label outside 0 to 3"),
        ([1, PADDING, 20, 2], "a label outside 0 to 3"),
        ([1, 2, 21, 2], "an input length outside 0 to 20"),
        ([1, 2, 20, 3], "a target length outside 0 to 2"),
        ([1, 2, 20, -1], "a target length outside 0 to 2"),
    ):
        with pytest.raises(GraphError, match=f"the loss got {message}"):
            step.ours((x, torch.tensor([row])))
    # Two equal labels need three frames. As in PyTorch, the loss is infinite and training diverges.
    loss, *gradients = step.ours((x, torch.tensor([[1, 1, 2, 2]])))
    assert loss == math.inf
    assert all(np.isnan(gradient).all() for gradient in gradients)


def test_an_example_with_a_bad_label_is_refused(tmp_path):
    with pytest.raises(ExportError, match="a label outside 0 to 3"):
        export(speller(), (torch.randn(4, 9, FEATURES), torch.full((4, 2), 1000)), tmp_path / "bundle", all_frames)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda out, y: functional.ctc_loss(out, y, [len(out)] * len(y), (y.shape[1],) * len(y)),
        lambda out, y: functional.ctc_loss(out, y, [len(out)] * len(y), (y > 0).sum(1).tolist()),
        lambda out, y: functional.ctc_loss(
            out, y.view(-1).int(), torch.IntTensor([len(out)] * len(y)), torch.tensor([3] * len(y))
        ),
    ],
)
def test_lengths_in_lists(loss):
    torch.manual_seed(0)
    x, y = torch.randn(7, 9, FEATURES), torch.randint(1, CLASSES, (7, 3))
    TracedStep(speller(), (x[:4], y[:4]), loss).assert_same((x, y))


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnx", "executorch"])
def test_a_bundle_trains_and_scores_in_batches(tmp_path, monkeypatch, runtime):
    torch.manual_seed(0)
    model, (x, y) = speller(), utterances(20, 18, 4)
    y = y[:, :-2].contiguous()
    bundle = export(model, (x[:8], y[:8]), tmp_path / "bundle", all_frames, runtimes=[runtime]).bundle
    assert set(bundle.manifest.known_answers) == {"sgd", "momentum"}
    assert bundle.manifest.scoring.is_poolable
    assert_steps_as_pytorch(bundle, (x, y), model, lambda each: all_frames(each(x), y), runtime)
    monkeypatch.setattr(eval_batching, "BUDGET_BYTES", 1)
    assert scored(bundle, (x, y)).loss == pytest.approx(all_frames(model(x), y).item(), rel=1e-5)


@pytest.mark.slow
def test_loops_and_packing_run_on_gpus(vulkan, tmp_path):
    def forward(x, gru, layer):
        packed = gru(pack_padded_sequence(x, 15 + (x[:, 0] > 0).sum(1), batch_first=True, enforce_sorted=False))[0]
        return layer(pad_packed_sequence(packed, total_length=x.shape[1])[0]).log_softmax(2)

    torch.manual_seed(0)
    model, (x, y) = Fn(forward, nn.GRU(FEATURES, 4), nn.Linear(4, CLASSES)), utterances(8, 18, 4)
    example, recipe = (x, y[:, :-2].contiguous()), LocalConfig(lr=0.01)
    bundle = export(model, example, tmp_path / "bundle", all_frames).bundle
    gpu = trainer_for(bundle, recipe, provider="webgpu")
    assert_same_steps(gpu, trainer_for(bundle, recipe), bundle, example, recipe)
    assert_cuda_kernels(bundle)


@pytest.mark.slow
def test_a_hugging_face_ctc_head(tmp_path):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    front_end = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3), "num_conv_pos_embeddings": 4}
    config = Wav2Vec2Config(vocab_size=CLASSES, layerdrop=0, apply_spec_augment=False, **sizes, **front_end)
    model, labels = Wav2Vec2ForCTC(config), utterances(6, 20, 4)[1][:, :-2]
    mask = (torch.arange(200) < torch.randint(120, 201, (6, 1))).long()
    data = {"input_values": torch.randn(6, 200), "attention_mask": mask, "labels": labels.masked_fill(labels < 0, -100)}
    bundle = export(model, data, tmp_path / "bundle").bundle
    *inputs, target = data.values()
    expected = model.eval()(**data).loss.item()
    assert scored(bundle, (dict(zip(data, inputs, strict=False)), target)).loss == pytest.approx(expected, rel=1e-4)
