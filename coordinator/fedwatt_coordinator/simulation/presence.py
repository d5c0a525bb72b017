"""When simulated devices may train: during their available hours and, under a green schedule, in their windows.

A device's available hours are the same every day, such as the night in which it charges. Its window is the part of
those hours that it selects each day, to train on clean electricity.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from fedwatt_agent.planning.timetable import day_cost, day_plans, session_watts, span_s
from fedwatt_coordinator.engine import events
from fedwatt_coordinator.planning.days import DAY_S, day_goals
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.world import World
from fedwatt_coordinator.store.grids import Location
from fedwatt_epos import solve
from fedwatt_epos.windows import BETA, ITERATIONS, SLOTS, slots_from_minutes
from fedwatt_wire.manifest import Array

HOURS_ENDED = "the device's daily window ended"  # recorded for a session that outlasts the available hours


class Clock(Protocol):
    """What `Presence` needs of the driver: the virtual time, timers, and a way to send the engine events."""

    now_s: float

    def at(self, when_s: float, happen: Callable[[str], None], name: str) -> None: ...

    def dispatch(self, event: events.Event) -> None: ...


def available_slots(from_s: float, available_s: float, start_unix_s: float) -> Array:
    """Return whether a device is available in each half-hour slot of the day that begins at `start_unix_s`.

    The device is available for `available_s` each day, starting `from_s` after midnight UTC.
    """
    # Test the middle of each of the day's 1440 minutes.
    return slots_from_minutes((start_unix_s + 60 * np.arange(1440) + 30 - from_s) % DAY_S < available_s)


def most_available(world: World) -> int:
    """Return the most devices whose available hours overlap, looking at each half hour of the day."""
    from_s, available_s = np.array([(member.from_s, member.available_s) for member in world.members.values()]).T
    return max(int(np.sum((at_s - from_s) % DAY_S < available_s)) for at_s in np.arange(SLOTS) * DAY_S / SLOTS)


def plan_windows(run: SimulatedRun, world: World, start_s: float) -> dict[str, tuple[float, float]]:
    """Plan and record the day that begins at `start_s`, with I-EPOS. Return when each device's window opens and closes.

    All times are on the virtual clock. A device without a window has an empty one at the start of the day.
    """
    unix_s, devices = run.start_unix_s + start_s, [member.hardware.device for member in world.members.values()]
    # `goals` has each location's window length, limits on devices and carbon intensity. The whole fleet is planned
    # at once, so the zeros say that no slot is taken by devices that were planned earlier.
    goals = day_goals(run.task, run.prices, devices, len(devices), unix_s, [0.0] * SLOTS)
    offers = []
    for member, device in zip(world.members.values(), devices, strict=True):
        is_available = available_slots(member.from_s, member.available_s, unix_s)
        offers.append(day_plans(goals[Location.of(device)], is_available, session_watts(device, member.usual)))
    options, costs = zip(*offers, strict=True)
    # The global cost uses only the limits that all locations share, so any entry will do.
    day, seed = next(iter(goals.values())), run.task.seed + int(start_s // DAY_S)
    solution = solve(options, cost=day_cost(day), local_costs=costs, beta=BETA, iterations=ITERATIONS, seed=seed)
    run.db.set_day(unix_s, day.cap, solution.response.tolist())
    spans_s = (span_s(windows[selected]) for windows, selected in zip(options, solution.selected, strict=True))
    return {name: (start_s + span[0], start_s + span[1]) for name, span in zip(world.members, spans_s, strict=True)}


class Presence:
    """Checks devices in and out of the engine as their hours and windows begin and end."""

    def __init__(self, clock: Clock, world: World, run: SimulatedRun) -> None:
        self._clock, self._world, self._members, self._run = clock, world, world.members, run
        self._available: set[str] = set()
        self._in_window: set[str] = set() if run.task.schedule else set(world.members)
        for name, member in sorted(world.members.items()):
            # The time since the device's available hours last began.
            since_s = (run.start_unix_s - member.from_s) % DAY_S
            if since_s < member.available_s:
                self._arrive(name, -since_s)
            else:
                clock.at(DAY_S - since_s, self._arrive, name)
        if run.task.schedule:
            self._plan_day(0)

    def check_in(self, device: str) -> None:
        """Offer a device to the engine, if it may train now."""
        if device in self._available and device in self._in_window:
            self._clock.dispatch(events.CheckedIn(device))

    def _arrive(self, device: str, began_s: float | None = None) -> None:
        """Begin a device's available hours, and set the timer for their end.

        If the hours began before the run did, `began_s` says when, as a negative time on the virtual clock.
        """
        self._available.add(device)
        self.check_in(device)
        if (available_s := self._members[device].available_s) < DAY_S:
            self._clock.at((self._clock.now_s if began_s is None else began_s) + available_s, self._leave, device)

    def _leave(self, device: str) -> None:
        """End a device's available hours, which drops its session."""
        member = self._members[device]
        self._available.remove(device)
        # If the device has no open session, the engine ignores this event, as no lease has the id "".
        self._clock.dispatch(events.Failed(member.session or "", "dropped", HOURS_ENDED))
        self._clock.dispatch(events.Left(device))
        # Time the next arrival by the time of day, because the server's pauses can make this event late.
        since_s = (self._run.start_unix_s + self._clock.now_s - member.from_s) % DAY_S
        self._clock.at(self._clock.now_s + DAY_S - since_s, self._arrive, device)

    def _open_window(self, device: str) -> None:
        self._in_window.add(device)
        self.check_in(device)

    def _close_window(self, device: str) -> None:
        """Give the device no more work. A session that is under way may finish."""
        self._in_window.discard(device)
        self._clock.dispatch(events.Left(device))

    def _plan_day(self, day_number: int) -> None:
        """Select every device's window for one day, and set the timers for them."""
        start_s = day_number * DAY_S
        windows = plan_windows(self._run, self._world, start_s)
        self._clock.dispatch(events.Planned(len(windows), is_new_day=True))
        for name, (opens_s, closes_s) in windows.items():
            self._clock.at(opens_s, self._open_window, name)
            self._clock.at(closes_s, self._close_window, name)
        # A timer passes a device's name to its function, but this timer needs none.
        self._clock.at(start_s + DAY_S, lambda _: self._plan_day(day_number + 1), "")
