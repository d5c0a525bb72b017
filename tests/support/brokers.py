import getpass
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from itertools import cycle
from random import Random

from tests.support.waiting import until

_PORTS_EACH = 1500
_FIRST_PORT = 20000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 8 * _PORTS_EACH
_PORTS = cycle(Random().sample(range(_FIRST_PORT, _FIRST_PORT + _PORTS_EACH), _PORTS_EACH))


def free_port():
    """Return a port that stays free: the system gives none so low to a connection, and each worker has its own."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


class Mosquitto:
    """A real broker on a free loopback port, with packets limited to 128 KiB."""

    def __init__(self, folder, settings="allow_anonymous true", env=None):
        self._env = env
        self.port = free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._config = folder / f"mosquitto-{self.port}.conf"
        self._config.write_text(
            f"user {getpass.getuser()}\nmax_packet_size 131072\nset_tcp_nodelay true\nlog_dest none\n"
            f"listener {self.port} 127.0.0.1\n{settings}\n"
        )
        self.start()

    @staticmethod
    def program():
        return shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin")

    def start(self):
        """Start it and wait until it serves. With a WebSocket listener, Mosquitto 2.0 may die as it starts."""
        for _ in range(3):
            command = [self.program(), "-c", self._config]
            self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, env=self._env)
            until(lambda: self.process.poll() is not None or self._hangs_up())
            if self.process.poll() is None:
                return
        raise AssertionError(f"Mosquitto ended with status {self.process.returncode}")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _hangs_up(self):
        """Return whether it closes a connection that says nothing, which shows that its main loop runs."""
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 10) as probe:
            probe.shutdown(socket.SHUT_WR)
            probe.recv(64)
            return True
        return False
