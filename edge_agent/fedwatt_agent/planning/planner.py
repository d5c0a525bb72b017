"""Joins a device's I-EPOS node to its link."""

import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fedwatt_agent.planning.node import Node, Sends
from fedwatt_epos import EposError
from fedwatt_epos.costs import Cost
from fedwatt_epos.step import Plans, Weights
from fedwatt_wire.link import Link, Received
from fedwatt_wire.planning import Alive, Ask, Dismiss, Place, Placed, Proposal, Verdict

log = logging.getLogger(__name__)

LINGER_PATIENCES = 20  # after its final pick, for a coordinator that works its way down past silent devices


@dataclass(frozen=True)
class Part:
    """What a device brings to a plan. `on_pick` is called once, with its final pick."""

    plans: Plans
    cost: Cost
    weights: Weights
    on_pick: Callable[[int], None]


class Planner:
    """A device is in one plan at a time, the latest. `part_in` gives None for a plan that it has no part in."""

    def __init__(self, link: Link, name: str, part_in: Callable[[Place], Part | None]) -> None:
        self._link, self._name, self._part_in = link, name, part_in
        self._node: Node | None = None
        self._untold: Part | None = None
        self._ends_s = 0.0
        self._seen: deque[str] = deque(maxlen=1000)

    @property
    def is_busy(self) -> bool:
        return self._node is not None

    @property
    def wake_s(self) -> float:
        return self._node.wake_s if self._node else float("inf")

    def receive(self, event: Received) -> None:
        now_s, message = time.monotonic(), event.message
        if isinstance(message, Place) and message.plan not in self._seen:
            self._join(message, now_s)
        if (node := self._node) is None or getattr(message, "plan", None) != node.place.plan:
            return
        match message:
            case Place(plan):
                self._link.send(self._name, Placed(plan))
            case Ask():
                self._send(node, node.ask(now_s))
            case Verdict() | Proposal() | Alive():
                self._send(node, node.handle(event.device, message, now_s))
            case Dismiss():
                self._tell(node)
                self._node = None

    def tick(self) -> None:
        if self._node and time.monotonic() >= self._ends_s:
            self._node = None
        if self._node:
            self._send(self._node, self._node.tick(time.monotonic()))

    def _join(self, place: Place, now_s: float) -> None:
        self._seen.append(place.plan)
        try:
            part = self._part_in(place)
        except EposError as error:
            log.error("cannot take part in a plan: %s", error)
            return
        if part:
            self._node, self._untold = Node(place, part.plans, part.cost, part.weights, now_s), part
            self._ends_s = now_s + place.lease_s

    def _tell(self, node: Node) -> None:
        if part := self._untold:
            self._untold, self._ends_s = None, time.monotonic() + LINGER_PATIENCES * node.place.patience_s
            part.on_pick(node.pick)

    def _send(self, node: Node, sends: Sends) -> None:
        if node.is_final:  # a pick is told before the sum that holds it leaves the device
            self._tell(node)
        for peer, message in sends:
            self._link.send(self._name, message, peer)
