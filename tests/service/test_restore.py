"""What a restore must not undo: revocations, and the privacy that was spent."""

import json
import shutil
from contextlib import closing

import pytest

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.inventory.listing import listing
from fedwatt_coordinator.privacy.totals import Charge, Totals
from fedwatt_coordinator.upkeep.backup import back_up
from fedwatt_coordinator.upkeep.restore import restore
from fedwatt_wire import FedwattError
from tests.support.runs import add_version
from tests.support.upkeep import cli, files_of, opened, train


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
