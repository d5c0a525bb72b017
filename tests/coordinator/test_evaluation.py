"""The reported metrics against PyTorch on the whole file as one batch."""

import functools
import json
import math
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fedwatt_agent.data import Dataset, Subset
from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_agent.training import scoring
from fedwatt_coordinator.run.evaluation import Evaluation, metrics_of
from fedwatt_export import export
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.messages import Score
from fedwatt_wire.schema import from_json, to_json
from tests.support import losses
from tests.support.runs import built_in_metrics

QUICK = ("class_weights", "summed", "smoothed_binary_labels", "contrastive")
NAMES = [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in losses.CASES]


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """Gives a case, its bundle and its data file."""

    @functools.cache
    def prepare(name):
        case, folder = losses.build(name), tmp_path_factory.mktemp(name)
        np.savez(folder / "rows.npz", x=case.x, y=case.y)
        return case, export(case.model, case.example(), folder / "bundle", case.loss).bundle, folder / "rows.npz"

    return prepare


@pytest.fixture(autouse=True)
def _warnings_repeat():
    scoring.warn_once.cache_clear()


def evaluated(bundle, path):
    with closing(Evaluation(bundle, path, built_in_metrics(bundle.manifest, "perplexity"), 1)) as evaluation:
        return evaluation.score(bundle.initial_weights())


def shuffled(case, folder):
    order = np.random.default_rng(0).permutation(losses.ROWS)
    np.savez(folder / "shuffled.npz", x=case.x[order], y=case.y[order])
    return folder / "shuffled.npz"


def device_scores(bundle, path):
    """Of three devices with very different labels, as they arrive. In some cases all the first's labels are ignored."""
    evaluator = OnnxEvaluator(bundle.folder / "evaluate.onnx", bundle.frozen(), 1)
    with closing(Dataset(path, bundle.manifest)) as data:
        shares = [Subset(data, rows) for rows in np.split(np.arange(losses.ROWS), [100, 250])]
        scores = [scoring.score(evaluator, bundle.manifest, share, bundle.initial_weights()) for share in shares]
    return [from_json(to_json(score), Score) for score in scores]


def edited(bundle, folder, edit):
    shutil.copytree(bundle.folder, folder / "edited")
    manifest = json.loads((bundle.folder / "manifest.json").read_text())
    edit(manifest)
    (folder / "edited" / "manifest.json").write_text(json.dumps(manifest))
    return Bundle.open(folder / "edited")


def as_format_1(manifest):
    manifest["format"] = 1
    del manifest["scoring"]


@pytest.mark.parametrize("name", NAMES)
def test_the_metrics_are_pytorchs_on_the_whole_file(prepared, name, tmp_path):
    case, bundle, path = prepared(name)
    expected = {key: value and pytest.approx(value, rel=1e-4) for key, value in case.expected().items()}
    assert evaluated(bundle, path) == expected
    if name not in ("neighbouring_rows", "later_rows_weigh_more", "hinge_on_distant_rows"):
        assert evaluated(bundle, shuffled(case, tmp_path)) == expected

    scores = device_scores(bundle, path)
    pooled = metrics_of(scores, built_in_metrics(bundle.manifest, "perplexity"))
    if case.is_poolable:
        assert pooled == expected
        assert all(len(score.parts) < 10 for score in scores)
    else:
        assert pooled["loss"] == pytest.approx(np.average([score.loss for score in scores], weights=[100, 150, 50]))
        assert [score.parts for score in scores] == [None] * 3, "they would show single rows"


@pytest.mark.slow
def test_a_language_model_keeps_no_logits_between_batches(prepared):
    parts = prepared("shifted_language_model")[1].manifest.scoring.parts
    assert {(part.combine, part.shape) for part in parts} == {("sum", ()), ("size", ())}


def test_more_rows_than_a_pairwise_loss_has_memory_for_give_one_loss_in_any_order(prepared, tmp_path, caplog):
    case, bundle, path = prepared("contrastive")
    assert 2 * 4 * bundle.manifest.scoring.max_rows**2 < 2**30 < 10 * 4 * bundle.manifest.scoring.max_rows**2
    small = edited(bundle, tmp_path, lambda manifest: manifest["scoring"].update(max_rows=100))
    loss = evaluated(small, path)["loss"]
    assert loss == evaluated(small, shuffled(case, tmp_path))["loss"]
    assert loss == pytest.approx(case.expected()["loss"], rel=0.05)
    assert "equal groups" in caplog.text


def test_a_bundle_of_format_1_is_exact_in_one_batch_or_asks_for_a_new_export(prepared, tmp_path, caplog, monkeypatch):
    case, bundle, path = prepared("class_weights")
    old, expected = edited(bundle, tmp_path, as_format_1), case.expected()
    assert evaluated(old, path) == pytest.approx({key: expected[key] for key in ("loss", "accuracy")}, rel=1e-4)
    assert "export the model again" not in caplog.text
    monkeypatch.setattr(scoring, "MAX_SCORING_BYTES", 1000)
    assert evaluated(old, path)["accuracy"] == pytest.approx(expected["accuracy"])
    assert "export the model again" in caplog.text


def test_a_client_of_format_1_counts_right_answers_from_predicted(prepared):
    case, bundle, _ = prepared("smoothed_binary_labels")
    evaluator = OnnxEvaluator(bundle.folder / "evaluate.onnx", [], 1)
    _, predicted = evaluator.run(bundle.initial_weights(), [case.x.numpy(), case.y.numpy()])
    assert (predicted == case.y.numpy()).mean() == pytest.approx(case.expected()["accuracy"])


def test_the_batch_mean_of_an_older_agent_is_used_only_for_want_of_an_exact_loss(prepared, caplog):
    case, bundle, path = prepared("class_weights")
    older, scores = Score(100, 100, 9.0), device_scores(bundle, path)
    mixed = metrics_of([older, *scores], built_in_metrics(bundle.manifest, "loss"))
    assert mixed["loss"] == pytest.approx(case.expected()["loss"], rel=1e-4)
    assert mixed["accuracy"] == pytest.approx((100 + 300 * case.expected()["accuracy"]) / 400)
    assert "upgrade their agents" not in caplog.text
    assert metrics_of([older], built_in_metrics(bundle.manifest, "loss")) == {"loss": 9.0, "accuracy": 1.0}
    assert "upgrade their agents" in caplog.text


@pytest.mark.parametrize("parts", [None, (1.0,), (-1e9,) * 6, (1e308,) * 6])
def test_parts_that_no_data_gives_make_the_pooled_loss_unknown(prepared, parts):
    _, bundle, path = prepared("class_weights")
    first, *rest = device_scores(bundle, path)
    assert len(first.parts) == 6
    assert metrics_of([replace(first, parts=parts), *rest], built_in_metrics(bundle.manifest, "loss"))["loss"] is None


def test_the_loss_on_a_sample_is_that_of_a_small_file_and_infinite_for_broken_weights(prepared):
    case, bundle, path = prepared("class_weights")
    with closing(Evaluation(bundle, path, built_in_metrics(bundle.manifest, "loss"), 1)) as evaluation:
        weights = bundle.initial_weights()
        assert evaluation.loss_on_sample(weights) == pytest.approx(case.expected()["loss"], rel=1e-4)
        assert evaluation.loss_on_sample([np.full_like(array, np.nan) for array in weights]) == math.inf
