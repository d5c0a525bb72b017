"""`fedwatt.Agent`: agents inside this process, with a real broker and a real coordinator."""

import hashlib
import logging
import signal
import sys
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

import fedwatt
from fedwatt_agent.data import DataError
from fedwatt_agent.embedded import EmbeddedAgent
from fedwatt_wire import FedwattError, connection
from fedwatt_wire.files import is_locked
from tests.support.brokers import free_port
from tests.support.samples import blobs
from tests.support.waiting import until

X, Y = blobs(100, 0)


@pytest.fixture
def embed(fleet):
    def make(name, data, **options):
        usual = {"broker": fleet.url, "state": fleet.folder / f"state-{name}", "threads": 1, "provider": "cpu"}
        return EmbeddedAgent(data, name=name, **usual | options)

    return make


@pytest.mark.quick
def test_agents_in_one_process_train_on_a_file_arrays_and_a_function(fleet, embed):
    calls = []
    fleet.data("file", X, Y)
    sources = {
        "file": str(fleet.folder / "file.npz"),
        "arrays": (X, Y),
        "function": lambda: calls.append(1) or {"x": X.tolist(), "y": Y},
    }
    fleet.task(server={"concurrency": 3, "aggregation_goal": 3}, stop={"max_versions": 2})
    before = signal.getsignal(signal.SIGINT), list(logging.getLogger("fedwatt_agent").handlers)
    with ExitStack() as stack:
        agents = [stack.enter_context(embed(name, data)) for name, data in sources.items()]
        assert (signal.getsignal(signal.SIGINT), logging.getLogger("fedwatt_agent").handlers) == before
        fleet.serve().ends()
        assert not agents[0].wait(0.01)
    for name in sources:
        assert [(row["outcome"], row["examples"]) for row in fleet.sessions(name)][:2] == [("accepted", 100)] * 2
        assert not is_locked(fleet.folder / f"state-{name}")
    assert 2 <= len(calls) <= len(fleet.sessions("function"))
    until(lambda: not [each for each in threading.enumerate() if each.name.startswith(("agent", "training", "mqtt"))])


def test_a_function_that_has_too_few_rows_so_far_declines_and_is_asked_again(fleet, embed):
    sizes = iter([0, 7])
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    with embed("a", lambda: blobs(next(sizes, 8), 0)):
        fleet.serve().ends()
    sessions = fleet.sessions("a")
    assert [row["outcome"] for row in sessions][:3] == ["failed", "failed", "accepted"]
    assert all("fewer than the 8 distinct rows" in row["detail"] for row in sessions[:2])


def test_an_error_in_the_background_is_logged_at_once_and_raised_later(fleet, embed, caplog):
    fleet.task(server={"concurrency": 3}, stop={"max_versions": 1})
    fleet.serve()
    with pytest.raises(DataError, match="the data in memory does not fit the model: y holds the label 4"):  # noqa: SIM117
        with embed("a", (X, Y + 1)):
            until(lambda: "the agent a has stopped" in caplog.text)
    with pytest.raises(DataError, match="the data function raised ZeroDivisionError"):
        embed("b", lambda: 1 / 0).start().wait(60)
    with pytest.raises(KeyError), embed("c", (X, Y + 1)):
        until(lambda: "the agent c has stopped" in caplog.text)
        raise KeyError
    assert "label" not in until(lambda: fleet.sessions("a")[0]["detail"])


def test_leaving_drops_an_endless_session_whose_cpu_time_leaves_out_the_apps_work(fleet, embed, caplog):
    def apps_work():
        block = bytes(2**24)
        while not is_over.is_set():
            hashlib.sha256(block)

    def data():
        threading.Thread(target=apps_work).start()
        is_over.wait(3)
        is_over.set()
        return X, Y

    is_over = threading.Event()
    caplog.set_level(logging.INFO, "fedwatt_agent")
    fleet.task(local={"steps": 10**9, "lr": 1e-4}, server={"concurrency": 1}, stop={"max_versions": 1})
    fleet.serve()
    with embed("a", data):
        until(lambda: "training on" in caplog.text)
    [session] = until(lambda: fleet.rows("SELECT * FROM sessions WHERE device_outcome = 'dropped'"))
    assert session["cpu_s"] < session["compute_s"] - 2.9  # the training thread slept for 3 s


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("nowhere.npz", {}, "nowhere.npz: No such file"),
        (X, {}, "of type ndarray.*give a path"),
        (([[1], [1, 2]], [0, 1]), {}, "not made of arrays"),
        ((X, Y), {"name": "no name"}, "'no name' cannot be used"),
        ((X, Y), {"thread": 1}, "no option 'thread'.*threads"),
        ((X, Y), {"threads": 0}, "--threads.*0 is not in the range"),
        ((X, Y), {"require": ["sunny"]}, "'sunny' is no condition"),
        ((X, Y), {"available": "nights"}, "not a range of hours"),
        ((X, Y), {"country": "Atlantis"}, "Atlantis"),
        ((X, Y), {"allow_plain": "no"}, "allow_plain must be True or False"),
        ((X, Y), {"transforms": [print]}, "not a device transform"),
    ],
)
@pytest.mark.quick
def test_bad_input_raises_on_entering(tmp_path, data, options, message):
    usual = {"broker": f"mqtt://127.0.0.1:{free_port()}", "state": tmp_path}
    with pytest.raises(FedwattError, match=message), EmbeddedAgent(data, **usual | options):
        pass


def test_a_failed_start_leaves_the_state_folder_free(fleet, embed, mosquitto, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_S", 0.5)
    agent = embed("a", (X, Y))
    with agent, pytest.raises(FedwattError, match="another agent is using this folder"):
        embed("a", (X, Y)).start()
    mosquitto.kill()
    with pytest.raises(FedwattError, match="cannot reach the broker") as kept_by_a_notebook:
        agent.start()
    assert kept_by_a_notebook.tb and not is_locked(fleet.folder / "state-a")
    mosquitto.start()
    with agent:
        assert is_locked(fleet.folder / "state-a")


def test_a_keyword_comes_before_the_environment(monkeypatch):
    monkeypatch.setenv("FEDWATT_REQUIRE", "charging")
    for given, required in (None, ("charging",)), ("cool", ("cool",)), (["cool", "idle"], ("idle", "cool")), ([], ()):
        assert EmbeddedAgent((np.zeros(9), None), require=given)._settings.conditions.required == required


def test_the_app_may_change_its_arrays_and_start_an_agent_twice(fleet, embed):
    x = X.copy()
    agent = embed("a", (x, Y)).start()
    x.fill(np.nan)
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    with agent:
        fleet.serve().ends()
    assert fleet.sessions("a")[0]["outcome"] == "accepted"


def test_an_app_that_ends_without_stopping_its_agent_does_not_wait_for_the_session(fleet):
    fleet.data("a", X, Y)
    fleet.task(local={"steps": 10**9, "lr": 1e-4}, server={"concurrency": 1}, stop={"max_versions": 1})
    fleet.serve()
    (fleet.folder / "app.py").write_text(
        "import fedwatt, logging, sys, threading\n"
        "is_training = threading.Event()\n"
        "log = logging.getLogger('fedwatt_agent.service.trainers')\n"
        "log.setLevel('INFO')\n"
        "log.addFilter(lambda _: is_training.set())\n"
        "fedwatt.Agent('a.npz', broker=sys.argv[-1], state='state', threads=1).start()\n"
        "is_training.wait()\n"
    )
    fleet.start(sys.executable, "app.py").ends()
    until(lambda: fleet.rows("SELECT * FROM sessions WHERE device_outcome = 'dropped'"))


@pytest.mark.parametrize("threads", [1, 2])
def test_agents_and_a_coordinator_in_one_process_count_no_cpu_time_twice(fleet, embed, threads):
    fleet.task(local={"steps": 5000}, server={"concurrency": 2, "aggregation_goal": 2}, stop={"max_versions": 1})
    before_s = time.process_time()
    with embed("a", (X, Y), threads=threads), embed("b", (X, Y), threads=threads):
        run = fedwatt.serve(fleet.folder / "task.toml", fleet.run, broker=fleet.url, dashboard=False, progress=False)
    process_s = time.process_time() - before_s
    devices_s = sum(row["cpu_s"] for row in fleet.rows("SELECT cpu_s FROM sessions"))
    assert 0 < devices_s < devices_s + run.report()["server"]["cpu_s"] <= process_s
