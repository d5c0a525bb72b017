"""Checks a task, copies its files into the service folder, and queues it."""

import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from fedwatt_common.user_code import errors_explained_in
from fedwatt_coordinator.daemon.folder import ServiceFolder, version_reached
from fedwatt_coordinator.daemon.inputs import copy_inputs
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.privacy.budget import check_task
from fedwatt_coordinator.privacy.totals import read_max_epsilon
from fedwatt_coordinator.service.served_run import ServedRun, fixed_changes
from fedwatt_coordinator.task.loading import part_choices, part_files, stored_form
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_at, is_locked, lock_folder
from fedwatt_wire.manifest import MANIFEST_FILE
from fedwatt_wire.topics import check_name

ABANDONED_S = 3600.0  # a folder of inputs that nothing uses is deleted at this age


def submit(folder: ServiceFolder, task: Task, name: str, *, replaces: bool = False) -> Entry:
    """Queue a task under `name`, and return its entry. Raise `FedwattError`, and leave nothing, if it cannot run.

    If it `replaces` the task of that name, the latest run goes on with the new settings and files.
    """
    name, task = check_name("--name", name.strip()), replace(task, simulation=None)
    _check_name(folder, name, folder.queue.find(name), replaces=replaces)
    check_task(task, read_max_epsilon(folder.path))
    _remove_abandoned_inputs(folder)
    with _new_inputs(folder, name) as inputs:
        with _trial_run(task, inputs / "trial") as run:
            copied = copy_inputs(task, run.bundle, run.model.weights, inputs)
        new = Entry(name, stored_form(copied), inputs.name, task.priority, time.time())
        replaced: list[Entry] = []

        def admitted(old: Entry | None) -> Entry:
            _check_name(folder, name, old, replaces=replaces)  # again, as the copying may have taken long
            if old is None:
                return new
            replaced.append(old)
            _check_resumable(folder, old, old.replaced(new))
            return old.replaced(new)

        entry = folder.queue.put(name, admitted)
    for old in replaced:
        shutil.rmtree(folder.inputs / old.inputs, ignore_errors=True)
    return entry


def _check_name(folder: ServiceFolder, name: str, old: Entry | None, *, replaces: bool) -> None:
    """Raise unless a task may be submitted as `name`. `old` is the entry of that name, in any letter case."""
    if old is None:
        for path in folder.runs.iterdir():
            if path.name.partition("@")[0].lower() == name.lower():
                raise FedwattError(f"{path}: it exists already; choose another --name")
    elif old.name != name:
        raise FedwattError(f"a task called {old.name} exists already, and case alone is no difference; choose another")
    elif old.state == "cancelled":
        raise FedwattError(f"a cancelled task is called {name} already; choose another --name, or `fedwatt remove` it")
    elif not replaces:
        raise FedwattError(f"a task called {name} exists already; choose another --name, or change it with --replace")
    elif old.state == "running":
        raise FedwattError(f"{name} is running; pause it before you replace it")


@contextmanager
def _trial_run(task: Task, out: Path) -> Iterator[ServedRun]:
    """Open a run of the task in the temporary folder `out`, which makes every check that serving it would."""
    if not all(isinstance(choice, str) for choice in part_choices(task)):
        raise FedwattError('a service cannot be given a part as an object; put it in a file, and name "FILE.py:NAME"')
    if task.carbon.feed:  # only the service needs the feed's token, and a way to reach it
        task = replace(task, schedule=None, carbon=replace(task.carbon, feed=None))
    try:
        with errors_explained_in(part_files(task)):
            run = ServedRun(task, out)
    except SystemExit:  # or the command might end as if it had queued the task
        raise FedwattError("one of the task's parts exits as it is loaded; remove its call of sys.exit") from None
    with closing(run):
        yield run
    shutil.rmtree(out)


def _check_resumable(folder: ServiceFolder, old: Entry, new: Entry) -> None:
    """Raise if the `new` entry's task could not go on with the run that the `old` one has begun."""
    out = folder.latest_run(old)
    if old.due_unix_s is not None or not version_reached(out):
        return
    old_task, new_task = folder.task_of(old), folder.task_of(new)
    changed = fixed_changes(old_task, new_task)
    if blob_at(out / "bundle" / MANIFEST_FILE) != blob_at(Path(new_task.bundle, MANIFEST_FILE)):
        changed.insert(0, "the bundle")
    if changed:
        raise FedwattError(
            f"{out}: this run cannot go on with another {', '.join(changed)}; undo that, or choose a new --name"
        )


@contextmanager
def _new_inputs(folder: ServiceFolder, name: str) -> Iterator[Path]:
    """Yield a new folder for a task's files. It is locked during the block, and deleted if no entry then has it."""
    path = folder.inputs / f"{name}-{secrets.token_hex(4)}"
    path.mkdir()
    try:
        with lock_folder(path, "it is in use"):
            yield path
    finally:
        entry = folder.queue.find(name)
        if entry is None or entry.inputs != path.name:
            shutil.rmtree(path)


def _remove_abandoned_inputs(folder: ServiceFolder) -> None:
    """Delete the copies that a killed `submit` has left."""
    old = [path for path in folder.inputs.iterdir() if time.time() - path.stat().st_mtime > ABANDONED_S]
    unlocked = {path.name for path in old if not is_locked(path)}
    for name in unlocked - {entry.inputs for entry in folder.queue.entries()}:
        shutil.rmtree(folder.inputs / name, ignore_errors=True)
