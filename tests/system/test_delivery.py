"""Devices get the final model over a real broker, and use it."""

import json
import signal
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

from fedwatt_agent.embedded import EmbeddedAgent
from tests.support.brokers import Mosquitto, free_port
from tests.support.fleet import Fleet, command
from tests.support.puppet import DEVICE
from tests.support.samples import blobs
from tests.support.waiting import until

X, Y = blobs(100, 0)
BUDGET_G, SESSION_G = 1000, 165  # each session but the first costs a little less
ONE_VERSION = {"server": {"concurrency": 1}, "stop": {"max_versions": 1}}


def embed(fleet, name, data=(X, Y), **options):
    return EmbeddedAgent(data, name=name, broker=fleet.url, state=fleet.folder / name, threads=1, **options)


def deliveries(fleet):
    return fleet.rows("SELECT * FROM sessions WHERE session LIKE '%-final-%' ORDER BY device")


def online(fleet):
    return {row["device"] for row in fleet.rows("SELECT * FROM devices WHERE state != 'offline'")}


def assert_is_the_final_model(rows, fleet):
    (logits,) = onnxruntime.InferenceSession(fleet.run / "model.onnx").run(None, {"x": X})
    assert [row["predicted"] for row in rows] == logits.argmax(1).tolist()
    best = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    np.testing.assert_allclose([row["probability"] for row in rows], best, atol=2e-6)


def test_every_device_online_gets_it_and_a_late_one_when_the_run_is_served_again(fleet, monkeypatch):
    monkeypatch.setattr("fedwatt_agent.eligibility.readings.is_metered", lambda *_: True)
    monkeypatch.setattr("fedwatt_agent.eligibility.readings.is_screen_on", lambda *_: True)
    fleet.task(compression={"download": "int8"}, **ONE_VERSION)
    serving = fleet.serve()
    with embed(fleet, "busy", require="idle") as busy, embed(fleet, "metered", require="idle,unmetered") as metered:
        until(lambda: online(fleet) == {"busy", "metered"})
        with embed(fleet, "worker") as worker:
            assert worker.wait_for_model(60)
            serving.ends()
            assert_is_the_final_model(worker.predict(X), fleet)
        assert_is_the_final_model(busy.predict(X), fleet)
        assert not metered.wait_for_model(0)
        rows = deliveries(fleet)
        assert [(row["device"], row["outcome"], row["imputed"]) for row in rows] == [
            ("busy", "delivered", 0),
            ("worker", "delivered", 0),
        ]
        assert rows[0]["download_bytes"] > rows[1]["download_bytes"] > 0
        before = fleet.report()
        assert before["delivery"]["energy_j"] == pytest.approx(sum(row["energy_j"] for row in rows))

        with embed(fleet, "late", (X[:, :3], Y)), embed(fleet, "worker"):  # its data does not even fit
            fleet.serve().ends()
            np.savez(fleet.folder / "new.npz", x=X)
            result = command(
                "fedwatt-agent", "predict", "--state", "late", "--data", "new.npz", "--json", cwd=fleet.folder
            )
    assert_is_the_final_model(json.loads(result.stdout), fleet)
    assert [row["device"] for row in deliveries(fleet)] == ["busy", "late", "worker"]
    after = fleet.report()
    assert (after["duration_s"], after["curve"][-1]["sha256"]) == (before["duration_s"], before["curve"][-1]["sha256"])
    assert after["energy_j"] > before["energy_j"]


def test_training_leaves_room_in_the_co2e_budget_for_the_delivery(fleet, monkeypatch):
    monkeypatch.setattr("fedwatt_agent.eligibility.readings.is_screen_on", lambda *_: True)
    # Bytes are made so costly that time, which varies with the machine's load, does not matter.
    carbon, server = {"network_nj_per_bit": 1e9, "server_core_w": 0}, {"concurrency": 1}
    fleet.task(carbon=carbon, server=server, stop={"max_versions": 1000, "max_co2e_g": BUDGET_G})
    serving = fleet.serve()
    with embed(fleet, "busy", require="idle"):
        until(lambda: online(fleet) == {"busy"})
        with embed(fleet, "worker"):
            serving.ends()
    report = fleet.report()
    assert report["stop_reason"].startswith("max_co2e_g")
    assert [(row["device"], row["outcome"]) for row in deliveries(fleet)] == [
        ("busy", "delivered"),
        ("worker", "delivered"),
    ]
    assert report["co2e_g"]["total"] - report["delivery"]["co2e_g"] < BUDGET_G
    assert report["co2e_g"]["total"] == pytest.approx(BUDGET_G, abs=SESSION_G)


def test_fine_tuning_that_the_budget_has_no_room_for_is_left_out(fleet):
    def serve(epochs, **stop):
        keys = {"server": {"concurrency": 1, "session_timeout_s": 1e9}, "local": {"holdout": 0.2}}
        fleet.task(personal={"epochs": epochs}, stop={"max_versions": 2, **stop}, **keys)
        (serving := fleet.serve()).ends()
        return serving.output

    with embed(fleet, "worker") as worker:
        for _ in range(2):  # the second time, the estimate comes from the ledger
            assert "no room for the personal models of 1 devices" in serve(10**10, max_co2e_g=1)
        assert_is_the_final_model(worker.predict(X), fleet)
        assert "no room" not in serve(2, max_co2e_g=1)
    assert [row["steps"] > 0 for row in deliveries(fleet)] == [False, True]


@pytest.mark.skipif(not Mosquitto.program(), reason="mosquitto is not installed")
def test_serving_again_on_the_fleets_own_broker_waits_for_a_known_device(tmp_path, mlp_bundle):
    with closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet:
        fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())
        fleet.operate("enroll", "a")
        fleet.data("a", X, Y)
        fleet.task(server={"concurrency": 1}, stop={"max_versions": 1, "deliver": False})
        serving = fleet.serve()
        until(lambda: fleet.rows("SELECT * FROM versions"))
        fleet.agent("a")
        serving.ends()
        fleet.task(**ONE_VERSION)
        fleet.serve().ends()
        assert [(row["device"], row["outcome"]) for row in deliveries(fleet)] == [("a", "delivered")]


def test_a_device_that_hangs_or_is_too_old_does_not_keep_the_coordinator(fleet):
    fleet.data("hung", X, Y)
    fleet.task(**ONE_VERSION)
    serving, hung = fleet.serve(), fleet.agent("hung", "--min-rows", 1000, "--available", "00:00-00:01")
    old = fleet.puppet("old")
    assign = old.expect("assign")
    until(lambda: "hung" in online(fleet))
    hung.send_signal(signal.SIGSTOP)
    old.upload(assign, bytes(assign["weights"]["size_bytes"]))
    serving.ends()
    assert [(row["device"], row["outcome"]) for row in deliveries(fleet)] == [("hung", "timed_out")]


def test_a_device_that_restarts_as_the_run_ends_still_gets_it(fleet):
    fleet.task(**ONE_VERSION)
    fleet.serve()
    trainer = fleet.puppet("trainer")
    assign = trainer.expect("assign")
    page = fleet.puppet("page", instance="first", capabilities=["final_model"])
    until(lambda: "page" in online(fleet))
    page.more["instance"] = "second"
    page.hello()
    until(lambda: "page" not in online(fleet))
    trainer.upload(assign, bytes(assign["weights"]["size_bytes"]))
    trainer.log(assign)
    delivery = page.expect("assign")
    assert (delivery["instance"], delivery["version"]) == ("second", 1)
    assert delivery["final"]


def test_ctrl_c_breaks_off_a_delivery_and_leaves_a_finished_run(fleet):
    fleet.task(**ONE_VERSION)
    serving, puppet = fleet.serve(), fleet.puppet("slow")
    assign = puppet.expect("assign")
    puppet.send("hello", {"device": DEVICE, "run": puppet.run, "capabilities": ["runtime.onnx", "final_model"]})
    puppet.upload(assign, bytes(assign["weights"]["size_bytes"]))
    until(lambda: puppet.expect("assign").get("final"))
    serving.send_signal(signal.SIGINT)
    serving.ends()
    assert [row["outcome"] for row in deliveries(fleet)] == ["interrupted"]
    assert fleet.report()["stop_reason"]
