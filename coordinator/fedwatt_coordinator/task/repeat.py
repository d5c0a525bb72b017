"""[repeat]: when a service runs a task again, from the weights of its last run."""

import math
import re
from dataclasses import dataclass
from typing import Annotated

from fedwatt_coordinator.task.validation import validated
from fedwatt_wire.schema import ConflictError, PositiveCount, Rule

DAY_S = 86_400
MAX_PERIOD_S = 3660 * DAY_S
_UNITS_S = {"s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_UNITS_S |= {"d": DAY_S, "day": DAY_S, "w": 7 * DAY_S, "week": 7 * DAY_S}


def period_s(text: str) -> float | None:
    """Return the seconds in a period such as "6h", "1.5 days" or "week", or None if it is no valid period."""
    match = re.fullmatch(r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)?\s*([a-z]+)\s*", text.lower())
    if not match:
        return None
    unit = match[2].removesuffix("s") if len(match[2]) > 2 else match[2]  # "days", but not "ms"
    length_s = float(match[1] or 1) * _UNITS_S.get(unit, 0)
    return length_s if 1 <= length_s <= MAX_PERIOD_S else None


def _time_of_day_s(text: str) -> int | None:
    """Return the seconds from midnight to a time such as "3:30", or None if it is no valid time."""
    match = re.fullmatch(r"\s*([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?\s*", text)
    return int(match[1]) * 3600 + int(match[2]) * 60 + int(match[3] or 0) if match else None


@validated
@dataclass(frozen=True)
class Repeat:
    """[repeat]: a run is due `every` so long, perhaps `at` a time of day in UTC, until there have been `times` runs."""

    every: Annotated[str, Rule('a period from a second to 10 years, such as "30m", "6h", "1d" or "2w"', period_s)]
    at: Annotated[str, Rule('a time in UTC, such as "03:00"', lambda at: _time_of_day_s(at) is not None)] | None = None
    times: PositiveCount | None = None

    def __post_init__(self) -> None:
        if self.at and self.every_s % DAY_S and DAY_S % self.every_s:
            raise ConflictError("with at, every must be whole days, or divide a day; change it, or drop at")

    @property
    def every_s(self) -> float:
        return period_s(self.every) or 0.0

    def next_unix_s(self, first_unix_s: float, started_unix_s: float) -> float:
        """Return when the next run is due, given when the first and the latest run started.

        Runs are due at whole periods from the first run's start or, with `at`, from when it was last that time of
        day. The next is the first such moment after the latest run's start. So late runs do not shift the schedule, and
        however many moments were missed, only one run makes up for them.
        """
        origin_s = first_unix_s
        if self.at:
            origin_s -= (first_unix_s - (_time_of_day_s(self.at) or 0)) % DAY_S
        return origin_s + (math.floor((started_unix_s - origin_s) / self.every_s) + 1) * self.every_s
