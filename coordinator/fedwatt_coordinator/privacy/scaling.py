"""Chooses the scale at which updates become integers, for masking without noise.

Nothing bounds such updates, and they differ by many orders of magnitude between tasks. Too low a scale rounds them
away, and at too high a one the largest count for less than their weight. So each sum also carries its updates' mean
size, and the scale follows that.
"""

import math

from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.privacy import MAX_SUM, Masking

# The first version has room for every device to change a value by `_FIRST_RANGE` at its full weight, if that still
# leaves `_MIN_FIRST_SCALE` integers to a change of 1.
_FIRST_RANGE, _MIN_FIRST_SCALE = 8, 2**12
# Later ones have room for about `_HEADROOM` times the mean size. In async mode, a change of scale skews the weights of
# the updates that are on their way, so the scale stays until it is off by `_SLACK` times.
_HEADROOM, _SLACK = 256, 16


def first_scale(task: Task, goal: int, *, by_examples: bool) -> int:
    max_weight = (task.local.steps or math.inf) * task.local.batch_size if by_examples else 1
    return max(int(MAX_SUM / (goal * max_weight * _FIRST_RANGE)), _MIN_FIRST_SCALE)


def next_scale(masking: Masking, scale: float, size: float) -> float:
    """Return the scale to go on with, after a sum at `scale` whose updates had this mean `size`."""
    if size <= 0:
        return scale
    ideal = min(MAX_SUM / (masking.max_devices * _HEADROOM * size), MAX_SUM)
    return scale if 1 / _SLACK <= ideal / scale <= _SLACK else ideal
