"""Pruning a service's runs."""

from dataclasses import replace

import pytest

from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.store.latest import latest_state_dict
from fedwatt_coordinator.upkeep.pruning import Policy, prune
from fedwatt_wire import FedwattError
from tests.support.upkeep import cli, files_of, opened, train


def checkpoints(folder):
    return {run.name: sorted(int(path.stem) for path in run.glob("checkpoints/*")) for run in folder.runs.iterdir()}


@pytest.mark.slow
def test_pruning_keeps_the_ledgers_and_all_that_a_task_still_needs(folder, add_task):
    for name in "repeated", "paused", "killed", "live":
        add_task(name)
    for _ in range(3):
        train(folder, "repeated", 2, "max_versions")
        folder.queue.change("repeated", Entry.repeated)
    for name in "paused", "killed", "live":
        train(folder, name, 3)
    folder.queue.change("killed", Entry.cancelled)
    (folder.runs / "live/set-aside").mkdir()
    for name in "1-000009.weights", "1-model.safetensors":
        (folder.runs / "live/set-aside" / name).write_bytes(b"x")
    reports, weights = {run: summarise(run) for run in folder.runs.iterdir()}, latest_state_dict(folder.runs / "killed")

    with opened(folder, "live"):
        before = files_of(folder.path)
        assert prune(folder, Policy(0, min_age_s=3600)) == {}
        planned = prune(folder, Policy(0), is_dry_run=True)
        assert files_of(folder.path) == before
        assert prune(folder, Policy(0)) == planned
    unfinished = {"paused": [2, 3], "live": [2, 3]}
    # The cancelled run has no model file, so its checkpoint is its result. The fourth repeat starts from the third.
    assert checkpoints(folder) == {"repeated": [], "repeated@2": [], "repeated@3": [2], "killed": [3]} | unfinished
    assert files_of(folder.runs / "live/set-aside") == {"1-model.safetensors"}
    assert sorted(path.name.partition("-")[0] for path in folder.inputs.iterdir()) == ["live", "paused", "repeated"]
    assert latest_state_dict(folder.runs / "killed").keys() == weights.keys()
    assert len(list(folder.runs.glob("*/model.safetensors"))) == 3

    prune(folder, Policy(0, includes_models=True))
    assert [path.parent.name for path in folder.runs.glob("*/model.safetensors")] == ["repeated@3"]
    assert {run: summarise(run) for run in reports} == reports
    with pytest.raises(FedwattError, match="prune --models"):
        latest_state_dict(folder.runs / "repeated")
    assert train(folder, "repeated", 1, "max_versions").version == 1
    prune(folder, Policy(0, includes_models=True))
    assert checkpoints(folder) == {name: [] for name in checkpoints(folder)} | unfinished | {"repeated@4": [1]}
    assert [train(folder, name, 1).version for name in ("repeated", "paused")] == [2, 4]


@pytest.mark.slow
def test_a_run_whose_model_file_is_damaged_keeps_its_checkpoint(folder, add_task):
    add_task("x")
    train(folder, "x", 2, "max_versions")
    folder.queue.change("x", lambda entry: replace(entry, state="cancelled"))
    model = folder.runs / "x/model.safetensors"
    model.write_bytes(model.read_bytes()[:-4] + b"junk")
    result = cli("prune", "--dir", folder.path, "--keep", "0", "--older-than", "30")
    assert (result.exit_code, "with its unit" in result.stderr) == (2, True)
    assert "Deleted 2 items" in cli("prune", "--dir", folder.path, "--keep", "0").stdout
    assert checkpoints(folder) == {"x": [2]}
