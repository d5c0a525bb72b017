"""An agent reads its limits, fits its sessions into them, and gives its memory back."""

import math
import re
import shutil
import weakref
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fedwatt_agent.bench import bench
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.device.memory import MemoryLimits, Room
from fedwatt_agent.runtimes import known_answer, onnx
from fedwatt_agent.runtimes.errors import OutOfMemoryError
from fedwatt_agent.runtimes.noise import DeferredNoise, draw, draw_deferred
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.worker import Worker
from fedwatt_agent.training.accumulation import MicroBatchTrainer, UnevenSharesError
from fedwatt_agent.training.step_memory import StepMemory, TooLittleMemoryError
from fedwatt_wire.compression import decode
from fedwatt_wire.files import blob_of
from fedwatt_wire.manifest import WEIGHTS_FILE, Noise, PerBatch
from fedwatt_wire.messages import Assign, LocalConfig, Personalisation
from fedwatt_wire.schema import as_text, to_json
from tests.support.samples import blobs
from tests.support.sysfs import lay_out

MB = 10**6
STATUS = {"proc/meminfo": "MemFree: 10 kB\nMemAvailable: 1000000 kB", "proc/self/status": "VmRSS:\t  50000 kB"}
VERSION_2 = {
    "proc/self/cgroup": "0::/system.slice/agent.service",
    "sys/fs/cgroup/system.slice/agent.service/memory.max": "max",
    "sys/fs/cgroup/system.slice/memory.max": 600 * MB,
    "sys/fs/cgroup/system.slice/memory.current": 500 * MB,
    "sys/fs/cgroup/system.slice/memory.stat": f"anon 1\ninactive_file {200 * MB}\nactive_file {50 * MB}",
}
VERSION_1_CONTAINER = {
    "proc/self/cgroup": "5:cpu:/docker/1f\n4:memory:/docker/1f\n0::/",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 300 * MB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 100 * MB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {30 * MB}",
}


@pytest.mark.parametrize(
    ("files", "settings", "size_bytes", "limit"),
    [
        ({}, {}, math.inf, "free memory"),
        (STATUS, {}, 1034 * MB, "free memory"),
        (STATUS | VERSION_2, {}, 360 * MB, "container or service"),
        (STATUS | VERSION_2 | {"sys/fs/cgroup/system.slice/memory.high": 400 * MB}, {}, 160 * MB, "service"),
        (STATUS | VERSION_1_CONTAINER, {}, 240 * MB, "container or service"),
        (STATUS, {"max_mb": 200}, 158.8 * MB, "--max-memory-mb"),
        (STATUS, {"max_mb": 200, "is_embedded": True}, 200 * MB, "--max-memory-mb"),
        (STATUS, {"max_mb": 20}, 0, "--max-memory-mb"),
    ],
)
def test_the_tightest_limit_decides(tmp_path, files, settings, size_bytes, limit):
    room = MemoryLimits(root=lay_out(tmp_path, files), **settings).room(held_bytes=10 * MB)
    assert room.size_bytes == size_bytes
    assert limit in room.limit


def test_deferred_noise_has_the_same_values_and_leaves_the_generator_alike():
    noise = [Noise("uniform", 1, 0), Noise("uniform", 0, 30_001), Noise("normal", 3, 0), Noise("uniform", 0, 3)]
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    deferred, drawn = draw_deferred(noise, 3, ours), draw(noise, 3, theirs)
    assert isinstance(deferred[1], DeferredNoise)
    for values, expected in zip(deferred, drawn, strict=True):
        for start, stop in (0, len(expected)), (len(expected) // 3, len(expected) // 2):
            np.testing.assert_array_equal(values[start:stop], expected[start:stop], strict=True)
    assert ours.bit_generator.state == theirs.bit_generator.state


def costly(manifest, **changes):
    """Return the manifest of a model that is said to need 10 MB for each row, and to score in 2 MB for each."""
    needs = {"train_bytes": dict.fromkeys(("sgd", "momentum"), PerBatch(0, 8 * MB)), "eval_bytes": PerBatch(0, 2 * MB)}
    return replace(manifest, **needs | changes)


class Device:
    """A worker whose free memory a test sets. `steps` has the rows of each run of the graph, and `checks` the tests."""

    def __init__(self, folder, bundle, monkeypatch):
        self.folder, self.bundle, self.cache = folder, bundle, Cache(folder / "cache")
        for name, blob in bundle.manifest.files.items():
            shutil.copy(bundle.folder / name, self.cache.path(blob))
        self.steps, self.checks, self.trainers, self.fails_above = [], [], weakref.WeakSet(), math.inf
        real_step, real_solve = onnx.OnnxTrainer.step, known_answer.solve

        def step(trainer, batch, is_last=False):
            if len(batch[0]) > self.fails_above:
                raise OutOfMemoryError
            self.steps.append(len(batch[0]))
            self.trainers.add(trainer)
            return real_step(trainer, batch, is_last)

        monkeypatch.setattr(onnx.OnnxTrainer, "step", step)
        monkeypatch.setattr(known_answer, "solve", lambda *given: self.checks.append(1) or real_solve(*given))
        runtimes, limits = RuntimeSelection(1, "onnx", "cpu"), MemoryLimits(root=folder)
        self.worker = Worker("a", Arrays(blobs(100, 0)), self.cache, folder, runtimes, 8, {}, limits)

    def has_free(self, free_mb):
        lay_out(self.folder, {"proc/meminfo": f"MemAvailable: {free_mb * MB // 1024} kB"})

    def assign(self, local, changes=None, **terms):
        manifest = to_json(costly(self.bundle.manifest, **changes or {})).encode()
        self.cache.path(blob_of(manifest)).write_bytes(manifest)
        return Assign("run", "s", 0, blob_of(manifest), self.bundle.manifest.files[WEIGHTS_FILE], local, 7, 60, **terms)

    def run(self, assign):
        self.steps.clear()
        self.worker.screen(assign)
        return self.worker.submit(assign, lambda: None).result.result()

    def delta(self):
        return np.concatenate([*map(np.ravel, decode(self.bundle.manifest, "none", self.worker.delta_path.open("rb")))])


@pytest.fixture
def device(tmp_path, mlp_bundle, monkeypatch):
    made = Device(tmp_path, mlp_bundle, monkeypatch)
    with closing(made.worker):
        yield made


UNSPLIT = {"accumulation": None}


def test_a_step_that_does_not_fit_is_split_with_the_same_result(device):
    assign = device.assign(LocalConfig(momentum=0.9, holdout=0.2))
    device.has_free(85)
    split, split_delta = device.run(assign), device.delta()
    assert max(device.steps) == 2  # also in the known-answer check, which has 4 rows
    device.has_free(1000)
    whole = device.run(assign)
    assert device.steps == [32, 32, 16]
    assert (split.steps, split.examples, split.score.correct) == (whole.steps, whole.examples, whole.score.correct)
    assert (split.loss, split.score.loss) == pytest.approx((whole.loss, whole.score.loss), rel=1e-5)
    np.testing.assert_allclose(split_delta, device.delta(), atol=1e-6)


def test_a_declined_session_names_a_batch_size_that_fits_and_is_not_fetched_again(device):
    device.has_free(200)
    assign = device.assign(LocalConfig(), UNSPLIT)
    with pytest.raises(TooLittleMemoryError, match=r"32 rows .* 200 MB .* local\.batch_size to 14 or less") as first:
        device.run(assign)
    assert (device.steps, device.checks) == ([], [])
    device.has_free(210)
    with pytest.raises(TooLittleMemoryError, match=re.escape(str(first.value))):
        device.worker.screen(replace(assign, recipe=LocalConfig(lr=0.01)))
    device.has_free(200)
    assert device.run(device.assign(LocalConfig(14), UNSPLIT)).examples == 100
    device.has_free(400)
    assert device.run(assign).steps == 4


def test_a_model_that_cannot_fit_is_declined_before_its_download(device):
    device.has_free(55)
    with pytest.raises(TooLittleMemoryError, match="no batch size would fit"):
        device.worker.screen(device.assign(LocalConfig()))


def test_a_batch_that_the_data_cannot_fill_needs_only_its_rows(device):
    device.has_free(1100)
    assert device.run(device.assign(LocalConfig(4096), UNSPLIT)).steps == 1


def test_a_failed_allocation_ends_in_micro_batches_or_a_declined_session(device):
    assign = device.assign(LocalConfig())
    device.run(assign)
    expected, device.fails_above = device.delta(), 12
    device.run(assign)
    np.testing.assert_allclose(device.delta(), expected, atol=1e-6)
    assert max(device.steps) <= 12
    with pytest.raises(TooLittleMemoryError, match=r"failed allocation.*batch_size to"):
        device.run(device.assign(LocalConfig(), UNSPLIT))
    device.fails_above = 0
    with pytest.raises(TooLittleMemoryError, match="no batch size"):
        device.run(assign)


def test_a_batch_that_cannot_be_split_is_declined(device, monkeypatch):
    def refuse(*_):
        raise UnevenSharesError

    monkeypatch.setattr(MicroBatchTrainer, "_shares", refuse)
    device.has_free(200)
    with pytest.raises(TooLittleMemoryError, match="batch_size to 14"):
        device.run(device.assign(LocalConfig()))


def test_a_device_without_the_memory_to_fine_tune_still_keeps_the_final_model(device, caplog):
    local = LocalConfig(holdout=0.2)
    personal = Personalisation(fine_tuning=local, uses_data=True)
    device.has_free(200)
    scores = device.run(device.assign(local, UNSPLIT, final="tag", only_scores=True, personal=personal)).personal
    assert (scores.lacks_memory, scores.undone, scores.fine_tuned, scores.as_received.count) == (True, None, None, 20)
    assert device.worker.models.tags() == ("tag",)
    assert "batch_size to 14" in caplog.text


def test_unloading_frees_the_trainer_and_the_check_is_not_repeated(device):
    assign = device.assign(LocalConfig())
    first = device.run(assign)
    (trainer,) = map(weakref.ref, device.trainers)
    assert device.run(assign) == first
    assert list(device.trainers) == [trainer()]
    device.worker.unload()
    assert device.run(assign) == first
    assert (trainer(), len(device.checks)) == (None, 1)


def test_sequences_are_planned_by_their_real_length_which_the_coordinator_does_not_learn(mlp_bundle):
    needs = PerBatch(0, 80 * MB, ((2, 0, MB), (20, 0, 80 * MB)))
    inputs = (replace(mlp_bundle.manifest.inputs[0], padding=0),)
    manifest = costly(mlp_bundle.manifest, inputs=inputs, train_bytes={"sgd": needs})
    memory, room = StepMemory(manifest, manifest, LocalConfig(), "onnx"), Room(500 * MB, "its container or service")
    assert memory.plan(room, 100, lambda: 3).micro_rows is None
    plan = memory.plan(room, 100, lambda: 20)
    assert (plan.micro_rows, plan.most_rows(3)) == (2, 32)
    messages = set()
    for longest in 15, 20:
        with pytest.raises(TooLittleMemoryError, match=r"20 tokens.*batch_size to 4 .*--max-length") as caught:
            replace(memory, may_split=False).plan(room, 100, lambda longest=longest: longest)
        messages |= {str(caught.value), as_text(str(caught.value))}
    assert len(messages) == 1


def test_executorch_needs_the_memory_of_its_largest_batch(mlp_bundle):
    files = mlp_bundle.manifest.files | {"train_sgd.pte": blob_of(b"")}
    manifest = costly(mlp_bundle.manifest, files=files, executorch_max_batch=128)
    with pytest.raises(TooLittleMemoryError, match=r"128 rows.*export with --max-batch \d+ or less"):
        StepMemory(manifest, manifest, LocalConfig(2), "executorch").plan(Room(800 * MB, ""), 100, lambda: None)


def test_bench_refuses_a_step_that_does_not_fit(mlp_bundle):
    with pytest.raises(TooLittleMemoryError, match="--max-memory-mb"):
        bench(mlp_bundle, 32, 1, max_memory_mb=20)
