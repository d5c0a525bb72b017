"""The two tables of forms: one applied before mutation is removed from the trace, one after."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

aten: Any = torch.ops.aten
Table = dict[Any, Callable[..., Any]]
F = TypeVar("F", bound=Callable[..., Any])

EARLY: Table = {}
LATE: Table = {}


def form(*operators: Any, table: Table = LATE) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(operators, function))
        return function

    return register
