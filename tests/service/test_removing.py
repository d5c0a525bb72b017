"""Removing a task, after which its name may be another task's."""

import time
from contextlib import closing

import pytest

import fedwatt
from fedwatt_coordinator.daemon.late_records import LateRecords
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.inventory.listing import listing
from fedwatt_coordinator.report.projection import status
from fedwatt_coordinator.upkeep.removing import remove
from fedwatt_wire import FedwattError
from fedwatt_wire.files import lock_folder
from fedwatt_wire.messages import Log, Usage
from tests.support.fleet import rows_of
from tests.support.ledgers import KILOWATT, ledger
from tests.support.upkeep import opened
from tests.support.waiting import until


def open_session(folder, name, session):
    """Begin a session in a task's run, and return the usage record that its device would send."""
    with opened(folder, name) as run:
        run.db.add_session(Lease(session, "device", 0, 0, 0.0, 1.0, run.task.local), time.time())
        run.db.commit()
        return Log(run.id, session, KILOWATT, Usage(compute_s=1), "completed")


def cancel_and_remove(folder, name):
    service = fedwatt.Service(folder.path)
    service.cancel(name)
    return service.remove(name)["runs"]


def test_a_task_is_cancelled_and_removed_while_the_service_is_down(folder, add_task):
    service = fedwatt.Service(folder.path)
    add_task("a")
    open_session(folder, "a", "s")
    assert "fedwatt tasks" in status(folder.run_path("a"))["condition"]["remedy"]
    with pytest.raises(FedwattError, match="cancel it first"):
        service.remove("a")
    service.cancel("a")
    with lock_folder(folder.run_path("a"), ""), pytest.raises(FedwattError, match="in use"):
        remove(folder, folder.queue.get("a"))
    [kept] = service.remove("A")["runs"]
    assert rows_of(kept, "SELECT outcome FROM sessions") == [{"outcome": "interrupted"}]
    assert (service.tasks(), [*folder.inputs.iterdir()]) == ([], [])
    add_task("a")
    assert service.tasks()[0]["version"] is None


def test_a_new_task_does_not_inherit_the_costs_of_a_removed_one(folder, add_task):
    add_task("a")
    with ledger(folder.run_path("a")) as run:
        run.session("device", "2026-01-02")
    with listing(folder) as inventory:
        cost = inventory.task_costs()["a"]
    [kept] = cancel_and_remove(folder, "a")
    with listing(folder) as inventory:
        assert inventory.task_costs() == {kept.rpartition("/")[2]: cost}


def test_late_records_reach_both_the_removed_run_and_the_new_one(folder, add_task, monkeypatch):
    def receipts_for(*records):
        for record in records:
            late.add("device", record)
        late.work(served=[])
        receipts = []
        until(lambda: receipts.extend(late.receipts()) or not late.is_busy)
        return {receipt.session for _, receipt in receipts}

    monkeypatch.setattr("fedwatt_coordinator.daemon.late_records.BATCH_EVERY_S", 0)
    add_task("a")
    with closing(LateRecords(folder.runs)) as late:
        assert receipts_for(open_session(folder, "a", "first")) == {"first"}
        old = open_session(folder, "a", "old")
        [kept] = cancel_and_remove(folder, "a")
        add_task("a")
        assert receipts_for(old, open_session(folder, "a", "new")) == {"old", "new"}
    for run in kept, folder.run_path("a"):
        assert rows_of(run, "SELECT 1 FROM sessions WHERE imputed") == []
