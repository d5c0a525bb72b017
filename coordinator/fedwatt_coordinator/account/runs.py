"""Finds the runs of an account, and reads each so that no session is counted twice.

Copies of a run have the same id. One may be an earlier backup, or may have been resumed on its own. So the copy that
has got furthest is read whole, and each other copy adds only the sessions that no copy before it had.
"""

import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from fedwatt_coordinator.account.entries import printable
from fedwatt_coordinator.daemon.folder import OWN_FOLDER, is_service_folder
from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.reading import NoRunError, reading
from fedwatt_wire import FedwattError

MAX_FOLDERS = 100_000  # that are searched for runs under one path


@dataclass(frozen=True)
class Found:
    """A run folder. Its `name` is unique in the account. Of two copies, the later has the greater `progress`."""

    path: Path
    name: str
    id: str
    is_simulated: bool
    progress: tuple[float, int, int]


def _raise(error: OSError) -> None:
    raise FedwattError(f"{error.filename}: {error.strerror}; it may hold runs, so allow access, or name the runs")


def _run_folders(path: Path) -> list[Path]:
    """Return `path` if it is a run, and otherwise the runs at any depth under it."""
    if not path.is_dir():
        return [path]  # `reading` says what is wrong with it
    runs, seen = [], set[str]()
    for parent, folders, files in os.walk(path, onerror=_raise, followlinks=True):
        if DATABASE_FILE in files:
            runs.append(Path(parent))
        is_end = DATABASE_FILE in files or os.path.realpath(parent) in seen  # a link may lead back up
        folders[:] = [] if is_end else sorted(folders)
        if is_service_folder(Path(parent)):  # its own subfolder may hold the trial run of a submission
            folders[:] = [name for name in folders if name != OWN_FOLDER]
        seen.add(os.path.realpath(parent))
        if len(seen) > MAX_FOLDERS:
            raise FedwattError(
                f"{path}: it has over {MAX_FOLDERS:,} folders; name the runs, or a folder nearer to them"
            )
    return runs or [path]


def _is_unbegun(folder: Path) -> bool:
    """Return whether a folder is for a service's task that is just starting, or that ended before its run began."""
    if not (folder.is_dir() and is_service_folder(folder.resolve().parent.parent)):
        return False
    try:
        with reading(folder):
            return False
    except NoRunError:
        return True


def _names(folders: Sequence[Path]) -> list[str]:
    """Name each folder by the shortest end of its path that no other has, as in "run" or "december/run"."""
    paths = [Path(os.path.abspath(folder)).parts for folder in folders]  # noqa: PTH100, as a link keeps its own name
    uses = Counter(parts[start:] for parts in paths for start in range(len(parts)))
    ends = ([parts[start:] for start in reversed(range(len(parts)))] for parts in paths)
    return [printable(str(Path(*next((end for end in each if uses[end] == 1), each[-1])))) for each in ends]


def find_runs(paths: Sequence[Path], *, may_mix: bool) -> list[Found]:
    """Return the runs in or under `paths`, each folder once.

    Unless `may_mix`, refuse a simulation among real runs if it was found by searching a folder, and so may be there
    by accident.
    """
    named = set(map(os.path.realpath, paths))
    folders = list({os.path.realpath(folder): folder for path in paths for folder in _run_folders(path)}.values())
    folders = [folder for folder in folders if not _is_unbegun(folder)]
    if not folders:
        raise FedwattError("an account needs a run; give the --out folder of `fedwatt serve` or `simulate`")
    runs = []
    for folder, name in zip(folders, _names(folders), strict=True):
        with reading(folder) as db:
            run = db.execute("SELECT * FROM run").fetchone()
            sessions, logged = db.execute("SELECT count(*), count(nullif(imputed, 1)) FROM sessions").fetchone()
        runs.append(Found(folder, name, run["id"], bool(run["simulation"]), (run["elapsed_s"], sessions, logged)))
    simulated = [run for run in runs if run.is_simulated]
    unnamed = [run for run in simulated if os.path.realpath(run.path) not in named]
    if unnamed and len(simulated) < len(runs) and not may_mix:
        raise FedwattError(
            f"{printable(str(unnamed[0].path))}: it is a simulation, among real runs ({len(simulated)} of the "
            f"{len(runs)} runs are simulated); name the runs to count, or give --mix-simulated to add them up anyway"
        )
    return runs


def opened(runs: Iterable[Found]) -> Iterator[tuple[Found, sqlite3.Connection, Found | None]]:
    """Open each run in turn. Yield it, its database, and the copy of it that was read whole, unless that is itself.

    Each database has the view `own`, of the sessions that are still to be counted.
    """
    furthest_first = sorted(runs, key=lambda run: (run.id, run.progress), reverse=True)
    for _, group in groupby(furthest_first, key=lambda run: run.id):
        copies, counted = list(group), list[tuple[str, float]]()
        for run in copies:
            with reading(run.path) as db:
                db.execute("CREATE TEMP TABLE counted (name TEXT, unix_s REAL, PRIMARY KEY (name, unix_s))")
                db.executemany("INSERT INTO counted VALUES (?, ?)", counted)
                is_counted = "EXISTS (SELECT 1 FROM counted WHERE name = session AND unix_s = started_unix_s)"
                db.execute(f"CREATE TEMP VIEW own AS SELECT * FROM sessions WHERE NOT {is_counted if counted else 0}")
                yield run, db, None if run is copies[0] else copies[0]
                if run is not copies[-1]:
                    counted += map(tuple, db.execute("SELECT session, started_unix_s FROM own"))
