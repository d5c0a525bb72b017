"""Joins a device's I-EPOS nodes to its link."""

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

MAX_NODES = 4


@dataclass(frozen=True)
class Part:
    """What a device brings to a plan. `on_pick` is called once, with its final pick."""

    plans: Plans
    cost: Cost
    weights: Weights
    on_pick: Callable[[int], None]


class Planner:
    """`part_in` gives None for a plan that this device has no part in."""

    def __init__(self, link: Link, name: str, part_in: Callable[[Place], Part | None]) -> None:
        self._link, self._name, self._part_in = link, name, part_in
        self._nodes: dict[str, Node] = {}
        self._untold: dict[str, Part] = {}
        self._ended: deque[str] = deque(maxlen=1000)

    @property
    def is_busy(self) -> bool:
        return bool(self._nodes)

    @property
    def wake_s(self) -> float:
        return min((node.wake_s for node in self._nodes.values()), default=float("inf"))

    def receive(self, event: Received) -> None:
        now_s = time.monotonic()
        match event.message:
            case Place() as place if place.plan not in self._ended:
                self._join(place, now_s)
            case Ask(plan) as ask if node := self._nodes.get(plan):
                self._send(node.ask(ask, now_s))
            case Verdict() | Proposal() | Alive() as message if node := self._nodes.get(message.plan):
                self._send(node.handle(event.device, message, now_s))
            case Dismiss(plan) if plan in self._nodes:
                self._end(plan)

    def tick(self) -> None:
        for plan, node in list(self._nodes.items()):
            self._send(node.tick(time.monotonic()))
            if time.monotonic() >= node.ends_s:
                self._end(plan)

    def _join(self, place: Place, now_s: float) -> None:
        if place.plan not in self._nodes:
            try:
                part = self._part_in(place)
            except EposError as error:
                log.error("cannot take part in a plan: %s", error)
                part = None
            if part is None:
                self._ended.append(place.plan)
                return
            if len(self._nodes) >= MAX_NODES:
                self._end(next(iter(self._nodes)))
            self._nodes[place.plan], self._untold[place.plan] = (
                Node(place, part.plans, part.cost, part.weights, now_s),
                part,
            )
        self._link.send(self._name, Placed(place.plan))

    def _end(self, plan: str) -> None:
        self._tell(plan)
        del self._nodes[plan]
        self._ended.append(plan)

    def _tell(self, plan: str) -> None:
        if part := self._untold.pop(plan, None):
            part.on_pick(self._nodes[plan].pick)

    def _send(self, sends: Sends) -> None:
        # A pick is told before the sum that holds it leaves the device.
        for plan in [plan for plan in self._untold if self._nodes[plan].is_final]:
            self._tell(plan)
        for peer, message in sends:
            self._link.send(self._name, message, peer)
