"""Projects when a run will stop and what it will have cost by then, for `fedwatt status` and the dashboard."""

import math
import os
import sqlite3
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fedwatt_coordinator.daemon.folder import is_service_folder
from fedwatt_coordinator.engine.stopping import Goal, has_reached, target_reason
from fedwatt_coordinator.report.condition import condition_of, for_a_service
from fedwatt_coordinator.report.summary import summarise
from fedwatt_coordinator.store.folder import locked_since_unix_s
from fedwatt_coordinator.store.heartbeat import last_heartbeat
from fedwatt_coordinator.store.reading import reading, stored_task
from fedwatt_coordinator.task.settings import Task

MIN_SCORES = 4  # fewer scored versions are too few to extrapolate from
MAX_EXPECTED_VERSION = 10**9  # a target that is further off than this is out of reach


def version_at_target(task: Task, curve: Sequence[dict[str, Any]], goal: Goal) -> float | None:
    """Estimate the version at which the run will stop for meeting its target.

    Return infinity if the scores are not improving, and None if they do not tell. `curve` is the learning curve from
    the summary of the run, which `goal` has taken in. Its first point, version 0, is left out of the fit.

    A power law is fitted to the error over the later half of the run, and extrapolated. The error of a metric that is
    maximised, such as accuracy, is its distance from 1, or its inverse if it can exceed 1. The error of any other
    metric is its value.
    """
    metric, target = task.stop.metric, task.stop.target
    scores = [(p["version"], p["metrics"][metric]) for p in curve[1:] if p["metrics"].get(metric) is not None]
    if scores and has_reached(task.stop, scores[-1][1]):  # it only has to hold
        return float(curve[-1]["version"] + max(goal.patience - goal.streak, 1) * task.eval_every)
    if target is None or len(scores) < MIN_SCORES:
        return None
    versions, values = np.array(scores[len(scores) // 2 - 1 :]).T
    if task.stop.is_maximised and max(values.max(), target) > 1:  # a user's metric, which is not a share
        errors, wanted = 1 / np.maximum(values, 1e-30), 1 / max(target, 1e-30)
    else:
        errors, wanted = (1 - values, 1 - target) if task.stop.is_maximised else (values, target)
    if min(errors.min(), wanted) <= 0:
        return None
    slope, level = np.polyfit(np.log(versions), np.log(errors), 1)
    if slope > -1e-6:  # the error is not falling
        return math.inf
    first_reached = math.ceil(math.exp(min((math.log(wanted) - level) / slope, 100)))  # the cap avoids an overflow
    # The run stops only once the target has held for `patience` evaluations in a row.
    patience_versions = (goal.patience - 1) * task.eval_every
    return float(max(first_reached + patience_versions, curve[-1]["version"] + 1))


def _projections(task: Task, summary: dict[str, Any], reached: float | None, reserve_g: float) -> dict[str, Any]:
    """Return the totals at which the run will stop: `projected`, and `at_most` if it never meets its target.

    The target is expected at version `reached`. `reserve_g` is the CO2e that is kept for sending out the final model.
    For a finished run, both are its real totals. Before the first version, both are None.
    """
    curve, stop, co2e_g = summary["curve"], task.stop, summary["co2e_g"]["total"]
    now = {key: summary[key] for key in ("versions", "duration_s", "energy_j")} | {"co2e_g": co2e_g}
    if summary["stop_reason"]:
        return dict.fromkeys(("projected", "at_most"), now | {"stop_reason": summary["stop_reason"]})
    if len(curve) < 2:
        return {"projected": None, "at_most": None}
    # Take the pace from the later half: the first versions also pay for waiting for devices and sending the bundle.
    earlier, last = curve[(len(curve) - 1) // 2], curve[-1]
    versions = last["version"] - earlier["version"]
    # The seconds and grams that one version takes, kept above 0 as they are divisors.
    version_s, version_g = (max((last[key] - earlier[key]) / versions, 1e-12) for key in ("elapsed_s", "co2e_g"))

    def totals_at_first(limits: dict[str | None, float]) -> dict[str, Any]:
        """Return the totals at the first stop rule to be met.

        `limits` maps the stop reason of each rule to the number of versions left until that rule is met.
        """
        reason = min(limits, key=limits.__getitem__)
        left = max(limits[reason], 0)
        # The totals so far include work since the last version, and a projection must not be below them.
        total_g = max(last["co2e_g"] + left * version_g, co2e_g) + reserve_g
        return {
            "versions": last["version"] + int(left),
            "duration_s": max(last["elapsed_s"] + left * version_s, summary["duration_s"]),
            "energy_j": summary["energy_j"] * total_g / (co2e_g or 1),  # energy grows in proportion to CO2e
            "co2e_g": total_g,
            "stop_reason": reason,
        }

    limits: dict[str | None, float] = {
        f"max_versions = {stop.max_versions}": stop.max_versions - last["version"],
        f"max_hours = {stop.max_hours:g}": (stop.max_hours * 3600 - last["elapsed_s"]) / version_s,
    }
    if stop.max_co2e_g:
        limits[f"max_co2e_g = {stop.max_co2e_g:g}"] = (stop.max_co2e_g - reserve_g - last["co2e_g"]) / version_g
    target = {target_reason(stop): reached - last["version"]} if reached else {}
    return {"projected": totals_at_first(limits | target), "at_most": totals_at_first(limits)}


def _target(
    task: Task, summary: dict[str, Any], goal: Goal, reached: float | None, projected: Any
) -> dict[str, Any] | None:
    """Return how the run stands to its target, or None if it has none.

    `is_within_budget` says whether the target should come before any limit. It is None if the scores do not tell.
    `was_reached` says whether any one score was good enough, which need not meet the target: see `Goal`.
    """
    stop, history = task.stop, [point["metrics"] for point in summary["curve"]]
    if stop.target is None:
        return None
    scores = [metrics[stop.metric] for metrics in history if metrics.get(stop.metric) is not None]
    is_met = summary["stop_reason"] == target_reason(stop) or goal.is_met
    is_within_budget = None
    if is_met or summary["stop_reason"]:
        is_within_budget, reached = is_met, None
    elif reached:
        is_within_budget = projected["stop_reason"] == target_reason(stop)
    return {
        "metric": stop.metric,
        "value": stop.target,
        "best": (max if stop.is_maximised else min)(scores, default=None),
        "is_met": is_met,
        "was_reached": any(has_reached(stop, score) for score in scores),
        "patience": goal.patience,
        "is_within_budget": is_within_budget,
        "expected_version": int(reached) if reached and reached < MAX_EXPECTED_VERSION else None,
    }


def status(run_folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a run's state, its totals so far and its projected end, as `fedwatt status --json` prints them.

    `projected` holds the totals at which the run will stop if it keeps its recent pace. `at_most` holds them for the
    case that it never meets its target.
    """
    locked_unix_s, summary = locked_since_unix_s(Path(run_folder)), summarise(run_folder)
    with reading(Path(run_folder)) as db:
        condition = condition_of(db, stored_task(db), locked_unix_s)
        progress = status_of(db, summary, is_locked=locked_unix_s is not None)
    if is_service_folder(Path(run_folder).resolve().parent.parent):
        condition = for_a_service(condition, Path(run_folder))
    return progress | {"condition": asdict(condition), "incapable": summary["incapable"]}


def status_of(db: sqlite3.Connection, summary: dict[str, Any], *, is_locked: bool) -> dict[str, Any]:
    """Return the state, totals, projections and target of `status`, from a summary that has been read already."""
    task, beat = stored_task(db), last_heartbeat(db)
    goal = Goal(task, (point["metrics"] for point in summary["curve"]))
    reached = version_at_target(task, summary["curve"], goal)
    projections = _projections(task, summary, reached, beat.activity.reserve_g if beat else 0.0)
    unfinished = "running" if is_locked else "interrupted"
    return {
        "state": "finished" if summary["stop_reason"] else unfinished,
        **{key: summary[key] for key in ("simulated", "versions", "duration_s", "metrics", "energy_j")},
        "co2e_g": summary["co2e_g"]["total"],
        **projections,
        "target": _target(task, summary, goal, reached, projections["projected"]),
    }
