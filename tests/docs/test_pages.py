"""The Markdown pages stay in step with each other and with the code. tests/system/test_guide.py runs their examples."""

import dataclasses
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

from fedwatt_coordinator.task import settings, simulation
from fedwatt_wire.messages import Compression, LocalConfig

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), ROOT / "examples/README.md"])
SOURCE_FOLDERS = "benchmarks", "coordinator", "deploy", "edge_agent", "examples", "export", "power_profiles", "tests"

# The docs of release 0.1.0 showed these, so users' scripts may rely on them.
NAMES_OF_0_1_0 = {
    "fedwatt_agent.bench": "bench",
    "fedwatt_agent.data": "read_inputs",
    "fedwatt_agent.service": "Agent Agent.run Agent.stop AgentSettings",
    "fedwatt_coordinator.dashboard.page": "write_page",
    "fedwatt_coordinator.delay": "Processor.fit Processor.frequency_hz closed_form compute_s round_s rounds "
    "shannon_bps uplink_s",
    "fedwatt_coordinator.fleet.folder": "FleetFolder.enroll FleetFolder.init FleetFolder.revoke",
    "fedwatt_coordinator.forecast": "predict",
    "fedwatt_coordinator.report": "summarise",
    "fedwatt_coordinator.report.projection": "status",
    "fedwatt_coordinator.service": "Coordinator.serve Coordinator.stop",
    "fedwatt_coordinator.simulation": "simulate",
    "fedwatt_coordinator.sweep": "load_grid sweep",
    "fedwatt_coordinator.tables.schema_file": "load_schema",
    "fedwatt_coordinator.tables.scoring": "Scorer.rows",
    "fedwatt_coordinator.task": "load_task",
    "fedwatt_coordinator.tuning.tuner": "Options tune",
    "fedwatt_epos": "EposError Holarchy Rmse Rss Variance Xcorr improvement_index read_folder relative_performance "
    "solve",
    "fedwatt_export": "export",
    "fedwatt_power": "PowerError find_phone read_profile",
    "fedwatt_power.analysis": "Assumptions Intensity compare ledger priced_sessions read_tegrastats",
    "fedwatt_wire": "FedwattError",
    "fedwatt_wire.broker": "Broker.parse",
    "fedwatt_wire.bundle": "Bundle.open",
    "fedwatt_wire.topics": "Topics",
}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """Return the file and the anchor of each relative link."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert not set(DOCS.rglob("*.md")) - {index} - {file for file, _ in links(index)}


def test_pages_that_the_code_names_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    texts = [file.read_text(encoding="utf-8") for file in files if file.suffix in (".py", ".sh", ".service", ".toml")]
    named = {path for text in texts for path in re.findall(r"\bdocs/[a-z/-]+\.md", text)}
    assert "docs/protocol.md" in named
    assert not [path for path in named if not (ROOT / path).exists()]


def test_the_api_reference_is_up_to_date():
    script = runpy.run_path(str(DOCS / "build_api.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run `python docs/build_api.py`"


def test_the_task_reference_has_every_key():
    tables = [settings.Task, settings.Server, settings.Stop, settings.Carbon, settings.Schedule, settings.Simulation]
    tables += [simulation.Radio, LocalConfig, Compression, settings.Privacy, settings.Repeat]
    keys = {field.name for table in tables for field in dataclasses.fields(table)} - {"auto_steps"}
    code = " ".join(re.findall(r"`(.*?)`", prose(DOCS / "reference/task-file.md")))
    assert not keys - set(re.findall(r"\w+", code))


def test_the_map_of_the_code_has_every_package():
    text = prose(ROOT / "CONTRIBUTING.md")
    packages = [file.parent for folder in SOURCE_FOLDERS for file in (ROOT / folder).glob("fedwatt*/**/__init__.py")]
    assert packages
    assert not [package for package in packages if not re.search(rf"[`/]{package.name}/?`", text)]


@pytest.mark.parametrize("module", NAMES_OF_0_1_0)
def test_the_names_that_release_0_1_0_documented_still_work(module):
    page = (DOCS / "reference/lower-level-python.md").read_text(encoding="utf-8")
    for name in NAMES_OF_0_1_0[module].split():
        assert callable(pkgutil.resolve_name(f"{module}:{name}"))
        assert name.rpartition(".")[2] in page
