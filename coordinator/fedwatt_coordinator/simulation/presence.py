"""When simulated devices may train: while they are available and, under a schedule, in their windows."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from fedwatt_agent.planning.timetable import day_cost, day_plans, session_watts, span_s
from fedwatt_coordinator.engine import events
from fedwatt_coordinator.planning.days import DAY_S, day_goals
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.world import Member, World
from fedwatt_epos import solve
from fedwatt_epos.windows import BETA, ITERATIONS, SLOTS, whole_slots
from fedwatt_wire.manifest import Array

LEFT = "the device's daily window ended"


class Clock(Protocol):
    now_s: float

    def at(self, when_s: float, happen: Callable[[str], None], name: str) -> None: ...

    def dispatch(self, event: events.Event) -> None: ...


def available_slots(from_s: float, available_s: float, start_unix_s: float) -> Array:
    """Of the day that starts then."""
    return whole_slots((start_unix_s + 60 * np.arange(1440) + 30 - from_s) % DAY_S < available_s)


class Presence:
    def __init__(self, clock: Clock, world: World, run: SimulatedRun) -> None:
        self._clock, self._members, self._run = clock, world.members, run
        self._available: set[str] = set()
        self._in_window: set[str] | None = set() if run.task.schedule else None
        for name, member in sorted(world.members.items()):
            since_s = (run.start_unix_s - member.from_s) % DAY_S
            if since_s < member.available_s:
                self._arrive(name, -since_s)
            else:
                clock.at(DAY_S - since_s, self._arrive, name)
        if run.task.schedule:
            self._plan("0")

    def check_in(self, device: str) -> None:
        if device in self._available and (self._in_window is None or device in self._in_window):
            self._clock.dispatch(events.CheckedIn(device))

    def _arrive(self, device: str, since_s: float | None = None) -> None:
        self._available.add(device)
        self.check_in(device)
        if (available_s := self._members[device].available_s) < DAY_S:
            self._clock.at((self._clock.now_s if since_s is None else since_s) + available_s, self._leave, device)

    def _leave(self, device: str) -> None:
        member = self._members[device]
        self._available.remove(device)
        self._clock.dispatch(events.Failed(member.session or "", "dropped", LEFT))
        self._clock.dispatch(events.Left(device))
        # By the calendar, since the server's pauses make events late.
        since_s = (self._run.start_unix_s + self._clock.now_s - member.from_s) % DAY_S
        self._clock.at(self._clock.now_s + DAY_S - since_s, self._arrive, device)

    def _open(self, device: str) -> None:
        if self._in_window is not None:
            self._in_window.add(device)
            self.check_in(device)

    def _close(self, device: str) -> None:
        """A session that is under way may finish."""
        if self._in_window is not None:
            self._in_window.discard(device)
            self._clock.dispatch(events.Left(device))

    def _options(self, member: Member, start_unix_s: float) -> tuple[Array, float]:
        return available_slots(member.from_s, member.available_s, start_unix_s), session_watts(
            member.hardware.device, member.usual
        )

    def _plan(self, number: str) -> None:
        run, start_s, members = self._run, int(number) * DAY_S, self._members.values()
        unix_s, devices = run.start_unix_s + start_s, [member.hardware.device for member in members]
        goals = day_goals(run.task, run.prices, devices, len(devices), unix_s, [0.0] * SLOTS)
        options, costs = zip(
            *(day_plans(goals[m.hardware.device.country], *self._options(m, unix_s)) for m in members), strict=True
        )
        day = goals[devices[0].country]
        solution = solve(
            options,
            cost=day_cost(day),
            local_costs=costs,
            beta=BETA,
            iterations=ITERATIONS,
            seed=run.task.seed + int(number),
        )
        self._clock.dispatch(events.Planned(len(devices), is_new_day=True))
        run.db.set_day(unix_s, day.cap, solution.response.tolist())
        for name, own, pick in zip(self._members, options, solution.selected, strict=True):
            for after_s, happen in zip(span_s(own[pick]), (self._open, self._close), strict=True):
                self._clock.at(start_s + after_s, happen, name)
        self._clock.at(start_s + DAY_S, self._plan, str(int(number) + 1))
