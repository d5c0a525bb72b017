"""Pulled plugs, bad networks and full disks."""

import os
import shutil
import subprocess
from contextlib import closing, suppress

import pytest

from fedwatt_wire.broker import Broker
from fedwatt_wire.link import Link, Received
from fedwatt_wire.topics import Topics
from tests.support.brokers import Mosquitto
from tests.support.chaos import survive
from tests.support.fleet import Fleet
from tests.support.hosts import PROGRAMS, SERVER_ADDRESS, Hosts, can_make_hosts
from tests.support.samples import blobs
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not Mosquitto.program(), reason="mosquitto is not installed")
SLOW_AGENT = """
import time
from fedwatt_agent import cli
from fedwatt_agent.training import loop
delta = loop.delta
loop.delta = lambda *arguments: time.sleep(14) or delta(*arguments)
cli.main()
"""


@pytest.mark.parametrize("seed", range(5))
def test_nothing_is_lost_or_counted_twice_whatever_is_killed(tmp_path, mlp_bundle, seed):
    kills, _ = survive(tmp_path, mlp_bundle, seed)
    assert kills.keys() == {"coordinator", "broker", "agent"}


@pytest.mark.skipif(not can_make_hosts(), reason=f"needs root and {', '.join(PROGRAMS)}")
def test_training_completes_through_loss_delay_and_a_partition(tmp_path_factory, mlp_bundle):
    folder = tmp_path_factory.mktemp("net")  # short enough for a socket
    with closing(Hosts(folder)) as hosts, closing(Fleet(folder, None, mlp_bundle.folder)) as fleet:
        hosts.connect(delay_ms=200)
        hosts.lose(10)
        fleet.operate("init", "--host", SERVER_ADDRESS)
        fleet.operate("enroll", "a", "b")
        fleet.task(server={"concurrency": 2, "aggregation_goal": 2}, stop={"max_versions": 3})
        fleet.wrapper = hosts.inside(hosts.server)
        coordinator = fleet.serve()
        fleet.wrapper = hosts.inside(hosts.device)
        agents = []
        for seed, name in enumerate("ab"):
            fleet.data(name, *blobs(50, seed))
            agents.append(fleet.agent(name, "--keepalive-s", 6))
        until(lambda: "version 1" in coordinator.output, 200)
        assert hosts.lost_packets() > 0
        losses = [agent.output.count("broker") for agent in agents]
        hosts.lose(100)
        until(lambda: all(agent.output.count("broker") > before for agent, before in zip(agents, losses, strict=True)))
        assert coordinator.poll() is None
        hosts.lose(10)
        coordinator.ends(timeout_s=300)
        # The partition may cut off an assignment, which is then made again. No session that has begun may be lost.
        lost = [row for name in "ab" for row in fleet.sessions(name) if row["outcome"] != "accepted"]
        assert {row["detail"] for row in lost} <= {"it did not answer its assignment"}
        assert fleet.outcomes()["accepted"] == 6
        assert min(row["ended_s"] - row["started_s"] for row in fleet.sessions("a")) > 0.8  # two round trips at least


def test_a_session_and_a_busy_caller_may_outlast_the_keepalive(fleet, caplog):
    fleet.data("a", *blobs(50, 0))
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    agent = fleet.start(
        "python", "-c", SLOW_AGENT, "run", "--data", "a.npz", "--id", "a", "--state", "a", "--keepalive-s", 5
    )
    broker = Broker("mqtt", "127.0.0.1", Broker.parse(fleet.url).port, keepalive_s=5)
    with closing(Link(broker, Topics(), "busy", "busy")) as busy:
        busy.open()
        fleet.serve("--keepalive-s", 5).ends()
        assert any(isinstance(event, Received) for event in busy.poll(0))
    assert fleet.outcomes() == {"accepted": 1}
    assert "lost the broker" not in agent.output + fleet.output + caplog.text


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk]).returncode:
        pytest.skip("needs root, to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_gives_one_message_and_a_run_that_resumes(small_disk, fleet):
    def fill(leaving_bytes):
        (small_disk / "ballast").write_bytes(bytes(max(shutil.disk_usage(small_disk).free - leaving_bytes, 0)))

    def fails(coordinator):
        coordinator.ends(1)
        assert f"Error: {fleet.run}: the disk is full" in coordinator.output
        (small_disk / "ballast").unlink()

    fleet.data("a", *blobs(50, 0))
    fleet.task(server={"concurrency": 1, "optimizer": "adam"}, stop={"max_versions": 60})
    fleet.agent("a")
    fleet.run, bundle_bytes = small_disk / "run", sum(path.stat().st_size for path in fleet.bundle.iterdir())
    # It runs out before the database, in the bundle's copy, in training, and on resuming.
    for leaving_bytes in 0, bundle_bytes // 2:
        fill(leaving_bytes)
        fails(fleet.serve())
    coordinator = fleet.serve()
    coordinator.says("version 2:")
    while coordinator.poll() is None:  # each version frees the room of an older one
        with suppress(OSError), (small_disk / "ballast").open("ab", buffering=0) as ballast:
            ballast.write(bytes(2**20))
    fails(coordinator)
    fill(0)
    fails(fleet.serve())
    assert 0 < fleet.report()["versions"] < 60
    fleet.serve().ends()
    resumed = fleet.report()
    assert resumed["sessions"]["by_outcome"]["accepted"] == 60
    fleet.run = fleet.folder / "undisturbed"
    fleet.serve().ends()
    assert fleet.report()["curve"][-1]["sha256"] == resumed["curve"][-1]["sha256"]


def test_a_resumed_run_waits_for_its_broker_and_hands_out_work_before_any_lease_ends(fleet, mosquitto):
    fleet.data("a", *blobs(50, 0))
    fleet.task(local={"steps": 10**9, "lr": 0.001}, server={"concurrency": 1, "session_timeout_s": 3600})
    agent, coordinator = fleet.agent("a"), fleet.serve()
    agent.says("training on")  # a session is in the ledger a moment before its device hears of it
    coordinator.kill()
    mosquitto.kill()
    fleet.serve().says("waiting for it")
    mosquitto.start()
    first, second = until(lambda: len(rows := fleet.sessions("a")) == 2 and not rows[0]["imputed"] and rows)
    assert (first["outcome"], second["outcome"]) == ("interrupted", "running")
