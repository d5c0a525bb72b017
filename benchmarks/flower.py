"""Round time and server memory beside Flower's gRPC API, and what an idle agent costs.

Usage: python benchmarks/flower.py [DEVICES]

Both sides move the FedAvg CNN (6.65 MB) to and from real client processes on loopback, which add a constant in place
of training. Flower is installed under runs/. At 48 devices its clients need about 14 GB of memory.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
from common import ROOT, example_model, export_once, print_table, work_folder

sys.path.insert(0, str(ROOT))

from fedwatt_coordinator.fleet.supervisor import ENVIRONMENT
from fedwatt_wire.bundle import Bundle
from tests.support.brokers import Mosquitto, free_port
from tests.support.fleet import Fleet, Process
from tests.support.proc_status import status_mb

PAIRS, ROUNDS, WARM_UP, IDLE_S = 5, 9, 2, 120
FLOWER = "flwr==1.42.0"
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
FLOWER_SERVER = """
import json, sys, time, numpy as np, flwr
address, devices, rounds, times = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), []
strategy = flwr.server.strategy.FedAvg(
    fraction_evaluate=0, min_fit_clients=devices, min_available_clients=devices, accept_failures=False,
    initial_parameters=flwr.common.ndarrays_to_parameters(list(np.load("weights.npz").values())),
    evaluate_fn=lambda _, weights, __: times.append((time.monotonic(), float(weights[-1][0]))),
)
flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(rounds), strategy=strategy)
json.dump(times, open("times.json", "w"))
"""
FLOWER_CLIENT = """
import sys, numpy as np, flwr
class Client(flwr.client.NumPyClient):
    def fit(self, weights, config):
        return [array + np.float32(1e-3) for array in weights], 1, {}
flwr.client.start_client(server_address=sys.argv[1], client=Client().to_client(), insecure=True)
"""
# The weights must change, or the agents would find them in their caches.
OUR_AGENT = """
import numpy as np
from fedwatt_agent import cli
from fedwatt_agent.runtimes.selection import RuntimeSelection
class Trainer:
    label = "none"
    def start(self, weights, recipe): self._weights = [array + np.float32(1e-3) for array in weights]
    def step(self, batch, is_last=False): return 0.0
    def weights(self): return self._weights
RuntimeSelection.open = lambda *_: Trainer()
cli.main()
"""


def end_with_peak_mb(process: subprocess.Popen) -> float:
    """Watched from outside, as a child's own record starts at the size of its parent."""
    peak_mb = 0.0
    while process.poll() is None:
        peak_mb = max(peak_mb, status_mb(pid=process.pid))
        time.sleep(0.1)
    assert process.returncode == 0, process.output
    return peak_mb


def round_s(times_s: list[float]) -> float:
    return statistics.median(after - before for before, after in pairwise(times_s[WARM_UP:]))


def install_flower(folder: Path) -> Path:
    """Install Flower into an environment of its own, once, and return its Python."""
    if not (python := folder / "venv/bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", FLOWER], check=True)
    return python


def run_flower(folder: Path, devices: int) -> tuple[float, float]:
    python, address = install_flower(folder), f"127.0.0.1:{free_port()}"
    np.savez(folder / "weights.npz", *Bundle.open(folder / "bundle").initial_weights())
    with ExitStack() as stack:

        def start(name: str, *arguments: object) -> Process:
            process = Process([python, "-c", *arguments], folder / f"{name}.log", cwd=folder, env=os.environ | QUIET)
            stack.callback(process.kill)
            return process

        server = start("flower", FLOWER_SERVER, address, devices, ROUNDS)
        server.says("ROUND 1")
        for number in range(devices):
            start(f"flower-{number}", FLOWER_CLIENT, address)
        peak_mb = end_with_peak_mb(server)
    times_s, values = zip(*json.loads((folder / "times.json").read_text()), strict=True)
    assert abs(values[-1] - values[0] - ROUNDS * 1e-3) < 1e-5
    return round_s(times_s), peak_mb


def run_ours(fleet: Fleet, broker: Mosquitto, devices: int) -> tuple[float, float]:
    server = {"concurrency": devices, "aggregation_goal": devices}
    fleet.task(local={"steps": 1, "batch_size": 1}, server=server, stop={"max_versions": ROUNDS, "deliver": False})
    options = ["run", "--data", "a.npz", "--require", "none", "--no-sensors", "--threads", 1, "--min-rows", 1]
    agents = [fleet.start("python", "-c", OUR_AGENT, *options, "--state", f"state-{n}") for n in range(devices)]
    for agent in agents:
        agent.says("waits for work")
    peak_mb = end_with_peak_mb(fleet.serve()) + status_mb(pid=broker.process.pid)
    for agent in agents:
        agent.terminate()
    sessions = fleet.rows("SELECT * FROM sessions")
    assert [row["outcome"] for row in sessions] == ["accepted"] * devices * ROUNDS
    assert min(min(row["download_bytes"], row["upload_bytes"]) for row in sessions) > 6.6e6
    return round_s([row["elapsed_s"] for row in fleet.rows("SELECT * FROM versions ORDER BY version")]), peak_mb


def idle_shares(fleet: Fleet) -> list[float]:
    """Of a core, after a run: for an agent with no conditions, and for one that watches all four."""
    fleet.task(local={"steps": 1}, server={"concurrency": 2, "aggregation_goal": 2}, stop={"max_versions": 1})
    shutil.copy(fleet.folder / "a.npz", fleet.folder / "b.npz")
    agents = [fleet.agent("a", "--require", "none"), fleet.agent("b", "--require", "charging,idle,unmetered,cool")]
    fleet.serve().ends()
    before_s = [sum(psutil.Process(agent.pid).cpu_times()[:4]) for agent in agents]
    time.sleep(IDLE_S)
    return [(sum(psutil.Process(a.pid).cpu_times()[:4]) - s) / IDLE_S for a, s in zip(agents, before_s, strict=True)]


@contextmanager
def new_fleet(folder: Path) -> Iterator[tuple[Fleet, Mosquitto]]:
    shutil.rmtree(ours := folder / "ours", ignore_errors=True)
    ours.mkdir()
    broker = Mosquitto(ours, env=ENVIRONMENT)  # as fedwatt starts its own
    try:
        with closing(Fleet(ours, broker.url, folder / "bundle")) as fleet:
            fleet.data("a", np.zeros((4, 1, 28, 28), np.uint8), np.arange(4))
            yield fleet, broker
    finally:
        broker.kill()


def main(devices: int) -> None:
    folder, rows = work_folder("flower"), []
    export_once(folder / "bundle", lambda: example_model("fashion_cnn"))
    for _ in range(PAIRS):  # in turns, as a shared machine's speed drifts
        with new_fleet(folder) as (fleet, broker):
            our_s, our_mb = run_ours(fleet, broker, devices)
        their_s, their_mb = run_flower(folder, devices)
        times = [f"{figure:.2f}" for figure in (our_s, their_s, our_s / their_s)]
        rows.append([*times, f"{our_mb:.0f}", f"{their_mb:.0f}", f"{our_mb / their_mb:.3f}"])
        print(*rows[-1], flush=True)
    rows.append([f"median {statistics.median(map(float, column)):g}" for column in zip(*rows, strict=True)])
    print_table(["Round, s", "Flower's", "Ratio", "Coordinator and broker, MB", "Flower's server", "Ratio"], rows)
    with new_fleet(folder) as (fleet, _):
        print("An idle agent: {:.3%} of a core, and {:.3%} with all conditions".format(*idle_shares(fleet)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 48)
