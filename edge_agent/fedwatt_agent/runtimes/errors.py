"""The errors of the runtimes, and the translation of their libraries' errors into messages for a user."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fedwatt_wire import FedwattError

# How ONNX Runtime's arena, C++, CUDA, WebGPU and ExecuTorch say that they have no memory. ExecuTorch's code is 0x21.
_NO_MEMORY = re.compile(r"failed to allocate|bad_?alloc|alloc_failed|out of (device )?memory|error:? 0x:?21\b", re.I)
_EXECUTORCH_BAD_ARGUMENT = "execute() failed with error 0x12"  # it does not say which operator failed


class UnusableError(FedwattError):
    """This runtime, or this execution provider of ONNX Runtime, cannot train this bundle here. Another one may."""


class NoGpuError(UnusableError):
    """The WebGPU provider is installed, but this machine has no GPU for it."""


class GraphError(FedwattError):
    """A runtime could not load or run a graph. The message may quote values from the data."""


class OutOfMemoryError(FedwattError, MemoryError):
    """A runtime could not allocate memory. Neither it nor the data is at fault."""


def check_name(number: int, cause: str) -> str:
    """Return the name that export gives an ONNX node whose job is to fail on a label or index out of range.

    The name holds the message for the user. ONNX Runtime quotes a failing node's name in its error, and `explained`
    takes the message from there. `number` keeps the names unique.
    """
    return f"check {number}: {cause}; correct those rows"


@contextmanager
def explained(library: str) -> Iterator[None]:
    """Turn any error of a runtime's `library` into a `GraphError` or an `OutOfMemoryError`, with a one-line message."""
    try:
        yield
    except Exception as error:  # the libraries' errors share no base class
        text = " ".join(str(error).split())
        if failed_check := re.search(r"Name:'check \d+: (.*?)' Status Message", text):
            raise GraphError(failed_check[1]) from None
        if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
            raise OutOfMemoryError(f"{library} ran out of memory; free some, or use smaller batches") from None
        if _EXECUTORCH_BAD_ARGUMENT in text:
            text += ", as it does on a label or index out of range, or a binary cross-entropy target outside 0 to 1"
        raise GraphError(f"{library} failed: {text}") from None
