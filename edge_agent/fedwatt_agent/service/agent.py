"""The agent's main loop. It drives the session logic with MQTT, the wall clock and a training thread.

`fedwatt_agent.session` decides what happens. This module turns messages and finished work into its events, and carries
out its actions.
"""

import logging
import math
import secrets
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from random import Random

from fedwatt_agent import session
from fedwatt_agent.data.names import as_datasets, checked_tags
from fedwatt_agent.device.description import release
from fedwatt_agent.device.memory import MemoryLimits
from fedwatt_agent.device.state import State
from fedwatt_agent.eligibility.conditions import ConditionMonitor
from fedwatt_agent.planning.availability import AvailabilityHistory
from fedwatt_agent.planning.planner import Planner
from fedwatt_agent.planning.timetable import Timetable
from fedwatt_agent.privacy.account import Account
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.current import CurrentSession
from fedwatt_agent.service.data_check import DataCheck
from fedwatt_agent.service.download import Downloader
from fedwatt_agent.service.job import Job
from fedwatt_agent.service.masking import Masker
from fedwatt_agent.service.metering import SAMPLE_EVERY_S, EnergyMeter
from fedwatt_agent.service.outcomes import Failures, log_outcome, public_detail
from fedwatt_agent.service.own_capabilities import own_capabilities, require_capabilities
from fedwatt_agent.service.readiness import Readiness
from fedwatt_agent.service.residuals import Residuals
from fedwatt_agent.service.settings import AgentSettings
from fedwatt_agent.service.worker import Worker
from fedwatt_agent.training.transforms import by_name
from fedwatt_common.cpu_time import ThreadClock
from fedwatt_wire import FedwattError
from fedwatt_wire.connection import BrokerUnreachableError
from fedwatt_wire.inbox import Connected
from fedwatt_wire.link import Link, Received
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import Assign, Call, Census, Chunk, Probe, Refusal, Stale, Want
from fedwatt_wire.topics import check_name
from fedwatt_wire.transfer import Outbound

log = logging.getLogger(__name__)

READ_CLOCK_EVERY_S = 15.0  # as no message says that a green window or the owner's hours begin or end


class Agent:
    """A device: it connects to the broker and trains whenever it is asked and able.

    It owns its state folder from its creation until `run` returns.
    """

    def __init__(self, settings: AgentSettings) -> None:
        self._settings, device, root = settings, settings.description.device, settings.conditions.root
        sources = as_datasets(settings.data)
        self._data_check = DataCheck(sources, settings.min_rows)
        if settings.name is not None:
            check_name("the device id", settings.name)
        self._runtimes = runtimes = RuntimeSelection(device.threads, settings.runtime, settings.provider, root)
        transforms = by_name(settings.transforms)
        self._capabilities = own_capabilities(runtimes, transforms)
        # This token lets the coordinator tell apart two agents with the same name. It is not kept in the state folder,
        # because cloned disks would then have the same one.
        self._instance = secrets.token_hex(8)
        with ExitStack() as cleanup:
            self._state = state = cleanup.enter_context(closing(State(settings.state)))
            self._data_check.refuse_mistyped_paths(state)
            name = settings.name or state.recall("name") or state.remember("name", f"device-{secrets.token_hex(4)}")
            self.name, self._cache = name, Cache(state.folder / "cache", settings.max_disk_mb)
            Residuals(self._cache.folder, None).adopt(state.folder)
            limits, min_rows = MemoryLimits(settings.max_memory_mb, root, settings.is_embedded), settings.min_rows
            self._account = Account(state.folder, settings.demands.max_epsilon)
            masker = Masker(settings.topics.fleet, settings.broker.identity)
            worker = Worker(name, sources, self._cache, state.folder, runtimes, min_rows, transforms, limits, masker)
            self._worker = cleanup.enter_context(closing(worker))
            self._link = Link(settings.broker, settings.topics, f"{settings.topics.fleet}.{name}", name)
            cleanup.callback(self._link.close)
            about = {"datasets": tuple(sources), "tags": checked_tags(settings.tags), "version": release()}
            self._logic = session.SessionLogic(
                device, state.logs(), Random(), self._instance, self._capabilities, **about
            )
            self._timetable = Timetable(device, AvailabilityHistory(settings.available, state, root), state)
            self._monitor = cleanup.enter_context(closing(ConditionMonitor(settings.conditions)))
            self._cleanup = cleanup.pop_all()  # nothing failed, so keep all of it open until `serve` ends
        self._planner = Planner(self._link, name, self._timetable.input_for)
        self._outbound = Outbound()
        self._current: CurrentSession | None = None
        self._unload_s = math.inf  # when to give the memory of the last session back, unless another begins
        self._is_refused = False  # whether the coordinator has said that another agent holds this name
        self._failures = Failures(sources, state)
        self._declines = self._failures.declines
        self._readiness = Readiness(self._timetable, self._monitor, self._declines)
        self._fatal: FedwattError | None = None  # an error that ends `serve`, which then raises it

    def stop(self) -> None:
        """Make `run` return. Safe from any thread and from a signal handler."""
        self._link.stop()

    def run(self) -> None:
        """Connect, and serve until `stop` is called."""
        self.connect()
        self.serve()

    def connect(self) -> None:
        """Connect to the broker, which is the first half of `run`. If that fails, release the state folder."""
        broker = self._settings.broker
        with self._cleanup:
            try:
                self._link.open()
            except BrokerUnreachableError:
                # Wait only for a broker that has worked before, as a new address is more likely to be mistyped.
                # An embedded agent never waits, because that would hide the error from its app.
                is_known = broker.is_enrolled or self._state.recall("broker") == str(broker)
                if self._settings.is_embedded or not is_known:
                    raise
                log.warning("cannot reach the broker %s; waiting for it to come back", broker)
                self._link.keep_trying()
            if self._link.is_online:
                self._state.remember("broker", str(broker))
            self._cleanup = self._cleanup.pop_all()  # nothing failed, so leaving this block must release nothing

    def serve(self) -> None:
        """Take part in sessions until `stop` is called, which is the second half of `run`. Then release everything."""
        settings = self._settings
        with self._cleanup:
            if self._link.is_stopped:
                return
            for note in settings.description.notes:  # only now, so that a failed start prints just its error
                log.info("%s", note)
            if (settings.demands.min_devices or settings.demands.max_epsilon) and not settings.demands.keepers:
                log.warning("without --keeper, --min-devices and --max-epsilon hold only if the coordinator is honest")
            for warning in self._data_check.warnings:
                log.warning("%s", warning)
            self._monitor.start(self._link.wake)
            self._cleanup.callback(self._dispatch, session.Stopping())
            # During a session, wake up often enough to read the sensors and to repeat a stalled request for chunks.
            busy_poll_s = SAMPLE_EVERY_S if settings.description.sensors else 0.5
            # Count this thread's CPU time, so that a coordinator in the same process does not take it for its own.
            loop_clock = ThreadClock()
            while not self._link.is_stopped and not self._fatal:
                self._follow_availability()
                wake_s = min(self._logic.wake_s, self._planner.wake_s, self._declines.wake_s, self._unload_s)
                wait_s = min(wake_s - time.monotonic(), READ_CLOCK_EVERY_S)
                for event in self._link.poll(min(wait_s, busy_poll_s) if self._current else wait_s):
                    self._receive(event)
                self._advance()
                self._planner.tick()
                self._dispatch(session.Tick())
                self._link.hold_back_s = self._logic.check_ins.delay_s
                if time.monotonic() >= self._unload_s:
                    self._unload_s = math.inf
                    self._worker.unload()
                loop_clock.update()
        if self._fatal:
            raise self._fatal

    def _receive(self, event: Connected | Received) -> None:
        """Pass one event of the link to the session logic, the transfer or the planner that it is for."""
        current = self._current
        match event:
            case Received(message=Chunk() as chunk) if current and current.downloader:
                current.download_bytes += len(chunk.data)
                try:
                    current.downloader.accept(chunk, time.monotonic())
                except (FedwattError, OSError) as error:
                    self._fail(error)
            case Connected():
                log.info("%s is connected to %s and waits for work", self.name, self._settings.broker)
                self._dispatch(session.HasModels(self._worker.models.tags()))
                self._dispatch(session.Online())
                if current and current.downloader:
                    current.downloader.hurry()
            case Received(message=Call() | Census() as call):
                self._dispatch(session.HasModels(self._worker.models.tags()))  # its owner may have removed one
                self._dispatch(call)
                if isinstance(call, Call) and not call.has_census:  # a newer coordinator sends a `Probe` for this
                    self._declines.forget_without_task()
            case Received(message=Probe(self._instance, retry) as probe) if retry:
                self._declines.forget(retry)
                self._follow_availability()
                self._dispatch(probe)
            case Received(message=Assign() as assign):
                self._declines.forget_without_task(keeping=assign.run)
                self._follow_availability()
                self._dispatch(replace(assign, dataset=assign.dataset.lower()))
            case Received(message=Stale() as stale) if current and stale.session == current.assign.session:
                current.note_stale(stale)
            case Received(message=message) if isinstance(message, session.CoordinatorEvent):
                self._dispatch(message)
            case Received(message=Refusal(instance, detail)):
                if instance == self._instance:
                    self._fatal = FedwattError(f"the coordinator refused {self.name}: {detail}")
                    self._is_refused = True
            case Received(message=Want() as want) if current and current.delta and want.sha256 == current.delta.sha256:
                try:
                    if not current.is_charged:
                        self._account.charge(current.assign)
                except OSError as error:  # an update that the account does not show must not leave
                    self._fail(error)
                else:
                    current.is_charged = True
                    self._outbound.add(self.name, want, current.delta, self._worker.delta_path)
            case Received():
                self._planner.receive(event)

    def _follow_availability(self) -> None:
        if availability := self._readiness.change(self._current.assign if self._current else None):
            self._dispatch(availability)

    def _advance(self) -> None:
        """Move the current session on as far as it can go without waiting."""
        current = self._current
        if current is None:
            return
        if current.downloader and current.downloader.is_complete:
            current.downloader = None
            self._dispatch(session.Downloaded())
        elif current.downloader:
            for want in current.downloader.wants(time.monotonic()):
                self._link.send(self.name, want)
        elif current.job and current.job.result.done():
            self._finish_job(current, current.job)
        while self._outbound and self._link.has_room():
            _, chunk = self._outbound.pop()
            self._link.send(self.name, chunk)
            current.upload_bytes += len(chunk.data)

    def _finish_job(self, current: CurrentSession, job: Job) -> None:
        """Pass the result or the error of a training job that has ended to the session logic."""
        current.end_job()
        if error := job.result.exception():
            self._fail(error)
            return
        if current.assign.final:
            self._dispatch(session.HasModels(self._worker.models.tags()))
        self._failures.note_success(current.assign)
        offer = job.result.result()
        current.delta = offer.delta
        self._dispatch(session.Trained(offer.delta, offer.rows, offer.score, offer.personal, offer.ticket))
        current.energy.phase = "upload"

    def _screen(self, assign: Assign, manifest: Manifest) -> None:
        """Raise if this device is sure to fail or decline the session, so that it need not download the model."""
        if assign.final:  # a device keeps the model whatever its data
            self._worker.models.require_room(assign, manifest, self._cache.max_bytes)
            return
        require_capabilities(self._capabilities, assign, manifest)
        self._worker.screen(assign)

    def _dispatch(self, event: session.Event) -> None:
        """Give the session logic an event, after fresh meter readings, and carry out the actions that it returns."""
        if self._current:
            usage = self._current.usage(reads_sensors=event != session.Tick())  # any other event may end a phase
            self._logic.handle(session.Metered(usage), time.monotonic())
        for action in self._logic.handle(event, time.monotonic()):
            self._perform(action)

    def _perform(self, action: session.Action) -> None:
        """Carry out one action of the session logic.

        `Record` stores a usage record in the state folder, and `Forget` deletes one. `Download` starts a session, and
        `Halt` ends it, whatever its outcome.
        """
        match action:
            case session.Send(message) if not self._is_refused:  # a refused agent must not speak under that name
                self._link.send(self.name, message)
            case session.Record(record):
                self._state.record(record)
            case session.Forget(name):
                self._state.forget(name)
            case session.Download(assign):
                self._monitor.set_working(True)
                energy = EnergyMeter(self._settings.description.sensors, time.monotonic())
                self._current, self._unload_s = CurrentSession(assign, energy, self._settings.is_embedded), math.inf
                try:
                    self._settings.demands.check(assign)
                    self._account.check(assign)
                    data = self._worker.source_of(assign) if assign.uses_data else None
                    self._current.downloader = Downloader(assign, self._cache, self._runtimes, self._screen, data)
                except (FedwattError, OSError) as error:
                    self._fail(error)
            case session.Train(assign) if self._current:
                self._current.begin_job(partial(self._worker.submit, assign, self._link.wake))
            case session.Halt(record) if self._current:
                if self._current.job:
                    self._current.job.is_cancelled = True
                self._outbound.forget(self.name)
                if record.outcome == "completed":
                    self._timetable.last_usage = record.usage  # planning estimates a session's cost from this
                if record.outcome != "failed":  # `_fail` has logged that
                    log_outcome(self._current.assign, record)
                self._current, self._unload_s = None, time.monotonic() + self._worker.keep_s
                self._monitor.set_working(False)

    def _fail(self, error: BaseException) -> None:
        """End the current session as failed. `Failures` decides whether that also stops the agent."""
        assert self._current
        assign = self._current.assign
        if isinstance(error, FedwattError) and self._failures.is_fatal(assign, error):
            self._fatal = error
        else:
            self._failures.note(assign, error)
        self._dispatch(session.Faulted(public_detail(error, is_private=bool(assign.privacy))))
        self._follow_availability()  # so that the check-in after the failure has any new decline
