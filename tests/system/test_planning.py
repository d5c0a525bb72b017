"""I-EPOS as commands, and among real agents over Mosquitto."""

import csv
import json
import tarfile
import time
from pathlib import Path

import numpy as np
import paho.mqtt.subscribe
import pytest

from fedwatt_epos import read_folder, solve
from tests.support.fleet import assert_one_message, command
from tests.support.samples import blobs
from tests.support.schedules import schedule_keys
from tests.support.waiting import until

GOLDEN = Path(__file__).parents[1] / "epos/golden"
PLANS = GOLDEN / "plans"


def solved(*options, folder=PLANS):
    result = command("fedwatt", "plan", "solve", folder, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def table_in(path):
    header, *rows = csv.reader(path.read_text().splitlines())
    return header, np.array([[cell for cell in row if cell] for row in rows if row], float)


def test_the_files_are_those_of_the_reference(tmp_path):
    solved("--iterations", 10, "--out", tmp_path)
    for theirs in (GOLDEN / "reference_output").iterdir():
        (our_header, ours), (header, expected) = table_in(tmp_path / theirs.name), table_in(theirs)
        assert our_header == header
        if theirs.stem == "indexes-histogram":  # it has one agent's scores where ours has the mean
            ours, expected = ours[:, ::2], expected[:, ::2]
        np.testing.assert_allclose(ours, expected[:10], atol=1e-9, err_msg=theirs.name)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_seed_moves_the_agents_but_results_name_them(tmp_path):
    (tmp_path / "w.csv").write_text("Agent;Beta\nagent_3;1,0\n10;1\n")
    result = solved(
        "--seed", 4, "--cost", "XCORR", "--holarchy", "runtime", "--iterations", 3, "--weights", tmp_path / "w.csv"
    )
    picks = zip(read_folder(PLANS), result["selected"], strict=True)
    assert result["response"] == pytest.approx(sum(agent.values[pick] for agent, pick in picks))
    assert (result["agents"][10], result["selected"][3], result["selected"][10]) == ("agent_10", 0, 0)
    assert_one_message(command("fedwatt", "plan", "solve", tmp_path), "no .plans file")


@pytest.mark.parametrize(("name", "mean", "deviation"), [("energy", 0.094, 0.012), ("bicycle", 0.52, 0.08)])
def test_real_plans_end_as_low_as_in_the_reference(real_data, tmp_path, name, mean, deviation):
    with tarfile.open(real_data / f"epos/{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    plans = [agent.values for agent in read_folder(tmp_path / name)]
    classic, priced = (
        np.mean([solve(plans, seed=seed, variant=v).global_cost[-1] for seed in range(5)])
        for v in ("classic", "priced")
    )
    assert priced < classic < mean + deviation


def test_fifteen_agents_pick_as_the_solver_does_and_outlive_an_inner_node_and_the_root(fleet, mosquitto):
    plans = read_folder(PLANS)
    agents = [fleet.start("fedwatt-agent", "plan", PLANS / f"{agent.name}.plans", "--json") for agent in plans]
    for agent in agents:
        agent.says("waits for a plan")

    def plan_among(numbers, *options, victim=None):
        seen = [len(agent.output) for agent in agents]
        coordinator = fleet.start(
            "fedwatt", "plan", "serve", "--agents", len(numbers), "--patience-s", 3, "--json", *options
        )
        if victim is not None:
            topic = f"fedwatt/1/default/peer/+/agent_{victim}/verdict"
            paho.mqtt.subscribe.simple(topic, msg_count=10, hostname="127.0.0.1", port=mosquitto.port)
            agents[victim].kill()
        coordinator.ends()
        result = json.loads(coordinator.output[coordinator.output.index("{") :])
        picks = {n: json.loads(agents[n].output[seen[n] :])["selected"] for n in numbers if n != victim}
        assert result["response"] == pytest.approx(sum(plans[n].values[pick] for n, pick in picks.items()))
        assert (result["agents"], result["lost"]) == (len(picks), [f"agent_{victim}"] * (victim is not None))
        return list(picks.values())

    for options in ["--iterations", 10], ["--seed", 7, "--variant", "priced", "--children", 3]:
        assert plan_among(range(15), *options) == solved(*options)["selected"]
    plan_among(range(15), "--iterations", 150, victim=14)
    plan_among(range(14), "--iterations", 150, victim=12)


def test_real_agents_train_only_in_their_windows(fleet):
    fleet.task(stop={"max_versions": 10**6}, server={"concurrency": 3}, **schedule_keys(fleet))
    for name in "now", "later", "late":
        fleet.data(name, *blobs(50, 0))
    later, _ = fleet.agent("later", "--country", "IN"), fleet.agent("now", "--country", "FR")
    coordinator = fleet.serve()
    until(lambda: fleet.sessions("now"))
    later.says("training window")
    fleet.agent("late", "--country", "FR")
    until(lambda: fleet.sessions("late"))
    coordinator.says("at most 2 at once")
    later.terminate()
    later.ends()
    fleet.agent("later", "--country", "IN").says("waits for work")
    so_far = len(fleet.sessions("late"))
    time.sleep(4)  # long enough to be planned again, had it forgotten its window
    assert len(fleet.sessions("late")) > so_far
    coordinator.terminate()
    coordinator.ends(130)
    assert not fleet.sessions("later")
    [day] = fleet.report()["schedule"]
    assert (sum(day["devices"]), day["devices"][10:14].count(1) >= 3) == (12, True)


def test_a_device_fine_tunes_only_in_its_window_and_the_coordinator_waits_for_that(fleet):
    def deliveries():
        return fleet.rows(
            "SELECT device, steps FROM sessions WHERE outcome = 'delivered' AND NOT imputed ORDER BY 1, 2"
        )

    keys = {"stop": {"max_versions": 1}, "server": {"concurrency": 1}, "personal": {"steps": 3}}
    fleet.task(**keys, **schedule_keys(fleet))
    for name, country in ("now", "FR"), ("later", "IN"):
        fleet.data(name, *blobs(50, 0))
        fleet.agent(name, "--country", country).says("waits for work")
    coordinator = fleet.serve()
    until(lambda: {"device": "now", "steps": 3} in deliveries())
    assert [row["steps"] for row in deliveries() if row["device"] == "later"] == [0]
    rival = fleet.start("fedwatt", "serve", "task.toml", "--out", "other")
    rival.says("another coordinator is serving")
    assert coordinator.poll() is None
    coordinator.terminate()
    coordinator.ends()
    fleet.task(**keys)
    fleet.serve().ends()
    assert fleet.report()["personal"]["devices"] == 2


def test_a_met_target_still_waits_for_every_turn_after_a_crash(fleet):
    for seed, name in enumerate(["test", "now", "later"]):
        fleet.data(name, *blobs(200, seed))
    fleet.task(local={"steps": 200}, stop={"target": 0.9}, **schedule_keys(fleet))
    for name, country in ("now", "FR"), ("later", "IN"):
        fleet.agent(name, "--country", country).says("waits for work")
    coordinator = fleet.serve()
    coordinator.says("version 1")
    coordinator.kill()
    coordinator.wait()
    assert fleet.report()["metrics"]["accuracy"] > 0.9
    fleet.serve().says("2 devices have planned")
    assert fleet.rows("SELECT stop_reason FROM run") == [{"stop_reason": None}]


def test_an_agent_keeps_to_its_owners_hours(fleet):
    fleet.task(stop={"max_versions": 2})
    hour = time.localtime().tm_hour
    for name, start in ("asleep", hour + 3), ("awake", hour):
        fleet.data(name, *blobs(50, 0))
        fleet.agent(name, "--available", f"{start % 24}-{(start + 2) % 24}").says("waits for work")
    fleet.serve().ends()
    assert fleet.sessions("awake") and not fleet.sessions("asleep")
