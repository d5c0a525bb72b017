"""Works out whether a device may train, from its schedule, its training conditions and the runs that it declines."""

import logging
import time
from dataclasses import replace

from fedwatt_agent.eligibility.conditions import ConditionMonitor
from fedwatt_agent.planning.timetable import Timetable
from fedwatt_agent.service.declines import Declines
from fedwatt_agent.session import Availability
from fedwatt_common.logs import event as log_event
from fedwatt_wire.messages import Assign

log = logging.getLogger(__name__)


class Readiness:
    """Follows a device's `Availability`, and tells its owner when the reason for being idle changes."""

    def __init__(self, timetable: Timetable, monitor: ConditionMonitor, declines: Declines) -> None:
        self._timetable, self._monitor, self._declines = timetable, monitor, declines
        self._last = Availability()

    def change(self, current: Assign | None) -> Availability | None:
        """Return the availability if it has changed since the last call. `current` is the session under way, if any."""
        # `blocker` is the first training condition that does not hold, if any.
        planned, blocker = self._timetable.availability(), self._monitor.blocker
        self._declines.review(time.monotonic())
        idle = planned.idle or (blocker and blocker.obstacle) or self._declines.idle
        availability = replace(planned, idle=idle, is_metered=self._monitor.is_metered, declines=self._declines.listed)
        if availability == self._last:
            return None
        if idle != self._last.idle:
            message = "ready to train again"
            if idle:
                stops = current and availability.obstacle_to(current)
                message = f"stopping the session: {idle}" if stops else f"not training: {idle}"
            if blocker and blocker.obstacle == idle and blocker.seen != idle:
                message += f" ({blocker.seen})"
            log.info("%s", message, extra=log_event("availability", idle=idle))
        self._last = availability
        return availability
