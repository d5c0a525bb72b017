"""The service's loop: one thread that runs the dispatcher, and looks after the tasks' processes."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path

from fedwatt_common import logs
from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.late_models import LateModels
from fedwatt_coordinator.daemon.late_records import LateRecords
from fedwatt_coordinator.daemon.process import Job, TaskProcess
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.daemon.supervisor import Supervisor
from fedwatt_coordinator.dispatch.dispatcher import Dispatcher
from fedwatt_coordinator.dispatch.observer import Observer
from fedwatt_coordinator.inventory.recorder import Recorder
from fedwatt_coordinator.service.health import Health
from fedwatt_wire import FedwattError
from fedwatt_wire.aggregators import Status
from fedwatt_wire.broker import Broker
from fedwatt_wire.connection import MAX_RECONNECT_S, BrokerUnreachableError
from fedwatt_wire.messages import Hello, Log
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.topics import Topics

log = logging.getLogger(__name__)

TICK_S = 0.25  # how often the queue is read


class _Observer(Observer):
    """Passes what the dispatcher says of the fleet to the inventory, and to `LateRecords` and `LateModels`."""

    def __init__(self, recorder: Recorder, late_records: LateRecords, late_models: LateModels) -> None:
        self._recorder, self._late_records, self._late_models = recorder, late_records, late_models

    def arrived(self, device: str, hello: Hello) -> None:
        self._late_models.arrived(device, hello)

    def changed(self, device: str, hello: Hello, state: str) -> None:
        self._recorder.changed(device, hello, state)

    def left(self, device: str, state: str, silent_s: float) -> None:
        self._recorder.left(device, state, silent_s)

    def aggregator_reported(self, name: str, status: Status | None) -> None:
        self._recorder.aggregator_reported(name, status)

    def logged(self, device: str, record: Log) -> None:
        self._late_records.add(device, record)


class Daemon:
    """Serves the tasks of a folder, whose lock the caller holds, to the fleet on a broker.

    `revoked` is as for `Dispatcher`, and `summary_path` and `has_aggregators` as for `Coordinator`.
    """

    def __init__(
        self,
        folder: ServiceFolder,
        recorder: Recorder,
        broker: Broker,
        topics: Topics,
        revoked: Callable[[], Collection[str]] = tuple,
        *,
        max_tasks: int,
        summary_path: Path | None = None,
        has_aggregators: bool = False,
    ) -> None:
        self._folder, self._summary_path, self._has_aggregators = folder, summary_path, has_aggregators
        self._recorder = recorder
        self._late_records = LateRecords(folder.runs)
        self._supervisor = Supervisor(folder, self._start_process, max_tasks)
        observer = _Observer(recorder, self._late_records, self._supervisor.late_models)
        self._dispatcher = Dispatcher(broker, topics, revoked, observer, has_aggregators=has_aggregators)
        self._link = self._dispatcher.link
        self._warn = RateLimitedLog(log).warn
        self._connected_s = self._polled_s = time.monotonic()

    def stop(self) -> None:
        """Make `serve` stop the tasks' processes, and return. Safe from any thread and from a signal handler."""
        self._link.stop()

    def health(self) -> Health:
        """Report on the connection and the loop. Safe from any thread."""
        return Health(self._link.is_online, time.monotonic() - self._polled_s, self._link.dropped)

    def serve(self, on_claim: Callable[[], object] = lambda: None) -> None:
        """Serve until `stop`. Raise `FedwattError` if another coordinator has the fleet, or else call `on_claim`."""
        claim = self._dispatcher.claim
        with closing(self._late_records), closing(self._link):
            self._connect()
            if self._link.is_stopped:
                return
            claim.make()
            on_claim()
            self._dispatcher.call_devices()
            log.info("serving the tasks of %s on %s", self._folder.path, self._link.address)
            self._connected_s = next_tick_s = time.monotonic()
            try:
                while not (self._link.is_stopped or claim.lost):
                    self._exchange(next_tick_s - time.monotonic())
                    if time.monotonic() >= next_tick_s:
                        self._tick()
                        next_tick_s = time.monotonic() + TICK_S
            finally:
                self._supervisor.stop_all()
                while self._supervisor.processes:
                    self._exchange(TICK_S / 5)
        if claim.lost:
            raise claim.lost

    def _connect(self) -> None:
        """Connect, unless stopped first. Once a task has been submitted, wait for an unreachable broker.

        Before that, raise at once, as the broker's address may be mistyped.
        """
        while not self._link.is_stopped:
            try:
                self._link.open()
                return
            except BrokerUnreachableError as error:
                if not self._folder.queue.entries():
                    raise
                self._warn("broker", f"{error}; waiting for it")

    def _exchange(self, timeout_s: float) -> None:
        self._dispatcher.poll(max(timeout_s, 0))
        self._supervisor.poll()
        self._polled_s = time.monotonic()

    def _tick(self) -> None:
        """Do what needs the folder. While that cannot be used, as on a full disk, the running tasks go on."""
        if self._link.is_online:
            self._recorder.note_connected()
        for device, receipt in self._late_records.receipts():
            self._link.send(device, receipt)
        try:
            for path in self._supervisor.record_ends():
                self._late_records.close_sessions(path)
            self._supervisor.reconcile(may_start=not self._late_records.is_busy)
        except (FedwattError, OSError) as error:
            self._warn("folder", str(error))
        self._late_records.work([process.run_path for process in self._supervisor.processes.values()])

    def _start_process(self, entry: Entry, stays_finished: bool) -> TaskProcess:
        job = Job(
            service_dir=self._folder.path,
            name=entry.name,
            log_format=logs.format_in_use(),
            is_broker_new=time.monotonic() - self._connected_s < MAX_RECONNECT_S,
            summary_path=self._summary_path,
            has_aggregators=self._has_aggregators,
            stays_finished=stays_finished,
        )
        return TaskProcess(job, self._dispatcher, self._folder.latest_run(entry), self._folder.log_path(entry.name))
