"""The coordinator's memory with a very large fleet online, and how soon it starts a round.

Usage: python benchmarks/million.py serve|service [--devices 1000000]

It runs the real command in this process, with a replay in place of the broker's connection. Every device's check-in
comes as JSON, and is decoded and answered as usual. The selected devices upload a constant. The devices differ in
model, memory and country. `serve` has its task from the start, while `service` is given one once all are online.
"""

import argparse
import hashlib
import json
import re
import shutil
import socket
import sys
import threading
import time
from collections import deque
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
from common import ROOT, print_table, tree_cpu_s, work_folder

sys.path.insert(0, str(ROOT))

import fedwatt
from fedwatt.cli import main as fedwatt_command
from fedwatt_coordinator.dispatch import dispatcher
from fedwatt_coordinator.store.connection import connect
from fedwatt_wire import capabilities, messages
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.envelope import Message, encode
from fedwatt_wire.inbox import RawMessage
from fedwatt_wire.link import Link
from fedwatt_wire.manifest import WEIGHTS_FILE
from fedwatt_wire.topics import UP, Topics
from tests.golden.data import BUNDLES
from tests.support.fleet import write_task
from tests.support.proc_status import status_mb
from tests.support.samples import DEVICE
from tests.support.waiting import until

BUNDLE, CONCURRENCY, ROUNDS, MODELS, AT_ONCE = BUNDLES / "plain", 100, 10, 1000, 500
DELTA = bytes(Bundle.open(BUNDLE).manifest.files[WEIGHTS_FILE].size_bytes)
BLOB = messages.Blob(hashlib.sha256(DELTA).hexdigest(), len(DELTA))
STATED = capabilities.supported(["onnx"], [])


def template(model: int) -> str:
    """Return the JSON of a check-in, with a % field for each value that is a device's own."""
    power = replace(DEVICE.power, cpu_w=tuple(0.1 + cores + model / MODELS for cores in range(9)))
    country = ("FR", "DE", "IN", "US", "BR", "NG", "JP")[model % 7]
    device = replace(DEVICE, model=f"Phone {model}", country=country, power=power)
    hello = json.loads(encode(messages.Hello(device, capabilities=STATED, version="0.1.0", serial=1))[1])
    hello["device"]["memory_bytes"] = "@memory_bytes@"
    hello |= {key: f"@{key}@" for key in ("instance", "run", "session")}
    return re.sub(r'"@(\w+)@"', r"%(\1)s", json.dumps(hello))


class Replay(Link):
    """Stands in for the connection. It holds nothing for a device that has no session."""

    size = 0
    started: "Replay | None" = None

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        self._templates, self._queue = [template(model) for model in range(MODELS)], deque()
        self.replayed, self._is_called = 0, False
        self.sessions: dict[str, messages.Assign] = {}
        self.assigned_s = self.uploaded_s = 0.0  # when that last happened
        Replay.started = self

    def open(self, **_: object) -> None:
        self.is_online = True

    def publish(self, *_: object, **__: object) -> None:
        """Drop a message that `send` has encoded."""

    def take(self, timeout_s: float) -> list:
        if self._is_called and self.replayed < self.size:
            for number in range(self.replayed, min(self.replayed + AT_ONCE, self.size)):
                self._check_in(f"device-{number:08x}")
                self.replayed += 1
        super().take(0 if self._queue else timeout_s)
        return [self._queue.popleft() for _ in range(len(self._queue))]

    def send(self, device: str, message: Message, peer: str | None = None) -> None:
        super().send(device, message, peer)
        match message:
            case messages.Census():
                self._is_called = True
            case messages.Probe():
                self._check_in(device)
            case messages.Assign():
                self.sessions[device], self.assigned_s = message, time.monotonic()
            case messages.Want():
                self._say(device, *encode(messages.Chunk(BLOB.sha256, 0, DELTA)))
                self.uploaded_s = time.monotonic()
            case messages.Release() if assign := self.sessions.pop(device, None):
                self._say(
                    device, *encode(messages.Log(assign.run, assign.session, DEVICE, messages.Usage(), "completed"))
                )
                self._check_in(device)

    def play_round(self) -> float:
        """Let the selected devices finish. Return the time from the last upload to the next round's last assignment."""
        sessions = list(self.sessions.items())
        for device, assign in sessions:
            self._say(device, *encode(messages.Offer(assign.session, BLOB, 1, 1, rows=1)))
        self.wake()
        self.wait_for_round(sessions[0][1].version + 1)
        return self.assigned_s - self.uploaded_s

    def wait_for_round(self, version: int) -> None:
        until(lambda: sum(each.version == version for each in list(self.sessions.values())) == CONCURRENCY, 600)

    def _check_in(self, device: str) -> None:
        number, assign = int(device.rpartition("-")[2], 16), self.sessions.get(device)
        run, session = (f'"{assign.run}"', f'"{assign.session}"') if assign else ("null", "null")
        own = {"instance": f'"{number:016x}"', "memory_bytes": 2**32 + number, "run": run, "session": session}
        self._say(device, "hello", (self._templates[number % MODELS] % own).encode())

    def _say(self, device: str, kind: str, payload: bytes) -> None:
        self._queue.append(RawMessage(Topics().of(UP, device, kind), device, kind, payload))


def online(run: Path) -> int:
    with suppress(Exception), closing(connect(run, "ro")[0]) as db:  # it may not be there yet
        return json.loads(db.execute("SELECT activity FROM heartbeat").fetchone()[0])["online"]
    return 0


def measure(replay: Replay, folder: Path, is_service: bool) -> list[list[str]]:
    own, rows, run = psutil.Process(), [], folder / ("dir/runs/task" if is_service else "run")

    def cpu_s() -> float:
        return tree_cpu_s(own.pid)

    def rounds() -> str:
        waits_s = sorted(replay.play_round() for _ in range(ROUNDS))
        return f"{waits_s[ROUNDS // 2]:.2f}, {waits_s[-1]:.2f}"

    until(lambda: replay.replayed > 0)
    before_s = cpu_s()
    until(lambda: replay.replayed == replay.size, 7200)
    rows.append(["CPU for each check-in, with the replay's own, ms", f"{(cpu_s() - before_s) / replay.size * 1e3:.2f}"])
    if is_service:
        attached_s, attach = [], dispatcher.Dispatcher.attach
        dispatcher.Dispatcher.attach = lambda *arguments: (attached_s.append(time.monotonic()), attach(*arguments))
        fedwatt.Service(folder / "dir").submit(folder / "task.toml", "task")
        submitted_s = time.monotonic()
        replay.wait_for_round(0)
        rows.append(["From a task's attaching to its first round, s", f"{replay.assigned_s - attached_s[0]:.2f}"])
        rows.append(["From its submission, which starts a process, s", f"{replay.assigned_s - submitted_s:.2f}"])
        rows.append(["Between rounds while it is told of the fleet, s: median, longest", rounds()])
    while online(run) < replay.size:
        time.sleep(1)
    if is_service:
        rows.append(["Until it knows all devices, s", f"{time.monotonic() - submitted_s:.0f}"])
    rows.append([f"From a round's last upload to {CONCURRENCY} new assignments, s: median, longest", rounds()])
    time.sleep(5)  # until the new sessions have answered their probes
    before_s = cpu_s()
    time.sleep(10)
    rows.append(["Share of a core while they train", f"{(cpu_s() - before_s) / 10:.1%}"])
    peaks_mb = [status_mb(pid=each.pid) for each in (own, *own.children())]
    return [*rows, ["Peak memory, MB", f"{sum(peaks_mb):,.0f} ({' + '.join(f'{mb:,.0f}' for mb in peaks_mb)})"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["serve", "service"])
    parser.add_argument("--devices", type=int, default=1_000_000)
    options = parser.parse_args()
    shutil.rmtree(folder := work_folder("million"))
    folder.mkdir()
    server = {"concurrency": CONCURRENCY, "session_timeout_s": 7200}
    task = write_task(folder, BUNDLE, {"server": server, "stop": {"max_versions": 1000, "deliver": False}})
    Replay.size, dispatcher.Link = options.devices, Replay

    def observe() -> None:
        replay = until(lambda: Replay.started)
        try:
            rows = measure(replay, folder, options.command == "service")
            print_table([f"`{options.command}`, {options.devices:,} devices", ""], rows)
        finally:
            replay.stop()

    threading.Thread(target=observe, daemon=True).start()
    arguments = [task, "--out", folder / "run"] if options.command == "serve" else ["--dir", folder / "dir"]
    with socket.create_server(("127.0.0.1", 0)) as unused:  # the command needs an address
        url = f"mqtt://127.0.0.1:{unused.getsockname()[1]}"
        sys.argv[1:] = map(str, [options.command, *arguments, "--broker", url])
        fedwatt_command()


if __name__ == "__main__":
    main()
