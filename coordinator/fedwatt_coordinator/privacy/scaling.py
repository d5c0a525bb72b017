"""Chooses the scale at which updates become integers, for masking without noise.

Nothing bounds such updates, and they differ by many orders of magnitude between tasks, and between the devices of one
fleet. Too low a scale rounds them away. At too high a one, the largest count for less than their weight, which is
worse. So the scale starts low, and moves only if the sums show that it must.
"""

import math

from fedwatt_coordinator.task.settings import Task
from fedwatt_privacy.fixed_point import Mean
from fedwatt_wire.privacy import MAX_SUM, Masking

# The first version has room for every device to change a value by `_FIRST_RANGE` at its full weight, if that still
# leaves `_MIN_FIRST_SCALE` integers to a change of 1.
_FIRST_RANGE, _MIN_FIRST_SCALE = 8, 2**12
# A usual update's largest integer should be at least `_MIN_LEVELS`, and at most the room over `_MARGIN`. A scale that
# misses either moves a further `_MARGIN` times, so that it seldom moves again.
_MIN_LEVELS, _MARGIN = 2**8, 16


def first_scale(task: Task, goal: int, *, by_examples: bool) -> int:
    max_weight = (task.local.steps or math.inf) * task.local.batch_size if by_examples else 1
    return max(int(MAX_SUM / (goal * max_weight * _FIRST_RANGE)), _MIN_FIRST_SCALE)


class Scaling:
    """Follows the sums of one run. `scale` is the one for its next updates."""

    def __init__(self, masking: Masking) -> None:
        self.scale: float = masking.scale
        self._devices, self._size = masking.max_devices, 0.0

    @property
    def state(self) -> tuple[float, ...]:
        """All that changes from version to version, for a simulation's checkpoint."""
        return self.scale, self._size

    @state.setter
    def state(self, values: tuple[float, ...]) -> None:
        self.scale, self._size = values

    def observe(self, mean: Mean) -> None:
        """Move the scale if the largest mean size so far calls for that."""
        self._size = max(self._size, mean.size)
        if mean.lowered:  # in a large round, one update can outgrow its room while the mean stays far below
            self._size = max(self._size, mean.size * self._devices / _MARGIN)
        most_levels = MAX_SUM / (self._devices * _MARGIN)
        if self._size * self.scale > most_levels:
            self.scale = most_levels / (_MARGIN * self._size)
        elif 0 < self._size * self.scale < _MIN_LEVELS:
            self.scale = min(min(_MIN_LEVELS * _MARGIN, most_levels) / self._size, MAX_SUM)
