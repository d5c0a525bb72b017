"""Describes a service's tasks, for `fedwatt tasks` and the dashboard."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedwatt_coordinator.daemon.folder import ServiceFolder, version_reached
from fedwatt_coordinator.daemon.states import Entry, State
from fedwatt_coordinator.report.condition import condition_of
from fedwatt_coordinator.store.folder import locked_since_unix_s
from fedwatt_coordinator.store.reading import reading, stored_task
from fedwatt_wire import FedwattError


@dataclass(frozen=True)
class Listed:
    """A task, as it is listed.

    Attributes:
        detail: Why it finished or failed, or what it is doing or waiting for.
        version: The latest version of its latest run, or None if that has not begun.
        runs: How many runs it has had, counting the latest, whose folder is `run`.
        next_unix_s: When its next run is due, if it is between two.
    """

    name: str
    state: State
    detail: str
    priority: int
    dataset: str
    version: int | None
    max_versions: int
    runs: int
    run: str
    log: str
    submitted_unix_s: float
    next_unix_s: float | None


def _condition(path: Path) -> str:
    """Return in words what the process of a running task is doing."""
    locked_unix_s = locked_since_unix_s(path)
    with suppress(FedwattError), reading(path) as db:
        condition = condition_of(db, stored_task(db), locked_unix_s)
        if not condition.is_over:
            return f"{condition.title}. {condition.cause}"
    return "Its process is starting or ending."


def listed(folder: ServiceFolder, entry: Entry) -> Listed:
    """Describe one task. One that was running when the service ended counts as queued."""
    task, path = folder.task_of(entry), folder.latest_run(entry)
    state, detail = entry.state, entry.detail
    if state in ("queued", "running") and not folder.is_served:
        state, detail = "queued", "the service is not running"
    elif state == "running":
        detail = _condition(path)
    elif state == "waiting":
        detail = time.strftime("its next run is due at %Y-%m-%d %H:%M:%S UTC", time.gmtime(entry.due_unix_s))
    return Listed(
        name=entry.name,
        state=state,
        detail=detail,
        priority=entry.priority,
        dataset=task.dataset,
        version=version_reached(path),
        max_versions=task.stop.max_versions,
        runs=entry.number,
        run=str(path),
        log=str(folder.log_path(entry.name)),
        submitted_unix_s=entry.submitted_unix_s,
        next_unix_s=entry.due_unix_s,
    )


def listing(folder: ServiceFolder) -> list[Listed]:
    """Describe all tasks, in the order in which they were submitted."""
    return [listed(folder, entry) for entry in folder.queue.entries()]
