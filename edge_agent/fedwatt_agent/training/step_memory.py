"""Estimates the memory of a session, and fits its steps into what a device has.

A step is taken whole if that fits, and otherwise in micro-batches if the bundle says that those give the same result.
If neither fits, the device declines the session, and says what batch size would.

A GPU's memory is counted as the host's, which it is on phones and Jetsons.
"""

import functools
import math
import sys
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedwatt_agent.device.memory import Room
from fedwatt_agent.optimizers import OPTIMIZERS
from fedwatt_agent.runtimes import Trainer, known_answer
from fedwatt_agent.runtimes.noise import is_deferred
from fedwatt_agent.runtimes.prefix import BATCH_BYTES as PREFIX_BATCH_BYTES
from fedwatt_agent.training.accumulation import WEIGHT_COPIES, MicroBatchTrainer
from fedwatt_agent.training.eval_batching import BUDGET_BYTES, row_bytes
from fedwatt_agent.training.loop import TrainingError
from fedwatt_wire.frozen import blobs_of
from fedwatt_wire.manifest import FROZEN_FILE, WEIGHTS_FILE, Manifest, Runtime, graph_file, step_kind
from fedwatt_wire.messages import LocalConfig

# ONNX Runtime takes up to these multiples of the working memory that export has counted, as its free blocks fragment:
# for batches of one shape, and for those of many.
_SLACK, _WORST_SLACK = 1.25, 2.0
_ADVISED_SHARE = 0.97  # of the room, so that an advised batch size still fits when a little less is free
RUNTIME_BYTES = 50 * 10**6  # for ONNX Runtime's code and its form of a graph
_PYTORCH_BYTES = 340 * 10**6  # for importing ExecuTorch, which imports PyTorch
DEFAULT_BATCH_BYTES = 2**31  # the working memory that a phone can be expected to have for a batch
# Returns the length of the data's longest row. That takes a pass over the data, so it is called only if rows of the
# model's greatest length would not fit.
Longest = Callable[[], int | None]


class TooLittleMemoryError(TrainingError):
    """The device declines a session that needs `least_bytes`. That figure depends on the data, so it is not sent."""

    def __init__(self, message: str, least_bytes: float = math.inf) -> None:
        super().__init__(message)
        self.least_bytes = least_bytes


def _shortage(work: str, needed_bytes: float, room: Room) -> str:
    return (
        f"declined: {work} needs about {needed_bytes / 1e6:,.0f} MB of memory, and this device has "
        f"{room.size_bytes / 1e6:,.0f} MB for it (limited by {room.limit})"
    )


def default_batch_size(manifest: Manifest) -> int:
    """Return the batch size for a task that states none.

    For a model of free length, the usual size is halved until rows of the greatest length fit `DEFAULT_BATCH_BYTES`,
    and is at most what ExecuTorch takes. Other models keep the usual size.
    """
    batch_size = LocalConfig.batch_size
    if manifest.max_length is None or manifest.prefix:  # a frozen prefix runs on only a few rows at a time
        return batch_size
    per_row_bytes = _SLACK * manifest.train_bytes["momentum"].per_example
    while batch_size > 1 and batch_size * per_row_bytes > DEFAULT_BATCH_BYTES:
        batch_size //= 2
    return min(batch_size, manifest.executorch_max_batch or batch_size)


def _frozen_bytes(manifest: Manifest) -> int:
    return sum(blob.size_bytes for blob in blobs_of(manifest, [FROZEN_FILE]))


def _prefix_bytes(whole: Manifest) -> float:
    """Return the memory of running a frozen prefix, whose weights ONNX Runtime copies into a layout of its own."""
    if whole.prefix is None:
        return 0
    weights_bytes = sum(whole.frozen[index].size_bytes for index in whole.prefix.constants)
    needs = whole.prefix.working_bytes
    check_bytes = needs.at(known_answer.LENGTH).of(1, known_answer.BATCH)
    return weights_bytes + _SLACK * max(needs.of(1, 1), check_bytes, PREFIX_BATCH_BYTES)


@dataclass(frozen=True)
class ScoringMemory:
    """The memory of scoring held-out rows, beside a trainer that holds `held_bytes`. See `StepMemory` for the rest."""

    whole: Manifest
    manifest: Manifest
    held_bytes: int

    def needed_bytes(self, budget_bytes: float) -> float:
        """Return the peak memory if a batch gets this working memory. A trainer shares the frozen tensors."""
        shared_bytes = self.held_bytes or RUNTIME_BYTES + _frozen_bytes(self.manifest)
        own_bytes = self.manifest.files[WEIGHTS_FILE].size_bytes + _SLACK * budget_bytes
        return shared_bytes + _prefix_bytes(self.whole) + own_bytes

    def budget_bytes(self, room: Room, longest: Longest) -> int:
        """Return the working memory that a batch may take, or raise `TooLittleMemoryError` if none would fit."""

        def least_bytes(length: int | None) -> float:
            return self.needed_bytes(row_bytes(self.manifest, length) * self.manifest.min_batch)

        if least_bytes(None) > room.size_bytes and (needed_bytes := least_bytes(longest())) > room.size_bytes:
            shortage = _shortage("scoring a held-out row", least_bytes(None), room)
            raise TooLittleMemoryError(f"{shortage}; give it more, or use a smaller model", needed_bytes)
        return int(min((room.size_bytes - self.needed_bytes(0)) / _SLACK, BUDGET_BYTES))


@dataclass(frozen=True)
class StepMemory:
    """The memory of training steps with the `local` config on a `runtime`.

    `manifest` describes the graphs that run. It is `whole`, or that of its suffix if the prefix's output is cached.
    `may_split` is false once micro-batches have turned out not to suit the data.
    """

    whole: Manifest
    manifest: Manifest
    local: LocalConfig
    runtime: Runtime
    may_split: bool = True

    @property
    def batch_size(self) -> int:
        return max(self.local.batch_size, self.manifest.min_batch)

    @property
    def can_split(self) -> bool:
        """Whether micro-batches are exact and save memory. ExecuTorch sets aside the same memory for any batch."""
        return self.may_split and self.manifest.accumulation is not None and self.runtime == "onnx"

    @functools.cached_property
    def loaded_bytes(self) -> int:
        """The memory that a trainer holds between sessions."""
        graph = self.manifest.files[graph_file(self.runtime, step_kind(self.local))]
        planned_bytes = int(self._working_bytes(1, None)) if self.runtime == "executorch" else 0
        return RUNTIME_BYTES + graph.size_bytes + self._tensor_bytes + planned_bytes

    @property
    def fixed_bytes(self) -> float:
        """How much of the memory is sure not to lie in an arena. ExecuTorch has none."""
        return self.loaded_bytes if self.runtime == "onnx" else math.inf

    @functools.cached_property
    def _tensor_bytes(self) -> int:
        """The memory of the frozen tensors, the two sets of weights, and any momentum."""
        momentum_bytes = self._parameter_bytes if step_kind(self.local) == "momentum" else 0
        return _frozen_bytes(self.manifest) + 2 * self.manifest.files[WEIGHTS_FILE].size_bytes + momentum_bytes

    @functools.cached_property
    def _parameter_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.manifest.parameters)

    def needed_bytes(
        self, rows: int, length: int | None, micro_rows: int | None = None, slack: float = _SLACK
    ) -> float:
        """Return the peak memory of steps on `rows` rows of this `length`, whole or `micro_rows` at a time."""
        local = self.local
        copies = 1 if local.proximal_mu else 0  # of the parameters, beside the trainer's
        if micro_rows or local.needs_gradients:
            copies += OPTIMIZERS[local.optimizer].state_arrays(local)
        if micro_rows:
            copies += WEIGHT_COPIES
            working_bytes = slack * self._working_bytes(micro_rows, length) + self._batch_bytes(rows, length)
        elif self.runtime == "executorch":  # beyond its planned memory, tensors are copied on their way in and out
            working_bytes = _frozen_bytes(self.manifest) + self._parameter_bytes + self._batch_bytes(rows, length)
            working_bytes += 0 if "torch" in sys.modules else _PYTORCH_BYTES
        else:  # the known-answer check takes steps too
            check_bytes = self._working_bytes(known_answer.BATCH, known_answer.LENGTH)
            working_bytes = slack * max(self._working_bytes(rows, length), check_bytes)
        return self.loaded_bytes + copies * self._parameter_bytes + _prefix_bytes(self.whole) + working_bytes

    def _working_bytes(self, rows: int, length: int | None) -> float:
        """Return the memory of a graph's intermediate values. ExecuTorch always plans for its largest batch."""
        planned_bytes = 0
        if self.runtime == "executorch":
            rows, length = self.manifest.executorch_max_batch or rows, None
            planned_bytes = self.manifest.executorch_row_bytes * rows  # `train_bytes` may be for ONNX Runtime's graph
        needs = self.manifest.train_bytes[step_kind(self.local)].at(length)
        return max(max(needs.fixed - self._tensor_bytes, 0) + needs.per_example * rows, planned_bytes)

    def _batch_bytes(self, rows: int, length: int | None) -> int:
        """Return the memory of a whole batch's data, and of those of its random numbers that are drawn at once."""
        length = length or self.manifest.max_length or 1
        columns = ((column.shape_at(length), np.dtype(column.dtype)) for column in self.manifest.columns)
        counts = ((each.kind, each.size(rows, length)) for each in self.manifest.train_noise)
        data_bytes = sum(rows * math.prod(shape) * dtype.itemsize for shape, dtype in columns)
        return data_bytes + sum(4 * count for kind, count in counts if not is_deferred(kind, count))

    def plan(self, room: Room, size: int, longest: Longest) -> "Plan":
        """Return how to take the steps on data of `size` rows within `room`, or raise `TooLittleMemoryError`."""
        rows = min(self.batch_size, size)
        length = None if self.needed_bytes(rows, None, slack=_WORST_SLACK) <= room.size_bytes else longest()
        whole_bytes = self.needed_bytes(rows, length)
        if whole_bytes <= room.size_bytes:
            return Plan(self, rows, length, room.size_bytes)
        split_bytes = self.needed_bytes(rows, length, micro_rows=1) if self.can_split else math.inf
        if split_bytes <= room.size_bytes:
            return Plan(self, rows, length, room.size_bytes, is_split=True)
        raise TooLittleMemoryError(self._advice(room), min(whole_bytes, split_bytes))

    def _advice(self, room: Room) -> str:
        """Say what batch size would fit.

        The coordinator is told, so the figures are for full batches of the greatest length, and reveal no data.
        """
        rows, setting = self.batch_size, "set local.batch_size to"
        if self.runtime == "executorch":
            rows, setting = self.manifest.executorch_max_batch or rows, "export with --max-batch"

        def needed_bytes(rows: int) -> float:
            return replace(self, manifest=replace(self.manifest, executorch_max_batch=rows)).needed_bytes(rows, None)

        most_rows = bisect_right(range(1, rows), _ADVISED_SHARE * room.size_bytes, key=needed_bytes)
        fix = "no batch size would fit, so give it more memory or use a smaller model"
        if most_rows >= self.manifest.min_batch:
            fix = f"{setting} {most_rows} or less"
        work = f"a step of {rows} rows"
        if self.manifest.max_length:
            work, fix = f"{work} of {self.manifest.max_length} tokens", f"{fix}, or export with a lower --max-length"
        return f"{_shortage(work, needed_bytes(rows), room)}; {fix}"


@dataclass(frozen=True)
class Plan:
    """How to take steps on `rows` rows of up to this `length` within `room_bytes`: whole, or in micro-batches."""

    memory: StepMemory
    rows: int
    length: int | None
    room_bytes: float
    is_split: bool = False

    @property
    def micro_rows(self) -> int | None:
        """The most rows in a micro-batch of the longest rows, or None if steps are taken whole."""
        return self.most_rows(self.length) if self.is_split else None

    def needed_bytes(self, slack: float = _SLACK) -> float:
        return self.memory.needed_bytes(self.rows, self.length, self.micro_rows, slack)

    def most_rows(self, length: int | None) -> int:
        """Return the most rows of this length in a micro-batch. They leave room for the worst fragmentation."""
        needed_bytes = functools.partial(self.memory.needed_bytes, self.rows, length, slack=_WORST_SLACK)
        return max(bisect_right(range(1, self.rows + 1), self.room_bytes, key=needed_bytes), 1)

    def apply(self, trainer: Trainer) -> Trainer:
        """Set a runtime's trainer up for this plan, and return the trainer that takes the steps."""
        if hasattr(trainer, "is_short_of_memory"):
            trainer.is_short_of_memory = self.needed_bytes(_WORST_SLACK) > self.room_bytes
        if self.is_split:
            return MicroBatchTrainer(trainer, self.memory.manifest, functools.cache(self.most_rows))
        return trainer
