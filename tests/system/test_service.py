"""`fedwatt service` with real task processes, a real broker, and real agents or puppets."""

import json
import signal

import psutil
import pytest

import fedwatt
from fedwatt_coordinator.store.model_file import MODEL_FILE
from fedwatt_wire.files import is_locked
from tests.support.brokers import Mosquitto
from tests.support.fleet import assert_one_message, command
from tests.support.samples import blobs
from tests.support.service_chaos import survive
from tests.support.waiting import is_gone, until

PARTS = """
import os, time
import fedwatt
from sibling import MESSAGE

class Raises(fedwatt.Aggregator):
    def add(self, update): raise ValueError(MESSAGE)
    def result(self): return {}

class Forks(fedwatt.Selector):
    def select(self, *_):
        if os.fork():
            print("it hangs")
        time.sleep(1000)
"""
STOPS_ONCE = """
def stop(version):
    with open("calls", "a") as calls:
        print(version.version, file=calls)
        return version.version == 1
"""


@pytest.fixture
def service(service, fleet):
    (fleet.folder / "parts.py").write_text(PARTS)
    (fleet.folder / "sibling.py").write_text("MESSAGE = 'no good'")
    return service


def short(versions, **keys):
    return {"local": {"steps": 2}, "server": {"concurrency": 1}, "stop": {"max_versions": versions}} | keys


def test_tasks_run_side_by_side_and_repeat_and_one_that_fails_harms_no_other(service, fleet):
    fleet.data("a", *blobs(64, 0))
    fleet.agent("a")
    fleet.task(**short(3))
    service.folder.mkdir(0o700, exist_ok=True)
    (service.folder / "selectors.py").write_text("raise SystemExit('this is not the standard module')")
    service.start()
    assert fleet.operate("submit", "task.toml", "--name", "plain", "--dir", "dir")["name"] == "plain"
    service.submit("bad", **short(3, server={"aggregator": "parts.py:Raises"}))
    service.submit("again", **short(1, repeat={"every": "1s", "times": 2}))
    for name in "parts.py", "sibling.py", "task.toml":
        (fleet.folder / name).unlink()
    service.process.says("serving")
    assert_one_message(command("fedwatt", "service", "--dir", service.folder, "--broker", fleet.url), "another service")

    assert "ValueError: no good" in service.reaches("bad", "failed")["detail"]
    assert service.reaches("plain", "finished")["version"] == 3
    assert service.reaches("again", "finished")["run"] == str(service.folder / "runs/again@2")
    first, second = (service.rows(run, "SELECT sha256 FROM versions ORDER BY version") for run in ("again", "again@2"))
    assert first[0] != first[1] == second[0] != second[1]
    assert fleet.operate("report", "dir/runs/plain")["versions"] == 3

    fleet.data("late", *blobs(64, 1))
    fleet.agent("late").says("waits for work")
    service.api.resume("plain")
    service.submit("bad", replace=True, **short(1))
    service.reaches("bad", "finished")
    assert service.reaches("plain", "finished")["version"] == 3
    assert service.rows("plain", "SELECT outcome FROM sessions WHERE device = 'late'") == [{"outcome": "delivered"}]
    listed = fleet.operate("tasks", "--dir", "dir")
    assert {task["name"]: task["state"] for task in listed} == dict.fromkeys(["plain", "bad", "again"], "finished")
    service.process.terminate()
    service.process.ends()


def test_a_device_that_was_off_gets_the_final_model_when_it_returns(service, fleet):
    (fleet.folder / "stops.py").write_text(STOPS_ONCE)
    service.submit("one", **short(9, callbacks=["stops.py:stop"]))
    service.start().says("serving")
    away = fleet.puppet("b", idle="on battery")
    until(lambda: service.rows("one", "SELECT * FROM devices"))
    away.send("bye", {})
    until(lambda: service.rows("one", "SELECT * FROM devices WHERE state = 'offline'"))
    for name in "ab":
        fleet.data(name, *blobs(64, 0))
    fleet.agent("a")
    finished = service.reaches("one", "finished")
    fleet.agent("b")
    until(lambda: service.rows("one", "SELECT * FROM sessions WHERE device = 'b' AND outcome = 'delivered'"))
    assert service.task("one") == finished
    [kept] = service.api.remove("one")["runs"]
    report = fedwatt.Run(kept).report()
    assert (report["versions"], report["stop_reason"]) == (1, finished["detail"])
    assert (service.folder / "calls").read_text().count("1") == 1


def test_a_stopped_run_takes_a_late_usage_record_once_and_resumes(service, fleet):
    service.submit("one", **short(1))
    service.start().says("serving")
    puppet = fleet.puppet("a")
    assign = puppet.expect("assign")
    assert service.api.pause("one")["state"] == "paused"
    assert (service.folder / "runs/one" / MODEL_FILE).exists()
    # A record that comes before the service has seen the process end is lost, and a puppet does not repeat it.
    until(lambda: not psutil.Process(service.process.pid).children())
    for compute_s in 2, 3:
        puppet.log(assign, "cancelled", compute_s=compute_s)
        assert puppet.expect("receipt")["session"] == assign["session"]
        [row] = service.rows("one", "SELECT * FROM sessions")
        assert (row["outcome"], row["imputed"], row["compute_s"]) == ("interrupted", 0, 2)
    service.api.resume("one")
    assign = puppet.expect("assign")
    puppet.upload(assign, bytes(assign["weights"]["size_bytes"]))
    puppet.log(assign)
    assert service.reaches("one", "finished")["version"] == 1


def test_a_hung_task_dies_with_the_service_and_can_be_cancelled(service, fleet):
    service.submit("hung", **short(1, server={"selector": "parts.py:Forks"}))
    service.submit("next", **short(1, priority=-1))
    service.start("--max-tasks", 1, "--log-format", "json").says("serving")
    puppet = fleet.puppet("a")
    until(lambda: "it hangs" in service.logs)
    assert service.task("next")["state"] == "queued"
    descendants = psutil.Process(service.process.pid).children(recursive=True)
    service.children()[0].send_signal(signal.SIGSTOP)
    service.process.kill()
    until(lambda: all(map(is_gone, descendants)))
    assert not is_locked(service.folder / "runs/hung")
    assert json.loads(service.logs.splitlines()[1])["level"] == "info"

    service.start("--max-tasks", 1).says("serving")
    puppet.hello()
    until(lambda: service.logs.count("it hangs") == 2)
    service.api.cancel("hung")
    assert puppet.expect("assign")["task"] == "next"
    assert fedwatt.Run(service.folder / "runs/hung").report()["versions"] == 0
    assert service.task("hung")["state"] == "cancelled"


@pytest.mark.skipif(not Mosquitto.program(), reason="mosquitto is not installed")
def test_three_tasks_share_twelve_agents_and_lose_nothing_whatever_is_killed(tmp_path, mlp_bundle):
    kills, _ = survive(tmp_path, mlp_bundle, seed=0)
    assert kills.keys() == {"service", "task", "aggregator", "broker", "agent"}
