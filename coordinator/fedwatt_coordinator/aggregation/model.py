"""The global model. Updates join a running sum, so memory does not depend on their number."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedwatt_coordinator.aggregation import optimizers, robust, shares
from fedwatt_coordinator.aggregation.balance import Balance
from fedwatt_coordinator.aggregation.checks import BLOCK, part_of, squared_norm
from fedwatt_coordinator.aggregation.robust import Term
from fedwatt_coordinator.engine.events import Update
from fedwatt_coordinator.settings import Task
from fedwatt_wire.manifest import Array, Manifest


class GlobalModel:
    def __init__(
        self, task: Task, manifest: Manifest, weights: list[Array], version: int, scratch: Path | None = None
    ) -> None:
        self._task, self._count, self._scratch = task, len(manifest.parameters), scratch
        self._parts = [part_of(manifest, at) for at in range(len(weights))]
        self._variances = {at for at, tensor in enumerate(manifest.weights) if tensor.name.endswith("running_var")}
        self._negative: set[str] = set()
        self.weights, self.version = weights, version
        arrays = optimizers.STATE_ARRAYS[task.server.optimizer]
        self._state = [[np.zeros(tensor.shape) for _ in range(arrays)] for tensor in manifest.parameters]
        self._balance = Balance(task.server.slots) if task.auto_steps and not task.server.fednova else None
        self._buffers = {version: weights[self._count :]}

    @property
    def optimizer_state(self) -> list[Array]:
        """The live arrays, in float64."""
        return [array for arrays in self._state for array in arrays]

    def norm(self) -> float:
        return float(sum(map(squared_norm, self.weights[: self._count])) ** 0.5)

    def step(
        self,
        updates: Sequence[Update],
        read: Callable[[Update], Iterable[Array]],
        in_use: Container[int],
        left_out: int = 0,
    ) -> list[Update]:
        """Make the next version, and return the updates as they counted. More may come from the versions `in_use`."""
        count, server = self._count, self._task.server
        step_shares, data_shares = shares.step_shares(self._task, updates), shares.data_shares(self._task, updates)
        if self._balance:
            step_shares *= self._balance.stretches(updates, [u.norms[0] for u in updates])
        if server.aggregator != "mean":
            step_shares, data_shares = step_shares / data_shares, np.ones(len(updates))
        elif server.mode == "async":  # what is left of a buffer does not count for more
            step_shares *= len(updates) / (len(updates) + left_out)
        terms = (
            self._terms(u, read(u), *factors) for u, *factors in zip(updates, step_shares, data_shares, strict=True)
        )
        sums = (
            self._sum(terms)
            if server.aggregator == "mean"
            else robust.middle(server, terms, self.weights, self._scratch)
        )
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
        negative, self._negative = self._negative, set()
        return [u.noting("a negative variance counted as 0") if u.session in negative else u for u in updates]

    def _sum(self, terms: Iterable[Iterable[Term]]) -> list[Array]:
        # Changes are small beside the weights, so float32 sums them to well within the weights' own rounding.
        sums = [
            np.zeros(a.shape, np.float64 if part else np.float32)
            for a, part in zip(self.weights, self._parts, strict=True)
        ]
        for own in terms:
            for running, (array, factor) in zip(sums, own, strict=True):
                flat, values = running.reshape(-1), array.reshape(-1)
                for at in range(0, flat.size, BLOCK):  # a block's product stays in the processor's cache
                    flat[at : at + BLOCK] += np.multiply(values[at : at + BLOCK], factor, dtype=flat.dtype)
        return sums

    def _terms(self, update: Update, changes: Iterable[Array], step_share: float, data_share: float) -> Iterator[Term]:
        """What one update adds to each tensor."""
        for at, (change, part) in enumerate(zip(changes, self._parts, strict=True)):
            if part == 0:
                yield change, step_share
                continue
            received = self._buffers[self.version - update.staleness][at - self._count]
            term = np.multiply(change, update.has_buffers, dtype=np.float64)
            if at in self._variances and (term < -np.maximum(received, 0)).any():  # one would make every output NaN
                self._negative.add(update.session)
                term = np.maximum(term, -received)
            # Statistics are averaged as values. Stale changes would pile up, and make a variance negative.
            if update.staleness and part == 1:
                term = term + np.subtract(received, self.weights[at], dtype=np.float64)
            yield np.asarray(term), data_share
