"""FedAdam and FedYogi (Reddi et al., 2021): adaptive server optimisers, without Adam's bias correction."""

import numpy as np

from fedwatt_coordinator.algorithms.builtin.elementwise import ElementwiseOptimizer
from fedwatt_wire.manifest import Array


class FedAdam(ElementwiseOptimizer):
    """Steps by `lr * m / (sqrt(v) + tau)`, where m and v are moving means of the deltas and of their squares."""

    moment_count = 2

    def __init__(self, lr: float = 0.01, beta1: float = 0.9, beta2: float = 0.99, tau: float = 1e-3) -> None:
        self.lr, self.beta1, self.beta2, self.tau = lr, beta1, beta2, tau

    def step_block(self, delta: Array, *moments: Array) -> Array:
        first_moment, second_moment = moments
        square = delta * delta
        self.update_second_moment(second_moment, square)
        first_moment *= self.beta1
        first_moment += np.multiply(1 - self.beta1, delta, out=delta)
        divisor = np.sqrt(second_moment, out=square)
        divisor += self.tau
        step = np.multiply(self.lr, first_moment, out=delta)
        step /= divisor
        return step

    def update_second_moment(self, moment: Array, square: Array) -> None:
        """Move the estimate of the delta's square towards `square`, which may be overwritten."""
        moment *= self.beta2
        moment += np.multiply(1 - self.beta2, square, out=square)


class FedYogi(FedAdam):
    """FedAdam with an additive change of the second moment, so that the effective rate cannot rise quickly."""

    def update_second_moment(self, moment: Array, square: Array) -> None:
        signs = np.sign(moment - square)
        square *= 1 - self.beta2
        moment -= np.multiply(square, signs, out=square)
