"""The coordinator's CPU time for each update of a 6.6 MB model, with and without aggregators, against an older commit.

Usage: python benchmarks/aggregators.py [--against COMMIT] [--updates N ...] [--aggregators N ...]

The older commit runs `fedwatt serve`, and this one both that and `fedwatt service` with one task. The coordinator is
every process of that command but the broker and the aggregators. Its time is taken over whole rounds after the first,
so it includes making and storing each version. The devices are those of load.py, and all train in every round.
"""

import argparse
import multiprocessing
import shutil
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
from common import ROOT, export_once, print_table, work_folder
from coordinator_memory import python_from, source_of
from load import Fleet, change_of, free_port, generate, layer

from fedwatt_wire.bundle import Bundle
from tests.support.waiting import is_gone, until

BEFORE_AGGREGATORS = "c9068e5"
INPUTS = 16_499  # of a layer with 100 outputs
MEASURED_UPDATES = 96  # at least, in at least two rounds
TARGET = 0.1


def role_of(process: psutil.Process) -> str:
    if process.name() == "mosquitto":
        return "broker"
    return "aggregators" if any(word.endswith("aggregator") for word in process.cmdline()) else "coordinator"


def cpu_s_by_role(pid: int) -> Counter[str]:
    """Return the CPU time of a process and its descendants, with all their threads, in user and system mode."""
    root, totals = psutil.Process(pid), Counter[str]()
    for process in root, *root.children(recursive=True):
        totals[role_of(process)] += time.clock_gettime(~process.pid << 3 | 2)  # Linux's CPU clock of that process
    return totals


def start(fleet: Fleet, aggregators: int | None) -> psutil.Process:
    """Serve the task: by `serve` if `aggregators` is None, and otherwise by a service."""
    if aggregators is None:
        return psutil.Process(fleet.serve().pid)
    fleet.run = fleet.folder / "service/runs/task"
    service = fleet.start("fedwatt", "service", "--dir", "service", "--aggregators", aggregators)
    until((fleet.folder / "service/service").exists)
    fleet.operate("submit", "task.toml", "--name", "task", "--dir", "service")
    return psutil.Process(service.pid)


def measure(fleet: Fleet, source: Path, updates: int, aggregators: int | None) -> dict[str, float]:
    """Return each role's CPU time for an update, in ms."""
    fleet.wrapper = python_from(source)
    fleet.start("fedwatt", "init", "--host", "127.0.0.1", "--port", free_port()).ends()
    fleet.start("fedwatt", "enroll", *(f"d{number}" for number in range(updates)), "--out", "keys").ends()
    fleet.task(server={"concurrency": updates, "aggregation_goal": updates}, stop={"max_versions": 1000})
    bundle, rounds = Bundle.open(fleet.bundle), max(MEASURED_UPDATES // updates, 2)
    served, arguments = start(fleet, aggregators), (fleet.folder, updates, 400 * (INPUTS + 1))
    devices = multiprocessing.get_context("spawn").Process(target=generate, args=arguments, daemon=True)

    def cpu_s_at(version: int) -> Counter[str]:
        checkpoint = fleet.run / f"checkpoints/{version:06}.weights"
        until(lambda: checkpoint.exists() or is_gone(served), 120)
        assert checkpoint.exists(), fleet.output
        return cpu_s_by_role(served.pid)

    try:
        cpu_s_at(0)
        devices.start()
        until(lambda: len(fleet.rows("SELECT * FROM devices")) == updates, 120)
        (fleet.folder / "go").touch()
        first, last = cpu_s_at(1), cpu_s_at(1 + rounds)
        bias = np.fromfile(fleet.run / f"checkpoints/{1 + rounds:06}.weights", "<f4", offset=400 * INPUTS)
    finally:
        for process in *served.children(recursive=True), served, *multiprocessing.active_children():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    expected = (1 + rounds) * np.mean(list(map(change_of, range(updates))))
    np.testing.assert_allclose(bias - bundle.initial_weights()[1], expected, rtol=2e-5)
    assert {row["updates"] for row in fleet.rows("SELECT updates FROM versions WHERE version")} == {updates}
    return {role: 1000 * (last[role] - first[role]) / (rounds * updates) for role in last}


def measure_afresh(folder: Path, source: Path, updates: int, aggregators: int | None) -> dict[str, float]:
    shutil.rmtree(own := folder / "fleet", ignore_errors=True)
    own.mkdir()
    with closing(Fleet(own, None, folder / "bundle")) as fleet:
        cpu_ms = measure(fleet, source, updates, aggregators)
    shutil.rmtree(own)
    return cpu_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", default=BEFORE_AGGREGATORS)
    parser.add_argument("--updates", type=int, nargs="+", default=[12, 48], help="in a round")
    parser.add_argument("--aggregators", type=int, nargs="+", default=[0, 1, 4])
    options, folder = parser.parse_args(), work_folder("aggregators")
    export_once(folder / "bundle", lambda: layer(INPUTS))
    older = source_of(options.against, folder)
    for updates in options.updates:
        cases = {f"At {options.against}": measure_afresh(folder, older, updates, None)}
        cases["`fedwatt serve`"] = measure_afresh(folder, ROOT, updates, None)
        cases |= {count: measure_afresh(folder, ROOT, updates, count) for count in options.aggregators}
        before_ms, rows = next(iter(cases.values()))["coordinator"], []
        for case, cpu_ms in cases.items():
            own_ms, others_ms = cpu_ms["coordinator"], cpu_ms.get("aggregators", 0)
            ratio = f"{own_ms / before_ms:.3f}{' (met)' if own_ms <= TARGET * before_ms else ''}"
            rows.append([case, f"{own_ms:.2f}", ratio, f"{own_ms + others_ms:.1f}", f"{cpu_ms['broker']:.1f}"])
        header = f"Aggregators, for {updates} updates a round"
        print_table([header, "Coordinator, ms", "Ratio", "With the aggregators, ms", "Broker, ms"], rows)


if __name__ == "__main__":
    main()
