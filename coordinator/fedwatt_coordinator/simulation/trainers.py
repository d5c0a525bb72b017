"""Where the sessions of a simulation really train: the interface, and this process's threads.

`cluster.py` implements it on Dask. A job's result depends only on the job, so it is the same wherever that runs.
"""

from collections.abc import Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Protocol

from fedwatt_agent.data import Examples
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.simulation.training import Result, Training
from fedwatt_coordinator.simulation.world import World
from fedwatt_wire import FedwattError
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import LocalConfig, Personalisation

# With less arithmetic than this in a step, threads would mostly wait for Python's global lock.
MIN_THREADED_OPERATIONS = 10**7


class HaltedError(FedwattError):
    """A job's result will not come, through no fault of the task. The simulation can be resumed."""


@dataclass(frozen=True)
class Job:
    """The computing of one session, apart from the device's data and the weights that it starts from.

    `carried` is the device's last residual, and `own` are its local tensors. Either may be empty. With `personal`, the
    session makes the device's personal model from the final one.
    """

    lease: Lease
    carried: Sequence[Array]
    own: Sequence[Array]
    personal: Personalisation | None = None
    scores_held_rows: bool = True

    def run(self, training: Training, data: Examples, held: Examples | None, weights: Sequence[Array]) -> Result:
        held = held if self.scores_held_rows else None
        if self.personal:
            return training.personalised(self.lease, self.personal, data, held, weights, self.own)
        return training.session(self.lease, data, held, weights, self.carried, self.own)


class Trainers(Protocol):
    """Runs jobs, each from the given `weights`. Only the simulator's own thread calls these methods."""

    @property
    def ahead(self) -> int:
        """How many jobs are worth starting before their results are needed."""

    def start(self, job: Job, weights: Sequence[Array]) -> Future[Result]:
        """Start a job whose result will be needed later."""

    def wait(self, future: Future[Result]) -> Result:
        """Return the result of a job that was started."""

    def run(self, job: Job, weights: Sequence[Array]) -> Result:
        """Return the result of a job that is needed now."""


class LocalTrainers:
    """Runs jobs in this process: on `threads` threads, which `stack` ends, if the steps of `local` are worth that."""

    def __init__(self, training: Training, world: World, local: LocalConfig, threads: int, stack: ExitStack) -> None:
        self._training, self._members, self.ahead = training, world.members, 0
        self._executor: Executor | None = None
        operations = world.step_operations(local).of(1, local.batch_size)
        is_costly = operations >= MIN_THREADED_OPERATIONS or world.bundle.manifest.prefix
        if threads > 1 and training.runtime == "onnx" and is_costly:
            self._executor, self.ahead = ThreadPoolExecutor(threads, "training"), 2 * threads
            stack.callback(self._executor.shutdown, cancel_futures=True)

    def start(self, job: Job, weights: Sequence[Array]) -> Future[Result]:
        assert self._executor
        return self._executor.submit(self.run, job, weights)

    def wait(self, future: Future[Result]) -> Result:
        return future.result()

    def run(self, job: Job, weights: Sequence[Array]) -> Result:
        member = self._members[job.lease.device]
        return job.run(self._training, member.data, member.held, weights)
