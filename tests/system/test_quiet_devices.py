"""Real agents that are quiet while they are idle, behind a real broker."""

import signal
import time
from contextlib import closing

import fedwatt
from fedwatt_agent.planning.availability import AvailabilityHistory
from fedwatt_agent.service import agent
from tests.golden.listener import Listener
from tests.support.samples import blobs
from tests.support.waiting import until


def test_a_device_that_is_gone_without_a_will_costs_a_round_nothing_and_returns_by_itself(service, fleet, mosquitto):
    agents = {}
    with closing(Listener(mosquitto.port)) as listener:
        service.start()
        for seed, name in enumerate("ab"):
            fleet.data(name, *blobs(100, seed))
            agents[name] = fleet.agent(name, "--require", "none")
        until(lambda: listener.count("a/noted") and listener.count("b/noted"))
    agents["b"].send_signal(signal.SIGSTOP)  # its broker will notice only after 90 s
    keys = {"server": {"concurrency": 2, "session_timeout_s": 3600}, "stop": {"max_versions": 1}}
    service.submit("first", **keys)
    service.reaches("first", "finished")
    columns = "outcome, detail, energy_j, co2e_g"
    [session] = service.rows("first", f"SELECT {columns} FROM sessions WHERE device = 'b'")
    assert session == {"outcome": "dropped", "detail": "it did not answer its assignment", "energy_j": 0, "co2e_g": 0}

    agents["b"].send_signal(signal.SIGCONT)
    service.submit("second", **keys | {"server": {"concurrency": 2, "aggregation_goal": 2}})
    service.reaches("second", "finished")
    accepted = service.rows("second", "SELECT device FROM sessions WHERE outcome = 'accepted' ORDER BY device")
    assert accepted == [{"device": "a"}, {"device": "b"}]


def test_a_quiet_device_checks_in_when_its_hours_begin(service, mosquitto, monkeypatch, tmp_path):
    monkeypatch.setattr(agent, "READ_CLOCK_EVERY_S", 0.1)
    monkeypatch.setattr(AvailabilityHistory, "allows", lambda *_: False)
    service.start()
    device = fedwatt.Agent(blobs(20, 0), broker=mosquitto.url, name="a", state=tmp_path / "a", sensors=False)
    with closing(Listener(mosquitto.port)) as listener, device:
        until(lambda: device._running[0]._logic.wake_s > time.monotonic() + 100)  # it is quiet
        hellos = listener.count("a/hello")
        monkeypatch.setattr(AvailabilityHistory, "allows", lambda *_: True)
        until(lambda: listener.count("a/hello") > hellos, 60)
