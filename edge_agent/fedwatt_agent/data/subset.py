"""Some of a file's rows: a device's share in a simulation, or those that it holds out."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedwatt_wire.manifest import Array

_GOLDEN = (5**0.5 - 1) / 2


class Examples(Protocol):
    @property
    def size(self) -> int: ...

    def take(self, rows: Array) -> list[Array]:
        """A batch, in the model's types and shapes."""


@dataclass(frozen=True)
class Subset:
    whole: Examples
    rows: Array

    @property
    def size(self) -> int:
        return len(self.rows)

    def take(self, rows: Array) -> list[Array]:
        return self.whole.take(self.rows[rows])


def hold_out(data: Examples, share: float, min_batch: int) -> tuple[Examples, Examples | None]:
    """The rows to train on, and those to score on. They are evenly spread, and stay the same as rows are appended."""
    if share:
        # By their place in the file, so that simulated devices which share a row all hold it out.
        is_held = (1 + (data.rows if isinstance(data, Subset) else np.arange(data.size))) * _GOLDEN % 1 < share
        if 0 < is_held.sum() <= data.size - min_batch:
            return Subset(data, np.flatnonzero(~is_held)), Subset(data, np.flatnonzero(is_held))
    return data, None
