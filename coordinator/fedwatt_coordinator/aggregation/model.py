"""The global model: its latest weights, and the buffers of the versions that devices still train from."""

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from fedwatt_coordinator.algorithms import Context
from fedwatt_wire.local_tensors import Split
from fedwatt_wire.manifest import Array, Tensor


class GlobalModel:
    """Holds the latest version, and keeps the `version` and `weights` of the parts' context up to date.

    `weights` has the parameters and then the buffers, such as BatchNorm's statistics, in the manifest's order.
    `shared` leaves out the local tensors of `split`, as the context does. Those keep their initial values here.
    """

    def __init__(self, context: Context, weights: list[Array], version: int, split: Split | None = None) -> None:
        self._context, self._manifest, self.split = context, context.manifest, split or Split(context.manifest)
        self._buffers_by_version: dict[int, list[Array]] = {}
        self.version = version - 1  # `advance` adds 1
        self.advance(weights, ())

    def advance(self, weights: list[Array], versions_in_use: Container[int]) -> None:
        """Make `weights` the next version. Keep the buffers of the `versions_in_use`, as updates may come from them."""
        self.weights, self.version = weights, self.version + 1
        self.shared = list(self.split.shared_of(weights))
        self._buffers_by_version = {
            version: buffers for version, buffers in self._buffers_by_version.items() if version in versions_in_use
        }
        self._buffers_by_version[self.version] = self.shared[len(self._manifest.parameters) :]
        self._context.version = self.version
        self._context.weights = {  # broadcast_to gives a view that cannot be written to
            tensor.name: np.broadcast_to(array, array.shape)
            for tensor, array in zip(self._manifest.parameters, self.shared, strict=False)  # not the buffers
        }

    def buffers_at(self, staleness: int) -> list[Array]:
        """Return the buffers of the version that is `staleness` versions behind the latest."""
        return self._buffers_by_version[self.version - staleness]


def rebased_buffers(
    tensors: Sequence[Tensor], changes: Iterable[Array], received_buffers: list[Array], latest_buffers: list[Array]
) -> Iterator[tuple[Tensor, Array, bool]]:
    """Turn a device's changes to the buffers that it received into changes to the latest ones, in float64.

    A stale device trained from an older version. Adding such changes as they are would pile them up, and could make
    a variance negative. So for a floating-point buffer, the change becomes the device's final value minus the
    latest value. A variance that the device itself made negative is raised to 0, as it would make every output NaN.

    Yield each buffer, its change, and whether it was such a negative variance.
    """
    is_stale = received_buffers is not latest_buffers
    for tensor, sent, received, latest in zip(tensors, changes, received_buffers, latest_buffers, strict=True):
        change = np.asarray(sent, np.float64)
        is_negative = tensor.name.endswith("running_var") and bool((change < -np.maximum(received, 0)).any())
        if is_negative:
            change = np.maximum(change, -received)
        if is_stale and "float" in tensor.dtype:
            change = change + np.subtract(received, latest, dtype=np.float64)
        yield tensor, np.asarray(change), is_negative
