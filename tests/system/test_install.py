"""The base package, built as a wheel and installed alone, away from the checkout."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.fleet import assert_one_message, command
from tests.support.samples import blobs

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    python = Path(sys.executable).name
    command(python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, check=True)
    command(python, "-m", "venv", folder / "venv", check=True)
    command("pip", "install", "--no-compile", *folder.glob("*.whl"), programs=folder / "venv/bin", check=True)
    return folder / "venv/bin"


def test_it_brings_no_heavy_library(base):
    installed = {line.split("==")[0].lower() for line in command("pip", "freeze", programs=base).stdout.split()}
    assert "onnxruntime" in installed
    assert not installed & {"torch", "pandas", "onnx", "safetensors", "pydantic"}


def test_its_agent_trains(base, fleet):
    fleet.data("a", *blobs(50, 0))
    fleet.task(server={"concurrency": 1}, stop={"max_versions": 1})
    fleet.agent("a", "--device-model", "Pixel 7", "--country", "DE", programs=base)
    fleet.serve().ends()
    assert fleet.report()["sessions"]["by_outcome"] == {"accepted": 1, "delivered": 1}


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        ("fedwatt export m.py:f --out b", "export"),
        ("fedwatt serve t.toml --out r", "coordinator"),
        ("fedwatt report r", "coordinator"),
        ("fedwatt demo", "demo"),
        ("fedwatt-agent enroll CODE", "privacy"),
        ("fedwatt-power ledger log.csv", "analysis"),
    ],
)
def test_a_command_names_its_missing_extra(base, tmp_path, arguments, extra):
    assert_one_message(command(*arguments.split(), programs=base, cwd=tmp_path), f"fedwatt[{extra}]")


def test_its_python_package_lists_every_name_and_names_a_missing_extra(base, tmp_path):
    code = """
import fedwatt, pydoc, rlcompleter
from fedwatt import *
assert "class Aggregator" in pydoc.plain(pydoc.render_doc(fedwatt))
assert rlcompleter.Completer(globals()).complete("fedwatt.sim", 0).startswith("fedwatt.simulate")
assert Task(bundle="bundle").seed == 0 and isinstance(Agent, type)
for function in export, simulate, serve, Run:
    try:
        function("task.toml", "run")
    except FedwattError as error:
        print(error)
"""
    result = command("python", "-c", code, programs=base, cwd=tmp_path)
    assert re.findall(r"needs fedwatt\[(\w+)\]", result.stdout) == ["export", *["coordinator"] * 3], result.stderr
