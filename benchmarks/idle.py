"""What idle devices cost a coordinator, and how they return after a restart. Each has its own connection to Mosquitto.

Usage: python benchmarks/idle.py [--devices 10000] [--idle-s 20] [--against COMMIT]

The devices live in this process. They run the agent's session logic and its backoff, and are on battery, so the task
waits. The peer is the last commit before devices could be quiet, to which the same devices check in every 15 s.
"""

import argparse
import heapq
import resource
import secrets
import selectors
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from random import Random

import paho.mqtt.client as mqtt
import psutil
from common import ROOT, print_table, tree_cpu_s, work_folder

sys.path.insert(0, str(ROOT))

from fedwatt_agent import session
from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_wire import capabilities
from fedwatt_wire.connection import reconnect_delay_s
from fedwatt_wire.envelope import KINDS, decode, encode
from fedwatt_wire.topics import DOWN, EVERYONE, UP, Topics
from tests.golden.data import BUNDLES
from tests.support.brokers import Mosquitto
from tests.support.fleet import Fleet, Process
from tests.support.release import Release
from tests.support.samples import DEVICE
from tests.support.service import Service

PEER = "c9068e5"
STATED = capabilities.supported(["onnx"], [])
KEEPALIVE_S, TOPICS = 60, Topics()


class Device:
    def __init__(self, name: str, crowd: "Crowd") -> None:
        self.name, self._crowd, self._rng = name, crowd, Random()
        self._logic = session.SessionLogic(DEVICE, (), self._rng, secrets.token_hex(8), STATED)
        self._logic.handle(session.Availability("on battery"), 0)
        self._client = client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, name)
        client.will_set(TOPICS.of(UP, name, "bye"), "{}", 1)
        client.on_connect = lambda *_: client.subscribe([(TOPICS.of(DOWN, to), 1) for to in (name, EVERYONE)])
        client.on_subscribe = lambda *_: self._handle(session.Online())
        client.on_message = lambda _client, _data, message: self._receive(TOPICS.parse(message.topic)[1], message)
        self._socket, self._failures, self.wake_s = None, 0, 0.0

    def step(self) -> None:
        """Read what has come and do what is due, which may be to connect."""
        now_s, client = time.monotonic(), self._client
        if self._socket is None:
            try:
                client.connect("127.0.0.1", self._crowd.port, KEEPALIVE_S)
            except OSError:
                return self._back_off()
            self._socket, self._failures = client.socket().fileno(), 0
            self._crowd.selector.register(self._socket, selectors.EVENT_READ, self)
            self._crowd.count(self.name, "connect")
        client.loop_read()
        if client.is_connected():
            self._handle(session.Tick())
        client.loop_write()
        client.loop_misc()
        if client.socket() is None:
            self._crowd.selector.unregister(self._socket)
            self._socket = None
            return self._back_off()
        return self._crowd.wake(self, min(max(self._logic.wake_s, now_s + 0.01), now_s + KEEPALIVE_S / 4))

    def _back_off(self) -> None:
        wait_s = reconnect_delay_s(self._failures, self._rng) + self._logic.check_ins.delay_s
        self._failures += 1
        self._crowd.wake(self, time.monotonic() + wait_s)

    def _receive(self, kind: str, message: mqtt.MQTTMessage) -> None:
        if kind in KINDS:
            self._crowd.count(self.name, kind)
            self._handle(decode(kind, message.payload))

    def _handle(self, event: session.Event) -> None:
        for action in self._logic.handle(event, time.monotonic()):
            kind, payload = encode(action.message)
            self._client.publish(TOPICS.of(UP, self.name, kind), payload, 1)
            self._crowd.count(self.name, kind)


class Crowd:
    """All the devices, in one thread. Since `forget`, it has counted their events in each second, and who had any."""

    def __init__(self, size: int, port: int) -> None:
        self.size, self.port, self.selector, self._wakes = size, port, selectors.DefaultSelector(), []
        self.server: Process | None = None
        self.forget()
        devices = [Device(f"d{number}", self) for number in range(size)]
        for number, device in enumerate(devices):
            self.wake(device, time.monotonic() + number / 1000)

    def forget(self) -> None:
        self._by_second, self._devices = Counter(), {kind: set() for kind in (*KINDS, "connect")}

    def count(self, name: str, kind: str) -> None:
        self._by_second[kind, int(time.monotonic())] += 1
        self._devices[kind].add(name)

    def rates(self, kind: str) -> dict[int, int]:
        return {second: count for (each, second), count in self._by_second.items() if each == kind}

    def all_had(self, kind: str) -> bool:
        return len(self._devices[kind]) == self.size

    def wake(self, device: Device, at_s: float) -> None:
        device.wake_s = at_s
        heapq.heappush(self._wakes, (at_s, device.name, device))

    def run(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            assert self.server is None or self.server.poll() is None, self.server.output
            for key, _ in self.selector.select(min(self._wakes[0][0] - time.monotonic(), 0.02)):
                key.data.step()
            for _ in range(100):  # so that a backlog of timers cannot keep messages waiting
                if self._wakes[0][0] > time.monotonic():
                    break
                at_s, _, device = heapq.heappop(self._wakes)
                if at_s == device.wake_s:
                    device.step()

    def run_for(self, seconds: float) -> None:
        end_s = time.monotonic() + seconds
        self.run(lambda: time.monotonic() >= end_s)


def idle_cost(crowd: Crowd, idle_s: float) -> str:
    """Return the share of a core that the server takes, and the check-ins meanwhile."""
    crowd.run_for(4)
    crowd.forget()
    before_s = tree_cpu_s(crowd.server.pid)
    crowd.run_for(idle_s)
    share, hellos = (tree_cpu_s(crowd.server.pid) - before_s) / idle_s, sum(crowd.rates("hello").values())
    return f"{share:.2%} of a core, {hellos / idle_s:.1f} check-ins a second"


def return_of(crowd: Crowd, after: str, counted: str, last: str) -> str:
    """Return the peak rate of the `counted` events, from the first of the kind `after` until all have had `last`."""
    crowd.forget()
    crowd.run(lambda: bool(crowd.rates(after)))
    start_s, before_s = int(time.monotonic()), tree_cpu_s(crowd.server.pid)
    crowd.run(lambda: crowd.all_had(last))
    rates, each_ms = crowd.rates(counted), (tree_cpu_s(crowd.server.pid) - before_s) / crowd.size * 1000
    pace = f"at most {max(rates.values()):,} in a second, all within {max(rates) + 1 - start_s} s"
    # The peer answers no check-in, so nothing shows when it has handled them all.
    return f"{pace}, {each_ms:.2f} ms of CPU each" if last == "noted" else pace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--idle-s", type=float, default=20)
    parser.add_argument("--against", default=PEER, metavar="COMMIT")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    shutil.rmtree(folder := work_folder("idle"))
    (folder / "peer").mkdir(parents=True)
    peer, rows = Release(options.against, folder / "peer"), []
    broker = Mosquitto(folder, "allow_anonymous true\nmax_queued_messages 50000\nmax_inflight_messages 64")

    def measure(name: str, value: str) -> None:
        rows.append([name, value])
        print(f"{name}: {value}", file=sys.stderr)

    def restart_broker(last: str) -> str:
        broker.kill()
        broker.start()
        return return_of(crowd, "connect", "connect", last)

    try:
        with closing(Fleet(folder, broker.url, BUNDLES / "plain")) as fleet:
            crowd, service = Crowd(options.devices, broker.port), Service(fleet)
            fleet.task()
            crowd.run(lambda: crowd.all_had("hello"))
            crowd.server = fleet.start(peer.programs / "python", "-m", "fedwatt", "serve", "task.toml", "--out", "old")
            measure("Peer: check-ins after its start", return_of(crowd, "call", "hello", "call"))
            measure("Peer: idle", idle_cost(crowd, options.idle_s))
            measure("Peer: connections after the broker is killed", restart_broker("hello"))
            crowd.server.kill()

            crowd.server = fleet.serve()
            measure("`serve`: check-ins after the first start", return_of(crowd, "census", "hello", "noted"))
            measure("`serve`: idle", idle_cost(crowd, options.idle_s))
            crowd.server.kill()

            ServiceFolder(service.folder, create=True)
            service.submit("waiting")
            crowd.server = service.start()
            measure("`service`: check-ins after a restart", return_of(crowd, "census", "hello", "noted"))
            crowd.run_for(5)  # a small fleet is back before the task's process has started
            assert len(service.rows("waiting", "SELECT * FROM devices")) > 0.9 * crowd.size
            measure("`service` and one task: idle", idle_cost(crowd, options.idle_s))
            measure("Mosquitto's memory", f"{psutil.Process(broker.process.pid).memory_info().rss / 1e6:.0f} MB")
            measure("`service`: connections after the broker is killed", restart_broker("noted"))
    finally:
        broker.kill()
    print_table([f"{options.devices:,} devices", ""], rows)


if __name__ == "__main__":
    main()
