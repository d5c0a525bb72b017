"""The clocks of a served run, which stand still while it is not served."""

import time
from collections.abc import Callable

from fedwatt_common import cpu_time
from fedwatt_coordinator.service.served_run import ServedRun


class Clocks:
    """Keeps a run's `elapsed_s` and `server_cpu_s` up to date, from `start` on.

    `service_cpu_s` returns the run's share of the CPU time of a service's own process.
    """

    def __init__(self, run: ServedRun, service_cpu_s: Callable[[], float]) -> None:
        self._run, self._service_cpu_s = run, service_cpu_s
        # What to subtract from the monotonic clock and from the process's CPU clock, to get those two.
        self._offsets_s: tuple[float, float] | None = None

    def start(self, start_cpu_s: float) -> None:
        """Let both clocks go on from where they stood. The CPU time counts from the reading `start_cpu_s`."""
        self._offsets_s = time.monotonic() - self._run.elapsed_s, start_cpu_s - self._run.server_cpu_s

    def now_s(self) -> float:
        """Update the run's elapsed time, and return it."""
        if self._offsets_s:
            self._run.elapsed_s = time.monotonic() - self._offsets_s[0]
        return self._run.elapsed_s

    def read_cpu(self) -> None:
        """Update the coordinator's CPU time. What agents in the same process have used is not counted."""
        if self._offsets_s:
            cpu_s = cpu_time.unclaimed_s() + self._service_cpu_s() - self._offsets_s[1]
            self._run.server_cpu_s = max(cpu_s, self._run.server_cpu_s)
