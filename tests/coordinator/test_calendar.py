"""The schedulers of several tasks share one day, with real I-EPOS nodes on a virtual clock."""

import time
from collections import deque
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from fedwatt_agent.planning.planner import Planner, PlanningInput
from fedwatt_agent.planning.timetable import day_cost, day_plans
from fedwatt_coordinator.engine.events import Planned
from fedwatt_coordinator.planning.calendar import ServiceCalendar
from fedwatt_coordinator.planning.days import DAY_S
from fedwatt_coordinator.planning.scheduler import Scheduler
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.task.settings import Task
from fedwatt_epos.step import Plans, Weights
from fedwatt_epos.windows import BETA, SLOTS
from fedwatt_wire.link import Received
from fedwatt_wire.messages import Hello
from fedwatt_wire.planning import Place
from fedwatt_wire.topics import EVERYONE
from tests.support.samples import DEVICE

pytestmark = pytest.mark.slow


class PlanningFleet:
    """Devices that are available all day. `windows` has every window that each has selected, with its day's name."""

    def __init__(self, folder, bundle, stack):
        self.folder, self.bundle, self.stack = folder, bundle, stack
        self.now_s, self.mail, self.mute = 0.0, deque(), set()
        self.planners, self.windows, self.tasks, self.planned = {}, {}, {}, []

    def add_task(self, name, devices, unusable="", **keys):
        series = self.folder / "past.csv"  # so all hours of the day count at the yearly mean
        series.write_text("time,carbon_intensity\n2020-01-01T00:00Z,50\n2020-01-01T01:00Z,50")
        task = Task(str(self.bundle.folder), carbon={"intensity": [f"FR={series}"]}, **keys)
        run = self.stack.enter_context(closing(ServedRun(task, self.folder / name)))
        online = dict.fromkeys(devices + unusable, DEVICE)
        scheduler = Scheduler(run, online, self.planned.append, ServiceCalendar(self.folder))
        self.tasks[name] = self.stack.enter_context(closing(scheduler)), devices
        for device in devices:
            self.planners.setdefault(device, Planner(self, device, lambda place, d=device: self.input_for(d, place)))
            scheduler.admits(device, self.hello(device))

    def hello(self, device):
        return replace(Hello(DEVICE), day=self.windows[device][-1][0] if device in self.windows else None)

    def input_for(self, device, place):
        options, costs = day_plans(place.day, np.ones(SLOTS, bool), 1.0)

        def select(index):
            self.windows.setdefault(device, []).append((place.day.name, options[index]))
            for scheduler, devices in self.tasks.values():
                if device in devices:
                    scheduler.admits(device, self.hello(device))

        return PlanningInput(
            Plans.of([options], [costs]), day_cost(place.day), Weights(np.zeros(1), np.full(1, BETA)), select
        )

    def send(self, device, message, peer=None):
        self.mail.append((peer, device, message))

    def run(self, seconds):
        for _ in range(seconds):
            self.now_s += 1
            for scheduler, devices in self.tasks.values():
                for device in sorted({*scheduler.outdated()} & {*devices}):
                    scheduler.admits(device, self.hello(device))
                self.post(scheduler.tick())
            assert len({message.plan for *_, message in self.mail if isinstance(message, Place)}) <= 1
            for planner in self.planners.values():
                planner.tick()
            while self.mail:
                receiver, sender, message = self.mail.popleft()
                if receiver is None:
                    for scheduler, _ in self.tasks.values():
                        self.post(scheduler.handle(sender, message))
                elif receiver not in self.mute:
                    self.planners[receiver].receive(Received(sender, message))

    def post(self, sends):
        for device, message in sends:
            self.mail += [(each, each, message) for each in (self.planners if device == EVERYONE else [device])]

    def load(self, devices):
        return sum(self.windows[device][-1][1] for device in devices)


@pytest.fixture
def fleet(tmp_path, mlp_bundle, monkeypatch):
    with ExitStack() as stack:
        made, start_unix_s = PlanningFleet(tmp_path, mlp_bundle, stack), time.time()
        monkeypatch.setattr(time, "monotonic", lambda: made.now_s)
        monkeypatch.setattr(time, "time", lambda: start_unix_s + made.now_s)
        yield made


def test_each_task_has_its_quorum_under_the_lowest_cap_and_each_device_one_window_a_day(fleet):
    fleet.add_task("one", "abc", dataset="x", schedule={"min_devices": 3, "max_devices": 9})
    fleet.add_task("two", "def", dataset="y", schedule={"min_devices": 3, "max_devices": 4})
    fleet.add_task("three", "abc", dataset="x", schedule={"min_devices": 3})
    for days in 1, 2:
        fleet.run(30)
        assert {len(windows) for windows in fleet.windows.values()} == {days}
        assert len({windows[-1][0] for windows in fleet.windows.values()}) == 1
        assert set(fleet.load("abc")) == set(fleet.load("def")) == {0, 3}
        day = ServiceCalendar(fleet.folder).read()
        assert day.total.tolist() == fleet.load("abcdef").tolist()
        assert day.total.max() <= day.cap == 4
        fleet.now_s += DAY_S


@pytest.mark.parametrize("jump_s", [DAY_S, -9 * DAY_S])
def test_a_new_day_is_planned_for_only_the_usable_devices_also_after_the_clock_is_put_back(fleet, monkeypatch, jump_s):
    fleet.add_task("one", "ab", unusable="xy", schedule={})
    fleet.run(10)
    monkeypatch.setattr(time, "time", lambda wall=time.time: wall() + jump_s)
    fleet.run(10)
    assert [len(windows) for windows in fleet.windows.values()] == [2, 2]
    assert {planned.devices for planned in fleet.planned} == {2}


def test_a_device_has_no_share_of_the_versions_while_it_declines_the_run(fleet):
    fleet.add_task("one", "ab", schedule={})
    fleet.run(10)
    for idle, devices in ("declined: its budget is spent", 1), ("on battery", 2):
        fleet.tasks["one"][0].admits("a", replace(fleet.hello("a"), idle=idle))
        assert fleet.planned[-1] == Planned(devices, is_new_day=False)


def test_other_tasks_devices_count_towards_the_cap_but_not_the_quorum(fleet):
    for name, devices in ("one", "abc"), ("two", "def"):
        fleet.add_task(name, devices, dataset=name, schedule={"min_devices": 3, "max_devices": 5})
        fleet.run(10)
    assert set(fleet.load("def")) == {0, 3}
    assert fleet.load("abcdef").max() == 3


def test_a_task_that_ends_in_mid_plan_or_a_device_that_cannot_plan_holds_up_no_other(fleet):
    fleet.mute = {"a", "c"}
    fleet.add_task("one", "a", dataset="x", schedule={})
    fleet.run(5)
    fleet.add_task("two", "bc", dataset="y", schedule={})
    fleet.run(4)
    assert not fleet.windows
    fleet.tasks.pop("one")[0].close()
    fleet.run(90)
    assert fleet.windows.keys() == {"b"}
    assert fleet.tasks["two"][0].admits("c", fleet.hello("c"))
