"""What the session logic asks its driver to do."""

from dataclasses import dataclass

from fedwatt_wire.envelope import Message
from fedwatt_wire.messages import Assign, Log


@dataclass(frozen=True)
class Send:
    """Publish a message to the coordinator."""

    message: Message


@dataclass(frozen=True)
class Download:
    """Fetch the session's files, then report `Downloaded` or `Faulted`."""

    assign: Assign


@dataclass(frozen=True)
class Train:
    """Run the session's training, then report `Trained` or `Faulted`."""

    assign: Assign


@dataclass(frozen=True)
class Halt:
    """The session has ended: stop its transfers and its training. `log` tells the driver its outcome and usage."""

    log: Log


@dataclass(frozen=True)
class Record:
    """Store a log durably, replacing any earlier one of its session."""

    log: Log


@dataclass(frozen=True)
class Forget:
    """Delete a session's stored log, because the coordinator has it."""

    session: str


Action = Send | Download | Train | Halt | Record | Forget
