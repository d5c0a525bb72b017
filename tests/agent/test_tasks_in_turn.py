"""A real worker and its state folder, when sessions of several tasks alternate."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

from fedwatt_agent.cli.commands import main
from fedwatt_agent.data import DataError
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.device.final_model import ModelStore
from fedwatt_agent.device.memory import MemoryLimits
from fedwatt_agent.embedded import EmbeddedAgent
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service import Agent, worker
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.residuals import Residuals
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of
from fedwatt_wire.messages import Compression, LocalConfig, Personalisation
from tests.support.final_models import download, give
from tests.support.samples import blobs
from tests.support.sysfs import lay_out

DATA = {"x": Arrays(blobs(60, 1)), "y": Arrays(blobs(40, 2)), "narrow": Arrays((np.zeros((20, 3)), np.zeros(20)))}
HEAD = Personalisation((4, 5))


class Device:
    """A worker whose cache has the bundle. `loads` counts the trainers that it has opened."""

    def __init__(self, folder, bundle):
        self.folder, self.loads, self._numbers = folder, 0, Counter()
        self._assign, _, cache = download(folder, bundle)
        runtimes, limits = RuntimeSelection(1, "onnx", "cpu"), MemoryLimits(root=folder)
        self._open, runtimes.open = runtimes.open, self._counted_open
        self.worker = worker.Worker("a", DATA, cache, folder, runtimes, 8, {}, limits)

    def _counted_open(self, *given):
        self.loads += 1
        return self._open(*given)

    def run(self, task, dataset="x", **more):
        """Run a task's next session, and return its upload and its score."""
        self._numbers[task] += 1
        names = {"session": f"{task}-{self._numbers[task]}", "residual_of": f"{task}-{self._numbers[task] - 1}"}
        terms = {"run": task, "final": None, "recipe": LocalConfig(8, holdout=0.4)} | names | more
        assign = replace(self._assign, task=task, dataset=dataset, **terms)
        self.worker.screen(assign)
        offer = self.worker.submit(assign, lambda: None).result.result()
        return offer.delta, offer.score


@pytest.fixture
def new_device(tmp_path, mlp_bundle):
    def make(name="state"):
        stack.enter_context(closing((device := Device(tmp_path / name, mlp_bundle)).worker))
        return device

    with ExitStack() as stack:
        yield make


def test_tasks_in_turn_give_what_each_gives_alone_and_load_once(new_device):
    terms, shared = {"compression": Compression("int8"), "personal": HEAD}, new_device()
    tasks = {"a": "x", "b": "y", "c": "x"}
    in_turn = [[shared.run(task, dataset, **terms) for task, dataset in tasks.items()] for _ in range(3)]
    for (task, dataset), results in zip(tasks.items(), zip(*in_turn, strict=True), strict=True):
        alone = new_device(task)
        assert tuple(alone.run(task, dataset, **terms) for _ in range(3)) == results
    assert len({delta for results in in_turn for delta, _ in results}) == 6
    assert shared.loads == 3


def test_a_session_gets_only_the_dataset_that_it_names(new_device):
    device = new_device()
    first = device.run("a")
    with pytest.raises(worker.NoSuchDatasetError, match="no dataset 'default'"):
        device.run("a", "default")
    with pytest.raises(DataError, match="does not fit"):
        device.run("b", "narrow")
    assert device.run("a") == first != device.run("a", "y")


def test_other_tasks_stay_loaded_only_while_they_are_few_and_memory_is_ample(new_device):
    device = new_device()
    for task in "abcdebcde":
        device.run(task)
    assert device.loads == 5
    device.run("a")
    assert device.loads == 6
    lay_out(device.folder, {"proc/meminfo": "MemAvailable: 400000 kB"})
    for task in "aaea":
        device.run(task)
    assert device.loads == 8


def test_a_repeat_of_a_task_takes_the_place_of_its_predecessors_local_tensors(new_device):
    device = new_device()
    device.run("paused", personal=HEAD)
    for run in "monday", "tuesday":
        device.run("nightly", run=run, personal=HEAD)
        device.run("nightly", run=run, personal=HEAD, final=run, only_scores=True)
    assert sorted(path.name.split("-")[0] for path in device.folder.glob("personal/*")) == ["paused", "tuesday"]


def test_a_run_that_starts_again_on_another_dataset_has_none_of_its_local_tensors(new_device):
    device = new_device()
    device.run("a", "x", personal=HEAD)
    assert device.run("a", "y", personal=HEAD) == new_device("fresh").run("a", "y", personal=HEAD)


def test_the_model_of_a_task_does_not_cost_a_served_run_its_local_tensors(new_device):
    device = new_device()
    for task, run in (None, "served"), ("x", "submitted"):  # both models are called "x"
        device.run(task, run=run, personal=HEAD)
        device.run(task, run=run, personal=HEAD, final=run, only_scores=True)
    assert len(list(device.folder.glob("personal/*"))) == 2


def test_each_task_keeps_its_latest_weights(tmp_path):
    cache, contents = Cache(tmp_path), [bytes([number]) * 100 for number in range(3)]
    for task, content in zip("aba", contents, strict=True):
        cache.replace_weights(blob := blob_of(content), task)
        cache.partial_path(blob).write_bytes(content)
        cache.add(blob)
    assert [cache.has(blob_of(content)) for content in contents] == [False, True, True]


def deliver(state, bundle, label, **names):
    """Give a state folder a final model that always predicts `label`."""
    weights = [np.zeros_like(array) for array in bundle.initial_weights()]
    weights[-1][label] = 9
    assign, manifest, cache = download(state, bundle, weights, f"tag{label}")
    ModelStore(state).keep(replace(assign, **names), manifest, cache)


def test_a_device_keeps_a_model_for_each_task_and_predict_chooses(tmp_path, mlp_bundle):
    np.savez(new := tmp_path / "new.npz", x=blobs(1, 0)[0])
    deliver(tmp_path, mlp_bundle, 0, task="Spam", dataset="mail")
    agent = EmbeddedAgent(state=tmp_path)
    assert agent.predict(new)[0]["predicted"] == 0
    deliver(tmp_path, mlp_bundle, 1, task="topics", dataset="mail")
    deliver(tmp_path, mlp_bundle, 2, dataset="photos")
    assert not agent.wait_for_model(0, new=True, task="spam")
    deliver(tmp_path, mlp_bundle, 3, task="Spam", dataset="mail")
    assert agent.wait_for_model(0, new=True, task="spam") and agent.wait_for_model(0, new=True, task="topics")
    assert ModelStore(tmp_path).tags() == ("tag1", "tag2", "tag3")
    assert [agent.predict(new, task=task)[0]["predicted"] for task in ("topics", "Photos", " spam")] == [1, 2, 3]
    for task, words in (None, "Spam or photos or topics"), ("mail", "topics or Spam"), ("../x", "Spam, photos, topics"):
        with pytest.raises(FedwattError, match=words):
            agent.predict(new, task=task)
    ModelStore(tmp_path).index_path("topics").write_text("{")
    result = CliRunner().invoke(main, ["predict", f"--state={tmp_path}", f"--data={new}", "--task=spam", "--json"])
    assert json.loads(result.stdout)[0]["predicted"] == 3
    assert ModelStore(tmp_path).tags() == ("tag2", "tag3")


def test_an_app_that_names_no_dataset_or_task_predicts_with_the_latest_model(tmp_path, mlp_bundle, caplog):
    agent, rows = EmbeddedAgent(state=tmp_path), blobs(1, 0)[0]
    for label, task in enumerate([None, "second", "first", None]):
        deliver(tmp_path, mlp_bundle, label, task=task)
        assert agent.wait_for_model(0, new=True) and agent.predict(rows)[0]["predicted"] == label
    assert "using the latest final model, second; choose with --task default or second" in caplog.text
    ModelStore(tmp_path).index_path("default").write_text("{")
    with pytest.raises(FedwattError, match="choose with --task"):
        agent.predict(rows)


def test_a_further_model_is_refused_if_the_disk_limit_would_cost_an_earlier_one(tmp_path, mlp_bundle):
    deliver(tmp_path, mlp_bundle, 0, task="a")
    (assign, manifest, _), store = download(tmp_path, mlp_bundle), ModelStore(tmp_path)
    two_bytes = sum(blob.size_bytes for blob in set(store.read("a").blobs)) + assign.weights.size_bytes
    store.require_room(replace(assign, task="a"), manifest, 1)
    store.require_room(replace(assign, task="b"), manifest, two_bytes)
    with pytest.raises(FedwattError, match=r"raise --max-disk-mb, or remove one, such as model/model\.a\.json"):
        store.require_room(replace(assign, task="b"), manifest, two_bytes - 1)
    weights = store.path(store.read("a").weights)
    store.index_path("a").unlink()
    deliver(tmp_path, mlp_bundle, 1, task="b")
    assert not weights.exists()


def test_a_state_of_format_3_keeps_its_model_and_its_residual(tmp_path, mlp_bundle):
    def start():
        agent = Agent(EmbeddedAgent(blobs(20, 0), state=tmp_path, sensors=False)._settings)
        agent.stop()
        agent.serve()

    start()
    index = give(tmp_path, mlp_bundle) / "model/model.json"
    old_keys = "tag", "run", "version", "manifest", "weights", "others", "personal"
    index.write_text(json.dumps({key: json.loads(index.read_text())[key] for key in old_keys}))
    shutil.copy(mlp_bundle.folder / "weights.bin", tmp_path / "residual-s-1.bin")
    with closing(sqlite3.connect(tmp_path / "agent.db")) as db:
        db.execute("PRAGMA user_version = 3")
    start()
    residual = Residuals(tmp_path / "cache", None).read("s-1", mlp_bundle.manifest)
    np.testing.assert_equal(list(residual), mlp_bundle.initial_weights())
    deliver(tmp_path, mlp_bundle, 1, task="a")
    assert ModelStore(tmp_path).tags() == ("first", "tag1")
    assert len(EmbeddedAgent(state=tmp_path).predict(blobs(2, 0)[0], task="default")) == 2
