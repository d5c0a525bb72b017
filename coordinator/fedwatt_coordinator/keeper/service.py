"""Runs a keeper on MQTT: it downloads each request of the coordinator, and offers its reply for download.

A service's tasks share the keeper's topics, and may ask at the same time. Every message names a request or a reply by
its hash, so each request is an exchange of its own, with its own files.
"""

import logging
import shutil
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fedwatt_coordinator.keeper.folder import KeeperFolder
from fedwatt_coordinator.keeper.rules import Keeper, RefusedError
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.files import blob_of, lock_folder
from fedwatt_wire.inbox import Connected
from fedwatt_wire.keepers import MAX_REQUEST_BYTES, Query, Request, Response
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Blob, Chunk, Device, Want
from fedwatt_wire.schema import SchemaError, as_text, from_json
from fedwatt_wire.topics import Topics
from fedwatt_wire.transfer import Inbound, Outbound

log = logging.getLogger(__name__)

BUSY_POLL_S, IDLE_POLL_S = 0.5, 3600.0  # the longest wait for a message, during an exchange and otherwise
MAX_EXCHANGES = 64  # at once; a further request is taken up when it is repeated
FORGET_AFTER_S = 60.0  # without a query, which the coordinator repeats until it has the whole reply


@dataclass
class _Exchange:
    """One request: its download, when it was last queried, and then its `run` and its `answer`."""

    inbound: Inbound
    queried_s: float
    run: str | None = None
    answer: Response | None = None

    @property
    def reply_path(self) -> Path:
        return self.inbound.path.with_suffix(".reply")


class KeeperService:
    """Serves `keeper` from its `folder`. `device` describes this machine, so that its work can be priced."""

    def __init__(self, keeper: Keeper, folder: KeeperFolder, device: Device, broker: Broker, topics: Topics) -> None:
        self._keeper, self._folder, self._device, self._broker = keeper, folder, device, broker
        self._link = Link(broker, topics, f"{topics.fleet}.{keeper.name}", keeper.name)
        self._scratch = folder.path / "scratch"
        self._exchanges: dict[str, _Exchange] = {}  # by the request's hash
        self._outbound = Outbound()  # each exchange is one of its peers

    def stop(self) -> None:
        """Make `run` return. Safe from any thread and from a signal handler."""
        self._link.stop()

    def run(self) -> None:
        """Connect, and answer the coordinator until `stop` is called."""
        taken = "another keeper is using this folder; stop it, or give each its own --state"
        with lock_folder(self._folder.path, taken), closing(self._link):
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._scratch.mkdir()
            if self._broker.is_enrolled:  # a fleet's broker may run only while a task is served
                self._link.open_or_wait()
            else:
                self._link.open()
            tidied_s = -IDLE_POLL_S
            while not self._link.is_stopped:
                if time.monotonic() >= tidied_s + IDLE_POLL_S:
                    tidied_s = time.monotonic()
                    self._folder.erase_old_buffers()
                for event in self._link.poll(BUSY_POLL_S if self._exchanges else IDLE_POLL_S):
                    self._receive(event)
                self._advance()

    def _receive(self, event: Connected | Received) -> None:
        match event:
            case Connected():
                log.info("the keeper %s is connected to %s", self._keeper.address, self._broker)
            case Received(message=Query(request)) if request.size_bytes <= MAX_REQUEST_BYTES:
                self._on_query(request)
            case Received(message=Chunk() as chunk) if exchange := self._exchanges.get(chunk.sha256):
                exchange.inbound.accept(chunk, time.monotonic())
            case Received(message=Want() as want):
                for key, exchange in self._exchanges.items():
                    if exchange.answer and exchange.answer.reply.sha256 == want.sha256:
                        self._outbound.add(key, want, exchange.answer.reply, exchange.reply_path)
                        break

    def _on_query(self, request: Blob) -> None:
        """Start to download a new request. For a known one, repeat the answer or hurry the download."""
        key, now_s = request.sha256, time.monotonic()
        if exchange := self._exchanges.get(key):
            exchange.queried_s = now_s
            exchange.inbound.hurry()
            if exchange.answer:
                self._link.send(self._keeper.name, exchange.answer)
        elif len(self._exchanges) < MAX_EXCHANGES:
            self._exchanges[key] = _Exchange(Inbound(request, self._scratch / f"{key}.request"), now_s)

    def _advance(self) -> None:
        """Move the transfers on, and answer each request that has come whole."""
        name = self._keeper.name
        for key, exchange in list(self._exchanges.items()):
            if time.monotonic() - exchange.queried_s > FORGET_AFTER_S:
                self._forget(key)
            elif want := exchange.inbound.want(time.monotonic()):
                self._link.send(name, want)
            elif exchange.inbound.is_complete and not exchange.answer:
                self._answer(key, exchange)
        while self._outbound and self._link.has_room():
            self._link.send(name, self._outbound.pop()[1])

    def _answer(self, key: str, exchange: _Exchange) -> None:
        """Answer a downloaded request. One that is damaged or refused is forgotten, so that a repeat starts afresh."""
        if exchange.inbound.is_intact():
            exchange.answer = self._work(exchange)
            self._link.send(self._keeper.name, exchange.answer)
        if exchange.answer is None or exchange.answer.refusal:
            self._forget(key)
            return
        # A run has one request at a time, and this one may have made its earlier answer untrue.
        for earlier in [k for k, other in self._exchanges.items() if other.run == exchange.run and k != key]:
            self._forget(earlier)

    def _forget(self, key: str) -> None:
        self._outbound.forget(key)
        if exchange := self._exchanges.pop(key, None):
            exchange.inbound.path.unlink()
            exchange.reply_path.unlink(missing_ok=True)

    def _work(self, exchange: _Exchange) -> Response:
        """Work on the downloaded request, write the reply's file, and return the message that announces it."""
        start_s, start_cpu_s, reply, refusal = time.monotonic(), time.process_time(), b"", ""
        try:
            request = from_json(exchange.inbound.path.read_bytes(), Request)
            exchange.run = request.run
            reply = self._folder.reply(self._keeper, request)
            if request.step == "release":
                log.info("run %s, version %d: released %d masks", request.run, request.version, len(request.entries))
        except (RefusedError, SchemaError) as error:
            refusal = as_text(str(error))
            log.warning("refused a request: %s", refusal)
        except (FedwattError, MemoryError) as error:  # these may name the keeper's own files
            refusal = "it cannot work on this run; the keeper's output says why"
            log.error("%s", str(error) or "the request needs more memory than is free")
        exchange.reply_path.write_bytes(reply)
        times_s = time.monotonic() - start_s, time.process_time() - start_cpu_s
        return Response(exchange.inbound.blob.sha256, blob_of(reply), self._device, *times_s, refusal)
