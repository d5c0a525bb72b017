"""The gateway's listening socket, which bounds what each connection can take before it has logged in.

The web server has no limit on the time for a TLS handshake or a request's headers, and at a limit on connections it
would turn newcomers away for the sake of idle ones. So these limits are kept in the sockets, underneath it.
"""

import errno
import resource
import socket
import time
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from itertools import cycle
from typing import Any

from fedwatt_wire import FedwattError

MAX_GUESTS, MAX_MEMBERS = 2_000, 10_000  # connections that have not logged in to MQTT, and those that have
FIRST_REQUEST_WITHIN_S = 10.0
MAX_GUEST_BYTES = 2**18  # what a guest may send between two responses
ACCEPTS_PER_TURN = 4
RESERVED_FILES = 512  # for the rest of the process, which may be a coordinator


class Connection(socket.socket):
    """An accepted socket with a deadline. Until it `is_member`, it also has a limit on the bytes that it may send."""

    def __init__(self, listener: "Listener", accepted: socket.socket, peer: tuple[str, int]) -> None:
        super().__init__(fileno=accepted.detach())
        self._listener, self.ends = listener, (peer, self.getsockname()[:2])
        self.deadline_s = time.monotonic() + FIRST_REQUEST_WITHIN_S
        self.is_member, self._bytes_left = False, MAX_GUEST_BYTES
        with suppress(OSError):  # the peer may have gone already
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def allow(self, seconds: float, *, is_member: bool = False) -> None:
        """Note that the connection has made progress, and give it this long for its next step."""
        self.deadline_s, self.is_member, self._bytes_left = time.monotonic() + seconds, is_member, MAX_GUEST_BYTES
        if self._listener.connections.get(self.ends) is self:
            self._listener.guests.pop(self.ends, None)
            if not is_member:
                self._listener.guests[self.ends] = self

    def abort(self) -> None:
        """End the connection. The web server sees that as it would if the peer had gone, and closes the socket."""
        self._forget()
        with suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)

    def recv(self, *arguments: Any) -> bytes:
        data = super().recv(*arguments)
        self._count(len(data))
        return data

    def recv_into(self, *arguments: Any, **options: Any) -> int:
        size_bytes = super().recv_into(*arguments, **options)
        self._count(size_bytes)
        return size_bytes

    def close(self) -> None:
        self._forget()
        super().close()

    def _count(self, size_bytes: int) -> None:
        if self._bytes_left < 0 and not self.is_member:
            raise ConnectionAbortedError(errno.ECONNABORTED, "too many bytes before logging in")
        self._bytes_left -= size_bytes

    def _forget(self) -> None:
        if self._listener.connections.get(self.ends) is self:
            del self._listener.connections[self.ends]
            self._listener.guests.pop(self.ends, None)


class Listener(socket.socket):
    """Listens on a host and a port. An empty host means every interface.

    If there are too many guests, each new one takes the place of the one that has made no progress for longest.

    The event loop would accept a whole crowd in one turn, and then miss everyone's deadlines. So it gets a few in each
    turn, and the others wait in the system's queue, where no deadline runs.
    """

    def __init__(self, host: str, port: int) -> None:
        is_dual = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
        try:
            bound = socket.create_server((host, port), family=family, dualstack_ipv6=is_dual)
        except OSError as error:
            cause = {errno.EADDRINUSE: "it is taken", errno.EACCES: "it needs root"}.get(error.errno or 0, error)
            raise FedwattError(
                f"the page cannot be served on port {port} of {host or 'this machine'} ({cause}); "
                "choose another with `fedwatt init --page-port`"
            ) from None
        super().__init__(fileno=bound.detach())
        self.connections: dict[object, Connection] = {}  # by the addresses of their two ends
        self.guests: OrderedDict[object, Connection] = OrderedDict()  # the longest without progress first
        # A member takes a second socket, to the broker.
        share = max(1, (_raise_file_limit() - RESERVED_FILES) // 4)
        self.max_guests, self.max_members = min(MAX_GUESTS, share), min(MAX_MEMBERS, share)
        self._turn = cycle([True] * ACCEPTS_PER_TURN + [False])

    def accept(self) -> tuple[socket.socket, Any]:
        if not next(self._turn):
            raise BlockingIOError
        accepted, peer = super().accept()
        if len(self.guests) >= self.max_guests:
            next(iter(self.guests.values())).abort()
        connection = Connection(self, accepted, peer[:2])
        self.connections[connection.ends] = self.guests[connection.ends] = connection
        return connection, peer

    def connection_of(self, scope: Mapping[str, Any]) -> Connection | None:
        """Return the connection on which an ASGI request arrived, unless it has ended."""
        return self.connections.get((scope.get("client"), scope.get("server")))

    def abort_overdue(self, now_s: float) -> None:
        for connection in [each for each in self.connections.values() if each.deadline_s <= now_s]:
            connection.abort()


def _raise_file_limit() -> int:
    """Raise this process's limit on open files, which is often 1,024, as far as is useful. Return the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = RESERVED_FILES + 4 * MAX_MEMBERS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard)
        )
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
