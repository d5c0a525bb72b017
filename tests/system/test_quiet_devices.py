"""Real agents that are quiet while they are idle, behind a real broker."""

import signal
from contextlib import closing

from tests.golden.listener import Listener
from tests.support.samples import blobs
from tests.support.service import Service
from tests.support.waiting import until


def test_a_device_that_is_gone_without_a_will_costs_a_round_nothing_and_returns_by_itself(fleet, mosquitto):
    service, agents = Service(fleet), {}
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
