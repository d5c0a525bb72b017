"""Open sessions whose files aggregators move: where each is placed, and what has been reported of it."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from fedwatt_coordinator.dispatch.ports import FleetPort
from fedwatt_coordinator.engine.events import Failed, Lease
from fedwatt_coordinator.service.remote.costs import Costs
from fedwatt_coordinator.service.remote.exchange import LOCAL_FOLDER, Exchange, shared_folder
from fedwatt_coordinator.service.remote.holdings import Holding, Holdings
from fedwatt_coordinator.service.remote.pool import SILENCE_S, Peer, Pool
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.sessions import Arrival, Session, Sessions
from fedwatt_wire.aggregators import REPEAT_EVERY_S, Fetch, Layout, Muster, Order, Progress, Report, Status
from fedwatt_wire.envelope import Message
from fedwatt_wire.frozen import Location, locations
from fedwatt_wire.messages import Blob, Bye, Chunk
from fedwatt_wire.topics import AGGREGATORS

log = logging.getLogger(__name__)

CONFIRM_WITHIN_S = SILENCE_S  # or the session is placed elsewhere
MUSTER_S = 0.25  # for which no session starts, or the first aggregator to answer would get them all
DEADLINE_MARGIN_S = 0.1
NONE_ALIVE = "No aggregator is alive, so no session can start; start `fedwatt aggregator`, or see its output."
NONE_FREE = "No aggregator has room, so no session can start; add one, or raise --max-sessions."


@dataclass(eq=False)
class _Placement:
    """A session on one aggregator, with the `order` that was last sent and the `progress` that was last reported."""

    session: Session
    peer: Peer
    order: Order
    progress: Progress
    placed_s: float


class RemoteSessions(Sessions):
    """Leaves a run's transfers to aggregators. `instance` is the coordinator's name, and `now_s` the run's clock."""

    def __init__(self, run: ServedRun, port: FleetPort, instance: str, now_s: Callable[[], float]) -> None:
        super().__init__()
        self._run, self._port, self._instance, self._now_s = run, port, instance, now_s
        local = tuple(sorted(run.split.local))
        layout = Layout(run.manifest_download[0], run.task.compression.upload, local, run.is_masked)
        shared = shared_folder((run.service_dir or run.folder.path) / LOCAL_FOLDER, run.id)
        self._shared_weights: Blob | None = None
        self._pool, self._exchange = Pool(run.id, instance, layout), Exchange(run.id, run.folder.scratch, shared)
        self._holdings = run.aggregators = Holdings(run, self._pool, self._exchange, now_s, port.wake)
        self._costs = Costs(run, instance)
        self._bundle_files = locations(run.bundle.manifest, run.bundle.folder)
        self._placements: dict[str, _Placement] = {}  # by device
        self._by_number: dict[int, _Placement] = {}
        self._unplaced: dict[str, Session] = {}  # by device, as are the next two
        self._disrupted: dict[str, Session] = {}  # those that have lost time by an aggregator's fault
        self._confirmed: dict[str, Session] = {}  # those that are due their assignments, unless they end first
        self._outbox: list[tuple[str, Message]] = []
        self._mustered_s, self._warning = math.inf, ""
        self._check_s = 0.0
        self._owing: set[str] | None = None  # after `finish`, the aggregators that owe their last report

    @property
    def room(self) -> int:
        if self._now_s() < self._mustered_s + MUSTER_S:
            return 0
        return max(sum(peer.room for peer in self._pool.peers.values()) - len(self._unplaced), 0)

    @property
    def hold(self) -> str:
        if self._placements or self._now_s() < self._mustered_s + 2 * REPEAT_EVERY_S or self.room:
            return ""
        return NONE_FREE if self._pool.alive else NONE_ALIVE

    @property
    def awaits_costs(self) -> bool:
        return bool(self._owing)

    def add(self, session: Session) -> None:
        super().add(session)
        if (weights := session.assign.weights) != self._shared_weights:
            self._shared_weights = weights
            self._exchange.clear_shared()
            self._exchange.share(session.files[weights.sha256])
        session.is_served, self._unplaced[session.lease.device] = False, session

    def remove(self, lease: Lease) -> Session | None:
        if placement := self._placements.get(lease.device):
            self._lift(placement)
            placement.peer.drop(placement.order.number)
        for sessions in self._unplaced, self._disrupted, self._confirmed:
            sessions.pop(lease.device, None)
        return super().remove(lease)

    def begin_upload(self, session: Session, delta: Blob) -> None:
        if placement := self._placements.get(session.lease.device):
            placement.order = replace(placement.order, delta=delta)
            placement.peer.ask(placement.order)

    def hurry(self, device: str) -> None:
        """Do nothing, as an order for an upload is repeated until that is over, and hurries it each time."""

    def free(self, session: str) -> None:
        self._holdings.free(session)

    def receive(self, sender: str, message: Message) -> Iterator[Arrival]:
        peer, now_s = self._pool.peers.get(sender), self._now_s()
        match message:
            case Status():
                self._pool.hear(sender, message, now_s)
            case _ if peer is None:
                pass
            case Report() if message.instance == self._instance:
                yield from self._on_report(peer, message)
            case Fetch() if file := self._file(message.want.sha256):
                self._exchange.serve(sender, message, file)
            case Chunk():
                self._exchange.accept(message, now_s)
            case Bye() if peer.gone_s is None:
                self._on_gone(peer, "has gone")

    def messages(self) -> Iterator[tuple[str, Message]]:
        now_s = self._now_s()
        if not self._port.status.is_online or now_s > self._check_s + SILENCE_S / 2:
            self._pool.deaf_s = now_s
        if self._mustered_s == math.inf:
            self._mustered_s = now_s
            yield AGGREGATORS, Muster()
        if self._owing is None:
            if now_s >= self._check_s:
                self._check(now_s)
            while self._unplaced and (peer := self._pool.choose(now_s)):
                self._place(self._unplaced.pop(next(iter(self._unplaced))), peer, now_s)
            self._holdings.advance()
            yield from self._pool.orders(now_s)
            yield from self._exchange.messages(self._port.has_room, now_s)
        confirmed, self._confirmed = self._confirmed, {}
        yield from ((device, assign) for device, each in confirmed.items() if (assign := each.assignment(now_s)))
        outbox, self._outbox = self._outbox, []
        yield from outbox

    def excuses(self) -> list[Failed]:
        until_s, detail = self._now_s() + DEADLINE_MARGIN_S, "its aggregator failed, and its time ran out"
        leases = (session.lease for session in (*self._disrupted.values(), *self._unplaced.values()))
        return [Failed(lease.session, "discarded", detail) for lease in leases if lease.deadline_s <= until_s]

    def finish(self) -> None:
        self._holdings.close()
        self._outbox += self._pool.last_orders()
        self._owing = {peer.address for peer in self._pool.in_use}

    def close(self) -> None:
        self._holdings.close()
        self._costs.enter(self._now_s(), is_last=True)
        self._exchange.remove_shared()

    def _check(self, now_s: float) -> None:
        """Take sessions from the aggregators that are silent or do not confirm them, and enter costs that are due."""
        self._check_s, pool = now_s + REPEAT_EVERY_S / 2, self._pool
        for peer in pool.silent(now_s):
            self._on_gone(peer, "is silent")
        unconfirmed = [each for each in self._placements.values() if not each.session.is_served]
        late = [each for each in unconfirmed if each.peer.heard_s > max(each.placed_s, pool.deaf_s) + CONFIRM_WITHIN_S]
        for peer in {placement.peer for placement in late}:
            pool.blame(peer, "it does not take on its sessions; see its output", now_s)
        for placement in late:
            self._displace(placement)
        if self.hold not in ("", self._warning):  # a run that shares full aggregators may wait before every round
            self._warning = self.hold
            log.warning("%s", self._warning)
        self._costs.enter(now_s)

    def _on_gone(self, peer: Peer, how: str) -> None:
        log.warning("the aggregator %s %s, so any sessions that it had move to another", peer.name, how)
        peer.gone_s = self._now_s()
        for placement in [each for each in self._placements.values() if each.peer is peer]:
            self._displace(placement)

    def _place(self, session: Session, peer: Peer, now_s: float) -> None:
        lease, number, offer = session.lease, next(self._pool.numbers), session.seen.offer
        order = Order(number, lease.session, lease.device, session.assign.weights, offer.delta if offer else None)
        placement = _Placement(session, peer, order, Progress(number), now_s)
        self._placements[lease.device] = self._by_number[number] = placement
        peer.sessions += 1
        peer.ask(order)

    def _lift(self, placement: _Placement) -> None:
        """End a placement as an open session."""
        del self._placements[placement.order.device], self._by_number[placement.order.number]
        placement.peer.sessions -= 1
        placement.peer.answered(placement.order.number)

    def _displace(self, placement: _Placement) -> None:
        """Take a session from its aggregator, to be placed anew."""
        self._lift(placement)
        placement.peer.drop(placement.order.number)
        session, device = placement.session, placement.order.device
        session.is_served, self._unplaced[device], self._disrupted[device] = False, session, session

    def _on_report(self, peer: Peer, report: Report) -> Iterator[Arrival]:
        self._costs.note(peer.address, peer.status.machine, report.work, self._now_s())
        if report.is_last and self._owing:
            self._owing.discard(peer.address)
        for number in report.unknown:
            if (placement := self._by_number.get(number)) and placement.peer is peer:
                self._displace(placement)
        if report.unknown:
            self._holdings.on_unknown(peer, set(report.unknown))
        for result in report.results:
            self._holdings.on_result(peer, result)
        for progress in report.sessions:
            if (placement := self._by_number.get(progress.number)) and placement.peer is peer:
                yield from self._on_progress(placement, progress)

    def _on_progress(self, placement: _Placement, progress: Progress) -> Iterator[Arrival]:
        session, peer, delta, now_s = placement.session, placement.peer, placement.order.delta, self._now_s()
        placement.progress = session.seen.catch_up(placement.progress, progress, now_s)
        if delta is None:
            peer.answered(progress.number)
            if not session.is_served:
                self._confirmed[session.lease.device] = session
        elif progress.rejection:
            yield Arrival(session, rejection=progress.rejection)
        elif progress.is_held and (progress.norms is None) == self._run.is_masked:
            self._lift(placement)
            self._holdings.held[session.lease.session] = Holding(peer, progress.number, delta)
            yield Arrival(session, progress.norms)
        session.is_served = True

    def _file(self, sha256: str) -> Location | None:
        """Return a file that aggregators may fetch: one of a request, of the bundle, or of a version that is in use."""
        for blob, path in self._run.manifest_download, self._run.download:
            if blob.sha256 == sha256:
                return Location(blob, path)
        places = self._exchange.files, self._bundle_files, *(session.files for session in self)
        return next((files[sha256] for files in places if sha256 in files), None)
