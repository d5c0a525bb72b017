import contextlib
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_coordinator.task import Task, load_task
from fedwatt_coordinator.task.loading import stored_form
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import from_json

ROOT = Path(__file__).parents[2]


def load(folder, text, encoding="utf-8"):
    (folder / "task.toml").write_bytes(text.encode(encoding))
    return load_task(folder / "task.toml")


def test_the_documented_task_and_the_examples_load(tmp_path):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/reference/task-file.md").read_text(), re.DOTALL)[1]
    task = load(tmp_path, text)
    assert (task.bundle, task.server.aggregation_goal) == (str(tmp_path / "bundle"), 8)
    assert [load_task(path) for path in ROOT.glob("examples/*/task.toml")]


def test_a_file_as_people_type_it(tmp_path):
    clean = load(tmp_path, 'bundle = "b"\n[local]\nsteps = 1000\nlr = 1.0\n[carbon]\nserver_country = "DE"')
    typed = (
        '# mine\r\n\r\nbundle = "b"\r\n[local]\r\nsteps = 1e3\r\nlr = 1\r\n[server]\r\nmode = "Sync"\r\n'
        '[carbon]\r\nserver_country = "germany"\r\n[simulation]\r\ndevices = 3\r\n'
    )
    assert load(tmp_path, typed, "utf-8-sig") == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[sever]", "unknown key 'sever'; did you mean 'server'"),
        ("[local]\nLR = 1", "local: unknown key 'LR'; did you mean 'lr'"),
        ("[local]\nlearning_rate = 1", "unknown key 'learning_rate'; .*lr"),
        ("max_versions = 3", r"unknown key 'max_versions'; it belongs under \[stop\]"),
        ("[server]\neval_data = 1", "it belongs at the top"),
        ("[stop]\nmax_rounds = 1", "max_versions"),
        ("[local]\nbatch_size = 0", "local.batch_size: must be from 1"),
        ("[local]\nbatch_size = 2.5", "whole number"),
        ("[local]\nbatch_size = true", "whole number"),
        ('[local]\nlr = "0.1"', "local.lr: must be a finite number"),
        ("[local]\nlr = nan", "finite"),
        ("[local]\nlr = 0,1", "line 3"),
        ("[local]\nsteps = 1\nepochs = 1", "both steps and epochs"),
        ("local = 3", "local: "),
        ("[server]\nconcurrency = 2\naggregation_goal = 3", "above concurrency"),
        ('[server]\nmode = "fast"', "server.mode: must be 'sync'"),
        ('eval_data = "t"\n[stop]\ntarget = 85', "such as 0.85"),
        ("[server]\nbeta2 = 0.9", 'no effect unless optimizer = "adam"'),
        ("[devices.a]\nlr = 1", "unknown key 'lr'"),
        ("[devices.a]", "steps or epochs"),
        ("[stop]\ntarget = 0.5", "needs eval_data"),
        ('[carbon]\nserver_country = "Atlantis"', "Atlantis"),
        ("a = " + "[" * 100_000, "TOML"),
        ("#" * 2**20, "larger than"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_explained(tmp_path, text, message):
    with pytest.raises(FedwattError, match=f"task.toml: .*{message}"):
        load(tmp_path, f'bundle = "b"\n{text}')


KEYS = ["bundle", "seed", "local", "local.steps", "local.lr", "server.mode", "stop", "stop.target", "carbon.server_pue"]
VALUES = ["1", "-1", "0.5", "inf", '""', '"~nobody-here/x"', "[]", "[1]", "{}", "true", "2026-01-01", "9" * 400]


@given(st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=3))
def test_any_task_is_refused_or_usable(tmp_path_factory, keys):
    text = "\n".join(f"{key} = {value}" for key, value in ({"bundle": '"b"'} | keys).items())
    with contextlib.suppress(FedwattError):
        task = load(tmp_path_factory.getbasetemp(), text)
        assert type(task.seed) is int
        assert type(task.local.lr) is float


def test_the_keys_for_a_service_are_read_as_people_type_them(tmp_path):
    task = load(tmp_path, 'bundle = "b"\ndataset = "photos"\ntags = "lab"\n[repeat]\nevery = " 2 Days"\nat = 03:30:00')
    assert (task.dataset, task.tags, task.repeat.every_s) == ("photos", ("lab",), 2 * 86_400)
    assert task.repeat.next_unix_s(4 * 3600, 4 * 3600) == (48 + 3.5) * 3600
    assert from_json(stored_form(task), Task) == task
    assert not {"dataset", "tags", "requires", "priority", "repeat"} & set(json.loads(stored_form(Task(bundle="b"))))


@pytest.mark.parametrize(
    "keys",
    [{"every": text} for text in ("", "5", "0s", "5ms", "1 month", "-1d", "99999w")] + [{"every": "7h", "at": "3:00"}],
)
def test_a_repeat_needs_a_clear_period(keys):
    with pytest.raises(FedwattError, match="every"):
        Task(bundle="b", repeat=keys)


@given(st.sampled_from(["1s", "90m", "1d", "1w"]), st.integers(0, 2**31), st.integers(0, 2**24))
def test_the_next_repeat_is_on_the_schedule_and_within_one_period_of_the_last_start(every, first_s, later_s):
    repeat = Task(bundle="b", repeat={"every": every}).repeat
    due_s = repeat.next_unix_s(first_s, first_s + later_s)
    assert 0 < due_s - (first_s + later_s) <= repeat.every_s
    assert (due_s - first_s) % repeat.every_s == 0
