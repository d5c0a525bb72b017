"""What the coordinator says while it works."""

import logging

from fedwatt_coordinator.engine import Engine
from fedwatt_coordinator.engine.events import End
from fedwatt_coordinator.store.database import Version

log = logging.getLogger(__name__)

QUIET_S = 5.0


class Progress:
    def __init__(self, goal: int | None) -> None:
        self._goal = goal or 1
        self._short_since_s: float | None = None
        self._said: object = None

    def version(self, version: Version) -> None:
        metrics = {"train loss": version.train_loss, **version.metrics}
        figures = [f"{name} {value:.4f}" for name, value in metrics.items() if value is not None]
        figures += [f"{version.updates} updates", f"{version.co2e_g:.3g} g CO2e so far"] if version.updates else []
        log.info("version %d: %s", version.version, ", ".join(figures) or "initial weights")

    def end(self, end: End) -> None:
        if end.verdict not in ("discarded", "interrupted"):
            log.warning(
                "%s: session %s%s",
                end.lease.device,
                end.verdict.replace("_", " "),
                end.detail and f": {end.detail}",
            )

    def waiting(self, engine: Engine, now_s: float) -> None:
        """Say once why nothing is happening."""
        online = len(engine.pool)
        if engine.leases or online >= self._goal:
            self._short_since_s = None
        elif self._short_since_s is None:
            self._short_since_s = now_s
        elif now_s - self._short_since_s >= QUIET_S and self._said != online:
            self._said = online
            if online:
                log.info(
                    "%d devices are online and aggregation_goal is %d: rounds wait for their deadline",
                    online,
                    self._goal,
                )
            else:
                log.info(
                    "waiting for devices; if agents are running, check their --fleet and the broker's access rules"
                )
