"""Gives each device to one task at a time, without I/O.

A task reserves a device for one session. If another task has the device, the task joins that device's queue instead.
When the session ends, its task joins the queue too, and the tasks get a turn in order of priority, and then of arrival.
So tasks of equal priority alternate. No session is ever cut short for another task.

A task cannot use its turn while it finishes a round or makes a version. If it passed the turn on, a task of a lower
priority would get one session for each of its own. So it may *keep* the device for a while, which shuts out only those.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

MAX_TURN_S = 2.0  # a task that has not answered by then loses its turn, so that one which hangs holds up no other
MAX_KEPT_S = 60.0  # likewise for a device that a task keeps


class Reservation(NamedTuple):
    run: str
    session: str


class _Turn(NamedTuple):
    run: str
    until_s: float


class Sharing:
    """Tasks go by the ids of their runs. `offer(run, device)` tells a task that its turn has come."""

    def __init__(self, priority_of: Callable[[str], float], offer: Callable[[str, str], None]) -> None:
        self._priority_of, self._offer = priority_of, offer
        self.reservations: dict[str, Reservation] = {}  # by device
        self._queues: dict[str, list[str]] = {}  # the tasks that wait for each device, in order of arrival
        self._turns: OrderedDict[str, _Turn] = OrderedDict()  # by device, the oldest first
        self._kept: OrderedDict[str, _Turn] = OrderedDict()  # likewise

    def reserve(self, run: str, device: str, session: str) -> bool:
        """Reserve a device for a session, and return True. If it is not free for this task, queue the task instead."""
        if turn := self._turns.get(device):
            is_free = turn.run == run
        elif kept := self._kept.get(device):
            is_free = self._priority_of(run) >= self._priority_of(kept.run)
        elif reservation := self.reservations.get(device):
            # A task may ask for its next session before it has released the last. It must not jump the queue by that.
            is_free = reservation.run == run and device not in self._queues
        else:
            is_free = True
        if is_free:
            self._end_turn(device)
            self.reservations[device] = Reservation(run, session)
        else:
            self._enqueue(run, device)
        return is_free

    def release(self, run: str, device: str, session: str, now_s: float) -> None:
        """Free a device, if it is still reserved for this session."""
        if self.reservations.get(device) == (run, session):
            del self.reservations[device]
            if device in self._queues:
                self._enqueue(run, device)
                self._next_turn(device, now_s)

    def pass_on(self, run: str, device: str, now_s: float) -> None:
        """End a task's turn, also if it keeps the device, unless it has reserved that."""
        if (turn := self._turns.get(device) or self._kept.get(device)) and turn.run == run:
            self._next_turn(device, now_s)

    def keep(self, run: str, device: str, now_s: float) -> None:
        """Prolong a task's turn if only tasks of a lower priority wait. Otherwise end it."""
        if (turn := self._turns.get(device)) is None or turn.run != run:
            return
        if all(self._priority_of(other) < self._priority_of(run) for other in self._queues.get(device, ())):
            del self._turns[device]
            self._kept[device] = _Turn(run, now_s + MAX_KEPT_S)
        else:
            self._next_turn(device, now_s)

    def expire(self, now_s: float) -> None:
        """End the turns that have had no answer, or have been kept for too long."""
        for turns in self._turns, self._kept:
            while turns and next(iter(turns.values())).until_s <= now_s:
                self._next_turn(next(iter(turns)), now_s)

    def forget(self, run: str, now_s: float) -> None:
        """Take a task out of every queue, and free its devices."""
        queues = ((device, [other for other in queue if other != run]) for device, queue in self._queues.items())
        self._queues = {device: queue for device, queue in queues if queue}
        reserved = [device for device, reservation in self.reservations.items() if reservation.run == run]
        for device in reserved + [device for device, turn in (self._turns | self._kept).items() if turn.run == run]:
            self.reservations.pop(device, None)
            self._next_turn(device, now_s)

    def _enqueue(self, run: str, device: str) -> None:
        if run not in (queue := self._queues.setdefault(device, [])):
            queue.append(run)

    def _end_turn(self, device: str) -> None:
        self._turns.pop(device, None)
        self._kept.pop(device, None)

    def _next_turn(self, device: str, now_s: float) -> None:
        self._end_turn(device)
        if queue := self._queues.pop(device, None):
            run = max(queue, key=self._priority_of)  # of equals, `max` returns the first
            queue.remove(run)
            if queue:
                self._queues[device] = queue
            self._turns[device] = _Turn(run, now_s + MAX_TURN_S)
            self._offer(run, device)
