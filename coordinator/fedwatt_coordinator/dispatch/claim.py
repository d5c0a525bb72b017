"""Makes sure that only one coordinator serves a fleet. Two would keep taking each other's devices.

A coordinator that starts asks whether the fleet is taken, and gives way to any that serves it. Two can still end up
serving, if one starts while the other has lost the broker. So each repeats its claim, and the younger one gives way.
"""

import secrets
import time

from fedwatt_wire import FedwattError
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import HELLO_EVERY_S, Claim
from fedwatt_wire.topics import COORDINATORS

ANSWER_WITHIN_S = 0.5  # how long a starting coordinator listens for others


def new_instance() -> str:
    """Return a unique name for this coordinator: the time in milliseconds, then random digits, all in hexadecimal.

    So of two names, the smaller belongs to the coordinator that started first.
    """
    return f"{time.time_ns() // 10**6:011x}{secrets.token_hex(2)}"


class FleetClaim:
    """This coordinator's claim to be the one that serves a fleet."""

    def __init__(self, link: Link, instance: str, fleet: str) -> None:
        self._link, self.instance, self._repeat_s = link, instance, 0.0
        fix = "stop it, or use another --fleet here and on the agents"
        self._taken = FedwattError(f"another coordinator is serving the fleet {fleet!r} on this broker; {fix}")
        self.lost: FedwattError | None = None  # set once this coordinator must give way
        self.is_defended = True  # while it is False, other coordinators get no answer and may take the fleet

    def make(self) -> None:
        """Ask whether the fleet is free, and raise `FedwattError` if it is not."""
        self._link.send(COORDINATORS, Claim(self.instance, serving=False))
        deadline_s = time.monotonic() + ANSWER_WITHIN_S
        while (left_s := deadline_s - time.monotonic()) > 0:
            for event in self._link.poll(left_s):
                match event:
                    # Give way to a coordinator that is serving, or that is also starting but began earlier.
                    case Received(message=Claim(other, serving)) if serving or other < self.instance:
                        raise self._taken

    def repeat(self) -> None:
        """Tell any other coordinator that this one is serving."""
        self._link.send(COORDINATORS, Claim(self.instance, serving=True))
        self._repeat_s = time.monotonic() + HELLO_EVERY_S

    def repeat_if_due(self) -> None:
        """Repeat the claim now and then, as bridged brokers can part and rejoin without a coordinator noticing."""
        if self.is_defended and time.monotonic() >= self._repeat_s:
            self.repeat()

    def hear(self, other: Claim) -> None:
        """Answer another coordinator's claim or, if that one is serving and started earlier, set `lost`."""
        if not self.is_defended:
            return
        if other.serving and other.instance < self.instance:
            self.lost = self._taken
        # A claim with our own name is our own message, which the broker has sent back.
        elif other.instance != self.instance:
            self.repeat()
