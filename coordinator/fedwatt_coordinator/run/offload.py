"""How a run hands slow work to its driver, so that a served run goes on answering devices meanwhile."""

from collections.abc import Callable
from typing import Any

Offload = Callable[[Callable[[], Any]], Any]  # runs a slow function, and returns its result


class AbandonedError(Exception):
    """An `Offload` raises this in place of a result, when the run is to stop and cannot wait any longer."""


def run_here(work: Callable[[], Any]) -> Any:
    """Run `work` on the calling thread. This is the `Offload` of a driver that has nothing to do meanwhile."""
    return work()
