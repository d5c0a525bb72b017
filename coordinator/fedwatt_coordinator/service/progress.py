"""The coordinator's log: a line for each version and each failed session, and why nothing is happening."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from fedwatt_common.logs import event
from fedwatt_coordinator.algorithms import Version
from fedwatt_coordinator.engine import Engine
from fedwatt_coordinator.engine.events import End
from fedwatt_coordinator.engine.pool import devices_needed
from fedwatt_coordinator.run.base import Run, headline
from fedwatt_coordinator.task.server import Server

log = logging.getLogger(__name__)

QUIET_S = 5.0  # a wait for devices, or a backoff, is not worth mentioning if it is shorter than this
LOGS_WITHIN_S = 1.0  # the longest that a version's line waits for devices' usage records


class Progress:
    """Decides which lines to log, and when."""

    def __init__(self, server: Server) -> None:
        self._goal = devices_needed(server)  # a wait is explained if fewer devices are ready
        self._short_since_s: float | None = None  # since when too few devices have been ready
        self._last_logged_ready: int | None = None  # the number of ready devices when a wait was last explained
        self._version: int | None = None  # the last version whose line was logged or is pending
        # A version's line waits for the devices' usage records, so that its CO2e includes those sessions.
        self._pending: Version | None = None
        self._due_s = 0.0  # when the pending line is logged, even if records are still missing
        # The sessions whose usage records ("logs" on the wire) it waits for. The caller removes each on arrival.
        self.awaited_logs: set[str] = set()

    def version(self, run: Run, sessions: Iterable[str] = ()) -> None:
        """Queue the latest version's line, to be logged once the usage records of its `sessions` have come."""
        if run.latest.version != self._version:  # it is the same if every update was rejected
            self.log_version(run, is_due=True)  # the previous version, if its line is still pending
            self._version, self.awaited_logs = run.latest.version, set(sessions)
            self._pending, self._due_s = run.latest, run.elapsed_s + LOGS_WITHIN_S
            self.log_version(run)

    def log_version(self, run: Run, *, is_due: bool = False) -> None:
        """Log the pending version once its usage records have come or the wait is over. `is_due` logs it now."""
        version = self._pending
        if version and (is_due or not self.awaited_logs or run.elapsed_s >= self._due_s):
            # Bring the CO2e up to date with the usage records. "Certain" leaves out estimates for missing records.
            self._pending, version = None, replace(version, co2e_g=run.certain_co2e_g)
            figures = {"updates": version.updates, "co2e_g": version.co2e_g, "metrics": version.metrics}
            log.info("%s", headline(run.as_shown(version)), extra=event("version", version=version.version, **figures))

    def end(self, end: End) -> None:
        """Warn of a session that failed."""
        if end.verdict not in ("discarded", "interrupted"):
            device = end.lease.device
            detail = f": {end.detail}" if end.detail else ""
            backoff = f". It is backed off for {end.backoff_s:,.0f} s" if end.backoff_s >= QUIET_S else ""
            extra = event("session", device=device, session=end.lease.session, outcome=end.verdict)
            log.warning("%s: session %s", device, end.verdict.replace("_", " ") + detail + backoff, extra=extra)

    def waiting(self, engine: Engine, connected: int, now_s: float) -> None:
        """Log why nothing is happening, if too few of the `connected` devices have been ready to train for a while.

        The line is repeated only when the number of ready devices changes.
        """
        ready = len(engine.pool)
        if engine.leases or ready >= self._goal:
            self._short_since_s = None
        elif self._short_since_s is None:
            self._short_since_s = now_s
        elif now_s - self._short_since_s >= QUIET_S and self._last_logged_ready != ready:
            self._last_logged_ready, self._short_since_s = ready, now_s
            log.info("%s", self._why_waiting(connected, ready))

    def _why_waiting(self, connected: int, ready: int) -> str:
        if ready:
            return f"{ready} devices are online and aggregation_goal is {self._goal}: rounds wait for their deadline"
        if connected:
            return f"{connected} devices are connected, but none can train now; the dashboard says why"
        checks = "their --fleet, --data and --tag, and the broker's access rules"
        return f"waiting for devices; if agents are running, check {checks}"
