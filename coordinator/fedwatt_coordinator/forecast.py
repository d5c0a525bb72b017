"""`fedwatt predict`: forecasts a planned run's carbon and energy from earlier runs.

It follows the Green FL study (Yousefpour et al.): both are linear in a run's load, which is concurrency x rounds for a
synchronous run, and concurrency x hours for an asynchronous one.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from fedwatt_coordinator.report import summarise
from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.reading import reading, stored_task
from fedwatt_coordinator.store.session_kinds import TRAINING_SESSIONS
from fedwatt_coordinator.task.loading import dotted_keys
from fedwatt_wire import FedwattError
from fedwatt_wire.manifest import Array

CONFIDENCE = 0.9
# A run's load counts its full concurrency only if, on average, at least this share of that many devices was busy.
MIN_UTILISATION = 0.8
MIN_RUNS, MIN_RUNS_FOR_INTERCEPT = 2, 5  # to fit a line through the origin, and to fit any line


@dataclass(frozen=True)
class Observation:
    """The load and the cost of one earlier run.

    `work` has the settings that decide what a unit of load costs, such as the model. `predict` reports those in which
    the runs differ, because such runs need not lie on one line.
    """

    mode: str  # "sync", "async", or a round policy of the user's
    load: float
    summary: dict[str, Any]  # as `fedwatt report --json`
    had_enough_devices: bool  # whether it had as many devices as its concurrency, and kept most of them busy
    work: dict[str, object]


def observe(folder: Path) -> Observation:
    """Read a run's load and cost. A run that made no version has a load of 0.

    If the run had too few busy devices for its concurrency, the load uses their mean number instead.
    """
    summary = summarise(folder)
    with reading(folder) as db:
        task = stored_task(db)
        query = f"SELECT count(*), count(DISTINCT device), total(ended_s - started_s) FROM {TRAINING_SESSIONS}"
        sessions, devices, busy_s = db.execute(query).fetchone()
        (model,) = db.execute("SELECT sha256 FROM versions WHERE version = 0").fetchone()  # the initial weights' hash
    # `length` is how long the run took, and `device_time` sums the time that each device was busy, in the same unit.
    if task.server.mode == "sync":
        length, device_time = summary["versions"], sessions  # a session counts as one round
    else:
        length, device_time = summary["duration_s"] / 3600, busy_s / 3600  # in hours
    concurrency, mean_busy = min(task.server.max_concurrent, devices), device_time / (length or 1)
    is_busy = mean_busy >= MIN_UTILISATION * concurrency
    load = (concurrency if is_busy else mean_busy) * length
    local = task.local
    work = {
        "model": model,
        "local work": (local.batch_size, local.steps, None if local.steps else local.epochs or 1),
        "local optimiser": local.optimizer,
        "compression": (task.compression.upload, task.compression.download, task.compression.keeps_residual),
        "masking": bool(task.privacy and task.privacy.masking),
        "delivery": summary["delivery"]["sessions"] > 0,
        # Blank out the file names, so that runs on the same kind of simulated fleet count as alike.
        "fleet": replace(task.simulation, data=("any",), fit=(), centralised=False) if task.simulation else None,
        "selection of devices": dotted_keys(task).get("server.selector"),
        "pricing": task.carbon,
    }
    had_enough_devices = is_busy and devices >= task.server.max_concurrent
    return Observation(task.server.mode, load if summary["versions"] else 0, summary, had_enough_devices, work)


class Line:
    """A straight line of cost against load, with prediction intervals.

    It minimises relative errors, because runs differ in size by orders of magnitude. It goes through the origin, unless
    there are enough runs to fit an intercept and that comes out positive.
    """

    def __init__(self, loads: Sequence[float], costs: Sequence[float]) -> None:
        x, y = np.array(loads), np.array(costs)
        self._fit(x, y, has_intercept=len(x) >= MIN_RUNS_FOR_INTERCEPT and len(set(loads)) > 2)
        if min(self.slope, self.intercept) < 0:
            self._fit(x, y, has_intercept=False)
        total, residual = float(((y - y.mean()) ** 2).sum()), float(((y - self.slope * x - self.intercept) ** 2).sum())
        self.r2 = 1 - residual / total if len(set(loads)) > 1 and total else None

    def _terms(self, loads: Array) -> Array:
        """Return the regressors of cost / load: 1 for the slope and, if there is an intercept, 1 / load."""
        return np.stack([np.ones_like(loads), 1 / loads][: self._term_count], axis=-1)

    def _fit(self, x: Array, y: Array, has_intercept: bool) -> None:
        """Fit cost / load = slope + intercept / load by least squares, and keep what `at` needs for its interval."""
        self._term_count = 2 if has_intercept else 1
        terms = self._terms(x)
        solution = np.linalg.lstsq(terms, y / x, rcond=None)[0]
        self.slope, self.intercept = float(solution[0]), float(solution[1]) if has_intercept else 0.0
        self._degrees_of_freedom, self._inverse = len(x) - self._term_count, np.linalg.pinv(terms.T @ terms)
        self._variance = float(((y / x - terms @ solution) ** 2).sum()) / self._degrees_of_freedom

    def at(self, load: float) -> tuple[float, float, float]:
        """Return the forecast for a load, and the lower and upper end of its prediction interval."""
        terms, middle = self._terms(np.array(load)), self.slope * load + self.intercept
        deviation = load * np.sqrt(self._variance * (1 + terms @ self._inverse @ terms))
        half_width = float(stats.t.ppf((1 + CONFIDENCE) / 2, self._degrees_of_freedom) * deviation)
        return middle, max(middle - half_width, 0.0), middle + half_width


def _folders(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return the distinct run folders, with each sweep's folder replaced by its runs."""
    folders: list[Path] = []
    for path in map(Path, paths):
        folders += [database.parent for database in sorted(path.glob(f"runs/*/{DATABASE_FILE}"))] or [path]
    return list({folder.resolve(): folder for folder in folders}.values())


def predict(
    runs: Iterable[str | os.PathLike[str]], concurrency: int, rounds: int | None = None, hours: float | None = None
) -> dict[str, Any]:
    """Forecast a sync run of `rounds`, or an async run of `hours`, and return what `fedwatt predict --json` prints.

    `runs` are folders of runs or sweeps. Only the runs that have the same mode as the forecast are used.
    """
    if (rounds is None) == (hours is None):
        raise FedwattError("give either --rounds, for a sync run, or --hours, for an async one")
    mode, unit = ("sync", "rounds") if rounds else ("async", "hours")
    load = concurrency * (rounds or hours or 0)
    if concurrency <= 0 or not 0 < load < 1e30:
        raise FedwattError(f"--concurrency and --{unit} must be finite and above 0")
    observations = [each for each in map(observe, _folders(runs)) if each.mode == mode and each.load]
    if len(observations) < MIN_RUNS:
        raise FedwattError(
            f"--{unit} needs {MIN_RUNS} or more {mode} runs that made a version, and {len(observations)} were given; "
            "add runs, or use --rounds for sync and --hours for async; runs with your own round policy cannot be used"
        )
    loads = [each.load for each in observations]
    # Sending out the final model costs the same however long a run is. So it is left out of the fit, and added after.
    summaries = [each.summary for each in observations]
    sent_g, sent_j = (np.array([each["delivery"][key] for each in summaries]) for key in ("co2e_g", "energy_j"))
    carbon = Line(loads, list([each["co2e_g"]["total"] for each in summaries] - sent_g))
    energy = Line(loads, list([each["energy_j"] for each in summaries] - sent_j))
    co2e_g, *co2e_interval_g = (figure + float(sent_g.mean()) for figure in carbon.at(load))
    energy_j, *energy_interval_j = (figure + float(sent_j.mean()) for figure in energy.at(load))
    differing = [key for key in observations[0].work if len({each.work[key] for each in observations}) > 1]
    per = f"concurrency x {unit}"
    return {
        "mode": mode,
        "runs": len(observations),
        "simulated": any(each.summary["simulated"] for each in observations),
        "co2e_g": co2e_g,
        "co2e_interval_g": co2e_interval_g,
        "energy_j": energy_j,
        "energy_interval_j": energy_interval_j,
        "delivery_co2e_g": float(sent_g.mean()),
        "confidence": CONFIDENCE,
        "fit": {"per": per, "slope_g": carbon.slope, "intercept_g": carbon.intercept, "r2": carbon.r2},
        "differing": differing,
        "short_of_devices": len([each for each in observations if not each.had_enough_devices]),
    }
