"""Backup, restore and pruning of a service folder whose runs are moved on by hand."""

import json
import os
import random
import resource
import shutil
import sqlite3
import stat
import zipfile
from contextlib import closing
from dataclasses import replace

import pytest
from click.testing import CliRunner

from fedwatt.cli import upkeep
from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.daemon.submitting import submit
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.inventory.listing import listing
from fedwatt_coordinator.privacy.totals import Charge, Totals
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.store.latest import latest_state_dict
from fedwatt_coordinator.task.settings import Task
from fedwatt_coordinator.upkeep import backup
from fedwatt_coordinator.upkeep.archive import Writer
from fedwatt_coordinator.upkeep.backup import back_up
from fedwatt_coordinator.upkeep.pruning import Policy, prune
from fedwatt_coordinator.upkeep.restore import restore
from fedwatt_wire import FedwattError
from tests.support.runs import add_version


@pytest.fixture
def folder(tmp_path):
    return ServiceFolder(tmp_path / "dir", create=True)


@pytest.fixture
def add_task(folder, mlp_bundle):
    return lambda name, **keys: submit(folder, Task(str(mlp_bundle.folder), **keys), name)


def opened(folder, name):
    entry = folder.queue.get(name)
    return closing(ServedRun(folder.task_of(entry), folder.latest_run(entry)))


def train(folder, name, versions, reason=None):
    with opened(folder, name) as run:
        for _ in range(versions):
            add_version(run)
        if reason:
            run.finish(reason)
        run.db.commit()
        return run.latest


def cli(name, *arguments):
    return CliRunner().invoke(getattr(upkeep, name), list(map(str, arguments)), catch_exceptions=False)


def files_of(path):
    return {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("step", ["checkpoint_versions", "_Backup._copy_database", "Writer.add"])
def test_a_run_that_commits_versions_during_the_backup_is_restored_at_one_of_them(
    folder, add_task, tmp_path, monkeypatch, caplog, step
):
    add_task("x", server={"optimizer": "adam"})
    *owner, name = step.split(".")
    owner = getattr(backup, owner[0]) if owner else backup
    original, rounds = getattr(owner, name), iter(range(4 if step != "Writer.add" else 12))
    with opened(folder, "x") as run:

        def after_more_versions(*arguments):
            for _ in range(3 if next(rounds, None) is not None else 0):
                add_version(run)
            return original(*arguments)

        add_version(run)
        monkeypatch.setattr(owner, name, after_more_versions)
        version = back_up(folder, tmp_path / "backup").runs["x"]
        saved = run.db.version(version)
    shutil.rmtree(folder.path)
    assert restore(tmp_path / "backup", tmp_path / "else/where").tasks == ["x"]
    with opened(ServiceFolder(tmp_path / "else/where"), "x") as run:
        assert run.latest == saved
        add_version(run)
    assert not caplog.messages


def test_a_backup_is_private_and_replaces_only_a_backup(folder, add_task, tmp_path):
    add_task("x")
    train(folder, "x", 1)
    (folder.path / "mine.txt").write_text("not the service's")
    with pytest.raises(FedwattError, match="is no backup"):
        back_up(folder, folder.path / "mine.txt")
    back_up(folder, out := folder.path / "backup")
    out.chmod(0o644)
    (folder.runs / "x/run.db").write_bytes(b"damaged" * 1000)
    assert back_up(folder, out).runs == {"x": None}
    assert stat.S_IMODE(out.stat().st_mode) == 0o600
    assert not list(folder.path.glob(".*"))
    with pytest.raises(FedwattError, match="never overwrites"):
        restore(out, folder.path)
    restore(out, new := tmp_path / "new")
    assert files_of(new / "runs") == files_of(folder.runs) - {"x/lock"}
    assert not (new / "mine.txt").exists()
    assert stat.S_IMODE(new.stat().st_mode) == 0o700


def test_a_backup_that_does_not_fit_leaves_the_earlier_one(folder, tmp_path):
    back_up(folder, out := tmp_path / "backup")
    before, limits = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=str(out)):
            back_up(folder, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (out.read_bytes(), sorted(tmp_path.iterdir())) == (before, [out, folder.path])


def test_a_revoked_device_stays_so_or_the_operator_is_told(folder, tmp_path):
    fleet = FleetFolder(tmp_path / "fleet")
    fleet.init("lab", ["localhost"], 8883, None)
    fleet.enroll(["a", "b"], tmp_path)
    fleet.enroll(["local-1"], fleet.path / "aggregators", as_aggregators=True)
    folder.note_fleet_dir(fleet.path)
    assert "It holds the keys" in cli("backup", "--dir", folder.path, "--out", tmp_path / "backup").stdout
    shutil.copytree(fleet.path, tmp_path / "first")
    fleet.revoke(["b"])
    fleet.init("lab", ["fleet.example"], 8883, None)
    assert "Revoked since the backup: b." in cli("restore", tmp_path / "backup", "--dir", tmp_path / "near").stdout
    assert FleetFolder(tmp_path / "near").register().revoked == {"b"}
    assert fleet.register().members[1].user not in (tmp_path / "near/broker/access.acl").read_text()
    assert (tmp_path / "near/broker/broker.pem").read_bytes() == (fleet.broker_folder / "broker.pem").read_bytes()

    back_up(folder, tmp_path / "later")
    shutil.rmtree(fleet.path)
    (tmp_path / "first").rename(fleet.path)  # as when an older backup was restored there
    assert restore(tmp_path / "later", tmp_path / "newer").revoked_since is None
    assert FleetFolder(tmp_path / "newer").register().revoked == {"b"}

    (fleet.path / "authority.pem").unlink()
    with pytest.raises(FedwattError, match=r"authority\.pem: No such file"):
        back_up(folder, tmp_path / "keyless")
    shutil.rmtree(fleet.path)
    result = cli("restore", tmp_path / "backup", "--dir", tmp_path / "far", "--json")
    assert json.loads(result.stdout)["revoked_since"] is None
    assert "is valid again: run `fedwatt revoke --fleet-dir" in result.stderr
    assert ServiceFolder(tmp_path / "far").fleet_dir == tmp_path / "far"
    assert (tmp_path / "far/aggregators/local-1.fedwatt").is_file()


def test_the_fleet_can_be_restored_to_a_folder_of_its_own_or_stay_there(folder, tmp_path):
    (fleet := FleetFolder(tmp_path / "fleet")).init("lab", ["localhost"], 8883, None)
    fleet.enroll(["a"], tmp_path)
    folder.note_fleet_dir(fleet.path)
    back_up(folder, file := tmp_path / "backup")
    fleet.revoke(["a"])
    files = files_of(fleet.path)
    assert "backup: a." in cli("restore", file, "--dir", tmp_path / "one", "--fleet-dir", fleet.path).stdout
    shutil.rmtree(fleet.path)
    assert restore(file, tmp_path / "two", fleet.path).revoked_since is None
    assert (files_of(fleet.path), list(fleet.register().devices)) == (files, ["a"])
    for name in "one", "two":
        assert ServiceFolder(tmp_path / name).fleet_dir == fleet.path
        assert not files & files_of(tmp_path / name)

    FleetFolder(tmp_path / "other").init("lab", ["localhost"], 8883, None)
    for name, words in ("other", "move it away"), ("one", "give a new --fleet-dir"):
        with pytest.raises(FedwattError, match=words):
            restore(file, tmp_path / "three", tmp_path / name)
        assert not (tmp_path / "three").exists()


def test_what_a_killed_backup_or_restore_has_left_is_cleared_by_the_next(folder, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        back_up(folder, out / "monday")
    assert len(list(out.iterdir())) == 2
    back_up(folder, out / "tuesday")
    assert sorted(path.name for path in out.iterdir()) == ["monday", "tuesday"]
    (tmp_path / "new/.restoring/runs/x").mkdir(parents=True)
    restore(out / "tuesday", tmp_path / "new")
    assert not [*tmp_path.glob("new/.*"), *tmp_path.glob("new/runs/*")]


def test_a_backup_is_not_restored_into_another_users_folder_nor_written_into_its_own_source(
    folder, tmp_path, monkeypatch
):
    with pytest.raises(FedwattError, match="another folder"):
        back_up(folder, folder.logs / "backup")
    back_up(folder, tmp_path / "backup")
    (tmp_path / "new/dir").mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert_refused(tmp_path / "backup", tmp_path, "new/dir: it belongs to another user")


def test_a_run_that_has_lost_its_database_is_saved_as_it_is(folder, tmp_path):
    (folder.runs / "x").mkdir()
    (folder.runs / "x/model.safetensors").write_text("all that is left")
    assert back_up(folder, tmp_path / "backup").runs == {"x": None}
    restore(tmp_path / "backup", tmp_path / "new")
    assert files_of(tmp_path / "new/runs") == {"x/model.safetensors"}


def test_restoring_warns_if_the_fleets_total_may_lack_later_charges(folder, tmp_path, monkeypatch):
    with closing(Totals(folder.path)) as totals:
        totals.start_service(3)
        totals.add([Charge("a", "run", 1, "")])
    back_up(folder, tmp_path / "backup")
    assert restore(tmp_path / "backup", tmp_path / "here").missing_charges is None
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-machine"))
    assert "other-machine/fedwatt/_privacy" in cli("restore", tmp_path / "backup", "--dir", tmp_path / "far").stdout


@pytest.mark.slow
def test_no_private_task_can_spend_twice_unnoticed_whatever_its_state(folder, add_task, tmp_path, monkeypatch):
    keys = {"privacy": {"epsilon": 2, "devices": 4}, "server": {"aggregation_goal": 1}}
    for name in "paused", "unplanned", "ended":
        add_task(name, **keys)
    add_task("repeated", repeat={"every": "1d", "times": 2}, **keys)
    folder.queue.change("paused", Entry.paused)
    with opened(folder, "unplanned") as run:
        run.db.commit()
        first_id = run.id
    for name in "ended", "repeated":
        with opened(folder, name) as run:
            run.protection.make_plan(4, ())
            run.private_state.restore_noise(run.parts.mechanism.noise, 0)
            add_version(run)
            if name == "ended":  # with versions of its plan left
                run.finish("max_hours")
    folder.queue.change("ended", lambda entry: entry.finished("max_hours"))
    with listing(folder):
        back_up(folder, tmp_path / "backup")

    assert sorted(restore(tmp_path / "backup", tmp_path / "new").held) == ["paused", "repeated", "unplanned"]
    with opened(new := ServiceFolder(tmp_path / "new"), "unplanned") as run:
        assert run.id != first_id, "or the fleet's account would charge it and the original only once"
    with listing(new) as inventory:
        assert inventory.db.execute("SELECT count(*) FROM runs").fetchone()[0] == 3
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-machine"))
    with pytest.raises(FedwattError, match="privacy budget twice"):
        opened(new, "ended")


@pytest.mark.slow
def test_a_private_run_goes_on_only_where_it_is_known_to_be_the_latest(folder, add_task, tmp_path, monkeypatch):
    def restored(name):
        return restore(tmp_path / "backup", tmp_path / name).held, ServiceFolder(tmp_path / name)

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    for name in "begun", "queued":
        add_task(name, privacy={"epsilon": 2, "devices": 4}, server={"aggregation_goal": 1})
    with opened(folder, "begun") as run:
        run.protection.make_plan(4, ())
        run.private_state.restore_noise(run.parts.mechanism.noise, 0)
        add_version(run)
    back_up(folder, tmp_path / "backup")
    [noise] = (tmp_path / "home").rglob("*.noise")
    assert noise.read_bytes()[:64] not in (tmp_path / "backup").read_bytes()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other-machine"))
    held, moved = restored("moved")
    assert [entry.state for entry in moved.queue.entries()] == ["paused", "paused"]
    assert "resume it only if" in held["queued"]
    with pytest.raises(FedwattError, match="privacy budget twice if the original went further"):
        opened(moved, "begun")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    assert list(restored("here")[0]) == ["queued"]
    assert train(moved, "begun", 1).version == 2
    held, late = restored("late")
    assert "has reached version 2" in held["begun"]
    for copy in late, folder:
        with pytest.raises(FedwattError, match="older copy"):
            opened(copy, "begun")


def rewritten(source, path, extra=None, header=None, **options):
    """Copy a backup with one more entry, and with a header that fits."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for entry in old.infolist()[:-1]:
            new.writestr(entry, old.read(entry))
        if extra:
            new.writestr(extra, bytes(10**6), **options)
        if header:
            new.writestr("backup.json", header)
        else:
            Writer(new).finish(0, None)
    return path


def assert_refused(file, tmp_path, words):
    before = set(tmp_path.rglob("*"))
    with pytest.raises(FedwattError, match=words):
        restore(file, tmp_path / "new/dir")
    assert set(tmp_path.rglob("*")) == before


def test_an_archive_that_is_no_sound_backup_is_refused_and_leaves_nothing(folder, tmp_path):
    back_up(folder, good := tmp_path / "backup")
    bad, link = tmp_path / "bad", zipfile.ZipInfo("runs/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    for name in "../out", f"{tmp_path}/out", "runs/../../out", "runs//x", ".bashrc", "runs/" + "a/" * 40:
        assert_refused(rewritten(good, bad, name), tmp_path, "has no place")
    assert_refused(rewritten(good, bad, link), tmp_path, "is a link")
    assert_refused(rewritten(good, bad, "service/queue.db/x"), tmp_path, "twice")
    assert_refused(rewritten(good, bad, "logs/x", compress_type=zipfile.ZIP_DEFLATED), tmp_path, "not stored as it is")
    assert_refused(rewritten(good, bad, header='{"format": 2}'), tmp_path, "upgrade fedwatt")
    assert_refused(rewritten(good, bad, header="[]"), tmp_path, "backup.json")
    assert_refused(rewritten(good, bad, header=f'{{"format": 1, "created_unix_s": {2**52}}}'), tmp_path, "from 0 to")
    assert_refused(rewritten(good, bad, "inventory.db"), tmp_path, "bad: inventory.db: damaged")
    assert_refused(shutil.make_archive(bad, "zip", folder.path) and tmp_path / "bad.zip", tmp_path, "no backup.json")
    assert_refused(folder.queue.path, tmp_path, "not from `fedwatt backup`")
    assert_refused(tmp_path / "missing", tmp_path, "no such file")

    folder.queue.put("x", lambda _: Entry("x", "{}", "x-1/../../..", 0, 0))
    back_up(folder, bad := tmp_path / "escaping")
    assert_refused(bad, tmp_path, "its task 'x' is not valid")


def test_a_backup_with_any_damage_is_refused_or_restored_whole(folder, tmp_path):
    (folder.logs / "x.log").write_text("a line")
    back_up(folder, tmp_path / "backup")
    data, rng, refusals = (tmp_path / "backup").read_bytes(), random.Random(1), 0
    for _ in range(60):
        at = rng.choice([rng.randrange(len(data)), len(data) - 1 - rng.randrange(600)])
        rest = rng.choice([b"", *[bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]] * 4])
        (tmp_path / "bad").write_bytes(data[:at] + rest)
        try:
            restore(tmp_path / "bad", tmp_path / "new")
        except FedwattError:
            refusals += 1
        else:
            assert (tmp_path / "new/logs/x.log").read_text() == "a line"
            shutil.rmtree(tmp_path / "new")
        assert not (tmp_path / "new").exists()
    assert refusals > 30


def test_a_newer_run_is_refused(folder, add_task, tmp_path):
    add_task("x")
    train(folder, "x", 1)
    with closing(sqlite3.connect(folder.runs / "x/run.db")) as db:
        db.execute("PRAGMA user_version = 99")
    back_up(folder, tmp_path / "backup")
    assert_refused(tmp_path / "backup", tmp_path, "runs/x/run.db: run format 99 is newer")


def checkpoints(folder):
    return {run.name: sorted(int(path.stem) for path in run.glob("checkpoints/*")) for run in folder.runs.iterdir()}


@pytest.mark.slow
def test_pruning_keeps_the_ledgers_and_all_that_a_task_still_needs(folder, add_task):
    for name in "repeated", "paused", "killed", "live":
        add_task(name)
    for _ in range(3):
        train(folder, "repeated", 2, "max_versions")
        folder.queue.change("repeated", Entry.repeated)
    for name in "paused", "killed", "live":
        train(folder, name, 3)
    folder.queue.change("killed", Entry.cancelled)
    (folder.runs / "live/set-aside").mkdir()
    for name in "1-000009.weights", "1-model.safetensors":
        (folder.runs / "live/set-aside" / name).write_bytes(b"x")
    reports, weights = {run: summarise(run) for run in folder.runs.iterdir()}, latest_state_dict(folder.runs / "killed")

    with opened(folder, "live"):
        before = files_of(folder.path)
        assert prune(folder, Policy(0, min_age_s=3600)) == {}
        planned = prune(folder, Policy(0), is_dry_run=True)
        assert files_of(folder.path) == before
        assert prune(folder, Policy(0)) == planned
    unfinished = {"paused": [2, 3], "live": [2, 3]}
    # The cancelled run has no model file, so its checkpoint is its result. The fourth repeat starts from the third.
    assert checkpoints(folder) == {"repeated": [], "repeated@2": [], "repeated@3": [2], "killed": [3]} | unfinished
    assert files_of(folder.runs / "live/set-aside") == {"1-model.safetensors"}
    assert sorted(path.name.partition("-")[0] for path in folder.inputs.iterdir()) == ["live", "paused", "repeated"]
    assert latest_state_dict(folder.runs / "killed").keys() == weights.keys()
    assert len(list(folder.runs.glob("*/model.safetensors"))) == 3

    prune(folder, Policy(0, includes_models=True))
    assert [path.parent.name for path in folder.runs.glob("*/model.safetensors")] == ["repeated@3"]
    assert {run: summarise(run) for run in reports} == reports
    with pytest.raises(FedwattError, match="prune --models"):
        latest_state_dict(folder.runs / "repeated")
    assert train(folder, "repeated", 1, "max_versions").version == 1
    prune(folder, Policy(0, includes_models=True))
    assert checkpoints(folder) == {name: [] for name in checkpoints(folder)} | unfinished | {"repeated@4": [1]}
    assert [train(folder, name, 1).version for name in ("repeated", "paused")] == [2, 4]


@pytest.mark.slow
def test_a_run_whose_model_file_is_damaged_keeps_its_checkpoint(folder, add_task):
    add_task("x")
    train(folder, "x", 2, "max_versions")
    folder.queue.change("x", lambda entry: replace(entry, state="cancelled"))
    model = folder.runs / "x/model.safetensors"
    model.write_bytes(model.read_bytes()[:-4] + b"junk")
    result = cli("prune", "--dir", folder.path, "--keep", "0", "--older-than", "30")
    assert (result.exit_code, "with its unit" in result.stderr) == (2, True)
    assert "Deleted 2 items" in cli("prune", "--dir", folder.path, "--keep", "0").stdout
    assert checkpoints(folder) == {"x": [2]}
