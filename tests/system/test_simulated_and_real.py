"""One engine: what was simulated is what real agents do."""

import json

import pytest

from tests.support.fleet import command
from tests.support.samples import blobs

EVERYTHING = {
    "local": {"steps": 4, "batch_size": 8, "momentum": 0.5, "proximal_mu": 0.1, "holdout": 0.2},
    "devices": {"a": {"steps": 9}, "b": {"epochs": 1}},
    "server": {"concurrency": 3, "aggregation_goal": 3, "optimizer": "yogi", "fednova": True},
    "compression": {"upload": "int8", "download": "fp16"},
}


def start_agents(fleet, names):
    for seed, name in enumerate(names):
        fleet.data(name, *blobs(40 + 30 * seed, seed))
    for agent in [fleet.agent(name) for name in names]:
        agent.says("waits for work")


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ("abc", {"server": {"concurrency": 3, "aggregation_goal": 3}}),
        ("abc", EVERYTHING),
        (
            "a",
            {"server": {"mode": "async", "concurrency": 1, "aggregation_goal": 2}, "compression": {"download": "int8"}},
        ),
    ],
)
def test_simulated_and_real_runs_give_the_same_weights(fleet, awkward_bundle, names, keys):
    fleet.bundle = awkward_bundle.folder
    fleet.task(seed=5, stop={"max_versions": 4}, simulation={"data": "."}, **keys)
    start_agents(fleet, names)
    fleet.serve().ends()
    result = command("fedwatt", "simulate", "task.toml", "--out", "simulated", "--json", cwd=fleet.folder)
    real, simulated = fleet.report(), json.loads(result.stdout)
    assert [point["sha256"] for point in simulated["curve"]] == [point["sha256"] for point in real["curve"]]
    assert simulated["metrics"] == pytest.approx(real["metrics"])
    assert simulated["bytes"] == real["bytes"]


def test_async_goes_on_past_a_device_that_never_answers(fleet):
    fleet.data("test", *blobs(200, 9))
    server = {"mode": "async", "concurrency": 3, "aggregation_goal": 1, "optimizer": "adam", "max_staleness": 10}
    fleet.task(server=server, compression={"upload": "int8", "download": "int8"}, stop={"max_versions": 30})
    start_agents(fleet, "ab")
    fleet.puppet("silent")
    fleet.serve().ends()
    report = fleet.report()
    assert report["metrics"]["accuracy"] > 0.9
    assert 0 < report["staleness"]["max"] <= 10
    assert fleet.sessions("silent")[0]["detail"] == "too stale"
    assert len(list((fleet.run / "checkpoints").iterdir())) <= 10

    fleet.task(server=server, stop={"max_versions": 30}, simulation={"data": ["a.npz", "b.npz"], "fit": "run"})
    result = command("fedwatt", "simulate", "task.toml", "--out", "fitted", "--json", cwd=fleet.folder)
    assert {row["device_model"] for row in json.loads(result.stdout)["devices"]} == {
        report["devices"][0]["device_model"]
    }


def test_real_agents_get_the_steps_that_fill_their_time(fleet):
    fleet.task(local={"steps": "auto", "batch_size": 2}, server={"concurrency": 2}, stop={"max_versions": 4})
    start_agents(fleet, "ab")
    fleet.serve().ends()
    for device in "ab":
        first, *later = (row["steps"] for row in fleet.sessions(device))
        assert first == 10
        assert set(later) != {10}
