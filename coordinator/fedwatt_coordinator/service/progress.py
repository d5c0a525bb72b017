"""What the coordinator says while it works."""

import logging

from fedwatt_agent.logs import event
from fedwatt_coordinator.engine import Engine
from fedwatt_coordinator.engine.events import End
from fedwatt_coordinator.run import Run
from fedwatt_coordinator.settings import Server

log = logging.getLogger(__name__)

QUIET_S = 5.0


class Progress:
    def __init__(self, server: Server) -> None:
        self._goal = server.aggregation_goal or 1 if server.mode == "sync" else 1
        self._short_since_s: float | None = None
        self._said: object = None
        self._version: int | None = None

    def version(self, run: Run) -> None:
        if (latest := run.latest).version == self._version:  # every update was left out
            return
        self._version = latest.version
        figures = {"updates": latest.updates, "co2e_g": latest.co2e_g, "metrics": latest.metrics}
        log.info("%s", run.headline(), extra=event("version", version=latest.version, **figures))

    def end(self, end: End) -> None:
        if end.verdict not in ("discarded", "interrupted"):
            log.warning(
                "%s: session %s%s",
                end.lease.device,
                end.verdict.replace("_", " "),
                end.detail and f": {end.detail}",
                extra=event("session", device=end.lease.device, session=end.lease.session, outcome=end.verdict),
            )

    def waiting(self, engine: Engine, connected: int, now_s: float) -> None:
        """Say once why nothing is happening."""
        online = len(engine.pool)
        if engine.leases or online >= self._goal:
            self._short_since_s = None
        elif self._short_since_s is None:
            self._short_since_s = now_s
        elif now_s - self._short_since_s >= QUIET_S and self._said != online:
            self._said, self._short_since_s = online, now_s
            if connected and not online:
                log.info("%d devices are connected, but none can train now; the dashboard says why", connected)
            elif online:
                log.info(
                    "%d devices are online and aggregation_goal is %d: rounds wait for their deadline",
                    online,
                    self._goal,
                )
            else:
                log.info(
                    "waiting for devices; if agents are running, check their --fleet and the broker's access rules"
                )
