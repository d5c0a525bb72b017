"""A TCP proxy in front of a broker, which records what the broker sends to its clients, and can be cut."""

import socket
import threading
from contextlib import suppress

from tests.support.brokers import free_port


class Tap:
    def __init__(self, broker_port):
        self._broker_port, self._port, self._clients = broker_port, free_port(), []
        self.url = f"mqtt://127.0.0.1:{self._port}"
        self.received, self.sent = bytearray(), bytearray()
        self.mend()

    def cut(self):
        """Drop every connection, and refuse new ones until `mend`."""
        self.close()
        for client in self._clients:
            with suppress(OSError):  # it has ended already
                client.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._server = socket.create_server(("127.0.0.1", self._port))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):  # it has been cut
            self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._server.accept()[:1], daemon=True).start()

    def _serve(self, client):
        self._clients.append(client)
        with client, socket.create_connection(("127.0.0.1", self._broker_port)) as broker:
            for end in client, broker:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            upward = threading.Thread(target=_copy, args=(client, broker, self.sent), daemon=True)
            upward.start()
            _copy(broker, client, self.received)
            upward.join()


def _copy(source, sink, record):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            record += data
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
