"""Keeps two agents with one name from being mistaken for one device.

Each agent process states a random `instance`. A new instance of a name that is in use is either a restart or a second
agent, and only time tells which: when the newcomer connects, the broker disconnects the first agent, which comes
straight back if it is still alive. So the newcomer waits a moment, and is refused if the first checks in again.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Literal

from fedwatt_coordinator.dispatch.presence import SILENCE_S

TAKEOVER_S = 3.0  # how long a newcomer waits for the name's holder to check in again

Standing = Literal["holds", "waits", "refused"]


@dataclass(slots=True)
class _Name:
    """Who has one device name.

    Attributes:
        holder: The instance that has the name.
        heard_s: When the holder last checked in.
        rival: The last other instance that asked for the name, or that had it before the holder.
        has_rival_lost: Whether the contest is decided against the rival, which is then refused if it checks in again.
    """

    holder: str
    heard_s: float
    rival: str | None = None
    has_rival_lost: bool = False


class Names:
    """Which agent process holds each device's name."""

    def __init__(self) -> None:
        self._names: OrderedDict[str, _Name] = OrderedDict()  # the longest silent first
        self._takeovers_s: dict[str, float] = {}  # when each contested name passes to its rival

    def check_in(self, name: str, instance: str | None, now_s: float) -> Standing:
        """Record an agent's check-in, and return whether it holds the name, must wait for it, or is refused.

        Older agents state no instance. They cannot be told apart, so each of them is allowed the name.
        """
        known = self._names.get(name)
        if instance is None:
            self._names.pop(name, None)  # otherwise this agent's work would be addressed to the previous holder
            self._takeovers_s.pop(name, None)
            return "holds"
        if known is None:
            self._names[name] = _Name(instance, now_s)
            return "holds"
        if instance == known.holder:
            # The holder is still alive, so any newcomer that is waiting for the name has lost.
            known.heard_s, known.has_rival_lost = now_s, True
            self._names.move_to_end(name)
            self._takeovers_s.pop(name, None)
            return "holds"
        if instance == known.rival and known.has_rival_lost:
            return "refused"
        known.rival, known.has_rival_lost = instance, False
        self._takeovers_s.setdefault(name, now_s + TAKEOVER_S)
        return "waits"

    def recall(self, name: str, instance: str | None, now_s: float) -> None:
        """Note that this instance has held the name until now. A quiet device is silent for longer than names last."""
        if instance is not None:
            self._names.setdefault(name, _Name(instance, now_s)).heard_s = now_s
            self._names.move_to_end(name)

    @property
    def contested(self) -> set[str]:
        """The names for which a newcomer is waiting."""
        return set(self._takeovers_s)

    def holder(self, name: str) -> str | None:
        """Return the instance that holds the name, or None if that is not known."""
        return self._names[name].holder if name in self._names else None

    def hand_over(self, now_s: float) -> list[str]:
        """Give each name whose holder has stayed silent to the newcomer, and return those names."""
        names = [name for name, due_s in self._takeovers_s.items() if due_s <= now_s]
        for name in names:
            known = self._names.pop(name)
            del self._takeovers_s[name]
            # The two swap roles: the old holder becomes the rival, so that it is refused if it comes back.
            self._names[name] = _Name(known.rival or known.holder, now_s, known.holder, has_rival_lost=True)
        return names

    def forget_silent(self, now_s: float) -> None:
        """Free the names whose holders have gone silent."""
        while self._names and now_s - next(iter(self._names.values())).heard_s > SILENCE_S:
            name, _ = self._names.popitem(last=False)
            self._takeovers_s.pop(name, None)
