"""Judges whether a runtime's training step is close enough to PyTorch's, for the parity check.

A tensor's update is its change in one step, and its size is the L2 norm. The limit on its error is the sum of:

- 2% of the update;
- the precision with which float32 stores the tensor;
- a multiple of PyTorch's own rounding error, which is the distance between PyTorch's results in float32 and float64;
- a floor, which is a small share of the largest update of any tensor.

PyTorch's rounding error is large in two cases. A deep network amplifies rounding. And a gradient that is
mathematically 0, such as that of a bias before a BatchNorm, consists of nothing but rounding error.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fedwatt_export.verification.snapshots import Snapshot
from fedwatt_wire.manifest import Array, Manifest

VALUE_TOLERANCE = 1e-4  # the error allowed in a loss, or in one value of a tensor
UPDATE_TOLERANCE = 0.02  # the error allowed in a tensor's update, as a share of that update
NEGLIGIBLE_SHARE = 1e-4  # the default floor, as a share of the largest update of any tensor
EPSILON = float(np.finfo(np.float32).eps)


class MismatchError(Exception):
    """A runtime's result is not PyTorch's."""


@dataclass(frozen=True)
class Outcome:
    """The loss of each step, and the weights after the last."""

    losses: Sequence[float]
    weights: Snapshot
    is_comparable: bool = True  # False if PyTorch gave no finite gradient


@dataclass(frozen=True)
class Strictness:
    """The parts of the limit on an error that differ between the parity check's trials."""

    rounding_factor: float  # the multiple of PyTorch's own rounding error
    floor_share: float = NEGLIGIBLE_SHARE  # the floor, as a share of the largest update of any tensor
    checks_parameter_values: bool = False  # also hold each single value to `VALUE_TOLERANCE`; suits only small steps


def max_difference(a: Array | float, b: Array | float) -> float:
    """Return the largest absolute difference between matching values, or 0 for empty arrays."""
    difference = np.subtract(a, b)
    return float(np.maximum(difference.max(initial=0), -difference.min(initial=0)))


def value_limit(expected: Array | float) -> float:
    """Return the largest difference that any one value may have. Values above 1 may differ in proportion."""
    return VALUE_TOLERANCE * float(np.abs(expected).max(initial=1))


def _norm(array: Array) -> float:
    """Return the L2 norm, summed in float64 so that neither huge nor tiny values are lost."""
    flat = np.ravel(array)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def _describe(error: float, update: float) -> str:
    """Put the error in a tensor's update into words, for the message."""
    if not math.isfinite(error):
        return "is not finite"
    return f"is off by {error / update:.1%}" if update else "should be 0"


class Comparison:
    """Compares outcomes with `expected`, PyTorch's outcome in float32. `start` is the weights before its last step."""

    def __init__(self, manifest: Manifest, start: Snapshot, expected: Outcome, strictness: Strictness) -> None:
        self._manifest, self._expected, self._strictness = manifest, expected, strictness
        # The weights are the parameters and then the buffers, so `zip` stops after the parameters.
        pairs = zip(manifest.parameters, expected.weights, start, strict=False)
        self._update_norms = [_norm(new - old) for _, new, old in pairs]

    def mismatches(self, given: Outcome, exact: Outcome | None = None) -> dict[str, str]:
        """Describe each quantity that differs too much, by name. `exact` is PyTorch's outcome in float64, if known."""
        exact = exact or self._expected
        return self._wrong_updates(given, exact) | self._wrong_values(given, exact)

    def relative_error(self, given: Outcome) -> float:
        """Return the error of all the parameters' updates together, as a share of their size."""
        indices = range(len(self._update_norms))
        error = math.hypot(*(_norm(given.weights[index] - self._expected.weights[index]) for index in indices))
        return error / (math.hypot(*self._update_norms) or 1.0)

    def _wrong_updates(self, given: Outcome, exact: Outcome) -> dict[str, str]:
        """Compare each parameter's update as a whole, by the limit that the module's docstring gives."""
        found, largest_update = {}, max(self._update_norms)
        for index, (tensor, update) in enumerate(zip(self._manifest.parameters, self._update_norms, strict=True)):
            expected = self._expected.weights[index]
            rounding = 0.0 if exact is self._expected else _norm(exact.weights[index] - expected)
            # If PyTorch's own gradient is mostly rounding error, the runtime's error can be many times as large.
            # Such a tensor gets the default floor, even in a trial that sets a lower one.
            is_noise = rounding > UPDATE_TOLERANCE * update
            floor = largest_update * (NEGLIGIBLE_SHARE if is_noise else self._strictness.floor_share)
            precision = 4 * EPSILON * _norm(expected)
            limit = UPDATE_TOLERANCE * update + precision + self._strictness.rounding_factor * rounding + floor
            error = _norm(given.weights[index] - expected)
            if not error <= limit:  # also true of NaN
                found[f"the update of {tensor.name}"] = _describe(error, update)
        return found

    def _values(self, *outcomes: Outcome) -> Iterator[tuple[str, list[Array | float]]]:
        """Yield each quantity that is compared value by value: its name, and its value in each of the outcomes."""
        for step, expected in enumerate(self._expected.losses):
            # If the loss ignores every label of the batch, PyTorch gives NaN for it, while every gradient stays right.
            if math.isfinite(expected):
                yield f"the loss of step {step + 1}", [outcome.losses[step] for outcome in outcomes]
        for index, tensor in enumerate(self._manifest.weights):
            # The parameters come before the buffers.
            if self._strictness.checks_parameter_values or index >= len(self._manifest.parameters):
                yield tensor.name, [outcome.weights[index] for outcome in outcomes]

    def _wrong_values(self, given: Outcome, exact: Outcome) -> dict[str, str]:
        """Compare the losses and the buffers value by value, and the parameters too if the strictness says so."""
        found = {}
        for name, (value, in_float32, in_float64) in self._values(given, self._expected, exact):
            rounding = max_difference(in_float64, in_float32)
            error = max_difference(value, in_float32)
            if not error <= value_limit(in_float32) + self._strictness.rounding_factor * rounding:
                found[name] = f"differs by {error:.2g}"
        return found
