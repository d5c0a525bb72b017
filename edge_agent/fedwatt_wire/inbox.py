"""The queue of received messages that wait to be handled. It is bounded, and no sender can crowd out the others."""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from fedwatt_wire.envelope import MAX_PAYLOAD_BYTES
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.topics import Topics, is_aggregator

log = logging.getLogger(__name__)

# The most that may wait in the queue: 64 MiB in all, and 8 MiB from one device.
MAX_WAITING_BYTES, MAX_BYTES_PER_SENDER = 2**26, 2**23
MIN_MESSAGE_BYTES = 2**10  # what even an empty message is counted as, for its overhead in memory
MAX_TOPIC_BYTES = 256
# The rate limit of one device. Each message has a cost, roughly in proportion to the time that handling it takes.
MAX_COST_PER_S = 10_000
# A message of a file transfer (a "chunk", or a "want" that asks for chunks) costs 1, and any other 20. Every payload
# but a chunk's is JSON, and adds 1 for every 100 bytes.
TRANSFER_COST, OTHER_COST, JSON_BYTES_PER_COST = 1, 20, 100


@dataclass(frozen=True)
class Connected:
    """The link is up and subscribed, for the first time or again."""


class RawMessage(NamedTuple):
    """A message as it arrived, before its payload is decoded."""

    topic: str
    sender: str
    kind: str
    payload: bytes


class Inbox:
    """Holds messages until `take`. It drops those that are too large or too many, and counts them in `dropped`.

    With `limits_senders`, each device also has its own limits on rate and on waiting bytes. Only the coordinator and
    aggregators set this.
    """

    def __init__(self, *, limits_senders: bool) -> None:
        self._limits_senders, self._warn = limits_senders, RateLimitedLog(log).warn
        self._items: list[RawMessage | Connected] = []
        self._waiting_bytes = self._second = self.dropped = 0
        self._cost_by_sender: Counter[str] = Counter()
        self._bytes_by_sender: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._items)

    @property
    def has_room(self) -> bool:
        return self._waiting_bytes < MAX_WAITING_BYTES

    def put_connected(self) -> None:
        self._items.append(Connected())

    def put(self, topic: str, payload: bytes) -> None:
        """Queue a message, unless it exceeds a limit."""
        message, size_bytes = RawMessage(topic, *Topics.parse(topic), payload), max(len(payload), MIN_MESSAGE_BYTES)
        if cause := self._reason_to_drop(message):
            self.dropped += 1
            self._warn(cause, f"dropping messages from {message.sender!r:.80}: {cause}")
        else:
            self._items.append(message)
            self._waiting_bytes += size_bytes
            self._bytes_by_sender[message.sender] += size_bytes

    def take(self) -> list[RawMessage | Connected]:
        """Return everything that is waiting, in order of arrival, and empty the queue."""
        items, self._items, self._waiting_bytes = self._items, [], 0
        self._bytes_by_sender.clear()
        return items

    def _reason_to_drop(self, message: RawMessage) -> str | None:
        """Return why the message must be dropped, or None. Also charge its cost to its sender's rate limit."""
        if len(message.payload) > MAX_PAYLOAD_BYTES or len(message.topic) > MAX_TOPIC_BYTES:
            return "they are too large"
        if not self.has_room:
            return "too many are waiting"
        if not self._limits_senders or is_aggregator(message.sender):  # one of those speaks for many devices
            return None
        if self._second != (second := int(time.monotonic())):  # each second, every sender's cost starts from 0
            self._second = second
            self._cost_by_sender.clear()
        sender = message.sender
        self._cost_by_sender[sender] += TRANSFER_COST if message.kind in ("chunk", "want") else OTHER_COST
        if message.kind != "chunk":
            self._cost_by_sender[sender] += len(message.payload) // JSON_BYTES_PER_COST
        if self._cost_by_sender[sender] > MAX_COST_PER_S or self._bytes_by_sender[sender] > MAX_BYTES_PER_SENDER:
            return "it sends too many"
        return None
