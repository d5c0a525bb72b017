"""The learning-rate schedule, and how the coordinator's parts deal with it and with AdamW."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedwatt_coordinator.algorithms import Context, Update
from fedwatt_coordinator.algorithms.parts import Parts
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.simulation import simulate
from fedwatt_coordinator.simulation.training import Training
from fedwatt_coordinator.task import load_task
from fedwatt_coordinator.task.lr_schedule import lr_factor
from fedwatt_coordinator.task.settings import Task
from fedwatt_coordinator.tuning.tuner import Options, tune
from fedwatt_wire.capabilities import missing
from fedwatt_wire.messages import Compression, LocalConfig
from fedwatt_wire.schema import SchemaError
from tests.support.runs import scalar_manifest


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 1, 4, 11])
def test_it_is_the_schedule_of_transformers_without_the_step_at_a_rate_of_0(schedule, warmup):
    from transformers import get_scheduler

    def theirs(warmup, steps):
        name = "constant_with_warmup" if schedule == "constant" else schedule
        (factor,) = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), warmup, steps).lr_lambdas
        return list(map(factor, range(steps)))

    ours = [lr_factor(LocalConfig(lr_schedule=schedule, warmup_versions=warmup), version, 12) for version in range(12)]
    assert ours == pytest.approx(theirs(warmup + 1, 13)[1:])
    assert ours[warmup:] == pytest.approx(theirs(warmup, 12)[warmup:])


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_no_version_has_a_rate_of_0(schedule):
    local = LocalConfig(lr_schedule=schedule, warmup_versions=2)
    for versions in 3, 10**12:
        assert all(0 < lr_factor(local, version, versions) <= 1 for version in (0, versions - 1, versions + 5))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_every_session_gets_the_plain_rate_of_its_version(lab, monkeypatch, mode):
    leases, session = [], Training.session
    monkeypatch.setattr(Training, "session", lambda self, *args: leases.append(args[0]) or session(self, *args))
    local = {"steps": 2, "lr": 0.3, "lr_schedule": "linear", "warmup_versions": 2}
    keys = {"local": local, "server": {"mode": mode, "concurrency": 3}, "simulation": {"devices": 3}}
    lab.simulate(**keys, stop={"max_versions": 5})
    lab.simulate(**keys, stop={"max_versions": 5}, devices={leases[0].device: {"steps": 3}})
    assert {lease.local.steps for lease in leases} == {2, 3}
    assert {lease.version for lease in leases} >= set(range(4))
    for lease in leases:
        assert lease.local.lr == pytest.approx([0.1, 0.2, 0.3, 0.2, 0.1][lease.version])
        assert lease.local == LocalConfig(steps=lease.local.steps, lr=lease.local.lr)


def test_the_baseline_of_one_device_with_full_batches_is_that_device(lab):
    local = {"optimizer": "adamw", "lr": 0.01, "steps": 3, "batch_size": 1200, "clip_norm": 0.5}
    local |= {"lr_schedule": "cosine", "warmup_versions": 1}
    report = lab.simulate(local=local, simulation={"devices": 1, "centralised": True}, stop={"max_versions": 4})
    losses = [(point["metrics"]["loss"], point["metrics"]["centralised_loss"]) for point in report["curve"]]
    assert losses[-1][0] < 0.8 * losses[0][0]
    np.testing.assert_allclose(*np.transpose(losses), rtol=1e-3)


def test_an_old_agent_can_follow_a_schedule_but_not_adamw_or_clipping(mlp_bundle):
    def lacking(**keys):
        return missing(None, mlp_bundle.manifest, LocalConfig(**keys), Compression(), ())

    assert lacking(lr_schedule="cosine", warmup_versions=3) == []
    assert lacking(optimizer="adamw", clip_norm=1) == ["local.optimizer", "local.clip_norm"]


def test_the_default_rate_suits_the_optimiser():
    rates = [
        Task("b", local=keys).local.lr for keys in ({}, {"optimizer": "AdamW"}, {"optimizer": "adamw", "lr": 0.05})
    ]
    assert rates == [0.05, 0.001, 0.05]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"local": {"optimizer": "adamw", "momentum": 0.9}}, "momentum has no effect"),
        ({"local": {"beta2": 0.999}}, "beta2 has no effect"),
        ({"local": {"optimizer": "adamw", "beta1": 1}}, "from 0 to below 1"),
        ({"local": {"optimizer": "adamw", "eps": 0}}, "local.eps"),
        ({"local": {"optimizer": "adam"}}, "'sgd' or 'adamw'"),
        ({"local": {"clip_norm": 0}}, "above 0"),
        ({"local": {"lr": float("nan")}}, "finite"),
        ({"local": {"warmup_versions": 5}, "stop": {"max_versions": 5}}, "would last the whole run"),
        ({"local": {"optimizer": "adamw", "proximal_mu": 0.1}, "server": {"fednova": True}}, "only under SGD"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(SchemaError, match=message):
        Task("bundle", **keys)


def guard_for(local, model_norm=0.0):
    weights = {"w": np.array(model_norm, np.float32)}
    return Parts(Context(Task("bundle", local=local), scalar_manifest(), 0, weights, online_devices=50)).guards[0]


def test_the_outlier_guard_follows_the_rate():
    """Each version has one update, so the median comes from versions with far lower or higher rates."""
    guard = guard_for({"lr_schedule": "cosine", "warmup_versions": 20})

    def scale(version, excess=1):
        guard.context.version = version
        update = Update("s", f"d{version}", 100, None, norms=(excess * 5 * guard.context.lr_factor(), 0, 0))
        return guard.apply([update])[0].scale

    for name in "abcde":
        guard.apply([Update("s", name, 100, None, norms=(5 * guard.context.lr_factor(), 0, 0))])
    assert [scale(version) for version in (19, *range(60, 90))] == [1] * 31
    assert scale(90, excess=30) < 1


def test_the_first_adamw_update_of_a_small_model_is_no_outlier():
    honest = Update("s", "a", 100, None, steps=20, norms=(20 * 0.1, 0, 0))
    assert guard_for({"optimizer": "adamw", "lr": 0.1}).apply([honest]) == [honest]
    assert guard_for({"optimizer": "adamw", "lr": 0.1}).apply([replace(honest, norms=(50, 0, 0))])[0].scale < 1


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"steps": "auto"}, {"epochs": 1}])
def test_adamw_learns_with_unequal_steps(lab, keys):
    report = lab.simulate(
        local={"optimizer": "adamw", "lr": 0.01, "lr_schedule": "cosine", "warmup_versions": 1} | keys,
        server={"fednova": "epochs" in keys, "concurrency": 4},
        simulation={"devices": 4, "alpha": 1, "speed_spread": 5},
        stop={"max_versions": 8},
    )
    assert report["metrics"]["accuracy"] > 0.95
    assert not report["interventions"]


@pytest.mark.slow
def test_a_tuned_task_has_the_schedule_that_its_pilots_had(lab):
    task = lab.task(
        local={"optimizer": "adamw", "steps": 2, "lr_schedule": "linear"},
        stop={"target": 0.95},
        server={"concurrency": 4},
        simulation={"devices": 4, "gflops": 0.1},
    )
    result = tune(task, lab.folder / "tuned.toml", Options(max_pilots=6, threads=1))
    tuned = load_task(lab.folder / "tuned.toml", simulated=True)
    assert (tuned.local.optimizer, tuned.stop.max_versions) == ("adamw", 100)
    simulate(tuned, lab.folder / "run", 1)
    durations_s = [pilot["duration_s"] for pilot in result["pilots"] if pilot["has_reached"]]
    assert any(summarise(lab.folder / "run")["duration_s"] == pytest.approx(each) for each in durations_s)
