"""Green scheduling for a served run, in which each device trains only in its own window of the day.

At the start of each day, the devices select their windows together in one run of I-EPOS, here called a plan. (In
the glossary, a plan is instead one of the windows that a device may select.) Devices that come online later get further
plans, which take the windows already selected into account. In a service, those may be from another task's plan.
"""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

import numpy as np

from fedwatt_coordinator.engine.events import Planned
from fedwatt_coordinator.planning.calendar import Calendar, FleetDay
from fedwatt_coordinator.planning.days import day_goals
from fedwatt_coordinator.planning.plan_coordinator import PATIENCE_S, PlanCoordinator, Sends, new_plan
from fedwatt_coordinator.run.base import Run
from fedwatt_coordinator.store.grids import Location
from fedwatt_epos.windows import ITERATIONS, SLOTS
from fedwatt_wire.messages import DECLINED, Device, Hello
from fedwatt_wire.planning import Place, Placed, Tally

log = logging.getLogger(__name__)

GATHER_S = 3.0  # a plan waits this long after the first device needs one, so that others can join it
FEED_WAIT_S = 30.0  # and at most this long, for a live feed's first forecasts for those devices
MAX_ATTEMPTS = 2  # plans that may fail to give a device a window, before it may train at any time
READ_EVERY_S = 1.0  # how often the calendar is read


class Scheduler:
    """Starts an I-EPOS plan whenever devices lack a window for today, and says which devices may train.

    `devices` is the coordinator's live table of online devices. `dispatch` tells the engine how many have windows.
    """

    def __init__(
        self, run: Run, devices: Mapping[str, Device], dispatch: Callable[[Planned], None], calendar: Calendar
    ) -> None:
        self._run, self._devices, self._dispatch, self._calendar = run, devices, dispatch, calendar
        self._max_devices = run.task.schedule.max_devices if run.task.schedule else None
        # Tasks with the same filter use the same devices, so each counts the other's windows towards its quorum.
        self._device_filter = " ".join([run.task.dataset, *sorted(run.task.tags), *sorted(run.task.requires)])
        self._plan: PlanCoordinator | None = None
        self._day, self._read_s = FleetDay(), -READ_EVERY_S  # the calendar's day, and when that was last read
        self._cap = 0  # of the latest plan
        self._attempts = Counter[str]()  # for each of today's devices, the plans that it was in without a window
        self._willing: set[str] = set()  # those of them that have not declined the run, and so share its versions
        self._waiting_since_s: dict[str, float] = {}
        self._recheck_s = math.inf  # when to look for the devices that the last plan has left without a window
        self._read_calendar()

    def close(self) -> None:
        """Give up any plan, so that other tasks can make theirs."""
        self._plan = None
        self._calendar.unlock()

    def admits(self, device: str, hello: Hello) -> bool:
        """Return whether a device may train now. If it has no window for today, queue it for the next plan.

        A device that has repeatedly failed to plan, such as one that does not support planning, may train at any time.
        """
        has_window, is_willing = hello.day == self._day.name, not hello.idle.startswith(DECLINED)
        if has_window and device not in self._attempts:  # from another task's plan, or from before a restart
            self._count([device])
        if device in self._attempts and is_willing != (device in self._willing):
            self._willing ^= {device}
            self._dispatch(Planned(len(self._willing), is_new_day=False))
        if has_window:
            self._waiting_since_s.pop(device, None)
            self._attempts[device] = 0
            return hello.is_in_window
        if self._attempts[device] >= MAX_ATTEMPTS and self._plan is None:
            return True
        self._waiting_since_s.setdefault(device, time.monotonic())
        return False

    def handle(self, device: str, message: Placed | Tally) -> Sends:
        """Pass a device's answer to the plan that is under way, if any, and return the messages to send."""
        return self._plan.handle(device, message, time.monotonic()) if self._plan else []

    def outdated(self) -> list[str]:
        """Return the devices for which `admits` must be asked again, although they may not check in.

        Those are all of them when a new day begins, and otherwise any that a plan has failed.
        """
        if self._read_calendar():
            return list(self._devices)
        if self._plan or time.monotonic() < self._recheck_s:
            return []
        self._recheck_s = math.inf
        return [device for device, attempts in self._attempts.items() if attempts]

    def tick(self, *, may_start: bool = True) -> Sends:
        """Record a finished plan, start one for the devices that wait if it `may_start`, and return what to send."""
        now_s = time.monotonic()
        if self._plan and self._plan.is_done:
            self._record(self._plan)
        # The dict is in order of arrival, so its first device has waited longest.
        longest_wait_s = now_s - next(iter(self._waiting_since_s.values()), now_s)
        is_due = self._waiting_since_s and longest_wait_s >= GATHER_S and not self._awaits_feed(longest_wait_s)
        if self._plan is None and may_start and is_due and self._calendar.lock():
            if self._calendar.read() == self._day:  # or else another task has just planned, perhaps these devices
                waiting, self._waiting_since_s = self._waiting_since_s, {}
                if names := sorted(n for n in waiting if n in self._devices and self._attempts[n] < MAX_ATTEMPTS):
                    self._start_plan(names, now_s)
            if self._plan is None:
                self._calendar.unlock()
        return self._plan.tick(now_s) if self._plan else []

    def _read_calendar(self) -> bool:
        """Catch up with the calendar, and return whether a new day has begun. All windows are then void.

        A day starts in the half hour in which the last is found to be over. While a plan is under way, that waits.
        """
        if self._plan or time.monotonic() < self._read_s + READ_EVERY_S:
            return False
        self._read_s, day, name = time.monotonic(), self._calendar.read(), self._day.name
        if self._amended(day) != day and self._calendar.lock():
            day = self._amended(self._calendar.read())
            self._calendar.write(day)
            self._calendar.unlock()
        if day.name != name:
            self._attempts, self._willing, self._waiting_since_s = Counter(), set(), {}
        if day != self._day:
            self._follow(day)
        return day.name != name

    def _amended(self, day: FleetDay) -> FleetDay:
        """Return the day, or a new one if it is over, with this task's limit on devices if that is the lowest."""
        day = FleetDay.starting_now() if day.is_over else day
        return replace(day, max_devices=min(filter(None, (day.max_devices, self._max_devices)), default=None))

    def _follow(self, day: FleetDay) -> None:
        """Take a changed day as today's, and enter it in the run."""
        self._day = day
        if day.taken:
            self._run.db.set_day(day.start_unix_s, day.cap, day.total.tolist())
        # Restart the wait, because the check-ins that report any new windows are still on their way.
        self._waiting_since_s = dict.fromkeys(self._waiting_since_s, time.monotonic())

    def _record(self, plan: PlanCoordinator) -> None:
        """Add a finished plan's windows to the day."""
        # The sums come from devices, so bound them by the number of devices that there can be.
        added = np.clip(plan.response, 0, len(self._devices) + len(plan.lost) + plan.agents)
        own = tuple((added + self._day.taken.get(self._device_filter, 0)).tolist())
        self._follow(replace(self._day, cap=self._cap, taken=self._day.taken | {self._device_filter: own}))
        self._calendar.write(self._day)
        self.close()
        self._recheck_s = time.monotonic() + PATIENCE_S
        log.info("%d devices have planned their windows, with at most %d at once", plan.agents, self._day.total.max())

    def _awaits_feed(self, waited_s: float) -> bool:
        """Return whether the next plan should wait for a forecast, as the windows that it gives last all day."""
        devices = (self._devices[name] for name in self._waiting_since_s if name in self._devices)
        return waited_s < FEED_WAIT_S and self._run.prices.awaits_feed(devices)

    def _count(self, names: Collection[str]) -> None:
        """Count an attempt for each of these devices, and tell the engine how many devices share the day's versions."""
        is_new_day = not self._attempts
        self._attempts.update(names)
        self._willing.update(names)
        self._dispatch(Planned(len(self._willing), is_new_day))

    def _start_plan(self, names: list[str], now_s: float) -> None:
        """Start a plan among the named devices."""
        task, today, devices = self._run.task, self._day, {name: self._devices[name] for name in names}
        start_unix_s, taken = today.start_unix_s, today.total.tolist()
        goals = day_goals(task, self._run.prices, [*devices.values()], len(self._devices), start_unix_s, taken)
        has_others = today.taken.keys() - {self._device_filter}
        others = tuple(today.total_without(self._device_filter).tolist()) if has_others else None
        place = new_plan(ITERATIONS, task.seed)
        # The cap, which is the most devices that should train at once, is the same in every location's goal.
        cap = self._cap = today.max_devices or max(today.cap, next(iter(goals.values())).cap)
        self._count(names)

        def terms(name: str) -> Place:
            """Return the plan's settings for one device. `PlanCoordinator` adds the device's position in the tree."""
            goal = goals[Location.of(devices[name])]
            goal = replace(goal, cap=cap, quorum=min(goal.quorum, cap), others=others)
            return replace(place, day=replace(goal, name=today.name, starts_in_s=start_unix_s - time.time()))

        self._plan = PlanCoordinator(names, terms, SLOTS, task.seed + int(start_unix_s), now_s)
