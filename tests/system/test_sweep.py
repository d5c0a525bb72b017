"""Sweeps as commands, on local processes and on a real Dask cluster."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from fedwatt_coordinator.sweep import load_grid, sweep
from fedwatt_coordinator.sweep.results import on_front
from fedwatt_wire import FedwattError
from tests.support.brokers import free_port
from tests.support.fleet import BIN, Process, assert_one_message, command
from tests.support.waiting import is_gone, until

GRID = {"server": {"concurrency": [5, 20], "mode": ["sync", "async"]}, "seed": [0, 1]}


@pytest.fixture
def task(lab):
    return lab.task(sweep=GRID, stop={"max_versions": 25}, local={"steps": 5})


def swept(task, out, *options):
    result = command("fedwatt", "sweep", task, "--out", task.parent / out, "--json", *options)
    assert result.returncode == 0, result.stderr
    rows = json.loads(result.stdout)
    return [row | {"run": Path(row["run"], "model.safetensors").read_bytes()} for row in rows]


def test_a_killed_sweep_leaves_no_process_and_resumes(task):
    out = task.parent / "killed"
    sweep = Process([BIN / "fedwatt", "sweep", task, "--out", out, "--workers", 2], task.parent / "log")
    sweep.says("2 of 8")
    children = psutil.Process(sweep.pid).children()
    sweep.kill()
    until(lambda: all(map(is_gone, children)), 20)
    done = {
        path: path.stat().st_mtime_ns for path in sorted(out.glob("runs/*/model.safetensors"), key=os.path.getmtime)[:2]
    }
    assert swept(task, "killed", "--workers", 2) == swept(task, "whole", "--workers", 1)
    assert done == {path: path.stat().st_mtime_ns for path in done}
    assert len((out / "results.csv").read_text().splitlines()) == 9
    assert (out / "front.png").read_bytes().startswith(b"\x89PNG")
    assert "from 4 simulated runs" in command("fedwatt", "predict", out, "--concurrency", 9, "--rounds", 9).stdout


def test_a_dask_cluster_gives_the_local_result_and_outlives_a_worker(task, tmp_path_factory):
    port, elsewhere = free_port(), tmp_path_factory.mktemp("cluster")
    address, loopback = (
        f"tcp://127.0.0.1:{port}",
        ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    )
    roles = [["scheduler", "--port", port], *[["worker", address, "--nthreads", 1, "--no-nanny"]] * 2]
    cluster = [
        Process([BIN / "dask", *role, *loopback], elsewhere / f"{at}.log", cwd=elsewhere)
        for at, role in enumerate(roles)
    ]
    try:
        for worker in cluster[1:]:
            worker.says("Registered to")
        arguments = [BIN / "fedwatt", "sweep", task.name, "--out", "dask", "--scheduler", address]
        cluster.append(sweep := Process(arguments, elsewhere / "sweep.log", cwd=task.parent))
        sweep.says("2 of 8")
        cluster[1].send_signal(signal.SIGKILL)
        assert "8 of 8" not in sweep.output
        sweep.ends()
    finally:
        for process in cluster:
            process.kill()
    assert swept(task, "dask") == swept(task, "local")


def test_a_sweep_in_which_nothing_learns_still_has_its_table(lab):
    grid = {"server.session_timeout_s": [0.001], "simulation.partition": ["iid", "dirichlet"]}
    rows = sweep(load_grid(lab.task(eval_data=None, sweep=grid, simulation={"alpha": 1})), lab.folder / "out", 1)
    assert [(row["versions"], row["on_front"]) for row in rows] == [(0, False)] * 2


def test_the_front():
    assert on_front([(1, 5, 0), (5, 1, 0), (5, 5, 0), (9, 9, -1), (0, 0, float("inf"))]) == [
        True,
        True,
        False,
        True,
        False,
    ]


def test_a_grid_has_linked_keys_and_leaves_out_contradictions(lab):
    cases = [{"server.optimizer": "adam", "local": {"epochs": 2}}, {}]
    grid = {"server.concurrency": [2, 8], "server": {"aggregation_goal": [2, 4]}, "cases": cases}
    points = load_grid(lab.task(sweep=grid, local={"steps": 5}))
    assert len(points) == 6
    assert {(p.task.server.optimizer, p.task.local.steps) for p in points} == {("adam", None), ("sgd", 5)}


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (None, r"no \[sweep\]"),
        ({"seed": 3}, "must be a list"),
        ({"server.concurency": [1]}, "did you mean 'concurrency'"),
        ({"local.lr": [0.1, -1]}, "local.lr: must be"),
        ({"seed": [*range(101)], "local.steps": [*range(1, 101)]}, "the limit is 10,000"),
    ],
)
def test_a_mistake_in_the_grid(lab, grid, message):
    with pytest.raises(FedwattError, match=message):
        load_grid(lab.task(sweep=grid))


def test_a_mistake_that_a_worker_finds_is_one_message(lab):
    task = lab.task(sweep={"simulation.devices": [2, 9999]})
    assert_one_message(command("fedwatt", "sweep", task, "--out", lab.folder / "out", "--workers", 2), "too few")
    assert len((lab.folder / "out/results.csv").read_text().splitlines()) == 2
