"""The centralised baseline: one machine that has every device's rows and does as much training as the fleet."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np

from fedwatt_agent.data import Examples
from fedwatt_agent.data.padding import join
from fedwatt_agent.training.loop import DivergedError
from fedwatt_coordinator.simulation.training import Training
from fedwatt_coordinator.task.lr_schedule import scheduled
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.manifest import Array, Manifest


class _PooledData:
    """The rows of several datasets as one."""

    def __init__(self, parts: Sequence[Examples], manifest: Manifest) -> None:
        self._manifest = manifest
        self._parts, self._starts = parts, np.cumsum([0, *(part.size for part in parts)])
        self.size = int(self._starts[-1])

    def take(self, rows: Array) -> list[Array]:
        """Return a batch with its rows grouped by dataset. Their order within a batch does not change the gradient."""
        # `_starts` has the index of each dataset's first row, so this finds the dataset that each row is in.
        owners = np.searchsorted(self._starts, rows, "right") - 1
        pieces = [self._parts[part].take(rows[owners == part] - self._starts[part]) for part in np.unique(owners)]
        return join(self._manifest, pieces)


class CentralisedBaseline:
    """Trains its own copy of the model, to show what federating the training costs in quality.

    `parts` are the devices' datasets, not parts of the algorithm.
    """

    def __init__(self, task: Task, training: Training, parts: Sequence[Examples], weights: list[Array]) -> None:
        parts = [training.feed.for_training(part, task.local, seed) for seed, part in enumerate(parts)]
        # FedProx's proximal term is switched off, as there is no global model to stay close to.
        self._local, self._training = replace(task.local, proximal_mu=0.0), training
        self._data = _PooledData(parts, training.feed.manifest)
        self._max_versions = task.stop.max_versions
        # "control" is only a label, which gives the baseline a random stream of its own.
        self._rng, self._leftover_rows = Random(f"{task.seed}/control"), 0
        self.weights: list[Array] | None = weights  # None once it has diverged

    def catch_up(self, rows: int, version: int, *, is_replayed: bool = False) -> None:
        """Train on `rows` more rows, which is as many as the sessions from `version` did together, and at their rate.

        Rows that do not fill a batch are carried over to the next call. A call that `is_replayed` trains nothing.
        """
        steps, self._leftover_rows = divmod(self._leftover_rows + rows, min(self._local.batch_size, self._data.size))
        if steps and self.weights:
            local = replace(scheduled(self._local, version, self._max_versions), steps=steps, epochs=None)
            seed = self._rng.getrandbits(53)  # as many bits as the seeds that the engine gives to sessions
            if is_replayed:
                return
            try:
                self.weights = self._training.trained(self._data, self.weights, local, seed)
            except DivergedError:
                self.weights = None
