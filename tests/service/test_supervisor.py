"""The states of tasks, and the supervisor with stand-ins for their processes."""

import contextlib
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedwatt
from fedwatt_coordinator.daemon import supervisor
from fedwatt_coordinator.daemon.process import Outcome
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.store.heartbeat import Activity
from fedwatt_coordinator.task.loading import stored_form
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import to_json


def entry_of(name, **keys):
    task = fedwatt.Task(bundle="b", **keys)
    return Entry(name, stored_form(task), "inputs", task.priority, time.time())


COMMANDS = [Entry.paused, Entry.resumed, Entry.cancelled]
NEXT = {
    "queued": lambda entry: entry.started(1000.0),
    "running": lambda entry: entry.finished("done"),
    "waiting": Entry.repeated,
}
THRICE = entry_of("a", repeat={"every": "1h", "times": 3})


@settings(max_examples=50)
@given(st.lists(st.sampled_from([*COMMANDS, None, None, None, None]), max_size=20))
def test_commands_neither_skip_nor_add_a_repeat(steps):
    entry, finished, was_cancelled = THRICE, set(), False
    for command in steps:
        if command is None and entry.state == "running":
            finished.add(entry.number)
        with contextlib.suppress(FedwattError):
            entry = (command or NEXT.get(entry.state, lambda same: same))(entry)
        assert finished >= set(range(1, entry.number))
        assert entry.number <= 3
        assert entry.state != "finished" or finished == {1, 2, 3}
        assert entry.state == "cancelled" or not was_cancelled
        was_cancelled = entry.state == "cancelled"


class Process:
    """Stands in for a `TaskProcess`, and ends when the test says so."""

    is_stopping = has_ended = has_hung = False
    outcome, cause, started_unix_s, run_path = None, "died", 0.0, Path()

    def __init__(self, entry, stays_finished):
        self.stays_finished = stays_finished

    def stop(self):
        self.is_stopping = self.has_ended = True

    def poll(self):
        return self.has_ended

    def close(self):
        pass


class Bench:
    def __init__(self, folder, max_tasks, *entries):
        self.queue, self.supervisor = folder.queue, supervisor.Supervisor(folder, Process, max_tasks)
        for entry in entries:
            self.queue.put(entry.name, lambda _, entry=entry: entry)

    def running(self):
        """Let the supervisor act, and return the tasks that then have a process."""
        for _ in range(2):
            self.supervisor.poll()
            self.supervisor.record_ends()
            self.supervisor.reconcile(may_start=True)
        return set(self.supervisor.processes)

    def end(self, name, outcome=None):
        vars(self.supervisor.processes[name]).update(has_ended=True, outcome=outcome)
        return self.running()


def test_tasks_start_by_priority_and_keep_their_places_over_a_restart(folder):
    bench = Bench(folder, 2, entry_of("a"), entry_of("b"), entry_of("c", priority=1), entry_of("d"))
    assert bench.running() == {"a", "c"}
    bench.queue.change("a", Entry.paused)
    assert bench.running() == {"b", "c"}
    bench = Bench(folder, 2, entry_of("e", priority=5))
    assert bench.running() == {"b", "c"}
    assert bench.end("b", Outcome("no good", has_failed=True)) == {"c", "e"}
    assert bench.end("c", Outcome("done")) == {"d", "e"}
    assert Bench(folder, 1).running() == {"e"}
    states = [entry.state for entry in folder.queue.entries()]
    assert states == ["paused", "failed", "finished", "queued", "running"]


def test_a_task_that_keeps_dying_fails_and_can_be_tried_again(folder, monkeypatch):
    bench = Bench(folder, 1, entry_of("a"))
    monkeypatch.setattr(supervisor, "BACKOFF_S", 0)
    assert bench.running() == {"a"}
    assert [bench.end("a") for _ in range(4)] == [{"a"}] * 3 + [set()]
    assert "4 times" in folder.queue.get("a").detail
    folder.queue.change("a", Entry.resumed)
    monkeypatch.setattr(supervisor, "BACKOFF_S", 1000)
    assert (bench.running(), bench.end("a"), folder.queue.get("a").state) == ({"a"}, set(), "running")


def test_tasks_without_devices_do_not_block_the_queue(folder, mlp_bundle, monkeypatch):
    monkeypatch.setattr(supervisor, "IDLE_CHECK_EVERY_S", 0)
    for name in "ab":
        with contextlib.closing(ServedRun(fedwatt.Task(bundle=mlp_bundle.folder), folder.run_path(name))) as run:
            run.db.set_heartbeat(time.time(), to_json(Activity("idle", since_unix_s=0)))
            run.db.commit()
    bench = Bench(folder, 1, entry_of("a", priority=2), entry_of("b", priority=1), entry_of("c"))
    assert [bench.running() for _ in range(4)][2:] == [{"c"}, {"c"}]
    monkeypatch.setattr(Process, "started_unix_s", time.time())
    assert bench.end("c", Outcome("done")) == {"a"}


def test_missed_repeats_make_one_run(folder):
    entry = entry_of("a", repeat={"every": "1h"}).started(time.time() - 10.5 * 3600).finished("done")
    bench = Bench(folder, 1, entry)
    assert (bench.running(), bench.end("a", Outcome("done"))) == ({"a"}, set())
    entry = folder.queue.get("a")
    assert (entry.state, entry.number) == ("waiting", 2)
    assert entry.due_unix_s == pytest.approx(entry.first_started_unix_s + 11 * 3600, abs=0.01)
    assert folder.task_of(entry).start_from == str(folder.runs / "a")


def test_a_repeat_does_not_wait_for_a_clock_that_was_wrong(folder):
    entry = entry_of("a", repeat={"every": "1h"}).started(time.time() + 1000.5 * 3600).finished("done")
    assert Bench(folder, 1, entry).running() == set()
    assert folder.queue.get("a").due_unix_s == pytest.approx(entry.started_unix_s - 1000 * 3600, abs=0.01)


def test_a_running_tasks_log_is_bounded(folder, monkeypatch):
    monkeypatch.setattr("fedwatt_coordinator.daemon.folder.MAX_LOG_BYTES", 4)
    with folder.log_path("a").open("ab", buffering=0) as log:
        log.write(b"too long")
        Bench(folder, 1, entry_of("a")).running()
        log.write(b"new")
    assert [path.read_bytes() for path in sorted(folder.logs.iterdir())] == [b"new", b"long"]
