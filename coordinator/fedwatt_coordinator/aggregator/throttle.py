"""Keeps an aggregator within a hosted broker's limits on one connection."""

import math
import time

from fedwatt_wire.broker import Broker
from fedwatt_wire.inbox import Connected, RawMessage
from fedwatt_wire.link import Link
from fedwatt_wire.topics import Topics

MIN_MESSAGE_BYTES = 5500  # what any message counts as, so that 500 kB/s also means fewer than 100 messages a second
BURST_S = 0.25  # for which unused allowance adds up


class ThrottledLink(Link):
    """The link of the aggregator at `address`. It counts what it sends and receives against `max_bytes_per_s`.

    Only transfers wait for the allowance. If the broker delayed them instead, it would delay all behind them too, and
    the aggregator would seem dead.
    """

    def __init__(self, broker: Broker, topics: Topics, address: str, max_bytes_per_s: float = math.inf) -> None:
        super().__init__(broker, topics, f"{topics.fleet}.{address}", address)
        self.max_bytes_per_s = max_bytes_per_s
        self._paid_off_s = 0.0  # when the bytes so far will have been allowed

    @property
    def is_throttled(self) -> bool:
        return time.monotonic() < self._paid_off_s

    def has_room(self) -> bool:
        return not self.is_throttled and super().has_room()

    def publish(self, topic: str, payload: bytes, qos: int) -> None:
        self._spend(len(payload))
        super().publish(topic, payload, qos)

    def take(self, timeout_s: float) -> list[RawMessage | Connected]:
        if self.is_throttled:
            timeout_s = min(timeout_s, self._paid_off_s - time.monotonic())
        items = super().take(timeout_s)
        for item in items:
            if isinstance(item, RawMessage):
                self._spend(len(item.payload))
        return items

    def _spend(self, size_bytes: int) -> None:
        start_s = max(self._paid_off_s, time.monotonic() - BURST_S)
        self._paid_off_s = start_s + max(size_bytes, MIN_MESSAGE_BYTES) / self.max_bytes_per_s
