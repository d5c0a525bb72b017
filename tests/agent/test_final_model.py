"""The final model on a device: how it is received and kept, and `predict`."""

import csv
import io
import json
import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from click.testing import CliRunner

from fedwatt_agent import session
from fedwatt_agent.cli.commands import main
from fedwatt_agent.device import final_model
from fedwatt_agent.device.final_model import ModelStore
from fedwatt_agent.device.state import State
from fedwatt_agent.embedded import EmbeddedAgent
from fedwatt_agent.prediction.decoding import Decoder
from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_agent.service.cache import Cache
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.messages import Blob, Hello, Log, Usage
from fedwatt_wire.prediction import Prediction
from fedwatt_wire.schema import to_json
from tests.support.final_models import download, give
from tests.support.samples import DEVICE, assign, blobs

X, Y = blobs(300, 0)
DELIVERY = replace(assign(lease_s=10), final="tag")


def favouring(bundle, label):
    """Return weights that give `label` a probability of e^2 / (e^2 + 3), whatever the row."""
    weights = [np.zeros_like(array) for array in bundle.initial_weights()]
    weights[-1][label] = 2
    return weights


def labels_from(state):
    return {row["predicted"] for row in EmbeddedAgent(state=state).predict(X)}


@pytest.fixture
def predict(monkeypatch):
    monkeypatch.setattr("fedwatt_common.logs.to_stderr", lambda: None)
    return lambda *arguments: CliRunner().invoke(main, ["predict", *map(str, arguments)])


def test_every_form_of_the_same_rows_gives_the_same_predictions(tmp_path, mlp_bundle, predict):
    agent = EmbeddedAgent(state=give(tmp_path, mlp_bundle))
    np.savez(tmp_path / "bare.npz", x=X)
    np.savez(tmp_path / "stray.npz", X=X.astype(float), y=np.full(7, 99))
    expected = agent.predict(X)
    assert len(expected) == 300
    assert len({row["probability"] for row in expected}) > 200
    for data in X.tolist(), (X,), (X, Y), {"x": X}, tmp_path / "bare.npz", str(tmp_path / "stray.npz"):
        assert agent.predict(data) == expected
    assert agent.predict(X[:1]) == [pytest.approx(expected[0], abs=1e-5)]
    with closing(State(tmp_path)):  # as while an agent runs
        printed = predict("--state", tmp_path, "--data", tmp_path / "bare.npz", "--json").stdout
    assert json.loads(printed) == expected
    with pytest.raises(FedwattError, match="shape"):
        agent.predict(X[:, 1:])


def test_csv_keeps_a_class_name_from_running_as_a_formula(tmp_path, mlp_bundle, predict, monkeypatch):
    shutil.copytree(mlp_bundle.folder, tmp_path / "named")
    manifest = replace(mlp_bundle.manifest, class_names=("a", "=1+1", "c", "d"))
    (tmp_path / "named/manifest.json").write_text(to_json(manifest))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (tmp_path / "fedwatt/default").mkdir(parents=True)
    give(tmp_path / "fedwatt/default/phone", Bundle.open(tmp_path / "named"), favouring(mlp_bundle, 1))
    np.savez(tmp_path / "new.npz", x=X[:1])
    rows = list(csv.reader(io.StringIO(predict("--data", tmp_path / "new.npz").stdout)))
    assert rows == [["predicted", "probability"], ["'=1+1", "0.711235"]]


def test_a_missing_or_damaged_model_is_explained(tmp_path, mlp_bundle, predict):
    np.savez(data := tmp_path / "new.npz", x=X)
    assert "no final model has come yet" in predict("--state", tmp_path, "--data", data).stderr
    assert not EmbeddedAgent(state=tmp_path).wait_for_model()
    store = ModelStore(give(tmp_path, mlp_bundle))
    store.path(store.read().weights).write_bytes(b"cut")
    assert "missing or damaged" in predict("--state", tmp_path, "--data", data).stderr
    assert store.tags() == (), "so that it is sent again"
    assert labels_from(give(tmp_path, mlp_bundle, favouring(mlp_bundle, 2))) == {2}


def test_a_model_is_replaced_only_by_a_whole_one(tmp_path, mlp_bundle, monkeypatch):
    agent = EmbeddedAgent(state=give(tmp_path, mlp_bundle, favouring(mlp_bundle, 1)))
    files = sorted((tmp_path / "model").iterdir())
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(final_model, "write_atomically", lambda *_: (_ for _ in ()).throw(OSError("full")))
        give(tmp_path, mlp_bundle, favouring(mlp_bundle, 2), "second")
    assert sorted((tmp_path / "model").iterdir()) == files
    assert agent.predict(X[:1])[0]["predicted"] == 1
    assert agent.wait_for_model(0) and not agent.wait_for_model(0, new=True)
    give(tmp_path, mlp_bundle, favouring(mlp_bundle, 2), "second")
    assert agent.wait_for_model(0, new=True)
    assert agent.predict(X[:1])[0]["predicted"] == 2
    assert len(list((tmp_path / "model").iterdir())) == len(files)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_the_next_task_does_not_take_the_model_away(tmp_path, mlp_bundle, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.delattr(os, "link")
    delivery, manifest, cache = download(tmp_path, mlp_bundle, favouring(mlp_bundle, 3))
    cache.replace_weights(delivery.weights)
    ModelStore(tmp_path).keep(delivery, manifest, cache)
    cache.replace_weights(replace(delivery.weights, sha256="0" * 64))  # which overwrites the old ones in place
    try:
        Cache(tmp_path / "cache", max_disk_mb=1).make_room([Blob("1" * 64, 10**6)], 0)
        assert not cache.path(delivery.manifest).exists()
    except UnusableError as error:
        assert not has_hard_links and "for final models" in str(error)
    assert labels_from(tmp_path) == {3}


def test_a_state_of_format_1_is_migrated_with_all_that_it_holds(tmp_path):
    log = Log("run", "s-1", DEVICE, Usage(steps=3), "failed")
    with closing(sqlite3.connect(tmp_path / "agent.db")) as db, db:
        db.execute("CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL)")
        db.execute("CREATE TABLE logs (session TEXT PRIMARY KEY, log TEXT NOT NULL)")
        db.execute("INSERT INTO facts VALUES ('name', 'old')")
        db.execute("INSERT INTO logs VALUES ('s-1', ?)", (to_json(log),))
        db.execute("PRAGMA user_version = 1")
    with closing(State(tmp_path)) as state:
        assert (state.recall("name"), state.logs()) == ("old", [log])
    with closing(sqlite3.connect(tmp_path / "agent.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (4,)


def test_a_delivery_ignores_every_condition_but_a_metered_network():
    logic = session.SessionLogic(DEVICE, [], Random(0))
    logic.handle(session.Availability("on battery"), 0)
    assert session.Download(DELIVERY) in logic.handle(DELIVERY, 0)
    assert not any(isinstance(action, session.Halt) for action in logic.handle(session.Availability("too warm"), 1))
    halt, *_ = logic.handle(session.Availability("too warm", is_metered=True), 2)
    assert (halt.log.outcome, halt.log.detail) == ("dropped", "on a metered network")


def test_a_delivery_lasts_while_it_makes_progress_and_shows_that_it_is_alive():
    logic, actions = session.SessionLogic(DEVICE, [], Random(0)), []
    logic.handle(session.Online(), 0)
    logic.handle(DELIVERY, 0)
    for now_s in range(1, 41):
        logic.handle(session.Metered(Usage(download_bytes=min(now_s, 30))), now_s)
        actions += [(now_s, action) for action in logic.handle(session.Tick(), now_s)]
    assert [now_s for now_s, action in actions if isinstance(action, session.Halt)] == [40]
    hellos_s = [now_s for now_s, action in actions if isinstance(getattr(action, "message", None), Hello)]
    assert np.diff([0, *hellos_s]).max() <= 3


@pytest.mark.parametrize(
    ("how", "names", "output", "predicted", "probability"),
    [
        (Prediction("classes", class_axis=1, lowest=1), (), [0, np.log(3), -np.inf], 2, 0.75),
        (
            Prediction("classes", class_axis=1, probabilities=True),
            "ab",
            [[0.9, 0.2], [0.1, 0.8]],
            ["a", "b"],
            [0.9, 0.8],
        ),
        (Prediction("yes_no", lowest=-1), (), [-np.log(3)], -1, 0.75),
        (Prediction("yes_no", probabilities=True), ("no", "yes"), 0.6, "yes", 0.6),
        (Prediction("yes_no", probabilities=True), "abc", [0.9, 0.1, 0.7], ["a", "c"], [0.9, 0.7]),
        (Prediction("yes_no", per_token=True), (), [np.log(3), -np.log(3), 9], [1, 0], [0.75, 0.75]),
        (Prediction("next_token", class_axis=2, per_token=True), (), [[9, 0], [0, np.log(3)], [9, 0]], 1, 0.75),
        (Prediction("values"), (), [2.5], 2.5, None),
    ],
)
def test_each_kind_of_output_is_read(mlp_bundle, how, names, output, predicted, probability):
    decoder = Decoder(replace(mlp_bundle.manifest, prediction=how, class_names=tuple(names)))
    rows = decoder.rows([np.array([output], np.float32)], 1, lengths=np.array([2]))
    assert rows == [{"predicted": predicted, "probability": probability}]
