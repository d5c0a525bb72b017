"""What an aggregator has for one run: its files, its updates, its jobs, and the news for its coordinator."""

import logging
import secrets
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from fedwatt_coordinator.aggregator.jobs import Summing
from fedwatt_coordinator.aggregator.spool import Spool
from fedwatt_coordinator.service.remote.exchange import Exchange
from fedwatt_wire import FedwattError
from fedwatt_wire.aggregators import MAX_ENTRIES, Fetch, Job, Order, Orders, Progress, Report, Result, Work
from fedwatt_wire.frozen import Location, locations
from fedwatt_wire.local_tensors import Split
from fedwatt_wire.manifest import Manifest, parse_manifest
from fedwatt_wire.messages import Blob
from fedwatt_wire.topics import COORDINATORS

log = logging.getLogger(__name__)

SPARE_FILES = 2  # kept though no order names them, as the next session or another aggregator may want them
Start = Callable[[Summing], Future[tuple[Result, float]]]  # begins to work on a job


class CarriedRun:
    """One serving of a run, from its first `orders` on. Its files are in a subfolder of `runs`.

    `shared` is the folder that it shares with its coordinator, if any, and `address` is this aggregator's.

    Attributes:
        orders: The latest orders, which came at `heard_s`.
        manifest: That of the shared tensors, once it has been fetched. `bundle` then has all its files, by hash.
        ended: The last progress of each upload that is over, for as long as its number is kept.
        news: The progress and results for the next report. That also lists the `unknown` numbers, which have nothing.
        effort: The messages that were handled for this run lately, by which the process's CPU time is divided.
    """

    def __init__(self, orders: Orders, runs: Path, shared: Path | None, address: str, now_s: float) -> None:
        self.orders, self.heard_s, self._address = orders, now_s, address
        self._folder = runs / orders.run / orders.instance
        self.spool, self._files = Spool(self._folder / "updates"), self._folder / "files"
        for stale in {*self._folder.parent.iterdir(), self._files} - {self._folder}:
            shutil.rmtree(stale, ignore_errors=True)
        self._files.mkdir()
        self.exchange = Exchange(orders.run, self._files, shared)
        self.manifest: Manifest | None = None
        self.bundle, self.bundle_bytes = dict[str, Blob](), 0
        self.ended: dict[int, Progress] = {}
        self._jobs: dict[int, Job] = {}
        self._running: dict[int, Future[tuple[Result, float]]] = {}
        self._results: dict[int, Result] = {}
        self.news: dict[int, Progress | Result] = {}
        self.unknown: set[int] = set()
        self._reported_unknown: set[int] = set()
        self._start = secrets.token_hex(4)
        self.cpu_s = self.reported_s = 0.0
        self.effort = self.download_bytes = self.upload_bytes = 0

    def close(self) -> None:
        """Delete all that it has for the run."""
        for future in self._running.values():
            future.cancel()
        self.exchange.remove_shared()
        shutil.rmtree(self._folder.parent, ignore_errors=True)

    def hear(self, orders: Orders, now_s: float) -> None:
        """Make these the latest orders, without any entry that it has called unknown, which the run is to give up."""
        if orders.relay != self.orders.relay:  # the last may have died
            self.exchange.fall_back()
        self._reported_unknown.intersection_update(orders.kept)
        unknown = self._reported_unknown | self.unknown
        sessions = tuple(order for order in orders.sessions if order.number not in unknown)
        jobs = tuple(job for job in orders.jobs if job.number not in unknown)
        self.orders, self.heard_s = replace(orders, sessions=sessions, jobs=jobs), now_s
        self.effort += 1

    def follow_orders(self, open_sessions: Sequence[Order]) -> None:
        """Take on the new jobs of the latest orders, and drop what neither they nor the open sessions need."""
        orders = self.orders
        kept = set(orders.kept)
        self.spool.retain(kept)
        self.ended = {number: progress for number, progress in self.ended.items() if number in kept}
        self._results = {number: result for number, result in self._results.items() if number in kept}
        self._jobs = {job.number: job for job in (*self._jobs.values(), *orders.jobs) if job.number in kept}
        self.news |= {job.number: self._results[job.number] for job in orders.jobs if job.number in self._results}
        open_numbers = (order.number for order in open_sessions)
        self.unknown |= kept.difference(open_numbers, self.ended, self.spool.held, self._jobs)
        needed = [order.weights for order in open_sessions]
        needed += [result.answer for result in self._results.values() if result.answer]
        for job in self._jobs.values():
            needed += job.request, *(addend.answer for addend in job.addends)
        hashes = {orders.layout.manifest.sha256, *self.bundle, *(blob.sha256 for blob in needed)}
        self.exchange.retain(hashes, SPARE_FILES)

    def fetch(self, blob: Blob) -> Location | None:
        """Return a file of the coordinator's, or begin to download it, through the relay if that is another."""
        if (relay := self.orders.relay) and relay != self._address:
            return self.exchange.fetch(blob, relay, fallback=COORDINATORS)
        return self.exchange.fetch(blob, COORDINATORS)

    def serve(self, peer: str, fetch: Fetch) -> None:
        """Send the coordinator or another aggregator a file. If another asks for one that is not here, get it first."""
        blob = Blob(fetch.want.sha256, fetch.size_bytes)
        if peer == COORDINATORS:
            file = self.exchange.files.get(blob.sha256) or self.spool.find(blob.sha256)
        elif (file := self.exchange.fetch(blob, COORDINATORS)) is None:
            self.exchange.when_fetched(blob, peer, partial(self.serve, peer, fetch))
        if file:
            self.exchange.serve(peer, fetch, file)

    def advance(self, start: Start) -> None:
        """Read the manifest once it is here, start the jobs that have their files, and collect those that are done."""
        layout = self.orders.layout
        if not self.bundle and self.orders.kept and (file := self.fetch(layout.manifest)):
            self._read_manifest(file)
        for number, job in self._jobs.items():
            if self.manifest and number not in self._running and number not in self._results:
                files = [self.fetch(job.request), *(self.exchange.fetch(a.answer, a.holder) for a in job.addends)]
                if all(files):
                    inputs, held = [file.path for file in files if file], list(self.spool.held.values())
                    self._running[number] = start(Summing(job, layout, self.manifest, held, inputs, self._out(number)))
        for number in [number for number, future in self._running.items() if future.done()]:
            self._collect(*self._running.pop(number).result())

    def fail_jobs(self, fault: str) -> None:
        """Give up the downloads, and the jobs that wait for them."""
        for number in self._jobs.keys() - self._running.keys() - self._results.keys():
            self.news[number] = self._results[number] = Result(number, fault=fault)
        self.exchange.retain(set(self.exchange.files))

    def report(self) -> Report:
        """Return a report with as much of the news as fits. The rest is left for the next."""
        news = [self.news.pop(number) for number in list(islice(self.news, MAX_ENTRIES))]
        unknown, self.unknown = tuple(self.unknown), set()
        self._reported_unknown.update(unknown)
        work = Work(self._start, self.cpu_s, self.download_bytes, self.upload_bytes)
        sessions = tuple(each for each in news if isinstance(each, Progress))
        results = tuple(each for each in news if isinstance(each, Result))
        return Report(self.orders.run, self.orders.instance, work, sessions, results, unknown, self.orders.is_last)

    def _read_manifest(self, file: Location) -> None:
        """Learn the run's files and tensors. If that fails, its sessions are never confirmed, and go elsewhere."""
        data, self.bundle = file.path.read_bytes(), {file.blob.sha256: file.blob}
        try:
            whole = parse_manifest(data)
            self.manifest = Split(whole, self.orders.layout.local).shared
        except FedwattError as error:
            log.error("cannot serve the run %s: %s; install the coordinator's release here", self.orders.run, error)
            return
        self.bundle |= {sha256: each.blob for sha256, each in locations(whole, Path()).items()}
        self.bundle_bytes = sum(blob.size_bytes for blob in self.bundle.values())

    def _out(self, number: int) -> Path:
        return self._files / f"{number}.sum"

    def _collect(self, result: Result, cpu_s: float) -> None:
        self.cpu_s += cpu_s
        if result.number in self._jobs:
            if result.answer:
                self.exchange.add(result.answer, self._out(result.number))
            self.news[result.number] = self._results[result.number] = result
        self._out(result.number).unlink(missing_ok=True)
