"""`torch.fft`, the short-time Fourier transform and its windows, in terms of the transforms in `dft`.

The results are complex tensors, as in PyTorch. `tracing.complex_numbers` later splits those into real ones.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwatt_export.decompositions.constants import computed_at_export
from fedwatt_export.decompositions.dft import dft, inverse_dft, inverse_real_dft, real_dft
from fedwatt_export.decompositions.gather import take
from fedwatt_export.decompositions.registry import OPERATORS, decomposes_layer
from fedwatt_export.errors import ExportError
from fedwatt_export.graph import Sizes, aten, row_symbols


def _refuse_batch_axis(x: Tensor, dims: Sizes) -> None:
    """Refuse a transform along the batch, since a transform's matrices are made for one length."""
    if any(row_symbols(x.shape[dim]) for dim in dims):
        raise ExportError(
            "it takes a Fourier transform along the batch, whose size varies on devices; "
            "give the transform a dim that leaves the batch out"
        )


def _along(transform: Callable[[Tensor], Tensor], x: Tensor, dims: Sizes) -> Tensor:
    """Apply a transform of a matrix's columns along each of `dims`."""
    for dim in dims:
        others = x.movedim(dim, -1).shape[:-1]
        # The transpose comes after the reshape, as the runtimes transpose a matrix fastest.
        result = transform(x.movedim(dim, -1).reshape(math.prod(others), x.shape[dim]).t())
        x = result.reshape(result.shape[0], *others).movedim(0, dim)
    return x


def _normalised(x: Tensor, lengths: Sizes, normalization: int) -> Tensor:
    """Divide by nothing, the root of the number of samples, or that number. ATen calls these 0, 1 and 2."""
    scale = int(math.prod(lengths)) ** (-normalization / 2)
    return (x * scale if normalization else x).contiguous()


@decomposes_layer(aten._fft_c2c.default)
def complex_to_complex(z: Tensor, dims: Sizes, normalization: int, forward: bool) -> Tensor:
    _refuse_batch_axis(z, dims)
    return _normalised(_along(dft if forward else inverse_dft, z, dims), [z.shape[dim] for dim in dims], normalization)


def _two_sided_dft(x: Tensor) -> Tensor:
    """Transform real signals, and return all the bins. Those above the middle are conjugates of those below."""
    half = real_dft(x)
    mirrored = np.arange(x.shape[0] - half.shape[0], 0, -1)
    return torch.cat([half, take(half, 0, mirrored).conj()]) if len(mirrored) else half


@decomposes_layer(aten._fft_r2c.default)
def real_to_complex(x: Tensor, dims: Sizes, normalization: int, onesided: bool) -> Tensor:
    _refuse_batch_axis(x, dims)
    spectrum = _along(real_dft if onesided else _two_sided_dft, x, dims[-1:])
    return _normalised(_along(dft, spectrum, dims[:-1]), [x.shape[dim] for dim in dims], normalization)


@decomposes_layer(aten._fft_c2r.default)
def complex_to_real(z: Tensor, dims: Sizes, normalization: int, length: int) -> Tensor:
    _refuse_batch_axis(z, dims)
    x = _along(partial(inverse_real_dft, length=int(length)), _along(inverse_dft, z, dims[:-1]), dims[-1:])
    return _normalised(x, [x.shape[dim] for dim in dims], normalization)


def _centred(window: Tensor | None, win_length: int | None, n_fft: int, dtype: torch.dtype) -> Tensor:
    """Return the window, which is rectangular by default, in the middle of `n_fft` values."""
    window = torch.ones(win_length or n_fft, dtype=dtype) if window is None else window
    spare = n_fft - window.shape[0]
    return torch.constant_pad_nd(window, (spare // 2, spare - spare // 2)) if spare else window


@decomposes_layer(aten.stft.default)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """Transform each windowed frame of `x`, which `torch.stft` has already padded if the frames are centred.

    PyTorch's own version would tie the trace to one batch size.
    """
    if align_to_window:
        x = torch.constant_pad_nd(x, [(n_fft - (win_length or n_fft)) // 2] * 2)
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * _centred(window, win_length, n_fft, x.dtype.to_real())
    transform = torch.fft.fft if frames.is_complex() or onesided is False else torch.fft.rfft
    spectrum: Tensor = transform(frames, norm="ortho" if normalized else None).mT
    return torch.view_as_real(spectrum) if return_complex is False else spectrum


@decomposes_layer(aten.istft.default)
def istft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    _onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Undo `stft`: add up the windowed frames where they overlap, and divide by the sum of the squared windows."""
    hop, count = hop_length or n_fft // 4, spectrum.shape[-1]
    window = _centred(window, win_length, n_fft, spectrum.dtype.to_real())
    transform = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = transform(spectrum.mT, n_fft, norm="ortho" if normalized else None) * window
    covered, start = n_fft + hop * (count - 1), n_fft // 2 if center else 0
    length = covered - 2 * start if length is None else length

    def overlap_added(parts: Tensor) -> Any:
        total = aten.unfold_backward(parts, [*parts.shape[:-2], covered], parts.ndim - 2, n_fft, hop)
        return total[..., start : start + length]

    signal = overlap_added(frames) / overlap_added((window * window).expand(count, n_fft))
    return torch.constant_pad_nd(signal, (0, length - signal.shape[-1]))


_WINDOWS = aten.bartlett_window, aten.blackman_window, aten.hamming_window, aten.hann_window, aten.kaiser_window
for _packet in *_WINDOWS, aten.fft_fftfreq, aten.fft_rfftfreq:
    _overloads = [getattr(_packet, overload) for overload in _packet.overloads() if "out" not in overload]
    OPERATORS |= {operator: partial(computed_at_export, operator) for operator in _overloads}
