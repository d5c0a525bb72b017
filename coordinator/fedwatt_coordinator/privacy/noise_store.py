"""Keeps the secret buffers of a run's correlated noise across restarts, in a private folder.

The folder has a file for the latest version. A new version's file is written before that version commits, and the old
one is deleted after. So a crash always leaves the file of whichever version counts.
"""

from pathlib import Path

import numpy as np

from fedwatt_wire.files import write_atomically
from fedwatt_wire.manifest import Array
from fedwatt_wire.tensor_bytes import bytes_of

_SUFFIX = ".noise"


class NoiseStore:
    """The buffers of one run. An empty file stands for buffers of zeros."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def versions(self) -> list[int]:
        """Return the versions that have a file."""
        return [int(path.stem) for path in self.folder.glob(f"[0-9]*{_SUFFIX}")]

    def read_into(self, buffers: Array, version: int) -> bool:
        """Fill `buffers` with those of a version. Return False, and leave them, if they are lost or were erased."""
        path = self._path(version)
        if not path.is_file() or path.stat().st_size != buffers.nbytes:
            return not buffers.size
        buffers[:] = np.fromfile(path, "<f8").reshape(buffers.shape)
        return True

    def write(self, version: int, buffers: Array | None) -> None:
        """Store a version's buffers. None erases them, and leaves an empty file that shows how far the run got."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(self._path(version), b"" if buffers is None else bytes_of(buffers), 0o600)

    def keep_only(self, version: int) -> None:
        """Delete the files of all other versions, and any that a crash left half written."""
        for path in set(self.folder.glob(f"*{_SUFFIX}*")) - {self._path(version)}:
            path.unlink()

    def _path(self, version: int) -> Path:
        return self.folder / f"{version}{_SUFFIX}"
