"""The devices that are online, and what each last said of itself."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from fedwatt_coordinator.engine.pool import SILENCE_S
from fedwatt_wire.messages import Hello

MAX_ONLINE = 100_000  # bounds the memory that check-ins can take


@dataclass(slots=True)
class Present:
    """An online device.

    Attributes:
        hello: Its last check-in, which came at `heard_s`.
        run: The run that it last named, or was assigned.
        shown_to: The runs whose tasks have been told that it is online.
    """

    hello: Hello
    heard_s: float
    run: str | None
    shown_to: tuple[str, ...] = ()


class Presence:
    """A device is present from its check-in until it leaves, or has been silent for `SILENCE_S`."""

    def __init__(self) -> None:
        self._devices: OrderedDict[str, Present] = OrderedDict()  # the longest silent first

    def __iter__(self) -> Iterator[str]:
        return iter(self._devices)

    def get(self, name: str) -> Present | None:
        return self._devices.get(name)

    def check_in(self, name: str, hello: Hello, now_s: float) -> Present | None:
        """Record a check-in. Return None, and record nothing, if `MAX_ONLINE` others are online."""
        known = self._devices.pop(name, None)
        if len(self._devices) >= MAX_ONLINE:
            return None
        self._devices[name] = Present(hello, now_s, hello.run, known.shown_to if known else ())
        return self._devices[name]

    def leave(self, name: str) -> Present | None:
        """Forget a device, and return what was known of it."""
        return self._devices.pop(name, None)

    def silent(self, now_s: float) -> dict[str, float]:
        """Return the devices that have not checked in for `SILENCE_S`, each with the seconds since it did."""
        silences_s = ((name, now_s - device.heard_s) for name, device in self._devices.items())
        return dict(takewhile(lambda silence: silence[1] >= SILENCE_S, silences_s))
