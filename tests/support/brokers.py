import getpass
import os
import shutil
import socket
import subprocess

from tests.support.waiting import until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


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
        self.process = subprocess.Popen([self.program(), "-c", self._config], stderr=subprocess.DEVNULL, env=self._env)
        until(self._listens, 10)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
