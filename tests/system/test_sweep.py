"""Sweeps as commands, on local processes and on a real Dask cluster."""

import json
import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from fedwatt_coordinator.sweep import load_grid, sweep
from fedwatt_coordinator.sweep.results import on_front
from fedwatt_wire import FedwattError
from tests.support.dask_cluster import DaskCluster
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


@pytest.fixture
def cluster(tmp_path_factory):
    """A Dask scheduler's address and its two workers, which run in a folder that has none of the task's files."""
    with closing(DaskCluster(tmp_path_factory.mktemp("cluster"))) as started:
        yield started.address, started.workers


def test_a_dask_cluster_gives_the_local_result_and_outlives_a_worker(task, cluster):
    address, workers = cluster
    arguments = [BIN / "fedwatt", "sweep", task.name, "--out", "dask", "--scheduler", address]
    sweep = Process(arguments, task.parent / "sweep.log", cwd=task.parent)
    try:
        sweep.says("2 of 8")
        workers[0].send_signal(signal.SIGKILL)
        assert "8 of 8" not in sweep.output
        sweep.ends()
    finally:
        sweep.kill()
    assert swept(task, "dask") == swept(task, "local")


def test_a_users_parts_are_swept_alike_locally_and_on_a_cluster(lab, cluster, monkeypatch):
    lab.add_own_parts()
    cases = [
        {},
        {"server.mode": "rules.py:Pairs"},
        {"server.selector": "rules.py:FirstNames"},
        {"server.optimizer": "rules.py:Scaled", "server.tau": 0.5},
        {"device_transforms": ["rules.py:Halve"]},
    ]
    stop = {"metric": "hits", "maximise": True, "max_versions": 3}
    task = lab.task(sweep={"cases": cases}, metrics="rules.py:Hits", stop=stop)
    monkeypatch.chdir(lab.folder)
    task = Path(task.name)  # so that its paths mean nothing on the workers
    rows = swept(task, "dask", "--scheduler", cluster[0])
    assert rows == swept(task, "local", "--workers", 2)
    assert len({row["run"] for row in rows[:4]}) == 4
    assert rows[4]["quality"] == rows[3]["quality"] != rows[0]["quality"]  # both halve each step
    assert all(row["quality"] == pytest.approx(row["metrics"]["accuracy"]) for row in rows)

    lab.task(sweep={"server.weighting": ["equal", "rules.py:Broken"]})
    failed = command("fedwatt", "sweep", task, "--out", "broken", "--scheduler", cluster[0])
    assert_one_message(failed, "1 of 2 runs could not be made: rules.py, line", "no weight")

    # A worker gets the earlier run's weights without its bundle, which alone shows that they meant other classes.
    def name_classes(names):
        manifest = json.loads((path := lab.bundle / "manifest.json").read_text())
        path.write_text(json.dumps(manifest | {"class_names": list(names)}))

    lab.bundle = shutil.copytree(lab.bundle, lab.folder / "bundle")
    name_classes("abcd")
    lab.simulate("first")
    name_classes("abdc")
    lab.task(sweep={"seed": [0]}, start_from="first")
    failed = command("fedwatt", "sweep", task, "--out", "reordered", "--scheduler", cluster[0])
    assert_one_message(failed, "its class 2 is 'c'")


@pytest.mark.parametrize(("maximise", "on_the_front"), [(True, [False, True]), (False, [True, False])])
def test_the_front_follows_the_direction_of_a_users_metric(lab, maximise, on_the_front):
    lab.add_own_parts()
    keys = {"metrics": "rules.py:Hits", "stop": {"metric": "hits", "maximise": maximise, "max_versions": 3}}
    rows = sweep(load_grid(lab.task(sweep={"local.lr": [0, 0.1]}, **keys)), lab.folder / "out", 1)
    assert [row["on_front"] for row in rows] == on_the_front
    assert (lab.folder / "out/results.csv").read_text("utf-8-sig").startswith("local.lr,hits,")


def test_points_that_differ_in_callbacks_get_their_own_runs(lab):
    lab.add_own_parts()
    points = load_grid(lab.task(sweep={"callbacks": [[], "rules.py:stop_at_1", "rules.py:stop_at_2"]}))
    for _ in range(2):
        assert [row["versions"] for row in sweep(points, lab.folder / "out", 1)] == [3, 1, 2]


def test_an_edited_part_is_simulated_again(lab, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    lab.add_own_parts()
    points = load_grid(lab.task(sweep={"server.optimizer": ["sgd", "rules.py:Scaled"]}))
    before = sweep(points, lab.folder / "out", 1)
    rules = lab.folder / "rules.py"
    written_s = rules.stat().st_mtime
    rules.write_text(rules.read_text().replace("tau=1.0", "tau=0.1"))
    os.utime(rules, (written_s, written_s))  # as for a script that edits it within a second
    after = sweep(points, lab.folder / "out", 1)
    assert after[0]["run"] == before[0]["run"]
    assert after[1]["metrics"]["loss"] > before[1]["metrics"]["loss"]


def test_a_users_optimiser_keeps_the_keys_that_sgd_drops(lab):
    grid = {"server.optimizer": ["sgd", "rules.py:Scaled"]}
    points = load_grid(lab.task(sweep=grid, server={"optimizer": "adam", "tau": 0.5}))
    assert [point.task.server.tau for point in points] == [None, 0.5]


def test_each_local_optimiser_drops_the_keys_of_the_other(lab):
    grid = {"local.optimizer": ["sgd", "adamw"]}
    points = load_grid(lab.task(sweep=grid, local={"momentum": 0.9, "beta2": 0.99}))
    assert [(point.task.local.momentum, point.task.local.beta2) for point in points] == [(0.9, None), (0, 0.99)]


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
