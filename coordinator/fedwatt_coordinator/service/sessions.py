"""The open sessions of a run. `LocalSessions` moves their files itself, and `remote` leaves that to aggregators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fedwatt_coordinator.aggregation.checks import RejectedError
from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.algorithms.records import Norms
from fedwatt_coordinator.engine.events import Failed, Lease
from fedwatt_coordinator.service.estimates import ObservedUsage
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.transfers import Transfers, check_upload
from fedwatt_wire.envelope import Message
from fedwatt_wire.frozen import Location
from fedwatt_wire.messages import Assign, Blob, Chunk, Device, Usage, Want


@dataclass
class Session:
    """A session that is under way on a real device.

    Attributes:
        assign: The message that tells the device to start, kept in case it must be sent again.
        files: The files and frozen tensors that the device may download, by SHA-256 hash.
        seen: What has been observed of the session's transfers and timing.
        update: The update, once the device has offered it.
        estimate: The usage that the ledger was last given for it.
        is_served: Whether the device's requests for files would be heard. Until then it is sent no assignment.
    """

    lease: Lease
    assign: Assign
    device: Device
    files: dict[str, Location]
    seen: ObservedUsage
    update: Update | None = None
    is_served: bool = True
    estimate: Usage | None = None

    def assignment(self, now_s: float) -> Assign | None:
        """Return the assignment with what is left of its lease, if anything is. That of a delivery starts afresh."""
        if self.assign.final:
            return self.assign
        return replace(self.assign, lease_s=self.lease.deadline_s - now_s) if now_s < self.lease.deadline_s else None


@dataclass(frozen=True)
class Arrival:
    """A session's upload is whole. It has these `norms` unless it is masked, or else has earned a `rejection`."""

    session: Session
    norms: Norms | None = None
    rejection: str = ""


class Sessions(ABC):
    """The open sessions by device, as a device has at most one."""

    def __init__(self) -> None:
        self._open: dict[str, Session] = {}
        self._fetched: dict[str, Blob] = {}  # the weights that each device last downloaded in full

    def __iter__(self) -> Iterator[Session]:
        return iter(self._open.values())

    @property
    def room(self) -> int | None:
        """How many more sessions could be served now, or None if there is no limit."""
        return None

    @property
    def hold(self) -> str:
        """A sentence on why no session can be served at all, or ""."""
        return ""

    @property
    def awaits_costs(self) -> bool:
        """Whether, after `finish`, some cost of moving the files has yet to be reported."""
        return False

    def get(self, device: str, name: str | None = None) -> Session | None:
        """Return the device's open session. Given a session's `name`, return it only if it has that name."""
        session = self._open.get(device)
        return session if session and name in (None, session.lease.session) else None

    def add(self, session: Session) -> None:
        """Open a session. If it is not `is_served` at once, `messages` will yield its assignment."""
        session.seen.has_weights = self._fetched.get(session.lease.device) == session.assign.weights
        self._open[session.lease.device] = session

    def remove(self, lease: Lease) -> Session | None:
        """Close the lease's session and drop its transfers. Return the session, or None if it was not open."""
        session = self._open.pop(lease.device, None)
        if session and session.seen.has_weights:
            self._fetched[lease.device] = session.assign.weights
        return session

    @abstractmethod
    def begin_upload(self, session: Session, delta: Blob) -> None:
        """Start to fetch an offered update."""

    @abstractmethod
    def hurry(self, device: str) -> None:
        """Ask again at once for a stalled upload, as its device has just been heard from."""

    @abstractmethod
    def free(self, session: str) -> None:
        """Give up a session's upload, once its version is made or it has been discarded."""

    @abstractmethod
    def receive(self, sender: str, message: Message) -> Iterator[Arrival]:
        """Handle a message that concerns transfers, and yield the uploads that it completes."""

    @abstractmethod
    def messages(self) -> Iterator[tuple[str, Message]]:
        """Yield what is due to be sent, each with its receiver."""

    def excuses(self) -> list[Failed]:
        """Return events that end the sessions which are about to time out through no fault of their devices."""
        return []

    def finish(self) -> None:  # noqa: B027
        """Note that no more sessions will be opened."""

    def close(self) -> None:  # noqa: B027
        """Enter the last costs of moving the files, and end any wait for them."""


class LocalSessions(Sessions):
    """Moves the files on the coordinator's own connection, whenever that `has_room`."""

    def __init__(self, run: ServedRun, has_room: Callable[[], bool], now_s: Callable[[], float]) -> None:
        super().__init__()
        self._run, self._has_room, self._now_s, self._transfers = run, has_room, now_s, Transfers()

    def add(self, session: Session) -> None:
        super().add(session)
        self._transfers.open(session.lease.device, session.seen, session.assign.weights)

    def remove(self, lease: Lease) -> Session | None:
        self._transfers.close(lease.device)
        return super().remove(lease)

    def begin_upload(self, session: Session, delta: Blob) -> None:
        self._transfers.begin_upload(session.lease.device, delta, self._run.folder.claim_spool(session.lease.session))

    def hurry(self, device: str) -> None:
        self._transfers.hurry(device)

    def free(self, session: str) -> None:
        self._run.folder.free_spool(session)

    def receive(self, sender: str, message: Message) -> Iterator[Arrival]:
        run, session = self._run, self.get(sender)
        match message:
            case Want() if session and message.sha256 in session.files:
                session_bytes = sum(file.blob.size_bytes for file in session.files.values())
                self._transfers.serve(sender, message, session.files[message.sha256], session_bytes)
            case Chunk() if session and (upload := self._transfers.receive(sender, message, self._now_s())):
                try:
                    norms = check_upload(upload, run.split.shared, run.task.compression.upload, is_masked=run.is_masked)
                except RejectedError as error:
                    yield Arrival(session, rejection=str(error))
                else:
                    yield Arrival(session, norms)

    def messages(self) -> Iterator[tuple[str, Message]]:
        return self._transfers.messages(self._has_room, self._now_s())
