"""Holds the deltas or residuals of simulated sessions, or the local tensors of simulated devices.

A residual is what compression lost of a delta, which the device adds to its next delta (error feedback).

Arrays stay in memory while there is room. Those that arrive when it is full go to disk.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from pathlib import Path

from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.manifest import Array, Tensor
from fedwatt_wire.tensor_bytes import pack

MAX_IN_MEMORY_BYTES = 2**28  # 256 MiB for each spool


class Spool:
    """Stores lists of arrays, shaped like the `tensors`, each under the name of the session or device that made it.

    `path_of` gives the file for a name. Storing a name again replaces its arrays.
    """

    def __init__(self, tensors: Sequence[Tensor], path_of: Callable[[str], Path]) -> None:
        self.tensors, self._path_of = tensors, path_of
        self._max_in_memory = MAX_IN_MEMORY_BYTES // max(sum(tensor.size_bytes for tensor in tensors), 1)
        self._in_memory: dict[str, Sequence[Array]] = {}
        self._on_disk: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._in_memory or name in self._on_disk

    def names(self) -> list[str]:
        """Return the names under which there are any arrays."""
        return [*(name for name, arrays in self._in_memory.items() if arrays), *sorted(self._on_disk)]

    def put(self, name: str, arrays: Sequence[Array]) -> None:
        has_room = not arrays or name in self._in_memory or len(self._in_memory) < self._max_in_memory
        if has_room and name not in self._on_disk:
            self._in_memory[name] = arrays
        else:
            self._on_disk.add(name)
            self._path_of(name).write_bytes(pack(arrays))

    def read(self, name: str | None) -> Iterable[Array]:
        """Return the arrays stored under `name`, or an empty sequence if there are none.

        `name` is None when a lease names no earlier session whose residual is to be added.
        """
        if name in self._on_disk:
            return read_tensors(self.tensors, self._path_of(name))
        return self._in_memory.get(name or "", ())

    def keep_only(self, names: Container[str | None]) -> None:
        """Delete everything that is not stored under one of `names`."""
        self._in_memory = {name: arrays for name, arrays in self._in_memory.items() if name in names}
        for name in [name for name in self._on_disk if name not in names]:
            self._on_disk.remove(name)
            self._path_of(name).unlink()
