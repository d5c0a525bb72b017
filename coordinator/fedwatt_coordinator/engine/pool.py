"""The devices that are online and able to train, and which of them are backed off or with another task."""

import heapq
import math
from collections.abc import Callable, Iterator

from sortedcontainers import SortedList

from fedwatt_coordinator.algorithms import Candidates
from fedwatt_coordinator.task.server import Server


def devices_needed(server: Server) -> int:
    """Return how many devices must be ready for rounds not to wait: a sync task's `aggregation_goal`, or else 1."""
    return min(server.round_size, server.aggregation_goal or 1)


class Pool:
    """A device is in the pool from when it checks in until it leaves."""

    def __init__(self) -> None:
        self._online: set[str] = set()
        self._sorted = SortedList()  # the same devices by name, so that the order of check-ins cannot sway selection
        self._backoff_ends_s: dict[str, float] = {}
        # The same end times, the earliest on top. Entries of backoffs that were extended or lifted stay until due.
        self._backoff_heap: list[tuple[float, str]] = []
        self.taken: set[str] = set()  # the devices that another task had, and for which this one waits

    def __len__(self) -> int:
        return len(self._online)

    @property
    def backed_off(self) -> Iterator[str]:
        """The devices that are online, but backed off."""
        return (device for device in self._backoff_ends_s if device in self._online)

    @property
    def next_backoff_end_s(self) -> float:
        """When the next backoff may end, or infinity if there is none."""
        return self._backoff_heap[0][0] if self._backoff_heap else math.inf

    @property
    def awaited(self) -> Iterator[str]:
        """The devices that would be available, if they were not taken."""
        return (device for device in self.taken if device in self._online and device not in self._backoff_ends_s)

    def is_available(self, device: str) -> bool:
        """Return whether the device is online, and neither backed off nor taken."""
        return device in self._online and device not in self._backoff_ends_s and device not in self.taken

    def candidates(self, is_free: Callable[[str], bool]) -> Candidates:
        """Return the online devices that pass `is_free`, which must itself rule out those that are backed off."""
        return Candidates(self._sorted, is_free)

    def add(self, device: str) -> None:
        if device not in self._online:
            self._online.add(device)
            self._sorted.add(device)

    def remove(self, device: str) -> None:
        if device in self._online:
            self._online.remove(device)
            self._sorted.remove(device)

    def back_off(self, device: str, until_s: float) -> None:
        """Keep the device from being selected until then. If it already has a longer backoff, that one stands."""
        if until_s > self._backoff_ends_s.get(device, 0.0):
            self._backoff_ends_s[device] = until_s
            heapq.heappush(self._backoff_heap, (until_s, device))

    def end_backoff(self, device: str) -> None:
        self._backoff_ends_s.pop(device, None)

    def expire(self, now_s: float) -> None:
        """End the backoffs that are over."""
        while self.next_backoff_end_s <= now_s:
            until_s, device = heapq.heappop(self._backoff_heap)
            if self._backoff_ends_s.get(device) == until_s:
                self.end_backoff(device)
