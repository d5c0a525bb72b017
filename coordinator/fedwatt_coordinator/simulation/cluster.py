"""Trains one simulation's sessions on the workers of a Dask cluster.

Theory of operation
-------------------
The engine, the clock and the ledger stay in the calling process, which puts jobs in a queue. For each worker, a few
threads here take jobs from the queue, and run each as a Dask task that is pinned to that worker. Before its first job a
worker is sent the bundle and the data, in chunks, and before its first job from a version, that version's weights. It
keeps them (`worker.py`), so a job carries only the device's residual and local tensors.

A monitor thread lists the workers. It starts threads for a new one. When one is lost, its jobs go back in the queue.
A job's result does not depend on where it ran, so neither changes the simulation.
"""

import asyncio
import contextlib
import logging
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedwatt_common.user_code import summary
from fedwatt_coordinator.simulation import worker
from fedwatt_coordinator.simulation.fitting import count_devices
from fedwatt_coordinator.simulation.shipping import archive_input
from fedwatt_coordinator.simulation.trainers import HaltedError, Job
from fedwatt_coordinator.simulation.training import Result, Training
from fedwatt_coordinator.task.loading import file_of_part, stored_form
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire import FedwattError
from fedwatt_wire.manifest import Array

log = logging.getLogger(__name__)

POLL_S = 0.5
NO_WORKERS_S = 30.0  # how long to wait for a worker after the last one is lost
SILENT_SCHEDULER_S = 30.0
MAX_LOSSES = 3  # give up once this many workers were lost on one job, or while they loaded the data
CHUNK_BYTES = 2**24
MAX_AHEAD_BYTES = 2**30  # of the deltas that are trained before they are needed
FINAL_WEIGHTS = -1  # the key of the uncompressed weights from which personal models start. Other keys are versions.
_SCHEDULER_LOST = "the Dask scheduler is lost; start it again"


class _LostError(Exception):
    """A worker has left the cluster, or the simulation is over."""


@dataclass(eq=False)
class _Queued:
    """A job with its weights, and the number of workers that were lost while they had it."""

    job: Job
    weights: Sequence[Array]
    future: Future[Result] = field(default_factory=Future)
    losses: int = 0

    @property
    def key(self) -> int:
        return FINAL_WEIGHTS if self.job.personal else self.job.lease.version


@dataclass(eq=False)
class _Worker:
    """A Dask worker, and what it has been sent. `sending` is held while it is sent files or weights."""

    address: str
    threads: int
    is_lost: bool = False
    is_loaded: bool = False
    keys: set[int] = field(default_factory=set)
    sending: threading.Lock = field(default_factory=threading.Lock)


async def _result_of(future: Any) -> Any:
    """Return the result of a Dask future, on its client's event loop."""
    return await future


class ClusterTrainers:
    """Runs the jobs of `task` on the cluster of a Dask `client`, as `training` would run them here.

    Args:
        versions_in_use: Returns the versions from which jobs may yet start. Workers drop the weights of any other.
        is_stopped: Returns whether to give up waiting for a result.
        scratch: A folder for the archives of the inputs.
    """

    def __init__(
        self,
        client: Any,
        task: Task,
        training: Training,
        versions_in_use: Callable[[], Collection[int]],
        is_stopped: Callable[[], bool],
        scratch: Path,
    ) -> None:
        assert task.simulation
        self._client, self._versions_in_use, self._is_stopped = client, versions_in_use, is_stopped
        self._scheduler, self._token = client.scheduler.address, uuid.uuid4().hex
        code = filter(None, map(file_of_part, task.device_transforms))
        self._setup = worker.Setup(
            stored_form(task),
            tuple(dict.fromkeys([task.bundle, *task.simulation.data, *code])),
            tuple(task.device_transforms),
            count_devices(task.simulation.fit),
            training.statistics,
            training.terms,
            training.runtime,
        )
        self._archives = [scratch / f"{number}.zip" for number in range(len(self._setup.inputs))]
        for name, path in zip(self._setup.inputs, self._archives, strict=True):
            with path.open("wb") as file:
                archive_input(name, file)
        weights_bytes = sum(tensor.size_bytes for tensor in training.bundle.manifest.weights)
        self._max_ahead = max(MAX_AHEAD_BYTES // max(weights_bytes, 1), 2)

        self._changed = threading.Condition()  # guards the next three
        self._queue: list[_Queued] = []
        self._taken: set[_Queued] = set()  # the jobs that are on a worker
        self._last_worker: dict[str, _Worker] = {}  # by device
        self._workers: dict[str, _Worker] = {}  # by address. The monitor replaces the whole dict.
        self._in_use: set[int] = set()  # the keys of the weights that workers must keep
        self._failure: str | None = None  # why no more results will come
        self._failed_loads = 0  # workers that were lost before they had loaded the data, while no other had it
        self._closed = threading.Event()
        self._list_workers()
        if not self._workers:
            log.warning("the cluster has no workers; waiting for one")
        threading.Thread(target=self._monitor, name="cluster", daemon=True).start()

    def close(self) -> None:
        """End the threads, and have the workers delete what they were sent."""
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
        if self._client.status == "running":
            with contextlib.suppress(Exception):  # a worker that misses this deletes them later by itself
                self._client.run(worker.release, self._token, on_error="ignore", callback_timeout=5)

    @property
    def ahead(self) -> int:
        return min(4 * max(sum(each.threads for each in self._workers.values()), 1), self._max_ahead)

    def start(self, job: Job, weights: Sequence[Array]) -> Future[Result]:
        return self._put(_Queued(job, weights), is_urgent=False)

    def run(self, job: Job, weights: Sequence[Array]) -> Result:
        return self.wait(self._put(_Queued(job, weights), is_urgent=True))

    def wait(self, future: Future[Result]) -> Result:
        """Return a job's result. Raise `HaltedError` if the cluster fails, or the simulation is stopped meanwhile."""
        while not futures.wait([future], POLL_S).done:
            if self._failure or self._is_stopped():
                raise HaltedError(f"{self._scheduler}: {self._failure}; the same command resumes")
        return future.result()

    def _put(self, queued: _Queued, *, is_urgent: bool) -> Future[Result]:
        if queued.key not in self._in_use:
            self._in_use = {*self._versions_in_use(), queued.key}
        with self._changed:
            self._queue.insert(0 if is_urgent else len(self._queue), queued)
            self._changed.notify()
        return queued.future

    def _monitor(self) -> None:
        """Follow the workers as they come and go, and note a failure if all are gone or the scheduler is."""
        seen_s = time.monotonic() if self._workers else None
        while not self._closed.wait(POLL_S):
            try:
                self._list_workers()
            except HaltedError:
                self._failure = _SCHEDULER_LOST
                return
            if self._workers:
                seen_s = time.monotonic()
            elif seen_s and time.monotonic() - seen_s > NO_WORKERS_S:
                self._failure = f"the cluster has had no workers for {NO_WORKERS_S:g} s; start some"
                return

    def _list_workers(self) -> None:
        """Ask the scheduler for its workers. Mark those that are gone, and start threads for new ones."""
        try:
            if self._client.status != "running":
                raise ConnectionError
            listed = self._client.nthreads(callback_timeout=SILENT_SCHEDULER_S)
        except Exception:  # Dask has many ways to say that the connection has ended
            raise HaltedError(f"{self._scheduler}: {_SCHEDULER_LOST}") from None
        for address, known in self._workers.items():
            if address not in listed:
                log.warning("the worker %s is lost; its sessions will be trained again", address)
                known.is_lost = True
        workers = {address: known for address, known in self._workers.items() if not known.is_lost}
        for address in listed.keys() - workers.keys():
            new = workers[address] = _Worker(address, listed[address])
            for _ in range(new.threads + 1):  # one more, so that it has a job at hand while a result travels
                threading.Thread(target=self._serve, args=(new,), name="cluster", daemon=True).start()
        # Dask restarts a worker that runs out of memory, so without this limit the data would be sent for ever.
        self._failed_loads += sum(known.is_lost and not known.is_loaded for known in self._workers.values())
        if any(each.is_loaded for each in workers.values()):
            self._failed_loads = 0
        elif self._failed_loads >= MAX_LOSSES:
            self._failure = f"{MAX_LOSSES} workers were lost while they loaded the model and data; check their memory"
        self._workers = workers

    def _serve(self, target: _Worker) -> None:
        """Run jobs on one worker, one at a time, until it is lost or the simulation is over."""
        queued = None
        try:
            self._send_inputs(target)  # before taking a job, which a worker that is ready could run meanwhile
            while queued := self._take(target):
                try:
                    queued.future.set_result(self._train(target, queued))
                except FedwattError as error:  # the task's own fault, which counts only if this result is needed
                    queued.future.set_exception(error)
                finally:
                    with self._changed:
                        self._taken.remove(queued)
                queued = None
        except _LostError:
            if queued:
                self._retry(queued)
        except Exception as error:
            cause = str(error) if isinstance(error, FedwattError) else summary(error)
            fix = "check that it has this version of fedwatt[cluster], and any module that the task's code imports"
            self._failure = f"the worker {target.address} failed ({cause}); {fix}"

    def _take(self, target: _Worker) -> _Queued | None:
        """Wait for a job. Prefer a device that was not last on another worker, which has its frozen prefix cached."""
        with self._changed:
            while not (target.is_lost or self._closed.is_set()):
                if not self._queue:
                    self._changed.wait(POLL_S)
                    continue
                own = (each for each in self._queue if self._last_worker.get(each.job.lease.device, target) is target)
                queued = next(own, self._queue[0])
                self._queue.remove(queued)
                if queued.future.running() or queued.future.set_running_or_notify_cancel():
                    self._last_worker[queued.job.lease.device] = target
                    self._taken.add(queued)
                    return queued
        return None

    def _retry(self, queued: _Queued) -> None:
        """Put the job of a lost worker back in the queue, unless it has been on too many that were lost."""
        queued.losses += 1
        if queued.losses >= MAX_LOSSES:
            problem = f"{MAX_LOSSES} workers were lost while they trained {queued.job.lease.device}"
            self._failure = f"{problem}; check their memory"
            return
        with self._changed:
            self._queue.insert(0, queued)
            self._changed.notify()

    def _train(self, target: _Worker, queued: _Queued) -> Result:
        """Run a job on a worker, after sending it whatever it lacks."""
        while True:
            try:
                self._send_inputs(target)
                with target.sending:
                    if queued.key not in target.keys:
                        with self._changed:  # a job may outlast its session, if the engine discards that
                            in_use = self._in_use | {each.key for each in self._taken}
                        self._call(target, worker.keep_weights, queued.key, queued.weights, in_use)
                        target.keys = (target.keys & in_use) | {queued.key}
                result: Result = self._call(target, worker.train, queued.job, queued.key)
            except worker.MissingError as error:  # it was idle for long, or was started again at the same address
                with target.sending:
                    target.keys.discard(queued.key)
                    target.is_loaded = target.is_loaded and error.args == ("weights",)
            else:
                return result

    def _send_inputs(self, target: _Worker) -> None:
        """Send a worker the bundle and the data, unless it has them."""
        with target.sending:
            if target.is_loaded:
                return
            theirs, target.keys = self._call(target, worker.begin), set()
            if (ours := worker.software())["fedwatt"] != theirs["fedwatt"]:
                raise FedwattError(f"it has fedwatt {theirs['fedwatt']}, and this machine {ours['fedwatt']}")
            if ours != theirs:
                log.warning("%s has %s, and this machine %s; the result may differ", target.address, theirs, ours)
            for number, path in enumerate(self._archives):
                with path.open("rb") as file:
                    while chunk := file.read(CHUNK_BYTES):
                        self._call(target, worker.receive, number, file.tell() - len(chunk), chunk)
            self._call(target, worker.load, self._setup)
            target.is_loaded = True

    def _call(self, target: _Worker, function: Callable[..., Any], *arguments: object) -> Any:
        """Run `function(token, *arguments)` on a worker, and return its result."""
        from distributed import KilledWorker

        if self._is_gone(target):
            raise _LostError
        # The arguments are bound first, or Dask would search them for tasks of its own.
        call, key = partial(function, self._token, *arguments), f"fedwatt-{function.__name__}-{uuid.uuid4().hex}"
        future = self._client.submit(call, key=key, workers=[target.address])
        try:
            # A task that is pinned to a lost worker would wait for ever, so watch the worker while waiting.
            outcome = asyncio.run_coroutine_threadsafe(_result_of(future), self._client.loop.asyncio_loop)
            while not futures.wait([outcome], POLL_S).done:
                if self._is_gone(target):  # the release below ends `outcome`. Cancelling that makes Dask log an error.
                    raise _LostError
            return outcome.result()
        except (KilledWorker, futures.CancelledError):
            target.is_lost = True
            raise _LostError from None
        finally:
            future.release()

    def _is_gone(self, target: _Worker) -> bool:
        return target.is_lost or self._closed.is_set() or self._client.status != "running"
