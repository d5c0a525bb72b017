import math

import numpy as np
import pytest
import torch

from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.simulation import partition, spool, trainers
from fedwatt_coordinator.task.settings import Task
from fedwatt_power import PowerError, find_phone
from fedwatt_wire import FedwattError
from tests.support import models
from tests.support.fleet import assert_one_message, command
from tests.support.reference import fedavg_in_pytorch
from tests.support.samples import blobs

ROUGH = {"devices": 40, "partition": "dirichlet", "dropout": 0.1, "link_spread": 5, "available_hours": 12}


def assert_close(got, expected, atol=1e-5):
    torch.testing.assert_close(got, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_fedbuff_without_staleness_equals_fedavg(lab, awkward_bundle, optimizer):
    lab.bundle, alike = awkward_bundle.folder, {"devices": 4, "speed_spread": 1}
    server = {"concurrency": 4, "aggregation_goal": 4, "optimizer": optimizer}
    lab.simulate(server=server, simulation=alike)
    expected = lab.weights()
    assert lab.simulate(server=server | {"mode": "async"}, simulation=alike)["staleness"]["max"] == 0
    assert_close(lab.weights(), expected, 0)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_one_device_equals_plain_sgd(lab, mode):
    local, server = {"batch_size": 1200, "steps": 4, "lr": 0.1}, {"mode": mode, "concurrency": 1}
    lab.simulate(local=local, server=server, simulation={"devices": 1})
    assert_close(lab.weights(), fedavg_in_pytorch(models.mlp()[0], [blobs(1200, 1)], 1, 12, lr=0.1).state_dict())


@pytest.mark.parametrize("sgd", [{}, {"momentum": 0.9, "weight_decay": 0.01}])
def test_fedprox_equals_its_loss_in_pytorch(lab, sgd):
    shards, sgd = [blobs(30, 1), blobs(70, 2)], sgd | {"lr": 0.1, "proximal_mu": 2.0}
    for name, shard in zip("ab", shards, strict=True):
        lab.data(name, *shard)
    lab.simulate(local={"batch_size": 99, "steps": 5} | sgd, simulation={"data": ["a.npz", "b.npz"]})
    assert_close(lab.weights(), fedavg_in_pytorch(models.mlp()[0], shards, 3, 5, **sgd).state_dict())


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_seed_fixes_everything_whatever_the_threads_and_memory(lab, monkeypatch, mode):
    keys = {"server": {"mode": mode, "aggregation_goal": 6}, "compression": {"upload": "int8"}, "simulation": ROUGH}
    keys["stop"] = {"max_versions": 8}
    first = lab.simulate(**keys)
    monkeypatch.setattr(trainers, "MIN_THREADED_OPERATIONS", 0)
    monkeypatch.setattr(spool, "MAX_IN_MEMORY_BYTES", 200_000)
    assert lab.simulate(threads=3, **keys) == first
    assert {"accepted", "delivered", "discarded", "dropped"} == set(first["sessions"]["by_outcome"])
    assert lab.simulate(seed=1, **keys)["curve"][-1]["sha256"] != first["curve"][-1]["sha256"]


def test_times_and_joules_follow_the_stated_fleet(lab, mlp_bundle):
    fleet = {
        "devices": 2,
        "phones": "Pixel 3",
        "countries": ["FR", "poland"],
        "gflops": [1, 4],
        "step_overhead_s": 0.01,
    }
    fleet |= {"radio": {"bandwidth_hz": 1e6, "power_w": 0.1, "gain_db": -110}, "downlink_mbps": 2, "latency_s": 0.1}
    fleet |= {"server_version_s": 5, "server_update_cpu_s": 0.5}
    keys = {"local": {"steps": 10}, "devices": {"device-2": {"epochs": 1}}, "server": {"concurrency": 2}}
    report = lab.simulate(simulation=fleet, **keys)
    size_bytes, operations = mlp_bundle.manifest.files["weights.bin"].size_bytes, mlp_bundle.manifest.train_operations
    slow, fast = lab.sessions("version = 1")
    assert (slow["country"], fast["country"], slow["steps"], fast["steps"]) == ("FR", "PL", 10, 19)
    assert slow["compute_s"] == pytest.approx(0.1 + operations["sgd"].of(10, 320) / 1e9)
    assert fast["compute_s"] == pytest.approx(0.19 + operations["sgd"].of(19, 600) / 4e9)
    assert slow["download_s"] == pytest.approx(0.1 + 8 * size_bytes / 2e6)
    assert slow["upload_s"] == pytest.approx(0.1 + 8 * size_bytes / (1e6 * math.log2(1 + 251.19)), rel=1e-4)
    assert slow["compute_j"] == pytest.approx(slow["compute_s"] * find_phone("Pixel 3").figures()["cpu_w"])
    round_s = report["curve"][2]["elapsed_s"] - report["curve"][1]["elapsed_s"]
    assert round_s == pytest.approx(5 + fast["download_s"] + fast["compute_s"] + fast["upload_s"])
    assert (report["simulated"], report["server"]["cpu_s"]) == (True, 3)  # for six updates


def test_async_is_quicker_among_stragglers(lab):
    fleet, stop = {"devices": 40, "gflops": 0.01, "speed_spread": 20}, {"max_versions": 10}
    sync, buffered = (
        lab.simulate(server={"mode": mode, "aggregation_goal": 10}, simulation=fleet, stop=stop)
        for mode in ("sync", "async")
    )
    assert buffered["duration_s"] < sync["duration_s"] / 2
    assert buffered["staleness"]["max"] > 1
    assert buffered["metrics"]["accuracy"] > 0.8


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_co2e_budget_stops_the_run_in_mid_session(lab, mode):
    # The curve ends at the last version, before the final model is sent out.
    budget_g = 0.85 * lab.simulate(server={"mode": mode})["curve"][-1]["co2e_g"]
    report = lab.simulate(server={"mode": mode}, stop={"max_co2e_g": budget_g, "deliver": False})
    assert report["stop_reason"].startswith("max_co2e_g")
    assert report["co2e_g"]["total"] == pytest.approx(budget_g, rel=0.1)


def test_devices_work_only_in_their_daily_window(lab):
    fleet = {"devices": 3, "available_hours": 1, "server_version_s": 900}
    report = lab.simulate(simulation=fleet, stop={"max_hours": 48})
    assert (report["stop_reason"], report["duration_s"]) == ("max_hours = 48", pytest.approx(48 * 3600, abs=900))
    for device in "device-1", "device-2", "device-3":
        starts_s = np.array([row["started_s"] for row in lab.sessions(f"device = '{device}'")])
        apart_s = (starts_s - starts_s[0] + 43200) % 86400 - 43200
        assert len(starts_s) > 4
        assert np.ptp(apart_s) <= 3600


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_devices_score_the_final_model_on_rows_that_they_never_train_on(lab, mode):
    keys = {"local": {"holdout": 0.25}, "server": {"mode": mode}, "simulation": {"data": ["a.npz", "b.npz"]}}
    held = np.arange(1, 201) * (5**0.5 - 1) / 2 % 1 < 0.25
    shards = {name: blobs(200, seed) for seed, name in enumerate("ab")}
    for name, (x, y) in shards.items():
        lab.data(name, x, y)
    report = lab.simulate(eval_data=None, stop={"target": 0.9}, **keys)
    assert (report["stop_reason"], report["sessions"]["by_outcome"]["scored"]) == ("accuracy reached 0.9", 2)
    assert report["metrics_version"] == report["versions"] > 5
    model = models.mlp()[0]
    model.load_state_dict(weights := lab.weights())
    x, y = (torch.from_numpy(np.concatenate([shard[at][held] for shard in shards.values()])) for at in range(2))
    assert report["metrics"]["loss"] == pytest.approx(torch.nn.functional.cross_entropy(model(x), y).item(), abs=1e-5)
    for name, (x, y) in shards.items():
        lab.data(name, x, np.where(held, 0, y))
    both = lab.simulate(stop={"max_versions": report["versions"]}, **keys)
    assert_close(lab.weights(), weights, 0)
    assert both["metrics"]["device_accuracy"] < 0.5 < both["metrics"]["accuracy"]


def test_rows_that_devices_share_are_held_out_on_all_of_them(lab):
    lab.data("train", blobs(100, 1)[0], np.random.default_rng(0).integers(4, size=100))
    keys = {
        "local": {"holdout": 0.3, "steps": 200, "lr": 0.2},
        "simulation": {"devices": 5, "examples_per_device": 100},
    }
    report = lab.simulate(eval_data=None, **keys)
    assert report["curve"][-1]["train_loss"] < 0.1
    assert report["metrics"]["accuracy"] < 0.5, "the labels are random"


def test_the_centralised_control_does_the_fleets_work(lab):
    local, fleet = {"batch_size": 1200, "steps": 2, "lr": 0.1}, {"devices": 4, "partition": "strong"}
    report = lab.simulate(local=local, eval_every=2, simulation=fleet | {"centralised": True})
    x, y = map(torch.from_numpy, blobs(200, 2))
    expected = fedavg_in_pytorch(models.mlp()[0], [blobs(1200, 1)], 1, 6, lr=0.1)
    loss = torch.nn.functional.cross_entropy(expected(x), y).item()
    assert report["metrics"]["centralised_loss"] == pytest.approx(loss, abs=1e-5)
    assert [bool(point["metrics"]) for point in report["curve"]] == [True, False, True, True]


def test_a_user_column_makes_the_devices(lab):
    lab.data("train", *blobs(60, 1), User=np.repeat(["ann", "bo", "cy" * 5001], [10, 20, 30]))
    lab.simulate(simulation={"partition": "column", "column": "user"})
    assert [row["examples"] for row in lab.sessions("version = 0")] == [10, 20, 30]


def label_table(owners, labels):
    return np.histogram2d(owners, labels, [np.arange(owners.max() + 2), np.arange(labels.max() + 2)])[0]


def test_label_skew():
    labels, rng = np.arange(900) % 9, np.random.default_rng(0)
    assert label_table(partition.skewed(labels, 2, 1, rng), labels).tolist() == [
        [100] * 5 + [0] * 4,
        [0] * 5 + [100] * 4,
    ]
    assert label_table(partition.skewed(labels, 2, 0.8, rng), labels)[0].tolist() == [80] * 5 + [20] * 4
    assert (label_table(partition.skewed(labels, 30, 1, rng), labels) > 0).sum(1).tolist() == [1] * 30
    skews = [label_table(partition.dirichlet(labels, 5, alpha, rng), labels).std() for alpha in (0.05, 1, 1000)]
    assert skews[0] > skews[1] > 5 * skews[2]


@pytest.mark.parametrize("seed", range(30))
def test_every_device_gets_enough_rows(seed):
    rng = np.random.default_rng(seed)
    devices, least = rng.integers(1, 50), rng.integers(1, 3)
    labels = rng.integers(rng.integers(1, 12), size=devices * least + rng.integers(30))
    for owners in partition.dirichlet(labels, devices, 1e-3, rng), partition.skewed(labels, devices, 1, rng):
        sizes = np.bincount(partition.topped_up(owners, devices, least, rng))
        assert (len(sizes), sizes.sum()) == (devices, len(labels))
        assert sizes.min() >= least


def test_a_fleet_fitted_from_a_run_repeats_it(lab):
    keys = {"local": {"steps": 30}, "stop": {"max_versions": 6}}
    first = lab.simulate("first", simulation={"devices": 5, "countries": ["FR", "IN"], "link_spread": 3}, **keys)
    again = lab.simulate(simulation={"fit": "first"}, **keys)
    for key in "duration_s", "energy_j", "co2e_g":
        assert again[key] == pytest.approx(first[key], rel=0.05)


def test_a_folder_is_taken_only_by_its_own_simulation(lab, mlp_bundle):
    first = lab.simulate("run")
    assert lab.simulate("run") == first
    assert lab.simulate("run", stop={"max_versions": 4})["curve"][:4] == first["curve"]
    with pytest.raises(FedwattError, match="another simulation"):
        lab.simulate("run", seed=1)
    lab.data("train", *blobs(1200, 7))
    with pytest.raises(FedwattError, match="another simulation"):
        lab.simulate("run")
    with pytest.raises(FedwattError, match="holds a simulation"):
        ServedRun(Task(str(mlp_bundle.folder)), lab.run)
    ServedRun(Task(str(mlp_bundle.folder)), lab.folder / "real").close()
    with pytest.raises(FedwattError, match="holds a real run"):
        lab.simulate("real")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"simulation": {"devices": 5000}}, "too few for 5,000 devices"),
        ({"simulation": {"data": "none.npz"}}, r"none\.npz"),
        ({"simulation": {"phones": "Pixle 7"}}, "did you mean 'Pixel 7"),
        ({"simulation": {"partition": "column", "column": "user"}}, "no array 'user'"),
        ({"simulation": {"partition": "iid", "alpha": 1}}, "alpha has no effect"),
        ({"simulation": {"fit": "nowhere"}}, "not a run"),
        ({"simulation": {"start": "soon"}}, "must be a date"),
        ({"simulation": {"device": 3}}, "did you mean 'devices'"),
        ({"simulation": {"data": ["train.npz", "test.npz"], "devices": 3}}, "one for each device"),
        ({"devices": {"a": {"steps": 1}}}, "no simulated device"),
    ],
)
def test_a_mistake_is_explained_and_writes_nothing(lab, keys, message):
    with pytest.raises((FedwattError, PowerError), match=message):
        lab.simulate(**keys)
    assert not lab.run.exists()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"local": {"lr": 1e9, "steps": 9}}, "diverged"), ({"simulation": {"uplink_mbps": 1e-3}}, "time out")],
)
def test_a_task_that_cannot_work_ends_soon_and_says_why(lab, keys, cause):
    assert_one_message(command("fedwatt", "simulate", lab.task(**keys), "--out", lab.folder / "run"), cause)


def test_a_simulation_says_how_many_devices_would_decline(lab, caplog):
    (lab.folder / "devices").mkdir()
    for name, rows in {"a": 7, "b": 8, "c": 100}.items():
        lab.data(f"devices/{name}", *blobs(rows, 0))
    assert lab.simulate(simulation={"data": "devices"})["declining_devices"] == 1
    assert "1 of 3 devices would decline to train" in caplog.text
    assert lab.simulate(simulation={"data": "devices"}, local={"steps": 1, "batch_size": 1})["declining_devices"] == 3


def test_a_simulation_warns_of_devices_that_lack_the_memory_only_if_the_task_gives_it(lab, caplog):
    lab.simulate(simulation={"devices": 3}, stop={"max_versions": 1})
    assert "memory" not in caplog.text.replace(str(lab.folder), "")
    lab.simulate(simulation={"devices": 3, "memory_mb": 20}, stop={"max_versions": 1})
    assert "3 of 3 devices lack the memory to train" in caplog.text
