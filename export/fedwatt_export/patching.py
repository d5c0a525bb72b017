"""Replaces a function of PyTorch for a while, also for code that has imported it by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any


def _redirect(*args: Any, _replacement: Callable[..., Any], **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


@contextmanager
def replaced(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Within the block, `function(*args)` calls `replacement(original, *args)`.

    `unittest.mock.patch` changes only one name for a function. This changes the function's own code.
    """
    original = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__code__, function.__kwdefaults__ = _redirect.__code__, {"_replacement": partial(replacement, original)}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
