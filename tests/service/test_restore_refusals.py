"""Backups and folders that `restore` refuses, leaving nothing behind."""

import os
import random
import shutil
import sqlite3
import stat
import zipfile
from contextlib import closing

import pytest

from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.upkeep.archive import Writer
from fedwatt_coordinator.upkeep.backup import back_up
from fedwatt_coordinator.upkeep.restore import restore
from fedwatt_wire import FedwattError
from tests.support.upkeep import train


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


def test_a_backup_is_not_restored_into_another_users_folder_nor_written_into_its_own_source(
    folder, tmp_path, monkeypatch
):
    with pytest.raises(FedwattError, match="another folder"):
        back_up(folder, folder.logs / "backup")
    back_up(folder, tmp_path / "backup")
    (tmp_path / "new/dir").mkdir(parents=True)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert_refused(tmp_path / "backup", tmp_path, "new/dir: it belongs to another user")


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
