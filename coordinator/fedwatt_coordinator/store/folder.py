"""The files of a run folder."""

import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

import safetensors.numpy

from fedwatt_coordinator.store.database import DATABASE_FILE
from fedwatt_coordinator.tables.schema_file import write_schema
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import lock_folder, write_atomically
from fedwatt_wire.manifest import MANIFEST_FILE, Array

MODEL_FILE = "model.safetensors"
SCHEMA_FILE = "model.schema.toml"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._used = path, list[Path]()
        self._checkpoints, self.scratch = path / "checkpoints", path / "spool"
        ours = (self._checkpoints, self.scratch, path / "bundle", path / MODEL_FILE)
        if path.is_file() or (not (path / DATABASE_FILE).exists() and any(entry.exists() for entry in ours)):
            raise FedwattError(f"{path}: it holds files that are not a run's; choose a new folder for --out")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(
            path, "another coordinator or simulation is using this run; stop it, or choose another --out"
        )

    def close(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self._lock.close()

    def prepare(self) -> None:
        """Make the subfolders. Updates that a crash left in the spool belong to no round any more."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self._checkpoints.mkdir(exist_ok=True)

    def keep_bundle(self, bundle: Bundle) -> Bundle:
        """Copy the bundle in, so that exporting again cannot change a run under way."""
        copy = self.path / "bundle"
        copy.mkdir(exist_ok=True)
        for name in (*bundle.manifest.files, MANIFEST_FILE):
            write_atomically(copy / name, (bundle.folder / name).read_bytes())
        return Bundle.open(copy)

    def spool(self, session: str) -> Path:
        return self.scratch / session

    def claim_spool(self, session: str) -> Path:
        """A file for an upload. A used one is quicker to fill, as its pages are there."""
        if self._used:
            self._used.pop().rename(self.spool(session))
        return self.spool(session)

    def free_spool(self, session: str) -> None:
        if self.spool(session).exists():
            self._used.append(self.spool(session))

    def checkpoint(self, version: int, part: str = "weights") -> Path:
        return self._checkpoints / f"{version:06}.{part}"

    def prune_checkpoints(self, latest: int, in_use: Collection[int]) -> None:
        """Of the versions `in_use`, devices may still fetch the weights."""
        stems = {self.checkpoint(version).stem for version in in_use}
        for path in self._checkpoints.iterdir():
            if path.stem != self.checkpoint(latest).stem and (path.stem not in stems or path.suffix == ".optimizer"):
                path.unlink()

    def write_model(self, bundle: Bundle, weights: Sequence[Array]) -> None:
        tensors = zip(bundle.manifest.weights + bundle.manifest.frozen, [*weights, *bundle.frozen()], strict=True)
        state_dict = {key: array for tensor, array in tensors for key in tensor.keys}
        if bundle.manifest.table:
            write_schema(bundle.manifest.table, self.path / SCHEMA_FILE)
        write_atomically(self.path / MODEL_FILE, safetensors.numpy.save(state_dict, {"format": "pt"}))
