"""Makes a settings class check its arguments as a task file's are checked, so that Python and TOML agree."""

import functools
import numbers
from collections.abc import Mapping
from dataclasses import field, fields, make_dataclass
from datetime import date, time
from typing import Any, TypeVar

from fedwatt_wire.messages import Compression, LocalConfig
from fedwatt_wire.schema import structure

T = TypeVar("T")
_TABLES: set[type] = {Compression, LocalConfig}  # the classes that stand for a table of a task file


def _as_in_a_file(value: Any) -> Any:
    """Turn settings objects, paths, dates, times and NumPy's numbers into the plain values that parsed TOML has."""
    if type(value) in _TABLES:
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _as_in_a_file(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_in_a_file, value))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, numbers.Real) and hasattr(value, "item"):
        return value.item()
    return value.__fspath__() if hasattr(value, "__fspath__") else value


def validated(table: type[T]) -> type[T]:
    """Decorate a dataclass, so that its constructor converts and checks its arguments and raises `SchemaError`.

    An argument that is itself a settings class may then be given as a dict. If the class has a static method
    `_normalise`, the arguments pass through that first.
    """
    declared = fields(table)  # type: ignore[arg-type]
    # `structure` checks the arguments by building a dataclass from them. It is given a twin with the same fields, as
    # building the decorated class would call the checking constructor again, without end.
    plain_table: Any = make_dataclass(
        table.__name__,
        [(f.name, f.type, field(default=f.default, default_factory=f.default_factory)) for f in declared],
    )
    init = table.__init__

    @functools.wraps(init)
    def checking_init(self: T, /, *args: Any, **keywords: Any) -> None:
        positional = zip((each.name for each in declared[: len(args)]), args, strict=True)
        keys = dict(**dict(positional), **keywords)  # as in any call, an argument that is given twice is an error
        # `closed` makes an unknown key an error.
        normalise = getattr(self, "_normalise", dict)  # `dict` leaves the keys as they are
        init(self, **vars(structure(normalise(_as_in_a_file(keys)), plain_table, closed=True)))

    table.__init__ = checking_init  # type: ignore[method-assign,assignment]
    _TABLES.add(table)
    return table
