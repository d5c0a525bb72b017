"""Deltas and residuals that wait to be used: in memory while they are few, then on disk."""

import io
from collections.abc import Callable, Container
from pathlib import Path
from typing import IO

MAX_IN_MEMORY_BYTES = 2**28


class Spool:
    def __init__(self, path_of: Callable[[str], Path]) -> None:
        self._path_of, self._held, self._size_bytes = path_of, dict[str, bytes | None](), 0

    def put(self, name: str, data: bytes) -> None:
        if self._size_bytes + len(data) <= MAX_IN_MEMORY_BYTES:
            self._held[name], self._size_bytes = data, self._size_bytes + len(data)
        else:
            self._held[name] = None
            self._path_of(name).write_bytes(data)

    def open(self, name: str) -> IO[bytes]:
        return self._path_of(name).open("rb") if (data := self._held[name]) is None else io.BytesIO(data)

    def read(self, name: str | None) -> bytes | None:
        if name not in self._held:
            return None
        with self.open(name) as file:
            return file.read()

    def keep_only(self, names: Container[str | None]) -> None:
        for name in [name for name in self._held if name not in names]:
            if (data := self._held.pop(name)) is None:
                self._path_of(name).unlink()
            else:
                self._size_bytes -= len(data)
