"""A service's inventory: what it records of devices, and their costs over all runs."""

import json
import logging
import shutil
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest
from click.testing import CliRunner

from fedwatt.cli.inventory import devices as command
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.inventory.listing import listing
from fedwatt_coordinator.inventory.query import Query
from fedwatt_coordinator.inventory.recorder import Recorder
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.store.session_kinds import AGGREGATOR_MARK, KEEPER_MARK
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Hello, Usage
from fedwatt_wire.schema import to_json
from tests.support.ledgers import KILOWATT, KWH_J, ledger

HELLO = Hello(KILOWATT, datasets=("photos", "notes"), tags=("lab",), version="1.2")


def devices(folder, **query):
    with listing(folder) as inventory:
        return {device["name"]: device for device in inventory.devices(Query(**query))}


def test_an_online_device_is_in_contact_until_the_last_sign_of_life_of_its_service(folder, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    with folder.lock():
        recorder = Recorder(folder)
        for name, state in ("quiet", "idle: on battery"), ("gone", "ready"), ("brief", "ready"):
            recorder.changed(name, HELLO, state)
        recorder.changed("old", Hello(KILOWATT), "training for x")
        recorder.left("brief", "offline", 0)
        recorder.write()
        now[0] = 2000
        recorder.left("gone", "offline", 80)
        recorder.write()
        now[0] = 3000
        recorder.left("gone", "offline", 0)  # such as a repeated will
        recorder.left("stranger", "offline", 0)
        recorder.note_connected()
        recorder.write()
        now[0] = 3002
        seen = devices(folder)
        now[0] = 3100  # it has lost the broker
        recorder.write()
        assert devices(folder)["quiet"]["last_contact_unix_s"] == 3000
    assert {name: (each["state"], each["idle"], each["last_contact_unix_s"]) for name, each in seen.items()} == {
        "brief": ("offline", None, 1000),
        "gone": ("offline", None, 1920),
        "old": ("training for x", None, 3002),
        "quiet": ("idle: on battery", "on battery", 3002),
    }
    assert [seen["brief"][key] for key in ("version", "datasets", "tags")] == ["1.2", ["photos", "notes"], ["lab"]]
    assert (seen["old"]["version"], seen["old"]["datasets"]) == (None, ["default"])
    assert seen["gone"]["hardware"] == {"model": "Rig", "threads": 4, "memory_bytes": None}

    now[0] = 9000  # the service was killed, and is then started again
    killed = devices(folder)["quiet"]
    assert (killed["state"], killed["online"], killed["last_contact_unix_s"]) == ("offline", False, 3000)
    with folder.lock():
        Recorder(folder).write()
        assert devices(folder)["quiet"] == killed


def test_each_session_counts_once_through_late_records_repricing_copies_and_deletion(folder):
    def cost():
        return [devices(folder)["a"][key] for key in ("sessions", "energy_j", "co2e_g")]

    def reported(*runs):
        rows = [row for run in runs for row in summarise(folder.runs / run)["devices"] if row["device"] == "a"]
        return pytest.approx([sum(row[key] for row in rows) for key in ("sessions", "energy_j", "co2e_g")])

    with ledger(folder.runs / "x", server_cpu_s=100) as run:
        run.session("a", "2026-01-02")
        for name, session in ("_aggregator-1", f"s{AGGREGATOR_MARK}1"), ("k1", f"s{KEEPER_MARK}1"):
            run.db.add_session(Lease(session, name, 0, 0, 0, 1), 0)
            run.db.record(session, KILOWATT, Usage(compute_s=5), "completed")
    with ledger(folder.runs / "x@2") as run:
        run.session("a", "2026-01-03", ending=None)
    with ledger(folder.runs / "simulated", simulation="hash") as run:
        run.session("a", "2026-01-03")
    shutil.copytree(folder.runs / "x", folder.runs / "x-copy")
    assert cost() == reported("x", "x@2")
    assert cost()[:2] == [2, 2 * KWH_J]

    with ledger(folder.runs / "x@2") as run:
        [session] = run.db.unlogged(f"s-{number}" for number in range(10_000))
        run.db.record(session, KILOWATT, Usage(compute_s=1800, upload_bytes=10**9), "completed")
    assert cost() == reported("x", "x@2")
    before = cost()
    with ledger(folder.runs / "x@2", network_nj_per_bit=1) as run:
        run.db.price_again(use_series=False)
    with ledger(folder.runs / "x") as run:
        run.session("a", "2026-01-04")
    (folder.runs / "x-copy/run.db").touch()
    assert cost() == reported("x", "x@2")
    assert cost()[1] < before[1] + KWH_J

    before, reports = cost(), [summarise(folder.runs / run) for run in ("x", "x@2")]
    shutil.rmtree(folder.runs / "x")
    (folder.runs / "x@2/run.db").write_bytes(b"damaged" * 1000)
    assert (cost(), list(devices(folder))) == (before, ["a"])
    with listing(folder) as inventory:
        assert "x@2/run.db: damaged" in inventory.problems[0]
        assert inventory.task_costs()["x"] == pytest.approx(
            {"energy_j": sum(r["energy_j"] for r in reports), "co2e_g": sum(r["co2e_g"]["total"] for r in reports)}
        )


def test_enrolled_devices_are_listed_with_their_certificates_before_they_connect(folder, tmp_path):
    fleet = FleetFolder(tmp_path / "fleet")
    fleet.init("lab", ["localhost"], 8883, None)
    fleet.enroll(["by-file", "renewed", "stolen", "relay", "k1"], tmp_path)
    privacy = {"masking": True, "keepers": [f"k1:{'1' * 64}", f"k2:{'2' * 64}"]}
    with ledger(folder.runs / "masked") as run:
        run.db.update_run(task=to_json(Task("bundle", privacy=privacy)))
    with fleet.changing() as change:
        changes = {"renewed": {"expires_unix_s": 5}, "relay": {"is_aggregator": True}}
        members = (replace(member, **changes.get(member.name, {})) for member in change.register.members)
        change.register = replace(change.register, members=tuple(members))
    folder.note_fleet_dir(fleet.path)
    assert devices(folder)["stolen"]["state"] == "never connected"
    fleet.revoke(["stolen"])

    seen = devices(folder, sort="expiry")
    assert [(name, each["state"], each["enrolled"]) for name, each in seen.items()] == [
        ("renewed", "never connected", True),
        ("by-file", "never connected", True),
        ("stolen", "revoked", False),
    ]
    assert seen["by-file"]["certificate_expires_unix_s"] == pytest.approx(time.time() + 20 * 365 * 86400, abs=600)
    assert "expired 1970-01-01" in CliRunner().invoke(command, ["--dir", str(folder.path)]).stdout


def test_the_command_filters_sorts_and_prints_text_as_it_is(folder):
    def printed(*options):
        result = CliRunner().invoke(command, ["--dir", str(folder.path), *options], catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    def names(*options):
        return [device["name"] for device in json.loads(printed(*options, "--json"))]

    assert (names(), "No device has checked in" in printed()) == ([], True)
    with ledger(folder.runs / "x") as run:
        run.session("c", "2026-01-02")
    markup = "[bold]100%_:smile:"
    with folder.lock(), Recorder(folder).running() as recorder:
        recorder.changed("a", HELLO, "ready")
        recorder.changed("b", Hello(replace(KILOWATT, model=markup)), "lacks dataset photos")
        recorder.write()
        assert names() == ["a", "b", "c"]
        assert names("--dataset", " Photos ") == names("--tag", "LAB") == names("--state", "Ready") == ["a"]
        assert names("--search", "%_") == names("--state", "idle") == ["b"]
        assert names("--sort", "co2e", "--limit", "2") == ["c", "a"]
        assert names("--dataset", "photo") == names("--search", "threads") == []
        [line] = [line for line in printed().splitlines() if markup in line]
        assert line.split()[:6] == ["b", "lacks", "dataset", "photos", "now", "unknown"]
        assert "the first 1 of 3" in printed("--limit", "1")
    assert "3 offline.\nThe service is not running." in printed()


def test_an_inventory_that_cannot_be_written_costs_one_warning_and_no_news(folder, caplog):
    path, recorder = folder.path / "inventory.db", Recorder(folder)
    path.write_bytes(b"damaged" * 1000)
    recorder.changed("a", HELLO, "ready")
    with caplog.at_level(logging.WARNING):
        recorder.write()
        recorder.write()
    assert ["inventory.db: damaged" in message for message in caplog.messages] == [True]
    path.unlink()
    recorder.write()
    assert list(devices(folder)) == ["a"]
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(FedwattError, match="upgrade fedwatt"):
        devices(folder)
