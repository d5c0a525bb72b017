"""The devices that are online, what each last said of itself, and when it must be heard from next. No I/O.

Theory of operation
-------------------
An older client checks in every 20 s, and is gone after `SILENCE_S` without that. Any other is answered with `Noted`,
and is then *quiet* until it has news. Its broker publishes its will when its connection dies, but a will can be lost
or late. So nothing depends on one:

- A quiet device is probed if it does not respond to work, and after it was taken offline. See `probes`.
- It checks in at a rare *refresh*. The interval grows with the fleet, so that the rate of refreshes does not.
- A *census* counts the fleet anew whenever the dispatcher connects, as it knows nothing of the time before. That one
  broadcast is repeated, for the devices that it did not reach.

Each quiet device holds a *slot*, the lowest number that was free. The device in slot k waits k / `RETURNS_PER_S`
seconds before it answers a census or reconnects. So five devices are back at once, and a million at a steady rate.
"""

import functools
import heapq
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from fedwatt_coordinator.dispatch.deadlines import Deadlines
from fedwatt_coordinator.dispatch.interning import interned
from fedwatt_wire.messages import HELLO_EVERY_S, Census, Hello, Noted

MAX_ONLINE = 2_000_000  # bounds the memory that check-ins can take
SILENCE_S = 4 * HELLO_EVERY_S  # by which a check-in may be late
RETURNS_PER_S = 250
REFRESH_S_PER_DEVICE, MIN_REFRESH_S, MAX_REFRESH_S = 0.5, 300.0, 86_400.0
FIRST_CENSUS_GAP_S, MAX_CENSUS_GAP_S = 2.0, 60.0  # it doubles up to the keepalive, which costs the broker as much
# The fleet is returning for `RETURNING_S` after it has grown by `RETURNING_GROWTH` devices within that time.
RETURNING_S, RETURNING_GROWTH = 2.0, 100


@dataclass(slots=True)
class Present:
    """An online device.

    Attributes:
        hello: Its last check-in, which came at `heard_s`.
        run: The run that it last named, or was assigned.
        shown_to: The runs whose tasks have been told that it is online.
        slot: Its place in the order of return, once it has been noted.
    """

    hello: Hello
    heard_s: float
    run: str | None
    shown_to: tuple[str, ...] = ()
    slot: int | None = None


class Presence:
    """A device is present from its check-in until `leave`. `overdue` names those that should have checked in again."""

    def __init__(self) -> None:
        self._devices: dict[str, Present] = {}
        self._deadlines = Deadlines()
        self._slots_made = 0
        self._free_slots: list[int] = []  # a heap
        self._census = Census(secrets.token_hex(4))
        self._census_due_s, self._census_gap_s = math.inf, 0.0
        self._sampled_s, self._sampled_count, self._grew_s = -math.inf, 0, -math.inf

    def __iter__(self) -> Iterator[str]:
        return iter(self._devices)

    def get(self, name: str) -> Present | None:
        return self._devices.get(name)

    @property
    def refresh_s(self) -> float:
        """The longest that a device is now allowed to be quiet."""
        return min(max(len(self._devices) * REFRESH_S_PER_DEVICE, MIN_REFRESH_S), MAX_REFRESH_S)

    def is_returning(self, now_s: float) -> bool:
        """Return whether the fleet is growing as fast as it does after a restart, so that more devices will follow."""
        return now_s < self._grew_s + RETURNING_S

    def check_in(self, name: str, hello: Hello, now_s: float) -> Present | None:
        """Record a check-in. Return None, and record nothing, if `MAX_ONLINE` others are online."""
        if (device := self._devices.get(name)) is None and len(self._devices) >= MAX_ONLINE:
            return None
        hello = interned(hello)
        if device is None:
            device = self._devices[name] = Present(hello, now_s, hello.run)
            self._watch_growth(now_s)
        device.hello, device.heard_s, device.run = hello, now_s, hello.run
        self.expect_check_in(name, now_s)
        return device

    def note(self, name: str, now_s: float) -> Noted | None:
        """Let a device be quiet, and return the message that says so. Return None if its client cannot be."""
        device = self._devices[name]
        instance, serial = device.hello.instance, device.hello.serial
        if instance is None or serial is None:
            return None
        self._free_slot(device)  # a lower one may have become free
        device.slot = self._take_slot()
        self.expect_check_in(name, now_s + self.refresh_s)
        return Noted(instance, serial, self._census.name, device.slot / RETURNS_PER_S, self.refresh_s)

    def expect_check_in(self, name: str, from_s: float) -> None:
        """Count a device as overdue unless it checks in within `SILENCE_S` of this time."""
        self._deadlines.set(name, from_s + SILENCE_S)

    def leave(self, name: str) -> Present | None:
        """Forget a device, and return what was known of it."""
        if device := self._devices.pop(name, None):
            self._deadlines.discard(name)
            self._free_slot(device)
        return device

    def hide_from(self, run: str) -> None:
        """Forget that devices were shown to a run, which may be served again by another process."""
        without_run = functools.cache(lambda runs: tuple(other for other in runs if other != run))
        for device in self._devices.values():
            device.shown_to = without_run(device.shown_to)

    def overdue(self, now_s: float) -> list[tuple[str, Present]]:
        """Return the devices whose check-in is late. Any that stays present and silent is returned again later."""
        names = self._deadlines.pop_due(now_s)
        for name in names:
            self.expect_check_in(name, now_s)
        return [(name, self._devices[name]) for name in names]

    def begin_census(self, now_s: float) -> None:
        """Require every quiet device to check in again at its slot. It stays present meanwhile."""
        self._census = Census(secrets.token_hex(4))
        self._census_due_s, self._census_gap_s = now_s, FIRST_CENSUS_GAP_S
        for name, device in self._devices.items():
            if device.slot is not None:
                self.expect_check_in(name, now_s + device.slot / RETURNS_PER_S)

    def census_if_due(self, now_s: float) -> Census | None:
        """Return the census, if it is time to broadcast it."""
        if now_s < self._census_due_s:
            return None
        self._census_due_s = now_s + self._census_gap_s
        self._census_gap_s = min(2 * self._census_gap_s, MAX_CENSUS_GAP_S)
        return self._census

    def _take_slot(self) -> int:
        if self._free_slots:
            return heapq.heappop(self._free_slots)
        self._slots_made += 1
        return self._slots_made - 1

    def _free_slot(self, device: Present) -> None:
        if device.slot is not None:
            heapq.heappush(self._free_slots, device.slot)

    def _watch_growth(self, now_s: float) -> None:
        """Compare the fleet's size with a recent one. Devices that only take the places of others do not count."""
        if len(self._devices) >= self._sampled_count + RETURNING_GROWTH and now_s < self._sampled_s + RETURNING_S:
            self._grew_s = now_s
        elif now_s < self._sampled_s + RETURNING_S:
            return
        self._sampled_s, self._sampled_count = now_s, len(self._devices)
