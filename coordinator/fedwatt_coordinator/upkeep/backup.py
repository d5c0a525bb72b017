"""Writes a backup of a service, which may be running.

Each run is copied as it was at one moment. The parts are copied in an order that makes their moments fit together:
the queue before the runs, which are then at least as far as it says, and the privacy account after them, so that it
covers all that they have spent.
"""

import errno
import io
import logging
import sqlite3
import time
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fedwatt_common.output import check_output
from fedwatt_coordinator.daemon.folder import QUEUE_FILE, ServiceFolder
from fedwatt_coordinator.daemon.queue import Queue
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.inventory import sources
from fedwatt_coordinator.inventory.database import INVENTORY_FILE
from fedwatt_coordinator.privacy.totals import TOTALS_FILE
from fedwatt_coordinator.store.connection import DATABASE_FILE, DiskError
from fedwatt_coordinator.store.folder import checkpoint_versions
from fedwatt_coordinator.store.reading import latest_version, reading
from fedwatt_coordinator.store.results import ADAPTER_FOLDER
from fedwatt_coordinator.store.sqlite_errors import explaining_errors
from fedwatt_coordinator.upkeep.archive import (
    PLAIN_FOLDERS,
    Writer,
    fleet_contents,
    is_backup,
    is_lasting,
    lasting_tree,
)
from fedwatt_coordinator.upkeep.scratch import scratch_folder
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of, committing, is_locked, taking_turns

log = logging.getLogger(__name__)

PATIENCE_S = 60.0  # for a run that is being opened, or that commits a version at every attempt


class _ChangedError(Exception):
    """A run has committed a version while its files were being opened."""


@dataclass(frozen=True)
class Saved:
    """What a backup holds. `runs` has each run's version, or None for one that is damaged and was copied as it is."""

    size_bytes: int
    tasks: list[str]
    runs: dict[str, int | None]
    fleet_folder: str | None


def _volatile_folders(run: Path) -> list[Path]:
    """Return the folders whose files a live run replaces or deletes."""
    return [run, run / "checkpoints", run / ADAPTER_FOLDER]


class _Backup:
    """Copies the service's `folder` into an archive. `scratch` takes the copy of one database at a time."""

    def __init__(self, folder: ServiceFolder, writer: Writer, scratch: Path) -> None:
        self._folder, self._writer, self._copy = folder, writer, scratch / "copy.db"

    def add_tasks(self) -> list[str]:
        """Add the queue and the files of its tasks, and return the tasks' names."""
        self.add_database(self._folder.own / QUEUE_FILE)
        entries = Queue(self._copy).entries()
        for entry in entries:
            inputs = self._folder.inputs / entry.inputs
            # Any name may be a task's own here, and empty folders count, as those of photos number the classes.
            for path in sorted(inputs.rglob("*")):
                self._add(path)
            if (now := self._folder.queue.find(entry.name)) and now.inputs != entry.inputs:
                raise FedwattError(f"the task {entry.name} was replaced during the backup; back up again")
        return [entry.name for entry in entries]

    def add_database(self, path: Path) -> None:
        if not path.is_file():
            return
        with (
            explaining_errors(path, "restore it from an earlier backup"),
            closing(sqlite3.connect(path, PATIENCE_S)) as db,
        ):
            self._copy_database(db)
        self._add_copy(path)

    def add_tree(self, top: Path) -> None:
        for path in lasting_tree(top):
            self._add(path)

    def add_run(self, run: Path) -> int | None:
        """Add a run, and return its version. One that cannot be read is added as it is, and gives None."""
        deadline_s = time.monotonic() + PATIENCE_S
        while time.monotonic() < deadline_s:
            with ExitStack() as stack:
                try:
                    version, files = self._snapshot(run, stack)
                except _ChangedError:
                    continue
                except FedwattError as error:
                    if isinstance(error, DiskError):
                        raise
                    if is_locked(run):  # a new run has no version for a moment
                        time.sleep(0.1)
                        continue
                    log.warning("%s; the backup has its files as they are", str(error).partition("; ")[0])
                    self.add_tree(run)
                    return None
                self._add_copy(run / DATABASE_FILE)
                for path, file in files.items():
                    self._writer.add(path.relative_to(self._folder.path).as_posix(), file)
            for path in lasting_tree(run):
                if path.is_file() and path.parent not in _volatile_folders(run):
                    self._add(path)
            return version
        raise FedwattError(f"{run}: it could not be read in {PATIENCE_S:.0f} s; pause its task, and back up again")

    def _snapshot(self, run: Path, stack: ExitStack) -> tuple[int, dict[Path, BinaryIO]]:
        """Copy a run's database, and return its version with the files that a live run replaces, held open by `stack`.

        An open file can still be read once the run has deleted it. The files are opened before the slow copy, and
        belong to it if no version was committed meanwhile. A later checkpoint is left out, as it may never count.
        """
        files: dict[Path, BinaryIO] = {}
        with reading(run) as db:
            version = latest_version(db) or 0
            paths = {path for folder in _volatile_folders(run) for path in folder.glob("*") if is_lasting(path)}
            later = {path for path, number in checkpoint_versions(run).items() if number > version}
            for path in sorted(paths - later):
                if path.is_file() and not path.name.startswith(DATABASE_FILE):
                    with suppress(FileNotFoundError):
                        files[path] = stack.enter_context(path.open("rb"))
            with reading(run) as again:
                if (latest_version(again) or 0) != version:
                    raise _ChangedError
            self._copy_database(db)
        return version, files

    def _copy_database(self, db: sqlite3.Connection) -> None:
        """Copy a database as the connection sees it, with what its write-ahead log holds."""
        self._copy.unlink(missing_ok=True)
        with closing(sqlite3.connect(self._copy)) as copy:
            copy.execute("PRAGMA synchronous = OFF")
            try:
                db.backup(copy)
            except sqlite3.OperationalError as error:
                if DiskError.explains(error):  # that is the backup's disk, and must not be blamed on the run's
                    raise OSError(errno.ENOSPC, str(error)) from None
                raise

    def _add_copy(self, path: Path) -> None:
        with self._copy.open("rb") as file:
            self._writer.add(path.relative_to(self._folder.path).as_posix(), file)

    def _add(self, path: Path) -> None:
        name = path.relative_to(self._folder.path).as_posix()
        if path.is_dir():
            self._writer.add_folder(name)
            return
        with suppress(FileNotFoundError), path.open("rb") as file:  # such as a log that was rotated
            self._writer.add(name, file)


def _write(folder: ServiceFolder, writer: Writer, scratch: Path) -> tuple[list[str], dict[str, int | None]]:
    backup, created_unix_s = _Backup(folder, writer, scratch), int(time.time())
    # The runs are listed first, so that none belongs to a task that the queue's copy lacks.
    run_paths = sorted(path for path in folder.runs.iterdir() if path.is_dir() and any(map(is_lasting, path.iterdir())))
    tasks = backup.add_tasks()
    backup.add_database(folder.path / INVENTORY_FILE)
    runs = {path.name: backup.add_run(path) for path in run_paths}
    backup.add_database(folder.path / TOTALS_FILE)
    for name in PLAIN_FOLDERS:
        backup.add_tree(folder.path / name)
    if fleet_folder := sources.fleet_folder_of(folder):
        for path, data in fleet_contents(FleetFolder(fleet_folder)).items():
            if data is None:
                writer.add_folder(path.as_posix())
            else:
                writer.add(path.as_posix(), io.BytesIO(data))
    writer.finish(created_unix_s, fleet_folder)
    return tasks, runs


@contextmanager
def _naming_sources(scratch: Path) -> Iterator[None]:
    """Report an error with a file of the service as that file's. `committing` would report it as the backup's."""
    try:
        yield
    except OSError as error:
        if not error.filename or Path(error.filename).is_relative_to(scratch):
            raise
        fix = "restore it" if isinstance(error, FileNotFoundError) else "let the service's user read it"
        raise FedwattError(f"{error.filename}: {error.strerror}; {fix}, and back up again") from None


def back_up(folder: ServiceFolder, out: Path) -> Saved:
    """Write the backup to `out`, whole or not at all, and for its owner only. It may replace only an earlier one."""
    check_output(out, "backup", is_backup)
    if out.exists() and not out.is_file():
        raise FedwattError(f"{out}: a backup cannot go to a pipe or a device; name a file")
    target = out.resolve()
    if any(target.is_relative_to(part.resolve()) for part in (folder.own, folder.runs, folder.logs)):
        raise FedwattError(f"{out}: each backup would hold the one before it; name a file in another folder")
    # The name is the same for each backup of this service, so the next one removes what a killed one has left.
    name = f".backup-{blob_of(bytes(folder.path.resolve())).sha256[:16]}.draft"
    with taking_turns(folder.runs), scratch_folder(target.with_name(name)) as scratch:
        (draft := scratch / "backup").touch(0o600)
        with committing(draft, target), _naming_sources(scratch), zipfile.ZipFile(draft, "w") as archive:
            tasks, runs = _write(folder, Writer(archive), scratch)
    fleet_folder = sources.fleet_folder_of(folder)
    return Saved(target.stat().st_size, tasks, runs, str(fleet_folder) if fleet_folder else None)
