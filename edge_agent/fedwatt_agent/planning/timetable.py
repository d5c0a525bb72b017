"""A device's daily training window under a green schedule: the candidates that it offers, and the one selected.

The devices select their windows together with I-EPOS. A window is a vector with a 1 for each of its half-hour slots.
"""

import json
import logging
import time

import numpy as np

from fedwatt_agent.device.state import State
from fedwatt_agent.planning.availability import AvailabilityHistory
from fedwatt_agent.planning.planner import PlanningInput
from fedwatt_agent.session import Availability
from fedwatt_epos import windows
from fedwatt_epos.step import Plans, Weights
from fedwatt_power.countries import grid_of
from fedwatt_power.pricing import NETWORK_NJ_PER_BIT, price
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Device, Usage
from fedwatt_wire.planning import Day, Place

log = logging.getLogger(__name__)


def session_watts(device: Device, usage: Usage | None = None) -> float:
    """Return a device's mean power over a session, the network's included.

    Without the `usage` of an earlier session, assume that it trains on all its threads throughout.
    """
    if usage is None or not usage.compute_s:
        usage = Usage(compute_s=1, cpu_s=device.threads)
    # "android" names the pricing method that counts busy cores, and suits any device. Only the joules are used, so
    # the grid does not matter.
    figures = price(vars(usage) | {"imputed": False}, device.power, grid_of(None), "android", NETWORK_NJ_PER_BIT)
    return float(figures["energy_j"]) / (usage.download_s + usage.compute_s + usage.upload_s)


def day_plans(day: Day, is_available: Array, watts: float) -> tuple[Array, Array]:
    """Return a device's candidate windows for the rest of the day, and the local cost (carbon) of each."""
    is_not_over = day.starts_in_s + windows.SLOT_S * np.arange(1, windows.SLOTS + 1) > 0
    options = windows.candidate_windows(is_available & is_not_over, day.window_slots)
    return options, windows.carbon_costs(options, np.array(day.g_per_kwh), watts, day.usual_g_per_h)


def day_cost(day: Day) -> windows.CrowdingCost:
    """Return the global cost for the day that the coordinator has published."""
    taken, others = np.array(day.taken), np.array(day.others or 0.0)
    return windows.CrowdingCost(day.cap, day.quorum, day.window_slots, day.agents, taken, others)


def span_s(window: Array) -> tuple[float, float]:
    """Return when a window starts and ends, in seconds from the start of its day. An empty one gives (0, 0)."""
    slots = np.flatnonzero(window)
    return (float(slots[0] * windows.SLOT_S), float((slots[-1] + 1) * windows.SLOT_S)) if slots.size else (0.0, 0.0)


class Timetable:
    """Holds the device's window, and keeps it across restarts.

    It uses the wall clock, because the monotonic clock stands still while a phone sleeps.
    """

    def __init__(self, device: Device, history: AvailabilityHistory, state: State) -> None:
        self._device, self._history, self._state = device, history, state
        self.last_usage: Usage | None = None  # of the last completed session, which the agent sets
        # `_day` is the coordinator's name for the day to which the window belongs.
        self._day, self._from_unix_s, self._to_unix_s = json.loads(state.recall("window") or "[null, 0, 0]")

    def availability(self) -> Availability:
        """Return whether the owner's hours and the window allow training now, and record whether the device charges."""
        now_s = time.time()
        self._history.observe(now_s)
        # The reason not to train, which is empty if there is none.
        idle = "" if self._history.allows(now_s) else "outside its hours"
        return Availability(idle, self._day, self._from_unix_s <= now_s < self._to_unix_s)

    def input_for(self, place: Place) -> PlanningInput | None:
        """Return the device's candidate windows for the run of I-EPOS that `place` invites it to.

        Return None if that run is not for a green schedule. The window that is finally selected is stored and logged.
        """
        if (day := place.day) is None:
            return None
        day_start_s = time.time() + day.starts_in_s
        # Slots begin on the half hour. Rounding to the minute removes the message's delay.
        is_available = self._history.available(round(day_start_s / 60) * 60)
        options, costs = day_plans(day, is_available, session_watts(self._device, self.last_usage))

        def store_window(index: int) -> None:
            span = [day_start_s + offset_s for offset_s in span_s(options[index])]
            self._day, self._from_unix_s, self._to_unix_s = day.name, *span
            self._state.remember("window", json.dumps([day.name, *span]))
            times = (time.strftime("%H:%M", time.localtime(unix_s + 30)) for unix_s in span)  # to the nearest minute
            log.info("training window: %s", " to ".join(times) if options[index].any() else "none today")

        # In I-EPOS, `alpha` is the weight of unfairness between devices, and `beta` that of the local cost.
        weights = Weights(alpha=np.zeros(1), beta=np.full(1, windows.BETA))
        return PlanningInput(Plans.of([options], [costs]), day_cost(day), weights, store_window)
