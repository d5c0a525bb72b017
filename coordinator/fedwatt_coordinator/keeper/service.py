"""Runs a keeper on MQTT: it downloads each request of the coordinator, and offers its reply for download."""

import logging
import time
from contextlib import closing

from fedwatt_coordinator.keeper.folder import KeeperFolder
from fedwatt_coordinator.keeper.rules import Keeper, RefusedError
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.connection import BrokerUnreachableError
from fedwatt_wire.files import blob_of, lock_folder
from fedwatt_wire.inbox import Connected
from fedwatt_wire.keepers import MAX_REQUEST_BYTES, Query, Request, Response
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Blob, Chunk, Device, Want
from fedwatt_wire.schema import SchemaError, as_text, from_json
from fedwatt_wire.topics import Topics
from fedwatt_wire.transfer import Inbound, Outbound

log = logging.getLogger(__name__)

BUSY_POLL_S, IDLE_POLL_S = 0.5, 3600.0  # the longest wait for a message, during a transfer and otherwise


class KeeperService:
    """Serves `keeper` from its `folder`. `device` describes this machine, so that its work can be priced."""

    def __init__(self, keeper: Keeper, folder: KeeperFolder, device: Device, broker: Broker, topics: Topics) -> None:
        self._keeper, self._folder, self._device, self._broker = keeper, folder, device, broker
        self._link = Link(broker, topics, f"{topics.fleet}.{keeper.name}", keeper.name)
        self._request_path, self._reply_path = folder.path / "request.json", folder.path / "reply.bin"
        self._inbound: Inbound | None = None
        self._answer: Response | None = None  # to the last request
        self._outbound = Outbound()

    def stop(self) -> None:
        """Make `run` return. Safe from any thread and from a signal handler."""
        self._link.stop()

    def run(self) -> None:
        """Connect, and answer the coordinator until `stop` is called."""
        taken = "another keeper is using this folder; stop it, or give each its own --state"
        with lock_folder(self._folder.path, taken), closing(self._link):
            self._connect()
            tidied_s = -IDLE_POLL_S
            while not self._link.is_stopped:
                if time.monotonic() >= tidied_s + IDLE_POLL_S:
                    tidied_s = time.monotonic()
                    self._folder.erase_old_buffers()
                for event in self._link.poll(BUSY_POLL_S if self._inbound or self._outbound else IDLE_POLL_S):
                    self._receive(event)
                self._advance()

    def _connect(self) -> None:
        """Connect. An enrolled keeper waits for its broker, which may run only while a task is served."""
        try:
            self._link.open()
        except BrokerUnreachableError:
            if not self._broker.is_enrolled:
                raise
            log.warning("cannot reach the broker %s; waiting for it", self._broker)
            self._link.keep_trying()

    def _receive(self, event: Connected | Received) -> None:
        name, answer = self._keeper.name, self._answer
        match event:
            case Connected():
                log.info("the keeper %s is connected to %s", self._keeper.address, self._broker)
            case Received(message=Query(request)) if answer and answer.request == request.sha256 and not answer.refusal:
                self._link.send(name, answer)
            case Received(message=Query(request)) if self._inbound and self._inbound.blob == request:
                self._inbound.hurry()
            case Received(message=Query(request)) if request.size_bytes <= MAX_REQUEST_BYTES:
                self._inbound, self._answer = Inbound(request, self._request_path), None
                self._outbound.forget(name)
            case Received(message=Chunk() as chunk) if self._inbound:
                self._inbound.accept(chunk, time.monotonic())
            case Received(message=Want() as want) if answer and want.sha256 == answer.reply.sha256:
                self._outbound.add(name, want, answer.reply, self._reply_path)

    def _advance(self) -> None:
        """Move the transfers on, and answer a request that has come whole. A damaged one is asked for again."""
        name, inbound = self._keeper.name, self._inbound
        if inbound and inbound.is_complete:
            self._inbound = None
            if inbound.is_intact():
                self._answer = self._work(inbound.blob)
                self._link.send(name, self._answer)
        elif inbound and (want := inbound.want(time.monotonic())):
            self._link.send(name, want)
        while self._outbound and self._link.has_room():
            self._link.send(name, self._outbound.pop()[1])

    def _work(self, blob: Blob) -> Response:
        """Work on the downloaded request, write the reply's file, and return the message that announces it."""
        start_s, start_cpu_s, reply, refusal = time.monotonic(), time.process_time(), b"", ""
        try:
            request = from_json(self._request_path.read_bytes(), Request)
            reply = self._folder.reply(self._keeper, request)
            if request.step == "release":
                log.info("run %s, version %d: released %d masks", request.run, request.version, len(request.entries))
        except (RefusedError, SchemaError) as error:
            refusal = as_text(str(error))
            log.warning("refused a request: %s", refusal)
        except (FedwattError, MemoryError) as error:  # these may name the keeper's own files
            refusal = "it cannot work on this run; the keeper's output says why"
            log.error("%s", str(error) or "the request needs more memory than is free")
        self._reply_path.write_bytes(reply)
        times_s = time.monotonic() - start_s, time.process_time() - start_cpu_s
        return Response(blob.sha256, blob_of(reply), self._device, *times_s, refusal)
