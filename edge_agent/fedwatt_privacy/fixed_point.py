"""Turns an update into 32-bit integers that can be masked and summed, and such a sum back into a mean.

Each parameter becomes one word. The device applies every weight itself, as a keeper that weighted the masks unequally
would reveal the low bits of single updates.

With differential privacy, that is all. Every update has the same weight, and values are rounded towards zero so that
the norm cannot grow.

Without it, updates are weighted, so the words go on with a few *wide* values: the weight, the examples, the loss, the
update's size and the buffers, such as BatchNorm's statistics. Those have no useful bound, so each takes several words.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fedwatt_privacy.clipping import blocks_of
from fedwatt_wire.manifest import Array, Manifest, Tensor
from fedwatt_wire.privacy import MAX_SUM, Terms

WORD = np.dtype("<u4")  # as words travel
# A wide value is a whole number of `_WIDE_UNIT`, cut into digits. The digits of 2**14 devices add up within `MAX_SUM`.
_DIGITS, _DIGIT_BITS, _WIDE_UNIT = 5, 14, 2.0**-24
_DIGIT_VALUES = 2.0 ** (_DIGIT_BITS * np.arange(_DIGITS))
_MAX_WIDE = 2.0 ** (_DIGIT_BITS * _DIGITS)
_MAX_FACTOR = 2.0**40  # by which a change is multiplied, so that this fits a wide value


@dataclass(frozen=True)
class Contribution:
    """What one device adds to a sum.

    `changes` has an array for each parameter and buffer, and `received_buffers` the buffers that it trained from.
    `staleness` is the number of versions that it knows to have been made meanwhile. Without noise, a `scale` replaces
    that of the terms.
    """

    changes: Sequence[Array]
    received_buffers: Sequence[Array] = ()
    examples: int = 0
    loss: float | None = None
    staleness: int = 0
    scale: float | None = None


class _Totals(NamedTuple):
    """The wide values before the buffers. `factor` is what turned the changes into integers, and so their weight.

    `size` is the `weight` times the largest change. `with_loss` is the `examples` if there is a loss, or else 0.
    """

    devices: float
    lowered: float  # the devices whose `factor` is lower than their weight calls for
    factor: float
    weight: float
    size: float
    examples: float
    with_loss: float
    loss_sum: float


_TOTALS = len(_Totals._fields)


@dataclass(frozen=True)
class Mean:
    """What a sum gives the coordinator: the mean `delta` by parameter name, and the new `buffers`.

    `examples` is the total behind it and `loss` their mean. `size` is the mean of each update's weight times its
    largest change, and `lowered` counts the updates that were too large for their full weight. With differential
    privacy, none of these is known.
    """

    delta: dict[str, Array]
    buffers: list[Array]
    examples: float = 0.0
    loss: float | None = None
    size: float = 0.0
    lowered: int = 0


def word_count(manifest: Manifest, terms: Terms) -> int:
    """Return the length of a masked update, in 32-bit words."""
    wide = 0 if terms.mechanism else _TOTALS + sum(tensor.size for tensor in manifest.buffers)
    return sum(tensor.size for tensor in manifest.parameters) + _DIGITS * wide


def to_words(manifest: Manifest, terms: Terms, given: Contribution) -> Iterator[Array]:
    """Yield a clipped update as blocks of int32, each of which is the caller's to change."""
    assert terms.masking
    masking, damping = terms.masking, (1 + given.staleness) ** -0.5  # as FedBuff damps a stale update
    parameters, buffers = given.changes[: len(manifest.parameters)], given.changes[len(manifest.parameters) :]
    if terms.mechanism and terms.clip_norm:
        factor = damping * masking.scale / terms.clip_norm
        yield from ((block * factor).astype(np.int32) for block in blocks_of(parameters))
        return
    # An update that would not fit its share of the sum's range counts for less. Its values are never cut.
    largest = max(float(max(block.max(), -block.min())) for block in blocks_of(parameters))
    room = (MAX_SUM // masking.max_devices - 1) * (1 - 1e-6)
    weight = given.examples if masking.by_examples else 1
    full_factor = weight * (given.scale or masking.scale)
    factor = min(full_factor, room / largest if largest else math.inf, _MAX_FACTOR)
    yield from (np.rint(block * (damping * factor)).astype(np.int32) for block in blocks_of(parameters))

    with_loss = 0 if given.loss is None else given.examples
    totals = _Totals(
        devices=1,
        lowered=1 if factor < full_factor else 0,
        factor=factor,
        weight=weight,
        size=weight * largest,
        examples=given.examples,
        with_loss=with_loss,
        loss_sum=with_loss * (given.loss or 0),
    )
    wide = [np.array(totals, float)]
    for tensor, change, received in zip(manifest.buffers, buffers, given.received_buffers, strict=True):
        # Stale changes to a statistic would pile up, so it is sent as its final value. A counter is sent as its change.
        value = np.add(received, change, dtype=float) if "float" in tensor.dtype else change
        wide.append(weight * np.ravel(value))
    yield _to_digits(np.concatenate(wide))


def to_mean(manifest: Manifest, terms: Terms, total: Array, latest_buffers: Sequence[Array]) -> Mean | None:
    """Return the mean that the unmasked `total` of some updates' words stands for, or None if it is corrupt.

    One upload or answer that does not match its ticket leaves every word of the total random.
    """
    assert terms.masking
    total, count = total.view(np.int32), sum(tensor.size for tensor in manifest.parameters)
    if total.max() > MAX_SUM or total.min() < -MAX_SUM:
        return None
    if terms.mechanism and terms.clip_norm:
        # The divisor is the goal, however many updates came, so that a short round gets the full noise.
        unit = terms.clip_norm / (terms.masking.scale * terms.masking.max_devices)
        return Mean(_by_name(manifest.parameters, total.astype(np.float32) * np.float32(unit)), [])
    wide = total[count:].reshape(-1, _DIGITS) @ _DIGIT_VALUES * _WIDE_UNIT
    totals = _Totals(*wide[:_TOTALS].tolist())
    if min(totals.devices, totals.factor, totals.weight) <= 0:
        return None
    means, buffers = _by_name(manifest.buffers, wide[_TOTALS:] / totals.weight), []
    for tensor, latest in zip(manifest.buffers, latest_buffers, strict=True):
        mean = means[tensor.name] if "float" in tensor.dtype else latest + np.rint(means[tensor.name])
        buffers.append(np.asarray(np.maximum(mean, 0) if tensor.name.endswith("running_var") else mean, tensor.dtype))
    delta = _by_name(manifest.parameters, total[:count].astype(np.float32) * np.float32(1 / totals.factor))
    loss = totals.loss_sum / totals.with_loss if totals.with_loss > 0 else None
    return Mean(delta, buffers, totals.examples, loss, totals.size / totals.devices, round(totals.lowered))


def _to_digits(values: Array) -> Array:
    """Return the digits of each wide value, the lowest first. They all have the value's sign."""
    units = np.clip(np.rint(values / _WIDE_UNIT), -_MAX_WIDE * (1 - 1e-15), _MAX_WIDE * (1 - 1e-15))
    digits: Array = np.fmod(np.trunc(units[:, None] / _DIGIT_VALUES), 2**_DIGIT_BITS)
    return digits.astype(np.int32).ravel()


def _by_name(tensors: Sequence[Tensor], flat: Array) -> dict[str, Array]:
    bounds = pairwise(accumulate((tensor.size for tensor in tensors), initial=0))
    return {each.name: flat[start:end].reshape(each.shape) for each, (start, end) in zip(tensors, bounds, strict=True)}
