"""Goes through a very large fleet a batch at a time, so that messages are handled in between."""

import math
import time
from collections.abc import Iterable, Iterator
from random import Random

FIRST_BATCH, LATER_BATCH = 1000, 200  # a task's first round is drawn from the first batch
MAX_SHARE_OF_TIME = 0.25  # which also keeps the tasks that are told of the devices from falling behind


class RandomOrder:
    """Gives out names in random order, so that those given out so far are a fair sample of all."""

    def __init__(self, names: Iterable[str]) -> None:
        self._left, self._rng, self._size = list(names), Random(), FIRST_BATCH
        self.due_s = 0.0 if self._left else math.inf  # of the next batch, on the monotonic clock

    def __bool__(self) -> bool:
        return bool(self._left)

    def append(self, name: str) -> None:
        if not self._left:
            self.due_s = 0.0
        self._left.append(name)

    def batch(self) -> Iterator[str]:
        """Yield the next batch, if it is due. The time that the caller takes over it sets the pause that follows."""
        if (start_s := time.monotonic()) < self.due_s:
            return
        left = self._left
        for _ in range(min(self._size, len(left))):
            index = self._rng.randrange(len(left))
            left[index], left[-1] = left[-1], left[index]
            yield left.pop()
        self._size = LATER_BATCH
        self.due_s = start_s + (time.monotonic() - start_s) / MAX_SHARE_OF_TIME if left else math.inf
