"""The names by which a task picks devices: those of a device's datasets, and its tags. Both are kept in lower case."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedwatt_agent.data.source import Arrays, Source, as_source
from fedwatt_agent.data.text.memory import text_columns
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import DEFAULT_DATASET, MAX_LISTED
from fedwatt_wire.topics import check_name


def checked_name(what: str, typed: object) -> str:
    """Return a dataset's name or a tag in lower case. `what` says which it is, for the error if it is not valid."""
    return check_name(what, str(typed).strip()).lower()


def checked_tags(typed: Iterable[str]) -> tuple[str, ...]:
    """Return tags in order and without repeats. Each text may hold several, between commas or spaces."""
    tags = sorted({checked_name("the tag", word) for text in typed for word in text.replace(",", " ").split()})
    if len(tags) > MAX_LISTED:
        raise FedwattError(f"a device may have {MAX_LISTED} tags, not {len(tags)}; drop some")
    return tuple(tags)


def _by_name(named: Iterable[tuple[object, Any]]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for typed, data in named:
        name = checked_name("the dataset's name", typed)
        if name in sources:
            note = "data without a name is called that" if name == DEFAULT_DATASET else "letter case does not count"
            raise FedwattError(f"two datasets are called {name!r} ({note}); give each its own name, as in NAME=PATH")
        if len(sources) == MAX_LISTED:
            raise FedwattError(f"a device may have {MAX_LISTED} datasets; drop some")
        sources[name] = data if callable(data) or isinstance(data, Arrays) else as_source(data)
    return sources


def _name_and_path(typed: str) -> tuple[str, str]:
    """Read one value of --data. It is all a path if that exists, or if there is a folder before any "="."""
    name, equals, path = typed.partition("=")
    if not equals or os.sep in name or os.path.lexists(typed):
        name, path = DEFAULT_DATASET, typed
    elif not os.path.lexists(path):  # not every shell expands a "~" after "="
        path = os.path.expanduser(path.strip())  # noqa: PTH111 (`Path` would raise for an unknown user)
    if not path:
        raise FedwattError(f"--data {typed!r} has no path; give PATH or NAME=PATH")
    return name, path


def parse_datasets(typed: Sequence[str]) -> dict[str, Path]:
    """Return the paths that the values of --data give, by name. Each value is PATH or NAME=PATH.

    Of several paths without a name the last counts, as with any other option that is given again.
    """
    pairs = list(map(_name_and_path, typed))
    unnamed = [pair for pair in pairs if pair[0] == DEFAULT_DATASET]
    named = [pair for pair in pairs if pair[0] != DEFAULT_DATASET]
    return {name: Path(str(path)) for name, path in _by_name(unnamed[-1:] + named).items()}


def _is_dataset(value: Any) -> bool:
    """Tell whether a value in a dict is data in its own right, and not one of the model's arrays."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "__len__")
    is_whole = callable(value) or isinstance(value, str | os.PathLike | Mapping | Arrays)
    return is_pair or is_whole or text_columns(value) is not None


def _names_datasets(data: Any) -> bool:
    if not (isinstance(data, Mapping) and data and all(map(_is_dataset, data.values()))):
        return False
    # A list of texts can be a dataset or a column. Those are columns if all are such lists, and one is called "text".
    return any(text_columns(value) is None for value in data.values()) or text_columns(data) is None


def as_datasets(data: Any) -> dict[str, Source]:
    """Return an app's data by name, with its arrays copied.

    A dict names datasets if each of its values is one. Otherwise it holds the columns of a single dataset.
    """
    return _by_name(data.items() if _names_datasets(data) else [(DEFAULT_DATASET, data)])
