"""Failures of a runtime."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedwatt_wire import FedwattError


class UnusableError(FedwattError):
    """This runtime or provider cannot train this bundle here. Another one may."""


class GraphError(FedwattError):
    """A runtime could not load or run a graph. The message may quote values from the data."""


@contextmanager
def explained(library: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries' errors share no base class
        raise GraphError(f"{library} failed: {' '.join(str(error).split())}") from None
