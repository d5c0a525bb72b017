"""Real agents under real limits on their memory."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import fedwatt
from fedwatt_agent.runtimes.known_answer import made_up_batch
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import MANIFEST_FILE
from fedwatt_wire.messages import LocalConfig
from fedwatt_wire.schema import to_json
from tests.support.proc_status import status_mb
from tests.support.reference import trainer_for
from tests.support.samples import CLASSES, FEATURES, blobs
from tests.support.waiting import until

WIDTH = 2**14
LIMIT_MB = 220
DATA_LIMIT = ["prlimit", "--data=500000000", "env", "OPENBLAS_NUM_THREADS=1"]  # each thread would reserve buffers


def wide_bundle(folder, *first):
    """Export a model with few weights, whose step takes about 6 MB for each row."""
    torch.manual_seed(0)
    wide = nn.Unflatten(1, (FEATURES, 1)), nn.Linear(1, WIDTH), nn.Tanh(), nn.Dropout(0.1), nn.Linear(WIDTH, 1)
    model = nn.Sequential(*first, *wide, nn.Flatten(), nn.Linear(FEATURES, CLASSES))
    fedwatt.export(model, tuple(map(torch.from_numpy, blobs(8, 0))), folder)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return wide_bundle(tmp_path_factory.mktemp("wide") / "bundle")


def serve(fleet, run, **local):
    fleet.run = fleet.folder / run
    local = {"batch_size": 64, "steps": 2, "lr": 1e-4, "momentum": 0.9} | local
    fleet.task(local=local, server={"concurrency": 1}, stop={"max_versions": 2, "deliver": False})
    return fleet.serve()


def test_an_agent_stays_within_its_limit_and_trains_the_same_model(fleet, wide):
    fleet.bundle = wide
    fleet.data("a", *blobs(100, 0))
    models, peaks_mb = [], []
    for run, options in ("whole", ()), ("split", ("--max-memory-mb", LIMIT_MB)):
        agent = fleet.agent("a", *options)
        serve(fleet, run).ends()
        assert fleet.outcomes() == {"accepted": 2}
        models.append(fedwatt.Run(fleet.run).state_dict())
        peaks_mb.append(status_mb("VmHWM", agent.pid))
        agent.terminate()
        agent.ends()
    assert agent.output.count("does not fit into memory") == 1
    assert peaks_mb[1] < LIMIT_MB < peaks_mb[0]
    for name, whole in models[0].items():
        np.testing.assert_allclose(models[1][name], whole, atol=1e-6)


def test_changing_batch_sizes_do_not_fragment_the_memory_of_a_trainer_that_is_short_of_it(wide):
    bundle, held_mb = Bundle.open(wide), {}
    for is_short in False, True:
        trainer = trainer_for(bundle, LocalConfig())
        trainer.is_short_of_memory = is_short
        trainer.start(bundle.initial_weights(), LocalConfig(lr=1e-4))
        for rows in 32, 2:
            trainer.step(made_up_batch(bundle.manifest, rows, 0))
        before_mb, weights = status_mb("RssAnon"), [*map(np.array, trainer.weights())]
        del trainer
        held_mb[is_short] = before_mb - status_mb("RssAnon"), weights
    assert held_mb[True][0] < held_mb[False][0] / 4
    np.testing.assert_equal(held_mb[True][1], held_mb[False][1])


def test_an_agent_declines_with_a_batch_size_that_then_trains(fleet):
    fleet.bundle = wide_bundle(fleet.folder / "wide", nn.BatchNorm1d(FEATURES))
    fleet.data("a", *blobs(100, 0))
    coordinator = serve(fleet, "declined")
    fleet.wrapper = DATA_LIMIT
    agent = fleet.agent("a")
    fleet.wrapper = []
    first, second, *_ = until(lambda: len(rows := fleet.sessions("a")) > 2 and rows)
    assert (first["outcome"], second["outcome"], second["detail"]) == ("failed", "failed", first["detail"])
    assert "ulimit -d" in first["detail"]
    assert second["download_bytes"] == 0
    for process in coordinator, agent:
        process.says(first["detail"])
    assert first["detail"] in str(fleet.report())
    coordinator.kill()
    coordinator.wait()

    serve(fleet, "advised", batch_size=int(re.search(r"local\.batch_size to (\d+)", first["detail"])[1])).ends()
    assert fleet.outcomes() == {"accepted": 2}


def test_an_agent_whose_allocation_fails_goes_on_in_micro_batches(fleet, wide):
    """The manifest understates the memory, so the agent tries the whole batch."""
    fleet.bundle = shutil.copytree(wide, fleet.folder / "understated")
    manifest = Bundle.open(wide).manifest
    needs = {kind: replace(cost, per_example=cost.per_example // 4) for kind, cost in manifest.train_bytes.items()}
    (fleet.bundle / MANIFEST_FILE).write_text(to_json(replace(manifest, train_bytes=needs)))
    fleet.data("a", *blobs(100, 0))
    coordinator = serve(fleet, "run")
    fleet.wrapper = DATA_LIMIT
    agent = fleet.agent("a")
    coordinator.ends()
    assert fleet.outcomes() == {"accepted": 2}
    assert "an allocation failed" in agent.output


def test_an_idle_agent_gives_its_memory_back(fleet):
    model = nn.Sequential(nn.Linear(FEATURES, 2048), nn.Linear(2048, 2048), nn.Linear(2048, CLASSES))
    fleet.bundle = fleet.folder / "large"
    fedwatt.export(model, tuple(map(torch.from_numpy, blobs(8, 0))), fleet.bundle)
    fleet.data("a", *blobs(100, 0))
    agent = fleet.agent("a")
    serve(fleet, "first").ends()
    assert agent.output.count("training on") == 1
    # It has held two sets of weights and the momentum, of 17 MB each, beside a step's working memory.
    agent.says("gave its memory back")
    assert status_mb("RssAnon", agent.pid) < 70
    serve(fleet, "second").ends()
    assert fleet.outcomes() == {"accepted": 2}
