"""The service folder, through which the commands and the service meet. It may be a fleet folder as well.

    service/queue.db     the tasks and their states
    service/inputs/      a folder for each task, with copies of the files that it names
    service/fleet-dir    the path of the fleet folder that the service last used, if it used one
    service/lock         held while the service runs
    runs/NAME            a task's run; its repeats are NAME@2, NAME@3 and so on. `remove` makes that NAME~TIME.
    logs/NAME.log        what the task's processes have logged

No path to the folder is stored in the queue, so the folder may be moved or restored elsewhere.
"""

import os
import stat
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from fedwatt_coordinator.daemon.queue import Queue
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.store.reading import latest_version, reading
from fedwatt_coordinator.task.loading import map_paths
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked, lock_folder, write_atomically

OWN_FOLDER, QUEUE_FILE, FLEET_FILE = "service", "queue.db", "fleet-dir"
MAX_LOG_BYTES = 2**24


def is_service_folder(path: Path) -> bool:
    return (path / OWN_FOLDER / QUEUE_FILE).is_file()


def version_reached(run_path: Path) -> int | None:
    """Return the number of a run's latest version, or None if the run has not begun or cannot be read."""
    with suppress(FedwattError), reading(run_path) as db:
        return latest_version(db)
    return None


def entry_of(run_path: Path) -> Entry | None:
    """Return the task whose latest run is at `run_path`, in a service's folder, or None if none can be found."""
    name, _, number = run_path.name.partition("@")
    with suppress(FedwattError):
        entry = Queue(run_path.parent.parent / OWN_FOLDER / QUEUE_FILE).find(name)
        if entry and str(entry.number) == (number or "1"):
            return entry
    return None


def _check_private(path: Path) -> None:
    """Raise unless only this user can write to the folder. Whoever can write there can make the service run code."""
    status = path.stat()
    if status.st_uid != os.geteuid():
        raise FedwattError(f"{path}: it belongs to another user; run this as the user of the service, as with sudo -u")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise FedwattError(f"{path}: other users may write to it, and so could submit tasks; run chmod go-w on it")


def _make_private(path: Path) -> None:
    """Make the folder if it is missing. If all in it is this user's, take back what a umask of 002 gave the group."""
    if path.exists() and not path.is_dir():
        raise FedwattError(f"{path}: it is a file; give a folder as --dir")
    path.mkdir(0o700, parents=True, exist_ok=True)
    status, entries = path.stat(), list(path.iterdir())
    is_own = {status.st_uid, *(entry.lstat().st_uid for entry in entries)} == {os.geteuid()}
    if is_own and not status.st_mode & stat.S_IWOTH:
        path.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IWGRP if entries else 0o700)


class ServiceFolder:
    """Opens the service folder at `path`, and refuses one that others can write to. `create` makes a missing one."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.path = path.expanduser().absolute()
        self.own, self.runs, self.logs = self.path / OWN_FOLDER, self.path / "runs", self.path / "logs"
        self.inputs = self.own / "inputs"
        is_new = not is_service_folder(self.path)
        if is_new and not create:
            raise FedwattError(f"{path}: no service is here; give the --dir of `fedwatt service`")
        for folder in self.path, self.own, self.inputs, self.runs, self.logs:
            if is_new:
                _make_private(folder)
            folder.mkdir(0o700, exist_ok=True)
            _check_private(folder)
        self.queue = Queue(self.own / QUEUE_FILE)

    @property
    def is_served(self) -> bool:
        """Whether a service is running on the folder."""
        return is_locked(self.own)

    @property
    def fleet_dir(self) -> Path | None:
        """The fleet folder that the service last used, if it used one."""
        note = self.own / FLEET_FILE
        return self.path / os.fsdecode(note.read_bytes()) if note.is_file() else None

    def note_fleet_dir(self, path: Path | None) -> None:
        """Set `fleet_dir`. One within this folder moves with it."""
        if path is None:
            (self.own / FLEET_FILE).unlink(missing_ok=True)
            return
        path, here = path.resolve(), self.path.resolve()
        write_atomically(self.own / FLEET_FILE, bytes(path.relative_to(here) if path.is_relative_to(here) else path))

    def lock(self) -> BinaryIO:
        """Keep other services out until the returned file is closed, or this process dies."""
        return lock_folder(self.own, "another service is running on this folder; stop it, or choose another --dir")

    def run_path(self, name: str, number: int = 1) -> Path:
        """Return the folder of a task's run of that number, which need not exist yet."""
        return self.runs / (name if number == 1 else f"{name}@{number}")

    def latest_run(self, entry: Entry) -> Path:
        return self.run_path(entry.name, entry.number)

    def run_paths(self, entry: Entry) -> list[Path]:
        """Return the folders of all a task's runs, the latest last. That one may not exist yet."""
        return [self.run_path(entry.name, number) for number in range(1, entry.number + 1)]

    def log_path(self, name: str) -> Path:
        return self.logs / f"{name}.log"

    def trim_log(self, name: str) -> None:
        """Move the end of a log that is too long to NAME.log.1, so that a task which prints cannot fill the disk."""
        path = self.log_path(name)
        with suppress(OSError):
            if path.stat().st_size > MAX_LOG_BYTES:
                with path.open("r+b") as log:  # the task's process appends, so it goes on at the new end
                    log.seek(-MAX_LOG_BYTES, os.SEEK_END)
                    end = log.read(2 * MAX_LOG_BYTES)
                    log.truncate(0)
                Path(f"{path}.1").write_bytes(end)

    def task_of(self, entry: Entry) -> Task:
        """Return the task of an entry's latest run. A repeat starts from the run before it, with the next seed."""
        task = map_paths(entry.task, lambda path: str(self.inputs / entry.inputs / path))
        if entry.number == 1:
            return task
        start_from = str(self.run_path(entry.name, entry.number - 1))
        return replace(task, start_from=start_from, seed=task.seed + entry.number - 1)
