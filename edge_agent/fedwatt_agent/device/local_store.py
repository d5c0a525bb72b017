"""Keeps a device's local tensors between sessions, in `personal/` in its state folder.

Each run has its own file, so a run that is resumed after another finds its tensors again. A file holds the tensors in
the layout of a file of weights, followed by their SHA-256. `predict` does not read these files: the final model that it
uses has its own copy.
"""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.files import write_atomically
from fedwatt_wire.local_tensors import Split
from fedwatt_wire.manifest import FROZEN_FILE, WEIGHTS_FILE, Array
from fedwatt_wire.messages import DEFAULT_DATASET
from fedwatt_wire.tensor_bytes import pack

log = logging.getLogger(__name__)

MAX_RUNS = 64  # beyond this, the file of the run that trained longest ago is deleted


def forget_run(state: Path, run: str) -> None:
    """Delete the local tensors of a run that will have no more sessions."""
    for path in state.glob(f"personal/{run}-{'[0-9a-f]' * 16}.bin"):
        path.unlink()


class LocalStore:
    """The local tensors of one `run` on one `dataset`, in the state folder `state`."""

    def __init__(self, state: Path, run: str, split: Split, dataset: str = DEFAULT_DATASET) -> None:
        # Until its first version, a run may start again under the same name, with another model, split or dataset.
        hashes = [split.manifest.files[name].sha256 for name in (WEIGHTS_FILE, FROZEN_FILE)]
        model = hashes, sorted(split.local), *([] if dataset == DEFAULT_DATASET else [dataset])
        self._path = state / "personal" / f"{run}-{hashlib.sha256(repr(model).encode()).hexdigest()[:16]}.bin"
        self._split = split

    def read(self) -> list[Array]:
        """Return the tensors, or an empty list if the device has not trained in this run or the file is damaged."""
        if not self._path.exists():
            return []
        if self._path.stat().st_size > self._split.local_bytes:
            tensors = list(read_tensors(self._split.local_tensors, self._path))
            with self._path.open("rb") as file:
                file.seek(self._split.local_bytes)
                if file.read() == hashlib.sha256(pack(tensors)).digest():
                    return tensors
        log.warning("%s is damaged, so this device's local tensors start again from their initial values", self._path)
        return []

    def write(self, tensors: Sequence[Array]) -> None:
        """Replace the tensors. After a kill or a power cut, the file has either all the old ones or all the new."""
        folder, data = self._path.parent, pack(tensors)
        folder.mkdir(exist_ok=True)
        write_atomically(self._path, data + hashlib.sha256(data).digest(), mode=0o600)
        others = sorted(set(folder.glob("*.bin")) - {self._path}, key=lambda path: path.stat().st_mtime, reverse=True)
        for path in others[MAX_RUNS - 1 :]:
            log.info("deleting %s, as only the local tensors of the last %d runs are kept", path, MAX_RUNS)
            path.unlink()
