"""What runs a bundle's graphs on a device."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Recipe


class Trainer(Protocol):
    def start(self, weights: Iterable[Array], recipe: Recipe) -> None:
        """Begin a session from `weights`, with no momentum carried over."""

    def step(self, batch: Sequence[Array]) -> float:
        """Train on one batch and return its loss."""

    def weights(self) -> list[Array]:
        """The current weights. They may be views that the next step overwrites."""
