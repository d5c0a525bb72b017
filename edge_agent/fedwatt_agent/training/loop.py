"""The local training loop: it cuts a device's data into batches, and runs the training step on each."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, pairwise
from typing import Any

import numpy as np

from fedwatt_agent.data import Examples
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.noise import draw, draw_deferred
from fedwatt_agent.training.accumulation import MicroBatchTrainer
from fedwatt_wire import FedwattError
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import LocalConfig


class TrainingError(FedwattError):
    """A session gives no update. The coordinator gets this message too, so it must say nothing about the data."""


class DivergedError(TrainingError):
    """A weight has become NaN or infinite."""

    def __init__(self) -> None:
        super().__init__("training diverged to NaN or infinity; lower local.lr or scale the data")


@dataclass(frozen=True)
class Progress:
    """How far training has got. `loss` is the mean over the steps.

    `examples` counts each row once, and `batched` counts it each time that it is in a batch.
    """

    examples: int = 0
    steps: int = 0
    batched: int = 0
    loss: float | None = None


def _batch_size(size: int, local: LocalConfig, min_batch: int) -> int:
    """Return the configured batch size, raised to the model's `min_batch` and capped at the data's `size` rows."""
    return min(max(local.batch_size, min_batch), size)


def planned(size: int, local: LocalConfig, min_batch: int) -> Progress:
    """Return the steps and batched rows of a session on `size` rows, without running it."""
    batch_size = _batch_size(size, local, min_batch)
    if local.steps:
        return Progress(steps=local.steps, batched=local.steps * batch_size)
    steps, rest = divmod(size, batch_size)
    batched, epochs = size - rest, local.epochs or 1
    if rest >= min_batch:
        steps, batched = steps + 1, size
    return Progress(steps=epochs * steps, batched=epochs * batched)


def batches(size: int, local: LocalConfig, min_batch: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield the row numbers of each batch. Each pass over the `size` rows is a new shuffle.

    With `local.epochs`, a pass ends with a smaller batch of the rows that are left, if they are at least `min_batch`.
    With `local.steps`, every batch is full, and passes go on until there have been that many batches.
    """
    batch_size = _batch_size(size, local, min_batch)
    smallest = batch_size if local.steps else min_batch
    passes = count() if local.steps else range(local.epochs or 1)
    orders = (rng.permutation(size) for _ in passes)
    starts = range(0, size - smallest + 1, batch_size)
    return islice((order[start : start + batch_size] for order in orders for start in starts), local.steps)


def full_batches(size: int, local: LocalConfig, min_batch: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield what `batches` does, but with rows repeated to fill each batch if the data has too few."""
    return (np.resize(rows, max(local.batch_size, min_batch)) for rows in batches(size, local, min_batch, rng))


def noise_source(trainer: Trainer) -> Callable[..., list[Any]]:
    """Return the function that draws the random inputs of this trainer's steps. Each gives the same values."""
    return draw_deferred if isinstance(trainer, MicroBatchTrainer) else draw


def train(
    trainer: Trainer,
    manifest: Manifest,
    data: Examples,
    weights: Iterable[Array],
    local: LocalConfig,
    seed: int,
    saves_memory: bool = True,
    *,
    hides_data: bool = False,
) -> Iterator[Progress]:
    """Train from `weights`, and yield after each step so that the caller can report or stop.

    With `saves_memory`, the last step frees the runtime's working memory, which the next session must allocate again.
    With `hides_data`, every batch is full and training goes on if it diverges, so that its time shows neither that nor
    how many rows there are.
    """
    trainer.start(weights, local)
    used = np.zeros(data.size, bool)
    examples, step, batched = 0, 0, 0
    loss_sum, finite_losses = 0.0, 0
    rng, draw_noise = np.random.default_rng(seed), noise_source(trainer)
    row_numbers = (full_batches if hides_data else batches)(data.size, local, manifest.min_batch, rng)
    # Look one batch ahead to know which step is the last: there, `next_rows` is the empty array added at the end.
    for rows, next_rows in pairwise(chain(row_numbers, [np.empty(0)])):
        # A batch is a list of arrays: the model's inputs, the target, then random inputs such as for dropout.
        batch = data.take(rows)
        batch = batch + draw_noise(manifest.train_noise, len(rows), rng, manifest.length_of(batch))
        if manifest.labels and manifest.labels.is_ignored(batch[len(manifest.inputs)]).all():
            continue  # the loss ignores every label here, so there is nothing to learn, and it would likely be NaN
        step, batched = step + 1, batched + len(rows)
        loss = trainer.step(batch, is_last=saves_memory and len(next_rows) == 0)
        if math.isfinite(loss):
            loss_sum, finite_losses = loss_sum + loss, finite_losses + 1
        elif not hides_data and not all(np.isfinite(tensor).all() for tensor in trainer.weights()):
            # The loss alone proves nothing: a mean over no labels is NaN, while every gradient is finite.
            raise DivergedError
        if examples < data.size:
            # Count the rows that no earlier batch has had.
            examples += min(len(rows), data.size) - int(np.count_nonzero(used[rows[: data.size]]))
            used[rows] = True
        yield Progress(examples, step, batched, loss_sum / finite_losses if finite_losses else None)


def delta(trainer: Trainer, weights: Iterable[Array], saves_memory: bool = True) -> Iterator[Array]:
    """Yield what training added to each of the starting `weights`.

    With `saves_memory` the result overwrites the trainer's own arrays, and is valid only until it trains again.
    """
    for new, old in zip(trainer.weights(), weights, strict=True):
        if not np.isfinite(new).all():
            raise DivergedError
        yield np.subtract(new, old, out=new if saves_memory else np.empty_like(new))
