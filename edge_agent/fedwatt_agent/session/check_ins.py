"""Decides when a device checks in, without I/O. `edge_agent/web/src/protocol/checkins.js` has the same rules.

A check-in is repeated every `HELLO_EVERY_S` until the coordinator answers it with `Noted`, which an older coordinator
never does. The device is then *quiet*: the broker's keepalive and will show that it is there, and it checks in only
when it has news, when it is asked, and at a rare refresh. It is never quiet during a session.

`Noted` also gives each device its own delay, which spreads out whatever a whole fleet would otherwise do at once:
answering a `Census`, reconnecting, and repeating a check-in while the coordinator is away.
"""

from random import Random

from fedwatt_wire.messages import HELLO_EVERY_S, Census, Noted

MAX_FIRST_DELAY_S = 1.0  # before answering a census, for a device that has not been given a delay
CONFIRM_AFTER_S = 2.0  # from the start of a session to its first check-in


class CheckIns:
    """The timing of one device's check-ins. `due_s` is when the next one is to be sent."""

    def __init__(self, rng: Random) -> None:
        self._rng, self._serial, self.due_s = rng, 0, 0.0
        self._awaited: int | None = None  # the first of the check-ins whose answer would make the device quiet
        self._census: str | None = None  # the latest that it has heard of
        self._given_delay_s: float | None = None
        self._logs_wait_s, self._is_busy = HELLO_EVERY_S, False

    @property
    def delay_s(self) -> float:
        """How long the device holds back after a restart of the coordinator or the broker. In a session it does not."""
        return 0.0 if self._is_busy else self._given_delay_s or 0.0

    def next_serial(self, now_s: float, every_s: float, *, is_repeat: bool) -> int:
        """Return the number of a check-in that is sent now, and plan to repeat it within `every_s` and the delay.

        If it `is_repeat`, a late answer to the first still counts. Otherwise a coordinator with a backlog would never
        make any device quiet, and so never catch up.
        """
        self._serial += 1
        if self._awaited is None or not is_repeat:
            self._awaited = None if self._is_busy else self._serial
        self.due_s = now_s + self._jittered(every_s) + self.delay_s
        return self._serial

    def hurry(self, by_s: float) -> None:
        """Check in by then at the latest. A late answer to an earlier check-in does not put that off."""
        self.due_s, self._awaited, self._logs_wait_s = min(self.due_s, by_s), None, HELLO_EVERY_S

    def begin_session(self, now_s: float) -> None:
        """Check in before the coordinator probes, as on a slow link a probe would wait behind the download."""
        self._is_busy = True
        self.hurry(now_s + CONFIRM_AFTER_S)

    def end_session(self, by_s: float) -> None:
        """Check in `by_s`, which tells the coordinator that the device is free."""
        self._is_busy = False
        self.hurry(by_s)

    def on_noted(self, noted: Noted, now_s: float, *, has_logs: bool) -> None:
        """If this answers the device's latest news, be quiet until the refresh.

        A device that `has_logs` repeats them sooner, at doubling intervals, as their run may not be served any more.
        """
        if self._awaited is None or noted.serial < self._awaited:
            return
        self._awaited, self._census, self._given_delay_s = None, noted.census, noted.delay_s
        wait_s = max(noted.refresh_s, HELLO_EVERY_S)
        if has_logs:
            wait_s = min(wait_s, self._logs_wait_s)
            self._logs_wait_s = 2 * wait_s
        self.due_s = now_s + self._jittered(wait_s)

    def on_census(self, census: Census, now_s: float) -> bool:
        """Return whether the census is new. If so, plan to check in after the delay."""
        if census.name == self._census:
            return False
        self._census = census.name
        has_delay = self._given_delay_s is not None
        self.hurry(now_s + (self.delay_s if has_delay else self._rng.uniform(0, MAX_FIRST_DELAY_S)))
        return True

    def on_call(self) -> None:
        """Forget the delay. The call may be from an older coordinator, which takes silence to mean a device is gone."""
        self._given_delay_s = None

    def _jittered(self, wait_s: float) -> float:
        return wait_s * self._rng.uniform(0.5, 1)
