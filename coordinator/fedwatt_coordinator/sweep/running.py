"""Runs the points of a grid that are not done yet."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from fedwatt_agent.cores import big_cores
from fedwatt_coordinator.settings import Task
from fedwatt_coordinator.simulation.inputs import fingerprint, stored_reason
from fedwatt_coordinator.sweep import results
from fedwatt_coordinator.sweep.cluster import run_on_cluster
from fedwatt_coordinator.sweep.grid import Point
from fedwatt_coordinator.sweep.local import run_locally
from fedwatt_wire.files import blob_of, lock_folder
from fedwatt_wire.schema import to_json

log = logging.getLogger(__name__)

RUNS_FOLDER = "runs"


def run_points(
    tasks: Sequence[Task], out: Path, workers: int | None = None, scheduler: str | None = None
) -> list[Path]:
    """Each task's run folder. It is named by all that decides the result, so a finished one is never made again."""
    folders = [out / RUNS_FOLDER / blob_of((fingerprint(t) + to_json(t.stop)).encode()).sha256[:12] for t in tasks]
    (out / RUNS_FOLDER).mkdir(parents=True, exist_ok=True)
    with lock_folder(out, "another sweep is using this folder; stop it, or choose another --out"):
        every = dict(zip(folders, tasks, strict=True))
        if waiting := {folder: task for folder, task in every.items() if not stored_reason(task, folder)}:
            done = run_on_cluster(waiting, scheduler) if scheduler else run_locally(waiting, workers or big_cores())
            with closing(done):  # type: ignore[type-var]
                for count, _ in enumerate(done, start=len(every) - len(waiting) + 1):
                    log.info("%d of %d runs are done", count, len(every))
    return folders


def sweep(
    points: Sequence[Point], out: str | os.PathLike[str], workers: int | None = None, scheduler: str | None = None
) -> list[dict[str, Any]]:
    """Simulate each point into `out`, write results.csv and front.png there, and return a row for each point."""
    rows = results.tabulate(points, run_points([point.task for point in points], Path(out), workers, scheduler))
    results.write_table(rows, Path(out, results.TABLE_FILE))
    results.plot(rows, Path(out, results.PLOT_FILE))
    return rows
