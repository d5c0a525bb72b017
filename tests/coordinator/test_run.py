import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.service.estimates import ObservedUsage, with_last_moments
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.store.database import Database
from fedwatt_coordinator.task.server import Server
from fedwatt_coordinator.task.settings import Carbon, Task
from fedwatt_power import find_country
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import Offer, Usage
from tests.support.runs import add_version
from tests.support.samples import BLOB, DEVICE, blobs


@pytest.fixture
def task(mlp_bundle):
    return Task(
        str(mlp_bundle.folder),
        carbon=Carbon(server_country="PL", server_core_w=20, server_pue=1.5, network_nj_per_bit=100),
    )


def test_the_report_matches_a_ledger_worked_by_hand(task, tmp_path):
    with closing(ServedRun(task, tmp_path)) as run:
        run.db.add_session(Lease("s", "a", 0, 0, 0, 1), 0)
        run.record("s", DEVICE, Usage(compute_s=1000))
        run.record("s", DEVICE, Usage(4, 10, 6, 100, 15, download_bytes=10**6, upload_bytes=2 * 10**6), "completed")
        run.record("s", DEVICE, Usage(compute_s=1000))
        run.server_cpu_s = 2
        run.finish("done")
        budget_g = run.co2e_g
    report = summarise(tmp_path)
    joules = {"client_compute": 1.6 * 10, "upload": 1.0 * 6 + 1.6, "download": 0.5 * 4 + 0.8, "server": 2 * 20 * 1.5}
    grams = {part: j / 3.6e6 * find_country("PL" if part == "server" else "FR").g_per_kwh for part, j in joules.items()}
    assert report["energy_by_part_j"] == pytest.approx(joules | {"total": 86.4})
    assert report["co2e_g"] == pytest.approx(grams | {"total": sum(grams.values())})
    assert budget_g == pytest.approx(report["co2e_g"]["total"])
    assert report["time_s"] == {"download": 4, "compute": 10, "upload": 6, "waiting": 100}


@pytest.mark.parametrize(
    ("left_s", "offered_s", "usual", "compute_s", "cpu_s"),
    [
        (None, None, None, 88, 88 * 4),
        (20, None, None, 8, 8 * 4),
        (None, None, Usage(compute_s=5, cpu_s=10), 5, 10),
        (None, 42, Usage(compute_s=5, cpu_s=10), 30, 60),
    ],
)
def test_a_missing_log_is_imputed_from_what_was_seen(left_s, offered_s, usual, compute_s, cpu_s):
    seen = ObservedUsage(10, has_weights=True, left_s=left_s)
    seen.saw_download(7, 12)
    if offered_s:
        seen.saw_offer(Offer("s", BLOB, 1, 1), offered_s)
    usage = seen.impute(DEVICE, usual, 100)
    assert (usage.download_s, usage.download_bytes, usage.compute_s, usage.cpu_s) == (2, 7, compute_s, cpu_s)


def test_a_device_that_never_had_the_weights_did_not_train():
    assert ObservedUsage(10).impute(DEVICE, None, 250) == Usage(download_s=0.5)


def test_a_stale_snapshot_does_not_erase_what_was_seen():
    estimate = Usage(1, 200, cpu_s=800, download_bytes=500)
    assert with_last_moments(Usage(), estimate) == Usage(1, 3, cpu_s=12, download_bytes=500)
    assert with_last_moments(Usage(2, 6, cpu_s=6, steps=9), estimate) == Usage(
        2, 9, cpu_s=9, download_bytes=500, steps=9
    )


def test_new_held_out_data_is_scored_on_resuming(task, tmp_path):
    x, y = blobs(50, 0)
    task, losses = replace(task, eval_data=str(tmp_path / "test.npz")), []
    for labels in y, y[::-1]:
        np.savez(task.eval_data, x=x, y=labels)
        with closing(ServedRun(task, tmp_path / "run")) as run:
            run.start()
            if not losses:
                add_version(run)
            run.finish("done")
        losses.append(summarise(tmp_path / "run")["metrics"]["loss"])
    assert losses[0] != losses[1]


def test_a_crash_between_checkpoint_and_row_keeps_the_earlier_version(task, tmp_path, monkeypatch):
    with closing(ServedRun(task, tmp_path)) as run, monkeypatch.context() as patch:
        add_version(run)
        committed = run.latest
        patch.setattr(Database, "commit_version", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            add_version(run)
    with closing(ServedRun(task, tmp_path)) as run:
        assert run.latest == committed
        add_version(run)
    assert summarise(tmp_path)["sessions"]["by_outcome"] == {"accepted": 2}


def test_the_optimisers_state_survives_a_restart(task, tmp_path):
    task = replace(task, server=Server(optimizer="adam"))
    with closing(ServedRun(task, tmp_path / "whole")) as whole:
        for _ in range(3):
            add_version(whole)
    for _ in range(3):
        with closing(ServedRun(task, tmp_path / "pieces")) as pieces:
            add_version(pieces)
    assert pieces.latest.sha256 == whole.latest.sha256
    for version in 2, 3:
        pieces.folder.checkpoint(version, "optimizer").write_bytes(b"")
    with pytest.raises(FedwattError, match=r"000003\.optimizer: missing or damaged"):
        ServedRun(task, tmp_path / "pieces")


def test_a_damaged_checkpoint_is_named(task, tmp_path):
    with closing(ServedRun(task, tmp_path)) as run:
        add_version(run)
    for version in 0, 1:
        run.folder.checkpoint(version).write_bytes(bytes(run.download[0].size_bytes))
    with pytest.raises(FedwattError, match=r"000001\.weights: missing or damaged"):
        ServedRun(task, tmp_path)


def test_a_run_without_a_version_takes_another_task(task, tmp_path, awkward_bundle):
    ServedRun(task, tmp_path).close()
    with closing(ServedRun(Task(str(awkward_bundle.folder)), tmp_path)) as run:
        assert run.bundle.manifest == awkward_bundle.manifest
        add_version(run)
    with pytest.raises(FedwattError, match="the bundle"):
        ServedRun(task, tmp_path)


def test_files_of_the_user_are_not_overwritten(task, tmp_path):
    shutil.copytree(task.bundle, tmp_path / "bundle")
    with pytest.raises(FedwattError, match="not a run's"):
        ServedRun(task, tmp_path)


def test_a_newer_format_is_refused(task, tmp_path):
    ServedRun(task, tmp_path).close()
    with closing(sqlite3.connect(tmp_path / "run.db")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(FedwattError, match="upgrade fedwatt"):
        summarise(tmp_path)
