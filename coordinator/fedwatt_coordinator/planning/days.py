"""Works out what devices must know to plan a day's training windows, for `serve` and the simulator alike.

Under a green schedule, each device selects the hours in which it trains. A day is divided into slots of half an hour.
"""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from fedwatt_agent.planning.timetable import session_watts
from fedwatt_coordinator.privacy.planning import wanted_goal
from fedwatt_coordinator.store.grids import Location
from fedwatt_coordinator.store.prices import Prices
from fedwatt_coordinator.task.settings import Schedule, Task
from fedwatt_epos.windows import SLOT_S, SLOTS
from fedwatt_wire.messages import Device
from fedwatt_wire.planning import Day

log = logging.getLogger(__name__)

DAY_S = SLOT_S * SLOTS
MAX_LISTED = 10  # places in one warning
DEFAULT_SPREAD_HOURS = 6  # the default cap lets all devices' windows fit into this many hours


def day_goals(
    task: Task, prices: Prices, devices: Sequence[Device], fleet_size: int, start_unix_s: float, taken: Sequence[float]
) -> dict[Location, Day]:
    """Return the `Day` to publish to the `devices` of each location: window length, limits and carbon intensity.

    `fleet_size` also counts the devices that were planned earlier, and `taken` says how many of those train in each
    slot. The caller fills in the day's `name` and `starts_in_s`.
    """
    schedule, server = task.schedule or Schedule(), task.server
    length = min(max(round(schedule.window_hours * 3600 / SLOT_S), 1), SLOTS)
    default_cap = max(server.max_concurrent, math.ceil(fleet_size * schedule.window_hours / DEFAULT_SPREAD_HOURS))
    cap = schedule.max_devices or default_cap
    # `cap` is the most devices that should train in one slot, and `quorum` the fewest that can make a round.
    quorum = schedule.min_devices or min(wanted_goal(task) if task.privacy else server.round_size, fleet_size, cap)
    intensities, lacking = {}, []
    for location in dict.fromkeys(map(Location.of, devices)):
        values = [prices.value_at(location, start_unix_s + SLOT_S * (slot + 0.5)) for slot in range(SLOTS)]
        intensities[location] = tuple(value.grid.g_per_kwh for value in values)
        if not all(value.from_series for value in values):
            lacking.append(str(location))
    if lacking:
        key = "carbon.feed" if task.carbon.feed else "carbon.intensity"
        places = ", ".join(lacking[:MAX_LISTED]) + (" and others" if lacking[MAX_LISTED:] else "")
        log.warning("%s lacks hours of the coming day for %s; they count at the yearly mean", key, places)
    grams_per_h = functools.cache(lambda device: session_watts(device) * fmean(intensities[Location.of(device)]) / 1000)
    # The emissions of an average device at an average hour, by which each device scales its windows' carbon.
    usual_g_per_h = max(fmean(map(grams_per_h, devices)), 1e-9)
    # The name, the start and the empty intensities are placeholders. The next line fills in the intensities.
    day = Day("day", 0.0, length, cap, quorum, len(devices), tuple(taken), (), usual_g_per_h)
    return {location: replace(day, g_per_kwh=g_per_kwh) for location, g_per_kwh in intensities.items()}
