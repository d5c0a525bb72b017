"""Serves one run: opens it, attaches to the dispatcher, and loops until a stop rule is met or it is told to stop.

One thread handles all messages and the database. Slow work, which is aggregation, checkpoints, evaluation and
callbacks, runs on a second thread, and the first goes on answering devices until that work is done.

The `Engine` decides who trains when, without I/O. The `Driver` turns messages into its events, and carries out its
actions. A session's "log" is its usage record, which the device sends after the session. Once a stop rule is met, the
devices are sent the final model.
"""

import errno
import functools
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from random import Random
from typing import Any

from fedwatt_common import cpu_time
from fedwatt_common.launch import SLOW_THREAD
from fedwatt_common.user_code import errors_explained_in
from fedwatt_coordinator.algorithms import Context
from fedwatt_coordinator.dispatch.claim import new_instance
from fedwatt_coordinator.dispatch.ports import DirectPort, FleetPort
from fedwatt_coordinator.engine import Engine, events
from fedwatt_coordinator.fleet.serving import describing
from fedwatt_coordinator.privacy.budget import check_task
from fedwatt_coordinator.run.offload import AbandonedError
from fedwatt_coordinator.service.driver import Driver
from fedwatt_coordinator.service.health import Health
from fedwatt_coordinator.service.needs import interest_of
from fedwatt_coordinator.service.served_run import ServedRun
from fedwatt_coordinator.service.summary import summary_of
from fedwatt_coordinator.store.connection import DiskError, explaining_damage
from fedwatt_coordinator.task.loading import part_files
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.connection import MAX_RECONNECT_S, BrokerUnreachableError
from fedwatt_wire.topics import Topics

log = logging.getLogger(__name__)

POLL_S = 0.2  # the longest that the loop waits for messages before it looks at its deadlines
LAST_LOGS_S = 5.0  # how long a finished run waits for the logs of its last sessions
ANSWER_S = 2.0  # how long a finished run that is served again waits for devices to answer its call
# After `stop`, slow work gets this long to finish, and the last logs this long to arrive.
STOP_WORK_S, STOP_LOGS_S = 0.4, 0.9


class TaskCoordinator:
    """Serves `task` to the devices behind a port, and keeps the run in the folder `out`.

    `name` is the task's name in a service, and `service_dir` that service's folder. `is_broker_new` says that the
    broker has only just started, so that devices have yet to reconnect. While the run is served, it is described
    in the folder `summary_path`, for the gateway's page. `stays_finished` is as for `ServedRun`.
    """

    def __init__(
        self,
        task: Task,
        out: Path,
        port: FleetPort,
        *,
        name: str | None = None,
        service_dir: Path | None = None,
        is_broker_new: bool = False,
        summary_path: Path | None = None,
        stays_finished: bool = False,
    ) -> None:
        self._task, self._out, self._port, self._name = task, out, port, name
        self._stays_finished = stays_finished
        self._service_dir, self._is_broker_new, self._summary_path = service_dir, is_broker_new, summary_path
        self._instance = new_instance()  # a unique name for this coordinator
        self._driver: Driver | None = None  # set once devices are served
        self._polled_s = time.monotonic()  # when messages were last handled
        self._context: Context | None = None  # set once the run is open

    def stop(self) -> None:
        """Make `serve` return with a run that can be resumed. Safe from any thread and from a signal handler."""
        self._port.stop()

    @property
    def _is_stopped(self) -> bool:
        return self._port.stopped_s < math.inf

    def health(self) -> Health:
        """Report on the connection and the message loop. Safe from any thread."""
        status = self._port.status
        return Health(status.is_online, time.monotonic() - self._polled_s, status.dropped)

    def serve(self, on_start: Callable[[], None] | None = None) -> str | None:
        """Serve the run. Return the stop rule that was met, or None if `stop` came first.

        `on_start` is called once, as soon as the run begins to serve devices or to wait for an unreachable broker.
        """
        try:
            # Blame a damaged run folder only for SQLite's own errors, as any other may come from a user's part.
            with explaining_damage(self._out, (sqlite3.DatabaseError,)), errors_explained_in(part_files(self._task)):
                # `cache` makes every call of `on_start` after the first do nothing.
                return self._serve(functools.cache(on_start or (lambda: None)))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise DiskError(self._out, error.strerror) from None
            raise
        finally:
            # Give the background thread a moment to end. Closing the run has already cancelled any evaluation.
            if self._context and self._context.slow_work:
                wait([self._context.slow_work], POLL_S)

    def _serve(self, announce: Callable[[], None]) -> str | None:
        start_cpu_s = cpu_time.unclaimed_s()
        run = ServedRun(
            self._task, self._out, self._offload, self._name, self._service_dir, stays_finished=self._stays_finished
        )
        with closing(run), self._describing(run):
            self._context = run.parts.context
            # A resumed run must not choose the devices of its first rounds again.
            rng = Random(f"{self._task.seed}/{run.latest.version}" if run.latest.version else self._task.seed)
            policy, selector, reserve = run.parts.policy, run.parts.selector, self._port.reserve
            engine = Engine(policy, selector, rng, self._instance, run.history, reserve=reserve)
            driver = Driver(run, engine, self._port, self._instance, self._wait_until)
            driver.start()
            driver.clocks.start(start_cpu_s)
            if not engine.is_finished:
                check_task(run.task, run.budget.max_epsilon if run.budget else None)
                self._connect(run, driver, announce)
                with closing(self._port):
                    self._port.attach(interest_of(run))  # raises if another coordinator serves this fleet
                    announce()
                    self._serve_fleet(driver, engine)
            elif self._delivers(driver):
                self._serve_finished(run, driver)
        return driver.stop_reason

    def _describing(self, run: ServedRun) -> AbstractContextManager[None]:
        return describing(self._summary_path, summary_of(run)) if self._summary_path else nullcontext()

    def _connect(self, run: ServedRun, driver: Driver, announce: Callable[[], None]) -> None:
        """Connect to the broker, or return without a connection if the coordinator is stopped.

        If devices have joined this run before, keep trying an unreachable broker. Otherwise raise at once, as its
        address may be mistyped.
        """
        is_waiting = False
        while not self._is_stopped:
            try:
                self._port.open()
                return
            except BrokerUnreachableError as error:
                if not run.db.devices():
                    raise
                if not is_waiting:
                    driver.beat_once("connecting")
                    announce()
                    log.warning("%s; waiting for it", error)
                is_waiting = True

    def _serve_fleet(self, driver: Driver, engine: Engine) -> None:
        """Handle messages until the engine finishes, and then give the devices the final model."""
        driver.begin_serving()
        self._driver = driver
        driver.start_privately()
        while not engine.is_finished:
            self._exchange(driver, min(POLL_S, engine.wake_s - driver.now_s()))
            driver.run_slow_actions()
            if self._is_stopped:
                driver.dispatch(events.Interrupted())
                driver.run_slow_actions()
        self._wind_down(driver, lambda: False)

    def _delivers(self, driver: Driver) -> bool:
        """Return whether the run has ended with a final model that is to be sent to the devices."""
        return driver.has_final_model and not self._is_stopped

    def _serve_finished(self, run: ServedRun, driver: Driver) -> None:
        """Give the final model of a run that had finished to the devices that lack it, if the fleet can be reached."""
        with closing(self._port):
            try:
                self._port.open()
                if self._is_stopped:
                    return
                self._port.attach(interest_of(run))
            except FedwattError as error:
                log.warning("the run has finished, but its final model cannot be sent to devices now: %s", error)
                return
            driver.begin_serving()
            called_s = time.monotonic()

            def expects_devices() -> bool:
                waited_s = time.monotonic() - called_s
                may_reconnect = self._is_broker_new and waited_s < MAX_RECONNECT_S + ANSWER_S
                return waited_s < ANSWER_S or (may_reconnect and driver.awaits_devices())

            self._wind_down(driver, expects_devices)

    def _wind_down(self, driver: Driver, expects_devices: Callable[[], bool]) -> None:
        """Send out the final model while devices make progress or more are expected. Then wait briefly for logs."""
        if self._delivers(driver):
            driver.begin_deliveries()
        elif driver.has_final_model:
            log.warning(
                "the run has finished, but was stopped before its final model was sent; serve it again for that"
            )
        deadline_s = time.monotonic() + LAST_LOGS_S
        # A late log shows that its device is alive, and so may lead to one more delivery.
        while not self._is_stopped:
            awaits_fleet = self._port.status.is_gathering and self._delivers(driver)
            if driver.deliveries.is_busy or awaits_fleet or expects_devices():
                deadline_s = time.monotonic() + LAST_LOGS_S
            elif time.monotonic() >= deadline_s or not driver.awaits_logs():
                break
            self._exchange(driver, POLL_S / 2)
        driver.deliveries.end()
        # `stopped_s` is when `stop` was called, and is infinite until then.
        while time.monotonic() < min(deadline_s, self._port.stopped_s + STOP_LOGS_S) and driver.awaits_logs():
            self._exchange(driver, POLL_S / 2)
        driver.sessions.finish()
        deadline_s = min(time.monotonic() + LAST_LOGS_S, self._port.stopped_s + STOP_LOGS_S + POLL_S)
        while driver.sessions.awaits_costs and time.monotonic() < deadline_s:
            self._exchange(driver, POLL_S / 2)
        driver.close()

    def _exchange(self, driver: Driver, timeout_s: float) -> None:
        driver.exchange(timeout_s)
        self._polled_s = time.monotonic()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Handle messages until the `condition` holds. Raise `AbandonedError` after `stop`, or once time is up."""
        assert self._driver
        while not condition():
            if self._is_stopped or self._driver.is_out_of_time:
                raise AbandonedError
            self._exchange(self._driver, POLL_S / 2)

    def _offload(self, work: Callable[[], Any]) -> Any:
        """Run slow `work` on another thread, and answer devices until it is done.

        Return its result, or raise `AbandonedError` if it is still not done `STOP_WORK_S` after `stop`. The thread is a
        daemon, as a user's part may never return.
        """
        future: Future[Any] = Future()

        def run_work() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            self._port.wake()

        thread = threading.Thread(target=run_work, name=SLOW_THREAD, daemon=True)
        while not future.done():
            if time.monotonic() > self._port.stopped_s + STOP_WORK_S:
                raise AbandonedError
            if self._context and thread.ident is None:  # start it only after that check, and only once
                self._context.slow_work = future
                thread.start()
            if self._driver:
                self._exchange(self._driver, POLL_S / 2)
            else:
                wait([future], POLL_S / 2)
        return future.result()


class Coordinator(TaskCoordinator):
    """Serves `task` as the only one of the fleet on a broker.

    `revoked` and `has_aggregators` are as for `Dispatcher`, and `on_claim` as for `DirectPort`.
    """

    def __init__(
        self,
        task: Task,
        out: Path,
        broker: Broker,
        topics: Topics,
        revoked: Callable[[], Collection[str]] = tuple,
        *,
        is_broker_new: bool = False,
        summary_path: Path | None = None,
        has_aggregators: bool = False,
        on_claim: Callable[[], object] = lambda: None,
    ) -> None:
        port = DirectPort(broker, topics, revoked, has_aggregators=has_aggregators, on_claim=on_claim)
        self._claim = port.dispatcher.claim
        super().__init__(task, out, port, is_broker_new=is_broker_new, summary_path=summary_path)

    def serve(self, on_start: Callable[[], None] | None = None) -> str | None:
        """Serve the run as `TaskCoordinator` does. Raise `FedwattError` if another coordinator takes the fleet."""
        stop_reason = super().serve(on_start)
        if self._claim.lost:
            raise self._claim.lost
        return stop_reason
