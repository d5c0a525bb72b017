"""Gradient accumulation: takes a training step in micro-batches, for a device that lacks the memory for a whole batch.

The result is that of the whole batch, up to rounding. `fedwatt_wire.accumulation` says when and why.

It needs no graph of its own. The graph takes a plain SGD step on each micro-batch from the same weights, and the change
in the weights gives the gradient. An optimiser on the host then applies the weighted sum of those gradients.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fedwatt_agent.optimizers import Optimizer, optimizer_for
from fedwatt_agent.runtimes import Trainer
from fedwatt_agent.runtimes.noise import DeferredNoise
from fedwatt_wire import FedwattError
from fedwatt_wire.accumulation import TARGET
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import LocalConfig

WEIGHT_COPIES = 2  # beside the runtime's and the optimiser's: the current weights, and the sum of the gradients
# At this rate, the rounding of the weights hides no gradient. Dividing by a power of two rounds nothing.
_GRADIENT_STEP = LocalConfig(lr=2.0**20)
_SHARE_TOLERANCE = 1e-5  # for the rounding of divisors, which are sums in float32


class UnevenSharesError(FedwattError):
    """No weighted sum of these micro-batches gives the whole batch's loss."""

    def __init__(self) -> None:
        super().__init__("the terms of the loss weigh this batch's rows differently, so it cannot be split")


class MicroBatchTrainer:
    """A `Trainer` that runs another on a few rows at a time. The manifest must have an `accumulation`.

    `most_rows` returns the most rows of a micro-batch, given the length to which the batch is padded.
    """

    def __init__(self, trainer: Trainer, manifest: Manifest, most_rows: Callable[[int], int]) -> None:
        from fedwatt_agent.runtimes.onnx import SmallGraph

        assert manifest.accumulation is not None
        self.label, self._trainer, self._manifest, self._most_rows = trainer.label, trainer, manifest, most_rows
        self._accumulation = manifest.accumulation
        self._divisors = SmallGraph(manifest.accumulation.divisors)
        self._weights: list[Array] = []
        self._descents: list[Array] = []  # the negative gradients, summed over the micro-batches so far
        self._optimizer: Optimizer | None = None

    def start(self, weights: Iterable[Array], local: LocalConfig) -> None:
        self._weights, self._descents, self._optimizer = [], [], None  # free the old ones first
        self._weights = [np.array(array, order="C") for array in weights]
        self._descents = [np.zeros_like(array) for array in self._weights]
        self._optimizer = optimizer_for(local, self._weights)

    def step(self, batch: Sequence[Array | DeferredNoise], is_last: bool = False) -> float:
        """Take one step, and return its loss. Raise `UnevenSharesError` if it would not be that of the whole batch."""
        assert self._optimizer
        count = len(self._manifest.columns)
        columns, noise = [np.asarray(array) for array in batch[:count]], batch[count:]
        size, length = len(columns[0]), self._manifest.length_of(columns)
        pieces = math.ceil(size / self._most_rows(length))
        # The larger ones come first, so that the others fit into the blocks that the runtime has already.
        slices = [slice(rows[0], rows[-1] + 1) for rows in np.array_split(np.arange(size), pieces)]
        shares = self._shares(columns, slices) if pieces > 1 else [1.0]
        total_loss = 0.0 if any(shares) else math.nan
        for rows, share in zip(slices, shares, strict=True):
            micro_batch = [column[rows] for column in columns] + self._noise_of(noise, rows, size, length)
            self._trainer.start(self._weights, _GRADIENT_STEP)
            loss = self._trainer.step(micro_batch, is_last and rows is slices[-1])
            del micro_batch  # before the next one's random numbers are drawn
            if share:
                total_loss += share * loss
                self._add_descents(share)
            elif math.isinf(loss):  # with nothing to count, the loss should be 0 / 0
                raise UnevenSharesError
        self._optimizer.step(self._descents, is_last)
        if is_last:
            self._descents = []
        return total_loss

    def weights(self) -> list[Array]:
        return self._weights

    def _shares(self, columns: Sequence[Array], slices: Sequence[slice]) -> list[float]:
        """Return each micro-batch's share of the batch's divisors."""
        named = {f"d{index}": columns[index] for index in self._accumulation.inputs} | {TARGET: columns[-1]}
        whole, *parts = (
            np.array([*self._divisors.run({name: column[rows] for name, column in named.items()}).values()], np.float64)
            for rows in (slice(None), *slices)
        )
        with np.errstate(all="ignore"):
            shares = np.where(np.equal(parts, 0), 0, np.divide(parts, whole))  # by micro-batch and divisor
        if not np.isfinite(shares).all() or not np.allclose(shares, shares[:, :1], rtol=_SHARE_TOLERANCE, atol=0):
            raise UnevenSharesError
        return [float(share) for share in shares[:, 0]]

    def _noise_of(self, noise: Sequence[Array | DeferredNoise], rows: slice, size: int, length: int) -> list[Array]:
        """Return the random values that these `rows` would get in the whole batch, which has `size` rows."""
        arrays = []
        for values, entry, (count, power) in zip(
            noise, self._manifest.train_noise, self._accumulation.noise_groups, strict=True
        ):
            groups = count * length**power
            if width := (entry.size(1, length) - entry.size(0, length)) // groups:  # one row's values in one group
                firsts = range(0, groups * size, size)
                pieces = [values[(first + rows.start) * width : (first + rows.stop) * width] for first in firsts]
                arrays.append(np.concatenate(pieces) if groups > 1 else pieces[0])
            else:
                arrays.append(values[0 : entry.size(0, length)])
        return arrays

    def _add_descents(self, share: float) -> None:
        """Add this share of the last micro-batch's negative gradient to the sum. It overwrites the trainer's arrays."""
        with np.errstate(all="ignore"):  # the training loop reports weights that are no longer finite
            for total, new, old in zip(self._descents, self._trainer.weights(), self._weights, strict=True):
                new -= old
                new *= share / _GRADIENT_STEP.lr
                total += new
