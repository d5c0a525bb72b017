"""How an owner names datasets and tags, and what is checked at the start."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from fedwatt_agent.cli.commands import main
from fedwatt_agent.cli.options import Options
from fedwatt_agent.data import DataError
from fedwatt_agent.data.names import as_datasets, checked_tags, parse_datasets
from fedwatt_agent.device.state import State
from fedwatt_agent.service.data_check import DataCheck
from fedwatt_wire import FedwattError
from tests.support.samples import blobs

X, Y = blobs(20, 0)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    for name in "a.npz", "day=1.npz":
        np.savez(name, x=X, y=Y)


@pytest.mark.parametrize(
    ("typed", "name", "path"),
    [
        ("a.npz", "default", "a.npz"),
        ("day=1.npz", "default", "day=1.npz"),
        ("logs/day=2.npz", "default", "logs/day=2.npz"),
        ("Digits=day=1.npz", "digits", "day=1.npz"),
        ("digits = a.npz", "digits", "a.npz"),
        ("digits=~/a.npz", "digits", "/home/me/a.npz"),
    ],
)
def test_a_value_is_a_path_with_or_without_a_name(typed, name, path):
    assert parse_datasets([typed]) == {name: Path(path)}


def test_the_last_path_without_a_name_counts():
    assert parse_datasets(["a.npz", "x=x.npz", "b.npz"]) == {"default": Path("b.npz"), "x": Path("x.npz")}


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (["a=a.npz", "A=b.npz"], "two datasets are called 'a'.*letter case"),
        (["a.npz", "Default=b.npz"], "without a name.*NAME=PATH"),
        (["my photos=a.npz"], "'my photos' cannot be used"),
        (["=a.npz"], "name '' cannot be used"),
        (["a="], "has no path"),
        ([f"n{number}=a.npz" for number in range(65)], "may have 64 datasets"),
    ],
)
def test_a_bad_name_is_explained(typed, words):
    with pytest.raises(FedwattError, match=words):
        parse_datasets(typed)


def test_tags_may_be_typed_in_any_case_and_as_a_list():
    assert checked_tags(["Lab, night", "lab", " gpu\n"]) == ("gpu", "lab", "night")
    with pytest.raises(FedwattError, match="the tag 'a/b' cannot be used"):
        checked_tags(["a/b"])


@pytest.mark.parametrize(
    ("data", "names"),
    [
        ({"x": X, "y": Y}, "default"),
        ({"x": X.tolist(), "y": tuple(Y)}, "default"),
        ({"text": ["a", "b"], "label": ["c", "d"]}, "default"),
        ({"text": ["a", "b"], "digits": (X, Y)}, "text digits"),
        ({"X": (X, Y), "y": {"x": X, "y": Y}}, "x y"),
        ({"text": "a.jsonl", "b": lambda: (X, Y), "c": Path("a.npz"), "d": ["a text"], "e": (X, None)}, "text b c d e"),
    ],
)
def test_a_dict_holds_either_datasets_or_the_columns_of_one(data, names):
    datasets = as_datasets(data)
    assert list(datasets) == names.split()
    assert as_datasets(datasets) == datasets


def test_a_device_keeps_its_state_folder_when_it_is_given_another_dataset():
    def folder(*typed):
        return Options.from_keywords({}).state_folder("fleet", None, parse_datasets(typed))

    (first := folder("a.npz")).mkdir(parents=True)
    assert folder("new=b.npz", "old=a.npz") == first != folder("new=b.npz")


def test_only_a_mistyped_path_or_the_lack_of_any_data_stops_the_start(tmp_path):
    def start(*typed):
        check = DataCheck(parse_datasets(typed), 8)
        with closing(State(tmp_path / "state")) as state:
            check.refuse_mistyped_paths(state)
        return check.warnings

    with pytest.raises(DataError, match=r"b\.npz: no such file.*dataset 'b'"):
        start("a=a.npz", "b=b.npz")
    Path("b.npz").write_text("broken")
    assert "dataset 'b' until this is mended" in start("a=a.npz", "b=b.npz")[0]
    Path("b.npz").unlink()
    assert len(start("a=a.npz", "b=b.npz")) == 1
    with pytest.raises(FedwattError, match=r"b\.npz"):
        start("b=b.npz")


def test_the_doctor_checks_each_dataset():
    result = CliRunner().invoke(main, ["doctor", "--data", "a=lost.npz", "--data", "b=a.npz", "--tag", "Lab"])
    lines = [" ".join(line.split()) for line in result.stdout.splitlines() if line.split()[1] in ("data", "tags")]
    assert result.exit_code == 1
    assert lines[0].startswith("fail data lost.npz")
    assert lines[1].startswith("ok data a.npz can be read as the dataset 'b'")
    assert lines[2] == "ok tags a task may pick it by lab"
