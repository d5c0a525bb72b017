"""Local tensors and fine-tuning, in the sessions of a real agent's worker."""

import os
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fedwatt_agent.data.source import Arrays
from fedwatt_agent.device.final_model import ModelStore
from fedwatt_agent.device.local_store import MAX_RUNS, LocalStore
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.residuals import Residuals
from fedwatt_agent.service.worker import Worker
from fedwatt_agent.session import Availability
from fedwatt_agent.training.loop import DivergedError, TrainingError
from fedwatt_agent.training.personalising import is_clearly_worse
from fedwatt_agent.training.transforms import DeviceTransform
from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.local_tensors import Split
from fedwatt_wire.manifest import MANIFEST_FILE, WEIGHTS_FILE
from fedwatt_wire.messages import Assign, Compression, LocalConfig, Personalisation, PersonalScores, Score
from fedwatt_wire.tensor_bytes import pack
from tests.support.samples import assign, blobs

HEAD = Personalisation((4, 5))
FINAL = {"final": "tag", "only_scores": True}


class Nosy(DeviceTransform):
    def apply(self, delta, session):
        assert list(delta) == ["0.weight", "0.bias", "2.weight", "2.bias"]
        return delta


@pytest.fixture
def split(mlp_bundle):
    return Split(mlp_bundle.manifest, HEAD.local)


@pytest.fixture
def session(tmp_path, mlp_bundle):
    """Return a function that runs one session on a newly started worker, and returns its offer."""
    manifest, cache = mlp_bundle.manifest, Cache(tmp_path / "cache")
    for name, blob in {**manifest.files, MANIFEST_FILE: mlp_bundle.manifest_blob}.items():
        shutil.copy(mlp_bundle.folder / name, cache.path(blob))
    files = mlp_bundle.manifest_blob, manifest.files[WEIGHTS_FILE]
    plain = Assign("run", "s", 0, *files, LocalConfig(holdout=0.2), 7, 60, personal=HEAD)

    def run(rows=100, **terms):
        runtimes = RuntimeSelection(1, "onnx", "cpu")
        with closing(Worker("a", Arrays(blobs(rows, 0)), cache, tmp_path, runtimes, 8, {"Nosy": Nosy()})) as worker:
            return worker.submit(replace(plain, **terms), lambda: None).result.result()

    return run


def test_no_transform_residual_or_upload_has_a_place_for_them(session, split, tmp_path):
    for name, earlier in ("s1", None), ("s2", "s1"):
        offer = session(session=name, residual_of=earlier, compression=Compression("int8"), transforms=("Nosy",))
        assert offer.delta.size_bytes == encoded_bytes(split.shared, "int8")
        assert Residuals(tmp_path / "cache", None).path(name).stat().st_size == encoded_bytes(split.shared, "none")


def test_they_persist_within_a_run_and_are_not_inherited(session):
    first, second = session().score.loss, session().score.loss
    assert second < first
    assert session(run="another").score.loss == first
    assert session(personal=Personalisation((5,))).score.loss == first
    assert session().score.loss < second


def test_a_session_that_diverges_leaves_them_as_they_were(session, split, tmp_path):
    session()
    before = pack(LocalStore(tmp_path, "run", split).read())
    session(recipe=LocalConfig(steps=3, lr=30))  # the weights stay finite
    with pytest.raises(DivergedError):
        session(recipe=LocalConfig(steps=9, lr=1e9))
    assert pack(LocalStore(tmp_path, "run", split).read()) == before != b""


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-40], lambda data: b"\0" * 8 + data[8:]])
def test_a_damaged_file_is_named_and_not_used(session, tmp_path, caplog, damage):
    first = session().score.loss
    [path] = (tmp_path / "personal").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert session().score.loss == first
    assert f"{path} is damaged" in caplog.text


def test_only_the_runs_that_trained_longest_ago_are_forgotten(split, tmp_path, mlp_bundle):
    stores = [LocalStore(tmp_path, f"run{number}", split) for number in range(MAX_RUNS + 1)]
    for number, store in enumerate(stores):
        store.write(mlp_bundle.initial_weights()[4:])
        os.utime(next(tmp_path.glob(f"personal/run{number}-*")), (number, number))
    assert [bool(store.read()) for store in stores] == [False] + [True] * MAX_RUNS


def test_the_final_model_gets_its_own_copy_and_an_untrained_one_does_not_replace_it(session, split, tmp_path):
    session()
    head, models = LocalStore(tmp_path, "run", split).read(), ModelStore(tmp_path)
    assert session(**FINAL).personal == PersonalScores()
    session()
    with pytest.raises(TrainingError, match="has not been able to train its local tensors"):
        session(run="another", **FINAL)
    model = models.read()
    weights = list(read_tensors(split.manifest.weights, models.path(model.weights)))
    personal = list(read_tensors(split.manifest.weights, models.path(model.personal)))
    np.testing.assert_equal(personal, weights[:4] + head)


@pytest.mark.parametrize(("rows", "batch_size"), [(6, 32), (100, 1)])
def test_below_the_row_floor_a_device_fine_tunes_but_sends_no_figure(session, tmp_path, rows, batch_size):
    personal = Personalisation(fine_tuning=LocalConfig(batch_size, steps=2), uses_data=True)
    assert session(rows, personal=personal, **FINAL).personal == PersonalScores()
    assert ModelStore(tmp_path).read().personal


def test_fine_tuning_that_scores_clearly_worse_is_not_what_predict_uses(session, split, tmp_path, mlp_bundle):
    session(recipe=LocalConfig(steps=200, holdout=0.2))
    personal = replace(HEAD, fine_tuning=LocalConfig(steps=1, lr=100), uses_data=True)
    scores = session(personal=personal, **FINAL).personal
    assert (scores.undone, scores.fine_tuned.correct < scores.with_local.correct) == ("worse", True)
    models, head = ModelStore(tmp_path), LocalStore(tmp_path, "run", split).read()
    assert models.path(models.read().personal).read_bytes() == pack(mlp_bundle.initial_weights()[:4] + head)
    assert session(personal=replace(personal, local=()), **FINAL).personal.undone == "worse"
    assert models.read().personal is None


@pytest.mark.parametrize(
    ("before", "after", "is_worse"),
    [
        ((26, 2.0), (14, 1.0), True),
        ((26, 1.0), (25, 1.05), False),  # within chance
        ((20, 1.0), (28, 3.0), False),  # it has only grown too sure
        ((8, 1.0), (10, 9000.0), True),  # a ruined model may guess luckily
        ((0, 1.0), (0, 1.2), True),  # a regression has no labels to get right
        ((0, -1.0), (0, -0.95), False),
        ((0, 1.0), (0, None), True),
        ((0, None), (0, 9.0), False),
    ],
)
def test_clearly_worse_is_beyond_chance(before, after, is_worse):
    assert is_clearly_worse(Score(30, *after), Score(30, *before)) is is_worse


def test_only_a_delivery_that_uses_the_data_needs_the_training_conditions():
    plain, on_battery = replace(assign(), personal=HEAD, **FINAL), Availability("on battery")
    assert on_battery.obstacle_to(plain) == ""
    assert on_battery.obstacle_to(replace(plain, personal=replace(HEAD, uses_data=True))) == "on battery"
