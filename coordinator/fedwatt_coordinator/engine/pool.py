"""The devices that are online."""

from collections import OrderedDict
from collections.abc import Container
from random import Random

from fedwatt_wire.messages import HELLO_EVERY_S

SILENCE_S = 4 * HELLO_EVERY_S


class Pool:
    def __init__(self) -> None:
        self._heard_s: OrderedDict[str, float] = OrderedDict()
        self._resting_until_s: dict[str, float] = {}

    def __len__(self) -> int:
        return len(self._heard_s)

    def __contains__(self, device: str) -> bool:
        return device in self._heard_s

    def add(self, device: str, now_s: float) -> None:
        self._heard_s[device] = now_s
        self._heard_s.move_to_end(device)

    def remove(self, device: str) -> None:
        self._heard_s.pop(device, None)

    def rest(self, device: str, until_s: float) -> None:
        self._resting_until_s[device] = until_s

    def expire(self, now_s: float) -> None:
        """Not every broker reports a device that has gone silent."""
        while self._heard_s and next(iter(self._heard_s.values())) + SILENCE_S <= now_s:
            self._heard_s.popitem(last=False)
        self._resting_until_s = {d: until_s for d, until_s in self._resting_until_s.items() if until_s > now_s}

    def draw(self, count: int, excluded: Container[str], rng: Random) -> list[str]:
        """Up to `count` devices at random. The order in which they checked in has no effect."""
        free = sorted(d for d in self._heard_s if d not in excluded and d not in self._resting_until_s)
        return rng.sample(free, min(count, len(free)))
