"""Real agents with several datasets, which take turns at the tasks of a real service."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedwatt
from fedwatt_agent.service.declines import UNUSABLE_DATA
from tests.support.fleet import TRAINING
from tests.support.samples import blobs
from tests.support.waiting import until

SEEDS = {"a": {"x": 1, "y": 2}, "b": {"x": 3, "y": 4}}  # of each device's datasets
KEYS = {
    "local": {"steps": 3, "batch_size": 8},
    "server": {"concurrency": 2, "aggregation_goal": 2},  # so that a device which starts late misses no round
    "compression": {"upload": "int8"},
    "personal": {"local": "4"},
    "stop": {"max_versions": 6},
}


def test_tasks_in_turn_get_the_weights_that_they_get_alone(service, fleet):
    def agent(name, data, state):
        options = {"threads": 1, "provider": "cpu", "sensors": False, "require": "none", "tags": ["Lab"]}
        return fedwatt.Agent(data, broker=fleet.url, name=name, state=fleet.folder / state / name, **options)

    def datasets(name):
        return {dataset: blobs(64, seed) for dataset, seed in SEEDS[name].items()}

    service.start()
    for dataset in "xy":
        service.submit(f"on-{dataset}", **KEYS, dataset=dataset.upper(), tags="LAB")
    until(lambda: all(service.rows(f"on-{dataset}", "SELECT 1 FROM versions") for dataset in "xy"))
    with agent("a", datasets("a"), "both") as shared, agent("b", datasets("b"), "both"):
        for dataset in "xy":
            service.reaches(f"on-{dataset}", "finished")
    service.process.terminate()
    service.process.ends()

    for dataset in "xy":
        alone, task = fleet.folder / dataset, fedwatt.Task(bundle=fleet.bundle, **KEYS)
        with agent("a", datasets("a")[dataset], dataset) as single, agent("b", datasets("b")[dataset], dataset):
            fedwatt.serve(task, alone / "run", broker=fleet.url)
        weights = load_file(service.folder / f"runs/on-{dataset}/model.safetensors")
        for key, expected in load_file(alone / "run/model.safetensors").items():
            np.testing.assert_allclose(weights[key], expected, atol=1e-6)
        rows = blobs(20, 9)[0]
        ours, theirs = shared.predict(rows, task=f"on-{dataset}"), single.predict(rows)
        assert ours == [pytest.approx(row, abs=1e-4) for row in theirs]


def test_a_dataset_that_does_not_fit_holds_up_only_its_own_task_until_it_is_mended(service, fleet):
    x, y = blobs(64, 0)
    fleet.data("a", x, y)
    fleet.data("other", x[:, :3], y)
    agent = fleet.agent("a", "--data", "other=other.npz")
    service.start()
    keys = {"local": {"steps": 2}, "server": {"concurrency": 1}, "stop": {"max_versions": 2}}
    service.submit("waits", **keys, dataset="other", priority=1)
    until(lambda: service.rows("waits", "SELECT 1 FROM devices WHERE state = ?", f"idle: {UNUSABLE_DATA}"))
    assert "task waits: other.npz does not fit the model" in agent.output
    service.submit("goes", **keys)
    service.reaches("goes", "finished")
    fleet.data("mended", x, y)
    (fleet.folder / "mended.npz").replace(fleet.folder / "other.npz")
    service.reaches("waits", "finished")
    assert len(service.rows("waits", f"SELECT 1 FROM {TRAINING} AND outcome = 'accepted'")) == 2


def test_a_declined_task_is_tried_again_as_soon_as_it_is_replaced(service, fleet):
    fleet.data("a", *blobs(64, 0))
    fleet.agent("a", "--max-epsilon", "1")
    service.start()
    service.submit("open", server={"concurrency": 1})
    until(lambda: service.rows("open", "SELECT 1 FROM devices WHERE state LIKE '%requires differential privacy%'"))
    service.api.pause("open")
    service.submit("open", replace=True, server={"concurrency": 1}, seed=1)
    until(lambda: len(service.rows("open", "SELECT 1 FROM sessions WHERE outcome = 'failed'")) >= 2)
