"""A task's access to the fleet. `DirectPort` is that of `fedwatt serve`, and `pipes` has that of a service's tasks."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from fedwatt_coordinator.dispatch.dispatcher import Dispatcher
from fedwatt_coordinator.dispatch.notices import Interest, Notice
from fedwatt_wire.broker import Broker
from fedwatt_wire.envelope import Message
from fedwatt_wire.topics import Topics


@dataclass(frozen=True)
class LinkStatus:
    """The state of the dispatcher's connection.

    `address` is the broker's URL without credentials. `heard_s` is when a message last came, on the monotonic clock,
    and `dropped` counts those that were too large or too many. While the dispatcher `is_gathering`, tasks have yet
    to be told of many devices.
    """

    address: str
    is_online: bool
    heard_s: float
    dropped: int
    is_gathering: bool = False

    @classmethod
    def of(cls, dispatcher: Dispatcher) -> "LinkStatus":
        link = dispatcher.link
        return cls(link.address, link.is_online, dispatcher.heard_s, link.dropped, dispatcher.is_gathering)


class FleetPort(Protocol):
    """What a task's coordinator needs of the dispatcher. Only `status`, `stop` and `wake` are safe from any thread."""

    has_aggregators: bool  # whether the task must leave its devices' files to aggregators

    @property
    def status(self) -> LinkStatus: ...

    @property
    def stopped_s(self) -> float:
        """When `stop` was first called, on the monotonic clock, or infinity."""

    @property
    def service_cpu_s(self) -> float:
        """The task's share of the CPU time of a dispatcher in another process, since it attached."""

    def open(self) -> None:
        """Connect, unless stopped. Raise `BrokerUnreachableError` if no broker answers."""

    def attach(self, task: Interest) -> None:
        """Begin to get the notices for a task. Raise `FedwattError` if another coordinator serves the fleet."""

    def poll(self, timeout_s: float) -> list[Notice]:
        """Return the notices that have come. If there are none, first wait for one, for `wake` or for the timeout."""

    def send(self, device: str, message: Message) -> None:
        """Send a message, which is dropped while the broker is away. It may wait for the next `poll` or `flush`."""

    def flush(self) -> None:
        """Send the messages that wait."""

    def has_room(self) -> bool:
        """Return whether another chunk may be sent. After an answer of False, `poll` returns once there is room."""

    def reserve(self, sessions: Mapping[str, str]) -> set[str]:
        """See `Dispatcher.reserve_all`."""

    def pass_on(self, device: str) -> None:
        """See `Dispatcher.pass_on`."""

    def keep(self, device: str) -> None:
        """See `Dispatcher.keep`."""

    def object_to(self, device: str, reason: str) -> None:
        """See `Dispatcher.object_to`."""

    def set_needed(self, *, is_needed: bool) -> None:
        """Say whether the task still needs the fleet. If it only awaits last logs, another coordinator may have it."""

    def wake(self) -> None:
        """Make the current `poll` return."""

    def stop(self) -> None:
        """Set `stopped_s`, and wake. Safe from a signal handler too. Messages still pass until `close`."""

    def close(self) -> None:
        """Send what is left, and disconnect."""


class DirectPort:
    """The port of a task that has the fleet to itself. It runs a dispatcher, and stops if that loses its claim.

    `on_claim` is called once no other coordinator has turned out to serve the fleet.
    """

    def __init__(
        self,
        broker: Broker,
        topics: Topics,
        revoked: Callable[[], Collection[str]],
        *,
        has_aggregators: bool = False,
        on_claim: Callable[[], object] = lambda: None,
    ) -> None:
        self.dispatcher = Dispatcher(broker, topics, revoked, has_aggregators=has_aggregators)
        self.has_aggregators, self._on_claim = has_aggregators, on_claim
        link = self._link = self.dispatcher.link
        self.open, self.has_room, self.wake = link.open, link.has_room, link.wake
        self.stop, self.close = link.stop, link.close
        self._run, self.service_cpu_s = "", 0.0
        self._notices: list[Notice] = []

    @property
    def status(self) -> LinkStatus:
        return LinkStatus.of(self.dispatcher)

    @property
    def stopped_s(self) -> float:
        return self._link.stopped_s

    def attach(self, task: Interest) -> None:
        if not self._link.is_stopped:
            self.dispatcher.claim.make()
            self._on_claim()
        self._run = task.run
        self.dispatcher.attach(task, self._notices.append)
        self.dispatcher.call_devices()

    def poll(self, timeout_s: float) -> list[Notice]:
        self.dispatcher.poll(0 if self._notices else timeout_s)
        if self.dispatcher.claim.lost:
            self.stop()
        notices = self._notices.copy()
        self._notices.clear()
        return notices

    def send(self, device: str, message: Message) -> None:
        self.dispatcher.send(self._run, device, message)

    def flush(self) -> None:
        """Do nothing, as `send` holds nothing back."""

    def reserve(self, sessions: Mapping[str, str]) -> set[str]:
        return self.dispatcher.reserve_all(self._run, sessions)

    def pass_on(self, device: str) -> None:
        self.dispatcher.pass_on(self._run, device)

    def keep(self, device: str) -> None:
        self.dispatcher.keep(self._run, device)

    def object_to(self, device: str, reason: str) -> None:
        self.dispatcher.object_to(self._run, device, reason)

    def set_needed(self, *, is_needed: bool) -> None:
        self.dispatcher.claim.is_defended = is_needed
