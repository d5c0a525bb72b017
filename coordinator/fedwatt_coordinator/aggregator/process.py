"""An aggregator's loop: it follows each run's orders, reports back, and says that it is alive."""

import logging
import math
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from fedwatt_coordinator.aggregator.carried_run import CarriedRun
from fedwatt_coordinator.aggregator.jobs import Summing
from fedwatt_coordinator.aggregator.sessions import ServedSessions
from fedwatt_coordinator.aggregator.throttle import ThrottledLink
from fedwatt_coordinator.service.remote.exchange import shared_folder
from fedwatt_wire import FedwattError
from fedwatt_wire.aggregators import REPEAT_EVERY_S, Fetch, Muster, Orders, Result, Status
from fedwatt_wire.broker import Broker
from fedwatt_wire.envelope import Message
from fedwatt_wire.files import lock_folder
from fedwatt_wire.inbox import Connected
from fedwatt_wire.link import Received
from fedwatt_wire.messages import Bye, Chunk, Device, Want
from fedwatt_wire.schema import as_text
from fedwatt_wire.topics import AGGREGATORS, COORDINATORS, Topics, aggregator_address, is_aggregator

log = logging.getLogger(__name__)

MARK_FILE = "aggregator"  # shows that a folder is an aggregator's, so that nobody's other files are deleted
POLL_S = 0.25  # the longest wait for a message while a run is served
REPORT_EVERY_S = 0.05  # at most, for each run; news in between is gathered, as each message costs the coordinator time
FORGET_AFTER_S = 120.0  # without orders, after which a run's files and updates are deleted
REPLACE_AFTER_S = 5 * REPEAT_EVERY_S  # without orders, after which even an instance that seems older takes a run over
ECHO_WITHIN_S = 10.0
ECHO = Fetch("echo", Want("0" * 64, ()), 0)  # sent to itself, as a broker drops forbidden messages without a word
RECOVER_S = 30.0  # for which the capacity stays lowered after a fault


class Aggregator:
    """The aggregator `name`, which keeps its files in `folder` and serves up to `max_sessions` at once.

    `machine` describes this machine, so that the work can be priced. It is None on the coordinator's own.
    """

    def __init__(
        self,
        name: str,
        folder: Path,
        machine: Device | None,
        broker: Broker,
        topics: Topics,
        max_sessions: int,
        max_bytes_per_s: float = math.inf,
    ) -> None:
        self._name, self._address, self._machine, self._broker = name, aggregator_address(name), machine, broker
        self._folder, self._runs_folder, self._max_sessions = folder, folder / "runs", max_sessions
        self._link = ThrottledLink(broker, topics, self._address, max_bytes_per_s)
        self._sessions, self._worker = ServedSessions(self._link), ThreadPoolExecutor(1, "sums")
        self._runs: dict[str, CarriedRun] = {}
        self._capacity, self._fault, self._recovers_s = max_sessions, "", 0.0
        self._echo_due_s = math.inf
        self._started_s, self._beat_s, self._cpu_s = time.monotonic(), 0.0, 0.0

    def stop(self) -> None:
        """Make `run` return. Safe from any thread and from a signal handler."""
        self._link.stop()

    def run(self, on_beat: Callable[[], None] = lambda: None) -> None:
        """Serve until `stop` is called, and then delete all files.

        `on_beat` is called after the first try to connect, and then every few seconds.
        """
        self._prepare_folder()
        taken = "another aggregator is using this folder; stop it, or give each its own --state"
        with lock_folder(self._folder, taken), closing(self._link):
            if self._machine and not self._broker.is_enrolled:  # the address was typed in, and so may be wrong
                self._link.open()
            else:
                self._link.open_or_wait()
            self._cpu_s = time.thread_time()
            while not self._link.is_stopped:
                self._step()
                if time.monotonic() >= self._beat_s:
                    self._beat()
                    on_beat()
                self._report()
            self._link.send(self._address, Bye())
            self._worker.shutdown(cancel_futures=True)
            for run in self._runs.values():
                run.close()
            shutil.rmtree(self._runs_folder, ignore_errors=True)

    def _prepare_folder(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (self._folder / MARK_FILE).is_file() and any(self._folder.iterdir()):
            raise FedwattError(f"{self._folder}: it holds files that are not an aggregator's; choose another --state")
        self._folder.chmod(0o700)
        (self._folder / MARK_FILE).touch()

    def _step(self) -> None:
        """Handle the messages that come, and move the work on. After an error, have the sessions placed elsewhere."""
        timeout_s = POLL_S if self._runs else self._beat_s - time.monotonic()
        if any(run.news or run.unknown for run in self._runs.values()):
            timeout_s = REPORT_EVERY_S / 2
        try:
            for event in self._link.poll(timeout_s):
                self._receive(event)
            self._advance()
        except OSError as error:  # such as a full disk
            fault = as_text(error.strerror or str(error))
            self._lower_capacity(0, fault)
            for served in self._sessions:
                self._sessions.refuse(served)
            for run in self._runs.values():
                run.fail_jobs(fault)

    def _receive(self, event: Connected | Received) -> None:
        if isinstance(event, Connected):
            log.info("the aggregator %s is connected to %s", self._name, self._broker)
            self._send_status()
            self._send(ECHO, self._address)
            self._echo_due_s = time.monotonic() + ECHO_WITHIN_S
            return
        sender = COORDINATORS if event.device in (self._address, AGGREGATORS) else event.device
        is_device = sender != COORDINATORS and not is_aggregator(sender)
        match event.message:
            case Chunk() as chunk if is_device:
                self._sessions.on_chunk(sender, chunk)
            case Want() as want if is_device:
                self._sessions.on_want(sender, want)
            case Chunk() as chunk:
                if takers := [run for run in self._runs.values() if run.exchange.accept(chunk, time.monotonic())]:
                    takers[0].effort += 1  # two runs may want one file, but its bytes travelled once
                    takers[0].download_bytes += len(chunk.data)
            case Fetch() as fetch if fetch == ECHO:
                self._echo_due_s = math.inf
            case Fetch() as fetch if not is_device and fetch.run in self._runs:
                self._runs[fetch.run].serve(sender, fetch)
            case Orders() as orders if sender == COORDINATORS:
                self._on_orders(orders)
            case Muster():
                self._send_status()

    def _on_orders(self, orders: Orders) -> None:
        """Follow a run's orders, unless they are late. Instances sort by the time at which they started."""
        run, now_s = self._runs.get(orders.run), time.monotonic()
        if run and orders.instance != run.orders.instance:
            if orders.instance < run.orders.instance and now_s - run.heard_s < REPLACE_AFTER_S:
                return
            self._forget(run)
            run = None
        if run is None:
            shared = None if self._machine else shared_folder(self._folder.parent, orders.run)
            run = self._runs[orders.run] = CarriedRun(orders, self._runs_folder, shared, self._address, now_s)
        elif orders.sequence <= run.orders.sequence:
            return
        run.hear(orders, now_s)
        kept = set(orders.kept)
        for served in self._sessions.of(run):
            if served.order.number not in kept:
                self._sessions.close(served)
        taken = [
            self._sessions.take(run, order, has_room=len(self._sessions) < self._capacity)
            for order in run.orders.sessions
        ]
        if not all(taken):
            self._send_status()  # before the report, so that the run does not try here again
        run.follow_orders([served.order for served in self._sessions.of(run)])

    def _advance(self) -> None:
        """Move the jobs and transfers on. Files for the coordinator and other aggregators go before devices' chunks."""
        for run in self._runs.values():
            run.advance(self._start_job)
            if self._link.is_throttled:
                continue
            for peer, message in run.exchange.messages(self._link.has_room, time.monotonic()):
                run.effort += 1
                if peer == COORDINATORS and isinstance(message, Chunk):
                    run.upload_bytes += len(message.data)
                self._send(message, peer)
        if not self._sessions.confirm():
            granted = sum(bool(self._link.follows(served.order.device)) for served in self._sessions)
            self._lower_capacity(granted, "the broker has refused a subscription; lower --max-sessions")
        self._sessions.send()

    def _start_job(self, summing: Summing) -> Future[tuple[Result, float]]:
        future = self._worker.submit(summing.run)
        future.add_done_callback(lambda _: self._link.wake())
        return future

    def _report(self) -> None:
        for run in list(self._runs.values()):
            is_due = (run.news or run.unknown) and time.monotonic() - run.reported_s >= REPORT_EVERY_S
            if is_due or run.orders.is_last:
                self._divide_cpu_time()
                run.reported_s = time.monotonic()
                self._send(run.report())
            if run.orders.is_last:
                self._forget(run)

    def _beat(self) -> None:
        """Say that it is alive and how the sessions stand, and delete what no run has asked for in a while."""
        now_s = time.monotonic()
        self._beat_s = now_s + REPEAT_EVERY_S
        if now_s >= self._recovers_s:
            self._capacity, self._fault = self._max_sessions, ""
        self._send_status()
        if now_s >= self._echo_due_s and self._link.is_online:
            fix = f"enrol it with `fedwatt enroll {self._name} --aggregator`, or mend the broker's access rules"
            log.warning("the broker does not pass on this aggregator's messages; %s", fix)
            self._echo_due_s = math.inf
        self._sessions.note_progress()
        self._divide_cpu_time()
        for run in [run for run in self._runs.values() if now_s - run.heard_s > FORGET_AFTER_S]:
            self._forget(run)
        if now_s - self._started_s > FORGET_AFTER_S:  # by now, any run from before a restart has claimed its folder
            with suppress(OSError):
                for folder in (each for each in self._runs_folder.iterdir() if each.name not in self._runs):
                    shutil.rmtree(folder)

    def _divide_cpu_time(self) -> None:
        """Charge this thread's latest CPU time to the runs, by their messages. No run pays for idle time."""
        cpu_s, effort = time.thread_time(), sum(run.effort for run in self._runs.values())
        for run in self._runs.values() if effort else ():
            run.cpu_s, run.effort = run.cpu_s + (cpu_s - self._cpu_s) * run.effort / effort, 0
        self._cpu_s = cpu_s

    def _forget(self, run: CarriedRun) -> None:
        for served in self._sessions.of(run):
            self._sessions.close(served)
        self._runs.pop(run.orders.run).close()

    def _lower_capacity(self, capacity: int, fault: str) -> None:
        if fault != self._fault:
            log.warning("%s takes at most %d sessions for now: %s", self._name, capacity, fault)
        self._capacity, self._fault, self._recovers_s = capacity, fault, time.monotonic() + RECOVER_S
        self._send_status()

    def _send_status(self) -> None:
        waiting = tuple(name for name, run in self._runs.items() if run.orders.is_waiting)
        self._send(Status(self._capacity, self._sessions.counts(), self._machine, self._fault, waiting))

    def _send(self, message: Message, receiver: str = COORDINATORS) -> None:
        self._link.send(self._address, message, None if receiver == COORDINATORS else receiver)
