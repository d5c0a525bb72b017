"""A real cluster of NATS servers, each with an MQTT listener on loopback."""

import os
import shutil
import socket
from contextlib import suppress

from tests.support.brokers import free_port
from tests.support.fleet import Process
from tests.support.waiting import until

_CONFIG = """
server_name: node-{number}
listen: 127.0.0.1:-1
jetstream {{ store_dir: "{folder}/node-{number}" }}
mqtt {{ listen: 127.0.0.1:{port} }}
cluster {{ name: test, listen: 127.0.0.1:{route_port}, routes: [{routes}] }}
"""
_CONNECT, _ACCEPTED = b"\x10\x11\x00\x04MQTT\x04\x02\x00\x3c\x00\x05probe", b"\x20\x02\x00\x00"


def _accepts_clients(url):
    with suppress(OSError), socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 30) as probe:
        probe.sendall(_CONNECT)
        return probe.recv(4) == _ACCEPTED
    return False


class NatsCluster:
    """`urls` has the MQTT address of each node."""

    def __init__(self, folder, size):
        ports, route_ports = ([free_port() for _ in range(size)] for _ in range(2))
        routes = ", ".join(f"nats://127.0.0.1:{port}" for port in route_ports)
        self.urls, self.nodes = [f"mqtt://127.0.0.1:{port}" for port in ports], []
        for number, (port, route_port) in enumerate(zip(ports, route_ports, strict=True)):
            config = folder / f"node-{number}.conf"
            config.write_text(
                _CONFIG.format(number=number, folder=folder, port=port, route_port=route_port, routes=routes)
            )
            self.nodes.append(Process([self.program(), "-c", config], config.with_suffix(".log")))

    @staticmethod
    def program():
        return os.environ.get("FEDWATT_NATS") or shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")

    def await_ready(self):
        """Wait until each node has accepted a client. A node sets up its streams for the first, which may time out."""
        until(lambda: any("JetStream cluster new metadata leader" in node.output for node in self.nodes))
        until(lambda: all(map(_accepts_clients, self.urls)), 120)

    def close(self):
        for node in self.nodes:
            node.kill()
            node.wait()
