"""Puts the coordinator's requests to the mask keepers over MQTT, and enters their work in the ledger."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.run.protection import Protection
from fedwatt_coordinator.service.estimates import ObservedUsage, is_impossible
from fedwatt_coordinator.service.progress import QUIET_S
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.store.session_kinds import KEEPER_MARK
from fedwatt_privacy.fixed_point import WORD
from fedwatt_wire import FedwattError
from fedwatt_wire.envelope import Message
from fedwatt_wire.files import blob_of
from fedwatt_wire.keepers import MAX_REQUEST_BYTES, Query, Request, Response
from fedwatt_wire.messages import Chunk, Want
from fedwatt_wire.privacy import keeper_name
from fedwatt_wire.schema import to_json
from fedwatt_wire.transfer import Inbound, Outbound

ASK_EVERY_S = 2.0
WaitUntil = Callable[[Callable[[], bool]], None]  # handles messages until a condition holds, or raises `AbandonedError`


@dataclass
class _Call:
    """One request to one keeper. `reply` is the download of what its `answer` announced."""

    seen: ObservedUsage
    answer: Response | None = None
    reply: Inbound | None = None
    is_done: bool = False


class RemoteKeepers:
    """The keepers of a served run. `instance` is the coordinator's name."""

    def __init__(
        self, run: ServedRun, protection: Protection, instance: str, now_s: Callable[[], float], wait_until: WaitUntil
    ) -> None:
        self._run, self._instance, self._now_s, self._wait_until = run, instance, now_s, wait_until
        self._protection, self.names = protection, list(map(keeper_name, protection.settings.keepers))
        self._calls: dict[str, _Call] = {}
        self._path, self._blob = run.folder.scratch / "keepers.request", blob_of(b"")
        self._reply_bytes = range(0)  # the sizes that a reply to the open request may have
        self._outbound, self._numbers = Outbound(), count(1)
        self._started_s = self._repeat_s = 0.0

    @property
    def silent(self) -> list[str]:
        """The keepers that owe a reply, and have made no progress with it for a while."""
        now_s = self._now_s()
        return [name for name, call in self._calls.items() if not call.is_done and now_s - call.seen.moved_s > QUIET_S]

    def ask(self, request: Request) -> Iterator[bytes]:
        """Wait for every keeper's reply to a request, and return them. Raise `FedwattError` if one refuses."""
        data, words_bytes = to_json(request).encode(), request.words * WORD.itemsize
        self._path.write_bytes(data)
        self._blob, self._started_s, self._repeat_s = blob_of(data), self._now_s(), 0.0
        self._reply_bytes = (
            range(words_bytes, words_bytes + 1) if request.step == "release" else range(MAX_REQUEST_BYTES)
        )
        calls = self._calls = {name: _Call(ObservedUsage(self._started_s)) for name in self.names}
        try:
            self._wait_until(lambda: all(call.is_done for call in calls.values()))
        finally:
            self._calls, self._outbound = {}, Outbound()
        for name, call in calls.items():
            if call.answer and call.answer.refusal:
                raise FedwattError(f"the keeper {name} refuses version {request.version}: {call.answer.refusal}")
        return (call.reply.path.read_bytes() for call in calls.values() if call.reply)

    def receive(self, name: str, message: Message) -> None:
        """Handle a message from the keeper called `name`. One with another hash is for another task."""
        call, now_s = self._calls.get(name), self._now_s()
        if call is None or call.is_done:
            return
        match message:
            case Want() if message.sha256 == self._blob.sha256:
                self._outbound.add(name, message, self._blob, self._path)
            case Response() if message.request == self._blob.sha256:
                self._on_answer(name, call, message)
            case Chunk() if call.reply and message.sha256 == call.reply.blob.sha256:
                call.seen.saw_upload(len(message.data), now_s)
                call.reply.accept(message, now_s)
        if call.reply and call.reply.is_complete and not call.reply.is_intact():
            call.reply = None  # the next answer starts the download again
        elif call.answer and (call.answer.refusal or (call.reply and call.reply.is_complete)):
            call.is_done = True
            self._record(name, call, call.answer)

    def messages(self, has_room: Callable[[], bool]) -> Iterator[tuple[str, Message]]:
        """Yield what is due to be sent, each with the name of its keeper."""
        now_s, waiting = self._now_s(), {name: call for name, call in self._calls.items() if not call.is_done}
        if waiting and now_s >= self._repeat_s:
            self._repeat_s = now_s + ASK_EVERY_S
            yield from ((name, Query(self._blob)) for name in waiting)
        for name, call in waiting.items():
            if call.reply and (want := call.reply.want(now_s)):
                yield name, want
        while self._outbound and has_room():
            name, chunk = self._outbound.pop()
            self._calls[name].seen.saw_download(len(chunk.data), now_s)
            yield name, chunk

    def _on_answer(self, name: str, call: _Call, answer: Response) -> None:
        if not answer.refusal and answer.reply.size_bytes not in self._reply_bytes:
            answer = replace(answer, refusal="its reply has the wrong size")
        if call.reply and call.reply.blob == answer.reply:
            call.reply.hurry()
        elif not answer.refusal:
            call.reply = Inbound(answer.reply, self._run.folder.scratch / f"{name}.reply")
            call.seen.moved_s = self._now_s()  # its work is no part of the transfer
        call.answer = answer

    def _record(self, name: str, call: _Call, answer: Response) -> None:
        """Enter a keeper's work in the ledger, with the transfers as they were seen here."""
        transfers = call.seen.transfers()
        usage = replace(transfers, compute_s=answer.compute_s, cpu_s=answer.cpu_s)
        if is_impossible(usage, self._now_s() - self._started_s, self._blob.size_bytes + answer.reply.size_bytes):
            usage = transfers
        run, session = self._run, f"{self._instance}{KEEPER_MARK}{next(self._numbers)}"
        lease = Lease(session, name, run.latest.version, 0, self._started_s, self._now_s())
        self._protection.add_keeper_session(lease, time.time(), answer.device, usage, answer.refusal)
