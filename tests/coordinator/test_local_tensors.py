"""Tensors that `personal.local` keeps on the devices."""

import copy
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.engine.events import Aggregate, Lease
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.simulation import spool, trainers
from fedwatt_coordinator.task.personal import Personal, split_of
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from tests.support import models
from tests.support.samples import blobs

HEAD, NORM = ["head.weight", "head.bias"], ["norm.running_mean", "norm.running_var", "norm.num_batches_tracked"]


def local_names(bundle, *patterns):
    return [tensor.name for tensor in split_of(Personal(patterns), bundle.manifest).local_tensors]


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["head"], HEAD),
        (["head."], HEAD),
        (["head.*", "head.bias"], HEAD),
        (["h*d"], HEAD),
        (["norm"], ["norm.weight", "norm.bias", *NORM]),
        (["*.running_*"], NORM[:2]),
        (["*.nor*"], ["norm.weight", "norm.bias", *NORM]),  # as "*.bn*" must cover a ResNet's first layer
        (["second.weight"], ["first.weight"]),  # they are tied
    ],
)
def test_a_pattern_is_a_name_a_module_or_a_glob(awkward_bundle, patterns, names):
    assert local_names(awkward_bundle, *patterns) == names


def test_the_prefix_of_peft_may_be_left_out(mlp_bundle):
    wrapped = [replace(t, name=f"base_model.model.{t.name}", keys=()) for t in mlp_bundle.manifest.parameters]
    manifest = replace(mlp_bundle.manifest, parameters=tuple(wrapped))
    for pattern in "4", "base_model.model.4":
        assert split_of(Personal(pattern), manifest).local == {4, 5}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("haed", "'haed' names no parameter or buffer of the model; the nearest names are head,"),
        ("hea", "the nearest names are head,"),
        ("running_var", "the nearest names are norm.running_var,"),
        ("frozen", "only frozen tensors"),
        ("*", "devices would share nothing"),
    ],
)
def test_a_useless_pattern_is_refused_before_anything_is_written(awkward_bundle, tmp_path, pattern, message):
    with pytest.raises(FedwattError, match=message):
        ServedRun(Task(awkward_bundle.folder, personal={"local": ["head", pattern]}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_devices_score_by_default_and_only_they_can_measure_a_target():
    assert Task("b", personal={"local": "head"}, stop={"target": 0.9}).local.holdout == 0.2
    assert Task("b", personal={"local": "head"}, local={"holdout": 0}).local.holdout == 0
    assert Task("b", "test.npz", personal={"epochs": 1}).eval_data
    with pytest.raises(FedwattError, match="only the devices can measure"):
        Task("b", "test.npz", personal={"local": "head"}, local={"holdout": 0}, stop={"target": 0.9})


@pytest.mark.parametrize("stop", [{"target": 0.8}, {"max_hours": 2e-4}])
def test_eval_data_adds_the_global_models_scores_and_decides_nothing(lab, stop):
    keys = {"personal": {"local": "4"}, "simulation": {"devices": 3, "centralised": True}, "stop": stop}
    report = lab.simulate(**keys, metrics=["auc"])
    (model := models.mlp()[0]).load_state_dict(lab.weights())
    x, y = map(torch.tensor, blobs(200, 2))
    last = report["curve"][-1]["metrics"]
    assert last["global_loss"] == pytest.approx(torch.nn.functional.cross_entropy(model(x), y).item(), abs=1e-5)
    assert {"global_auc", "centralised_loss"} < last.keys()
    without = lab.simulate(**keys | {"eval_data": None, "simulation": {"devices": 3}})
    assert without["metrics"].items() < report["metrics"].items()
    for key in "stop_reason", "versions", "metrics_version", "personal":
        assert report[key] == without[key]
    with pytest.raises(FedwattError, match="give no auc"):
        lab.simulate(personal={"local": "4"}, stop={"metric": "auc", "target": 0.9})


def test_a_local_head_and_fedbn_equal_pytorch(lab, awkward_bundle):
    lab.bundle, shards = awkward_bundle.folder, [blobs(30, 1), blobs(70, 2)]
    for name, shard in zip("ab", shards, strict=True):
        lab.data(name, *shard)
    local, simulation = {"batch_size": 99, "steps": 3, "lr": 0.1, "holdout": 0}, {"data": ["a.npz", "b.npz"]}
    lab.simulate(eval_data=None, personal={"local": ["head", "norm"]}, local=local, simulation=simulation)

    expected = copy.deepcopy(models.awkward()[0].state_dict())
    shared = [key for key in expected if key.startswith(("first", "second"))]
    devices = [models.awkward()[0] for _ in shards]
    for _ in range(3):
        for model, (x, y) in zip(devices, shards, strict=True):
            model.load_state_dict({key: expected[key] for key in shared}, strict=False)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(3):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
                optimizer.step()
        expected |= {key: 0.3 * devices[0].state_dict()[key] + 0.7 * devices[1].state_dict()[key] for key in shared}
    torch.testing.assert_close(lab.weights(), expected, rtol=0, atol=1e-5)
    sent = [tensor for tensor in awkward_bundle.manifest.weights if not tensor.name.startswith(("head", "norm"))]
    shared_bytes = sum(tensor.size_bytes for tensor in sent)
    assert {row["upload_bytes"] for row in lab.sessions("outcome = 'accepted'")} == {shared_bytes}


def test_the_result_is_the_same_with_local_tensors_on_disk_and_with_threads(lab, awkward_bundle, monkeypatch):
    lab.bundle = awkward_bundle.folder
    keys = {"eval_data": None, "personal": {"local": "head"}, "simulation": {"devices": 8}, "stop": {"max_versions": 6}}
    keys |= {"server": {"mode": "async", "concurrency": 4, "optimizer": "adam"}, "compression": {"upload": "int8"}}
    first = lab.simulate(**keys)
    monkeypatch.setattr(trainers, "MIN_THREADED_OPERATIONS", 0)
    monkeypatch.setattr(spool, "MAX_IN_MEMORY_BYTES", 600)  # two devices' heads
    assert lab.simulate(threads=3, **keys) == first


def test_a_resumed_run_keeps_the_same_tensors_local(mlp_bundle, tmp_path):
    task = Task(mlp_bundle.folder, personal={"local": "4"})
    with closing(ServedRun(task, tmp_path)) as run:
        assert list(run.parts.context.weights) == ["0.weight", "0.bias", "2.weight", "2.bias"]
        run.db.add_session(Lease("s", "a", 0, 0, 0, 1), 0)
        np.ones(sum(tensor.size for tensor in run.split.shared.weights), "<f4").tofile(run.folder.spool("s"))
        run.aggregate(Aggregate((Update("s", "a", 1, 0.5),)), run.read_spooled, ())
    for personal in None, {"epochs": 1}, {"local": "4.bias"}:
        with pytest.raises(FedwattError, match=r"personal\.local changed"):
            ServedRun(replace(task, personal=personal), tmp_path)
    with closing(ServedRun(replace(task, personal={"local": "4", "epochs": 2}), tmp_path)) as run:
        changes = [new - old for new, old in zip(run.model.weights, mlp_bundle.initial_weights(), strict=True)]
        assert [round(float(change.mean()), 5) for change in changes] == [1, 1, 1, 1, 0, 0]
