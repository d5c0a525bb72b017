"""The known-answer test: a made-up training case that a device runs before it trusts a runtime.

Some runtimes compute wrong gradients without raising any error. At export, PyTorch's result for this case goes into the
manifest. Weights and inputs come from a fixed generator, and the result is a few numbers for each tensor, so the case
adds no download and holds nothing of the user's data.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedwatt_agent.runtimes import Trainer
from fedwatt_wire.manifest import Array, Column, KnownAnswer, Manifest

BATCH, STEPS = 4, 2
LENGTH = 8  # of made-up sequences, if the model leaves that free
# Made-up values repeat after this many. It is a prime, so that the repeats do not line up with a tensor's rows.
_PERIOD = 4099
_EPSILON = float(np.finfo(np.float32).eps)


def _pattern(seed: int, size: int, generator: np.random.RandomState | None = None) -> Array:
    """Return `size` repeatable values from 0 to 1. NumPy promises never to change this generator's stream.

    A `generator` that is given is seeded anew, which is far quicker than making one.
    """
    generator = generator or np.random.RandomState()
    generator.seed(seed % 2**32)
    return np.resize(generator.random_sample(min(size, _PERIOD)).astype(np.float32), size)


def _column(column: Column, limit: int | None, size: int, length: int, seed: int, is_cautious: bool) -> Array:
    """Return `size` made-up rows for one input or for the target. If it holds indices, they are below `limit`."""
    shape = (size, *column.shape_at(length))
    values = _pattern(seed, int(np.prod(shape))).reshape(shape)
    if column.dtype.startswith("float"):
        return values.astype(column.dtype)
    if limit and is_cautious:  # some columns of the array may index a smaller embedding than `limit` suggests
        limit = min(limit, 2)
    if limit or column.dtype == "uint8":
        return (values.astype(np.float64) * (limit or 256)).astype(column.dtype)
    # Other arrays are masks or lengths, and must leave something to learn from. So integers are all 1. Booleans are all
    # False, or all True in cautious data.
    return np.full(shape, column.dtype != "bool" or is_cautious, column.dtype)


def made_up_batch(manifest: Manifest, size: int, seed: int, length: int = LENGTH) -> list[Array]:
    """Return one training step's inputs, its target, and the random numbers that layers such as dropout need.

    An odd `seed` gives cautious data, with small indices and masks that are all true. Export uses that for a model
    which fails on the ordinary kind. Sequences get the length nearest to `length` that the model takes.
    """
    length = max(min(length, manifest.max_length or 1), manifest.min_length)
    limits = [*(column.limit for column in manifest.inputs), manifest.labels.classes if manifest.labels else None]
    columns, is_cautious = enumerate(zip(manifest.columns, limits, strict=True)), seed % 2 == 1
    # Each array gets a seed of its own: seed * 1000 plus its index, and another 100 for random numbers.
    batch = [_column(column, limit, size, length, seed * 1000 + at, is_cautious) for at, (column, limit) in columns]
    counts = (noise.size(size, length) for noise in manifest.train_noise)
    return batch + [_pattern(seed * 1000 + 100 + index, count) for index, count in enumerate(counts)]


def made_up_weights(manifest: Manifest, case: KnownAnswer) -> Iterator[Array]:
    """Yield repeatable values for each tensor of the weights, spread over its range in `case.ranges`."""
    generator = np.random.RandomState()
    for index, (tensor, (low, high)) in enumerate(zip(manifest.weights, case.ranges, strict=True)):
        # An arbitrary prime keeps the tensors' seeds apart.
        values = _pattern(case.seed + 7919 * index, tensor.size, generator)
        values *= high - low
        values += low
        yield values.astype(tensor.dtype, copy=False).reshape(tensor.shape)


@functools.cache
def _directions() -> list[Array]:
    """Return one period of each of the three random vectors on which an update is projected."""
    return [_pattern(seed, _PERIOD) - 0.5 for seed in range(3)]


def _sketch(new: Array, old: Array) -> tuple[float, ...]:
    """Summarise a tensor's update in five numbers. This overwrites `old`.

    They are the L2 norm of `old`, the L2 norm of the change, and three random projections of the change, which show
    whether its direction is right.
    """
    old_norm = float(np.linalg.norm(old))
    change = np.subtract(new, old, out=old).ravel()
    # The random vectors repeat every `_PERIOD` values. So first add up the change's pieces of that length, which gives
    # the same dot products without making a vector as large as the tensor.
    whole = len(change) // _PERIOD * _PERIOD
    folded = change[:whole].reshape(-1, _PERIOD).sum(0, dtype=np.float64)
    folded[: len(change) - whole] += change[whole:]
    # Uniform values, less 0.5 and times the square root of 12, have a mean of 0 and a variance of 1.
    projections = ((folded * direction).sum() * 12**0.5 for direction in _directions())
    return old_norm, float(np.linalg.norm(change)), *map(float, projections)


def solve(trainer: Trainer, manifest: Manifest, case: KnownAnswer) -> KnownAnswer:
    """Train on the case, and return a copy of it with this trainer's losses and sketches."""
    trainer.start(made_up_weights(manifest, case), case.recipe)
    # The seed moves in steps of 2, so that it stays odd or even: see `made_up_batch`.
    batches = (made_up_batch(manifest, BATCH, case.seed + 2 * step) for step in range(STEPS))
    losses = tuple(trainer.step(batch, is_last=step == STEPS) for step, batch in enumerate(batches, start=1))
    return replace(
        case, losses=losses, sketches=tuple(map(_sketch, trainer.weights(), made_up_weights(manifest, case)))
    )


def pooled_error(manifest: Manifest, given: KnownAnswer, known: KnownAnswer) -> float:
    """Return the relative error of the parameters' updates, as one figure for all of them."""
    ours, theirs = (np.array(answer.sketches[: len(manifest.parameters)]) for answer in (given, known))
    # Each projection of an error is about as large as that error's norm.
    errors = np.sqrt(np.square(ours[:, 2:] - theirs[:, 2:]).mean(1))
    sizes = _update_sizes(theirs)
    return float(np.sqrt(np.square(errors / sizes).mean()))


def _update_sizes(sketches: Array) -> Array:
    """Return the norm of each update, with the room that `find_error` gives a tensor that barely changes."""
    return np.asarray(sketches[:, 1] + 100 * _EPSILON * sketches[:, 0] + 0.005 * sketches[:, 1].max() + 1e-30)


def _find_quantized_error(manifest: Manifest, given: KnownAnswer, known: KnownAnswer, tolerance: float) -> str | None:
    """Compare the answers of a quantised graph, in which rounding makes every single projection noisy.

    The noise hardly changes an update's norm, so that is checked for each tensor. The direction is checked over all.
    """
    if not np.allclose(given.losses, known.losses, rtol=tolerance / 4, atol=tolerance / 10):
        return "the loss"
    ours, theirs = (np.array(answer.sketches[: len(manifest.parameters)]) for answer in (given, known))
    errors = np.abs(ours[:, 1] - theirs[:, 1]) / _update_sizes(theirs)
    for tensor, error in zip(manifest.parameters, errors, strict=True):
        if not error <= tolerance:  # also true of NaN
            return f"the update of {tensor.name}"
    return None if pooled_error(manifest, given, known) <= tolerance else "the direction of the update"


def find_error(manifest: Manifest, given: KnownAnswer, known: KnownAnswer, tolerance: float = 0.05) -> str | None:
    """Return what differs between the `given` answer and the `known` one, or None if they agree.

    Updates may differ by the share `tolerance`, because rounding can move a ReLU's input across zero and so change a
    gradient. Losses must agree 50 times more closely. The answer of a quantised graph brings a tolerance of its own.
    """
    if known.tolerance is not None:
        return _find_quantized_error(manifest, given, known, known.tolerance)
    if not np.allclose(given.losses, known.losses, rtol=tolerance / 50, atol=1e-6):
        return "the loss"
    # In a sketch, [0] is the tensor's norm, [1] the norm of its change, and the rest are projections of the change.
    largest = max(sketch[1] for sketch in known.sketches[: len(manifest.parameters)])
    for tensor, ours, theirs in zip(manifest.weights, given.sketches, known.sketches, strict=True):
        # A tensor that barely changes needs extra room: for float32's rounding of its own values, and for noise in
        # proportion to the largest change of any parameter.
        rounding = 100 * _EPSILON * theirs[0] + 0.005 * largest
        if not np.allclose(ours[1:], theirs[1:], rtol=0, atol=tolerance * (theirs[1] + rounding)):
            return f"the update of {tensor.name}"
    return None
