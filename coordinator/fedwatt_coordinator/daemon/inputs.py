"""Copies the files that a task names, so that later edits do not change it and a backup of the service is complete.

Each copy keeps its name, in a numbered folder. A run that is resumed compares only those names.
"""

import ast
import functools
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedwatt_coordinator.daemon.originals import Originals
from fedwatt_coordinator.run.starting import MU_KEY, earlier_mu
from fedwatt_coordinator.simulation.inputs import entries_of
from fedwatt_coordinator.store.model_file import state_dict_of
from fedwatt_coordinator.store.tensor_file import write_tensors
from fedwatt_coordinator.task.loading import map_paths, part_files, series_files
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import flush
from fedwatt_wire.manifest import MANIFEST_FILE, Array

START_FILE = "start.safetensors"
MAX_SYNCED_SINGLY = 200  # for more files, such as photos, it is quicker to flush the whole disk
SPARE_BYTES = 2**27  # to leave free on the disk, for the runs that are under way


def _imported(node: ast.AST, source: Path, root: Path) -> Iterator[Path]:
    """Yield what an import statement of the file `source` may load from under `root`. A package comes whole."""
    if isinstance(node, ast.Import):
        names = [alias.name.split(".") for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        package = source.relative_to(root).parts[: -node.level] if node.level else ()
        names = [[*package, *(node.module or "").split("."), alias.name] for alias in node.names]
    else:
        return
    for path in (root.joinpath(*name[: end + 1]) for name in names for end in range(len(name))):
        if path != root:
            yield path.with_suffix(".py")
            yield from path.rglob("*") if (path / "__init__.py").is_file() else ()


def _mentioned(source: Path, root: Path) -> Iterator[Path]:
    """Yield the paths under `root` that a Python file may import, or names in a string. They need not exist."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source.read_bytes())):
            yield from _imported(node, source, root)
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and not re.search(r"^/|\.\.", node.value):
                yield from (root / node.value, root / f"{node.value}.py")  # the second as for `import_module`


def files_of_part(path: Path) -> set[Path]:
    """Return a part's Python file, with the files beside it that it mentions, and those that they mention in turn."""
    found, unread = {path}, [path]
    while unread:
        for file in _mentioned(unread.pop(), path.parent):
            # Unlike pathlib's, this test does not raise for a string that is too long for a path.
            if file not in found and os.path.isfile(file) and file.suffix != ".pyc":  # noqa: PTH113
                found.add(file)
                unread += [file] if file.suffix == ".py" else []
    return found


def _copy(sources: dict[Path, Path], folder: Path) -> None:
    """Copy each source to the place under `folder` that is its key, or refuse at once if they would not fit."""
    size_bytes = sum(source.stat().st_size for source in sources.values())
    if size_bytes + SPARE_BYTES > (free_bytes := shutil.disk_usage(folder).free):
        raise FedwattError(
            f"{folder.parent}: the task's files take {size_bytes / 1e6:,.0f} MB, and only {free_bytes / 1e6:,.0f} MB "
            "are free; free some space, or give less eval_data"
        )
    for place, source in sources.items():
        if source.is_dir():
            (folder / place).mkdir(parents=True, exist_ok=True)
        else:
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / place)


def _sync(folder: Path) -> None:
    """Flush a new folder and all in it to disk."""
    paths = [*folder.rglob("*"), folder, folder.parent]
    if len(paths) > MAX_SYNCED_SINGLY:
        os.sync()
        return
    for path in paths:
        flush(path)


def copy_inputs(task: Task, bundle: Bundle, weights: Sequence[Array], folder: Path) -> Task:
    """Copy the task's files into `folder`, and return the task with paths that start from there.

    `weights` are those of version 0. They stand in for `start_from`, which may be a whole run, and a live one.
    """
    sources: dict[Path, Path] = {}
    numbers: dict[Path, int] = {}  # files of one folder stay together, as parts may import each other
    parts = part_files(task)

    @functools.cache
    def planned(name: str) -> str:
        path = Path(name).resolve() if Path(name) in parts or Path(name).name in ("", "..") else Path(name).absolute()
        if Path(name) in parts:
            files = [*files_of_part(path)]
        elif name == task.bundle:
            files = [path / file for file in (MANIFEST_FILE, *bundle.manifest.files)]
        else:
            files = entries_of(path)
        place = Path(str(numbers.setdefault(path.parent, len(numbers) + 1)))
        sources.update({place / file.relative_to(path.parent): file for file in files})
        return str(place / path.name)

    copied = map_paths(replace(task, start_from=None), planned)
    _copy(sources, folder)
    if series := series_files(task):
        Originals(folder).note({planned(name): Path(name).absolute() for name in series})
    if task.start_from:
        write_tensors(folder / START_FILE, state_dict_of(bundle, weights), {MU_KEY: repr(earlier_mu(task))})
        copied = replace(copied, start_from=START_FILE)
    _sync(folder)
    return copied
