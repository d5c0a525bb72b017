"""Where things go in the page's charts. They are plain SVG, as a plotting library would stall a live coordinator."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeGuard

from fedwatt_coordinator.dashboard.view import Row, View

MAX_POINTS = 300
PHASES = ("download", "compute", "upload")


@dataclass(frozen=True)
class Axis:
    """From values to pixels."""

    low: float
    high: float
    start_px: float
    end_px: float

    @classmethod
    def around(cls, values: Sequence[float], start_px: float, end_px: float) -> "Axis":
        low, high = min(values), max(values)
        return cls(low, high if high - low > 1e-9 * abs(high) + 1e-30 else low + max(abs(low), 1), start_px, end_px)

    def __call__(self, value: float) -> float:
        return round(self.start_px + (value - self.low) / (self.high - self.low) * (self.end_px - self.start_px), 1)

    @property
    def ticks(self) -> list[float]:
        """A few round values."""
        rough = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [step * n for n in range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class Curve:
    """Each point is (version, x, y)."""

    x_title: str
    x: Axis
    y: Axis
    points: list[tuple[int, float, float]]
    target: float | None


def time_unit(seconds: float) -> tuple[str, float]:
    return ("hours", 3600) if seconds >= 3 * 3600 else ("minutes", 60) if seconds >= 600 else ("seconds", 1)


def _sane(value: float | None) -> TypeGuard[float]:
    return value is not None and abs(value) < 1e30  # the training loss is the devices' word


def learning_curves(view: View) -> tuple[str, list[Curve]]:
    """The stop rule's metric, or else the best there is, against time and against CO2e."""
    stop, versions = view.task.stop, view.summary["curve"]
    for metric in stop.metric, "loss", "training loss":
        values = [{"training loss": row["train_loss"], **row["metrics"]}.get(metric) for row in versions]
        if scored := [(row, value) for row, value in zip(versions, values, strict=True) if _sane(value)]:
            break
    else:
        return "", []
    scored = scored[:: -math.ceil(len(scored) / MAX_POINTS)][::-1]
    target = stop.target if metric == stop.metric and _sane(stop.target) else None
    y = Axis.around([value for _, value in scored] + ([] if target is None else [target]), 170, 12)
    unit, unit_s = time_unit(scored[-1][0]["elapsed_s"])
    mass, unit_g = ("mg", 1e-3) if scored[-1][0]["co2e_g"] < 1 else ("g", 1)
    curves = []
    for title, key, scale in (unit, "elapsed_s", unit_s), (f"{mass} CO2e", "co2e_g", unit_g):
        # A version's CO2e holds estimates that logs may have lowered since, and the curve must not run backwards.
        xs = [*accumulate((row[key] / scale for row, _ in reversed(scored)), min)][::-1]
        points = [(row["version"], x, value) for x, (row, value) in zip(xs, scored, strict=True)]
        curves.append(Curve(title, Axis.around([0, *xs], 52, 500), y, points, target))
    return metric, curves


@dataclass(frozen=True)
class Timeline:
    unit: str
    unit_s: float
    x: Axis
    now_s: float

    @classmethod
    def of(cls, view: View) -> "Timeline":
        sessions, now_s = [row for lane in view.lanes.values() for row in lane], view.summary["duration_s"]
        ends_s = [at_s for row in sessions for at_s in (row["started_s"], row["ended_s"] or row["started_s"])]
        ends_s += [now_s] * (not ends_s or any(row["outcome"] == "running" for row in sessions))
        unit, unit_s = time_unit(max(ends_s) - min(ends_s))
        return cls(unit, unit_s, Axis.around([at_s / unit_s for at_s in ends_s], 130, 1050), now_s)

    def bars(self, session: Row) -> Iterator[tuple[str, float, float]]:
        """The whole session, then its phases in order, each as (kind, x, width)."""
        start_s, spent_s = session["started_s"], sum(session[f"{phase}_s"] for phase in PHASES)
        open_s = self.now_s if session["outcome"] == "running" else start_s + spent_s
        end_s = max(min(session["ended_s"] or open_s, self.x.high * self.unit_s), start_s)
        yield "waiting", *self._span(start_s, end_s)
        for phase in PHASES:
            until_s = min(start_s + session[f"{phase}_s"], end_s)
            yield phase, *self._span(start_s, until_s)
            start_s = until_s

    def _span(self, from_s: float, to_s: float) -> tuple[float, float]:
        left = self.x(from_s / self.unit_s)
        return left, round(self.x(to_s / self.unit_s) - left, 1)
