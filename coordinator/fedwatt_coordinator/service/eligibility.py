"""Decides from each device's latest check-in whether it may train for a run now, and tells the engine.

A device may train if it has the capabilities that the task needs, fits the fleet's privacy total, is not idle, and is
in its window of any green schedule. A quiet device does not check in again, so its latest check-in is kept, and is
judged again when the schedule or the budget changes.
"""

import functools
import logging
from collections.abc import Callable, Iterable

from fedwatt_coordinator.dispatch.notices import OUTSIDE_WINDOW, READY
from fedwatt_coordinator.dispatch.ports import FleetPort
from fedwatt_coordinator.engine import events
from fedwatt_coordinator.planning.calendar import Calendar, ServiceCalendar
from fedwatt_coordinator.planning.plan_coordinator import Sends
from fedwatt_coordinator.planning.scheduler import Scheduler
from fedwatt_coordinator.service.delivery import Deliveries
from fedwatt_coordinator.service.lookup import priced
from fedwatt_coordinator.service.needs import needs_of
from fedwatt_coordinator.service.private_serving import PrivateServing
from fedwatt_coordinator.service.roster import Roster
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_wire import capabilities
from fedwatt_wire.messages import DECLINED, Device, Hello
from fedwatt_wire.planning import Placed, Tally
from fedwatt_wire.rate_limited_log import RateLimitedLog

log = logging.getLogger(__name__)


class Eligibility:
    """`dispatch` gives the engine an event. `private` is set under [privacy].

    Attributes:
        hellos: Each online device's latest check-in.
        lacking: Returns in words what a client with these capabilities lacks for the task, or "".
    """

    def __init__(
        self,
        run: ServedRun,
        port: FleetPort,
        roster: Roster,
        deliveries: Deliveries,
        private: PrivateServing | None,
        dispatch: Callable[[events.Event], None],
    ) -> None:
        self._run, self._port, self._roster = run, port, roster
        self._deliveries, self._private, self._dispatch = deliveries, private, dispatch
        self._budget = run.budget if run.budget and run.budget.max_epsilon else None
        self._scheduler: Scheduler | None = None
        self._warn, needs = RateLimitedLog(log).warn, needs_of(run)
        self.hellos: dict[str, Hello] = {}
        self.lacking = functools.lru_cache(maxsize=256)(lambda stated: ", ".join(capabilities.lacking(stated, needs)))

    def check_in(self, device: str, hello: Hello) -> str:
        """Record a check-in, and return the device's state."""
        self.hellos[device], is_capable = hello, not self.lacking(hello.capabilities)
        refusal = self._refusal(device) if is_capable else ""
        is_usable = is_capable and not refusal  # any other device must not count towards a schedule's quotas
        is_in_window = self._scheduler is None or (is_usable and self._scheduler.admits(device, hello))
        state = self._state_of(device, hello, refusal, is_in_window=is_in_window)
        self._roster.check_in(device, priced(hello.device), state)
        self._run.parts.context.devices[device] = self._roster.online[device]
        if self._private and is_usable:
            self._private.count(device)
        self._dispatch(events.CheckedIn(device) if state == READY else events.Left(device))
        self._deliveries.check_in(device, hello, is_in_window=is_in_window)
        return state

    def start_schedule(self) -> None:
        """Admit devices only in their windows of the service's day. Outside a service, begin a new day."""
        calendar = ServiceCalendar(self._run.service_dir) if self._run.service_dir else Calendar()
        self._scheduler = Scheduler(self._run, self._roster.online, self._dispatch, calendar)
        self._reconsider(self.hellos)

    def lift_limits(self) -> None:
        """Stop applying the schedule and the privacy total, as the run's training has ended."""
        if self._scheduler:
            self._scheduler.close()
        self._scheduler = self._budget = None

    def plan(self) -> Sends:
        """Move any schedule on, and return the messages to send."""
        if self._scheduler is None:
            return []
        self._reconsider(self._scheduler.outdated())
        return self._scheduler.tick(may_start=not self._port.status.is_gathering)

    def on_planned(self, device: str, answer: Placed | Tally) -> Sends:
        """Take an answer of a device that is planning its window, and return the messages to send."""
        return self._scheduler.handle(device, answer) if self._scheduler else []

    def review_refusals(self) -> None:
        """Admit the devices whose budget another run no longer holds."""
        if self._budget:
            self._reconsider(self._budget.reconsidered())

    def _reconsider(self, devices: Iterable[str]) -> None:
        for device in list(devices):
            if device in self._roster.online:
                self.check_in(device, self.hellos[device])

    def _refusal(self, device: str) -> str:
        """Return why the fleet's total epsilon keeps a device out of the run, or "". The dispatcher is told too."""
        if self._budget is None:
            return ""
        if refusal := self._budget.refusal(device):
            self._warn("budget", f"{device} gets no work, as {refusal}")
            refusal = DECLINED + refusal
        self._port.object_to(device, refusal)
        return refusal

    def _state_of(self, device: str, hello: Hello, refusal: str, *, is_in_window: bool) -> str:
        """Return `READY`, or why the device cannot train now."""
        if lacking := self.lacking(hello.capabilities):
            fix = "upgrade or equip its agent" if isinstance(hello.device, Device) else "use the Python agent"
            self._warn("capabilities", f"{device} gets no work, as it lacks {lacking}; {fix}")
            return f"lacks {lacking}"
        if idle := refusal or hello.idle:
            return f"idle: {idle}"
        return READY if is_in_window else OUTSIDE_WINDOW
