"""Manages the files of a run folder, other than its database.

The folder has `bundle/`, the run's own copy of its bundle; `checkpoints/`, with the latest versions; `spool/`, where
updates wait to be aggregated; and the results, such as `model.safetensors`. Weights that the database does not know of
are never deleted or overwritten: they are moved to `set-aside/`, or the run is refused.
"""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.model_file import MODEL_FILE, weights_sha256
from fedwatt_coordinator.store.results import Results, derived_files
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import committing, holds, is_locked, lock_folder
from fedwatt_wire.manifest import MANIFEST_FILE, Array, Manifest

log = logging.getLogger(__name__)

# The result of a run that had ended, kept while the resumed run goes on.
PREVIOUS_MODEL_FILE = "previous-model.safetensors"
# A version's weights, the arrays in the state of the algorithm's parts, and the weights as compressed for download.
CHECKPOINT_SUFFIXES = (".weights", ".optimizer", ".fp16", ".int8")


def locked_since_unix_s(path: Path) -> float | None:
    """Return when the process that is working on a run opened it, or None if none is."""
    return (path / "lock").stat().st_mtime if is_locked(path) else None


def checkpoint_versions(run: Path) -> dict[Path, int]:
    """Return the version of each of a run's checkpoint files. Files with other names are the user's."""
    paths = run.glob("checkpoints/*")
    return {path: int(path.stem) for path in paths if path.stem.isdecimal() and path.suffix in CHECKPOINT_SUFFIXES}


class RunFolder:
    """Creates or opens a run's folder, and locks it against other coordinators and simulations until `close`."""

    def __init__(self, path: Path) -> None:
        self.path, self._free_spools = path, list[Path]()
        self._checkpoints, self.scratch = path / "checkpoints", path / "spool"
        # These names are a run's to overwrite, so a folder that is not yet a run must not have them.
        ours = (self._checkpoints, self.scratch, path / "bundle", path / MODEL_FILE)
        has_database = (path / DATABASE_FILE).exists()
        if not has_database and checkpoint_versions(self.path):
            raise FedwattError(
                f"{path}: it has checkpoints but no {DATABASE_FILE}; restore that, or choose another --out"
            )
        if path.is_file() or (not has_database and any(entry.exists() for entry in ours)):
            raise FedwattError(f"{path}: it holds files that are not a run's; choose a new folder for --out")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(
            path, "another coordinator or simulation is using this run; stop it, or choose another --out"
        )
        with suppress(OSError):  # another user may own the file
            os.utime(self._lock.fileno())  # for `locked_since_unix_s`

    def close(self) -> None:
        """Delete the spool, and release the lock."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.close()

    def refuse_unknown_weights(self, latest: int | None) -> None:
        """Raise if the folder has weights later than the database's `latest` version: the database has lost records.

        A checkpoint is written before its version's row, so a crash can leave the checkpoint of version `latest + 1` on
        disk. That checkpoint is allowed.
        """
        max_allowed = 0 if latest is None else latest + 1
        unknown = [path for path, version in checkpoint_versions(self.path).items() if version > max_allowed]
        if latest is None:
            unknown += [path for name in (MODEL_FILE, PREVIOUS_MODEL_FILE) if (path := self.path / name).exists()]
        if unknown:
            state = "is empty" if latest is None else f"ends at version {latest}"
            raise FedwattError(
                f"{self.path / DATABASE_FILE}: it {state}, but the folder has later weights, such as "
                f"{max(unknown).name}; restore the database with its {DATABASE_FILE}-wal, or choose a new folder for "
                "--out. Nothing was changed."
            )

    def prepare(self) -> None:
        """Make the subfolders, and delete any updates that a crash left in the spool."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._checkpoints.mkdir(exist_ok=True)

    def keep_bundle(self, bundle: Bundle) -> Bundle:
        """Copy the bundle into the run folder and return the copy, so that a new export cannot change the run.

        A hard link would not do, as `cp` and `scp` overwrite a file in place.
        """
        copy = self.path / "bundle"
        copy.mkdir(exist_ok=True)
        for name, blob in (bundle.manifest.files | {MANIFEST_FILE: bundle.manifest_blob}).items():
            if not holds(copy / name, blob):
                with committing(draft := self.scratch / f"{name}.draft", copy / name):
                    shutil.copyfile(bundle.folder / name, draft)
        return Bundle.open(copy)

    def has_bundle(self, bundle: Bundle) -> bool:
        """Return whether the run's own copy is of this bundle."""
        return holds(self.path / "bundle" / MANIFEST_FILE, bundle.manifest_blob)

    def open_bundle(self) -> Bundle:
        """Open the run's own copy of its bundle."""
        try:
            return Bundle.open(self.path / "bundle")
        except FedwattError as error:
            cause = str(error).partition("; ")[0]  # drop the advice that follows the cause, as it differs here
            raise FedwattError(f"{cause}; copy the bundle that the run was started with back there") from None

    def spool(self, session: str) -> Path:
        """Return the file in which a session's update waits to be aggregated."""
        return self.scratch / session

    def claim_spool(self, session: str) -> Path:
        """Return the file for a session's upload. A freed file is reused, as it is quicker to fill than a new one."""
        if self._free_spools:
            self._free_spools.pop().rename(self.spool(session))
        return self.spool(session)

    def free_spool(self, session: str) -> None:
        """Let another upload reuse the session's file."""
        if self.spool(session).exists():
            self._free_spools.append(self.spool(session))

    def checkpoint(self, version: int, suffix: str = "weights") -> Path:
        return self._checkpoints / f"{version:06}.{suffix}"

    def prune_checkpoints(self, latest: int, in_use: Collection[int]) -> None:
        """Delete the checkpoints before version `latest`.

        The versions `in_use` keep their weights, which devices may still download, and lose only their `.optimizer`
        file.
        """
        for path, version in checkpoint_versions(self.path).items():
            if version < latest and (version not in in_use or path.suffix == ".optimizer"):
                path.unlink(missing_ok=True)  # `fedwatt prune` may have been quicker

    def set_aside_checkpoints(self, after: int) -> None:
        """Move the checkpoints later than version `after` to `set-aside/`, as those versions will be made again."""
        for path, version in checkpoint_versions(self.path).items():
            if version > after:
                self._set_aside(path, f"the run goes on from version {after}")

    def delete_checkpoints(self, after: int) -> None:
        """Delete, unread, the checkpoints later than version `after`, and any that a crash left half written.

        Under differential privacy they must not be kept: their versions will be made again with other noise, and two
        noises on one sum could be averaged.
        """
        later = [path for path, version in checkpoint_versions(self.path).items() if version > after]
        for path in *later, *self._checkpoints.glob(".*.draft"):
            path.unlink()

    def check_model(self, manifest: Manifest, weights: Sequence[Array], sha256: str | None) -> None:
        """Move the model file to `set-aside/`, unless it holds the version whose hash is `sha256`.

        `sha256` is None if the run has no version yet. `weights` supply the buffers that a model file lacks, which the
        hash also covers.
        """
        path = self.path / MODEL_FILE
        if path.exists() and (sha256 is None or weights_sha256(path, manifest, weights) != sha256):
            self._set_aside(path, "it is not the run's latest version")

    def check_previous_model(self, bundle: Bundle, is_version: Callable[[str | None], bool]) -> None:
        """Move `PREVIOUS_MODEL_FILE` and like results to `set-aside/` if they hold no version of this run.

        `is_version` says whether a hash is that of one of the run's versions.
        """
        path = self.path / PREVIOUS_MODEL_FILE
        if path.exists() and not is_version(weights_sha256(path, bundle.manifest)):
            self._set_aside(path, "the run uses that name")
        for path, sha256 in derived_files(self.path):
            if not is_version(sha256):
                self._set_aside(path, "it is another run's")

    def remove_derived(self) -> None:
        """Delete the results other than the model file, as they are about to be out of date."""
        for path, _ in derived_files(self.path):
            path.unlink()

    def retire_model(self) -> None:
        """Rename the model file when a run resumes, so that after a crash nobody takes it for the latest version."""
        self.remove_derived()
        if (self.path / MODEL_FILE).exists():
            (self.path / MODEL_FILE).replace(self.path / PREVIOUS_MODEL_FILE)

    def write_results(self, bundle: Bundle, weights: Sequence[Array], sha256: str, *, is_brief: bool) -> None:
        """Write the results of the version whose hash is `sha256`, and delete the previous model file."""
        self.check_model(bundle.manifest, weights, sha256)
        Results(self.path, self.scratch, self._set_aside, bundle, weights, sha256).write(is_brief=is_brief)
        (self.path / PREVIOUS_MODEL_FILE).unlink(missing_ok=True)

    def _set_aside(self, path: Path, why: str) -> None:
        """Move a file to `set-aside/`, with the first number before its name that is free there, and warn the user."""
        (folder := self.path / "set-aside").mkdir(exist_ok=True)
        target = next(free for number in count(1) if not (free := folder / f"{number}-{path.name}").exists())
        path.rename(target)
        log.warning("moved %s to %s, as %s", path, target, why)
