"""The files of a run folder."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import safetensors.numpy

from fedwatt_coordinator.store.database import DATABASE_FILE
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import blob_of, lock_folder, write_atomically
from fedwatt_wire.manifest import MANIFEST_FILE, Array, pack
from fedwatt_wire.messages import Blob

MODEL_FILE = "model.safetensors"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._checkpoints, self._spool = path / "checkpoints", path / "spool"
        ours = (self._checkpoints, self._spool, path / "bundle", path / MODEL_FILE)
        if path.is_file() or (not (path / DATABASE_FILE).exists() and any(entry.exists() for entry in ours)):
            raise FedwattError(f"{path}: it holds files that are not a run's; choose a new folder for --out")
        path.mkdir(parents=True, exist_ok=True)
        self._lock = lock_folder(path, "another coordinator is serving this run; stop it, or choose another --out")

    def close(self) -> None:
        shutil.rmtree(self._spool, ignore_errors=True)
        self._lock.close()

    def prepare(self) -> None:
        """Make the subfolders. Updates that a crash left in the spool belong to no round any more."""
        shutil.rmtree(self._spool, ignore_errors=True)
        self._spool.mkdir()
        self._checkpoints.mkdir(exist_ok=True)

    def keep_bundle(self, bundle: Bundle) -> Bundle:
        """Copy the bundle in, so that exporting again cannot change a run under way."""
        copy = self.path / "bundle"
        copy.mkdir(exist_ok=True)
        for name in (*bundle.manifest.files, MANIFEST_FILE):
            write_atomically(copy / name, (bundle.folder / name).read_bytes())
        return Bundle.open(copy)

    def spool(self, session: str) -> Path:
        return self._spool / session

    def checkpoint(self, version: int) -> Path:
        return self._checkpoints / f"{version:06}.bin"

    def write_checkpoint(self, version: int, weights: Sequence[Array]) -> Blob:
        data = pack(weights)
        write_atomically(self.checkpoint(version), data)
        return blob_of(data)

    def prune_checkpoints(self, latest: int) -> None:
        for path in set(self._checkpoints.iterdir()) - {self.checkpoint(latest), self.checkpoint(latest - 1)}:
            path.unlink()

    def write_model(self, bundle: Bundle, weights: Sequence[Array], version: int) -> None:
        tensors = zip(bundle.manifest.weights + bundle.manifest.frozen, [*weights, *bundle.frozen()], strict=True)
        state_dict = {key: array for tensor, array in tensors for key in tensor.keys}
        metadata = {"format": "pt", "fedwatt_version": str(version)}
        write_atomically(self.path / MODEL_FILE, safetensors.numpy.save(state_dict, metadata))
