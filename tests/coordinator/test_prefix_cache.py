"""The cache of a frozen prefix, on a device's worker and in the simulator. The whole model's graph is the reference."""

import logging
import shutil
import sqlite3
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import pytest

import fedwatt
from fedwatt_agent.data import DataError, Dataset
from fedwatt_agent.data.images import decoding
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.runtimes.onnx import OnnxTrainer
from fedwatt_agent.runtimes.prefix import PrefixRunner
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.worker import Worker
from fedwatt_agent.training.row_floor import DeclinedError
from fedwatt_agent.training.step_memory import Plan, StepMemory
from fedwatt_coordinator.simulation.fitting import fit_fleet
from fedwatt_coordinator.tuning.tuner import Options, tune
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.frozen import blobs_of, locations
from fedwatt_wire.manifest import MANIFEST_FILE, WEIGHTS_FILE
from fedwatt_wire.messages import Assign, LocalConfig
from fedwatt_wire.schema import to_json
from tests.support.lab import Lab
from tests.support.photos import CLASSES, backbone_model, picture, save, write_photos

pytestmark = pytest.mark.slow
PHOTOS = 48
LOCAL = LocalConfig(batch_size=8, epochs=2, momentum=0.5, holdout=0.3)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return fedwatt.export(*backbone_model(), tmp_path_factory.mktemp("prefix") / "bundle", classes=CLASSES).bundle


def changed(bundle, folder, **fields):
    shutil.copytree(bundle.folder, folder)
    (folder / MANIFEST_FILE).write_text(to_json(replace(bundle.manifest, **fields)))
    return Bundle.open(folder)


@pytest.fixture
def uncut(bundle, tmp_path):
    return changed(bundle, tmp_path / "uncut", prefix=None)


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", range(PHOTOS))


@pytest.fixture
def before_prefix(monkeypatch):
    """A list of functions, each of which gets the number of rows whenever the prefix runs on real data."""
    hooks, run = [], PrefixRunner.run

    def watched(runner, inputs):
        for hook in hooks:
            hook(len(inputs[0]))
        return run(runner, inputs)

    monkeypatch.setattr(PrefixRunner, "run", watched)
    monkeypatch.setattr("fedwatt_agent.runtimes.selection._check_known_answer", lambda *_: None)
    return hooks


@pytest.fixture
def session(tmp_path, before_prefix):
    """Start an agent's worker, and run sessions on it. Return the last one's delta and score, and its prefix's rows."""

    def run(bundle, data, local=LOCAL, state="state", spare_bytes=10**9, sessions=1, on_job=id, screens=False, **names):
        (folder := tmp_path / state).mkdir(exist_ok=True)
        manifest, cache = bundle.manifest, Cache(folder / "cache", max_disk_mb=2000)
        shutil.copy(bundle.folder / MANIFEST_FILE, cache.path(bundle.manifest_blob))
        for blob, path, offset in locations(manifest, bundle.folder).values():
            cache.path(blob).write_bytes(path.read_bytes()[offset : offset + blob.size_bytes])
        needed = {bundle.manifest_blob, *blobs_of(manifest, manifest.files)}
        cache.make_room(needed, 0)
        cache.max_bytes = sum(blob.size_bytes for blob in needed) + spare_bytes
        assign = Assign("run", "s", 0, bundle.manifest_blob, manifest.files[WEIGHTS_FILE], local, 7, 60, **names)
        with closing(Worker("a", data, cache, folder, RuntimeSelection(1, "onnx", "cpu"), 4, {})) as worker:
            for _ in range(sessions):
                if screens:
                    worker.screen(assign)
                before_prefix.append((rows := []).append)
                on_job(job := worker.submit(assign, lambda: None))
                offer = job.result.result()
        return np.append(np.fromfile(worker.delta_path, np.float32), offer.score.loss), sum(rows)

    return run


def assert_same(ours, theirs):
    assert np.abs(theirs[:-1]).max() > 0.01
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def features_file(tmp_path):
    [path] = tmp_path.glob("state/cache/*.features")
    return path


def test_the_suffix_can_be_trained_in_micro_batches(bundle, uncut, photos, session, monkeypatch):
    expected, _ = session(uncut, photos, state="whole")
    monkeypatch.setattr(StepMemory, "plan", lambda memory, *_: Plan(memory, 8, None, 0, is_split=memory.can_split))
    steps, step = [], OnnxTrainer.step
    monkeypatch.setattr(OnnxTrainer, "step", lambda *given: steps.append(len(given[1][0])) or step(*given))
    assert_same(session(bundle, photos)[0], expected)
    assert set(steps) == {1}


def test_each_photo_is_read_once_even_across_a_restart(bundle, uncut, photos, session, monkeypatch):
    expected, _ = session(uncut, photos, state="other")
    first, rows = session(bundle, photos)
    assert rows == PHOTOS
    monkeypatch.delattr(decoding, "read_file")
    second, rows = session(bundle, photos)
    assert rows == 0
    assert_same(first, expected)
    np.testing.assert_array_equal(second, first)


def test_new_data_or_preprocessing_never_gets_stale_features(bundle, uncut, photos, session, tmp_path):
    session(bundle, photos)
    size_bytes = features_file(tmp_path).stat().st_size
    save(picture(99), photos / "cat/0.png")
    (photos / "cat/3.jpg").rename(photos / "dog/3.jpg")
    (photos / "cat/6.png").unlink()
    result, rows = session(bundle, photos)
    assert (rows, features_file(tmp_path).stat().st_size) == (1, size_bytes // PHOTOS * (PHOTOS - 1))
    assert_same(result, session(uncut, photos, state="other")[0])
    other = changed(bundle, tmp_path / "bgr", images=replace(bundle.manifest.images, channels="bgr"))
    assert session(other, photos)[1] == PHOTOS - 1


def test_each_dataset_has_its_own_features_until_it_is_taken_away(bundle, photos, session, tmp_path):
    data = {"a": photos, "b.1": shutil.copytree(photos, tmp_path / "fewer")}
    (tmp_path / "fewer/cat/6.png").unlink()
    assert [session(bundle, data, dataset=name)[1] for name in (*data, *data)] == [PHOTOS, PHOTOS - 1, 0, 0]
    assert session(bundle, {"a": photos}, dataset="a")[1] == 0
    assert features_file(tmp_path).name.endswith(".a.features")
    assert [path.name for path in tmp_path.glob("state/datasets/*")] == ["a"]


def test_a_removed_photo_is_erased_from_an_earlier_models_features_too(bundle, uncut, photos, session, tmp_path):
    session(bundle, photos)
    path, before = features_file(tmp_path), features_file(tmp_path).stat()
    (photos / "cat/6.png").unlink()
    session(uncut, photos)
    assert (path.stat().st_size, path.stat().st_mtime) == (before.st_size // PHOTOS * (PHOTOS - 1), before.st_mtime)
    assert session(bundle, photos)[1] == 0


@pytest.mark.parametrize("screens", [False, True])
def test_nothing_stays_when_all_the_photos_are_removed(bundle, photos, session, tmp_path, screens):
    session(bundle, photos, replace(LOCAL, crop=0.5))
    assert len(list(tmp_path.glob("state/cache/*.*"))) == 2
    for path in list(photos.glob("*/*")):
        path.unlink()
    with pytest.raises(DeclinedError if screens else DataError):
        session(bundle, photos, screens=screens)
    assert list(tmp_path.glob("state/cache/*.*")) == []


def test_a_session_counts_the_rows_that_its_steps_took_through_the_prefix(bundle, uncut, photos, session):
    jobs = []
    session(bundle, photos, sessions=2, on_job=jobs.append)
    session(uncut, photos, on_job=jobs.append)
    assert [job.prefix_rows for job in jobs] == [jobs[0].progress.examples, 0, None]


def test_a_damaged_file_costs_only_its_damaged_rows(bundle, photos, session, tmp_path):
    expected, _ = session(bundle, photos)
    content = bytearray(features_file(tmp_path).read_bytes())
    content[100] ^= 1
    features_file(tmp_path).write_bytes(content[:-5])
    result, rows = session(bundle, photos)
    assert rows == 2
    assert_same(result, expected)


def test_a_small_disk_holds_some_of_the_features(bundle, photos, session, tmp_path):
    one_pass = replace(LOCAL, epochs=1)
    expected, _ = session(bundle, photos, one_pass)
    spare_bytes = features_file(tmp_path).stat().st_size // 4
    result, rows = session(bundle, photos, one_pass, spare_bytes=spare_bytes)
    assert (rows, features_file(tmp_path).stat().st_size) == (PHOTOS * 3 // 4, spare_bytes)
    assert_same(result, expected)
    assert session(bundle, photos, one_pass, spare_bytes=0)[1] == PHOTOS


@pytest.mark.parametrize("keys", [{"flip": True}, {"crop": 0.5}, {"flip": True, "crop": 0.2}])
def test_flips_and_crops_give_the_weights_of_the_whole_model(bundle, uncut, photos, session, keys):
    local = replace(LOCAL, **keys)
    plain, _ = session(bundle, photos)
    result, rows = session(bundle, photos, local, sessions=2)
    assert (rows > 0) == ("crop" in keys)
    assert_same(result, session(uncut, photos, local, state="other")[0])
    assert np.abs(result - plain).max() > 1e-4


def test_arrays_are_cached_on_disk_only_if_they_come_from_a_file(bundle, uncut, photos, session, tmp_path):
    x, y = Dataset(photos, bundle.manifest, tmp_path).take(np.arange(PHOTOS))
    expected, _ = session(uncut, Arrays((x, y)), state="other")
    result, rows = session(bundle, lambda: (x, y), sessions=2)
    assert (rows, list(tmp_path.glob("state/cache/*.*"))) == (0, [])
    assert_same(result, expected)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    assert_same(session(bundle, tmp_path / "data.npz")[0], expected)
    x[5] = 0
    np.savez(tmp_path / "data.npz", x=x, y=y)
    assert session(bundle, tmp_path / "data.npz")[1] == 1


def test_a_cancelled_session_leaves_its_features_for_the_next(bundle, photos, session, before_prefix):
    jobs, done = SimpleQueue(), []

    def cancel(rows):
        done.append(rows)
        jobs.get(timeout=60).is_cancelled = True

    before_prefix.append(cancel)
    with pytest.raises(CancelledError):
        session(bundle, photos, on_job=jobs.put)
    before_prefix.clear()
    assert len(done) == 1
    assert session(bundle, photos)[1] == PHOTOS - done[0]


def test_a_photo_that_is_removed_in_mid_session_is_left_out(bundle, uncut, photos, session, before_prefix, caplog):
    caplog.set_level(logging.INFO)
    before_prefix.append(lambda _: shutil.rmtree(photos / "owl", ignore_errors=True))
    result, _ = session(bundle, photos)
    assert "changed while it was in use" in caplog.text
    assert_same(result, session(uncut, photos, state="other")[0])


def test_a_simulation_has_the_same_weights_and_pays_for_the_prefix_once(bundle, uncut, photos, tmp_path):
    write_photos(tmp_path / "held", range(100, 130))
    simulation = {"data": "photos", "devices": 2, "partition": "dirichlet", "alpha": 5, "centralised": True}
    keys = {"eval_data": "held", "local": {"batch_size": 8, "flip": True}, "simulation": simulation}
    cut, whole = Lab(tmp_path, bundle.folder), Lab(tmp_path, uncut.folder)
    ours, theirs = cut.simulate("cut", threads=2, **keys), whole.simulate("whole", **keys)
    assert ours["metrics"] == pytest.approx(theirs["metrics"], abs=1e-5)
    for name, tensor in whole.weights().items():
        np.testing.assert_allclose(cut.weights()[name], tensor, atol=1e-5)
    cached_s, plain_s = ([each["stepping_s"] for each in lab.sessions("device = 'device-1'")] for lab in (cut, whole))
    assert cached_s[0] == pytest.approx(plain_s[0], rel=0.05)
    # With flips, half of the rows of the second pass have been seen, and three quarters of the third.
    assert cached_s[0] - cached_s[1] == pytest.approx(2 * (cached_s[1] - cached_s[2]), rel=1e-3)
    assert cached_s[2] < 0.7 * plain_s[2]


def test_the_pilots_of_the_tuner_share_their_features(bundle, photos, tmp_path, before_prefix):
    write_photos(tmp_path / "held", range(100, 130))
    keys = {"eval_data": "held", "stop": {"metric": "accuracy", "target": 0.9, "max_versions": 3}}
    task = Lab(tmp_path, bundle.folder).task(simulation={"data": "photos", "devices": 2}, **keys)
    before_prefix.append((rows := []).append)
    assert len(tune(task, tmp_path / "tuned.toml", Options(max_pilots=3, threads=1))["pilots"]) > 1
    assert sum(rows) == PHOTOS + 30


@pytest.mark.parametrize("local", [{"flip": True}, {"steps": 1}])
def test_a_fit_knows_that_later_sessions_also_run_the_prefix(bundle, photos, tmp_path, local):
    lab, times_s = Lab(tmp_path, bundle.folder), []
    for hardware in {"gflops": 0.1}, {"fit": "run-1"}:
        simulation = {"data": "photos", "devices": 2} | hardware
        lab.simulate(eval_data=None, local={"batch_size": 8} | local, stop={"max_versions": 5}, simulation=simulation)
        times_s.append([each["stepping_s"] for each in lab.sessions()])
    assert times_s[1] == pytest.approx(times_s[0], rel=0.1)


def test_a_fit_is_not_misled_by_features_from_an_earlier_run(bundle, photos, tmp_path):
    simulation = {"data": "photos", "devices": 2, "gflops": 0.1}
    keys = {"local": {"batch_size": 8, "flip": True}, "stop": {"max_versions": 5}, "simulation": simulation}
    Lab(tmp_path, bundle.folder).simulate(eval_data=None, **keys)
    with closing(sqlite3.connect(tmp_path / "run-1/run.db")) as db, db:  # as if the run had begun with its third round
        db.execute("DELETE FROM sessions WHERE version < 2")
    fitted = fit_fleet([str(tmp_path / "run-1")], lambda _: None).hardware["device-1"]
    assert fitted.flops == pytest.approx(1e8, rel=0.15)


def test_each_folder_of_class_folders_is_a_simulated_device(bundle, tmp_path):
    write_photos(tmp_path / "fleet/anna", range(9))
    write_photos(tmp_path / "fleet/ben", range(9, 30, 3))
    lab = Lab(tmp_path, bundle.folder)
    for data in "fleet", ["fleet/anna", "fleet/ben"]:
        lab.simulate(eval_data=None, simulation={"data": data})
        assert {(each["device"], each["examples"]) for each in lab.sessions()} == {("anna", 9), ("ben", 7)}
