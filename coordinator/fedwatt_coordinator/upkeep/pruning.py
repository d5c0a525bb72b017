"""Deletes the files of a service's runs that nothing needs any more. It never touches a ledger.

A task's latest run is served again if the task is resumed, unless that is cancelled. No other run ever is.

    Which run                               keeps
    being served                            all its checkpoints, which it prunes itself
    to be served again, and unfinished      its last two versions, the second in case the last is damaged
    finished, or among the last `keep`      its last version
    any other                               its model files, or without those its last version
"""

import logging
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.folder import CHECKPOINT_SUFFIXES, PREVIOUS_MODEL_FILE, checkpoint_versions
from fedwatt_coordinator.store.heartbeat import last_heartbeat
from fedwatt_coordinator.store.model_file import MODEL_FILE, weights_sha256
from fedwatt_coordinator.store.reading import reading
from fedwatt_coordinator.store.results import derived_files
from fedwatt_wire import FedwattError
from fedwatt_wire.files import is_locked, taking_turns
from fedwatt_wire.manifest import MANIFEST_FILE, parse_manifest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Policy:
    """What to prune.

    Attributes:
        keep: How many of each task's latest runs keep their last checkpoint, and their model.
        min_age_s: A run that was served within this time is left alone.
        includes_models: Whether the other runs also lose their final models and bundles.
    """

    keep: int = 1
    min_age_s: float = 0.0
    includes_models: bool = False


@dataclass(frozen=True)
class _Run:
    """A run's latest `version`, with its hash, and when the run was last served."""

    path: Path
    version: int
    sha256: str
    is_finished: bool
    served_unix_s: float

    @classmethod
    def read(cls, path: Path) -> "_Run | None":
        """Return None for a run that is missing or cannot be read, whose files may be all that is left of it."""
        if not (path / DATABASE_FILE).exists():
            return None
        try:
            with reading(path) as db:
                version, sha256 = db.execute("SELECT max(version), sha256 FROM versions").fetchone()
                created_unix_s, stop_reason = db.execute("SELECT created_unix_s, stop_reason FROM run").fetchone()
                beat = last_heartbeat(db)
        except FedwattError as error:
            if not is_locked(path):
                log.warning("%s; it is not pruned", str(error).partition("; ")[0])
            return None
        return cls(path, version or 0, sha256, bool(stop_reason), beat.unix_s if beat else created_unix_s)

    def has_model(self) -> bool:
        """Return whether the model file is whole, and holds the latest version."""
        try:
            manifest = parse_manifest((self.path / "bundle" / MANIFEST_FILE).read_bytes())
            return weights_sha256(self.path / MODEL_FILE, manifest) == self.sha256
        except (OSError, FedwattError):
            return False

    def checkpoints_before(self, version: int) -> list[Path]:
        return [path for path, number in checkpoint_versions(self.path).items() if number < version]

    def model_files(self) -> list[Path]:
        """Return the results, and the bundle's files apart from its manifest, which reports read."""
        results = [
            self.path / MODEL_FILE,
            self.path / PREVIOUS_MODEL_FILE,
            *(path for path, _ in derived_files(self.path)),
        ]
        return [*results, *(path for path in self.path.glob("bundle/*") if path.name != MANIFEST_FILE)]


def _unneeded_of_run(run: _Run, policy: Policy, *, may_resume: bool, is_kept: bool) -> Iterator[Path]:
    yield from (path for path in run.path.glob("set-aside/*") if path.suffix in CHECKPOINT_SUFFIXES)
    # The lock is tested after the version was read. A process that starts later needs no earlier version than that.
    if is_locked(run.path):
        return
    yield from run.checkpoints_before(run.version - 1 if may_resume and not run.is_finished else run.version)
    if may_resume:
        return
    yield from run.path.glob("spool/*")
    if is_kept:
        return
    last = [path for path, number in checkpoint_versions(run.path).items() if number >= run.version]
    if policy.includes_models:
        yield from (*last, *run.model_files())
    elif last and run.has_model():
        yield from last


def _unneeded_of_task(folder: ServiceFolder, entry: Entry, policy: Policy) -> Iterator[Path]:
    runs = [_Run.read(path) for path in folder.run_paths(entry)]
    is_cancelled, latest, old_unix_s = entry.state == "cancelled", runs[-1], time.time() - policy.min_age_s
    # A repeat starts from the run before it, and does so again until it has a version of its own.
    kept = max(policy.keep, 0 if is_cancelled or (latest and latest.version) else 2)
    for age, run in enumerate(reversed(runs)):
        if run and run.served_unix_s <= old_unix_s:
            yield from _unneeded_of_run(run, policy, may_resume=age == 0 and not is_cancelled, is_kept=age < kept)
    used_unix_s = latest.served_unix_s if latest else entry.submitted_unix_s
    if is_cancelled and used_unix_s <= old_unix_s and not is_locked(folder.latest_run(entry)):
        yield folder.inputs / entry.inputs


def prune(folder: ServiceFolder, policy: Policy, *, is_dry_run: bool = False) -> dict[str, int]:
    """Delete what `policy` allows, unless this `is_dry_run`. Return the bytes of each file or folder, by its path."""
    sizes_bytes = {}
    with taking_turns(folder.runs):
        for entry in folder.queue.entries():
            for path in filter(Path.exists, list(_unneeded_of_task(folder, entry, policy))):
                files = filter(Path.is_file, [path, *path.rglob("*")])
                sizes_bytes[str(path.relative_to(folder.path))] = sum(file.stat().st_size for file in files)
                if is_dry_run:
                    continue
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
    return sizes_bytes
