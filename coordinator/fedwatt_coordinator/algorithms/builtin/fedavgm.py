"""FedAvgM (Hsu et al., 2019): SGD with momentum on the server."""

import numpy as np

from fedwatt_coordinator.algorithms.builtin.elementwise import ElementwiseOptimizer
from fedwatt_wire.manifest import Array


class FedAvgM(ElementwiseOptimizer):
    """Steps by `lr` times the velocity, which is a sum of the aggregated deltas that decays by `momentum`."""

    moment_count = 1

    def __init__(self, lr: float = 1.0, momentum: float = 0.9) -> None:
        self.lr, self.momentum = lr, momentum

    def step_block(self, delta: Array, *moments: Array) -> Array:
        (velocity,) = moments
        velocity *= self.momentum
        velocity += delta
        return np.multiply(self.lr, velocity, out=delta)
