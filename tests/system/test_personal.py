"""Personal models on real agents, with a listener that records all the traffic on the test's own broker."""

import base64
import json
import shutil
import struct
import sys
import time
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedwatt_coordinator.task.personal import Personal, split_of
from fedwatt_wire.compression import encode
from tests.golden.listener import Listener
from tests.support.fleet import command
from tests.support.release import RELEASE_0_1_0, Release, has_commit
from tests.support.samples import CLASSES, blobs
from tests.support.waiting import until

CHUNK_HEADER = struct.Struct("<32sII")
WINDOW = 16  # so many bytes in a row do not recur by chance
# An agent that saves its weights before and after each training, so that the test knows what to look for.
TELLING_AGENT = """
import itertools, sys
import numpy as np
from fedwatt_agent import cli
from fedwatt_agent.training import loop

name, numbers, train = sys.argv[sys.argv.index("--id") + 1], itertools.count(), loop.train

def telling(trainer, manifest, data, weights, *arguments, **options):
    before = [np.array(array) for array in weights]
    yield from train(trainer, manifest, data, before, *arguments, **options)
    np.savez(f"told-{name}-{next(numbers)}", *before, *trainer.weights())

loop.train = telling
cli.main()
"""


def give_data(fleet, names):
    """Give each device the same kind of rows under labels of its own, which no one model can get right."""
    (fleet.folder / "devices").mkdir()
    for number, name in enumerate(names):
        x, y = blobs(120 + 30 * number, number)
        for file in name, f"devices/{name}":
            fleet.data(file, x, (y + number) % CLASSES)


def predicted(fleet, name, *options):
    arguments = "predict", "--state", f"state-{name}", "--data", f"{name}.npz", "--json", *options
    result = command("fedwatt-agent", *arguments, cwd=fleet.folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def accuracy(fleet, name, *options):
    labels = np.load(fleet.folder / f"{name}.npz")["y"]
    return np.mean([row["predicted"] for row in predicted(fleet, name, *options)] == labels)


def reassembled(heard):
    """Return the payload of every message, and every file that travelled in chunks, each with its topic."""
    chunks = defaultdict(dict)
    for message in heard:
        if message.topic.endswith("/chunk"):
            digest, index, _ = CHUNK_HEADER.unpack_from(message.payload)
            chunks[message.topic, digest][index] = message.payload[CHUNK_HEADER.size :]
    files = [(topic, b"".join(parts[index] for index in sorted(parts))) for (topic, _), parts in chunks.items()]
    return [(message.topic, message.payload) for message in heard if not message.topic.endswith("/chunk")], files


def traces(values):
    """Yield bytes that would be on the wire if these values were: plain, compressed, in Base64 or as text."""
    flat = values.ravel()
    blocks = np.pad(flat, (0, -flat.size % 256)).reshape(-1, 256)
    largest = np.abs(blocks).max(axis=1, keepdims=True).clip(1e-30)
    forms = [flat.astype(dtype) for dtype in ("<f4", ">f4", "<f8", "<f2")]
    forms += [(blocks / largest).astype("<f2"), np.rint(blocks / (largest / np.float32(127))).astype("i1")]
    for form in forms:
        data = form.tobytes()
        for start in range(0, len(data) - WINDOW + 1, 4 * WINDOW):
            window = data[start : start + WINDOW]
            if len(set(window)) > WINDOW // 2:  # or it is mostly zeros
                yield window
                yield from (base64.b64encode(window[shift : shift + 12]) for shift in range(3))
    yield from (text.encode() for value in flat[:32] if len(text := f"{abs(value):.12f}"[:11].lstrip("0.")) > 7)


@pytest.mark.parametrize("upload", ["none", "int8"])
def test_the_traffic_holds_the_shared_tensors_and_no_local_one(fleet, mosquitto, mlp_bundle, upload):
    give_data(fleet, "ab")
    keys = {"personal": {"local": "4", "epochs": 1}, "compression": {"upload": upload}, "stop": {"max_versions": 3}}
    fleet.task(server={"aggregation_goal": 2}, **keys)
    (fleet.folder / "telling").mkdir()
    (program := fleet.folder / "telling/fedwatt-agent").write_text(f"#!{sys.executable}\n{TELLING_AGENT}")
    program.chmod(0o755)
    with closing(Listener(mosquitto.port)) as listener:
        for name in "ab":
            fleet.agent(name, programs=program.parent)
        fleet.serve().ends()
        until(lambda: listener.count("log") >= len(fleet.rows("SELECT * FROM sessions")))
        messages, files = reassembled(listener._heard)
    traffic = b"".join(payload for _, payload in messages + files)
    split = split_of(Personal("4"), mlp_bundle.manifest)

    # Every byte of every upload is accounted for by the shared tensors.
    uploads = [data for topic, data in files if "/up/" in topic]
    shared_bytes = len(b"".join(encode(split.shared, upload, split.shared_of(mlp_bundle.initial_weights()))))
    assert [len(data) for data in uploads] == [shared_bytes] * 6

    initial_head, searched = mlp_bundle.initial_weights()[4], 0
    for name in "ab":
        last_head = initial_head
        for number in range(4):  # three sessions, and then the fine-tuning
            told = list(np.load(fleet.folder / f"told-{name}-{number}.npz").values())
            before, after = told[:6], told[6:]
            np.testing.assert_array_equal(before[4], last_head)  # it goes on from where it was
            last_head = after[4]
            # A unit that never fires keeps its initial weights, which are public.
            public = set(traces(initial_head))
            secrets = [after[4], after[4] - before[4], after[4] - initial_head, after[5], after[5] - before[5]]
            if number == 3:
                secrets.append(after[0] - before[0])
            sought = {trace for values in secrets for trace in traces(values)} - public
            assert not [trace for trace in sought if trace in traffic]
            searched += len(sought)
            if number == 0:  # the control: the same search finds the change to a shared tensor
                assert any(trace in traffic for trace in traces(after[0] - before[0]))
    assert searched > 1000
    np.testing.assert_array_equal(load_file(fleet.run / "model.safetensors")["4.weight"], initial_head)


def test_local_tensors_outlast_a_kill_and_another_run_and_a_simulation_agrees(fleet, awkward_bundle):
    fleet.bundle = awkward_bundle.folder
    give_data(fleet, "ab")
    keys = {"personal": {"local": ["head", "norm"], "steps": 5}, "local": {"epochs": 3, "lr": 0.1}}
    keys |= {"server": {"aggregation_goal": 2}, "compression": {"download": "fp16"}, "simulation": {"data": "devices"}}
    fleet.task(stop={"max_versions": 2}, **keys)
    agents = [fleet.agent(name) for name in "ab"]
    fleet.serve().ends()
    first = predicted(fleet, "b")

    # Another run trains the same tensors, and delivers nothing.
    fleet.run, run = fleet.folder / "other", fleet.run
    fleet.task(stop={"max_versions": 1, "deliver": False}, seed=1, **keys)
    fleet.serve().ends()
    for agent in agents:
        agent.kill()
        agent.wait()
    assert predicted(fleet, "b") == first

    fleet.run = run
    fleet.task(stop={"max_versions": 4}, **keys)
    for name in "ab":
        fleet.agent(name)
    fleet.serve().ends()
    real, simulated = fleet.report(), fleet.operate("simulate", "task.toml", "--out", "simulated")
    assert [point["sha256"] for point in real["curve"]] == [point["sha256"] for point in simulated["curve"]]
    assert real["personal"] == simulated["personal"]
    assert real["personal"]["metrics"]["accuracy"]["gained"] == 2
    assert accuracy(fleet, "b") > 0.9 > 0.6 > accuracy(fleet, "b", "--global")
    assert [row["steps"] for row in fleet.rows("SELECT * FROM sessions WHERE outcome = 'delivered'")] == [5] * 4


@pytest.mark.skipif(not has_commit(RELEASE_0_1_0), reason=f"this checkout lacks the commit {RELEASE_0_1_0}")
def test_an_agent_that_would_upload_local_tensors_gets_no_work(fleet, tmp_path_factory):
    give_data(fleet, "ab")
    fleet.task(personal={"local": "4"}, server={"concurrency": 1}, stop={"max_versions": 1})
    Release(RELEASE_0_1_0, tmp_path_factory.mktemp("release")).agent(fleet, "a")
    coordinator = fleet.serve()
    coordinator.says("a gets no work, as it lacks personal.local")
    fleet.agent("b")
    coordinator.ends()
    assert not fleet.sessions("a")


@pytest.mark.skipif(not has_commit(RELEASE_0_1_0), reason=f"this checkout lacks the commit {RELEASE_0_1_0}")
def test_a_finished_run_of_0_1_0_is_fine_tuned_by_each_device_once_it_may_train(fleet, mlp_bundle, tmp_path_factory):
    fleet.bundle = shutil.copytree(mlp_bundle.folder, fleet.folder / "bundle")
    (fleet.bundle / "manifest.json").write_bytes(mlp_bundle.manifest_for_devices())  # marked as format 1
    give_data(fleet, "ab")
    keys = {"local": {"holdout": 0.2}, "server": {"concurrency": 1}, "stop": {"max_versions": 1}}
    fleet.task(**keys)
    fleet.agent("a")
    Release(RELEASE_0_1_0, tmp_path_factory.mktemp("release")).serve(fleet).ends()

    fleet.task(start_from="run", simulation={"data": "devices"}, **keys)
    started = fleet.operate("simulate", "task.toml", "--out", "next")
    assert started["curve"][0]["sha256"] == fleet.report()["curve"][-1]["sha256"]

    hour = (time.localtime().tm_hour + 12) % 24
    resting = fleet.agent("b", "--available", f"{hour:02}:00-{hour:02}:30")
    resting.says("not training")
    resting.says("waits for work")
    fleet.task(personal={"epochs": 9}, **keys)
    fleet.serve().ends()
    assert [device["device"] for device in fleet.report()["personal"]["by_device"]] == ["a"]
    assert accuracy(fleet, "b") < 0.6  # it has the global model

    resting.terminate()
    resting.ends()
    fleet.agent("b").says("waits for work")
    fleet.serve().ends()
    assert fleet.report()["personal"]["devices"] == 2
    assert accuracy(fleet, "b") > 0.9
    deliveries = fleet.rows("SELECT device, steps > 0 FROM sessions WHERE outcome = 'delivered' ORDER BY 1, 2")
    assert [tuple(row.values()) for row in deliveries] == [("a", 1), ("b", 0), ("b", 1)]
