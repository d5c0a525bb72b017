"""What release 0.1.0 stored opens and resumes, and its agents still train. That release makes every input here."""

import csv
import shutil
import sqlite3
import time
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.brokers import Mosquitto, free_port
from tests.support.fleet import Fleet, command
from tests.support.lab import Lab
from tests.support.release import RELEASE_0_1_0, Release, has_commit
from tests.support.samples import CLASSES, FEATURES, blobs
from tests.support.waiting import until

pytestmark = [
    pytest.mark.skipif(not has_commit(RELEASE_0_1_0), reason=f"this checkout lacks the commit {RELEASE_0_1_0}"),
    pytest.mark.skipif(not Mosquitto.program(), reason="mosquitto is not installed"),
]

MODEL = """
import torch
from torch import nn

def build(schema):
    torch.manual_seed(0)
    layers = nn.Linear(schema.features, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, schema.outputs)
    return nn.Sequential(*layers), schema.example()
"""
# Adam has state that must survive, and with a goal of two every version has the same participants.
SERVER = {"concurrency": 2, "aggregation_goal": 2, "optimizer": "adam"}
LOCAL = {"steps": 5, "batch_size": 16}
LEDGER = "SELECT session, device, version, outcome, examples, energy_j, g_per_kwh, co2e_g FROM sessions"


def write_table(path, count, seed):
    x, y = blobs(count, seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*(f"x{index}" for index in range(FEATURES)), "kind"])
        writer.writerows([*row, f"kind {label}"] for row, label in zip(x, y, strict=True))


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return Release(RELEASE_0_1_0, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def project(old, tmp_path_factory):
    """A folder with a table, and the schema and bundle that the old release made of it."""
    folder = tmp_path_factory.mktemp("project")
    write_table(folder / "sample.csv", 200, 7)
    (folder / "model.py").write_text(MODEL)
    old.operate("schema", "sample.csv", "--label", "kind", "--out", "schema.toml", cwd=folder)
    old.operate("export", "model.py:build", "--schema", "schema.toml", "--out", "bundle", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def new_bundle(project):
    """The same model, exported by today's code from the old release's schema."""
    result = command("fedwatt", "export", "model.py:build", "--schema", "schema.toml", "--out", "new", cwd=project)
    assert result.returncode == 0, result.stderr
    return project / "new"


@pytest.fixture
def fleet(tmp_path, mosquitto, project):
    with closing(Fleet(tmp_path, mosquitto.url, project / "bundle")) as running:
        for seed, name in enumerate(["a", "b", "test"]):
            running.data(name, *blobs(100, seed))
        yield running
    print(running.output)  # shown if the test failed


def set_task(fleet, versions, **keys):
    fleet.task(**{"local": LOCAL, "server": SERVER, "stop": {"max_versions": versions}} | keys)


def stop(agents):
    for agent in agents:
        agent.terminate()
    for agent in agents:
        agent.ends()


def contents(folder):
    """Every file's bytes. Even a reader makes SQLite create an index and an empty log beside a database."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.endswith("-shm"))
    return {path: path.read_bytes() for path in files if path.stat().st_size}


def assert_includes(new, old, where="the result"):
    """`new` has every figure of `old`, and may have more keys."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} lacks {key}"
            assert_includes(new[key], value, f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, value in enumerate(old):
            assert_includes(new[index], value, f"{where}[{index}]")
    elif isinstance(old, float):
        assert new == pytest.approx(old, rel=1e-9), where
    else:
        assert new == old, where


def assert_reads_alike(old, fleet):
    """Today's `report` and `status` give the old release's figures and change no file. Return the old report."""
    report, status = (old.operate(name, fleet.run, cwd=fleet.folder) for name in ("report", "status"))
    del report["assumptions"]  # the task's settings, not figures
    # The old release stored running totals that could fall, so these and the forecasts from them need not match.
    for point in report["curve"]:
        del point["co2e_g"]
    if status["state"] != "finished":
        del status["projected"], status["at_most"]
    before = contents(fleet.run)
    assert_includes(fleet.report(), report)
    assert_includes(fleet.operate("status", fleet.run), status)
    assert contents(fleet.run) == before
    return report


def assert_resumes_alike(old, fleet):
    """Resume the run with today's coordinator and a copy with the old one, which must end with the same weights."""
    run, copy = fleet.run, fleet.folder / "resumed by the old release"
    shutil.copytree(run, copy)
    fleet.serve().ends()
    fleet.run = copy
    old.serve(fleet).ends()
    fleet.run = run
    ours, expected = (load_file(folder / "model.safetensors") for folder in (run, copy))
    assert ours.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(ours[name], expected[name], rtol=0, atol=1e-5, err_msg=name)


def assert_keeps_versions(resumed, report):
    assert resumed["run"] == report["run"]
    for point, earlier in zip(resumed["curve"], report["curve"], strict=False):
        assert (point["sha256"], point["updates"]) == (earlier["sha256"], earlier["updates"])
        assert point["metrics"]["loss"] == pytest.approx(earlier["metrics"]["loss"], rel=1e-5)


def test_a_finished_run_reads_alike_and_goes_on_with_its_weights_optimiser_and_ledger(old, fleet):
    set_task(fleet, 2)
    agents = [old.agent(fleet, name) for name in "ab"]
    old.serve(fleet).ends()
    stop(agents)
    report, ledger = assert_reads_alike(old, fleet), fleet.rows(LEDGER)
    write_table(fleet.folder / "new.csv", 10, 8)
    scored = old.operate("score", fleet.run, "new.csv", cwd=fleet.folder)
    assert_includes(fleet.operate("score", fleet.run, "new.csv"), scored)

    set_task(fleet, 4)
    for name in "ab":
        fleet.agent(name)  # today's agents, in the old ones' state folders
    assert_resumes_alike(old, fleet)
    resumed = fleet.report()
    assert (resumed["versions"], fleet.outcomes()) == (4, {"accepted": 8})
    assert_keeps_versions(resumed, report)
    assert_includes(fleet.rows(f"{LEDGER} WHERE version < 2"), ledger)
    assert resumed["energy_j"] > report["energy_j"]


def test_a_run_that_was_killed_reads_alike_and_resumes(old, fleet):
    set_task(fleet, 10_000)
    for name in "ab":
        old.agent(fleet, name)
    coordinator = old.serve(fleet)
    coordinator.says("version 3")
    coordinator.kill()
    coordinator.wait()
    assert (fleet.run / "run.db-wal").stat().st_size
    report = assert_reads_alike(old, fleet)

    versions = report["versions"] + 2
    set_task(fleet, versions)
    assert_resumes_alike(old, fleet)
    resumed = fleet.report()
    assert_keeps_versions(resumed, report)
    assert resumed["sessions"]["by_outcome"]["accepted"] == 2 * versions
    assert resumed["sessions"]["by_outcome"].keys() <= {"accepted", "interrupted"}


def test_a_run_keeps_the_prices_from_an_intensity_file_that_is_replaced(old, fleet):
    def forecast(g_per_kwh):
        now_s = int(time.time())
        rows = "".join(f"{now_s + hours * 3600},{g_per_kwh}\n" for hours in (-1, 0, 1))
        (fleet.folder / "grid.csv").write_text(f"time,g_per_kwh\n{rows}")

    forecast(2000)
    set_task(fleet, 1, carbon={"intensity": "FR=grid.csv"})
    for name in "ab":
        old.agent(fleet, name, "--country", "FR")
    old.serve(fleet).ends()
    assert_reads_alike(old, fleet)
    forecast(100)
    report = assert_reads_alike(old, fleet)
    repriced = fleet.operate("report", fleet.run, "--server-pue", 2)
    assert repriced["co2e_g"]["client_compute"] == pytest.approx(report["co2e_g"]["client_compute"])

    set_task(fleet, 2, carbon={"intensity": "FR=grid.csv"})
    fleet.serve().ends()
    prices = [row["g_per_kwh"] for row in fleet.rows(f"{LEDGER} ORDER BY version")]
    assert prices == pytest.approx([2000, 2000, 100, 100])


def test_a_simulation_reads_alike_and_is_not_run_again(old, fleet):
    set_task(fleet, 3, simulation={"data": ["a.npz", "b.npz"]})
    old.operate("simulate", "task.toml", "--out", fleet.run, cwd=fleet.folder)
    report, weights = assert_reads_alike(old, fleet), (fleet.run / "model.safetensors").read_bytes()
    assert report["simulated"]
    assert_includes(fleet.operate("simulate", "task.toml", "--out", fleet.run), report)
    assert (fleet.run / "model.safetensors").read_bytes() == weights


def test_an_agent_delivers_the_log_that_the_old_one_left_under_the_same_name(old, fleet):
    def undelivered():
        with closing(sqlite3.connect(f"file:{fleet.folder}/state/agent.db?mode=ro", uri=True)) as db:
            return [session for (session,) in db.execute("SELECT session FROM logs")]

    # Without --id, the agent makes up a name and keeps it in its state folder.
    options = "run", "--data", "a.npz", "--state", "state", "--threads", 1, "--no-sensors"
    fleet.task(local={"steps": 10**9, "lr": 0.001}, server={"concurrency": 1, "session_timeout_s": 3600})
    agent = fleet.start(old.programs / "fedwatt-agent", *options)
    coordinator = old.serve(fleet)
    [session] = until(lambda: fleet.rows("SELECT * FROM sessions"))
    until(undelivered)
    coordinator.kill()
    coordinator.wait()
    stop([agent])
    assert undelivered() == [session["session"]]

    fleet.task(local=LOCAL, server={"concurrency": 1}, stop={"max_versions": 1})
    fleet.start("fedwatt-agent", *options)
    fleet.serve().ends()
    first, second = fleet.sessions(session["device"])
    assert (first["outcome"], first["device_outcome"], first["imputed"]) == ("interrupted", "dropped", 0)
    assert second["outcome"] == "accepted"
    until(lambda: session["session"] not in undelivered())


def test_a_fleet_keeps_its_identities_and_revocations_and_enrols_more(old, project, tmp_path):
    with closing(Fleet(tmp_path, None, project / "bundle")) as fleet:
        old.operate("init", "--host", "127.0.0.1", "--port", free_port(), cwd=tmp_path)
        old.operate("enroll", "a", "b", "lost", cwd=tmp_path)
        old.operate("revoke", "lost", cwd=tmp_path)
        assert_includes(fleet.operate("status"), old.operate("status", cwd=tmp_path))
        fleet.operate("enroll", "c")
        code = fleet.operate("enroll", "d", "--code")["codes"]["d"]
        for seed, name in enumerate(["a", "b", "c", "d", "lost"]):
            write_table(tmp_path / f"{name}.csv", 100, seed)
        fleet.task(local=LOCAL, server={"concurrency": 5, "aggregation_goal": 4}, stop={"max_versions": 2})
        coordinator = fleet.serve()
        coordinator.says("Mosquitto serves")
        fleet.start("fedwatt-agent", "enroll", code).ends()
        for name in "lost", "a", "d":
            fleet.agent(name, "--data", f"{name}.csv")
        for name in "b", "c":
            old.agent(fleet, name, "--data", f"{name}.csv")
        coordinator.ends()
        report = fleet.report()
        assert report["sessions"]["by_outcome"] == {"accepted": 8, "delivered": 2}, "the old agents keep no model"
        assert [row["device"] for row in report["devices"]] == ["a", "b", "c", "d"]


@pytest.mark.parametrize("holdout", [0, 0.2])
@pytest.mark.parametrize("exported_by", ["the old release", "today's code"])
def test_an_old_agent_trains_beside_a_new_one_under_todays_coordinator(request, old, fleet, exported_by, holdout):
    if exported_by == "today's code":
        fleet.bundle = request.getfixturevalue("new_bundle")
    scoring = {"eval_data": None} if holdout else {}
    set_task(fleet, 6, local=LOCAL | {"holdout": holdout, "lr": 0.2}, server={"aggregation_goal": 2}, **scoring)
    agent = old.agent(fleet, "a")
    fleet.agent("b")
    fleet.serve().ends()
    report = fleet.report()
    assert [row["outcome"] for row in fleet.sessions("a")] == ["accepted"] * 6 + (["scored"] if holdout else [])
    assert "is not checked" not in agent.output, "it ran the bundle's known-answer case"
    assert report["curve"][0]["metrics"]["accuracy"] < 2 / CLASSES
    assert report["metrics"]["accuracy"] > 0.9
    assert report["metrics"]["loss"] < report["curve"][0]["metrics"]["loss"] / 2


def test_the_old_coordinator_takes_an_agent_that_states_its_zone_and_standby_power(old, fleet):
    set_task(fleet, 2)
    fleet.agent("a", "--zone", "US-CAL-CISO", "--standby-watts", "0.1")
    fleet.agent("b")
    old.serve(fleet).ends()
    assert [row["outcome"] for row in fleet.sessions("a")] == ["accepted"] * 2


def test_an_old_bundle_trains_with_adamw_and_has_metrics_by_class_like_a_new_one(project, new_bundle, tmp_path):
    local = LOCAL | {"optimizer": "adamw", "lr": 0.01, "clip_norm": 0.5, "lr_schedule": "cosine", "holdout": 0.2}
    keys = {"local": local, "metrics": ["macro_f1", "recall"], "simulation": {"devices": 3}}
    old, new = (Lab(tmp_path, each).simulate(f"run-{each.name}", **keys) for each in (project / "bundle", new_bundle))
    assert old["metrics"]["macro_f1"] > old["curve"][0]["metrics"]["macro_f1"]
    assert {"recall_kind 0", "device_macro_f1"} <= old["curve"][1]["metrics"].keys()
    for before, now in zip(old["curve"], new["curve"], strict=True):
        assert before["metrics"] == pytest.approx(now["metrics"], abs=0.02)
