"""What runs a bundle's graphs on a device. A runtime's library is imported only when it is used."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Recipe


class Trainer(Protocol):
    @property
    def label(self) -> str:
        """What really runs the step, such as "onnx/cuda"."""

    def start(self, weights: Iterable[Array], recipe: Recipe) -> None:
        """Begin a session from `weights`, with no momentum carried over."""

    def step(self, batch: Sequence[Array], is_last: bool = False) -> float:
        """Train on the batch's columns and noise, and return its loss. After the last, working memory may be freed."""

    def weights(self) -> Iterable[Array]:
        """The current weights. They may be views that the next step overwrites."""
