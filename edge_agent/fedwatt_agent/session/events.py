"""What the session logic is told: messages from the coordinator, and reports from its driver."""

from dataclasses import dataclass

from fedwatt_wire import messages
from fedwatt_wire.messages import Assign, Blob, Call, Census, Decline, Noted, Probe, Receipt, Release, Usage
from fedwatt_wire.privacy import Ticket


@dataclass(frozen=True)
class Online:
    """The connection to the broker is up, for the first time or again."""


@dataclass(frozen=True)
class Tick:
    """Time has passed. The driver sends one at `SessionLogic.wake_s` at the latest."""


@dataclass(frozen=True)
class Availability:
    """Whether the device may train. `idle` says why not, such as "on battery", and is empty if it may.

    Under a green schedule, `day` names the planned day for which the device has a training window, and `is_in_window`
    says whether that window is open now. `is_metered` says that the device is on a metered network, which its owner
    does not want it to use. `declines` has the runs that it has ruled out. All the fields go into `Hello`.
    """

    idle: str = ""
    day: str | None = None
    is_in_window: bool = False
    is_metered: bool = False
    declines: tuple[Decline, ...] = ()

    def obstacle_to(self, assign: Assign) -> str:
        """Return why the device cannot take part in this session now, or "" if it can."""
        if not assign.uses_data:
            return "on a metered network" if self.is_metered else ""
        return self.idle


@dataclass(frozen=True)
class HasModels:
    """The `tags` of the final models that the device keeps, the oldest first. They go into `Hello`."""

    tags: tuple[str, ...]


@dataclass(frozen=True)
class Metered:
    """The driver's latest counters for the current session. The times of the phases are filled in by the logic."""

    usage: Usage


@dataclass(frozen=True)
class Downloaded:
    """Every file that the session needs is in the cache."""


@dataclass(frozen=True)
class Trained:
    """Training is over and the delta is stored. The device has `rows` training rows.

    `score` is how the received weights did on its held-out rows, before training. `personal` is for a delivery, and
    `ticket` for a masked delta.
    """

    delta: Blob
    rows: int = 0
    score: messages.Score | None = None
    personal: messages.PersonalScores | None = None
    ticket: Ticket | None = None


@dataclass(frozen=True)
class Faulted:
    """The session cannot go on. `detail` goes to the coordinator, so it must say nothing about the data."""

    detail: str


@dataclass(frozen=True)
class Stopping:
    """The agent is shutting down."""


DriverEvent = Online | Tick | Availability | HasModels | Metered | Downloaded | Trained | Faulted | Stopping
CoordinatorEvent = Call | Noted | Census | Probe | Assign | Release | Receipt
Event = DriverEvent | CoordinatorEvent
