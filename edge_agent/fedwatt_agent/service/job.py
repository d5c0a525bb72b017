"""One session on the agent's training thread."""

import hashlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedwatt_agent.data import DataError, Examples
from fedwatt_agent.data.images import PhotoChangedError
from fedwatt_agent.data.padding import row_lengths
from fedwatt_agent.data.source import Arrays
from fedwatt_agent.device.local_store import LocalStore, forget_run
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.service.residuals import Residuals
from fedwatt_agent.service.workspace import Workspace
from fedwatt_agent.training.accumulation import UnevenSharesError
from fedwatt_agent.training.client_session import ClientSession
from fedwatt_agent.training.loop import Progress, TrainingError
from fedwatt_agent.training.personalising import personalise
from fedwatt_agent.training.scoring import Evaluator
from fedwatt_agent.training.step_memory import TooLittleMemoryError
from fedwatt_common.cpu_time import ThreadClock
from fedwatt_wire.compression import decode, view
from fedwatt_wire.files import blob_of
from fedwatt_wire.frozen import load_frozen
from fedwatt_wire.manifest import EVAL_GRAPH, Array
from fedwatt_wire.messages import Assign, Blob, Offer, Stale
from fedwatt_wire.privacy import Ticket

if TYPE_CHECKING:
    from fedwatt_agent.service.worker import Worker

log = logging.getLogger(__name__)

MAX_READINGS = 3  # of a folder of photos that keeps changing during one session


class Job(ClientSession):
    """A session on the training thread, with its tensors in the agent's state folder.

    The agent's thread reads `progress`, `runtime`, `stepping_s`, `prefix_rows` and `cpu_s` meanwhile, and sets
    `is_cancelled` and `stale`.

    `workspace` is that of its task, or None for a delivery that uses no data.
    """

    def __init__(self, worker: "Worker", assign: Assign, workspace: Workspace | None) -> None:
        super().__init__(worker.device, assign, worker.cache.manifest(assign), worker.transforms)
        self._worker, self.result = worker, Future[Offer]()
        self._task_workspace, self._residuals = workspace, Residuals(worker.cache.folder, assign.task)
        self.runtime, self.is_cancelled = "", False
        self.stale: Stale | None = None
        self._ticket: Ticket | None = None
        self.stepping_s = self._stepping_since_s = self.cpu_s = 0.0
        self.prefix_rows: int | None = None
        self._scored_prefix_rows = 0  # the rows that went through the prefix before the first step

    @property
    def _workspace(self) -> Workspace:
        assert self._task_workspace
        return self._task_workspace

    def resolve(self) -> None:
        """Run the session, and put its offer or its error into `result`. Call it on the training thread."""
        try:
            self.result.set_result(self.execute())
        except BaseException as error:
            self.result.set_exception(error)

    def execute(self) -> Offer:
        """Load the data and run the session."""
        self._clock = ThreadClock(self._worker.runtimes.threads)
        self._stop_if_cancelled()
        if not self.assign.uses_data:
            return self._keep_final_model(None, None)
        source = self._workspace.fetch_data()
        try:
            return self._run_within_memory(source)
        except GraphError as error:
            raise DataError(f"{source} does not fit the model: {error}") from None
        finally:
            self.cpu_s = self._clock.update()

    def _run_within_memory(self, source: Path | Arrays) -> Offer:
        """Run the session. If it runs out of memory or cannot be split, start over with another plan, or decline."""
        trainers = self._workspace.trainers
        while True:
            try:
                return self._run_on(source)
            except UnevenSharesError as error:
                log.info("%s", error)
                trainers.stop_splitting()
                continue
            except MemoryError:
                log.warning("an allocation failed, so the session starts again with less memory, if it can")
            if not trainers.plan_for_less():  # out here, the error no longer holds on to the trainer
                raise TooLittleMemoryError("declined: it ran out of memory before it could train; free some")

    def _run_on(self, source: Path | Arrays) -> Offer:
        """Run the session. If its owner changes or removes a photo meanwhile, read the folder again and start over."""
        workspace, assign, whole = self._workspace, self.assign, self.split.manifest
        for _ in range(MAX_READINGS):
            try:
                self._training, self._held_out = workspace.split_data(source, assign, whole, self._checkpoint)
                with workspace.feed(whole, assign.recipe, self._checkpoint) as feed:
                    self._feed, self.manifest = feed, feed.manifest
                    training = feed.for_training(self._training, assign.recipe, assign.seed)
                    held_out = self._held_out and feed.for_scoring(self._held_out)
                    if assign.final:
                        return self._keep_final_model(training, held_out)
                    return replace(self.run(training, held_out, self._worker.min_rows), ticket=self._ticket)
            except PhotoChangedError as error:
                log.info("%s", error)
                workspace.close_data()
        raise TrainingError("its data kept changing during the session")

    def _longest(self, data: Examples | None) -> int | None:
        """Return the length of the longest row, if the graphs that run leave that free."""
        return int(row_lengths(self.split.manifest, data).max()) if data and self.manifest.max_length else None

    def _checkpoint(self) -> None:
        """Update the CPU time, and raise `CancelledError` if the job has been cancelled."""
        self.cpu_s = self._clock.update()
        self._stop_if_cancelled()

    def _keep_final_model(self, data: Examples | None, held_out: Examples | None) -> Offer:
        """Store the model of a delivery with any personal one, and return the empty offer that says so."""
        weights, scores = None, None
        if personal := self.assign.personal:
            weights, scores = personalise(self, personal, data, held_out, self._worker.min_rows)
            self._stop_if_cancelled()
        replaced = self._worker.models.keep(self.assign, self.split.manifest, self._worker.cache, weights)
        if replaced and replaced.task and self.assign.task and replaced.run != self.assign.run:
            forget_run(self._worker.folder, replaced.run)  # or a task's repeats would crowd out other tasks' tensors
        self.cpu_s = self._clock.update()
        return Offer(self.assign.session, blob_of(b""), personal=scores)

    def open_evaluator(self) -> Evaluator:
        from fedwatt_agent.runtimes.onnx import OnnxEvaluator

        cache, threads = self._worker.cache, self._worker.runtimes.threads
        graph = cache.path(self.manifest.files[EVAL_GRAPH])
        return OnnxEvaluator(graph, load_frozen(self.manifest, cache.folder), threads)

    def scoring_budget_bytes(self) -> int:
        return self._workspace.trainers.scoring_budget_bytes(
            self.assign, self._feed, partial(self._longest, self._held_out)
        )

    def open_trainer(self) -> Trainer:
        data = self._training
        rows = max(data.size, self.assign.recipe.batch_size) if self.hides_data else data.size
        trainer = self._workspace.trainers.open(self.assign, self._feed, rows, partial(self._longest, data))
        self.runtime, self._stepping_since_s = trainer.label, time.monotonic()
        if features := self._feed.features:
            self._scored_prefix_rows = features.computed_rows
        return trainer

    def read_weights(self, *, writable: bool) -> Iterable[Array]:
        encoding, path = self.assign.compression.download, self._worker.cache.path(self.assign.weights)
        return decode(self.manifest, encoding, path.open("rb")) if writable else view(self.manifest, encoding, path)

    def read_residual(self) -> Iterable[Array]:
        return self._residuals.read(self.assign.residual_of, self.split.shared)

    def keep_residual(self, lost: Array) -> None:
        self._residuals.append(self.assign.session, lost)

    def read_local(self) -> list[Array]:
        return self._local_store().read()

    def keep_local(self, tensors: Sequence[Array]) -> None:
        self._local_store().write(tensors)

    def store_delta(self, changes: Iterator[Array]) -> Blob:
        """Write the encoded delta to its file, and return its hash and size.

        First delete every residual of this task except the one that this session adds to its delta.
        """
        delta_path, digest = self._worker.delta_path, hashlib.sha256()
        self._residuals.keep_only(self.assign.residual_of)
        blocks: Iterable[bytes | memoryview]
        if self.assign.privacy and self.assign.privacy.masking:
            self._ticket, blocks = self._worker.masker.mask(self, changes, self.stale)
        else:
            blocks = self.encode(changes)
        # Overwrite in place: ext4 flushes a file that was emptied and filled again, which wears a phone's flash.
        delta_path.touch()
        with delta_path.open("r+b") as file:
            for data in blocks:
                file.write(data)
                digest.update(data)
            return Blob(digest.hexdigest(), file.truncate())  # cuts off any old tail, and returns the new size

    def report(self, progress: Progress) -> None:
        """Update the counters that the agent's thread reads. Raise `CancelledError` if the job has been cancelled."""
        self.progress, self.stepping_s = progress, time.monotonic() - self._stepping_since_s
        if features := self._feed.features:
            self.prefix_rows = features.computed_rows - self._scored_prefix_rows
        self._checkpoint()

    def _stop_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise CancelledError

    def _local_store(self) -> LocalStore:
        return LocalStore(self._worker.folder, self.assign.run, self.split, self.assign.dataset)
