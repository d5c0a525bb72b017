"""The aggregators as one run sees them: which are alive, how busy they are, and what the run has asked of each."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from fedwatt_wire.aggregators import MAX_ENTRIES, MAX_KEPT, REPEAT_EVERY_S, Job, Layout, Order, Orders, Status
from fedwatt_wire.topics import aggregator_name

log = logging.getLogger(__name__)

SILENCE_S = 5 * REPEAT_EVERY_S  # after which an aggregator counts as gone, though the broker has not said so
AVOID_S = 120.0  # after a fault, for which an aggregator gets only the sessions that no other has room for


@dataclass(eq=False)
class Peer:
    """One aggregator. Times are on the run's clock.

    Attributes:
        sessions: How many of this run's open sessions it has.
        share: Its capacity, divided equally among the runs that use it or wait for it. While it `is_contested`, as
            another run waits, this one takes no more.
        kept: The numbers that it has been sent, and that are still needed.
        asked: What it has yet to answer, by number. `unsent` has the numbers that are due to be sent, or sent again.
        due_s: When it is next sent orders. That is None until the run first needs it.
    """

    address: str
    status: Status
    heard_s: float
    gone_s: float | None = None
    avoided_until_s: float = 0.0
    sessions: int = 0
    others_sessions: int = 0
    share: int = 0
    is_contested: bool = False
    kept: set[int] = field(default_factory=set)
    asked: dict[int, Order | Job] = field(default_factory=dict)
    unsent: dict[int, None] = field(default_factory=dict)
    is_changed: bool = False
    due_s: float | None = None

    @property
    def name(self) -> str:
        return aggregator_name(self.address)

    @property
    def load(self) -> int:
        return self.sessions + self.others_sessions

    @property
    def room(self) -> int:
        """How many more sessions it can take."""
        if self.gone_s is not None:
            return 0
        room = min(self.status.capacity - self.load, MAX_KEPT - len(self.kept) - len(self.unsent))
        return max(min(room, self.share - self.sessions) if self.is_contested else room, 0)

    def has_fault(self, now_s: float) -> bool:
        return bool(self.status.fault) or now_s < self.avoided_until_s

    def ask(self, entry: Order | Job) -> None:
        """Send an order or a job, and repeat it until it is `answered`."""
        self.asked[entry.number], self.unsent[entry.number] = entry, None
        self.is_changed, self.due_s = True, self.due_s or 0.0

    def answered(self, number: int) -> None:
        self.asked.pop(number, None)
        self.unsent.pop(number, None)

    def drop(self, number: int) -> None:
        """Let it forget a session, an update or a job."""
        self.answered(number)
        self.kept.discard(number)
        self.is_changed = True


class Pool:
    """The aggregators of the `run` that is served as `instance`, and whose updates have this `layout`.

    Attributes:
        peers: All that have been heard, by address.
        numbers: Numbers placements and jobs.
        deaf_s: When the coordinator itself was last without its broker, or stalled. No wait counts from before then.
    """

    def __init__(self, run: str, instance: str, layout: Layout) -> None:
        self._run, self._instance, self._layout = run, instance, layout
        self.peers: dict[str, Peer] = {}
        self.numbers, self._sequence, self.deaf_s = count(1), count(1), 0.0

    @property
    def alive(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if peer.gone_s is None]

    @property
    def in_use(self) -> list[Peer]:
        """The living aggregators that the run has asked for anything."""
        return [peer for peer in self.alive if peer.due_s is not None]

    def hear(self, address: str, status: Status, now_s: float) -> None:
        peer = self.peers.setdefault(address, Peer(address, Status(0), now_s))
        if peer.gone_s is not None:
            log.info("the aggregator %s is back", peer.name)
            peer.gone_s, peer.is_changed = None, True
        if status.fault and status.fault != peer.status.fault:
            log.warning(
                "the aggregator %s takes at most %d sessions for now: %s", peer.name, status.capacity, status.fault
            )
        peer.status, peer.heard_s = status, now_s
        peer.others_sessions = sum(sessions for run, sessions in status.sessions.items() if run != self._run)
        peer.share = max(status.capacity // len({self._run, *status.sessions, *status.waiting}), 1)
        peer.is_contested = any(run != self._run for run in status.waiting)

    def silent(self, now_s: float) -> list[Peer]:
        return [peer for peer in self.alive if now_s - max(peer.heard_s, self.deaf_s) > SILENCE_S]

    def choose(self, now_s: float) -> Peer | None:
        """Return the aggregator for one more session, or None if none has room."""
        with_room = (peer for peer in self.peers.values() if peer.room)
        return min(with_room, key=lambda peer: (now_s < peer.avoided_until_s, peer.load, len(peer.kept)), default=None)

    def blame(self, peer: Peer, fault: str, now_s: float) -> None:
        """Log an aggregator's fault, and avoid it for a while."""
        log.warning("the aggregator %s has failed: %s", peer.name, fault)
        peer.avoided_until_s = now_s + AVOID_S

    def orders(self, now_s: float) -> Iterator[tuple[str, Orders]]:
        """Yield the orders that are due, each with its aggregator's address.

        The relay is an aggregator without a fault, and if possible one on the coordinator's machine.
        """
        is_full = not any(peer.room for peer in self.alive)
        awaited = [peer for peer in self.alive if is_full and peer.others_sessions and peer.sessions < peer.share]
        for peer in awaited:
            peer.due_s = peer.due_s or 0.0
        peers = sorted(self.in_use, key=lambda peer: (peer.has_fault(now_s), peer.status.machine is not None))
        for peer in peers:
            if now_s >= (peer.due_s or 0.0):
                peer.unsent, peer.is_changed, peer.due_s = dict.fromkeys(peer.asked), True, now_s + REPEAT_EVERY_S
            while peer.is_changed or peer.unsent:
                entries = [peer.asked[number] for number in islice(peer.unsent, MAX_ENTRIES)]
                for entry in entries:
                    del peer.unsent[entry.number]
                    peer.kept.add(entry.number)
                sessions = tuple(entry for entry in entries if isinstance(entry, Order))
                jobs = tuple(entry for entry in entries if isinstance(entry, Job))
                peer.is_changed = False
                kept, relay = tuple(peer.kept), peers[0].address
                yield peer.address, Orders(*self._heading(), kept, sessions, jobs, relay, is_waiting=peer in awaited)

    def last_orders(self) -> list[tuple[str, Orders]]:
        """Return the orders that end the run."""
        return [(peer.address, Orders(*self._heading(), is_last=True)) for peer in self.in_use]

    def _heading(self) -> tuple[str, str, int, Layout]:
        return self._run, self._instance, next(self._sequence), self._layout
