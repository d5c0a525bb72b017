"""A run folder that was damaged, or copied in part, loses no weights."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from fedwatt_coordinator.dashboard.page import write_page
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.report.text import notes
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from tests.support.runs import add_version


@pytest.fixture
def task(mlp_bundle):
    return Task(str(mlp_bundle.folder), server=Server(optimizer="adam"))


def serve(task, folder, versions, *, finishes=True):
    with closing(ServedRun(task, folder)) as run:
        for _ in range(versions):
            add_version(run)
        if finishes:
            run.finish("done")
        return run.latest


def weights_in(folder):
    paths = [*folder.rglob("*.safetensors"), *folder.rglob("*.weights"), *folder.rglob("*.optimizer")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.mark.parametrize("versions", [1, 4])
@pytest.mark.parametrize("finishes", [False, True])
def test_an_empty_database_is_refused(task, tmp_path, versions, finishes):
    serve(task, tmp_path, versions, finishes=finishes)
    before = weights_in(tmp_path)
    (tmp_path / "run.db").write_bytes(b"")
    with pytest.raises(FedwattError, match=r"run\.db: it is empty, but the folder has later weights"):
        ServedRun(task, tmp_path)
    assert weights_in(tmp_path) == before
    assert (tmp_path / "run.db").read_bytes() == b""


def test_the_log_beside_an_emptied_database_is_kept(task, tmp_path):
    with closing(ServedRun(task, tmp_path / "run")) as run:
        add_version(run)
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    (copy / "run.db").write_bytes(b"")
    before = (copy / "run.db-wal").read_bytes()
    for action in lambda: ServedRun(task, copy), lambda: summarise(copy):
        with pytest.raises(FedwattError, match=r"it is empty beside its run\.db-wal"):
            action()
    assert (copy / "run.db-wal").read_bytes() == before


def test_a_simulation_does_not_take_over_a_run_with_an_empty_database(task, lab):
    serve(task, lab.folder / "run", 2)
    before = weights_in(lab.folder / "run")
    (lab.folder / "run/run.db").write_bytes(b"")
    with pytest.raises(FedwattError, match="it is empty"):
        lab.simulate("run")
    assert weights_in(lab.folder / "run") == before


def test_a_live_run_that_is_copied_without_its_log_has_every_version(task, tmp_path):
    with closing(ServedRun(task, tmp_path / "run")) as run:
        for _ in range(3):
            add_version(run)
        shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns("run.db-*"))
    assert serve(task, tmp_path / "copy", 0) == run.latest


@pytest.mark.parametrize("lost", [1, 2])
def test_an_older_database_destroys_no_later_weights(task, tmp_path, lost):
    serve(task, tmp_path, 2)
    older = (tmp_path / "run.db").read_bytes()
    serve(task, tmp_path, lost)
    before = weights_in(tmp_path)
    (tmp_path / "run.db").write_bytes(older)
    if lost > 1:
        with pytest.raises(FedwattError, match="it ends at version 2"):
            ServedRun(task, tmp_path)
        assert weights_in(tmp_path) == before
    else:  # as after a crash
        assert serve(task, tmp_path, 0).version == 2
        assert set(before.values()) <= set(weights_in(tmp_path).values())


@pytest.mark.parametrize("damage", ["header", "cut", "pages", "task", "table", "foreign", "text", "json"])
def test_a_damaged_database_gets_a_message(task, tmp_path, damage):
    serve(task, tmp_path, 2)
    path, before = tmp_path / "run.db", weights_in(tmp_path)
    whole = path.read_bytes()
    spoilt = {"header": b"x" * 100 + whole[100:], "cut": whole[:9000], "pages": whole[:4096].ljust(len(whole), b"x")}
    spoilt |= {"text": whole.replace(b"TABLE days", b"TA\xffLE days")}
    statements = {
        "json": "UPDATE versions SET metrics = '{'",
        "task": "UPDATE run SET task = '{'",
        "table": "DROP TABLE sessions",
        "foreign": "PRAGMA user_version = 0",
    }
    if damage in spoilt:
        path.write_bytes(spoilt[damage])
    else:
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(statements[damage])
    for action in lambda: ServedRun(task, tmp_path), lambda: summarise(tmp_path):
        with pytest.raises(FedwattError, match=r"run\.db"):
            action()
    assert weights_in(tmp_path) == before


@pytest.mark.parametrize("part", ["weights", "optimizer"])
@pytest.mark.parametrize("versions", [1, 3])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(task, tmp_path, caplog, part, versions):
    whole = serve(task, tmp_path, versions)
    model = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / f"checkpoints/{versions:06}.{part}").write_bytes(b"torn")
    assert serve(task, tmp_path, 1).sha256 == whole.sha256
    assert f"{versions:06}.{part} is missing or damaged, so the run falls back to version {versions - 1}" in caplog.text
    assert summarise(tmp_path)["sessions"]["by_outcome"] == {"accepted": versions, "interrupted": 1}
    assert (tmp_path / "set-aside/1-model.safetensors").read_bytes() == model


def test_a_refused_resume_takes_no_version_back(task, tmp_path):
    serve(task, tmp_path, 2)
    (tmp_path / "checkpoints/000002.weights").unlink()
    with pytest.raises(FedwattError, match="seed changed"):
        ServedRun(replace(task, seed=1), tmp_path)
    assert summarise(tmp_path)["versions"] == 2


def test_the_model_file_is_never_older_than_the_report_says(task, tmp_path):
    serve(task, tmp_path, 1)
    first = (tmp_path / "model.safetensors").read_bytes()
    serve(task, tmp_path, 1, finishes=False)
    assert not (tmp_path / "model.safetensors").exists()
    assert (tmp_path / "previous-model.safetensors").read_bytes() == first

    (tmp_path / "model.safetensors").write_bytes(first)
    assert "model.safetensors is that of version 1" in " ".join(notes(summarise(tmp_path)))
    serve(task, tmp_path, 0)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    assert (tmp_path / "model.safetensors").read_bytes() != first


def test_the_users_own_weights_in_the_folder_are_kept(task, tmp_path):
    serve(task, tmp_path, 1)
    (tmp_path / "model.safetensors").write_bytes(b"my model")
    (tmp_path / "checkpoints/best.weights").write_bytes(b"my checkpoint")
    (tmp_path / "previous-model.safetensors").write_bytes(b"my copy")
    serve(task, tmp_path, 3)
    assert {b"my model", b"my copy", b"my checkpoint"} <= set(weights_in(tmp_path).values())


def test_a_saved_page_replaces_only_an_earlier_one(task, tmp_path):
    serve(task, run := tmp_path / "run", 1)
    for _ in range(2):
        write_page(run, tmp_path / "report.html")
    (tmp_path / "index.html").write_text("<!doctype html><title>Mine</title>")
    for path in tmp_path / "index.html", run / "model.safetensors", run / "run.db":
        before = path.read_bytes()
        with pytest.raises(FedwattError, match="is no report page"):
            write_page(run, path)
        assert path.read_bytes() == before
    for path, cause in (tmp_path, "it is a folder"), (tmp_path / "no/report.html", "there is no folder"):
        with pytest.raises(FedwattError, match=cause):
            write_page(run, path)
