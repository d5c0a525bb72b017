"""One coordinator with many enrolled devices, each on its own TLS connection to the fleet's Mosquitto.

Usage: python benchmarks/load.py

The devices live in one process. They run the agent's session logic and transfers, and send a constant in place
of training. They share the machine with the server, so the ceiling is given for each CPU second of the coordinator.
"""

import hashlib
import logging
import multiprocessing
import resource
import selectors
import shutil
import sys
import time
from collections import deque
from contextlib import closing
from pathlib import Path
from random import Random

import numpy as np
import psutil
from common import ROOT, export_once, print_table, work_folder
from safetensors.numpy import load_file

sys.path.insert(0, str(ROOT))

from fedwatt_agent import session
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.identity import Identity
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Blob, Chunk, Usage, Want
from fedwatt_wire.topics import Topics
from fedwatt_wire.transfer import Inbound, Outbound
from tests.support.brokers import free_port
from tests.support.fleet import Fleet
from tests.support.samples import DEVICE
from tests.support.waiting import until

# Devices, the inputs of a layer with 100 outputs, rounds
CASES = (1000, 249, 20), (48, 16_499, 10)


def change_of(number: int) -> float:
    return (1 + number % 4) / 1024


class Device:
    def __init__(self, folder: Path, number: int, size_bytes: int) -> None:
        identity = Identity.load(folder / f"keys/d{number}.fedwatt")
        self._name, self._link = f"d{number}", Link(identity.broker(), Topics(), f"d{number}", f"d{number}")
        self._weights, self._delta = folder / f"d{number}.in", folder / f"d{number}.out"
        self._delta.write_bytes(data := np.full(size_bytes // 4, change_of(number), "<f4").tobytes())
        self._blob = Blob(hashlib.sha256(data).hexdigest(), size_bytes)
        self._logic, self._inbound, self._outbound = session.SessionLogic(DEVICE, (), Random()), None, Outbound()

    def connect(self) -> int:
        self._link.open()
        self.handle(session.Availability("not yet"))
        return self._link.fileno()

    def step(self) -> None:
        while events := list(self._link.poll(0)):
            for event in events:
                message = event.message if isinstance(event, Received) else session.Online()
                if isinstance(message, Chunk) and self._inbound:
                    self._inbound.accept(message, time.monotonic())
                elif isinstance(message, Want):
                    self._outbound.add(self._name, message, self._blob, self._delta)
                else:
                    self.handle(message)
        if self._inbound and self._inbound.is_complete:
            assert self._inbound.is_intact()
            self._inbound = None
            self.handle(session.Downloaded())
        elif self._inbound and (want := self._inbound.want(time.monotonic())):
            self._link.send(self._name, want)
        while self._outbound:
            self._link.send(*self._outbound.pop())
        self.handle(session.Tick())

    def handle(self, event: object) -> None:
        actions = deque(self._logic.handle(event, time.monotonic()))
        while actions:
            match actions.popleft():
                case session.Send(message):
                    self._link.send(self._name, message)
                case session.Download(assign):
                    self._inbound = Inbound(assign.weights, self._weights)
                case session.Train():
                    self.handle(session.Metered(Usage(examples=1, steps=1)))
                    self.handle(session.Trained(self._blob, 1))


def generate(folder: Path, count: int, size_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    logging.disable()  # each would announce the end of the broker
    devices, selector, all_s = [Device(folder, n, size_bytes) for n in range(count)], selectors.DefaultSelector(), 0.0
    for device in devices:
        selector.register(device.connect(), selectors.EVENT_READ, device)
    while True:
        for key, _ in selector.select(0.5):
            key.data.step()
        if time.monotonic() >= all_s:
            idle = "" if (folder / "go").exists() else "not yet"
            for device in devices:
                device.handle(session.Availability(idle))
                device.step()
            all_s = time.monotonic() + 1


def layer(inputs: int) -> tuple:
    import torch

    return torch.nn.Linear(inputs, 100), (torch.rand(4, inputs), torch.arange(4))


def cpu_s(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def measure(fleet: Fleet, bundle: Bundle, devices: int, rounds: int) -> dict[str, str]:
    size_bytes, names = 4 * sum(tensor.size for tensor in bundle.manifest.weights), [f"d{n}" for n in range(devices)]
    fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())
    fleet.operate("enroll", *names, "--out", "keys")
    fleet.task(
        server={"concurrency": devices, "aggregation_goal": devices}, stop={"max_versions": rounds, "deliver": False}
    )
    served = fleet.serve()
    served.says("version 0")
    coordinator = psutil.Process(served.pid)
    [broker] = coordinator.children()
    arguments = fleet.folder, devices, size_bytes
    multiprocessing.get_context("spawn").Process(target=generate, args=arguments, daemon=True).start()
    until(lambda: len(fleet.rows("SELECT * FROM devices")) == devices, 300)
    connections = sum(each.status == psutil.CONN_ESTABLISHED for each in broker.net_connections())
    idle_broker_mb = broker.memory_info().rss / 1e6
    (fleet.folder / "go").touch()
    samples = []
    for version in range(1, rounds):  # after the last, it makes its report and ends
        until(lambda: f"version {version}:" in served.output, 600)  # noqa: B023
        samples.append(
            [
                time.monotonic(),
                cpu_s(coordinator),
                cpu_s(broker),
                *(p.memory_info().rss / 1e6 for p in (coordinator, broker)),
            ]
        )
    served.ends()

    sessions = fleet.report()["sessions"]
    assert sessions["by_outcome"] == {"accepted": devices * rounds}, sessions
    moved = load_file(fleet.run / "model.safetensors")["bias"] - bundle.initial_weights()[1]
    np.testing.assert_allclose(moved, rounds * np.mean(list(map(change_of, range(devices)))), rtol=2e-5)
    samples = np.array(samples)
    updates, (wall_s, own_s, broker_s) = devices * (rounds - 3), samples[-1, :3] - samples[1, :3]
    moved_mb = 2 * updates * size_bytes / 1e6
    return {
        "Connections, the coordinator's too": f"{connections:,}",
        "Updates in the model, of those started": f"{sessions['by_outcome']['accepted']:,} of {sessions['total']:,}",
        "Sessions without their log": str(sessions["imputed"]),
        "A round, s": f"{wall_s / (rounds - 3):.1f}",
        "Coordinator's MB after round 2, halfway, and before the last": ", ".join(
            f"{mb:.0f}" for mb in samples[[1, rounds // 2 - 1, -1], 3]
        ),
        "Broker's MB when idle, and at most": f"{idle_broker_mb:.0f}, {samples[:, 4].max():.0f}",
        "Updates a second, with the devices on the same cores": f"{updates / wall_s:.0f}",
        "Updates for a CPU second of the coordinator": f"{updates / own_s:.0f}",
        "MB, both ways, for a CPU second of the coordinator": f"{moved_mb / own_s:.0f}",
        "The same of the broker": f"{moved_mb / broker_s:.0f}",
    }


def main() -> None:
    folder, columns = work_folder("load"), {}
    for devices, inputs, rounds in CASES:
        export_once(bundle := folder / f"bundle-{inputs}", lambda: layer(inputs))  # noqa: B023
        shutil.rmtree(own := folder / "fleet", ignore_errors=True)
        own.mkdir()
        with closing(Fleet(own, None, bundle)) as fleet:
            columns[f"{devices:,} devices, {(inputs + 1) * 0.4:,.0f} kB"] = measure(
                fleet, Bundle.open(bundle), devices, rounds
            )
        for generator in multiprocessing.active_children():
            generator.kill()
            generator.join()
    figures = list(columns.values())
    print_table(["", *columns], [[name, *(column[name] for column in figures)] for name in figures[0]])


if __name__ == "__main__":
    main()
