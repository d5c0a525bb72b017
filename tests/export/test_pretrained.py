"""Hugging Face and peft models export as they come, and then score and train as they do in PyTorch."""

import copy
import json
import math

import numpy as np
import peft
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from fedwatt_agent.data import DataError, Dataset
from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_agent.training.scoring import score_from_parts
from fedwatt_export import ExportError, bundling, export
from fedwatt_export.inspection.example import LARGE_ROW_VALUES, Example
from fedwatt_export.inspection.free_length import LengthRequest, build_at_best_length
from fedwatt_export.inspection.model_state import ModelState, tensors_of
from fedwatt_export.inspection.preparation import prepared
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.pretrained.made_up_example import DEFAULT_TOKENS, made_up_example, with_labels
from fedwatt_export.tracing import evaluation
from fedwatt_export.verification import batch_sizes
from fedwatt_wire.manifest import EVAL_GRAPH
from tests.support.blocks import Fn
from tests.support.fleet import command
from tests.support.pretrained import VOCABULARY, tiny, tiny_tokenizer, with_lora

TEXTS = ["the cat purrs", "a small red fox hunts", "the dog barks and runs", "a dog"]
CLASSIFIER, LABELS = "SequenceClassification", torch.tensor([0, 2, 1, 1])


def encoded(**more):
    """Return a `BatchEncoding` of `TEXTS`."""
    batch = tiny_tokenizer()(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=True)
    batch.update(more)
    return batch


def checkpointed(model, reentrant):
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    return model


def inspected(model, example=None, loss_fn=None):
    with prepared(model):
        return ModelSpec(model, Example(with_labels(model, example or made_up_example(model))), loss_fn)


def scores_on_device(bundle, path, **arrays):
    np.savez(path, **arrays)
    data, evaluator = Dataset(path, bundle.manifest), OnnxEvaluator(bundle.folder / EVAL_GRAPH, bundle.frozen(), 1)
    batches = np.split(np.arange(data.size), [3])
    return score_from_parts(evaluator, bundle.manifest, data, bundle.initial_weights(), batches)


MODELS = {
    "bert, DoRA, eager attention, float16, several labels": lambda: with_lora(
        tiny("bert", problem_type="multi_label_classification", attn_implementation="eager").half(), use_dora=True
    ),
    "deberta": lambda: with_lora(tiny("deberta-v2"), target_modules=["query_proj"]),
    "distilbert, regression": lambda: tiny("distilbert", num_labels=1),
    "roberta, LoRA, tokens, reentrant": lambda: with_lora(checkpointed(tiny("roberta", "TokenClassification"), True)),
    "gpt2, classifier": lambda: tiny("gpt2", CLASSIFIER),
    "gpt2, LoRA, checkpointing": lambda: with_lora(checkpointed(tiny("gpt2"), False), lora_dropout=0.1),
    "llama, IA3, bfloat16": lambda: peft.get_peft_model(
        tiny("llama").bfloat16(), peft.IA3Config(task_type="CAUSAL_LM")
    ),
    "vit, LoRA": lambda: with_lora(tiny("vit")),
    "dinov2": lambda: tiny("dinov2"),
    "resnet": lambda: tiny("resnet", image_size=16, hidden_sizes=[4], depths=[1]),
    "whisper, LoRA": lambda: with_lora(tiny("whisper")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_alone_exports_unchanged_and_scores_by_its_own_loss(tmp_path, name):
    model = MODELS[name]()
    before, modes = copy.deepcopy(model), [module.training for module in model.modules()]
    bundle = export(model, out=tmp_path / "bundle").bundle
    assert model.config.to_dict() == before.config.to_dict()
    assert [module.training for module in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

    inputs, y = made_up_example(before.float().eval())
    if name == "gpt2, classifier":
        before.config.pad_token_id = before.config.eos_token_id
    expected = before(**inputs, labels=y)
    scores = scores_on_device(bundle, tmp_path / "data.npz", **inputs, labels=y)
    assert scores.loss == pytest.approx(expected.loss.item(), rel=1e-4)
    if "regression" in name:
        assert not bundle.manifest.has_accuracy
        return
    predicted = expected.logits > 0 if y.is_floating_point() else expected.logits.argmax(-1)
    if expected.logits.shape[-1] == VOCABULARY:
        predicted, y = predicted[:, :-1], y[:, 1:]
        assert bundle.manifest.has_perplexity
        with pytest.raises(DataError, match=f"y holds {VOCABULARY}"):
            scores_on_device(bundle, tmp_path / "bad.npz", **inputs, y=torch.full_like(inputs["input_ids"], VOCABULARY))
    assert scores.correct / scores.count == pytest.approx((predicted == y)[y != -100].float().mean().item())


@pytest.mark.slow
def test_a_language_model_without_labels_skips_its_padding(tmp_path):
    model, batch = with_lora(tiny("llama")), {key: encoded()[key] for key in ("input_ids", "attention_mask")}
    scores = scores_on_device(export(model, batch, tmp_path / "bundle").bundle, tmp_path / "data.npz", **batch)
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    assert scores.loss == pytest.approx(model(**batch, labels=labels).loss.item(), rel=1e-4)
    assert scores.count == (labels[:, 1:] != -100).sum()


@pytest.mark.slow
def test_the_command_takes_a_model_alone_and_shows_its_progress(tmp_path):
    tiny("vit").save_pretrained(tmp_path / "base")
    (tmp_path / "model.py").write_text(
        "from transformers import AutoModelForImageClassification as Auto\n"
        "def build(): return Auto.from_pretrained('base', use_kernels=False)"
    )
    result = command("fedwatt", "export", "model.py:build", "--out", "bundle", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["max_abs_diff"] < 1e-4
    assert "s] Tracing the training step" in result.stderr


def on_logits(output, y):
    return F.cross_entropy(output.logits, y)


@pytest.mark.parametrize(
    ("example", "loss_fn", "passes_labels"),
    [
        (lambda: encoded(labels=LABELS), None, True),
        (lambda: (encoded(labels=LABELS), None), on_logits, True),
        (lambda: (encoded(), LABELS), on_logits, False),
        (lambda: (encoded(), LABELS), lambda output, y: output.loss, True),
        (encoded, None, True),
    ],
)
def test_each_form_of_example_and_loss_keeps_the_labels(example, loss_fn, passes_labels):
    spec = inspected(tiny("roberta"), example(), loss_fn)
    assert spec.passes_labels == passes_labels
    assert (spec.labels.classes, spec.labels.is_cross_entropy) == (3, True)
    assert {column.name: column.limit for column in spec.inputs}["input_ids"] == VOCABULARY


def test_a_classifier_without_a_padding_token_skips_any_padding():
    model, batch = tiny("gpt2", CLASSIFIER), encoded()
    del batch["token_type_ids"]
    batch["input_ids"][batch["input_ids"] == 3] = 0  # the end of text becomes the padding token
    alone = [model(ids[mask == 1][None]).logits for ids, mask in zip(*batch.values(), strict=True)]
    with prepared(model):
        torch.testing.assert_close(model.eval()(**batch).logits, torch.cat(alone))
    assert model.config.pad_token_id is None


def dropouts_in_training(model):
    with prepared(model):
        return {name: each.training for name, each in model.named_modules() if isinstance(each, nn.Dropout)}


def test_dropout_is_on_unless_a_backbone_is_frozen_or_was_put_in_evaluation_mode():
    assert all(dropouts_in_training(tiny("bert")).values())
    assert all(dropouts_in_training(with_lora(tiny("bert"), lora_dropout=0.1)).values())
    assert all(dropouts_in_training(nn.Sequential(with_lora(tiny("bert")))).values())
    frozen, chosen = tiny("bert"), with_lora(tiny("bert")).train()
    frozen.bert.requires_grad_(False)
    chosen.bert.eval()
    for model in frozen, chosen:
        assert all(is_on == ("bert." not in name) for name, is_on in dropouts_in_training(model).items())
    with pytest.warns(UserWarning, match="0 is in evaluation mode"):
        assert not any(dropouts_in_training(nn.Sequential(tiny("bert"))).values())


def test_a_frozen_batch_norm_keeps_its_statistics_unless_the_user_has_called_train():
    def updating(model):
        with prepared(model), ModelState(model, tensors_of(model)).active():
            return {name for name, each in model.named_modules() if isinstance(each, nn.BatchNorm2d) and each.training}

    model = tiny("resnet")
    model.resnet.requires_grad_(False).encoder.stages[1].requires_grad_(True)
    everywhere = updating(tiny("resnet"))
    assert updating(model) == {name for name in everywhere if ".stages.1." in name}
    assert updating(model.train()) == everywhere
    assert not updating(with_lora(tiny("resnet")))
    assert not updating(nn.Sequential(nn.BatchNorm2d(3).requires_grad_(False), tiny("vit")).eval())


def test_a_head_that_takes_no_labels_is_told_what_to_give(tmp_path):
    with pytest.raises(ExportError, match=r"QuestionAnswering takes no `labels`.*loss_fn"):
        export(tiny("bert", "QuestionAnswering"), out=tmp_path / "bundle")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value", "off"), [("encoder_layerdrop", 0.1, 0.0), ("apply_spec_augment", True, False)]
)
def test_a_setting_that_cannot_be_traced_is_named(tmp_path, name, value, off):
    model, example = tiny("whisper", **{name: value}), None
    if name == "apply_spec_augment":  # only the whole of Whisper applies it
        decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
        model = tiny("whisper", "SpeechSeq2Seq", **decoder, **{name: value})
        example = {"input_features": torch.randn(4, 8, 20), "labels": torch.randint(9, (4, 6))}
    with pytest.raises(ExportError, match=f"load the model with {name}={off}"):
        export(model, example, tmp_path / "bundle")


@pytest.mark.slow
def test_as_many_classes_as_the_example_has_tokens_do_not_pass_for_a_label_for_each_token():
    settings = {"num_labels": DEFAULT_TOKENS, "problem_type": "multi_label_classification"}
    model, request = tiny("bert", max_position_embeddings=200, **settings), LengthRequest(is_example_made_up=True)
    with prepared(model):
        sized = build_at_best_length(lambda example: example, model, Example(made_up_example(model)), None, request)
    assert [column.shape for column in sized.columns] == [(200,), (200,), (DEFAULT_TOKENS,)]


def test_a_model_without_a_head_or_an_example_is_refused(tmp_path):
    for example in None, encoded(), (encoded(), LABELS):
        with pytest.raises(ExportError, match=r"BertModel has no head and no loss.*AutoModelForSequenceClassification"):
            export(tiny("bert").bert, example, tmp_path / "bundle")
    with pytest.raises(ExportError, match="only a Hugging Face or peft model can do without an example"):
        export(nn.Linear(2, 2), out=tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


class OwnLoss(nn.Module):
    """A plain classifier that is given its labels, and returns what `pack` makes of its loss and scores."""

    def __init__(self, pack):
        super().__init__()
        self.layer, self.pack = nn.Linear(6, 3), pack

    def forward(self, x, labels):
        scores = self.layer(x)
        return self.pack(F.cross_entropy(scores, labels, ignore_index=2), scores)


X, Y = torch.randn(12, 6, generator=torch.Generator().manual_seed(0)), torch.arange(12) % 3
OWN_LOSSES = {
    "dict": (lambda loss, scores: {"loss": loss, "logits": scores}, {"x": X, "labels": Y}, None),
    "as an input": (lambda loss, scores: (scores, loss), ((X, Y), Y), lambda output, y: output[1]),
    "only the loss": (lambda loss, scores: loss, (X, Y), None),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in OWN_LOSSES])
def test_a_plain_model_with_its_own_loss_has_an_accuracy(tmp_path, name):
    torch.manual_seed(0)
    pack, example, loss_fn = OWN_LOSSES[name]
    model = OwnLoss(pack)
    bundle = export(model, example, tmp_path / "bundle", loss_fn).bundle
    arrays = {column.name: X if column.shape else Y for column in bundle.manifest.columns}
    expected = (model.layer(X).argmax(1) == Y)[Y != 2].float().mean().item()
    scores = scores_on_device(bundle, tmp_path / "data.npz", **arrays)
    assert scores.correct / scores.count == pytest.approx(expected)
    assert bundle.manifest.labels.ignored == 2


@pytest.mark.parametrize("reentrant", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_plain_model_may_use_checkpointing_and_bfloat16(tmp_path, reentrant):
    def forward(x, first, second):
        return checkpoint(
            lambda hidden: second(F.dropout(hidden, 0.1, first.training)), first(x), use_reentrant=reentrant
        )

    model = Fn(forward, nn.Linear(6, 4), nn.Linear(4, 3)).bfloat16()
    result = export(model, (X.bfloat16(), Y), tmp_path / "bundle")
    assert [tensor.dtype for tensor in result.bundle.manifest.parameters] == ["float32"] * 4
    assert math.isclose(result.max_abs_diff, 0, abs_tol=1e-5)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@pytest.mark.slow
def test_a_costly_model_is_checked_on_few_rows_and_scored_alike(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3).requires_grad_(False), nn.Flatten(), nn.Linear(16, 3))
    example, loss_fn = (torch.randn(12, 3, 4, 4), Y), nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    usual = export(model, example, tmp_path / "usual", loss_fn).bundle.manifest

    monkeypatch.setattr(evaluation, "MAX_TRIAL_BYTES", 0)
    monkeypatch.setattr(batch_sizes, "MAX_STEP_BYTES", 0)
    rows = []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[0]))
    monkeypatch.setattr(bundling, "report", lambda _: rows.clear())  # leaves the runs after the last trace
    assert export(model, example, tmp_path / "costly", loss_fn).bundle.manifest.scoring.parts == usual.scoring.parts
    assert max(rows) == 4


@pytest.mark.parametrize("features", [6, LARGE_ROW_VALUES])
def test_a_loss_that_needs_more_than_two_rows_is_refused(features):
    def hardest_three(scores, y):
        return F.cross_entropy(scores, y, reduction="none").topk(3).values.mean()

    with pytest.raises(ExportError, match="fails on a batch of 2"):
        inspected(nn.Linear(features, 3), (torch.randn(12, features), Y), hardest_three)


def test_frozen_weights_are_shared_unless_the_model_writes_to_them():
    def forward(x, student, teacher, fixed):
        teacher.weight.data.lerp_(student.weight.data, 0.5)
        return fixed(student(x) + teacher(x))

    student, teacher, fixed = nn.Linear(6, 3), nn.Linear(6, 3).requires_grad_(False), nn.Linear(3, 3)
    model, before = Fn(forward, student, teacher, fixed.requires_grad_(False)), teacher.weight.clone()
    spec = inspected(model, (X, Y))
    shared = {tensor.data_ptr() for tensor in spec.fresh_state().tensors.values()}
    assert fixed.weight.data_ptr() in shared
    assert teacher.weight.data_ptr() not in shared
    assert teacher.weight.equal(before)
