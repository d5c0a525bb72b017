"""What a run has settled on for its [privacy] table. It is stored with the run, and never changes."""

from dataclasses import dataclass

from fedwatt_wire.privacy import Terms
from fedwatt_wire.schema import omit_if_default


@dataclass(frozen=True)
class Plan:
    """The `terms` that devices and keepers are given, and what only the coordinator needs.

    Attributes:
        devices: The size of the fleet for which it was made.
        goal: The number of updates in a full version. Under differential privacy, every sum is divided by it.
        min_devices: The fewest updates that make a version.
        epsilon: With `delta`, the guarantee. Both are None without differential privacy, as are the next two.
        noise_ratio: The L2 norm of all the noise in the weights, over the furthest that the updates can move them.
        server_lr: The server optimiser's rate, if that was derived.
        earlier_mu: The mu, together, of the runs with differential privacy that led to the starting weights.
    """

    terms: Terms
    devices: int
    goal: int
    min_devices: int
    epsilon: float | None = None
    delta: float | None = None
    noise_ratio: float | None = None
    server_lr: float | None = None
    earlier_mu: float = 0.0


omit_if_default(Plan, "earlier_mu")
