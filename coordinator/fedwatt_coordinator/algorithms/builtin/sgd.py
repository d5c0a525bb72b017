"""Plain SGD on the server. With its default rate of 1 it applies the aggregate as it is, as FedAvg does."""

import numpy as np

from fedwatt_coordinator.algorithms.builtin.elementwise import ElementwiseOptimizer
from fedwatt_wire.manifest import Array


class Sgd(ElementwiseOptimizer):
    """Steps by `lr` times the aggregated delta."""

    def __init__(self, lr: float = 1.0) -> None:
        self.lr = lr

    def step_block(self, delta: Array, *moments: Array) -> Array:
        return np.multiply(self.lr, delta, out=delta)
