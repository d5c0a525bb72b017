"""Chooses the batch sizes of the parity check, so that a large model is checked in little time and memory.

A wrong gradient shows as well on 2 rows as on 8, but a small model gets the larger batches, which cost it nothing.
"""

from dataclasses import dataclass

from fedwatt_wire.manifest import Manifest

MAX_ROWS = 16
MAX_STEP_OPERATIONS = 25 * 10**9
MAX_STEP_BYTES = 256 * 2**20
# The parity check takes dozens of steps, half of them in PyTorch, which needs several times the memory of the graph.
PARITY_SHARE = 0.25


@dataclass(frozen=True)
class BatchSizes:
    """The rows of a `usual` and of a `large` batch."""

    usual: int
    large: int

    @classmethod
    def of(cls, manifest: Manifest, length: int | None, share: float = 1.0) -> "BatchSizes":
        """Return the largest sizes within a `share` of the limits, for rows of this `length`, but at least 2 and 4.

        A model that normalises over the batch, and so has a `min_batch` of 2, needs twice that to round well.
        """
        limits = (manifest.train_operations, MAX_STEP_OPERATIONS), (manifest.train_bytes, MAX_STEP_BYTES)
        affordable = min(int(share * limit) // max(costs["sgd"].at(length).per_example, 1) for costs, limit in limits)
        large = max(min(affordable, MAX_ROWS), 4 * manifest.min_batch)
        return cls(large // 2, large)

    @property
    def session(self) -> tuple[int, ...]:
        """The size of each step of a session. It changes once, as at the end of a device's data."""
        return self.usual, self.usual, self.large
