"""Messages that wait for the caller's thread. It is bounded, and no sender can take it from the others."""

import queue
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fedwatt_wire.envelope import MAX_PAYLOAD_BYTES

MAX_WAITING_MESSAGES = 50_000
MAX_WAITING_BYTES = 2**26
MAX_TOPIC_BYTES = 256
# What a device may send in a second. Each kind is charged about what it costs to handle.
CREDIT = 10_000
TRANSFER_COST, OTHER_COST, JSON_BYTES_PER_COST = 1, 20, 100
SHARE_OF_ONE = 16  # a device may fill a sixteenth of the room


@dataclass(frozen=True)
class Connected:
    """The link is up and subscribed, for the first time or again."""


@dataclass(frozen=True)
class Letter:
    topic: str
    sender: str
    kind: str
    payload: bytes

    @property
    def room_bytes(self) -> int:
        return max(len(self.payload), MAX_WAITING_BYTES // MAX_WAITING_MESSAGES)


class Inbox:
    """One thread puts and one takes. Each counter has one writer, so none needs a lock."""

    def __init__(self, *, limits_senders: bool) -> None:
        self._limits_senders = limits_senders
        self._queue: queue.SimpleQueue[Letter | Connected | None] = queue.SimpleQueue()
        self._put_bytes = self._taken_bytes = 0
        self._second = 0
        self._spent: Counter[str] = Counter()
        self._waiting_bytes: Counter[str] = Counter()
        self._batches = self._counted_batch = 0
        self.dropped = 0

    def signal(self, event: Connected | None) -> None:
        """Safe from any thread and from a signal handler."""
        self._queue.put(event)

    def put(self, letter: Letter) -> str | None:
        """If it is dropped, say why."""
        if cause := self._refusal(letter):
            self.dropped += 1
            return cause
        self._put_bytes += letter.room_bytes
        self._queue.put(letter)
        return None

    def take(self, timeout_s: float) -> Iterator[Letter | Connected]:
        """Wait for one item, then yield those that were queued behind it."""
        try:
            first = self._queue.get(timeout=max(timeout_s, 0))
        except queue.Empty:
            return
        items = [first, *(self._queue.get() for _ in range(self._queue.qsize()))]
        self._taken_bytes += sum(item.room_bytes for item in items if isinstance(item, Letter))
        self._batches += 1
        yield from filter(None, items)

    def _refusal(self, letter: Letter) -> str | None:
        if len(letter.payload) > MAX_PAYLOAD_BYTES or len(letter.topic) > MAX_TOPIC_BYTES:
            return "they are too large"
        if self._put_bytes - self._taken_bytes >= MAX_WAITING_BYTES:
            return "too many are waiting"
        if not self._limits_senders:
            return None
        if self._second != (second := int(time.monotonic())):
            self._second, self._spent = second, Counter()
        if self._counted_batch != self._batches:
            self._counted_batch, self._waiting_bytes = self._batches, Counter()
        cost = TRANSFER_COST if letter.kind in ("chunk", "want") else OTHER_COST
        self._spent[letter.sender] += cost + (letter.kind != "chunk") * len(letter.payload) // JSON_BYTES_PER_COST
        if (
            self._spent[letter.sender] > CREDIT
            or self._waiting_bytes[letter.sender] > MAX_WAITING_BYTES // SHARE_OF_ONE
        ):
            return "it sends too many"
        self._waiting_bytes[letter.sender] += letter.room_bytes
        return None
