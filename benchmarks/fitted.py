"""Fits a simulation to one real run, and holds its predictions against others. Needs Mosquitto and an idle machine."""

import shutil
import sys
from contextlib import closing

import numpy as np
from common import ROOT, lay_out_fashion_mlp, print_table, work_folder

from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.simulation import simulate
from fedwatt_coordinator.task import load_task

sys.path.append(str(ROOT))
from tests.support.brokers import Mosquitto
from tests.support.fleet import Fleet

AGENTS = {"a": "Pixel 3", "b": "Pixel 7"}
FITTED = {"local": {"steps": 1000}, "stop": {"max_versions": 30}}
OTHERS = {
    "The same, twice as long": {"local": {"steps": 1000}, "stop": {"max_versions": 60}},
    "4 times the steps": {"local": {"steps": 4000}, "stop": {"max_versions": 15}},
    "A fifth of the steps": {"local": {"steps": 200}, "stop": {"max_versions": 100}},
    "Batch 64": {"local": {"steps": 1000, "batch_size": 64}, "stop": {"max_versions": 40}},
    "Async": {"local": {"steps": 1000}, "stop": {"max_versions": 80}, "server": {"mode": "async", "concurrency": 2}},
}


def really(fleet: Fleet, name: str, keys: dict) -> dict:
    """With fresh agents that are already waiting."""
    fleet.run = fleet.folder / name
    fleet.task(**{"server": {"concurrency": 2}} | keys, simulation={"data": ["a.npz", "b.npz"], "fit": "fitted"})
    agents = [fleet.agent(device, "--device-model", phone) for device, phone in AGENTS.items()]
    for agent in agents:
        agent.says("waits for work")
    fleet.serve().ends(timeout_s=600)
    for agent in agents:
        agent.terminate()
        agent.ends()
    return summarise(fleet.run)


if __name__ == "__main__":
    lay_out_fashion_mlp(source := work_folder("fitted"))
    shutil.rmtree(folder := source / "runs", ignore_errors=True)
    folder.mkdir()
    broker, table = Mosquitto(folder), []
    try:
        with closing(Fleet(folder, broker.url, source / "bundle")) as fleet:
            x, y = np.load(source / "train.npz").values()
            for at, name in enumerate([*AGENTS, "test"]):
                fleet.data(name, x[at::30], y[at::30])
            really(fleet, "fitted", FITTED)
            for at, (name, keys) in enumerate(OTHERS.items()):
                real = really(fleet, f"real-{at}", keys)
                simulate(load_task(folder / "task.toml", simulated=True), folder / f"simulated-{at}")
                predicted = summarise(folder / f"simulated-{at}")
                table.append(
                    [name, *(f"{real[k]:.1f} ({predicted[k] / real[k] - 1:+.0%})" for k in ("duration_s", "energy_j"))]
                )
    finally:
        broker.kill()
    print_table(["Run", "Seconds (error)", "Joules (error)"], table)
