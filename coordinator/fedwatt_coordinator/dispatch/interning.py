"""Stores once what the check-ins of many devices have in common, such as their capabilities and power models."""

import functools
from dataclasses import is_dataclass
from typing import Any

from fedwatt_wire.messages import Hello

MAX_SHARED_VALUES = 2**14
_OWN_FIELDS = frozenset({"instance", "serial", "session"})  # no two devices have these in common


def interned(hello: Hello) -> Hello:
    """Return an equal check-in, whose parts are shared with other devices' wherever they are equal."""
    result: Hello = _with_shared_fields(hello)
    return result


def _with_shared_fields(value: Any) -> Any:
    fields = ((name, getattr(value, name)) for name in value.__match_args__)
    return type(value)(*[item if not item or name in _OWN_FIELDS else shared(item) for name, item in fields])


@functools.lru_cache(MAX_SHARED_VALUES, typed=True)
def shared(value: Any) -> Any:
    """Return the first of equal values. A dataclass that is new still shares what it can of its fields."""
    return _with_shared_fields(value) if is_dataclass(value) else value
