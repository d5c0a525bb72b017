"""The service's folder, and submitting tasks while no service runs."""

import contextlib
import shutil
from dataclasses import replace

import numpy as np
import pytest

import fedwatt
from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.inputs import copy_inputs, files_of_part
from fedwatt_coordinator.daemon.originals import Originals
from fedwatt_coordinator.run.starting import starting_weights
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.store.model_file import state_dict_of
from fedwatt_coordinator.store.tensor_file import write_tensors
from fedwatt_wire import FedwattError
from tests.support.samples import blobs


def test_only_a_private_folder_is_used(tmp_path, folder):
    assert folder.path.stat().st_mode & 0o777 == 0o700
    for path in folder.path, folder.inputs:
        path.chmod(0o770)
        with pytest.raises(FedwattError, match="other users may write"):
            fedwatt.Service(folder.path).tasks()
        path.chmod(0o700)
    with pytest.raises(FedwattError, match="no service is here"):
        ServiceFolder(tmp_path)
    folder.queue.path.write_bytes(b"not a database" * 100)
    with pytest.raises(FedwattError, match="damaged"):
        ServiceFolder(folder.path)


def test_a_folder_that_was_made_under_a_umask_of_002_is_closed_to_the_group(tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "service.log").touch()
    for path in tmp_path, tmp_path / "logs":
        path.chmod(0o775)
    ServiceFolder(tmp_path, create=True)
    assert tmp_path.stat().st_mode & 0o777 == 0o755


def test_a_refused_task_leaves_nothing(tmp_path, folder, mlp_bundle):
    service, task = fedwatt.Service(folder.path), fedwatt.Task(bundle=mlp_bundle.folder)
    assert service.submit(task, " Taken ")["state"] == "queued"
    (folder.runs / "Old@2").mkdir()
    for name in "Taken", "taken", "old", "../up", "a/b", "..", "", "a@2", "x" * 65:
        with pytest.raises(FedwattError, match=r"exists already|cannot be used"):
            service.submit(task, name)
    (tmp_path / "exits.py").write_text("raise SystemExit")
    parts = [{"callbacks": part} for part in (print, "gone.py:F", f"{tmp_path}/exits.py:F")]
    for keys in {"bundle": tmp_path}, {"eval_data": "gone.npz"}, *parts:
        with pytest.raises(FedwattError):
            service.submit(replace(task, **keys), "new")
    assert [task["name"] for task in service.tasks()] == ["Taken"]
    assert len([*folder.inputs.iterdir()]) == 1
    assert service.pause("TAKEN")["state"] == "paused"
    with pytest.raises(FedwattError, match="no task is called 'other'"):
        service.resume("other")


def test_a_task_needs_neither_its_files_nor_the_folders_path(tmp_path, folder, mlp_bundle):
    shutil.copytree(mlp_bundle.folder, (own := tmp_path / "own") / "bundle")
    np.savez(own / "test.npz", **dict(zip("xy", blobs(20, 0), strict=True)))
    weights = [array + 1 for array in mlp_bundle.initial_weights()]
    write_tensors(own / "old.safetensors", state_dict_of(mlp_bundle, weights), {})
    paths = {"bundle": own / "bundle", "eval_data": own / "test.npz", "start_from": own / "old.safetensors"}
    fedwatt.Service(folder.path).submit(fedwatt.Task(**paths), "a")
    shutil.rmtree(own)
    moved = ServiceFolder(folder.path.rename(tmp_path / "moved"))
    task = moved.task_of(moved.queue.get("a"))
    assert all(map(np.array_equal, starting_weights(task, mlp_bundle), weights))
    ServedRun(task, moved.run_path("a")).close()


def test_a_run_that_has_a_version_is_replaced_only_by_a_task_that_can_resume_it(folder, mlp_bundle):
    service, task = fedwatt.Service(folder.path), fedwatt.Task(bundle=mlp_bundle.folder)
    service.submit(task, "a")
    with contextlib.closing(ServedRun(task, folder.run_path("a"))) as run:
        run.db.add_version(replace(run.latest, version=1), ())
        run.db.commit()
    with pytest.raises(FedwattError, match="cannot go on with another dataset"):
        service.submit(replace(task, dataset="other"), "a", replace=True)
    assert service.submit(replace(task, priority=3), "a", replace=True)["priority"] == 3
    assert [path.name for path in folder.inputs.iterdir()] == [folder.queue.get("a").inputs]


def test_photos_keep_their_classes_and_a_series_its_place(tmp_path, folder, mlp_bundle):
    for name in "photos/cat/a.jpg", "photos/dog/a.jpg", "grid.csv":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "photos/bird").mkdir()
    keys = {"eval_data": tmp_path / "photos", "carbon": {"intensity": f"FR={tmp_path}/grid.csv"}}
    task = copy_inputs(fedwatt.Task(bundle=mlp_bundle.folder, **keys), mlp_bundle, [], folder.inputs)
    photos, (place, _, series) = folder.inputs / task.eval_data, task.carbon.intensity[0].partition("=")
    assert sorted(path.name for path in photos.iterdir()) == ["bird", "cat", "dog"]
    assert (photos / "dog/a.jpg").read_text() == "photos/dog/a.jpg"
    assert (place, (folder.inputs / series).read_text()) == ("FR", "grid.csv")
    originals = Originals(folder.inputs)
    for text in "tomorrow", "":  # a file that is being overwritten is empty for a moment
        (tmp_path / "grid.csv").write_text(text)
        originals.refresh()
    (tmp_path / "grid.csv").unlink()
    originals.refresh()
    assert (folder.inputs / series).read_text() == "tomorrow"


def test_a_part_brings_the_files_that_it_mentions(tmp_path):
    needed = {
        "part.py": f"import near, json\nfrom loose import one\nopen('prior.json'), '../up.txt', 'data', '{'x' * 999}'",
        "near.py": "def later():\n    from package.inner import thing\n    import_module('named')",
        "loose/one.py": "from . import two",
        "package/__init__.py": "",
        "package/table.csv": "",
    } | dict.fromkeys(["loose/two.py", "named.py", "prior.json"], "")
    for name, text in (needed | dict.fromkeys(["other.py", "loose/three.py", "data/big", "../up.txt"], "")).items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text)
    assert files_of_part(tmp_path / "code/part.py") == {tmp_path / "code" / name for name in needed}
