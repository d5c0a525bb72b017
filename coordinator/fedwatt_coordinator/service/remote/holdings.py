"""The updates that aggregators hold for a run, and how the run gets their sums."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from fedwatt_coordinator.aggregation.sums import InvalidSumError, Sum, SumRequest, read_total, sum_bytes
from fedwatt_coordinator.aggregation.uploads import LostError
from fedwatt_coordinator.run.offload import AbandonedError
from fedwatt_coordinator.service.remote.exchange import Exchange
from fedwatt_coordinator.service.remote.pool import Peer, Pool
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_wire.aggregators import Addend, Job, Result
from fedwatt_wire.files import blob_of
from fedwatt_wire.messages import Blob
from fedwatt_wire.schema import to_json

T = TypeVar("T")
# Work that yields whenever it must wait for messages. The message thread resumes it after each batch of them.
Steps = Generator[None, None, T]

RETURN_WITHIN_S = 15.0  # for how long a version waits for an aggregator that is gone to come back with its updates
MAX_STALL_S = 60.0  # without a chunk of a file from an aggregator
MAX_ATTEMPTS = 3  # at one sum, which an aggregator's restart makes necessary


@dataclass(frozen=True)
class Holding:
    """An update that `peer` holds under this `number`."""

    peer: Peer
    number: int
    delta: Blob


class _ForgottenError(Exception):
    """An aggregator has forgotten its job, but may still have its updates."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer


class Holdings:
    """The `Aggregators` of a served run.

    The thread for slow work calls `total` and `fetch`, which block. All state belongs to the thread that handles
    messages, so each call hands its `Steps` to that thread, and `wake` makes it call `advance`.
    """

    def __init__(
        self, run: ServedRun, pool: Pool, exchange: Exchange, now_s: Callable[[], float], wake: Callable[[], None]
    ) -> None:
        self._run, self._pool, self._exchange, self._now_s, self._wake = run, pool, exchange, now_s, wake
        self.held: dict[str, Holding] = {}  # by session
        self._jobs: dict[int, Peer] = {}
        self._results: dict[int, Result | None] = {}  # None if the job was forgotten
        self._call: tuple[Steps[Any], Future[Any]] | None = None
        self._is_closed = False

    def total(self, request: SumRequest) -> Sum:
        data, draft = to_json(request).encode(), self._run.folder.scratch / "sum.request"
        draft.write_bytes(data)
        peer, path = self._wait_for(self._total(request, blob_of(data), draft))
        try:
            return read_total(request, self._run.split.shared, path)
        except InvalidSumError as error:
            return self._wait_for(self._rejecting(peer, str(error), request.sessions))

    def fetch(self, session: str) -> None:
        self._wait_for(self._fetch(session))

    def free(self, session: str) -> None:
        """Have a session's update deleted, if there is one."""
        if holding := self.held.pop(session, None):
            holding.peer.drop(holding.number)
        self._run.folder.spool(session).unlink(missing_ok=True)

    def on_result(self, peer: Peer, result: Result) -> None:
        if self._jobs.get(result.number) is peer:
            peer.answered(result.number)
            self._results[result.number] = result

    def on_unknown(self, peer: Peer, numbers: set[int]) -> None:
        """Note that an aggregator has nothing under these numbers."""
        for session in [name for name, each in self.held.items() if each.peer is peer and each.number in numbers]:
            self.free(session)
        self._results |= {number: None for number in numbers if self._jobs.get(number) is peer}

    def advance(self) -> None:
        """Take the slow thread's call as far as it goes, and hand that thread the outcome if there is one."""
        if (call := self._call) is None:
            return
        try:
            next(call[0])
        except StopIteration as end:
            self._call = None
            call[1].set_result(end.value)
        except LostError as error:
            self._call = None
            call[1].set_exception(error)

    def close(self) -> None:
        """End a call that still waits, as the run has been stopped."""
        self._is_closed = True
        if call := self._call:
            self._call = None
            call[1].set_exception(AbandonedError())

    def _wait_for(self, steps: Steps[T]) -> T:
        future: Future[T] = Future()
        self._call = steps, future
        if self._is_closed:
            raise AbandonedError
        self._wake()
        return future.result()

    def _total(self, request: SumRequest, blob: Blob, draft: Path) -> Steps[tuple[Peer, Path]]:
        """Return the file with the request's total, and the aggregator that made it."""
        self._exchange.retain(())
        self._exchange.clear_shared()
        self._exchange.add(blob, draft)
        for _ in range(MAX_ATTEMPTS):
            try:
                return (yield from self._attempt(request, blob))
            except _ForgottenError as error:
                forgetful = error.peer
            finally:
                for number, peer in self._jobs.items():
                    peer.drop(number)
                self._jobs, self._results = {}, {}
        self._lose(forgetful, "it keeps forgetting its job", request.sessions)

    def _attempt(self, request: SumRequest, blob: Blob) -> Steps[tuple[Peer, Path]]:
        """Get a partial sum from each holder but the one with the most updates, and then the total from that one."""
        sessions, manifest = request.sessions, self._run.split.shared
        self._check(sessions)
        updates = Counter(self.held[session].peer for session in sessions)
        *others, last = sorted(updates, key=updates.__getitem__)
        jobs = {peer: self._ask(peer, blob, updates[peer]) for peer in others}
        addends, partial_bytes = [], sum_bytes(request, manifest, is_partial=True)
        for peer, number in jobs.items():
            addends.append(Addend(peer.address, (yield from self._answer(number, partial_bytes, sessions))))
        number = self._ask(last, blob, updates[last], tuple(addends))
        total = yield from self._answer(number, sum_bytes(request, manifest, is_partial=False), sessions)
        return last, (yield from self._download(last, total, sessions))

    def _ask(self, peer: Peer, request: Blob, updates: int, addends: tuple[Addend, ...] | None = None) -> int:
        """Give an aggregator the job of a partial sum or, with `addends`, of the total. Return the job's number."""
        job = Job(next(self._pool.numbers), request, updates, addends is not None, addends or ())
        self._jobs[job.number] = peer
        peer.ask(job)
        return job.number

    def _answer(self, number: int, size_bytes: int, sessions: list[str]) -> Steps[Blob]:
        """Wait for a job's answer. Its sum is up to twice an update's size, so it gets twice a session's time."""
        peer, started_s = self._jobs[number], self._now_s()
        while (result := self._results.get(number)) is None:
            if self._waited_s(started_s) > 2 * self._run.task.server.session_timeout_s + MAX_STALL_S:
                self._lose(peer, "its sum took too long", sessions)
            yield from self._pause(sessions)
        if result.answer is None or result.answer.size_bytes != size_bytes:
            culprit = next((each for each in self._jobs.values() if each.address == result.culprit), peer)
            self._lose(culprit, result.fault or "its sum has the wrong size", sessions)
        return result.answer

    def _fetch(self, session: str) -> Steps[None]:
        self._check([session])
        holding = self.held[session]
        try:
            path = yield from self._download(holding.peer, holding.delta, [session])
            path.rename(self._run.folder.spool(session))
        finally:
            self._exchange.retain(())

    def _download(self, peer: Peer, blob: Blob, sessions: list[str]) -> Steps[Path]:
        started_s = self._now_s()
        while (file := self._exchange.fetch(blob, peer.address)) is None:
            if self._waited_s(max(started_s, self._exchange.moved_s)) > MAX_STALL_S:
                self._lose(peer, "it does not send the file that it has announced", sessions)
            yield from self._pause(sessions)
        return file.path

    def _rejecting(self, peer: Peer, fault: str, sessions: list[str]) -> Steps[Sum]:
        """Give up an aggregator's updates, as `_lose` does, but on the message thread."""
        yield from ()  # makes this a generator
        self._lose(peer, fault, sessions)

    def _pause(self, sessions: list[str]) -> Steps[None]:
        """Wait for more messages. Then raise if an update or a job has been lost meanwhile."""
        yield
        self._check(sessions)
        for number, result in self._results.items():
            if result is None:
                raise _ForgottenError(self._jobs[number])

    def _check(self, sessions: Iterable[str]) -> None:
        """Raise `LostError` for those of the sessions whose updates are no longer held, or whose holders stay away."""
        peers = self._pool.peers.values()
        dead = [peer for peer in peers if peer.gone_s is not None and self._waited_s(peer.gone_s) > RETURN_WITHIN_S]
        if lost := [session for session in sessions if session not in self.held or self.held[session].peer in dead]:
            raise LostError(lost)

    def _lose(self, peer: Peer, fault: str, sessions: list[str]) -> NoReturn:
        """Give up the updates that an aggregator holds, after a fault of its own."""
        self._pool.blame(peer, fault, self._now_s())
        raise LostError(
            [session for session in sessions if session not in self.held or self.held[session].peer is peer]
        )

    def _waited_s(self, since_s: float) -> float:
        return self._now_s() - max(since_s, self._pool.deaf_s)
