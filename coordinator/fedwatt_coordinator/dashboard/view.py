"""Gathers what the dashboard shows of a run."""

import sqlite3
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedwatt_coordinator.dashboard import sessions
from fedwatt_coordinator.dashboard.devices import Devices, devices_of
from fedwatt_coordinator.dashboard.ledger import Ledger, Numbering
from fedwatt_coordinator.dashboard.timeline import Timeline
from fedwatt_coordinator.report import projection
from fedwatt_coordinator.report.condition import Condition, condition_of
from fedwatt_coordinator.report.curve import with_emissions
from fedwatt_coordinator.report.grids import grid_rows
from fedwatt_coordinator.report.summary import Tally, headline, server_g_per_cpu_s
from fedwatt_coordinator.store.folder import locked_since_unix_s
from fedwatt_coordinator.store.heartbeat import last_heartbeat
from fedwatt_coordinator.store.reading import reading, stored_task
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.manifest import Array

Row = dict[str, Any]


@dataclass(frozen=True)
class View:
    """A run as it was at `read_unix_s`.

    Attributes:
        started_unix_s: When the run was created. `active_unix_s` is its last sign of life, and None in a simulation.
        summary: The `headline` of its report. `status` is from `projection.status_of`.
        problems: The latest sessions that went wrong, of `problem_count`.
        interventions: How many sessions the coordinator has bounded or distrusted.
    """

    folder: Path
    read_unix_s: float
    started_unix_s: float
    active_unix_s: float | None
    task: Task
    condition: Condition
    summary: Row
    status: Row
    devices: Devices
    problems: list[Row]
    problem_count: int
    interventions: int
    timeline: Timeline

    @property
    def is_dated(self) -> bool:
        """False for a simulation that was given no start, and whose Unix times are so just seconds into the run."""
        return self.started_unix_s != 0

    @property
    def name(self) -> str:
        return self.folder.resolve().name


class Watcher:
    """Reads one run again and again, each time only as much of it as has changed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.ledger, self._labels = folder, Ledger(), Numbering()
        self._identity: object = None  # changes when what was read before no longer holds

    def view(self) -> View:
        locked_unix_s = locked_since_unix_s(self.folder)
        with reading(self.folder) as db:
            return self.view_of(db, locked_unix_s)

    def catch_up(self, db: sqlite3.Connection) -> None:
        """Bring the ledger's copy up to date, or read it anew if the run has been rewritten."""
        run = dict(db.execute("SELECT * FROM run").fetchone())
        identity = run["id"], run["created_unix_s"], run["task"], run.get("revision")
        # A simulation that starts again keeps its id, and shows by having fewer sessions.
        has_shrunk = self.ledger.last_rowid > db.execute("SELECT coalesce(max(rowid), 0) FROM sessions").fetchone()[0]
        if identity != self._identity or has_shrunk:
            self.ledger = Ledger()
        self._identity = None  # so that a refresh that fails halfway is not built on
        self.ledger.refresh(db)
        self._identity = identity

    def view_of(self, db: sqlite3.Connection, locked_unix_s: float | None) -> View:
        """Return the view of `db`, which is the run's database or a copy. `locked_unix_s` is as in `condition_of`."""
        self.catch_up(db)
        run, task, beat = db.execute("SELECT * FROM run").fetchone(), stored_task(db), last_heartbeat(db)
        ledger = self.ledger
        times_s = ledger.sessions["started_s"], ledger.sessions["ends_s"]
        curve = with_emissions(ledger.versions, *times_s, ledger.sessions["co2e_g"], server_g_per_cpu_s(task.carbon))
        tally = Tally(ledger.sums, _by_outcome(ledger), _grids(ledger), _delivered_devices(ledger))
        summary = headline(self.folder, db, curve, tally)
        is_served = locked_unix_s is not None and not run["simulation"]
        devices = devices_of(ledger, self._labels, is_served=is_served, ended_unix_s=beat.unix_s if beat else None)
        problems, problem_count = sessions.problems(db, ledger, devices)
        return View(
            folder=self.folder,
            read_unix_s=time.time(),
            started_unix_s=run["created_unix_s"],
            active_unix_s=beat.unix_s if beat else None,
            task=task,
            condition=condition_of(db, task, locked_unix_s),
            summary=summary,
            status=projection.status_of(db, summary, is_locked=locked_unix_s is not None),
            devices=devices,
            problems=problems,
            problem_count=problem_count,
            interventions=int(ledger.flag("is_bounded").sum()),
            timeline=Timeline.read(db, run["elapsed_s"]),
        )


def _by_kind(ledger: Ledger, values: Array | None) -> list[Any]:
    """Return the sum of `values`, or the number of sessions, for each of the ledger's kinds."""
    return list(np.bincount(ledger.sessions["kind"], values, len(ledger.kinds)).tolist())


def _by_outcome(ledger: Ledger) -> dict[str, int]:
    counts = Counter[str]()
    for kind, count in zip(ledger.kinds, _by_kind(ledger, None), strict=True):
        counts[kind.outcome] += count
    return dict(+counts)  # without the outcomes that no session has any more


def _grids(ledger: Ledger) -> list[Row]:
    """Return the summary's entry `grids`."""
    costs = np.array(
        [_by_kind(ledger, None), *(_by_kind(ledger, ledger.sessions[key]) for key in ("energy_j", "co2e_g"))]
    )
    totals: dict[tuple[str | None, str | None, str], Array] = defaultdict(lambda: np.zeros(3))
    for kind, cost in zip(ledger.kinds, costs.T, strict=True):
        totals[kind.country, kind.zone, kind.source] += cost
    return grid_rows((*grid, int(count), float(j), float(g)) for grid, (count, j, g) in totals.items() if count)


def _delivered_devices(ledger: Ledger) -> int:
    """Return how many devices have been given the latest version as the final model."""
    is_final = np.array([kind.delivered_version == ledger.versions[-1]["version"] for kind in ledger.kinds], bool)
    return int(np.count_nonzero(np.bincount(ledger.sessions["device"][is_final[ledger.sessions["kind"]]])))
