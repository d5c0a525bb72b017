"""A deadline for each of very many names, at a constant cost for each change."""

import heapq
import math


class Deadlines:
    """Groups the names by the whole second in which they are due, so a deadline may pass up to a second late."""

    def __init__(self) -> None:
        self._groups: dict[int, set[str]] = {}
        self._seconds: list[int] = []  # a heap of the keys of `_groups`
        self._group_of: dict[str, set[str]] = {}

    def set(self, name: str, due_s: float) -> None:
        """Give a name this deadline, in place of any other."""
        self.discard(name)
        if (second := math.ceil(due_s)) not in self._groups:
            self._groups[second] = set()
            heapq.heappush(self._seconds, second)
        self._group_of[name] = self._groups[second]
        self._groups[second].add(name)

    def discard(self, name: str) -> None:
        if (group := self._group_of.pop(name, None)) is not None:
            group.remove(name)
            if not group:
                group.clear()  # only this gives a set's memory back

    def pop_due(self, now_s: float) -> list[str]:
        """Remove and return the names whose deadlines have passed."""
        names: list[str] = []
        while self._seconds and self._seconds[0] <= now_s:
            names += self._groups.pop(heapq.heappop(self._seconds))
        for name in names:
            del self._group_of[name]
        return names
