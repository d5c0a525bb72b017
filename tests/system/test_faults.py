"""Real processes and a real broker, with devices, the broker and the coordinator failing."""

import signal
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedwatt_wire.tensor_bytes import pack
from tests.support.aggregators import constant_delta
from tests.support.fleet import command
from tests.support.samples import blobs
from tests.support.waiting import until

DEADLINE_S = 6


def moved_by(fleet, bundle):
    final = load_file(fleet.run / "model.safetensors")
    ours = pack(final[tensor.name] for tensor in bundle.manifest.weights)
    return np.frombuffer(ours, "<f4") - np.frombuffer(pack(bundle.initial_weights()), "<f4")


def stored_logs(fleet, name):
    with closing(sqlite3.connect(fleet.folder / f"state-{name}/agent.db")) as db:
        return [log for (log,) in db.execute("SELECT log FROM logs")]


def start_endless_session(fleet, versions, timeout_s=DEADLINE_S):
    """One real agent that will never finish, and a puppet that finishes at once."""
    fleet.data("slow", *blobs(100, 1))
    server = {"concurrency": 2, "aggregation_goal": 2, "session_timeout_s": timeout_s}
    fleet.task(local={"steps": 10**9, "lr": 0.001}, server=server, stop={"max_versions": versions})
    slow, fast = fleet.agent("slow"), fleet.puppet("fast")
    slow.says("waits for work")
    coordinator = fleet.serve()
    assign = fast.expect("assign")
    assert fast.upload(assign, constant_delta(assign, 0))["verdict"] == "received"
    fast.log(assign)
    return coordinator, slow


def assert_closed_at_its_deadline(fleet):
    [round_] = fleet.rows("SELECT min(started_s) AS opened_s FROM sessions")
    [version] = fleet.rows("SELECT * FROM versions WHERE version = 1")
    assert version["updates"] == 1
    assert version["elapsed_s"] - round_["opened_s"] == pytest.approx(DEADLINE_S, abs=1)


def test_a_straggler_does_not_hold_the_round_and_its_energy_counts(fleet):
    coordinator, _ = start_endless_session(fleet, versions=1)
    coordinator.says("version 1")
    assert_closed_at_its_deadline(fleet)
    coordinator.ends()
    [session] = fleet.sessions("slow")
    assert (session["outcome"], session["imputed"]) == ("timed_out", 0)
    assert session["steps"] > 0
    assert session["compute_j"] > 1
    assert "training" in session["detail"]
    assert "server.session_timeout_s" in session["detail"]
    assert session["detail"] in coordinator.output


def test_a_killed_agent_is_imputed_until_its_own_log_arrives(fleet):
    coordinator, slow = start_endless_session(fleet, versions=2)
    until(lambda: any('"steps": 0' not in log for log in stored_logs(fleet, "slow")))
    slow.kill()
    coordinator.says("version 1")
    assert_closed_at_its_deadline(fleet)
    [imputed] = fleet.sessions("slow")
    assert (imputed["outcome"], imputed["imputed"], imputed["steps"]) == ("timed_out", 1, 0)
    assert imputed["compute_j"] > 1
    [row] = [row for row in fleet.report()["outcomes"] if row["outcome"] == "timed_out"]
    assert row["energy_j"] >= imputed["compute_j"]

    fleet.agent("slow")
    until(lambda: not fleet.sessions("slow")[0]["imputed"])
    real = fleet.sessions("slow")[0]
    assert (real["session"], real["outcome"], real["device_outcome"]) == (imputed["session"], "timed_out", "died")
    assert real["steps"] > 0
    until(lambda: not any(real["session"] + '"' in log for log in stored_logs(fleet, "slow")))


def test_a_frozen_agent_does_not_hold_the_end_of_the_run(fleet):
    coordinator, slow = start_endless_session(fleet, versions=1)
    slow.send_signal(signal.SIGSTOP)
    coordinator.ends()
    assert_closed_at_its_deadline(fleet)
    assert fleet.report()["sessions"] == {"total": 2, "imputed": 1, "by_outcome": {"accepted": 1, "timed_out": 1}}


def test_over_selection_stops_the_devices_that_are_not_needed(fleet):
    fleet.data("slow", *blobs(100, 1))
    fleet.task(local={"steps": 10**9}, server={"concurrency": 2, "aggregation_goal": 1}, stop={"max_versions": 1})
    slow, fast = fleet.agent("slow"), fleet.puppet("fast")
    slow.says("waits for work")
    coordinator = fleet.serve()
    assign = fast.expect("assign")
    until(lambda: fleet.sessions("slow"))
    fast.upload(assign, constant_delta(assign, 0))
    fast.log(assign)
    coordinator.ends()
    [session] = fleet.sessions("slow")
    assert (session["outcome"], session["device_outcome"]) == ("discarded", "cancelled")


def test_bad_updates_are_rejected_and_duplicates_count_once(fleet, mlp_bundle):
    names = ["short", "nan", "infinite", "huge", "corrupt", "idle", "boastful", "twice", "lossy"]
    fleet.task(server={"concurrency": 9, "aggregation_goal": 9}, stop={"max_versions": 1})
    puppets = {name: fleet.puppet(name) for name in names}
    coordinator = fleet.serve()
    assigns = {name: puppet.expect("assign") for name, puppet in puppets.items()}

    def upload(name, value, cut=0, **options):
        delta = constant_delta(assigns[name], 0.5)[4 + cut :] + np.float32(value).tobytes()
        return puppets[name].upload(assigns[name], delta, **options)["verdict"]

    twice = puppets["twice"]
    for kind in "hello", "offer", "log", "want", "chunk", "nonsense":
        for payload in b"", b"[" * 60000, b'{"session": 1}', b"\xff" * 100:
            twice.send(kind, payload)
    for name in "_all", "x" * 65_490:
        twice.send(
            "offer",
            {"session": assigns["nan"]["session"], "delta": assigns["nan"]["weights"], "examples": 1, "steps": 1},
            name,
        )
    assert twice.download(assigns["twice"]["weights"]) == pack(mlp_bundle.initial_weights())
    assert upload("twice", 0.5, examples=10, copies=2) == "received"
    assert upload("twice", 0.5, examples=10) == "received"
    twice.log(assigns["twice"], compute_s=10, cpu_s=20)
    twice.log(assigns["twice"], compute_s=99, cpu_s=99)
    puppets["nan"].log(assigns["lossy"], "failed")  # another device's session

    assert upload("short", 0.5, cut=4) == "rejected"
    assert upload("nan", np.nan) == "rejected"
    assert upload("infinite", -np.inf) == "rejected"
    assert upload("huge", 3e38) == "rejected"
    assert upload("corrupt", 0.5, sha256="0" * 64) == "rejected"
    assert upload("idle", 0.5, examples=0) == "rejected"
    assert upload("boastful", 0.5, examples=10**9) == "rejected"
    delta = constant_delta(assigns["lossy"], 0.1)
    assert puppets["lossy"].upload(assigns["lossy"], delta, examples=30, lose=[0])["verdict"] == "received"
    for name, puppet in puppets.items():
        puppet.log(assigns[name])
    coordinator.ends()

    np.testing.assert_allclose(moved_by(fleet, mlp_bundle), (10 * 0.5 + 30 * 0.1) / 40, atol=1e-6)
    report = fleet.report()
    assert report["sessions"]["by_outcome"] == {"accepted": 2, "rejected": 7}
    assert report["energy_by_part_j"]["client_compute"] == pytest.approx(21)
    causes = {problem["device"]: problem["detail"] for problem in report["problems"]}
    assert "wrong size" in causes["short"]
    assert "non-finite" in causes["nan"]
    assert "Puppet [bold]" in command("fedwatt", "report", fleet.run, env={"COLUMNS": "200"}).stdout


def test_a_lost_assignment_is_sent_again(fleet):
    fleet.task(server={"concurrency": 1})
    puppet = fleet.puppet("a")
    fleet.serve()
    first = puppet.expect("assign")
    puppet.hello()
    second = puppet.expect("assign")
    assert second["session"] == first["session"]
    assert second["lease_s"] < first["lease_s"]


def two_agents(fleet, versions):
    for seed, name in enumerate(["a", "b"]):
        fleet.data(name, *blobs(100, seed))
    local = {"steps": 1000, "batch_size": 8, "lr": 0.01}
    fleet.task(local=local, server={"concurrency": 2, "aggregation_goal": 2}, stop={"max_versions": versions})
    return [fleet.agent("a"), fleet.agent("b")]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_resumed_run_ends_with_the_same_weights(fleet, stop):
    two_agents(fleet, versions=12)
    coordinator = fleet.serve()
    coordinator.says("version 2")
    coordinator.send_signal(stop)
    assert coordinator.wait() != 0
    stopped = fleet.report()
    assert 2 <= stopped["versions"] < 12
    assert stopped["stop_reason"] is None

    fleet.serve().ends()
    resumed = fleet.report()
    for before, after in zip(stopped["curve"], resumed["curve"], strict=False):
        assert after == before | {"co2e_g": pytest.approx(before["co2e_g"], rel=0.5)}  # logs replace estimates
    assert resumed["sessions"]["by_outcome"]["accepted"] == 24
    assert "running" not in resumed["sessions"]["by_outcome"]
    assert len(list((fleet.run / "checkpoints").iterdir())) == 2

    fleet.serve().ends()  # a finished run stays as it is
    assert fleet.report() == resumed
    fleet.run = fleet.folder / "undisturbed"
    fleet.serve().ends()
    assert fleet.report()["curve"][-1]["sha256"] == resumed["curve"][-1]["sha256"]


def test_training_survives_a_broker_restart(fleet, mosquitto):
    two_agents(fleet, versions=12)
    coordinator = fleet.serve()
    coordinator.says("version 2")
    mosquitto.kill()
    coordinator.says("lost the broker")
    mosquitto.start()
    coordinator.ends()
    assert (fleet.outcomes(), fleet.report()["sessions"]["imputed"]) == ({"accepted": 24}, 0)


def test_an_agent_waits_for_a_broker_that_it_has_reached_before(fleet, mosquitto):
    fleet.data("a", *blobs(10, 0))
    agent = fleet.agent("a")
    agent.says("waits for work")
    agent.kill()
    mosquitto.kill()
    agent = fleet.agent("a")
    agent.says("waiting for it to come back")
    mosquitto.start()
    agent.says("waits for work")


def test_a_second_coordinator_is_turned_away(fleet):
    fleet.task()
    first = fleet.serve()
    first.says("version 0")
    same_run = fleet.serve()
    same_run.ends(1)
    assert "another coordinator or simulation is using this run" in same_run.output
    fleet.run = fleet.folder / "other"
    same_fleet = fleet.serve()
    same_fleet.ends(1)
    assert "--fleet" in same_fleet.output
    fleet.serve("--fleet", "other").says("version 0")
    assert first.poll() is None


def test_a_second_coordinator_gives_way_to_one_that_was_busy(fleet):
    fleet.task()
    first = fleet.serve()
    first.says("version 0")
    first.send_signal(signal.SIGSTOP)
    fleet.run = fleet.folder / "other"
    second = fleet.serve()
    second.says("version 0")
    first.send_signal(signal.SIGCONT)
    second.ends(1)
    assert first.poll() is None


def test_of_two_coordinators_that_missed_each_other_in_an_outage_the_later_gives_way(fleet, mosquitto):
    fleet.task()
    first = fleet.serve()
    first.says("version 0")
    first.send_signal(signal.SIGSTOP)
    mosquitto.kill()
    mosquitto.start()
    fleet.run = fleet.folder / "other"
    second = fleet.serve()
    second.says("version 0")
    first.send_signal(signal.SIGCONT)
    second.ends(1, timeout_s=30)
    assert "another coordinator is serving" in second.output
    assert first.poll() is None


def test_two_agents_with_one_id_are_told(fleet):
    fleet.data("a", *blobs(10, 0))
    fleet.agent("a")
    fleet.agent("a", "--state", "other").says("--id also in use")


def test_a_second_agent_with_a_name_that_is_in_use_is_refused_and_not_booked(fleet):
    fleet.data("a", *blobs(10, 0))
    fleet.task(server={"concurrency": 1}, local={"steps": 2000}, stop={"max_versions": 10**6})
    first, coordinator = fleet.agent("a", "--country", "FR"), fleet.serve()
    coordinator.says("version 1")
    second = fleet.agent("a", "--state", "other", "--country", "PL")
    second.ends(1)
    assert "another agent is running as a" in second.output
    coordinator.says("two agents use the name a")
    before = len(fleet.sessions("a"))
    until(lambda: len(fleet.sessions("a")) > before + 1)
    assert {row["country"] for row in fleet.sessions("a")} == {"FR"}

    first.kill()  # and a device that was set up afresh takes the name over
    fleet.agent("a", "--state", "other", "--country", "PL")
    until(lambda: fleet.sessions("a")[-1]["country"] == "PL")


def test_divergence_is_reported_and_never_uploaded(fleet):
    fleet.data("a", *blobs(100, 0))
    fleet.task(local={"lr": 1e6, "steps": 50}, server={"concurrency": 1})
    agent = fleet.agent("a")
    fleet.serve().says("lower local.lr")
    session = until(lambda: [row for row in fleet.sessions("a") if not row["imputed"]])[0]
    assert (session["outcome"], session["upload_bytes"]) == ("failed", 0)
    assert agent.poll() is None
