"""Keeps Python's garbage collector from stopping a process that holds a very large fleet.

A full collection visits every object, which takes seconds for a million devices. So the objects that survive a slow
one are frozen, and later collections skip them. A frozen object is still freed with its last reference, unless it is
in a cycle. To free those too, one collection a day visits everything.
"""

import gc
import time

SLOW_S, THAW_EVERY_S = 0.1, 86_400.0


class _Freezer:
    """The collector's callback."""

    def __init__(self) -> None:
        self._start_cpu_s, self._thaw_s = 0.0, time.monotonic() + THAW_EVERY_S

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if info["generation"] < 2:
            return
        if phase == "start":
            self._start_cpu_s = time.thread_time()
            if time.monotonic() >= self._thaw_s:
                self._thaw_s = time.monotonic() + THAW_EVERY_S
                gc.unfreeze()
        elif time.thread_time() - self._start_cpu_s >= SLOW_S:
            gc.freeze()


def keep_collections_short() -> None:
    """Apply this rule from now on. It holds for the whole process, so only commands call this."""
    gc.callbacks.append(_Freezer())
