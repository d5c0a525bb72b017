"""The discrete Fourier transform (DFT) as a few matrix products, since ONNX's own DFT has no GPU kernels.

One matrix for a transform of length n would hold n^2 values. So n is split into factors, the *radices*, as in an FFT,
and each radix r is one *stage*. Before a stage, the signal has been dealt out into interleaved subsequences, each with
a spectrum of P bins. The stage merges every r of those into one spectrum of P * r bins:

    merged[p + P * q] = sum over t < r of spectrum_t[p] * exp(-2 pi i * t * (p + P * q) / (P * r))

That is one small matrix for each bin p, and so one batched product for the stage. Values are laid out as (bin, real or
imaginary part, subsequence, signal), in which no stage needs a transpose. The bins come out of order, and one gather
sorts them. A real signal's spectrum is symmetric, so its first stage keeps only half of the bins.

Each function here transforms the columns of a matrix, without normalising.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedwatt_export.decompositions.gather import PADDING, Positions, take

MAX_RADIX = 64  # beyond this, a further stage costs less than the larger matrices
MAX_PRIME = 256  # a length with a larger prime factor is transformed by `_bluestein`


def _prime_factors(length: int) -> list[int]:
    """Return the prime factors of `length`, the largest first."""
    primes, divisor = [], 2
    while length > 1:
        while length % divisor == 0:
            primes.append(divisor)
            length //= divisor
        divisor += 1
    return primes[::-1]


def _radices(length: int) -> list[int]:
    """Split `length` into few factors of similar size, the largest first. Only a prime may exceed `MAX_RADIX`."""
    primes, radices = _prime_factors(length), [length]
    while any(radix > MAX_RADIX and radix not in primes for radix in radices):
        radices = [1] * (len(radices) + 1)
        for prime in primes:
            radices[radices.index(min(radices))] *= prime
    return sorted(radices, reverse=True)


def _has_large_prime(length: int) -> bool:
    return max(_prime_factors(length), default=1) > MAX_PRIME


def _real_form(matrix: NDArray[np.complex128]) -> NDArray[np.float64]:
    """Write a complex (q, t) matrix as a real one, with rows in the order (q, part) and columns in (part, t)."""
    rows = np.hstack([matrix.real, -matrix.imag]), np.hstack([matrix.imag, matrix.real])
    return np.stack(rows, 1).reshape(2 * len(matrix), -1)


class _Stages(NamedTuple):
    """The matrices of each stage, and for each bin of the result, where the last stage leaves it."""

    matrices: list[Tensor]
    places: Positions


def _stages(length: int, dtype: torch.dtype, *, is_real: bool) -> _Stages:
    """Plan a transform. That of a real signal has `length // 2 + 1` bins."""

    def constant(values: NDArray[np.float64]) -> Tensor:
        return torch.tensor(values, dtype=dtype)

    matrices: list[Tensor] = []
    bins, period = np.zeros(1, np.int64), 1
    for radix in _radices(length):
        t = np.arange(radix)
        q = t[: radix // 2 + 1] if is_real and not matrices else t
        small = np.exp(-2j * math.pi * np.outer(q, t) / radix)
        if matrices:
            # Each bin's matrix is the small DFT with its columns rotated (the twiddle factors). The graph stores only
            # those two, and the runtime multiplies them out.
            angles = np.tile(-2 * math.pi * np.outer(bins, t) / (period * radix), 2)[:, None]
            in_phase = constant(_real_form(small)) * constant(np.cos(angles))
            matrices.append(in_phase + constant(_real_form(1j * small)) * constant(np.sin(angles)))
        else:
            matrices.append(constant(_real_form(small)[None, :, : radix if is_real else None]))
        bins, period = (bins[:, None] + period * q).ravel(), period * radix
    if is_real:
        # A bin above the middle stands in for its mirror image, which is its conjugate. The first and the middle bin
        # are made exactly real, as rounding would otherwise decide between the angles pi and -pi.
        signs = np.stack([np.ones(len(bins)), np.sign(length - 2 * bins) * np.sign(bins)], 1)
        matrices[-1] = matrices[-1] * constant(signs.reshape(len(matrices[-1]), -1, 1))
        bins = np.minimum(bins, length - bins)
    return _Stages(matrices, np.unique(bins, return_index=True)[1])


def _multiplied(x: Tensor, matrices: list[Tensor]) -> Tensor:
    """Take the columns of `x` through one batched product after another."""
    columns = x.shape[1]
    for matrix in matrices:
        count, _, inner = matrix.shape
        rows = x.shape[0] // (count * inner)
        x = torch.bmm(matrix, x.reshape(count, inner, rows * columns)).reshape(count * matrix.shape[1] * rows, columns)
    return x


def _spectrum(x: Tensor, stages: _Stages) -> Tensor:
    """Run the stages, and sort the bins."""
    parts = _multiplied(x, stages.matrices)
    return torch.complex(take(parts, 0, 2 * stages.places), take(parts, 0, 2 * stages.places + 1))


def _stacked_parts(z: Tensor) -> Tensor:
    """Return the rows of real parts, followed by the rows of imaginary parts."""
    return torch.cat(torch.view_as_real(z.resolve_conj()).unbind(-1))


def _complex_column(values: NDArray[np.complex128], like: Tensor) -> Tensor:
    return torch.complex(
        *(torch.tensor(part[:, None], dtype=like.dtype.to_real()) for part in (values.real, values.imag))
    )


def _bluestein(x: Tensor) -> Tensor:
    """Transform a signal of any length, as a convolution with a chirp, for which a power of two will do as length."""
    length = int(x.shape[0])
    padded = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(-1j * math.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spectrum = dft(torch.constant_pad_nd(x * _complex_column(chirp, x), (0, 0, 0, padded - length)))
    convolved = inverse_dft(spectrum * _complex_column(np.fft.fft(kernel) / padded, x))
    return convolved[:length] * _complex_column(chirp, x)


def dft(z: Tensor) -> Tensor:
    """Transform complex signals."""
    length = int(z.shape[0])
    if _has_large_prime(length):
        return _bluestein(z)
    return _spectrum(_stacked_parts(z), _stages(length, z.dtype.to_real(), is_real=False))


def inverse_dft(z: Tensor) -> Tensor:
    """Undo `dft`, but for a factor of the length."""
    return dft(z.conj()).conj().resolve_conj()


def real_dft(x: Tensor) -> Tensor:
    """Transform real signals, and return the bins up to the middle one."""
    length = int(x.shape[0])
    if not _has_large_prime(length):
        return _spectrum(x, _stages(length, x.dtype, is_real=True))
    bins = np.arange(length // 2 + 1)
    real, imag = torch.view_as_real(_bluestein(x)[: len(bins)]).unbind(-1)
    return torch.complex(real, imag * torch.tensor((2 * bins[:, None] % length).clip(max=1), dtype=x.dtype))


def inverse_real_dft(z: Tensor, length: int) -> Tensor:
    """Undo `real_dft`, but for a factor of the length, by running the transposes of its stages in reverse."""
    bins = np.arange(length // 2 + 1)
    counts = np.where(2 * bins % length, 2, 1)  # most bins also stand for their mirror image
    if _has_large_prime(length):
        doubled = z[: len(bins)] * torch.tensor(counts[:, None], dtype=z.dtype.to_real())
        return inverse_dft(torch.constant_pad_nd(doubled, (0, 0, 0, length - len(bins)))).real
    (*matrices, last), places = _stages(length, z.dtype.to_real(), is_real=True)
    # For each row that the last stage gives: the row of `_stacked_parts` that belongs there, and how often it counts.
    pairs = len(last) * last.shape[1] // 2  # of rows, a real and an imaginary one
    sources, weights = np.full((pairs, 2), PADDING), np.zeros((pairs, 2))
    sources[places], weights[places] = bins[:, None] + [0, z.shape[0]], counts[:, None]
    last = last * torch.tensor(weights.reshape(len(last), -1, 1), dtype=last.dtype)
    parts = take(_stacked_parts(z), 0, sources.ravel())
    return _multiplied(parts, [matrix.mT for matrix in reversed([*matrices, last])])
