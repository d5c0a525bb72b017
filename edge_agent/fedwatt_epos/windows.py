"""Training windows as plans. A plan has a 1 for each slot of the day in which its device trains."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedwatt_epos.costs import Array

SLOT_S = 1800.0
SLOTS = 48
BETA = 0.5  # a window's carbon is its local cost, and counts as much as the crowding
ITERATIONS = 60
EXCESS_WEIGHT = 3.0
LONELY_WEIGHT = 0.4


def whole_slots(by_minute: Array) -> Array:
    """The slots in all of which a device is available. If there are none, those in any of which it is."""
    by_slot = by_minute.reshape(SLOTS, -1)
    return np.asarray(by_slot.all(1) if by_slot.all(1).any() else by_slot.any(1))


def candidates(is_available: Array, length: int) -> Array:
    """Every window of `length` slots in which the device is available, or else its longest. With none, it rests."""
    before = np.concatenate([[0], np.cumsum(is_available)])
    for size in range(min(length, len(is_available)), 0, -1):
        if (starts := np.flatnonzero(before[size:] - before[:-size] == size)).size:
            slots = np.arange(len(is_available))
            return np.asarray((slots >= starts[:, None]) & (slots < starts[:, None] + size), float)
    return np.zeros((1, len(is_available)))


def carbon_costs(windows: Array, g_per_kwh: Array, watts: float, usual_g_per_h: float) -> Array:
    """1 for a window that emits as much as a usual device's at a usual hour."""
    return np.asarray(windows @ g_per_kwh / np.maximum(windows.sum(1), 1) * watts / 1000 / usual_g_per_h)


@dataclass(frozen=True)
class Crowding:
    """The global cost: slots with more devices than the `cap`, and those with too few for a round.

    `taken` has the devices that were planned earlier. It is for each of `agents`, as the local cost is.
    """

    cap: int
    quorum: int
    length: int
    agents: int
    taken: Array

    def __call__(self, x: Array) -> Any:
        load = x + self.taken
        # Gentle at first, so that devices can change places. At 5% over, a device costs more than any window's carbon.
        leeway = max(0.05 * self.cap, 1)
        over = np.maximum(load - self.cap, 0) / leeway
        excess = EXCESS_WEIGHT * leeway * over * over * over
        # It falls with each device that joins others, so stragglers are drawn together one at a time.
        lonely = load * np.maximum(self.quorum - load, 0) * LONELY_WEIGHT / self.quorum
        return (excess + lonely).sum(-1) / (self.length * self.agents)
