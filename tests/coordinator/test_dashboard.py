"""What the dashboard reads of a run, and the words for a run's state and target."""

import base64
import json
import random
import re
import sqlite3
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fedwatt_coordinator.dashboard.changes import ChangingTable
from fedwatt_coordinator.dashboard.live import LiveRuns
from fedwatt_coordinator.dashboard.notebook import Axis
from fedwatt_coordinator.dashboard.view import Watcher
from fedwatt_coordinator.dispatch.ports import LinkStatus
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.engine.pool import Pool
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.report.condition import condition_of
from fedwatt_coordinator.report.formatting import score, with_range
from fedwatt_coordinator.report.outlook import verdict
from fedwatt_coordinator.report.plans import print_status
from fedwatt_coordinator.report.projection import status
from fedwatt_coordinator.report.text import notes, print_report
from fedwatt_coordinator.service.heartbeat import HeartbeatWriter
from fedwatt_coordinator.service.roster import Roster
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import LocalSessions
from fedwatt_coordinator.store.heartbeat import Activity, last_heartbeat
from fedwatt_coordinator.store.reading import reading
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.messages import Usage
from fedwatt_wire.schema import to_json
from tests.support.runs import add_version
from tests.support.samples import DEVICE


@pytest.fixture
def run(tmp_path, mlp_bundle):
    with closing(ServedRun(Task(str(mlp_bundle.folder), server={"aggregation_goal": 2}), tmp_path / "run")) as opened:
        yield opened


def flat(value, path=()):
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, part in items for key, leaf in flat(part, (*path, name)).items()}
    return {path: value}


@pytest.mark.parametrize("seed", range(4))
def test_a_watcher_that_reads_only_changes_agrees_with_the_report_after_each_step(run, seed):
    rng, watcher, roster, started = random.Random(seed), Watcher(run.folder.path), Roster(run.db), []
    ended = set()
    for step in range(120):
        name, device = rng.choice("abcde"), replace(DEVICE, country=rng.choice(["FR", "IN", None]))
        session, usage = rng.choice(started or ["none"]), Usage(rng.random(), rng.random(), upload_bytes=step)
        match rng.randrange(8):
            case 0 | 1:
                started.append(f"x{rng.choice(['', '-final-'])}{step}")
                run.db.add_session(Lease(started[-1], name, run.latest.version, 0, step, step + 9), 1e9 + step)
                run.record(started[-1], device, usage)
            case 2 | 3:
                run.record(session, device, usage, rng.choice([None, "completed"]))
            case 4 if session in started and session not in ended:
                ended.add(session)
                run.db.end_session(session, step)
                run.db.settle(session, rng.choice(["dropped", "discarded", "delivered", "timed_out"]), "")
            case 5:
                roster.check_in(name, device, rng.choice(["ready", "idle: hot"]))
            case 6:
                roster.leave(name)
            case 7 if step % 3:
                run.elapsed_s = step
                add_version(run)
            case 7:
                run.db.price_again(use_series=False)
        run.db.commit()
        if rng.random() < 0.4:
            view, report = watcher.view(), summarise(run.folder.path)
            assert flat(view.summary) == pytest.approx(flat({key: report[key] for key in view.summary}))
            costs_g = dict(zip(view.devices.names, view.devices.columns["co2e_g"], strict=True))
            for name, cost_g in costs_g.items():
                assert cost_g == pytest.approx(sum(row["co2e_g"] for row in report["devices"] if row["device"] == name))
            assert view.devices.states == Watcher(run.folder.path).view().devices.states


def test_a_watcher_notices_that_a_simulation_was_started_again(lab):
    lab.simulate("run", stop={"max_versions": 5})
    watcher = Watcher(lab.run)
    watcher.view()
    report = lab.simulate("run", stop={"max_versions": 2})
    assert watcher.view().summary["co2e_g"] == pytest.approx(report["co2e_g"])


def test_the_changes_of_a_table_rebuild_it_from_any_earlier_update():
    rng, table, copies = np.random.default_rng(0), ChangingTable(), {0: np.empty((0, 2))}
    values = np.empty((0, 2))
    for update in range(1, 40):
        values = np.resize(values, (rng.integers(1, 9), 2)) if update > 1 else np.zeros((3, 2))
        values[rng.integers(len(values)), rng.integers(2)] = rng.choice([np.nan, 1, 2])
        table.set({"a": values[:, 0], "b": values[:, 1]}, update, is_anew=False)
        for known, copy in copies.items():
            changes = json.loads(json.dumps(table.changes(table.rows_after(known))))
            rebuilt = np.full((changes["length"], 2), -1.0)
            rebuilt[: len(copy)] = copy[: len(rebuilt)]
            rows = np.frombuffer(base64.b64decode(changes["rows"]), "<u4")
            rebuilt[rows] = np.frombuffer(base64.b64decode(changes["values"]), "<f4").reshape(-1, 2)
            np.testing.assert_array_equal(rebuilt, values)
        copies[update] = values.copy()
    assert not len(table.rows_after(39))


def test_a_page_gets_figures_only_if_it_lacks_them(lab):
    lab.simulate()
    runs = LiveRuns([lab.run])
    first = runs.update("", 0)
    assert len(first["figures"]["names"]) == len(summarise(lab.run)["devices"])
    assert "figures" not in runs.update(first["server"], first["number"])
    assert runs.update("an earlier server", first["number"])["figures"] == first["figures"]
    (lab.run / "run.db").unlink()
    assert "The run cannot be read" in runs.update(first["server"], first["number"])["state"]


BUSY = {"online": 3, "ready": 3, "sessions": 2}


@pytest.mark.parametrize(
    ("phase", "age_s", "counts", "words"),
    [
        ("training", 0, BUSY, "Training 3 devices online"),
        ("aggregating", 0, BUSY, "Making a version"),
        ("training", 60, BUSY, "not responding"),
        ("writing", 60, BUSY, "Finishing"),
        ("connecting", 60, {"is_connected": False}, "The broker is down"),
        ("training", 0, BUSY | {"silent_s": 45}, "The broker is silent"),
        ("training", 0, {"sessions": 1, "lost": 1, "silent_s": 90}, "The broker is silent"),
        ("idle", 0, {}, "Every device is offline"),
        ("idle", 0, {"online": 1}, "No device can train Online: 1 idle: on battery"),
        ("idle", 0, {"online": 1, "ready": 1}, "Too few devices"),
        ("idle", 0, {"online": 3, "ready": 3}, "none has been selected for 30 s"),
        ("training", 0, BUSY | {"failures": 3, "last_failure": "a: bad data"}, "are failing .* a: bad data"),
        ("training", 0, BUSY | {"lost": 1, "lost_names": ("a",)}, "Training, with a lost device"),
        ("training", 0, BUSY | {"lost": 2, "lost_names": ("a",)}, "Waiting for a lost device a and 1 more"),
        ("delivering", 0, BUSY, "Sending the final model"),
    ],
)
def test_each_condition_has_its_words(run, phase, age_s, counts, words):
    run.db.set_device("a", DEVICE, "idle: on battery", 0)
    run.db.set_device("b", DEVICE, "offline", 0)
    run.db.set_heartbeat(time.time() - age_s, to_json(Activity(phase, time.time() - 30, **counts)))
    run.db.commit()
    with reading(run.folder.path) as db:
        condition = condition_of(db, run.task, locked_unix_s=0)
        assert condition_of(db, run.task, locked_unix_s=time.time() + 1).title == "Starting"
    assert re.search(words, f"{condition.title} {condition.cause}")
    assert condition.remedy or condition.level == "good"


@pytest.mark.parametrize(
    ("phase", "stop_reason", "words"),
    [
        ("ended", "max_versions = 3", "Finished It met"),
        ("delivering", "max_versions = 3", "Finished, but cut short"),
        ("ended", None, "Interrupted It was stopped before"),
        ("training", None, "Interrupted .* killed or failed"),
        (None, None, "Interrupted It was stopped, or died"),
    ],
)
def test_a_run_that_nobody_holds_says_how_it_ended(run, phase, stop_reason, words):
    if phase:
        run.db.set_heartbeat(0, to_json(Activity(phase, 0)))
    run.db.commit()
    with closing(sqlite3.connect(run.folder.path / "run.db")) as db, db:
        db.execute("UPDATE run SET stop_reason = ?", (stop_reason,))
    with reading(run.folder.path) as db:
        condition = condition_of(db, run.task, locked_unix_s=None)
    assert re.match(words, f"{condition.title} {condition.cause}")


@pytest.mark.parametrize(("phase", "is_cut_short"), [("ended", False), ("delivering", True)])
def test_status_says_if_a_finished_run_was_cut_short(run, capsys, phase, is_cut_short):
    run.db.set_heartbeat(0, to_json(Activity(phase, 0)))
    run.finish("max_versions = 3")
    run.close()
    print_status(status(run.folder.path))
    assert ("Finished, but cut short" in capsys.readouterr().out) == is_cut_short


def test_the_wait_for_a_first_device_does_not_count_as_time_in_which_none_was_selected(run):
    pool, port = Pool(), SimpleNamespace(status=LinkStatus("", True, 0, 0))
    sessions = LocalSessions(run, lambda: True, time.monotonic)
    heart = HeartbeatWriter(
        run.db, SimpleNamespace(pool=pool), port, Roster(run.db), sessions, SimpleNamespace(reserve_g=0)
    )
    heart.enter("idle")
    arrived_unix_s = time.time()
    pool.add("a")
    heart.enter("idle")
    heart.beat()
    run.db.commit()
    with reading(run.folder.path) as db:
        assert last_heartbeat(db).activity.since_unix_s >= arrived_unix_s


def test_a_scheduled_run_says_when_its_next_window_is(run):
    now_unix_s = time.time()
    run.db.set_heartbeat(now_unix_s, to_json(Activity("idle", 0, online=1)))
    run.db.commit()
    with closing(sqlite3.connect(run.folder.path / "run.db")) as db, db:
        db.execute("INSERT INTO days VALUES (?, 1, '[1, 0, 0, 0, 1]')", (now_unix_s - 3600,))
    opens = time.strftime("%H:%M UTC", time.gmtime(now_unix_s + 3600))
    assert f"next window is at {opens}" in status(run.folder.path)["condition"]["cause"]


def test_a_run_that_an_earlier_release_holds_is_not_said_to_be_starting(run):
    run.db.commit()
    with closing(sqlite3.connect(run.folder.path / "run.db")) as db:
        db.execute("PRAGMA user_version = 2")
    assert status(run.folder.path)["condition"]["title"] == "In use, state unknown"


def test_the_last_update_holds_even_for_a_request_that_began_before_the_end(run, monkeypatch):
    add_version(run)
    run.db.commit()
    runs = LiveRuns([run.folder.path])
    first, under_way = runs.update("", 0), runs.condition()
    run.close()
    runs.close("the disk is full; free some space")
    monkeypatch.setattr(runs, "condition", lambda: under_way)
    last = runs.update(first["server"], first["number"])
    assert (first["isOver"], last["isOver"]) == (False, True)
    assert "the disk is full" in last["state"] and b"the disk is full" in runs.page()


def test_a_diverged_loss_is_readable_and_explained(lab):
    assert [score(value) for value in (0, 0.91254, -3e-7, 4.2e31)] == ["0.0000", "0.9125", "-3.00e-07", "4.20e+31"]
    assert "diverged" not in " ".join(notes(lab.simulate()))
    with closing(sqlite3.connect(lab.run / "run.db")) as db, db:
        db.execute("UPDATE versions SET metrics = json_set(metrics, '$.loss', NULL) WHERE version = 3")
    assert "The loss of version 3 is not finite" in " ".join(notes(summarise(lab.run)))


@pytest.mark.parametrize(
    ("stop", "reserve_g", "words"),
    [
        ({"target": 0.9}, 0, "The target was met"),
        ({"target": 0.975}, 0, "The budget should last: the target is expected at version 2"),
        ({"target": 0.975, "max_versions": 15}, 0, "will not last .* needs about 2. versions, and max_versions = 15"),
        ({"target": 0.975, "max_co2e_g": 1}, 0, "The budget should last"),
        ({"target": 0.975, "max_co2e_g": 1}, 1, "will not last .* max_co2e_g = 1 comes first"),
        ({"metric": "loss", "target": 0.1}, 0, "will not last .* not heading for the target"),
        ({"metric": "perplexity", "target": 2}, 0, "do not tell yet"),
        ({"target": 1.0}, 0, "do not tell yet"),
        ({"metric": "loss", "target": 1, "patience": 15}, 0, "must hold .* 15 scored .* should last.* version 14"),
        ({"metric": "loss", "target": 1, "patience": 15, "max_versions": 12}, 0, "will not last .* about 14 versions"),
        ({}, 0, "no target"),
    ],
)
def test_the_verdict_says_whether_the_budget_lasts_until_the_target(lab, stop, reserve_g, words):
    lab.simulate(stop={"max_versions": 10}, simulation={"devices": 2})
    with closing(sqlite3.connect(lab.run / "run.db")) as db, db:
        db.execute("UPDATE versions SET metrics = json_object('accuracy', 1 - 0.5 / max(version, 1), 'loss', 1)")
        db.execute(
            "UPDATE run SET stop_reason = NULL, task = json_patch(task, ?)",
            (json.dumps({"stop": {"max_versions": 100} | stop}),),
        )
        db.execute("INSERT INTO heartbeat VALUES (0, ?)", (to_json(Activity("idle", 0, reserve_g=reserve_g)),))
    assert re.search(words, " ".join(verdict(status(lab.run))))


def test_the_terminal_report_ranks_devices_by_cost_and_says_what_it_cut(lab, capsys):
    report = lab.simulate(simulation={"devices": 40, "countries": ["FR", "IN"]}, stop={"max_versions": 15})
    print_report(report)
    shown = capsys.readouterr().out
    assert "12 of 16 versions" in shown
    table = shown.partition("Devices, costliest first (20 of 40")[2]
    assert table[table.index("device-") :].split()[0] == max(report["devices"], key=lambda row: row["co2e_g"])["device"]


def test_flat_values_get_a_sensible_range_and_axis():
    assert with_range(16.1, "g", [16.09, 16.11]) == "16.1 g"
    assert (Axis.around([0.4, 0.4], 0, 1).low, Axis.around([0.4], 0, 1).high) == (0, 0.4)
