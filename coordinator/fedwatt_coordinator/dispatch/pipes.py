"""Connects a task's own process to the dispatcher in the service's process.

The task has a `PipePort`, and the service a `TaskPipe`, at the two ends of a `multiprocessing.Pipe`. Each side sends
lists of objects through a `Channel`. The service never waits for a task.
"""

import logging
import math
import select
import socket
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from fedwatt_coordinator.dispatch.channel import Channel
from fedwatt_coordinator.dispatch.dispatcher import Dispatcher
from fedwatt_coordinator.dispatch.interning import interned
from fedwatt_coordinator.dispatch.notices import Interest, Notice
from fedwatt_coordinator.dispatch.ports import LinkStatus
from fedwatt_wire.envelope import Message
from fedwatt_wire.link import Received
from fedwatt_wire.messages import Chunk, Hello

log = logging.getLogger(__name__)

MAX_UNSENT_CHUNKS = 32  # of one task, that wait in the service for room on the connection
MAX_BACKLOG_BYTES = 2**29  # of notices that a task has not read; beyond that it counts as stuck
STATUS_EVERY_S, MAX_WAIT_S = 1.0, 3600.0
ALIVE_EVERY_S = 4.0  # a task with nothing to send then sends an empty list, which shows that it has not hung


@dataclass(frozen=True)  # without slots, which would make it several times slower to pickle
class _Send:
    device: str
    message: Message


@dataclass(frozen=True, slots=True)
class _Reserve:
    sessions: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class _PassOn:
    device: str


@dataclass(frozen=True, slots=True)
class _Keep:
    device: str


@dataclass(frozen=True, slots=True)
class _ObjectTo:
    device: str
    reason: str


@dataclass(frozen=True, slots=True)
class _CpuShare:
    cpu_s: float


@dataclass(frozen=True, slots=True)
class _Reserved:
    """The answer to `_Reserve`."""

    devices: set[str]


@dataclass(frozen=True, slots=True)
class _ChunksSent:
    count: int


_Request = Interest | _Send | _Reserve | _PassOn | _Keep | _ObjectTo
_Answer = Notice | LinkStatus | _Reserved | _ChunksSent | _CpuShare


class PipePort:
    """The `FleetPort` of a task in its own process. It stops when the service closes the pipe, or dies."""

    def __init__(self, pipe: Connection, *, has_aggregators: bool = False) -> None:
        self._channel, self.has_aggregators = Channel(pipe), has_aggregators
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._requests: list[_Request] = []
        self._notices: list[Notice] = []
        self._reserved: set[str] | None = None
        self._unsent_chunks, self._written_s = 0, 0.0
        self.service_cpu_s = 0.0
        self.status, self.stopped_s = LinkStatus("", False, time.monotonic(), 0), math.inf

    def open(self) -> None:
        """Do nothing, as the service has the connection."""

    def attach(self, task: Interest) -> None:
        self._requests.append(task)

    def poll(self, timeout_s: float) -> list[Notice]:
        self.flush()
        self._wait(0 if self._notices else timeout_s, is_wakeable=True)
        notices, self._notices = self._notices, []
        return notices

    def send(self, device: str, message: Message) -> None:
        self._requests.append(_Send(device, message))
        if isinstance(message, Chunk):
            self._unsent_chunks += 1

    def flush(self) -> None:
        requests, self._requests = self._requests, []
        if requests or time.monotonic() > self._written_s + ALIVE_EVERY_S:
            self._written_s = time.monotonic()
            self._channel.put(requests)
            self._channel.write()
            while self._channel.unwritten_bytes and not self._channel.is_broken:
                self._wait()

    def has_room(self) -> bool:
        return self._unsent_chunks < MAX_UNSENT_CHUNKS

    def reserve(self, sessions: Mapping[str, str]) -> set[str]:
        self._requests.append(_Reserve(sessions))
        self._reserved = None
        self.flush()
        while self._reserved is None and not self._channel.is_broken:
            self._wait()
        return self._reserved or set()

    def pass_on(self, device: str) -> None:
        self._requests.append(_PassOn(device))

    def keep(self, device: str) -> None:
        self._requests.append(_Keep(device))

    def object_to(self, device: str, reason: str) -> None:
        self._requests.append(_ObjectTo(device, reason))

    def set_needed(self, *, is_needed: bool) -> None:
        """Do nothing, as the service keeps the fleet."""

    def wake(self) -> None:
        with suppress(OSError):
            self._wakeup_writer.send(b"!")

    def stop(self) -> None:
        self.stopped_s = min(self.stopped_s, time.monotonic())
        self.wake()

    def close(self) -> None:
        self.flush()
        for end in self._channel, self._wakeup_reader, self._wakeup_writer:
            end.close()

    def _wait(self, timeout_s: float = MAX_WAIT_S, *, is_wakeable: bool = False) -> None:
        """Wait until the pipe can be read or written, and do that."""
        poller, channel = select.poll(), self._channel
        if is_wakeable:
            poller.register(self._wakeup_reader, select.POLLIN)
        if not channel.is_broken:
            poller.register(channel.descriptor, channel.events)
        ready = dict(poller.poll(1000 * min(max(timeout_s, 0), MAX_WAIT_S)))
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
        if channel.descriptor in ready:
            channel.write()
            for answers in channel.read():
                self._take_in(answers)
            if channel.is_broken:
                self.stop()

    def _take_in(self, answers: list[_Answer]) -> None:
        for answer in answers:
            match answer:
                case LinkStatus():
                    self.status = answer
                case _CpuShare(cpu_s):
                    self.service_cpu_s = cpu_s
                case _Reserved(devices):
                    self._reserved = devices
                case _ChunksSent(count):
                    self._unsent_chunks -= count
                case Received(device, Hello() as hello):
                    self._notices.append(Received(device, interned(hello)))
                case _:
                    self._notices.append(answer)


class TaskPipe:
    """The service's end of the pipe to one task. The service calls `pump` after each `Dispatcher.poll`.

    Attributes:
        task: What the task has attached with. It is None before that, and once the task has closed its end.
        silent_s: For how long the attached task has sent nothing, without any time in which the service stood still.
        is_faulty: Whether a request has raised an error, as for a message in which a user's part has put NaN.
    """

    def __init__(self, dispatcher: Dispatcher, pipe: Connection) -> None:
        self._dispatcher, self._channel = dispatcher, Channel(pipe)
        self._is_closed = False
        self.task: Interest | None = None
        self.is_faulty = False
        self.silent_s, self._pumped_s = 0.0, time.monotonic()
        self._chunks: deque[_Send] = deque()
        self._answers: list[_Answer] = []
        self._status, self._status_due_s = LinkStatus.of(dispatcher), 0.0
        self._attached_cpu_s = 0.0
        self._watch(self._channel.events)

    @property
    def is_stuck(self) -> bool:
        """Whether the task has left so much unread that the service should end its process."""
        return self._channel.unwritten_bytes > MAX_BACKLOG_BYTES

    @property
    def holds_devices(self) -> bool:
        return self.task is not None and self._dispatcher.has_reservations(self.task.run)

    def pump(self) -> None:
        """Carry out the task's requests, and send it what has come for it."""
        if self._is_closed:
            return
        self._count_silence()
        self._read()
        if self._channel.is_broken:
            self.close()
            return
        link, sent = self._dispatcher.link, 0
        while self._chunks and link.has_room():
            chunk = self._chunks.popleft()
            link.send(chunk.device, chunk.message)
            sent += 1
        if sent:
            self._answers.append(_ChunksSent(sent))
        status, told = LinkStatus.of(self._dispatcher), self._status
        is_changed = (status.is_online, status.is_gathering) != (told.is_online, told.is_gathering)
        if time.monotonic() >= self._status_due_s or is_changed:
            self._status, self._status_due_s = status, time.monotonic() + STATUS_EVERY_S
            self._answers += self._status, _CpuShare(self._dispatcher.cpu_share_s() - self._attached_cpu_s)
        if self._answers and self.task:
            self._channel.put(self._answers)
        self._answers.clear()
        self._channel.write()
        self._watch(self._channel.events)

    def close(self) -> None:
        """Detach the task, once its process has ended. Its last requests are carried out first."""
        if self._is_closed:
            return
        self._read()
        self._is_closed, task, self.task = True, self.task, None
        if task:
            self._dispatcher.detach(task.run)
        del self._dispatcher.link.watched[self._channel.descriptor]
        self._channel.close()

    def _read(self) -> None:
        try:
            for requests in self._channel.read():
                self.silent_s = 0.0
                for request in requests:
                    self._carry_out(request)
        except Exception:  # it must not end the service, and with it the other tasks
            log.exception("a request of the task %s has failed", self.task and self.task.name)
            self.is_faulty = True

    def _watch(self, events: int) -> None:
        """Have these events of the pipe end the dispatcher's wait for messages."""
        self._dispatcher.link.watched[self._channel.descriptor] = events

    def _count_silence(self) -> None:
        step_s, self._pumped_s = min(time.monotonic() - self._pumped_s, STATUS_EVERY_S), time.monotonic()
        self.silent_s = self.silent_s + step_s if self.task else 0.0

    def _tell(self, notice: Notice) -> None:
        # A notice that another task's request has caused must not wait for the next message.
        self._watch(select.POLLIN | select.POLLOUT)
        self._answers.append(notice)

    def _carry_out(self, request: _Request) -> None:
        dispatcher, run = self._dispatcher, self.task.run if self.task else None
        match request:
            case Interest():
                self.task, self._status_due_s = request, 0.0
                self._attached_cpu_s = dispatcher.cpu_share_s()
                dispatcher.attach(request, self._tell)
            case _ if run is None:
                pass
            case _Send(message=Chunk()):
                self._chunks.append(request)
            case _Send(device, message):
                dispatcher.send(run, device, message)
            case _Reserve(sessions):
                self._answers.append(_Reserved(dispatcher.reserve_all(run, sessions)))
            case _PassOn(device):
                dispatcher.pass_on(run, device)
            case _Keep(device):
                dispatcher.keep(run, device)
            case _ObjectTo(device, reason):
                dispatcher.object_to(run, device, reason)
