"""Keeps what compression lost from a session's delta, the residual, for the next session of the same task.

The files are in the cache, as `KEY.SESSION.residual` with a key for each task. So those of tasks that have ended count
towards --max-disk-mb, and are evicted like any other. A missing residual only costs one delta's rounding errors.
"""

from collections.abc import Iterable
from pathlib import Path

from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.files import blob_of
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.tensor_bytes import bytes_of


class Residuals:
    """The residuals of one `task`, in the cache's `folder`. A coordinator with one task gives it no name."""

    def __init__(self, folder: Path, task: str | None) -> None:
        self._folder, self.key = folder, blob_of(f"residuals {task or ''}".encode()).sha256

    def path(self, session: str | None) -> Path:
        return self._folder / f"{self.key}.{session}.residual"

    def read(self, session: str | None, shared: Manifest) -> Iterable[Array]:
        """Return a session's residual, or nothing if its file is missing or cut short."""
        path = self.path(session)
        is_whole = path.is_file() and path.stat().st_size == encoded_bytes(shared, "none")
        return read_tensors(shared.weights, path) if is_whole else ()

    def append(self, session: str, lost: Array) -> None:
        """Add what was `lost` from the next tensor to a session's residual."""
        with self.path(session).open("ab") as file:
            file.write(bytes_of(lost))

    def keep_only(self, session: str | None) -> None:
        for path in set(self._folder.glob(f"{self.key}.*.residual")) - {self.path(session)}:
            path.unlink(missing_ok=True)

    def adopt(self, state: Path) -> None:
        """Take over the residuals of a state folder of format 1 to 3, which kept them as `residual-SESSION.bin`."""
        for path in state.glob("residual-*.bin"):
            path.replace(self.path(path.stem.removeprefix("residual-")))
