"""Carries lists of objects between two processes, without ever making its caller wait.

The lists are pickled, which is safe here, as only a service and a task that it has started have the pipe.
"""

import os
import pickle
import select
import socket
import struct
from collections import deque
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

_HEADER = struct.Struct("<Q")  # the size of the pickle that follows
BUFFER_BYTES = 2**20  # asked of the system, so that a chunk of a file passes in one write


class Channel:
    """Takes over one end of a `multiprocessing.Pipe`.

    Attributes:
        is_broken: Whether either end has been closed, and there is nothing left to read.
        unwritten_bytes: How much has been `put`, and does not yet fit into the pipe.
    """

    def __init__(self, pipe: Connection) -> None:
        with pipe:
            self._socket = socket.socket(fileno=os.dup(pipe.fileno()))
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
        self.descriptor, self.is_broken, self.unwritten_bytes = self._socket.fileno(), False, 0
        self._unwritten: deque[memoryview] = deque()
        # The header or the pickle that is being read, and how much of it has come.
        self._part, self._is_header, self._read_bytes = bytearray(_HEADER.size), True, 0

    @property
    def events(self) -> int:
        """The events of `select.poll` after which `read` or `write` has something to do."""
        return select.POLLIN | (select.POLLOUT if self._unwritten else 0)

    def put(self, items: list[Any]) -> None:
        """Queue a list for `write`."""
        data = pickle.dumps(items, pickle.HIGHEST_PROTOCOL)
        self._unwritten.append(memoryview(_HEADER.pack(len(data)) + data))
        self.unwritten_bytes += _HEADER.size + len(data)

    def write(self) -> None:
        """Write as much as fits. If the other end has gone, drop it all; `read` will notice that."""
        try:
            while self._unwritten:
                sent_bytes = self._socket.send(self._unwritten[0])
                self.unwritten_bytes -= sent_bytes
                if rest := self._unwritten.popleft()[sent_bytes:]:
                    self._unwritten.appendleft(rest)
                    return
        except BlockingIOError:
            pass
        except OSError:
            self._unwritten.clear()
            self.unwritten_bytes = 0

    def read(self) -> Iterator[list[Any]]:
        """Yield the lists that have come in full."""
        while self._fill_part():
            part, is_header = self._part, self._is_header
            self._part = bytearray(_HEADER.unpack(part)[0] if is_header else _HEADER.size)
            self._is_header, self._read_bytes = not is_header, 0
            if not is_header:
                yield pickle.loads(part)

    def close(self) -> None:
        self.is_broken = True
        self._socket.close()

    def _fill_part(self) -> bool:
        """Read more of the current part, and return whether that is whole."""
        try:
            read_bytes = self._socket.recv_into(memoryview(self._part)[self._read_bytes :])
        except BlockingIOError:
            return False
        except OSError:
            read_bytes = 0
        self._read_bytes += read_bytes
        self.is_broken = not read_bytes
        return self._read_bytes == len(self._part)
