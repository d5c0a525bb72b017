"""What a device computes in one session. The agent and the simulator both run this code, so their results agree.

    score the held-out rows -> train -> delta -> device transforms -> clipping -> encoding -> offer

From the delta onward, the stages are generators that pass on one tensor at a time, so a device never holds a second
copy of the model. Only device transforms and clipping see all the parameters at once.

Clipping is for sessions with privacy terms. Such a session sends zeros where another would fail on its data, as the
failure itself would tell the coordinator something. If the terms have masking, that takes the place of encoding.

Error feedback makes up for lossy compression: what encoding lost from one delta, the *residual*, is added to the next.

*Local tensors* stay on the device. Its own values replace the received ones for scoring and training, and they are
taken out before the delta, so no later stage sees them.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from fedwatt_agent.data import DataError, Examples
from fedwatt_agent.data.images import PhotoChangedError
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.training import loop, row_floor
from fedwatt_agent.training.divergence import has_diverged
from fedwatt_agent.training.scoring import Evaluator
from fedwatt_agent.training.statistics import score_with_statistics
from fedwatt_agent.training.transforms import DeviceTransform, SessionInfo, TransformError, apply_transform
from fedwatt_privacy.clipping import clip
from fedwatt_wire.compression import encode, encode_with_feedback
from fedwatt_wire.files import blob_of
from fedwatt_wire.local_tensors import Split
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import Assign, Blob, LocalConfig, Offer, Score
from fedwatt_wire.privacy import Terms

log = logging.getLogger(__name__)

_TRANSFORM_STREAM = 1  # keeps the transforms' random numbers apart from those of training, which has the same seed


class ClientSession(ABC):
    """One session of the device named `device`, which has these `transforms` installed.

    A subclass says where the tensors are kept: in files on a real device, and in memory in a simulation.
    """

    # Whether to free the runtime's working memory after the last step, and to compute the delta in place of the trained
    # weights. A subclass may turn this off for speed.
    saves_memory = True

    def __init__(
        self, device: str, assign: Assign, manifest: Manifest, transforms: Mapping[str, DeviceTransform]
    ) -> None:
        self.device, self.assign, self.manifest, self._transforms = device, assign, manifest, transforms
        self.progress = loop.Progress()
        self._trained_local: list[Array] = []  # the new local tensors, which are kept once the delta is stored
        self.split = Split(manifest, assign.personal.local if assign.personal else ())

    @property
    def hides_data(self) -> bool:
        """Whether the session is under differential privacy, and so must not show by its time how much data it has."""
        return bool(self.assign.privacy and self.assign.privacy.mechanism)

    @abstractmethod
    def open_evaluator(self) -> Evaluator:
        """Return what scores held-out rows. The session drops it before training, so that its memory can be freed."""

    @abstractmethod
    def open_trainer(self) -> Trainer:
        """Return what runs the training steps, with the graph for this session's config loaded."""

    @abstractmethod
    def read_weights(self, *, writable: bool) -> Iterable[Array]:
        """Return the weights that the device received. ONNX Runtime needs `writable` ones, though it only reads."""

    @abstractmethod
    def read_residual(self) -> Iterable[Array]:
        """Return what compression lost in the session `assign.residual_of`, or nothing if that was not kept."""

    @abstractmethod
    def keep_residual(self, lost: Array) -> None:
        """Keep what compression `lost` from one tensor, for a later session. It is called for each tensor in order."""

    @abstractmethod
    def read_local(self) -> Sequence[Array]:
        """Return the device's local tensors, or nothing if it has not trained in this run yet."""

    @abstractmethod
    def keep_local(self, tensors: Sequence[Array]) -> None:
        """Keep the trained local tensors for the device's next session."""

    @abstractmethod
    def store_delta(self, changes: Iterator[Array]) -> Blob:
        """Keep `self.encode(changes)` for upload, and return its hash and size."""

    def scoring_budget_bytes(self) -> int | None:
        """Return the working memory for a batch of held-out rows, or None for the usual amount."""
        return None

    def report(self, progress: loop.Progress) -> None:
        """Take note of a finished step. A subclass may raise here to abandon the session."""
        self.progress = progress

    def run(self, data: Examples, held_out: Examples | None, min_rows: int) -> Offer:
        """Score `held_out`, train on `data`, store the delta, and return the offer.

        The offer is the message that announces the update. Its `stepping_s`, the time that the steps took, is left at 0
        for the caller to fill in. If the assignment `only_scores`, nothing is trained and the offered delta is empty.

        Raise `TrainingError` or `TransformError` if there is no update to send, which includes one that would rest on
        fewer than `min_rows` distinct rows. Raise `GraphError` if the model fails on the data.
        """
        assign, scored = self.assign, None
        own = self.read_local() if self.split.local else ()
        if held_out:
            scored = self.score(held_out, self.split.with_local(self.read_weights(writable=True), own), min_rows)
        if assign.only_scores:
            return Offer(assign.session, blob_of(b""), rows=data.size, score=scored)
        trainer, rows = self.open_trainer(), row_floor.CountedRows(data, self.manifest, min_rows)
        if assign.privacy:
            changes = self._protected(lambda: self._changes(trainer, rows, own), assign.privacy)
        else:
            changes = self._changes(trainer, rows, own)
        delta = self.store_delta(changes)
        if self._trained_local:
            self.keep_local(self._trained_local)
        done = self.progress
        return Offer(assign.session, delta, done.examples, done.steps, done.loss, data.size, score=scored)

    def _changes(self, trainer: Trainer, rows: row_floor.CountedRows, own: Sequence[Array]) -> Iterator[Array]:
        """Train, and return the change to each shared tensor after the device transforms."""
        local = self.assign.recipe
        losses = self.train(trainer, rows, self.split.with_local(self.read_weights(writable=True), own), local)
        if not rows.meets_floor:
            raise row_floor.too_little_work(local, rows.min_rows)
        if not self.progress.steps:
            raise loop.TrainingError("every label of its rows is ignored")
        # Copy them now, as the delta may overwrite the trainer's arrays.
        trained = [np.array(array) for array in self.split.local_of(trainer.weights())] if self.split.local else []
        if trained and has_diverged(trained, *losses):
            log.warning("%s: training diverged, so its local tensors stay as they were; lower local.lr", self.device)
            trained = []
        self._trained_local = trained
        changes = loop.delta(trainer, self.read_weights(writable=False), self.saves_memory)
        return self._transform(self.split.shared_of(changes))

    def _protected(self, train: Callable[[], Iterator[Array]], terms: Terms) -> Iterator[Array]:
        """Return the changes from `train`, clipped as the `terms` say. With their noise, a failure gives zeros."""
        shared = self.split.shared
        try:
            arrays = list(train())
        except (loop.TrainingError, TransformError, GraphError, DataError) as error:
            if not terms.mechanism or isinstance(error, PhotoChangedError):  # after that, the session starts again
                raise
            self.note_hidden_failure(error)
            self._trained_local, arrays = [], [np.zeros(tensor.shape, tensor.dtype) for tensor in shared.weights]
        if terms.clip_norm:
            clip(arrays[: len(shared.parameters)], terms.clip_norm)
        return iter(arrays)

    def note_hidden_failure(self, error: Exception) -> None:
        """Tell the device's owner of a failure that the coordinator must not learn of."""
        log.warning("%s: sending zeros, as under differential privacy it cannot report this: %s", self.device, error)

    def score(self, held_out: Examples, weights: Iterable[Array], min_rows: int) -> Score:
        budget_bytes, evaluator = self.scoring_budget_bytes(), self.open_evaluator()
        return score_with_statistics(
            evaluator, self.manifest, held_out, list(weights), self.assign.statistics, min_rows, (), budget_bytes
        )

    def train(
        self, trainer: Trainer, data: row_floor.CountedRows, weights: Iterable[Array], local: LocalConfig
    ) -> tuple[float | None, float | None]:
        """Run the training steps from `weights`, and report each. Return the first step's loss and the mean loss."""
        first_loss, progress = None, loop.Progress()
        terms = local, self.assign.seed, self.saves_memory
        for progress in loop.train(trainer, self.manifest, data, weights, *terms, hides_data=self.hides_data):
            first_loss = progress.loss if first_loss is None else first_loss
            # The loss goes into the session's log however the session ends. A loss over very few rows could reveal
            # them, so withhold it until `min_rows` distinct rows have been used.
            self.report(progress if data.meets_floor else replace(progress, loss=None))
        return first_loss, progress.loss

    def _transform(self, changes: Iterator[Array]) -> Iterator[Array]:
        """Apply the device transforms that the assignment names to the parameters' changes. Buffers pass unchanged."""
        assign = self.assign
        if not assign.transforms:
            return changes
        rng = np.random.default_rng([assign.seed, _TRANSFORM_STREAM])
        session = SessionInfo(self.device, assign.version, assign.recipe, rng)
        delta = {tensor.name: next(changes) for tensor in self.split.shared.parameters}
        for name in assign.transforms:
            delta = apply_transform(self._transforms[name], delta, session)
        return chain(delta.values(), changes)  # the buffers are still to come

    def encode(self, changes: Iterator[Array]) -> Iterator[bytes | memoryview]:
        """Yield the bytes to upload for each tensor, with error feedback if the assignment asks for it."""
        compression, shared = self.assign.compression, self.split.shared
        if not compression.keeps_residual:
            yield from encode(shared, compression.upload, changes)
            return
        for data, lost in encode_with_feedback(shared, compression.upload, changes, self.read_residual()):
            self.keep_residual(lost)
            yield data
