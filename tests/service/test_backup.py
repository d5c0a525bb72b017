"""Writing a backup of a service's folder."""

import resource
import shutil
import stat

import pytest

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.upkeep import backup
from fedwatt_coordinator.upkeep.backup import back_up
from fedwatt_coordinator.upkeep.restore import restore
from fedwatt_wire import FedwattError
from tests.support.runs import add_version
from tests.support.upkeep import files_of, opened, train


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


def test_a_run_that_has_lost_its_database_is_saved_as_it_is(folder, tmp_path):
    (folder.runs / "x").mkdir()
    (folder.runs / "x/model.safetensors").write_text("all that is left")
    assert back_up(folder, tmp_path / "backup").runs == {"x": None}
    restore(tmp_path / "backup", tmp_path / "new")
    assert files_of(tmp_path / "new/runs") == {"x/model.safetensors"}
