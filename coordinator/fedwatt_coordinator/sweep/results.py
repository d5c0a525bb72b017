"""A sweep's table and plot, with the Pareto front of time, carbon, model quality and privacy."""

import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedwatt_common.spreadsheet import write_csv
from fedwatt_coordinator.engine.stopping import target_reason
from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.sweep.grid import Point
from fedwatt_coordinator.task.settings import Stop

TABLE_FILE, PLOT_FILE = "results.csv", "front.png"
Row = dict[str, Any]


def _row(point: Point, folder: Path) -> Row:
    """Return the swept settings of a finished run, with the main figures of its report."""
    summary = summarise(folder)
    metrics = summary["metrics"] | {"train_loss": summary["curve"][-1]["train_loss"]}
    privacy = summary["privacy"]
    keeper_sessions = privacy["keeper_cost"]["sessions"] if privacy else 0
    return {
        # The trip through JSON turns values that JSON lacks, such as TOML's dates, into text.
        "settings": json.loads(json.dumps(point.settings, default=str)),
        "run": str(folder),
        **{key: summary[key] for key in ("stop_reason", "versions", "duration_s", "energy_j")},
        "reached_target": summary["stop_reason"] == target_reason(point.task.stop),
        "sessions": summary["sessions"]["total"] - summary["delivery"]["sessions"] - keeper_sessions,
        "epsilon": privacy["epsilon"] if privacy else None,
        "masking": bool(privacy and privacy["masking"]),
        "co2e_g": summary["co2e_g"]["total"],
        "delivery_co2e_g": summary["delivery"]["co2e_g"],
        "metrics": metrics,
    }


def on_front(costs: Sequence[Sequence[float]]) -> list[bool]:
    """Return for each row of costs whether it is on the Pareto front, where lower is better.

    A row is on the front if it is finite, and no other row is lower in some column without being higher in any.
    """
    table = np.array(costs, float)
    return [bool(np.isfinite(row).all() and not ((table <= row).all(1) & (table < row).any(1)).any()) for row in table]


def _is_maximised(metric: str, stop: Stop) -> bool:
    """Return whether higher is better. Any metric here but the stop metric is a loss, for which lower is better."""
    return metric == stop.metric and stop.is_maximised


def tabulate(runs: Sequence[tuple[Point, Path]]) -> list[Row]:
    """Return a row for each (point, run folder), with its figures and whether it is on the Pareto front.

    A row's `quality` is the stop metric. If no run measured that, it is the loss, or else the training loss.
    """
    first_stop = runs[0][0].task.stop
    rows = [_row(point, folder) for point, folder in runs]
    measured = {name for row in rows for name, value in row["metrics"].items() if value is not None}
    metric = next((name for name in (first_stop.metric, "loss", "train_loss") if name in measured), first_stop.metric)
    sign, costs = (-1 if _is_maximised(metric, first_stop) else 1), []
    # A stored run of release 0.1.0 has no delivery, and must not look cheaper for that.
    pairs = list(zip(runs, rows, strict=True))
    is_mixed = any(
        point.task.stop.deliver and row["versions"] and not row["delivery_co2e_g"] for (point, _), row in pairs
    )
    for (point, _), row in pairs:
        row |= {"metric": metric, "quality": row["metrics"].get(metric)}
        # Runs that stopped at the target are equally good: how far each overshot it is chance.
        stop = point.task.stop
        quality = stop.target if row["reached_target"] and metric == stop.metric else row["quality"]
        # Quality as a cost, where lower is better. A run without a score or a version cannot be on the front.
        badness = sign * quality if quality is not None and row["versions"] else math.inf
        co2e_g = row["co2e_g"] - row["delivery_co2e_g"] if is_mixed else row["co2e_g"]
        rounded_g = float(f"{co2e_g:.12g}")  # rounding errors must not break a tie
        costs.append(
            (row["duration_s"], rounded_g, badness, row["epsilon"] or sys.float_info.max, 0 if row["masking"] else 1)
        )
    return [row | {"on_front": is_on} for row, is_on in zip(rows, on_front(costs), strict=True)]


def write_table(rows: Sequence[Row], path: Path) -> None:
    """Write the rows as CSV, with a column for each swept key."""
    keys = [*dict.fromkeys(key for row in rows for key in row["settings"])]
    figures = ["duration_s", "energy_j", "co2e_g", "versions", "sessions", "reached_target", "on_front", "stop_reason"]
    figures.append("delivery_co2e_g")
    cells = ([*map(r["settings"].get, keys), r["quality"], *map(r.get, figures), Path(r["run"]).name] for r in rows)
    write_csv(path, [*keys, rows[0]["metric"], *figures, "run"], cells)


def _plot_against_epsilon(axes: Any, rows: Sequence[Row], key: str, label: str) -> None:
    """Draw one figure of the runs against their epsilon. A run without differential privacy is a level line."""
    for is_masked, colour, suffix in (False, "tab:blue", ""), (True, "tab:orange", ", masked"):
        alike = [row for row in rows if row["masking"] == is_masked]
        if points := [(row["epsilon"], row[key]) for row in alike if row["epsilon"]]:
            axes.scatter(*zip(*points, strict=True), color=colour, label=f"private{suffix}")
        for number, level in enumerate(row[key] for row in alike if not row["epsilon"]):
            axes.axhline(level, color=colour, linestyle="--", label=None if number else f"no noise{suffix}")
    axes.legend()
    ticks = sorted({row["epsilon"] for row in rows if row["epsilon"]})
    axes.set(xlabel="epsilon", ylabel=label, xscale="log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xticks([], minor=True)


def plot(rows: Sequence[Row], stop: Stop, path: Path) -> None:
    """Draw carbon against time and quality against carbon, with the runs on the front circled.

    If the runs differ in epsilon, also draw quality and carbon against that.
    """
    from matplotlib.figure import Figure

    from fedwatt_coordinator.report.plots import log_scale

    colours = "viridis" if _is_maximised(rows[0]["metric"], stop) else "viridis_r"  # better is always brighter
    metric, rows = rows[0]["metric"].replace("_", " "), [row for row in rows if row["quality"] is not None]
    seconds, grams, quality = (np.array([row[key] for row in rows]) for key in ("duration_s", "co2e_g", "quality"))
    hours, front = seconds / 3600, np.array([row["on_front"] for row in rows], bool)
    has_epsilons = len({row["epsilon"] for row in rows}) > 1
    figure = Figure(figsize=(10, 8.4 if has_epsilons else 4.2), layout="constrained")
    left, right, *below = figure.subplots(2 if has_epsilons else 1, 2).ravel()
    for axes, key, label in zip(below, ("quality", "co2e_g"), (metric, "g CO2e"), strict=False):
        _plot_against_epsilon(axes, rows, key, label)
    dots = left.scatter(hours, grams, c=quality, cmap=colours)
    figure.colorbar(dots, ax=left, label=metric)
    left.set(xlabel="hours", ylabel="g CO2e")
    right.scatter(grams, quality, color="tab:gray")
    right.set(xlabel="g CO2e", ylabel=metric)
    for axes, x, y in (left, hours, grams), (right, grams, quality):
        axes.scatter(x[front], y[front], s=150, facecolors="none", edgecolors="tab:red", label="on the front")
    right.legend()
    if rows and min(hours.min(), grams.min()) > 0:
        log_scale(left)
        log_scale(right, "x")
    figure.suptitle(f"Time, CO2e and {metric} of {len(rows)} simulated runs", x=0.01, ha="left")
    figure.savefig(path, dpi=100)
