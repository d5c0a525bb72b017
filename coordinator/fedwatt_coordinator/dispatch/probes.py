"""Finds out whether a quiet device is still there, when that matters or is in doubt. No I/O.

A device that has been given work, or is late with a check-in, is *expected* to send something. If it does not, it gets
a `Probe`, and without an answer to that it is gone. A device that has been taken offline is *missed*: it may be alive
and not know, as when its will came late or a bridge was down. So it is probed again and again.

Silence counts only while the dispatcher could have heard an answer. It does not in an outage, in a backlog of messages
in either direction, or while the dispatcher itself stands still.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fedwatt_wire.connection import MAX_RECONNECT_S
from fedwatt_wire.messages import Hello, Probe

PROBE_AFTER_S, ANSWER_WITHIN_S = 3.0, 5.0
REPEAT_AFTER_S, MAX_REPEATS_PER_S = 5.0, 10  # for one missed device, and for all of them
MAX_STEP_S = 1.0  # a longer time between two ticks means that the dispatcher stood still


class _Wait(NamedTuple):
    instance: str
    since_s: float
    until_s: float = 0.0  # for a missed device, when to stop probing it


def _pop_older(waits: OrderedDict[str, _Wait], than_s: float) -> Iterator[tuple[str, _Wait]]:
    while waits and next(iter(waits.values())).since_s <= than_s:
        yield waits.popitem(last=False)


def _instance_to_probe(hello: Hello) -> str | None:
    """Return None for a client that cannot be quiet, and so does not know probes."""
    return None if hello.serial is None else hello.instance


class Probes:
    """`send` sends a device a probe. Clients that do not answer probes are ignored."""

    def __init__(self, send: Callable[[str, Probe], None]) -> None:
        self._send = send
        # In each, the device that has waited longest is first.
        self._expected: OrderedDict[str, _Wait] = OrderedDict()
        self._probed: OrderedDict[str, _Wait] = OrderedDict()
        self._missed: OrderedDict[str, _Wait] = OrderedDict()
        self._listened_s = self._ticked_s = 0.0  # the first is the clock of `_expected` and `_probed`
        self._repeat_s = self._paused_until_s = 0.0
        self._lost_s: float | None = None  # when the connection was lost, until it is back

    def expect(self, name: str, hello: Hello) -> bool:
        """Expect a device to send something, unless it is expected already. Return whether it can be probed."""
        if (instance := _instance_to_probe(hello)) and name not in self._probed:
            self._expected.setdefault(name, _Wait(instance, self._listened_s))
        return instance is not None

    def hear(self, name: str) -> None:
        """Note that a device has sent any message but `Bye`."""
        self._expected.pop(name, None)
        self._probed.pop(name, None)

    def miss(self, name: str, hello: Hello, now_s: float, until_s: float) -> None:
        """Probe a device that has been taken offline, and go on with that until then, or until it is `found`."""
        if instance := _instance_to_probe(hello):
            self._send(name, Probe(instance))
            self._missed[name] = _Wait(instance, now_s, until_s)

    def found(self, name: str) -> None:
        """Note that a device is online again."""
        self._missed.pop(name, None)

    def tick(self, now_s: float, *, is_connected: bool, has_backlog: bool) -> list[str]:
        """Send the probes that are due, and return the devices that have not answered theirs."""
        step_s, self._ticked_s = min(now_s - self._ticked_s, MAX_STEP_S), now_s
        if self._is_paused(now_s, is_connected=is_connected):
            return []
        if not has_backlog:
            self._listened_s += step_s
        for name, wait in _pop_older(self._expected, self._listened_s - PROBE_AFTER_S):
            self._send(name, Probe(wait.instance))
            self._probed[name] = wait._replace(since_s=self._listened_s)
        if now_s >= self._repeat_s:
            self._repeat_s = now_s + 1
            self._repeat(now_s)
        return [name for name, _ in _pop_older(self._probed, self._listened_s - ANSWER_WITHIN_S)]

    def _repeat(self, now_s: float) -> None:
        """Probe the missed devices that have waited longest, as many as one second allows."""
        sent = 0
        for name, wait in _pop_older(self._missed, now_s - REPEAT_AFTER_S):
            if now_s < wait.until_s:
                self._send(name, Probe(wait.instance))
                self._missed[name] = wait._replace(since_s=now_s)
                if (sent := sent + 1) == MAX_REPEATS_PER_S:
                    return

    def _is_paused(self, now_s: float, *, is_connected: bool) -> bool:
        """Return whether silence proves nothing: in an outage, and for as long again while devices reconnect."""
        if not is_connected and self._lost_s is None:
            self._lost_s = now_s
            self._expected = self._probed | self._expected  # those probes may be lost
            self._probed = OrderedDict()
        elif is_connected and self._lost_s is not None:
            self._paused_until_s, self._lost_s = now_s + min(now_s - self._lost_s, MAX_RECONNECT_S), None
        return not is_connected or now_s < self._paused_until_s
