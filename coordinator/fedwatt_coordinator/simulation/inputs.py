"""Identifies a simulation by what decides its result: its task, and the contents of the files that the task names."""

import contextlib
import functools
import json
from dataclasses import replace
from pathlib import Path

from fedwatt_agent.data.images.files import SUFFIXES, photo_files
from fedwatt_coordinator.run.starting import with_start_file
from fedwatt_coordinator.store.connection import DATABASE_FILE
from fedwatt_coordinator.store.model_file import MODEL_FILE
from fedwatt_coordinator.store.reading import reading, stored_task
from fedwatt_coordinator.task.loading import map_paths, part_choices, stored_form
from fedwatt_coordinator.task.settings import SERIES_LAYOUT_KEYS, Stop, Task
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_at, blob_of


def files_of(path: Path) -> list[Path]:
    """Return the file itself or, for a folder, the files in it that a simulation may read.

    Of a run folder, to which a simulation can be fitted, those are its database and its bundle. Those in
    subfolders count only if there are photos among them.
    """
    if not path.is_dir():
        return [path]
    if (path / DATABASE_FILE).is_file():
        return [path / DATABASE_FILE, *path.glob(f"{DATABASE_FILE}-wal"), *files_of(path / "bundle")]
    nested = [file.path for file in photo_files(path) if file.path.is_file()]
    has_photos = any(file.suffix.lower() in SUFFIXES for file in nested)
    return nested if has_photos else sorted(filter(Path.is_file, path.glob("[!.]*")))


def entries_of(path: Path) -> list[Path]:
    """Return what a copy of an input needs: `files_of`, after the subfolders two levels down.

    Those count even if they are empty, as the subfolders of photos decide the numbers of the classes.
    """
    return [*filter(Path.is_dir, [*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")]), *files_of(path)]


@functools.lru_cache(maxsize=2**17)  # enough for folders of photos, which every pilot of the tuner would hash again
def _sha256(path: Path, *_stamp: int) -> str:
    """Hash a file once. The `_stamp` only makes the cache miss when the file has changed."""
    return blob_at(path).sha256


def _label(path: Path, root: Path) -> str:
    """Return a file's name. That of a photo starts with its subfolders, as those give its class."""
    return str(path.relative_to(root)) if path != root and path.suffix.lower() in SUFFIXES else path.name


def _contents(name: str) -> str:
    """Return the name and hash of each non-empty file at a path, as text that can stand in for the path in a task."""
    stats = {path: path.stat() for path in files_of(Path(name)) if path.is_file()}
    hashes = [
        f"{_label(path, Path(name))} {_sha256(path, stat.st_ino, stat.st_ctime_ns, stat.st_size)}"
        for path, stat in stats.items()
        if stat.st_size
    ]
    suffix = ".py" if name.endswith(".py") else ""  # so that a part is still chosen as FILE.py:NAME
    return (" ".join(hashes) or "empty") + suffix


def fingerprint(task: Task) -> str:
    """Hash the task and its files. Stop rules and callbacks are left out, as they only say how far the same run goes.

    Stored simulations and sweeps are found by this hash, so it must not change between releases. Keys that were added
    after release 0.1.0 therefore count only when they are set.
    """
    keys = json.loads(stored_form(map_paths(replace(with_start_file(task), stop=Stop(), callbacks=()), _contents)))
    # These keys, which name the columns and unit of a carbon intensity series, are among those added later.
    for key in SERIES_LAYOUT_KEYS:
        if keys["carbon"][key] is None:
            del keys["carbon"][key]
    keys["carbon"].pop("feed", None)  # a simulation does not use it
    for key in "dataset", "tags", "requires", "priority", "repeat":  # nor these, which are about a real fleet
        keys.pop(key, None)
    return blob_of(json.dumps(keys).encode()).sha256


def stored_reason(task: Task, out: Path) -> str | None:
    """Return the stop reason of the finished simulation in `out` if it is of this same task, and otherwise None.

    None means that the task must be simulated. That is always so if it has callbacks, which expect to be called, or an
    algorithm part given as a Python object, whose code the hash does not cover.
    """
    if task.callbacks or not all(isinstance(choice, str) for choice in part_choices(task)):
        return None
    with contextlib.suppress(FedwattError), reading(out) as db:
        row, stored = db.execute("SELECT * FROM run").fetchone(), stored_task(db)
        # The column `simulation` holds the stored run's fingerprint, which does not cover stop rules or callbacks.
        is_same = row["simulation"] == fingerprint(task) and stored.stop == task.stop and not stored.callbacks
        if is_same and row["stop_reason"] and (out / MODEL_FILE).is_file():
            return str(row["stop_reason"])
    return None
