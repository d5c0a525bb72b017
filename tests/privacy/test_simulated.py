"""Whole private runs on a virtual fleet."""

import json

import numpy as np
import pytest

from fedwatt_coordinator.report.text import print_report
from fedwatt_coordinator.sweep import load_grid, sweep
from fedwatt_coordinator.task import Task, load_task
from fedwatt_coordinator.tuning.tuner import Options, tune
from fedwatt_privacy.accounting import epsilon_for, mu_of
from fedwatt_wire import FedwattError
from fedwatt_wire.privacy import Mechanism
from tests.support.fleet import rows_of
from tests.support.lab import Lab
from tests.support.private_fleet import claimed_variance, moved
from tests.support.samples import blobs

PLAIN_STEP = {"optimizer": "sgd", "lr": 1}


def test_epsilon_is_all_that_a_task_needs(lab, capsys):
    lab.data("train", *blobs(4000, 1))
    report = lab.simulate(privacy={"epsilon": 8}, simulation={"devices": 400}, stop={"max_versions": 30})
    privacy = report["privacy"]
    assert report["metrics"]["accuracy"] > 0.8
    assert (privacy["delta"], privacy["max_participations"], privacy["min_separation"]) == (1e-5, 1, 26)
    keys = "noise_multiplier", "max_versions", "max_participations", "min_separation"
    mechanism = Mechanism(*map(privacy.get, keys), tuple(privacy["theta"]), tuple(privacy["omega"]))
    assert 7.999 < epsilon_for(mu_of(mechanism), 1e-5) <= 8
    assert privacy["epsilon_if_swapped"] == pytest.approx(19.1, abs=0.05)
    print_report(report)
    assert "private for each device at epsilon 8 and delta 1e-05" in " ".join(capsys.readouterr().out.split())
    assert {(row["examples"], row["steps"], row["batched"], row["loss"]) for row in lab.sessions()} == {(0, 0, 0, None)}
    assert {(point["examples"], point["train_loss"]) for point in report["curve"]} == {(0, None)}
    assert not report["interventions"]


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("privacy", [{}, {"noise": "independent"}, {"masking": True}], ids=str)
def test_the_weights_have_the_noise_that_the_report_claims(lab, mlp_bundle, mode, privacy):
    keys = {"local": {"lr": 0, "steps": 1}, "server": PLAIN_STEP | {"mode": mode, "aggregation_goal": 4}}
    keys |= {"privacy": {"epsilon": 3, "clip_norm": 0.5} | privacy, "stop": {"max_versions": 12}}
    claims = lab.simulate(**keys, simulation={"devices": 30, "dropout": 0.3})["privacy"]
    noise = moved(lab.run, mlp_bundle)
    assert bool(claims["theta"]) == ("noise" not in privacy)
    assert claims["noise_std"] == pytest.approx(
        claims["noise_multiplier"] * 0.5 / 4 * (len(claims["keepers"]) or 1) ** 0.5
    )
    assert noise.var() == pytest.approx(claimed_variance(claims, 12), 0.06)
    assert np.mean(noise**4) / noise.var() ** 2 == pytest.approx(3, abs=0.25)
    lab.simulate(**keys, simulation={"devices": 30, "dropout": 0.3})  # with the same seed
    assert abs(np.corrcoef(noise, moved(lab.run, mlp_bundle))[0, 1]) < 0.05


@pytest.mark.parametrize("masking", [False, True])
def test_a_short_round_is_divided_by_the_goal_and_no_update_exceeds_the_norm(lab, mlp_bundle, masking):
    x, y = blobs(1, 1)
    lab.data("train", np.repeat(x, 40, 0), np.repeat(y, 40))  # so that all four updates are the same
    privacy = {"epsilon": 1e9, "clip_norm": 0.02, "devices": 6, "masking": masking}
    keys = {"server": PLAIN_STEP | {"aggregation_goal": 6}, "stop": {"max_versions": 1}, "simulation": {"devices": 4}}
    lab.simulate(privacy=privacy, **keys)
    assert np.linalg.norm(moved(lab.run, mlp_bundle)) == pytest.approx(0.02 * 4 / 6, 1e-3)


def test_a_device_whose_training_diverges_sends_zeros(lab, mlp_bundle, caplog):
    keys = {"server": PLAIN_STEP, "local": {"lr": 1e9}, "simulation": {"devices": 3}}
    report = lab.simulate(privacy={"epsilon": 1e9, "clip_norm": 1}, **keys)
    assert (report["versions"], report["problems"]) == (3, [])
    assert np.linalg.norm(moved(lab.run, mlp_bundle)) < 0.01
    assert caplog.text.count("sending zeros") == 1


def test_the_run_stops_when_the_budget_is_spent(lab):
    privacy = {"epsilon": 2, "max_participations": 2}
    report = lab.simulate(
        privacy=privacy, server={"concurrency": 3}, simulation={"devices": 6}, stop={"max_versions": 50}
    )
    assert (report["stop_reason"], report["versions"]) == ("the privacy budget is spent", 4)


def test_a_fleet_that_is_too_small_is_told_what_it_would_take(lab, caplog):
    privacy = lab.simulate(privacy={"epsilon": 1}, simulation={"devices": 5})["privacy"]
    assert not privacy["is_large_enough"]
    assert "The fleet is too small" in caplog.text
    lab.simulate(privacy={"epsilon": 8, "devices": 10**6}, simulation={"devices": 30})
    assert "It would take an aggregation_goal of about" in caplog.text


def test_devices_that_are_never_all_available_get_a_shorter_separation(lab):
    hours = {"available_hours": 12, "available_from_hour": [0, 12]}
    report = lab.simulate(privacy={"epsilon": 1}, stop={"max_versions": 8}, simulation={"devices": 120} | hours)
    assert (report["privacy"]["min_separation"], report["versions"]) == (4, 8)


@pytest.mark.parametrize("server", [{"mode": "sync"}, {"weighting": "equal"}, {"optimizer": "adam"}], ids=str)
def test_masking_alone_trains_as_without_it_and_prices_the_keepers(tmp_path, awkward_bundle, server):
    lab, simulation = Lab(tmp_path, awkward_bundle.folder), {"devices": 5, "alpha": 1}
    plain, plain_state = lab.simulate(server=server, simulation=simulation), lab.weights()
    masked = lab.simulate(server=server, simulation=simulation, privacy={"masking": True})
    for key, tensor in lab.weights().items():
        assert tensor.numpy() == pytest.approx(plain_state[key].numpy(), abs=2e-4), key
    for key in "examples", "train_loss":
        assert masked["curve"][-1][key] == pytest.approx(plain["curve"][-1][key], 1e-3)
    keepers = rows_of(lab.run, "SELECT * FROM sessions WHERE outcome = 'unmasked'")
    assert masked["privacy"]["keeper_cost"]["energy_j"] == pytest.approx(sum(row["energy_j"] for row in keepers))
    assert (len(keepers), masked["wasted"]["sessions"]) == (2 * 2 * 3, 0)
    assert masked["energy_j"] > plain["energy_j"] + masked["privacy"]["keeper_cost"]["energy_j"]


@pytest.mark.parametrize("lr", [1e-4, 0.3])
def test_masking_alone_stays_precise_whatever_the_size_of_the_updates(lab, mlp_bundle, lr):
    keys = {"local": {"lr": lr}, "simulation": {"devices": 10, "examples_per_device": 20}}
    steps = []
    for privacy in {}, {"privacy": {"masking": True}}:
        lab.simulate(**keys, **privacy, stop={"max_versions": 1})
        first = moved(lab.run, mlp_bundle)
        lab.simulate(**keys, **privacy, stop={"max_versions": 3})
        steps.append(moved(lab.run, mlp_bundle) - first)
    assert np.linalg.norm(steps[1] - steps[0]) < 0.005 * np.linalg.norm(steps[0])


def test_masking_alone_keeps_the_weight_of_a_rare_device_with_far_more_rows(lab, mlp_bundle, caplog):
    sizes = [20] * 17 + [3000, 6000, 20_000]
    lab.data("train", *blobs(sum(sizes), 1), owner=np.repeat(np.arange(len(sizes)), sizes))
    server = {"concurrency": 4, "max_norm_ratio": 0, "max_weight_ratio": 0}
    keys = {"seed": 3, "server": server, "simulation": {"column": "owner"}, "stop": {"max_versions": 6}}
    lab.simulate(**keys)
    plain = moved(lab.run, mlp_bundle)
    assert max(row["examples"] for row in lab.sessions("version > 0")) > 1000
    lab.simulate(**keys, privacy={"masking": True})
    assert np.linalg.norm(moved(lab.run, mlp_bundle) - plain) < 0.01 * np.linalg.norm(plain)
    assert "counted for less" not in caplog.text


def test_a_green_schedule_does_not_leave_a_private_run_waiting(lab):
    hours = [f"2026-01-0{1 + hour // 24}T{hour % 24:02}:00Z,{100 + 10 * (hour % 24)}" for hour in range(96)]
    (lab.folder / "grid.csv").write_text("\n".join(["time,g_per_kwh", *hours]))
    keys = {"schedule": {}, "carbon": {"intensity": "grid.csv"}, "simulation": {"devices": 30}}
    for mode in "sync", "async":
        report = lab.simulate(privacy={"epsilon": 2}, server={"mode": mode}, stop={"max_versions": 20}, **keys)
        assert report["stop_reason"] == "max_versions = 20"


def test_a_separation_that_the_fleet_cannot_keep_up_is_refused(lab):
    with pytest.raises(FedwattError, match="lower it to 6 or less"):
        lab.simulate(privacy={"epsilon": 2, "min_separation": 7}, simulation={"devices": 30}, stop={"max_versions": 20})


def test_the_tuner_keeps_to_what_privacy_fixes(lab):
    keys = {"stop": {"target": 0.5, "max_versions": 6}, "simulation": {"devices": 8}}
    task = lab.task(privacy={"epsilon": 1e4, "masking": True}, **keys)
    tune(task, lab.folder / "tuned.toml", Options(objective="carbon", max_pilots=3, threads=1))
    tuned = load_task(lab.folder / "tuned.toml")
    assert (tuned.stop.max_versions, tuned.compression.upload, tuned.server.concurrency) == (6, "none", None)


def test_buffers_are_refused_unless_they_stay_on_the_devices(tmp_path, awkward_bundle):
    lab, keys = Lab(tmp_path, awkward_bundle.folder), {"privacy": {"epsilon": 5}, "simulation": {"devices": 4}}
    with pytest.raises(FedwattError, match="GroupNorm"):
        lab.simulate(**keys)
    report = lab.simulate(personal={"local": [tensor.name for tensor in awkward_bundle.manifest.buffers]}, **keys)
    assert report["versions"] == 3
    assert not report["personal"]["metrics"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"local": {"epochs": 1}}, "local.epochs .* give local.steps"),
        ({"local": {"steps": "auto"}}, "give a number"),
        ({"local": {"holdout": 0.2}}, "public eval_data"),
        ({"devices": {"a": {"epochs": 2}}}, "devices.a.epochs"),
        ({"personal": {"epochs": 1}}, "personal.steps"),
        ({"server": {"aggregator": "median"}}, "server.aggregator"),
        ({"server": {"weighting": "examples"}}, "depend on the data"),
        ({"server": {"fednova": True}}, "server.fednova"),
        ({"server": {"transforms": "rules.py:Mine"}}, "device_transforms"),
        ({"server": {"mode": "rules.py:Mine"}}, "server.mode"),
        ({"stop": {"target": 0.9}}, "needs eval_data and no personal.local"),
        ({"privacy": {"eps": 2}}, "did you mean 'epsilon'"),
        ({"epsilon": 2}, r"belongs under \[privacy\]"),
        ({"privacy": True}, "must be a table"),
        ({"privacy": {}}, "needs an epsilon"),
        ({"privacy": {"epsilon": 0}}, "privacy.epsilon: must be"),
        ({"privacy": {"masking": True, "delta": 1e-6}}, "delta has no effect"),
        ({"privacy": {"masking": True, "keepers": ["a"]}}, "NAME:KEY"),
        ({"privacy": {"masking": True, "keepers": [f"{name}:{'0' * 64}" for name in "ab"]}}, "key of its own"),
        ({"privacy": {"masking": True}, "compression": {"upload": "int8"}}, "compression.upload"),
    ],
)
def test_what_would_leak_or_cannot_work_is_refused_with_its_fix(keys, words):
    with pytest.raises(FedwattError, match=words):
        Task("bundle", **{"privacy": {"epsilon": 2}} | keys)


def test_stated_server_settings_apply_as_written_and_error_feedback_is_off():
    default = Task("bundle", privacy={"epsilon": 2}, compression={"upload": "int8"})
    assert (default.server.optimizer, default.local.steps, default.compression.keeps_residual) == (
        "momentum",
        10,
        False,
    )
    typed = f" a:{'0' * 64}, b:{'1' * 64} "
    assert len(Task("bundle", privacy={"masking": True, "keepers": typed}).privacy.keepers) == 2
    assert Task("bundle", privacy={"epsilon": 2}, server={"lr": 3}).server.optimizer == "sgd"


def test_a_sweep_gives_accuracy_and_carbon_for_each_epsilon(lab):
    cases = [{}, {"privacy": {"epsilon": 0.5}}, {"privacy": {"epsilon": 500}}]
    task = lab.task(sweep={"cases": cases}, local={"steps": 5}, simulation={"devices": 40}, stop={"max_versions": 8})
    plain, strict, loose = rows = sweep(load_grid(task), lab.folder / "sweep", 1, None)
    assert [row["epsilon"] for row in json.loads(json.dumps(rows))] == [None, 0.5, 500]
    assert strict["quality"] < loose["quality"]
    assert strict["on_front"]  # it is the most private
    assert min(plain["co2e_g"], strict["co2e_g"]) > 0
    assert (lab.folder / "sweep" / "front.png").is_file()
