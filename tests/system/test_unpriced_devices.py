"""A client that states no watts and only some capabilities, as a browser does, under a real coordinator."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

from fedwatt_coordinator.service.summary import BROWSER_CAPABILITIES
from fedwatt_power.pricing import SCREEN_W
from tests.support.fleet import command
from tests.support.waiting import until


def take_session(puppet, **usage):
    assign = puppet.expect("assign")
    assert puppet.upload(assign, bytes(assign["weights"]["size_bytes"]))["verdict"] == "received"
    for _ in range(2):
        puppet.log(assign, compute_s=1, cpu_s=1, runtime="web/wasm", **usage)
    receipt = puppet.expect("receipt")
    assert receipt["session"] == assign["session"]
    return receipt


def test_its_model_is_looked_up_and_its_screen_counts_once(fleet):
    fleet.task(server={"concurrency": 3, "aggregation_goal": 3}, stop={"max_versions": 1})
    coordinator = fleet.serve()
    coordinator.says("version 0")
    started_s = time.monotonic()
    known = fleet.puppet("known", device={"model": "Pixel 7", "threads": 1, "time_zone": "Asia/Calcutta"})
    hidden = fleet.puppet("hidden", device={"threads": 1, "power": None})
    liar = fleet.puppet("liar", device={"threads": 1})
    receipts = {"known": take_session(known, screen_s=0.01), "hidden": take_session(hidden)}
    take_session(liar, screen_s=1e9)
    coordinator.ends()

    rows = {name: fleet.sessions(name)[0] for name in ("known", "hidden", "liar")}
    for name, receipt in receipts.items():
        assert (receipt["energy_j"], receipt["co2e_g"]) == (rows[name]["energy_j"], rows[name]["co2e_g"])
        assert receipt["is_imputed"] == (name == "hidden")
    assert (rows["known"]["country"], rows["hidden"]["country"]) == ("IN", None)
    assert rows["known"]["imputed_j"] == pytest.approx(0.01 * SCREEN_W)
    assert rows["known"]["profile_j"] > 0 == rows["hidden"]["profile_j"]
    assert rows["liar"]["screen_s"] < time.monotonic() - started_s + 60

    report = fleet.report()
    assert report["screens"]["lit_s"] == pytest.approx(0.01 + rows["liar"]["screen_s"])
    assert "screens lit" in " ".join(command("fedwatt", "report", fleet.run).stdout.split())
    # The session log alone gives the same total.
    fleet.operate("report", fleet.run, "--sessions", "log.csv")
    again = command("fedwatt-power", "ledger", "log.csv", "--json", cwd=fleet.folder)
    assert json.loads(again.stdout)["energy_j"] == pytest.approx(report["energy_j"])


def test_resuming_a_run_gives_it_no_new_allowance_of_screen_time(fleet):
    def lie_until(max_versions):
        fleet.task(server={"concurrency": 1, "aggregation_goal": 1}, stop={"max_versions": max_versions})
        coordinator = fleet.serve()
        coordinator.says("version")
        with closing(fleet.puppet("liar", device={"threads": 1})) as liar:
            take_session(liar, screen_s=1e9)
            coordinator.ends()

    lie_until(1)
    with closing(sqlite3.connect(fleet.folder / fleet.run / "run.db")) as db:
        db.executescript("UPDATE run SET elapsed_s = 1000; UPDATE sessions SET screen_s = 1000")
    lie_until(2)
    assert 1000 < fleet.report()["screens"]["lit_s"] < 2000


def test_a_green_schedule_leaves_it_out_but_not_an_agent_from_before_that_capability(fleet):
    (fleet.folder / "grid.csv").write_text("time,g_per_kwh\n2020-01-01T00:00Z,100\n2020-01-01T01:00Z,200\n")
    fleet.task(schedule={}, carbon={"intensity": "grid.csv"})
    fleet.serve().says("version 0")
    fleet.puppet("page", device={"threads": 1}, capabilities=BROWSER_CAPABILITIES)
    until(lambda: fleet.rows("SELECT state FROM devices") == [{"state": "lacks planning"}])
    fleet.puppet("agent", capabilities=BROWSER_CAPABILITIES)
    [agent] = until(lambda: fleet.rows("SELECT state FROM devices WHERE device = 'agent'"))
    assert "lacks" not in agent["state"] and not fleet.sessions("page")
