"""Keeps devices that were given more steps from pulling the model their way.

FedNova takes an update to grow in proportion to its steps. On skewed data it soon stops growing, and FedNova then
magnifies slow devices until training falls apart. So the power with which it grows is measured.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from fedwatt_coordinator.engine.events import Update
from fedwatt_wire.manifest import Array

TURNING = 0.15  # late steps still turn an update when they no longer lengthen it
MAX_MEAN_STRETCH = 1.3  # it acts like a server rate, which diverges from 2 on


class Balance:
    def __init__(self, window: int) -> None:
        self._window, self._recent = window, deque[tuple[float, float, float]]()

    def stretches(self, updates: Sequence[Update], lengths: Sequence[float]) -> Array:
        """A factor for each update, from its length and those of the last `window`."""
        self._recent += (
            (u.steps, max(length, 1e-30), max(u.rows, 1)) for u, length in zip(updates, lengths, strict=True)
        )
        while len(self._recent) > max(self._window, len(updates)):
            self._recent.popleft()
        steps, sizes, rows = np.array(self._recent).T
        power = 1.0
        if steps.max() > 1.2 * steps.min():
            power = float(np.clip(np.polyfit(np.log(steps), np.log(sizes), 1)[0] + TURNING, 0, 1))
        stretches = np.average(steps**power, weights=rows) / steps**power
        return np.asarray(stretches[-len(updates) :] * min(MAX_MEAN_STRETCH / np.average(stretches, weights=rows), 1))
