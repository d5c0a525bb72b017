"""Compares the global model with the devices' personal ones, each on its own device's held-out rows.

Every device counts alike, however many rows it has. A device's scores are for up to three models:

    global      the run's final model, as in model.safetensors
    local       that model with the device's local tensors
    personal    that model after fine-tuning, if there was any

A device undoes fine-tuning that scores clearly worse. Its worse score counts here all the same: to pick the better
model on some rows, and then report it on those rows, would flatter fine-tuning.
"""

import json
import math
import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS
from fedwatt_coordinator.report.formatting import figure
from fedwatt_coordinator.task.metric_names import higher_is_better, without_classes
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.manifest import Array

QUANTILES = {"min": 0, "p10": 0.1, "median": 0.5, "p90": 0.9, "max": 1}
COLUMNS = ("mean", "std", "min", "median", "max")  # of the table, which must fit a terminal
MAX_SCORE = 1e100  # a device may send any number, and a larger one would overflow the spread
Comparison = dict[str, Any]


def compare(db: sqlite3.Connection, task: Task, version: int) -> Comparison | None:
    """Return the report's entry `personal` for the run's latest `version`, or None if the task has no [personal]."""
    if task.personal is None:
        return None
    rows = db.execute("SELECT * FROM personal_scores WHERE version = ? ORDER BY device", (version,)).fetchall()
    scored = [{key: row[key] for key in ("device", "count", "undone")} | json.loads(row["metrics"]) for row in rows]
    scored = [device for device in scored if device["count"]]
    models = ["global"]
    if task.personal.local and task.personal.fine_tunes:
        models.append("local")
    if task.personal.local or task.personal.fine_tunes:
        models.append("personal")
    names = dict.fromkeys(name for device in scored for name in device["global"])
    metrics = {name: _compare_metric(scored, models, name, _direction(task, name)) for name in names}
    return {
        "local": list(task.personal.local),
        "fine_tuned": task.personal.fine_tunes,
        "holdout": task.local.holdout,
        "is_private": task.privacy is not None,
        "devices": len(scored),
        "unscored": len(rows) - len(scored),
        "diverged": len([row for row in rows if row["undone"] == "diverged"]),
        "worse": len([row for row in rows if row["undone"] == "worse"]),
        "memory": len([row for row in rows if row["undone"] == "memory"]),
        "metrics": {name: figures for name, figures in metrics.items() if figures},
        "by_device": scored,
    }


def _direction(task: Task, name: str) -> bool | None:
    """Return whether more of a metric is better. For a user's own metric, only a stop rule can say so."""
    return task.stop.is_maximised if name == task.stop.metric else higher_is_better(name)


def _compare_metric(devices: Sequence[Any], models: list[str], name: str, is_maximised: bool | None) -> dict[str, Any]:
    """Return the spread of one metric for each model, over the devices that have a value for all of them."""

    def value(device: Any, model: str) -> float:
        # A device that never trained has no local tensors before its fine-tuning, so that model is the global one.
        found = device.get(model, device["global"]).get(name)
        return math.nan if found is None or abs(found) > MAX_SCORE else float(found)

    values = np.array([[value(device, model) for model in models] for device in devices])
    values = values[~np.isnan(values).any(axis=1)]
    if not len(values):
        return {}
    figures: dict[str, Any] = {"devices": len(values)}
    figures |= {model: _spread(column) for model, column in zip(models, values.T, strict=True)}
    if "personal" in models:
        change = values[:, -1] - values[:, 0]
        rose, fell = int((change > 0).sum()), int((change < 0).sum())
        gained, lost = {True: (rose, fell), False: (fell, rose), None: (None, None)}[is_maximised]
        figures |= {"change": _spread(change), "gained": gained, "lost": lost}
    return figures


def _spread(values: Array) -> dict[str, float]:
    figures = values.mean(), values.std(), *np.quantile(values, list(QUANTILES.values()))
    return dict(zip(("mean", "std", *QUANTILES), map(float, figures), strict=True))


def table_rows(comparison: Comparison) -> Iterator[list[str]]:
    """Yield the cells of a table: the metric, the model, and then its `COLUMNS`."""
    for name, figures in without_classes(comparison["metrics"]).items():
        models = [model for model in ("global", "local", "personal", "change") if model in figures]
        for model in models:
            cells = [figure(figures[model][column]) for column in COLUMNS]
            yield [name if model == "global" else "", model, *cells]


def explanation(comparison: Comparison) -> str:
    """Say what the table compares, and how many devices gained."""
    gains = [
        f"In {name}, {figures['gained']:,} of {figures['devices']:,} gained and {figures['lost']:,} lost."
        for name, figures in without_classes(comparison["metrics"]).items()
        if figures.get("gained") is not None
    ]
    if worse := comparison["worse"]:
        gains.append(
            f"Devices that scored clearly worse after fine-tuning, and use the model from before it: {worse:,}; lower "
            "personal.lr. The table has their worse scores, as choosing on the same rows would flatter fine-tuning."
        )
    return " ".join([*_what_is_compared(comparison), *gains])


def notes(comparison: Comparison | None, *, is_finished: bool) -> Iterator[str]:
    """Yield sentences on what local tensors mean for the other figures, and on why any scores are missing."""
    if comparison is None:
        return
    if comparison["local"]:
        curve = "" if comparison["is_private"] else "The learning curve scores each device's own model. "
        yield (
            f"{curve}The run's model file has the local tensors at their initial values, and so has the model behind "
            "any 'global' figure."
        )
    if is_finished and not comparison["devices"] and not comparison["unscored"]:
        yield (
            "No device has made its personal model, which it does if it may train when it is sent the final model, and "
            "any stop.max_co2e_g has room."
        )
    if comparison["is_private"]:
        yield "Under [privacy], devices keep their personal models' scores to themselves."
    elif unscored := comparison["unscored"]:
        yield (
            f"Devices that sent no personal scores: {unscored:,}. With local.holdout = {comparison['holdout']:g}, they "
            f"score or train on fewer rows than their row floor ({DEFAULT_MIN_ROWS} by default)."
        )
    if diverged := comparison["diverged"]:
        yield f"Devices whose fine-tuning diverged, and was undone: {diverged:,}; lower personal.lr."
    if short := comparison["memory"]:
        yield f"Devices that lacked the memory to fine-tune: {short:,}; their logs say what batch size would fit."


def _what_is_compared(comparison: Comparison) -> Iterator[str]:
    local = ", ".join(comparison["local"])
    yield "Each device scored on its own held-out rows, and counts alike."
    if local:
        yield (
            f"'Global' has the local tensors ({local}) at their initial values, so it is no fair rival. For one, run "
            "the task with an empty [personal] table."
        )
    if local and comparison["fine_tuned"]:
        yield "'Local' has the device's own values instead, and 'personal' is that model after fine-tuning."
    elif local:
        yield "'Personal' has the device's own values instead."
    elif comparison["fine_tuned"]:
        yield "'Global' is the final model, and 'personal' is that model after the device has fine-tuned it."
    else:
        yield "[personal] is empty, so there is only the global model."
