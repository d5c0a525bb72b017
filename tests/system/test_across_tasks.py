"""What holds over all of a service's tasks: the privacy budget, keepers, the day's schedule and the account."""

import json
import re

import pytest

import fedwatt
from fedwatt_coordinator.privacy.totals import read_totals
from fedwatt_wire import FedwattError
from tests.support.fleet import command
from tests.support.private_fleet import KEEPERS, keeper_address, start_keeper
from tests.support.samples import blobs
from tests.support.schedules import schedule_keys
from tests.support.waiting import until


def test_masked_tasks_share_keepers_and_together_keep_to_the_fleets_total(service, fleet):
    for number, name in enumerate("abc"):
        fleet.data(name, *blobs(40, number))
        fleet.agent(name)
    keepers = [keeper_address(fleet, name) for name in KEEPERS]
    masked = {"epsilon": 2, "devices": 3, "masking": True, "keepers": keepers}
    for name in "one", "two":
        assert "epsilon 2 " in service.submit(name, privacy=masked, stop={"max_versions": 3})["privacy"]
    service.start("--max-epsilon", 3)
    until(lambda: service.logs.count("differentially private") == 2, 120)  # both now wait for the keepers
    for name in KEEPERS:
        start_keeper(fleet, name)
    reports = [fedwatt.Run(service.reaches(name, "finished")["run"]).report() for name in ("one", "two")]
    assert [report["versions"] for report in reports] == [3, 3]
    assert not any(service.rows(run, "SELECT * FROM sessions WHERE outcome = 'failed'") for run in ("one", "two"))
    totals = read_totals(service.folder)
    assert {name: total.epsilon for name, total in totals.items()} == dict.fromkeys("abc", pytest.approx(2.94, 0.01))

    whole, named = fedwatt.account(service.folder), fedwatt.account([service.folder, *service.folder.glob("runs/*")])
    assert whole["energy_j"] == named["energy_j"] == pytest.approx(sum(each["energy_j"] for each in reports))

    with pytest.raises(FedwattError, match=r"without privacy\.epsilon"):
        service.submit("plain")
    service.submit("three", privacy={"epsilon": 1}, stop={"max_versions": 1})
    until(lambda: len(service.rows("three", "SELECT * FROM devices WHERE state LIKE '%total of 3'")) == 3, 120)
    assert not service.rows("three", "SELECT * FROM sessions")
    line = r"idle: .* above the fleet's total of 3 .* 2\.95"
    until(lambda: len(re.findall(line, command("fedwatt", "devices", "--dir", service.folder).stdout)) == 3)


def test_scheduled_tasks_share_one_day_which_outlasts_the_service(service, fleet):
    def has_both_windows(run):
        """A task may start a session a moment before it enters the day that another has planned."""
        return [sum(json.loads(day["devices"])) for day in service.rows(run, "SELECT devices FROM days")] == [2 * 4]

    keys = schedule_keys(fleet) | {"local": {"steps": 2}, "stop": {"max_versions": 10**6}}
    agents = []
    for name, country in ("now", "FR"), ("later", "IN"):
        fleet.data(name, *blobs(50, 0))
        agents.append(fleet.agent(name, "--country", country))
    service.submit("one", **keys)
    service.submit("two", **keys)
    service.start()
    until(lambda: all(service.rows(run, "SELECT * FROM sessions") for run in ("one", "two")), 120)
    until(lambda: has_both_windows("one") and has_both_windows("two"))
    agents[1].says("training window")
    service.process.kill()
    service.process.wait()
    service.api.cancel("one")
    service.api.cancel("two")

    service.submit("three", **keys | {"stop": {"max_versions": 1, "deliver": False}})
    service.start()
    [day] = fedwatt.Run(service.reaches("three", "finished")["run"]).report()["schedule"]
    assert sum(day["devices"]) == 2 * 4
    assert [agent.output.count("training window") for agent in agents] == [1, 1]
    for run in "one", "two", "three":
        assert service.rows(run, "SELECT DISTINCT device FROM sessions") == [{"device": "now"}]
        assert service.rows(run, "SELECT start_unix_s FROM days") == [{"start_unix_s": day["start_unix_s"]}]
