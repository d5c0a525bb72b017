"""The global model. Updates join a running sum, so memory does not depend on their number."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice

import numpy as np

from fedwatt_coordinator.aggregation import optimizers, shares
from fedwatt_coordinator.aggregation.balance import Balance
from fedwatt_coordinator.engine.events import Update
from fedwatt_coordinator.settings import Task
from fedwatt_wire.manifest import Array, Manifest


class GlobalModel:
    def __init__(self, task: Task, manifest: Manifest, weights: list[Array], version: int) -> None:
        self._task, self._count = task, len(manifest.parameters)
        self.weights, self.version = weights, version
        arrays = optimizers.STATE_ARRAYS[task.server.optimizer]
        self._state = [[np.zeros(tensor.shape) for _ in range(arrays)] for tensor in manifest.parameters]
        self._balance = Balance(task.server.slots) if task.auto_steps and not task.server.fednova else None
        self._buffers = {version: weights[self._count :]}

    @property
    def optimizer_state(self) -> list[Array]:
        """The live arrays, in float64."""
        return [array for arrays in self._state for array in arrays]

    def step(
        self, updates: Sequence[Update], read: Callable[[Update], Iterable[Array]], in_use: Container[int]
    ) -> None:
        """Make the next version. Updates may yet come from the versions `in_use`."""
        # Changes are small beside the weights, so float32 sums them to well within the weights' own rounding.
        count = self._count
        sums = [
            np.zeros(array.shape, np.float32 if at < count else np.float64) for at, array in enumerate(self.weights)
        ]
        step_shares = shares.step_shares(self._task, updates)
        if self._balance:
            lengths = [
                math.hypot(*(np.square(c, dtype=float).sum() ** 0.5 for c in islice(read(u), count))) for u in updates
            ]
            step_shares *= self._balance.stretches(updates, lengths)
        factors = zip(step_shares, shares.data_shares(self._task, updates), strict=True)
        for update, (step_share, data_share) in zip(updates, factors, strict=True):
            received = self._buffers[self.version - update.staleness]
            for at, (running, change) in enumerate(zip(sums, read(update), strict=True)):
                running += np.multiply(change, step_share if at < count else data_share, dtype=running.dtype)
                # Statistics are averaged as values. Stale changes would pile up, and make a variance negative.
                if update.staleness and at >= count and change.dtype.kind == "f":
                    running += data_share * np.subtract(received[at - count], self.weights[at], dtype=np.float64)
        weights = []
        for at, (old, mean) in enumerate(zip(self.weights, sums, strict=True)):
            if at < count:
                mean = optimizers.move(self._task.server, mean.astype(np.float64), self._state[at])
            elif old.dtype.kind != "f":
                mean = np.rint(mean).astype(old.dtype)
            weights.append(np.asarray(old + mean, old.dtype))
        self.weights, self.version = weights, self.version + 1
        self._buffers = {version: kept for version, kept in self._buffers.items() if version in in_use}
        self._buffers[self.version] = weights[count:]
