"""Makes sure that an aggregator or a metric starts each version afresh, even if its `result` does not empty it.

Otherwise its sums would run on from version to version, and the model would be wrong without any error. A part cannot
simply be made anew for each version: it may hold a random generator, an open file, or a log that its user reads later.
So its attributes are watched instead, to see which ones `add` fills and whether `result` empties those.
"""

import logging
import math
from collections import ChainMap, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from fedwatt_coordinator.algorithms.part import Part

log = logging.getLogger(__name__)


def results_of(parts: Sequence[Any], add_all: Callable[[], None]) -> list[Any]:
    """Call `add_all`, which feeds the aggregators or metrics, and return the result of each.

    The parts are emptied even if `add_all` raises or is interrupted, as a notebook may reuse them for its next run.
    """
    watches = [Watch(part) for part in parts]
    try:
        add_all()
    except BaseException:
        for watch in watches:
            with suppress(Exception):
                watch.take_result()
        raise
    return [watch.take_result() for watch in watches]


class Watch:
    """Remembers a part's attributes as they are now, to tell later which of them have been filled."""

    def __init__(self, part: Any) -> None:
        self._part, self._before = part, _attributes(part)
        # Empty values are copied, because the part may fill the originals in place.
        self._empty = {name: deepcopy(value) for name, value in self._before.items() if is_empty(value)}

    def filled(self) -> list[str]:
        """Return the names of the attributes that have been filled since the watch began, as `_was_filled` judges."""
        return [name for name, value in _attributes(self._part).items() if self._was_filled(name, value)]

    def take_result(self) -> Any:
        """Call the part's `result`, and return what it gives.

        If `result` empties none of the filled attributes, reset them all, and warn. If it empties only some, the others
        may be kept on purpose, so only warn.
        """
        filled = self.filled()
        result = self._part.result()
        left = [name for name in self.filled() if name in filled]
        if left and left == filled:
            self.warn("result() leaves {} filled, so fedwatt empties that for each version", left)
            for name in left:
                self._put_back(name)
        elif left:
            self.warn("result() leaves {} filled, so that runs on into the next version", left)
        return result

    def warn(self, problem: str, attributes: list[str]) -> None:
        """Warn once in a run about some of the part's attributes, whose names take the place of {} in `problem`."""
        names = " and ".join(f"self.{name}" for name in attributes)
        message = f"{type(self._part).__name__}: {problem.format(names)}"
        if message not in self._part.context.warnings:
            self._part.context.warnings.add(message)
            log.warning("%s. Keep what must last across versions in self.state", message)

    def _was_filled(self, name: str, value: Any) -> bool:
        """Return whether an attribute that now has this `value` has been filled.

        One that began missing or empty is filled if it holds something now. One that began with a value is taken for a
        setting and ignored, except for a float that has changed: that is a sum which started from, say, 1e-9.
        """
        if name in self._before and name not in self._empty:
            return isinstance(self._before[name], float) and not np.array_equal(value, self._before[name])
        return not is_empty(value)

    def _put_back(self, name: str) -> None:
        """Reset an attribute to what it was when the watch began, or delete it if it did not exist then."""
        part, kind = self._part, type(self._part)
        is_shared = name not in vars(part) and getattr(kind, name) is getattr(part, name)
        if name not in self._before:
            delattr(kind if is_shared else part, name)
        elif is_shared:  # an attribute of the class, such as `deltas = []` in its body
            setattr(kind, name, self._empty.get(name, self._before[name]))
        else:  # plain assignment would fail if the part is a frozen dataclass
            object.__setattr__(part, name, self._empty.get(name, self._before[name]))


def _attributes(part: Part) -> dict[str, Any]:
    """Return a part's attributes and those of its class and base classes.

    Properties are left out, and so is `state`, in which a part keeps what must last across versions.
    """
    declared = ChainMap(vars(part), *(dict(vars(kind)) for kind in type(part).__mro__[:-1]))
    names = [name for name, value in declared.items() if not (name.startswith("__") or isinstance(value, property))]
    return {name: getattr(part, name, None) for name in names if name != "state"}


def is_empty(value: Any) -> bool:
    """Return whether a value holds no data yet.

    That is None, 0, an array of zeros, an infinity (from which a search for a minimum or maximum starts), or a
    container of only such values.
    """
    if hasattr(type(value), "__array__") and hasattr(value, "dtype"):  # an array or a tensor
        return not value.any()
    if isinstance(value, list | tuple | set | deque | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, int | float) and abs(value) in (0, math.inf))
