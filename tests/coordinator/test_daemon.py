"""The service's folder, `submit` and the supervisor, without a broker or a task's process."""

import contextlib
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedwatt
from fedwatt_coordinator.daemon import supervisor
from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.inputs import copy_inputs, files_of_part
from fedwatt_coordinator.daemon.originals import Originals
from fedwatt_coordinator.daemon.process import Outcome
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.report.projection import status
from fedwatt_coordinator.run.starting import starting_weights
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.store.heartbeat import Activity
from fedwatt_coordinator.store.model_file import state_dict_of
from fedwatt_coordinator.store.tensor_file import write_tensors
from fedwatt_coordinator.task.loading import stored_form
from fedwatt_coordinator.upkeep.removing import remove
from fedwatt_wire import FedwattError
from fedwatt_wire.files import lock_folder
from fedwatt_wire.schema import to_json
from tests.support.fleet import rows_of
from tests.support.samples import blobs


@pytest.fixture
def folder(tmp_path):
    return ServiceFolder(tmp_path / "dir", create=True)


def entry_of(name, **keys):
    task = fedwatt.Task(bundle="b", **keys)
    return Entry(name, stored_form(task), "inputs", task.priority, time.time())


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


def test_a_task_is_cancelled_and_removed_while_the_service_is_down(folder, mlp_bundle):
    service, task = fedwatt.Service(folder.path), fedwatt.Task(bundle=mlp_bundle.folder)
    service.submit(task, "a")
    with contextlib.closing(ServedRun(task, folder.run_path("a"))) as run:
        run.db.add_session(Lease("s", "device", 0, 0, 0.0, 1.0, task.local), time.time())
        run.db.commit()
    assert "fedwatt tasks" in status(folder.run_path("a"))["condition"]["remedy"]
    with pytest.raises(FedwattError, match="cancel it first"):
        service.remove("a")
    service.cancel("a")
    with lock_folder(folder.run_path("a"), ""), pytest.raises(FedwattError, match="in use"):
        remove(folder, folder.queue.get("a"))
    [kept] = service.remove("A")["runs"]
    assert rows_of(kept, "SELECT outcome FROM sessions") == [{"outcome": "interrupted"}]
    assert (service.tasks(), [*folder.inputs.iterdir()]) == ([], [])
    assert service.submit(task, "a")["version"] is None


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


COMMANDS = [Entry.paused, Entry.resumed, Entry.cancelled]
NEXT = {
    "queued": lambda entry: entry.started(1000.0),
    "running": lambda entry: entry.finished("done"),
    "waiting": Entry.repeated,
}
THRICE = entry_of("a", repeat={"every": "1h", "times": 3})


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*COMMANDS, None, None, None, None]), max_size=20))
def test_commands_neither_skip_nor_add_a_repeat(steps):
    entry, finished, was_cancelled = THRICE, set(), False
    for command in steps:
        if command is None and entry.state == "running":
            finished.add(entry.number)
        with contextlib.suppress(FedwattError):
            entry = (command or NEXT.get(entry.state, lambda same: same))(entry)
        assert finished >= set(range(1, entry.number))
        assert entry.number <= 3
        assert entry.state != "finished" or finished == {1, 2, 3}
        assert entry.state == "cancelled" or not was_cancelled
        was_cancelled = entry.state == "cancelled"


class Process:
    """Stands in for a `TaskProcess`, and ends when the test says so."""

    is_stopping = has_ended = has_hung = False
    outcome, cause, started_unix_s, run_path = None, "died", 0.0, Path()

    def __init__(self, entry, stays_finished):
        self.stays_finished = stays_finished

    def stop(self):
        self.is_stopping = self.has_ended = True

    def poll(self):
        return self.has_ended

    def close(self):
        pass


class Bench:
    def __init__(self, folder, max_tasks, *entries):
        self.queue, self.supervisor = folder.queue, supervisor.Supervisor(folder, Process, max_tasks)
        for entry in entries:
            self.queue.put(entry.name, lambda _, entry=entry: entry)

    def running(self):
        """Let the supervisor act, and return the tasks that then have a process."""
        for _ in range(2):
            self.supervisor.poll()
            self.supervisor.record_ends()
            self.supervisor.reconcile(may_start=True)
        return set(self.supervisor.processes)

    def end(self, name, outcome=None):
        vars(self.supervisor.processes[name]).update(has_ended=True, outcome=outcome)
        return self.running()


def test_tasks_start_by_priority_and_keep_their_places_over_a_restart(folder):
    bench = Bench(folder, 2, entry_of("a"), entry_of("b"), entry_of("c", priority=1), entry_of("d"))
    assert bench.running() == {"a", "c"}
    bench.queue.change("a", Entry.paused)
    assert bench.running() == {"b", "c"}
    bench = Bench(folder, 2, entry_of("e", priority=5))
    assert bench.running() == {"b", "c"}
    assert bench.end("b", Outcome("no good", has_failed=True)) == {"c", "e"}
    assert bench.end("c", Outcome("done")) == {"d", "e"}
    assert Bench(folder, 1).running() == {"e"}
    states = [entry.state for entry in folder.queue.entries()]
    assert states == ["paused", "failed", "finished", "queued", "running"]


def test_a_task_that_keeps_dying_fails_and_can_be_tried_again(folder, monkeypatch):
    bench = Bench(folder, 1, entry_of("a"))
    monkeypatch.setattr(supervisor, "BACKOFF_S", 0)
    assert bench.running() == {"a"}
    assert [bench.end("a") for _ in range(4)] == [{"a"}] * 3 + [set()]
    assert "4 times" in folder.queue.get("a").detail
    folder.queue.change("a", Entry.resumed)
    monkeypatch.setattr(supervisor, "BACKOFF_S", 1000)
    assert (bench.running(), bench.end("a"), folder.queue.get("a").state) == ({"a"}, set(), "running")


def test_tasks_without_devices_do_not_block_the_queue(folder, mlp_bundle, monkeypatch):
    monkeypatch.setattr(supervisor, "IDLE_CHECK_EVERY_S", 0)
    for name in "ab":
        with contextlib.closing(ServedRun(fedwatt.Task(bundle=mlp_bundle.folder), folder.run_path(name))) as run:
            run.db.set_heartbeat(time.time(), to_json(Activity("idle", since_unix_s=0)))
            run.db.commit()
    bench = Bench(folder, 1, entry_of("a", priority=2), entry_of("b", priority=1), entry_of("c"))
    assert [bench.running() for _ in range(4)][2:] == [{"c"}, {"c"}]
    monkeypatch.setattr(Process, "started_unix_s", time.time())
    assert bench.end("c", Outcome("done")) == {"a"}


def test_missed_repeats_make_one_run(folder):
    entry = entry_of("a", repeat={"every": "1h"}).started(time.time() - 10.5 * 3600).finished("done")
    bench = Bench(folder, 1, entry)
    assert (bench.running(), bench.end("a", Outcome("done"))) == ({"a"}, set())
    entry = folder.queue.get("a")
    assert (entry.state, entry.number) == ("waiting", 2)
    assert entry.due_unix_s == pytest.approx(entry.first_started_unix_s + 11 * 3600, abs=0.01)
    assert folder.task_of(entry).start_from == str(folder.runs / "a")


def test_a_repeat_does_not_wait_for_a_clock_that_was_wrong(folder):
    entry = entry_of("a", repeat={"every": "1h"}).started(time.time() + 1000.5 * 3600).finished("done")
    assert Bench(folder, 1, entry).running() == set()
    assert folder.queue.get("a").due_unix_s == pytest.approx(entry.started_unix_s - 1000 * 3600, abs=0.01)


def test_a_running_tasks_log_is_bounded(folder, monkeypatch):
    monkeypatch.setattr("fedwatt_coordinator.daemon.folder.MAX_LOG_BYTES", 4)
    with folder.log_path("a").open("ab", buffering=0) as log:
        log.write(b"too long")
        Bench(folder, 1, entry_of("a")).running()
        log.write(b"new")
    assert [path.read_bytes() for path in sorted(folder.logs.iterdir())] == [b"new", b"long"]
