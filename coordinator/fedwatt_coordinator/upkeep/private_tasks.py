"""Keeps a restored service from spending a privacy budget a second time.

The service that was backed up may have gone on, and spent more. So a private task goes on by itself only where that can
be ruled out, or where its keepers would refuse. Any other is paused, with the reason.
"""

import secrets
import zipfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.states import ACTIVE, Entry
from fedwatt_coordinator.inventory import sources
from fedwatt_coordinator.privacy.budget import mu_of_task, runs_of
from fedwatt_coordinator.privacy.totals import Totals, read_max_epsilon
from fedwatt_coordinator.service.private_state import PrivateState
from fedwatt_coordinator.store.connection import connect
from fedwatt_coordinator.store.reading import latest_version, reading, stored_plan, stored_task
from fedwatt_coordinator.store.session_kinds import DEVICE_SESSIONS
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import SchemaError

_MAY_HAVE_RUN = "the original may have run it since the backup, and spent privacy; resume it only if it has not"


def hold_private_tasks(folder: ServiceFolder) -> dict[str, str]:
    """Pause each task that could spend its budget a second time, and return the reasons by task."""
    obstacles = {run: _guard(folder, run) for run in sources.run_folders(folder)}
    held = {}
    for entry in folder.queue.entries((*ACTIVE, "paused")):
        task, obstacle = _task_of(entry), obstacles.get(folder.latest_run(entry), _MAY_HAVE_RUN)
        if mu_of_task(task) and (obstacle or entry.number < runs_of(task)):  # nothing guards a repeat still to come
            held[entry.name] = obstacle or _MAY_HAVE_RUN
            folder.queue.change(entry.name, lambda old: replace(old.paused(), detail=held[old.name]))
    return held


def missing_charges(folder: ServiceFolder) -> Path | None:
    """Return the file with the charges since the backup, if the fleet has a total and this machine lacks that file."""
    if read_max_epsilon(folder.path) is None:
        return None
    with closing(Totals(folder.path)) as totals:
        return None if totals.copy_path.exists() else totals.copy_path


def _task_of(entry: Entry) -> Task:
    try:
        return entry.task
    except SchemaError as error:
        raise zipfile.BadZipFile(f"its task {entry.name}: {error}") from None


def _guard(folder: ServiceFolder, run: Path) -> str:
    """Make a private run safe to resume. Return why it may not go on by itself, or ""."""
    try:
        with reading(run) as db:
            task, plan = stored_task(db), stored_plan(db)
            run_id, stop_reason = db.execute("SELECT id, stop_reason FROM run").fetchone()
            version = latest_version(db) or 0
            has_sessions = db.execute(f"SELECT 1 FROM {DEVICE_SESSIONS} LIMIT 1").fetchone()
    except FedwattError:
        return _MAY_HAVE_RUN
    if not mu_of_task(task):
        return _MAY_HAVE_RUN
    if not (plan and plan.terms.mechanism and has_sessions):
        _give_new_id(folder, run, run_id)
        return _MAY_HAVE_RUN
    obstacle = ""
    # Keepers release each version only once. Without them, only the noise shows how far the original has got.
    if not plan.terms.masking and version < plan.terms.mechanism.versions:
        state = PrivateState(run, run_id)
        state.mark_restored()
        obstacle = state.obstacle(version)
    return _MAY_HAVE_RUN if stop_reason else obstacle


def _give_new_id(folder: ServiceFolder, run: Path, old_id: str) -> None:
    """Make another run of one that has not begun to train, and so will make a new plan.

    The fleet's account charges each id once. It must charge this run beside whatever the original has spent.
    """
    with closing(connect(run, "rw")[0]) as db, db:
        db.execute("UPDATE run SET id = ?", (secrets.token_hex(8),))
    sources.forget_run(folder, old_id)
