"""Draws a graph's random inputs. The graphs hold no generator, so a seed gives the same values on every runtime."""

from collections.abc import Iterable

import numpy as np

from fedwatt_wire.manifest import Array, Noise

_MANY_VALUES = 2**16
_VALUES_PER_WORD = 4  # where there are many, each takes 16 of a random word's 64 bits


class DeferredNoise:
    """Stands for `count` uniform values from `rng`, which are computed only when a slice of them is taken.

    A whole batch's dropout masks can take more memory than all the rest of a micro-batch.
    """

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        bits = rng.bit_generator
        assert isinstance(bits, np.random.PCG64)
        self._state, self._bits = bits.state, np.random.PCG64(0)
        # Move `rng` past the values. Advancing drops the half of a word that it may have kept, so put that back.
        bits.state = self._state | {"state": bits.advance(_words_for(count)).state["state"]}

    def __getitem__(self, places: slice) -> Array:
        words, skipped = divmod(int(places.start), _VALUES_PER_WORD)
        self._bits.state = self._state
        return _many_uniform(skipped + places.stop - places.start, self._bits.advance(words))[skipped:]


def draw(noise: Iterable[Noise], batch_size: int, rng: np.random.Generator, length: int = 1) -> list[Array]:
    """Draw a graph's random inputs, such as for dropout. They follow the batch's data in its list of inputs.

    `length` is the batch's `Manifest.length_of`.
    """
    return [_random_values(each.kind, each.size(batch_size, length), rng) for each in noise]


def draw_deferred(
    noise: Iterable[Noise], batch_size: int, rng: np.random.Generator, length: int = 1
) -> list[Array | DeferredNoise]:
    """Draw the same values as `draw`, and leave `rng` in the same state, but defer the large uniform arrays."""
    counts = ((each.kind, each.size(batch_size, length)) for each in noise)
    return [
        DeferredNoise(count, rng) if is_deferred(kind, count) else _random_values(kind, count, rng)
        for kind, count in counts
    ]


def is_deferred(kind: str, count: int) -> bool:
    """Return whether an array's values each take a fixed number of random bits, so that any can be found alone."""
    return kind == "uniform" and count >= _MANY_VALUES


def _random_values(kind: str, count: int, rng: np.random.Generator) -> Array:
    if is_deferred(kind, count):
        return _many_uniform(count, rng.bit_generator)
    return rng.standard_normal(count, np.float32) if kind == "normal" else rng.random(count, np.float32)


def _words_for(count: int) -> int:
    return -(-count // _VALUES_PER_WORD)


def _many_uniform(count: int, bits: np.random.BitGenerator) -> Array:
    # A transformer's dropout takes millions of values in each step. With 16 random bits each, they come thrice as fast.
    values = bits.random_raw(_words_for(count)).view(np.uint16)[:count].astype(np.float32)
    values *= 2.0**-16
    values += 2.0**-17  # the middle of each interval, so never 0
    return values
