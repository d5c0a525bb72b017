"""Green scheduling as an I-EPOS problem, in which each device selects a training window for the day.

A day has 48 slots of half an hour. A plan has a 1 for each slot of its window, so the response counts the devices that
train in each slot. A plan's local cost is its carbon, and the global cost is `CrowdingCost`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedwatt_epos.costs import Array

SLOT_S = 1800.0
SLOTS = 48
BETA = 0.5  # the weight of the local cost: carbon counts as much as crowding
ITERATIONS = 60
EXCESS_WEIGHT = 3.0  # of the penalty for devices above the cap
BELOW_QUORUM_WEIGHT = 0.4  # of the penalty for devices in a slot that has too few for a round


def slots_from_minutes(by_minute: Array) -> Array:
    """Turn a device's availability in each minute of a day into its availability in each slot.

    A slot counts if all its minutes do. If no slot then counts, one available minute is enough.
    """
    by_slot = by_minute.reshape(SLOTS, -1)
    return np.asarray(by_slot.all(1) if by_slot.all(1).any() else by_slot.any(1))


def candidate_windows(is_available: Array, length: int) -> Array:
    """Return every window of `length` slots in which a device is available, as plans.

    If none is that long, return the longest ones. A device that is never available gets one empty plan.
    """
    # A window of `size` slots fits wherever this running count of available slots rises by `size`.
    available_before = np.concatenate([[0], np.cumsum(is_available)])
    for size in range(min(length, len(is_available)), 0, -1):
        if (starts := np.flatnonzero(available_before[size:] - available_before[:-size] == size)).size:
            slots = np.arange(len(is_available))
            return np.asarray((slots >= starts[:, None]) & (slots < starts[:, None] + size), float)
    return np.zeros((1, len(is_available)))


def carbon_costs(windows: Array, g_per_kwh: Array, watts: float, usual_g_per_h: float) -> Array:
    """Return each window's emissions per hour, relative to those of an average device at an average hour.

    `g_per_kwh` is the carbon intensity in each slot, `watts` the device's power, and `usual_g_per_h` that average.
    """
    return np.asarray(windows @ g_per_kwh / np.maximum(windows.sum(1), 1) * watts / 1000 / usual_g_per_h)


@dataclass(frozen=True)
class CrowdingCost:
    """The global cost: penalises slots with more devices than `cap`, or with fewer than the `quorum` for a round.

    `taken` counts the devices that were planned earlier in each slot. Of those, the `others` train for other tasks,
    and are no part of a quorum. The cost is divided by the number of `agents` and the windows' `length`, which makes it
    comparable with the mean local cost.
    """

    cap: int
    quorum: int
    length: int
    agents: int
    taken: Array
    others: Array | float = 0.0

    def __call__(self, x: Array) -> Any:
        load = x + self.taken
        # The penalty is cubic: small at first, so that devices can swap slots, but at 5% over the cap a further
        # device costs more than any window's carbon.
        leeway = max(0.05 * self.cap, 1)
        over = np.maximum(load - self.cap, 0) / leeway
        excess = EXCESS_WEIGHT * leeway * over * over * over
        # The penalty for each device falls as others join its slot, which draws scattered devices together.
        own = load - self.others
        below_quorum = own * np.maximum(self.quorum - own, 0) * BELOW_QUORUM_WEIGHT / self.quorum
        return (excess + below_quorum).sum(-1) / (self.length * self.agents)
