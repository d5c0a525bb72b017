"""The training of simulated devices: the agent's own client session, on this machine's CPU and in its memory."""

import logging
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fedwatt_agent.data import DataError, Examples
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.training.client_session import ClientSession
from fedwatt_agent.training.feed import Feed
from fedwatt_agent.training.loop import Progress, TrainingError, train
from fedwatt_agent.training.personalising import personalise
from fedwatt_agent.training.row_floor import DEFAULT_MIN_ROWS
from fedwatt_agent.training.transforms import DeviceTransform, TransformError, by_name
from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.task.personal import for_training, split_of
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.compression import decode_parts, encoded_bytes
from fedwatt_wire.files import blob_of
from fedwatt_wire.manifest import EVAL_GRAPH, Array, step_kind
from fedwatt_wire.messages import Assign, Blob, LocalConfig, Offer, Personalisation
from fedwatt_wire.privacy import Terms
from fedwatt_wire.schema import as_text
from fedwatt_wire.statistics import Statistic

log = logging.getLogger(__name__)

NO_FILE = Blob("0" * 64, 0)  # a blob describes a transfer by hash and size, and nothing is transferred here


@dataclass
class Result:
    """How a simulated session ended: with an error message in `fault`, or with an `offer`.

    The offer is the message in which a real agent would describe its update. `delta` is the update as the coordinator
    would decode it. `residual` is what compression lost, which the device adds to its next delta (error feedback).
    `local` are the device's new local tensors, if it has any.
    """

    fault: str | None = None
    offer: Offer | None = None
    progress: Progress = field(default_factory=Progress)
    delta: Sequence[Array] = ()
    residual: Sequence[Array] = ()
    local: Sequence[Array] = ()


class Training:
    """Runs the sessions of all simulated devices. Every session applies all the device `transforms`, in order.

    Each thread has its own trainer, which uses one core, so the result does not depend on the number of threads.
    Without a `feed` that caches a frozen prefix, every step runs the whole model.
    """

    def __init__(
        self,
        bundle: Bundle,
        task: Task,
        transforms: Sequence[DeviceTransform] = (),
        statistics: tuple[Statistic, ...] = (),
        feed: Feed | None = None,
    ) -> None:
        self.statistics = statistics  # what every session adds to the score of its held-out rows
        self.bundle, self.compression, self.transforms = bundle, task.compression, by_name(transforms)
        # Training and evaluation each get 1 thread. `_kind` says which training graph to use: "sgd" or "momentum".
        self._runtimes, self._kind = RuntimeSelection(1, provider="cpu"), step_kind(task.local)
        self.runtime = self._runtimes.runtime(bundle.manifest, self._kind, task.local.batch_size)
        self.feed = feed or Feed(bundle.manifest, None)
        self.evaluator = OnnxEvaluator(self._path_of(EVAL_GRAPH), bundle.frozen(), 1) if task.local.holdout else None
        self._per_thread = threading.local()
        self.split = split_of(task.personal, bundle.manifest)
        self.personal = for_training(task.personal, self.split)
        self.delta_blob = replace(NO_FILE, size_bytes=encoded_bytes(self.split.shared, task.compression.upload))
        self.terms: Terms | None = None  # of the run's privacy. A delta is clipped here, but not yet masked.
        self.has_warned = False

    def _path_of(self, graph: str) -> Path:
        return self.bundle.folder / self.feed.file(graph)

    def trainer(self) -> Trainer:
        """Return the calling thread's trainer."""
        if not hasattr(self._per_thread, "trainer"):
            manifest, prefix = self.feed.manifest, self.feed.prefix
            self._per_thread.trainer = self._runtimes.open(self.runtime, manifest, self._kind, self._path_of, prefix)
        trainer: Trainer = self._per_thread.trainer
        return trainer

    def session(
        self,
        lease: Lease,
        data: Examples,
        held: Examples | None,
        weights: Sequence[Array],
        carried: Sequence[Array],
        own: Sequence[Array] = (),
    ) -> Result:
        """Run one session from `weights`. `held` are the held-out rows, and `carried` is the device's last residual.

        `own` are its local tensors. Unlike a real agent, it applies no row floor, because the owner of a real device
        can lower that floor.
        """
        session = _InMemorySession(self, lease, weights, carried, own)
        try:
            data = self.feed.for_training(data, lease.local, lease.seed)
            offer = session.run(data, held and self.feed.for_scoring(held), min_rows=0)
        except GraphError as error:
            raise DataError(f"simulation.data does not fit the model: {error}") from None
        except (TrainingError, TransformError) as error:
            return Result(as_text(str(error)), progress=session.progress)
        return Result(None, offer, session.progress, session.delta, session.residual, session.local)

    def personalised(
        self,
        lease: Lease,
        personal: Personalisation,
        data: Examples,
        held: Examples | None,
        weights: Sequence[Array],
        own: Sequence[Array],
    ) -> Result:
        """Make a device's personal model from the final `weights` and its `own` local tensors. Keep only the scores."""
        session = _InMemorySession(self, lease, weights, (), own)
        try:
            data = self.feed.for_training(data, lease.local, lease.seed)
            _, scores = personalise(session, personal, data, held and self.feed.for_scoring(held), DEFAULT_MIN_ROWS)
        except GraphError as error:
            raise DataError(f"simulation.data does not fit the model: {error}") from None
        except TrainingError as error:
            return Result(str(error), progress=session.progress)
        return Result(None, Offer(lease.session, blob_of(b""), personal=scores), session.progress)

    def trained(self, data: Examples, weights: Sequence[Array], local: LocalConfig, seed: int) -> list[Array]:
        """Return the weights after plain training, with no transforms or compression. May raise `DivergedError`.

        If the model has a frozen prefix, `data` must come from `feed`.
        """
        for _ in train(self.trainer(), self.feed.manifest, data, weights, local, seed, saves_memory=False):
            pass
        return [np.array(array) for array in self.trainer().weights()]


class _InMemorySession(ClientSession):
    """A client session whose tensors stay in memory. It leaves its results in `delta`, `residual` and `local`."""

    # An agent saves memory by reusing arrays. Here the delta outlives the session, so it needs arrays of its own.
    saves_memory = False

    def __init__(
        self, training: Training, lease: Lease, weights: Sequence[Array], carried: Sequence[Array], own: Sequence[Array]
    ) -> None:
        # Build the message that assigns a session to a real agent. Its two blobs and `lease_s` only govern transfers,
        # and are never read here.
        blob, lease_s = training.delta_blob, lease.deadline_s - lease.started_s
        terms = lease.version, blob, blob, lease.local, lease.seed, lease_s, training.compression, lease.residual_of
        assign = Assign(
            "simulated",
            lease.session,
            *terms,
            lease.only_scores,
            transforms=tuple(training.transforms),
            statistics=training.statistics,
            personal=training.personal,
            privacy=training.terms,
        )
        super().__init__(lease.device, assign, training.feed.manifest, training.transforms)
        self._training, self._weights, self._carried, self._own = training, weights, carried, own
        self.local: Sequence[Array] = ()
        self.delta: list[Array] = []
        self.residual: list[Array] = []

    def open_evaluator(self) -> OnnxEvaluator:
        assert self._training.evaluator  # rows are held out only if the task has local.holdout
        return self._training.evaluator

    def open_trainer(self) -> Trainer:
        return self._training.trainer()

    def read_weights(self, *, writable: bool) -> Sequence[Array]:
        return self._weights

    def note_hidden_failure(self, error: Exception) -> None:
        if not self._training.has_warned:  # once for the whole fleet
            self._training.has_warned = True
            super().note_hidden_failure(error)

    def read_residual(self) -> Sequence[Array]:
        return self._carried

    def keep_residual(self, lost: Array) -> None:
        self.residual.append(lost)

    def read_local(self) -> Sequence[Array]:
        return self._own

    def keep_local(self, tensors: Sequence[Array]) -> None:
        self.local = tensors

    def store_delta(self, changes: Iterator[Array]) -> Blob:
        encoding = self.assign.compression.upload
        # Without compression, encoding and decoding would change nothing, and only slow down short sessions.
        if encoding == "none":
            self.delta = list(changes)
        else:
            self.delta = decode_parts(self.split.shared, encoding, self.encode(changes))
        return self._training.delta_blob
