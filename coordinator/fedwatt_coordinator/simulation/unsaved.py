"""Notices when a user's part remembers something outside its `state`, which is all that a checkpoint stores of it."""

import hashlib
import pickle
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from fedwatt_coordinator.algorithms import Context, Part
from fedwatt_coordinator.algorithms.afresh import is_empty
from fedwatt_coordinator.algorithms.parts import is_built_in


class UnsavedData:
    """Remembers what the user's own ones among `parts`, which are by role, hold now."""

    def __init__(self, parts: Mapping[str, Part]) -> None:
        self._watched = [(part, _hashes(part)) for part in parts.values() if not is_built_in(part)]

    def first_change(self) -> str | None:
        """Return the name of something that has changed since, such as "self.rng of Krum", or None."""
        for part, before in self._watched:
            if changed := before.items() ^ _hashes(part).items():
                return f"{min(changed)[0]} of {type(part).__name__}"
        return None


class _Pickler(pickle.Pickler):
    """Pickles any data, only for hashing. Code, parts and what pickle refuses, such as a lock, go by their identity."""

    def reducer_override(self, value: Any) -> Any:
        if value is int:
            return NotImplemented
        if not isinstance(value, type | FunctionType | ModuleType | Part | Context):
            with suppress(Exception):  # each library has its own way to refuse
                return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        return int, (id(value),)


def _hashes(part: Part) -> dict[str, bytes]:
    """Return a hash of each attribute of a part or its classes, and of each global of its file, unless it is empty."""
    attributes = ChainMap(vars(part), *(dict(vars(kind)) for kind in type(part).__mro__[:-1]))
    values = {f"self.{name}": value for name, value in attributes.items() if name != "state" and name[:2] != "__"}
    for method in vars(type(part)).values():  # `sys.modules` may have another copy of the file, run for another part
        if isinstance(method, FunctionType) and method.__globals__.get("__name__") == type(part).__module__:
            values |= {f"the global {name}": value for name, value in method.__globals__.items() if name[:2] != "__"}
    hashes = {}
    for name, value in values.items():
        with suppress(Exception):  # such as an array of text, or a list that contains itself
            if is_empty(value):
                continue
        digest = hashlib.sha256()
        with suppress(Exception):  # what was pickled until then still counts
            _Pickler(SimpleNamespace(write=digest.update)).dump(value)
        hashes[name] = digest.digest()
    return hashes
