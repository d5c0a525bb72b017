"""Makes the known-answer test: a made-up training case, with PyTorch's result, that goes into the manifest.

A device runs it before it trusts its own runtime; see `fedwatt_agent.runtimes.known_answer`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedwatt_agent.runtimes import Trainer, known_answer
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_export.inspection.model_runner import MODEL_ERRORS
from fedwatt_export.model_spec import ModelSpec
from fedwatt_export.verification.eager import EagerTrainer
from fedwatt_export.verification.snapshots import make_room
from fedwatt_export.verification.tolerance import MismatchError
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import Array, KnownAnswer, Manifest
from fedwatt_wire.messages import LocalConfig

SEEDS = 6  # how many cases are tried
STRICT_TOLERANCE = 0.01  # a fifth of the error that devices accept, to leave room for their own rounding
LOOSE_TOLERANCE = 0.5  # an error beyond this is a fault, not rounding
NUDGE = 2.0**-20  # a relative change of a weight that is about as large as the rounding error of one layer
RAISED_BIASES = 1.0, 2.0  # a standard deviation or two of a normalised activation

Ranges = tuple[tuple[float, float], ...]  # the lowest and highest made-up value of each tensor


def safe_learning_rate(gradient_norm: float) -> float:
    """Return a learning rate that moves the weights by at most 0.05, so that any model survives a few steps."""
    return 0.05 / max(gradient_norm, 1.0)


def usual_range(array: Array) -> tuple[float, float]:
    """Return a range in which uniform values have about the array's mean and spread.

    For an integer or empty array, the range is a single value: 0, or the array's minimum if that is negative.
    """
    if array.dtype.kind != "f" or not array.size:
        return float(array.min(initial=0)), float(array.min(initial=0))
    reach = math.sqrt(3) * array.std()  # uniform values within ±r have a standard deviation of r / sqrt(3)
    return float(max(array.mean() - reach, array.min())), float(min(array.mean() + reach, array.max()))


class _RateChoosingTrainer(EagerTrainer):
    """Trains at a safe `rate` for its first gradient, whatever the config says. That saves a run to find one."""

    rate: float | None = None

    def _update(self) -> None:
        if self.rate is None:
            self.rate = self._sgd.param_groups[0]["lr"] = safe_learning_rate(self.gradient_norm)
        super()._update()


def _solved_in_pytorch(spec: ModelSpec, manifest: Manifest, case: KnownAnswer) -> KnownAnswer | None:
    """Return the case with a learning rate that suits it and with PyTorch's result, or None if that is not finite."""
    eager = _RateChoosingTrainer(spec, manifest)
    known = known_answer.solve(eager, manifest, case)
    if not eager.rate or not np.isfinite([eager.rate, *known.losses, *np.ravel(known.sketches)]).all():
        return None
    return replace(known, recipe=replace(case.recipe, lr=eager.rate))


def _scaled(ranges: Ranges, manifest: Manifest, factor: float) -> Ranges:
    """Scale the ranges of the parameters. The buffers, which follow them, keep theirs."""
    count = len(manifest.parameters)
    return (*((low * factor, high * factor) for low, high in ranges[:count]), *ranges[count:])


def _steadier(ranges: Ranges, manifest: Manifest) -> Ranges:
    """Return ranges on which a network amplifies rounding less: with `RAISED_BIASES`, or else a tenth the size.

    Rounding changes a gradient mostly by moving a ReLU's input across 0, and positive biases leave few inputs near it.
    They are tried first, since small weights also make the gradients of all but the last layers too small to judge.
    """
    biases = {at for at, tensor in enumerate(manifest.parameters) if tensor.name.endswith("bias")}
    if all(ranges[at] == RAISED_BIASES for at in biases):
        ranges = _scaled(ranges, manifest, 0.1)
    return tuple(RAISED_BIASES if at in biases else each for at, each in enumerate(ranges))


def _amplifies_rounding(spec: ModelSpec, manifest: Manifest, known: KnownAnswer) -> bool:
    """Return whether PyTorch misses its own answer when the weights change by no more than a few rounding errors."""
    nudged = replace(known, ranges=_scaled(known.ranges, manifest, 1 + NUDGE))
    again = known_answer.solve(EagerTrainer(spec, manifest), manifest, nudged)
    return known_answer.find_error(manifest, again, known, STRICT_TOLERANCE) is not None


def find_known_answer(
    spec: ModelSpec,
    bundle: Bundle,
    trainers: Sequence[Trainer],
    config: LocalConfig,
    like: KnownAnswer | None = None,
    step_error: float = 0.0,
) -> KnownAnswer | None:
    """Return a case that PyTorch can train on and every runtime gets right with room to spare, if there is one.

    At the usual size of its weights, a deep network amplifies rounding so much that no two machines agree on two steps
    of a small batch. So after a miss that rounding can explain, the next case has steadier weights.

    Two hints spare cases that would fail. `like` is the answer for another `config`, and the search starts from its
    seed and weights. `step_error` is the relative error of a runtime's step on the model's own weights.

    Raises `MismatchError` if there is no answer, and a runtime is far off several times without rounding as the cause.
    """
    manifest = bundle.manifest
    if like:
        first_seed, ranges = like.seed, like.ranges
    else:
        first_seed, ranges = 0, tuple(map(usual_range, bundle.initial_weights()))
        if step_error > STRICT_TOLERANCE / 10:  # a case has two steps, and each of its tensors must agree
            ranges = _steadier(ranges, manifest)
    errors = []  # for each failed case that rounding cannot explain, what a runtime got far wrong
    for seed in range(first_seed, first_seed + SEEDS):
        try:
            # The losses and the sketches (short summaries of the weights' change) are empty until it is solved.
            known = _solved_in_pytorch(spec, manifest, KnownAnswer(config, seed, ranges, (), ()))
            if known is None:
                continue
            make_room(manifest)
            given = [known_answer.solve(trainer, manifest, known) for trainer in trainers]
            if not any(known_answer.find_error(manifest, answer, known, STRICT_TOLERANCE) for answer in given):
                return known
            by_runtime = (known_answer.find_error(manifest, answer, known, LOOSE_TOLERANCE) for answer in given)
            far_off = next(filter(None, by_runtime), None)
            if far_off and not _amplifies_rounding(spec, manifest, known):
                errors.append(far_off)
            else:
                ranges = _steadier(ranges, manifest)
        except (*MODEL_ERRORS, GraphError):
            continue  # the model's own checks reject the made-up values
    if len(errors) > 1:
        raise MismatchError(f"{errors[0]} is wrong on other weights than the initial ones")
    return None
