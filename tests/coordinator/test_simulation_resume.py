"""A simulation that is interrupted and resumed, against one that never was."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest

from fedwatt_coordinator.algorithms import Callback
from fedwatt_coordinator.algorithms.builtin.random_selection import RandomSelection
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.simulation import Simulator, checkpoint, spool
from fedwatt_coordinator.simulation.trainers import Job
from fedwatt_coordinator.task import load_task
from fedwatt_wire import FedwattError
from tests.support.samples import blobs
from tests.support.simulations import TASKS, result_of

SMALL = {"simulation": {"devices": 4}, "stop": {"max_versions": 4}}


class Crash(BaseException):
    """Ends a simulation without its noticing, as a kill would."""


@pytest.fixture
def attempt(monkeypatch):
    """Simulate until the `jobs`-th job, and stop or crash there. Return the stop reason and the number of jobs."""
    run_job = Job.run
    monkeypatch.setattr("os.fsync", lambda _: None)

    def run(task, out, jobs=None, *, crashes=False):
        simulator, done = Simulator(task, out, 1), []

        def counted(job, *arguments):
            done.append(job)
            if len(done) == jobs:
                if crashes:
                    raise Crash
                simulator.stop()
            return run_job(job, *arguments)

        monkeypatch.setattr(Job, "run", counted)
        try:
            return simulator.run(), len(done)
        except Crash:
            return None, len(done)

    return run


def task_of(lab, **keys):
    return load_task(lab.task(**keys), simulated=True)


def checkpoint_files(out):
    return sorted((out / "checkpoints").iterdir())


@pytest.mark.parametrize("crashes", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", TASKS)
def test_any_number_of_interruptions_changes_nothing(lab, awkward_bundle, attempt, monkeypatch, caplog, name, crashes):
    lab.bundle = awkward_bundle.folder
    lab.add_own_parts()
    task, whole, out = task_of(lab, **TASKS[name]), lab.folder / "whole", lab.folder / "resumed"
    reason, needed = attempt(task, whole)
    if crashes:
        monkeypatch.setattr(checkpoint, "MIN_INTERVAL_S", 0)
        monkeypatch.setattr(checkpoint, "MAX_TIME_SHARE", 1e9)
        monkeypatch.setattr(spool, "MAX_IN_MEMORY_BYTES", 600)
    # Masked updates that wait are not stored, so each attempt must get through a round.
    step = 8 if name == "masked" else 5
    attempts = []
    while not (attempts and attempts[-1][0]):
        attempts.append(attempt(task, out, step, crashes=crashes))
        assert len(attempts) < needed
    assert len(attempts) > 1
    assert attempts[-1][0] == reason
    assert result_of(out) == result_of(whole)
    if name != "masked":  # only the job in which it crashed is done twice
        assert sum(jobs for _, jobs in attempts) == needed + (len(attempts) - 1 if crashes else 0)
    assert "starts again" not in caplog.text
    assert not checkpoint_files(out)


def test_a_quick_simulation_writes_no_checkpoint(lab, attempt, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_S", 1000)
    attempt(task_of(lab, **SMALL), lab.folder / "run", 10, crashes=True)
    assert not checkpoint_files(lab.folder / "run")


@pytest.mark.parametrize("change", ["task", "stop", "data", "header", "journal", "arrays", "course"])
def test_a_change_or_damage_starts_it_again_with_a_warning(lab, attempt, caplog, change):
    keys, out = SMALL, lab.folder / "run"
    attempt(task_of(lab, **keys), out, 10)
    arrays, journal, header = checkpoint_files(out)
    if change in ("task", "stop"):
        keys = keys | ({"local": {"lr": 0.01}} if change == "task" else {"stop": {"max_versions": 5}})
    elif change == "data":
        lab.data("train", *blobs(1200, 3))
    elif change == "course":
        header.write_text(json.dumps(json.loads(header.read_text()) | {"now_s": 1}))
    else:
        path = {"header": header, "journal": journal, "arrays": arrays}[change]
        path.write_bytes(path.read_bytes()[:-9])
    task = task_of(lab, **keys)
    assert attempt(task, out) == attempt(task, lab.folder / "whole")
    assert result_of(out) == result_of(lab.folder / "whole")
    assert caplog.text.count("starts again") == 1


def test_a_checkpoint_of_a_later_format_is_refused_and_kept(lab, attempt):
    task, out = task_of(lab, **SMALL), lab.folder / "run"
    attempt(task, out, 10)
    (out / "checkpoints" / checkpoint.HEADER_FILE).write_text('{"format": 2}')
    with pytest.raises(FedwattError, match="upgrade fedwatt"):
        attempt(task, out)
    assert len(checkpoint_files(out)) == 3


def test_a_stop_during_the_replay_writes_no_model_and_keeps_the_checkpoint(lab, attempt):
    task, out = task_of(lab, **SMALL), lab.folder / "run"
    attempt(task, out, 14)
    assert Simulator(task, out, watch=lambda run: run.latest.version == 1).run() is None
    assert not (out / "model.safetensors").exists()
    assert attempt(task, out) == ("max_versions = 4", 2)


def test_callbacks_see_every_version_again_and_may_stop_sooner(lab, attempt):
    seen, out = [], lab.folder / "run"
    task = replace(task_of(lab, **SMALL), callbacks=(seen.append,))
    attempt(task, out, 10)
    before = [seen.pop(0) for _ in range(3)]
    assert attempt(task, out)[1] == 6
    assert seen[:3] == before

    attempt(task, out, 14)
    task = replace(task, callbacks=(lambda version: version.version == 1,))
    assert attempt(task, out) == attempt(task, lab.folder / "whole")
    assert result_of(out) == result_of(lab.folder / "whole")


@pytest.mark.parametrize(
    "reads",
    [
        "updates[0].delta",
        "dict(self.context.weights)",
        "self.context.held_out_loss([])",
        "with contextlib.suppress(Exception): updates[0].delta",
    ],
)
def test_a_selector_that_reads_arrays_is_never_given_wrong_ones(lab, attempt, caplog, reads):
    code = "class Curious(fedwatt.Selector):\n def select(self, candidates, count, rng): return sorted(candidates)\n"
    (lab.folder / "own.py").write_text(f"import contextlib, fedwatt\n{code} def observe(self, updates):\n  {reads}\n")
    task, out = task_of(lab, **SMALL, server={"selector": "own.py:Curious", "concurrency": 4}), lab.folder / "run"
    attempt(task, out, 14)
    assert attempt(task, out) == ("max_versions = 4", 16)
    assert "reads weights or deltas" in caplog.text


def test_a_callback_that_keeps_weights_to_read_later_gets_the_real_ones(lab, attempt):
    class KeepFirst(Callback):
        def __call__(self, version):
            if version.version == 1:
                self.weights = self.context.weights

    whole, resumed, task = KeepFirst(), KeepFirst(), task_of(lab, **SMALL)
    attempt(replace(task, callbacks=(whole,)), lab.folder / "run", 14)
    attempt(replace(task, callbacks=(resumed,)), lab.folder / "run")
    np.testing.assert_equal(dict(resumed.weights), whole.weights)


def test_a_callback_that_reads_what_it_kept_of_a_failed_replay_ends_with_an_error(lab, attempt):
    class Compare(Callback):
        earlier = ()

        def __call__(self, version):
            dict(self.earlier)
            self.earlier = self.context.weights

    task, out = task_of(lab, **SMALL), lab.folder / "run"
    attempt(replace(task, callbacks=(Compare(),)), out, 14)
    with pytest.raises(FedwattError, match="new callback object"):
        attempt(replace(task, callbacks=(Compare(),)), out)
    assert attempt(replace(task, callbacks=(Compare(),)), out) == ("max_versions = 4", 16)


WEIGHTING = """
import collections, random, threading, fedwatt, torch
RNG, TABLE = random.Random(0), torch.ones(3)
class Helper:
    calls = 1
    def next(self):
        self.calls += 1
        return self.calls
class Own(fedwatt.Weighting):
    seen = []
    def __init__(self):
        self.rng, self.lock, self.helper = random.Random(0), threading.Lock(), Helper()
        self.by_device, self.first = collections.defaultdict(lambda: [1]), True
    def weight(self, update):
        self.state["n"] = self.state.get("n", 0) + 1
        return self.state["n"] + ({})
class Idle(fedwatt.Callback):
    def __call__(self, version): pass
"""


@pytest.mark.parametrize(
    ("draw", "changed"),
    [
        ("float(TABLE[0])", None),
        ("self.rng.random()", "self.rng"),
        ("RNG.random()", "the global RNG"),
        ("self.helper.next()", "self.helper"),
        ("self.seen.append(1) or len(self.seen)", "self.seen"),
        ("self.by_device[update.device].append(1) or len(self.by_device[update.device])", "self.by_device"),
        ("self.first + (setattr(self, 'first', False) or 0)", "self.first"),
    ],
)
def test_it_resumes_only_if_a_users_part_remembers_nothing_outside_its_state(lab, attempt, caplog, draw, changed):
    lab.add_own_parts()
    (lab.folder / "own.py").write_text(WEIGHTING.format(draw))
    parts = {"server": {"weighting": "own.py:Own"}, "metrics": ["rules.py:Hits"], "callbacks": ["own.py:Idle"]}
    task = task_of(lab, **SMALL, **parts)
    attempt(task, out := lab.folder / "run", 10)
    jobs = attempt(task, out)[1]
    attempt(task, lab.folder / "whole")
    assert result_of(out) == result_of(lab.folder / "whole")
    assert jobs == (16 if changed else 6)
    assert (f"{changed} of Own has changed" in caplog.text) == bool(changed)


def test_a_part_that_is_an_object_is_not_resumed(lab, attempt):
    task = task_of(lab, **SMALL)
    task = replace(task, server=replace(task.server, selector=RandomSelection()))
    attempt(task, lab.folder / "run", 10)
    assert attempt(task, lab.folder / "run")[1] == 16


def test_a_full_disk_stops_only_the_checkpoints(lab, attempt, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoint, "MIN_INTERVAL_S", 0)
    monkeypatch.setattr(checkpoint, "write_atomically", full)
    assert attempt(task_of(lab, **SMALL), lab.folder / "run") == ("max_versions = 4", 16)
    assert caplog.text.count("no more checkpoints") == 1


@pytest.mark.parametrize("masking", [False, True])
def test_with_noise_it_keeps_its_versions_and_its_guarantee(lab, attempt, monkeypatch, caplog, masking):
    caplog.set_level(logging.INFO)
    privacy = {"epsilon": 8, "clip_norm": 0.5, "masking": masking, "min_devices": 2}
    task, out = task_of(lab, privacy=privacy, server={"concurrency": 4}, simulation={"devices": 20}), lab.folder / "run"
    assert Simulator(task, out, watch=lambda run: run.latest.version == 2).run() is None
    before = result_of(out)["versions"]
    assert attempt(task, out)[1] == 4
    assert result_of(out)["versions"][:3] == before
    assert "noise buffers are not stored" in caplog.text
    attempt(task, whole := lab.folder / "whole")
    assert summarise(out)["privacy"]["epsilon"] == summarise(whole)["privacy"]["epsilon"]
