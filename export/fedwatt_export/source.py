"""Load the `FILE.py:FUNC` of the command line."""

import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from typing import Any

from fedwatt_export.errors import ExportError, summary

RETURNS = "(model, (x, y)) or (model, (x, y), loss_fn)"


def _failure(path: Path, error: Exception) -> ExportError:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
    return ExportError(f"{path}{f', line {lines[-1]}' if lines else ''}: {summary(error)}")


def load(reference: str, schema: object = None) -> tuple[Any, ...]:
    """Run the file, call the function and return what it returns. A function with a parameter gets the `schema`."""
    file, _, function = reference.rpartition(":")
    path = Path(file)
    spec = importlib.util.spec_from_file_location("fedwatt_user_model", path)
    if spec is None or spec.loader is None or not function:
        raise ExportError(f"{reference}: name a file and a function in it, such as model.py:build")
    if not path.is_file():
        raise ExportError(f"{path}: no such file; check the path")
    # As under `python FILE.py`, the file may import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise _failure(path, error) from error
    if not callable(getattr(module, function, None)):
        raise ExportError(f"{path}: it has no function {function!r}; add one that returns {RETURNS}")
    try:
        build = getattr(module, function)
        result = build(schema) if schema and inspect.signature(build).parameters else build()
    except Exception as error:
        raise _failure(path, error) from error
    if not isinstance(result, tuple | list) or len(result) not in (2, 3):
        raise ExportError(f"{reference}: it must return {RETURNS}")
    return tuple(result)
