"""A real run's report, its exported log and the offline ledger tell one story."""

import json
import time

import pytest

from tests.support.fleet import command
from tests.support.samples import blobs


def test_a_run_is_priced_again_alike_by_report_ledger_and_resuming(fleet):
    now_s = int(time.time())
    (fleet.folder / "grid.csv").write_text(f"time,g_per_kwh\n{now_s - 3600},2000\n{now_s + 3600},1\n")
    for name, model in ("a", "Pixel 7"), ("b", '=cmd("x")'):
        fleet.data(name, *blobs(50, 0))
        fleet.agent(name, "--device-model", model, "--country", "NA")
    settings = {"server": {"aggregation_goal": 2}, "stop": {"max_versions": 2}}
    fleet.task(**settings)
    fleet.serve().ends()
    original = fleet.report()
    assert original["co2e_range_g"][0] < original["co2e_g"]["total"] < original["co2e_range_g"][1]

    def figures(*arguments):
        result = command(*arguments, "--json", cwd=fleet.folder)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    other = ["--method", "paper", "--intensity", "NA=grid.csv", "--network-nj-per-bit", 50, "--server-pue", 2]
    for file, options in ("log.csv", []), ("log.csv", other), ("log.jsonl", other), ("log.parquet", other):
        figures("fedwatt", "report", fleet.run, "--sessions", file)
        report = figures("fedwatt", "report", fleet.run, *options)
        offline = figures("fedwatt-power", "ledger", file, "--server-cpu-s", report["server"]["cpu_s"], *options)
        assert {row["phase"]: row["co2e_g"] for row in offline["by_phase"]} | {
            "total": offline["co2e_g"]
        } == pytest.approx(report["co2e_g"])
        assert [offline["low_g"], offline["high_g"]] == pytest.approx(report["co2e_range_g"])
        assert {row["device_model"] for row in offline["by_device"]} == {"Pixel 7", '=cmd("x")'}
    assert "\"'=cmd" in (fleet.folder / "log.csv").read_text()
    assert report["countries"][0]["from_series"] == 4
    assert fleet.report() == original

    fleet.task(**settings, carbon={"method": "paper", "intensity": "NA=grid.csv", "network_nj_per_bit": 50})
    fleet.serve().ends()
    assert fleet.report()["countries"] == report["countries"]
