"""The sessions that an aggregator serves, of all runs."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from fedwatt_coordinator.aggregation.checks import RejectedError
from fedwatt_coordinator.aggregator.carried_run import CarriedRun
from fedwatt_coordinator.aggregator.throttle import ThrottledLink
from fedwatt_coordinator.service.estimates import ObservedUsage
from fedwatt_coordinator.service.transfers import MAX_CHUNKS_IN_FLIGHT, Transfers, check_upload
from fedwatt_wire.aggregators import Order, Progress
from fedwatt_wire.messages import CHUNK_BYTES, Chunk, Offer, Want
from fedwatt_wire.schema import as_text


@dataclass(eq=False)
class Served:
    """One session, as its latest `order` describes it. `reported_s` is the `moved_s` of its last report."""

    run: CarriedRun
    order: Order
    seen: ObservedUsage
    reported_s: float = 0.0

    def progress(self) -> Progress:
        seen, self.reported_s = self.seen, self.seen.moved_s
        transfers = seen.download_s, seen.download_bytes, seen.upload_s, seen.upload_bytes
        quiet_s = time.monotonic() - seen.moved_s
        return Progress(self.order.number, *transfers, seen.has_weights, quiet_s, seen.offered_after_s)


class ServedSessions:
    """Serves the devices' transfers on `link`.

    A session is confirmed once the broker has granted its subscriptions, so that its device's first request is heard.
    """

    def __init__(self, link: ThrottledLink) -> None:
        # A throttled link asks for only about a second of uploads at once, so that orders do not wait behind them.
        in_flight = int(min(link.max_bytes_per_s / CHUNK_BYTES + 1, MAX_CHUNKS_IN_FLIGHT))
        self._link, self._transfers = link, Transfers(in_flight)
        self._open: dict[str, Served] = {}  # by device
        self._unconfirmed: dict[str, Served] = {}

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Served]:
        return iter(list(self._open.values()))

    def of(self, run: CarriedRun) -> list[Served]:
        return [each for each in self._open.values() if each.run is run]

    def counts(self) -> dict[str, int]:
        """Return how many sessions each run has open."""
        return dict(Counter(each.run.orders.run for each in self._open.values()))

    def take(self, run: CarriedRun, order: Order, *, has_room: bool) -> bool:
        """Follow a new or repeated order, and answer it. Return False if it is a new session, and there is no room."""
        served = self._open.get(order.device)
        if order.number in run.ended:
            run.news[order.number] = run.ended[order.number]
            return True
        if served is None or (served.run, served.order.number) != (run, order.number):
            if served:  # a device has one session at a time; if that one is not over, its run will order it again
                self.close(served)
            elif not has_room:
                run.unknown.add(order.number)
                return False
            served = self._open[order.device] = Served(run, order, ObservedUsage(time.monotonic()))
            self._transfers.open(order.device, served.seen, order.weights)
            self._link.follow(order.device)
        served.order, self._unconfirmed[order.device] = order, served
        return True

    def confirm(self) -> bool:
        """Answer the orders that can be followed by now. Return False if the broker has refused a subscription."""
        is_granted = True
        for device, served in list(self._unconfirmed.items()):
            follows, run, order = self._link.follows(device), served.run, served.order
            if follows is False:
                self.refuse(served)
                is_granted = False
            elif follows and run.manifest:
                del self._unconfirmed[device]
                if order.delta is None:  # only now, or a slow link would bring the weights before the manifest
                    run.fetch(order.weights)
                if order.delta and served.seen.offer is None:
                    served.seen.saw_offer(Offer(order.session, order.delta), time.monotonic())
                    self._transfers.begin_upload(device, order.delta, run.spool.draft(order))
                else:  # a new upload needs no answer before its end, which saves the coordinator a message
                    self._transfers.hurry(device)
                    run.news[order.number] = served.progress()
        return is_granted

    def note_progress(self) -> None:
        """Add the sessions that have moved on since their last report to their runs' news."""
        for device, served in self._open.items():
            if served.seen.moved_s != served.reported_s and device not in self._unconfirmed:
                served.run.news[served.order.number] = served.progress()

    def close(self, served: Served) -> None:
        device = served.order.device
        del self._open[device]
        self._unconfirmed.pop(device, None)
        self._transfers.close(device)
        self._link.unfollow(device)
        served.run.spool.draft(served.order).unlink(missing_ok=True)

    def refuse(self, served: Served) -> None:
        """Close a session, and have its run place it elsewhere."""
        self.close(served)
        served.run.unknown.add(served.order.number)

    def on_want(self, device: str, want: Want) -> None:
        """Serve a file of the device's session, as soon as it is here."""
        if (served := self._open.get(device)) is None:
            return
        run, weights = served.run, served.order.weights
        blob = weights if want.sha256 == weights.sha256 else run.bundle.get(want.sha256)
        if blob and (file := run.fetch(blob)):
            self._transfers.serve(device, want, file, run.bundle_bytes + weights.size_bytes)
        elif blob:
            run.exchange.when_fetched(blob, device, partial(self.on_want, device, want))

    def on_chunk(self, device: str, chunk: Chunk) -> None:
        """Store a chunk of an update. Once that is whole, check it, and end the session."""
        if (served := self._open.get(device)) is None:
            return
        run, order, layout = served.run, served.order, served.run.orders.layout
        run.effort += 1
        if (upload := self._transfers.receive(device, chunk, time.monotonic())) is None:
            return
        assert run.manifest
        try:
            norms = check_upload(upload, run.manifest, layout.upload, is_masked=layout.is_masked)
            run.spool.keep(order, upload.blob)
            progress = replace(served.progress(), is_held=True, norms=norms)
        except RejectedError as error:
            progress = replace(served.progress(), rejection=as_text(str(error)))
        run.news[order.number] = run.ended[order.number] = progress
        self.close(served)

    def send(self) -> None:
        """Send the devices what is due."""
        if self._link.is_throttled:
            return
        for device, message in self._transfers.messages(self._link.has_room, time.monotonic()):
            self._open[device].run.effort += 1
            self._link.send(device, message)
