"""Keeps the parity check's copies of the weights on disk, and only one trainer at a time in memory.

A check compares half a dozen sets of weights, and a trainer holds up to eight more while it takes a step.
"""

import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedwatt_agent.runtimes import Trainer, known_answer
from fedwatt_common.allocator import trim_heap
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import LocalConfig
from fedwatt_wire.tensor_bytes import bytes_of

MAX_UNTRIMMED_BYTES = 320 * 2**20  # a step of up to this size finds room in the heap that PyTorch has freed


def make_room(manifest: Manifest) -> None:
    """Return the memory that PyTorch has freed to the system, if the runtime that goes next could not reuse it.

    That is avoided where it can be, since PyTorch's next step then takes half as long again to get its pages back.
    """
    if manifest.train_bytes["momentum"].of(1, known_answer.BATCH) > MAX_UNTRIMMED_BYTES:
        trim_heap()


class Snapshot:
    """A copy of some arrays in a nameless file in `folder`. Each array is read from there whenever it is wanted."""

    def __init__(self, arrays: Iterable[Array], folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._entries = []
        for array in arrays:
            self._entries.append((self._file.tell(), array.shape, array.dtype.newbyteorder("<")))
            self._file.write(bytes_of(array))

    def __getitem__(self, index: int) -> Array:
        offset, shape, dtype = self._entries[index]
        array = np.empty(shape, dtype)
        self._file.seek(offset)
        self._file.readinto(bytes_of(array))
        return array

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self._entries)))


class PerSessionTrainer:
    """A `Trainer` that calls `load` for each session, and drops the loaded trainer after the session's last step."""

    def __init__(self, load: Callable[[], Trainer], folder: Path) -> None:
        self._load, self._folder = load, folder
        self._trainer: Trainer | None = load()
        self._last_weights: Iterable[Array] = ()
        self.label = self._trainer.label

    def start(self, weights: Iterable[Array], local: LocalConfig) -> None:
        self._trainer = self._trainer or self._load()
        self._trainer.start(weights, local)

    def step(self, batch: Sequence[Array], is_last: bool = False) -> float:
        assert self._trainer, "only `start` may follow the last step"
        loss = self._trainer.step(batch, is_last)
        if is_last:
            self._last_weights, self._trainer = Snapshot(self._trainer.weights(), self._folder), None
        return loss

    def weights(self) -> Iterable[Array]:
        return self._trainer.weights() if self._trainer else self._last_weights
