"""Real aggregator processes, between a real coordinator and its devices."""

import hashlib
import re
import resource
import stat
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from fedwatt_agent.cli.access import Access
from fedwatt_coordinator.aggregator import local
from fedwatt_wire.identity import Identity
from tests.support.aggregators import change_of, constant_delta
from tests.support.brokers import Mosquitto, free_port
from tests.support.fleet import Fleet, assert_one_message, command
from tests.support.release import RELEASE_0_1_0, Release, has_commit
from tests.support.samples import blobs
from tests.support.secured import Client
from tests.support.tap import Tap
from tests.support.waiting import is_gone, until

AGGREGATED = "SELECT * FROM sessions WHERE outcome = 'aggregated'"
# On a busy machine, a relay or a serving coordinator may answer later than these limits allow by default.
WAITS_FOR_THE_RELAY = "from fedwatt_coordinator.service.remote import exchange; exchange.FALL_BACK_S = 60"
WAITS_FOR_AN_ANSWER = "from fedwatt_coordinator.dispatch import claim; claim.ANSWER_WITHIN_S = 60"


def start_aggregators(fleet, *names, options=()):
    started = {name: fleet.start("fedwatt", "aggregator", "--id", name, "--state", name, *options) for name in names}
    for process in started.values():
        process.says("is connected")
    return started


@pytest.mark.skipif(not has_commit(RELEASE_0_1_0), reason=f"this checkout lacks the commit {RELEASE_0_1_0}")
def test_old_and_new_agents_train_and_the_coordinator_touches_none_of_their_files(fleet, mosquitto, tmp_path_factory):
    fleet.data("test", *blobs(300, 99))
    for seed, name in enumerate(["new", "old"]):
        fleet.data(name, *blobs(200, seed))
    fleet.task(server={"concurrency": 2, "aggregation_goal": 2}, stop={"max_versions": 6})
    new = fleet.agent("new")
    Release(RELEASE_0_1_0, tmp_path_factory.mktemp("release")).agent(fleet, "old")
    with fleet.patched(WAITS_FOR_THE_RELAY):
        aggregators = start_aggregators(fleet, "x", "y", options=["--country", "PL", "--watts", 40])
    with closing(Tap(mosquitto.port)) as tap:
        fleet.url = tap.url
        fleet.serve("--remote-aggregators").ends()

    for name in "new", "old":
        assert f"/up/{name}/offer".encode() in tap.received
        for kind in "chunk", "want":
            assert f"/up/{name}/{kind}".encode() not in tap.received
            assert f"/down/{name}/{kind}".encode() not in tap.sent
    assert sum(f"/down/_aggregator-{name}/chunk".encode() in tap.sent for name in "xy") == 1, "one relays to the other"
    report = fleet.report()
    assert report["metrics"]["accuracy"] > 0.9
    assert fleet.outcomes() == {"accepted": 12}
    assert report["delivery"]["devices"] == 1
    assert "Traceback" not in new.output

    rows = fleet.rows(AGGREGATED)
    assert {(row["device"], row["country"]) for row in rows} == {("_aggregator-x", "PL"), ("_aggregator-y", "PL")}
    used_s = sum(sum(psutil.Process(process.pid).cpu_times()[:2]) for process in aggregators.values())
    assert 0 < sum(row["cpu_s"] for row in rows) < used_s
    assert all(row["compute_j"] == pytest.approx(40 * row["cpu_s"]) for row in rows)
    weights_bytes = (fleet.bundle / "weights.bin").stat().st_size
    # A total fits in one chunk, which starts with its hash. One that is slow to come is asked for and sent again.
    totals = re.findall(rb"/up/_aggregator-./chunk(.{32})", bytes(tap.received), re.DOTALL)
    assert len(set(totals)) == 6, "one total a version"
    assert sum(row["upload_bytes"] for row in rows) // weights_bytes == len(totals)
    assert report["aggregators"]["co2e_g"] == pytest.approx(sum(row["co2e_g"] for row in rows))
    assert report["wasted"]["sessions"] == 0
    assert fleet.operate("account", fleet.run)["energy_j"] >= report["energy_j"] * 0.999
    until(lambda: not any(fleet.folder.glob("[xy]/runs/*")))


def test_a_session_moves_on_when_its_aggregator_is_killed_in_download_training_or_upload(fleet, mlp_bundle):
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    aggregators, puppet = start_aggregators(fleet, *"wxyz"), fleet.puppet("a")
    coordinator = fleet.serve("--remote-aggregators")

    def kill_the_one_in_use():
        [name] = [name for name in aggregators if any((fleet.folder / name).glob("runs/*"))]
        (killed := aggregators.pop(name)).kill()
        killed.wait()
        folder = fleet.folder / name
        assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {0o600, 0o700}

    assign = puppet.expect("assign")
    puppet.download(assign["manifest"])
    kill_the_one_in_use()
    assert puppet.expect("assign")["session"] == assign["session"]
    puppet.download(assign["weights"])
    until(lambda: fleet.sessions("a")[0]["compute_s"] > 0)  # the estimate follows the aggregators' reports
    assert fleet.sessions("a")[0]["download_bytes"] >= assign["weights"]["size_bytes"]
    kill_the_one_in_use()
    assert puppet.expect("assign")["session"] == assign["session"]
    delta = constant_delta(assign, 0.25)
    blob = {"sha256": hashlib.sha256(delta).hexdigest(), "size_bytes": len(delta)}
    puppet.send("offer", {"session": assign["session"], "delta": blob, "examples": 10, "steps": 1})
    puppet.expect("want")
    kill_the_one_in_use()
    assert puppet.upload(assign, delta)["verdict"] == "received"
    puppet.log(assign)
    coordinator.ends()
    assert fleet.outcomes() == {"accepted": 1}
    assert change_of(fleet, mlp_bundle) == pytest.approx(0.25)


def test_a_run_waits_for_an_aggregator_and_leaves_one_whose_disk_is_full(fleet):
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    puppet, coordinator = fleet.puppet("a"), fleet.serve("--remote-aggregators")
    coordinator.says("No aggregator is alive")
    assert fleet.rows("SELECT * FROM sessions") == []
    until(lambda: "Waiting for an aggregator" in command("fedwatt", "status", fleet.run).stdout)
    [full] = start_aggregators(fleet, "full").values()
    assign = puppet.expect("assign")
    psutil.Process(full.pid).rlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    start_aggregators(fleet, "other")
    assert puppet.upload(assign, constant_delta(assign, np.nan))["verdict"] == "rejected"
    coordinator.says("the aggregator full takes at most 0 sessions for now: File too large")
    assert "non-finite" in fleet.sessions("a")[0]["detail"]
    assert full.poll() is None


@pytest.mark.skipif(not Mosquitto.program(), reason="mosquitto is not installed")
def test_in_a_secured_fleet_aggregators_have_identities_and_few_rights(tmp_path, mlp_bundle):
    with closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet:
        [url] = fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())["brokers"]
        fleet.operate("enroll", "a", "b", "local-1")
        code = fleet.operate("enroll", "far", "--aggregator", "--code")["codes"]["far"]
        fleet.start("fedwatt", "broker").says("Mosquitto serves")
        assert command("fedwatt-agent", "enroll", code, "--out", "far.fedwatt", cwd=tmp_path).returncode == 0

        def client(path):
            return Client(url, Identity.load(tmp_path / path).tls)

        own, far, device = client("fleet/coordinator.fedwatt"), client("far.fedwatt"), client("local-1.fedwatt")
        far.say("down/local-1/assign", "down/_all/call", "up/a/hello", "peer/local-1/_aggregator-far/verdict")
        far.say("up/_aggregator-other/status", "up/_aggregator-far/status", "down/local-1/chunk")
        assert device.heard_before("down/local-1/chunk") == own.heard_before("up/_aggregator-far/status") == []
        device.say("up/_aggregator-far/report", "down/_aggregator-far/orders", "up/local-1/offer", "up/local-1/chunk")
        assert far.heard_before("up/local-1/chunk") == own.heard_before("up/local-1/offer") == []
        for each in own, far, device:
            each.paho.disconnect()

        for seed, name in enumerate("ab"):
            fleet.data(name, *blobs(100, seed))
            fleet.agent(name)
        fleet.task(server={"concurrency": 2, "aggregation_goal": 2}, stop={"max_versions": 10**6})
        fleet.start("fedwatt", "aggregator", "--identity", "far.fedwatt", "--state", "far").says("is connected")
        coordinator = fleet.serve("--aggregators", 1)
        coordinator.says("version 2")
        assert fleet.operate("status")["aggregators"] == ["far", "local-2"]
        [child] = psutil.Process(coordinator.pid).children()
        child.kill()
        coordinator.says("the aggregator local-2 is back")
        until(lambda: len({row["device"] for row in fleet.rows(AGGREGATED)}) == 2)
        [child] = psutil.Process(coordinator.pid).children()
        coordinator.kill()
        until(lambda: is_gone(child))
        assert [*fleet.run.glob("aggregators/*/runs"), *fleet.run.glob("aggregators/_shared-*")] == []
        assert fleet.outcomes().keys() <= {"accepted", "running", "discarded"}
        fleet.operate("revoke", "far")
        assert not client("far.fedwatt").is_in
        assert "Traceback" not in fleet.output


def test_a_local_aggregator_that_hangs_is_replaced_and_old_updates_are_deleted(mosquitto, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "HUNG_S", 3.0)
    stale = [tmp_path / "aggregators" / each for each in ("local-7/runs/run", "_shared-run")]
    for folder in stale:
        folder.mkdir(parents=True)

    def running():
        children = [child for child in psutil.Process().children() if not is_gone(child)]
        with suppress(psutil.NoSuchProcess):
            return [child for child in children if "--local" in child.cmdline()]

    with local.local_aggregators(1, tmp_path, Access(mosquitto.url, None, None, None, None, 60, False), None):
        assert not any(folder.exists() for folder in stale)
        [hung] = until(running)
        hung.suspend()
        until(lambda: is_gone(hung) and running())


def test_a_local_aggregator_imports_nothing_from_the_users_working_folder(mosquitto, tmp_path, monkeypatch):
    (tmp_path / "selectors.py").write_text("raise SystemExit('this is not the standard module')")
    monkeypatch.chdir(tmp_path)
    with local.local_aggregators(1, Path("my farm"), Access(mosquitto.url, None, None, None, None, 60, False), None):
        assert (tmp_path / "my farm/aggregators/local-1/lock").exists()


def test_a_second_coordinator_is_turned_away_before_it_starts_any_aggregator(fleet):
    fleet.task()
    fleet.serve("--aggregators", 1).says("the aggregator local-1 is connected")
    with fleet.patched(WAITS_FOR_AN_ANSWER):
        second = fleet.start("fedwatt", "service", "--dir", "farm", "--aggregators", 1)
    second.ends(status=1)
    assert "another coordinator" in second.output
    assert "local-1" not in second.output


def test_an_aggregator_deletes_nothing_in_a_folder_that_is_not_its_own(tmp_path):
    (tmp_path / "runs").mkdir()
    assert_one_message(command("fedwatt", "aggregator", "--id", "x", "--state", tmp_path), "not an aggregator's")
    assert (tmp_path / "runs").exists()
