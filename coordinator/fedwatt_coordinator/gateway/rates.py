"""Limits how often each sender may do something."""

import time
from collections import OrderedDict
from collections.abc import Hashable

MAX_SENDERS = 50_000


class Rate:
    """A token bucket that fills at `per_s`, and holds `burst` tokens."""

    def __init__(self, per_s: float, burst: float, now_s: float) -> None:
        self._per_s, self._burst = per_s, burst
        self._tokens, self._counted_s = burst, now_s

    def take(self, now_s: float) -> float:
        """Take a token and return 0, or else return the seconds until there is one."""
        self._tokens = min(self._burst, self._tokens + (now_s - self._counted_s) * self._per_s)
        self._counted_s = now_s
        if self._tokens < 1:
            return (1 - self._tokens) / self._per_s
        self._tokens -= 1
        return 0


class Rates:
    """A `Rate` for each sender. Those that have been silent longest are forgotten once there are too many."""

    def __init__(self, per_s: float, burst: float) -> None:
        self._per_s, self._burst = per_s, burst
        self._rates: OrderedDict[Hashable, Rate] = OrderedDict()

    def allows(self, sender: Hashable, shares: int = 1) -> bool:
        """Count a request, and return whether it is within the limit. A sender that stands for several has `shares`."""
        now_s = time.monotonic()
        rate = self._rates.pop(sender, None) or Rate(self._per_s * shares, self._burst * shares, now_s)
        self._rates[sender] = rate
        if len(self._rates) > MAX_SENDERS:
            self._rates.popitem(last=False)
        return rate.take(now_s) == 0
