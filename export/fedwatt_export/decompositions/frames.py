"""Cuts a signal into overlapping frames (`unfold`), and adds such frames up again. Each is the other's gradient.

The signal is first cut into *blocks* of one step, and a frame is a run of whole blocks with its excess cut off. So the
runtime copies blocks rather than single values, and the graph holds a position only for each block of each frame.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fedwatt_export.decompositions.gather import Positions, collect, select
from fedwatt_export.decompositions.registry import decomposes, decomposes_layer
from fedwatt_export.graph import Sizes, aten, is_static


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    """Cut `x` off, or pad it with zeros, at the end of `dim`."""
    if x.shape[dim] >= size:
        return x.narrow(dim, 0, size)
    return torch.constant_pad_nd(x, [*[0, 0] * (x.ndim - 1 - dim), 0, size - x.shape[dim]])


def _blocks(length: int, size: int, step: int) -> Positions:
    """Return the blocks of each frame, as a (frames, blocks in a frame) table."""
    return np.arange((int(length) - size) // step + 1)[:, None] + np.arange(math.ceil(size / step))


@decomposes(aten.unfold.default)
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """Return each frame of `size` values along `dim`. A frame's values form a new last dimension."""
    dim %= x.ndim
    blocks = _blocks(x.shape[dim], size, step)
    count = int(blocks.max()) + 1
    frames = select(_resized(x, dim, count * step).unflatten(dim, (count, step)), dim, blocks)
    return _resized(frames.flatten(dim + 1, dim + 2), dim + 1, size).movedim(dim + 1, -1)


@decomposes(aten.unfold_backward.default)
def overlap_add(frames: Tensor, shape: Sizes, dim: int, size: int, step: int) -> Tensor:
    """Add each value of `frames` to the place, in a tensor of this `shape`, from which `unfold` would take it."""
    dim %= len(shape)
    blocks = _blocks(shape[dim], size, step)
    parts = _resized(frames.movedim(-1, dim + 1), dim + 1, blocks.shape[1] * step)
    parts = parts.flatten(dim, dim + 1).unflatten(dim, (blocks.size, step))
    return _resized(collect(parts, dim, blocks, int(blocks.max()) + 1).flatten(dim, dim + 1), dim, shape[dim])


@decomposes_layer(aten.as_strided.default)
def strided_frames(x: Tensor, shape: Sizes, strides: Sizes, offset: int | None = None) -> Any:
    """Write `as_strided` as `unfold` where it cuts the last dimension into frames, as Kaldi-style front ends do.

    Any other use depends on how `x` lies in memory, which differs on a device.
    """
    adds_one_axis = x.ndim > 0 and len(shape) == x.ndim + 1
    if offset is not None or not adds_one_axis or not is_static(*shape[-2:], *strides[-2:]):
        return NotImplemented
    count, size, step = shape[-2], shape[-1], strides[-2] // max(strides[-1], 1)
    framed = [*x.shape[:-1], count, size], [*x.stride()[:-1], step * x.stride(-1), x.stride(-1)]
    is_framing = statically_known_true(sym_eq((list(shape), list(strides)), framed))
    if not is_framing or min(count, size, step) < 1 or (count - 1) * step + size > x.shape[-1]:
        return NotImplemented
    return x.unfold(-1, size, step).narrow(-2, 0, count)


@decomposes_layer(aten.conv1d.default)
def filter_each_row(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Any:
    """Convolve as frames times filters, if the number of groups depends on the batch size.

    That is how torchaudio computes deltas, and how a model gives each row its own filter. A runtime's convolution needs
    a fixed number of groups.
    """
    if is_static(groups):
        return NotImplemented
    span = dilation[0] * (weight.shape[2] - 1) + 1
    frames = torch.constant_pad_nd(x, [padding[0]] * 2).unfold(-1, span, stride[0])[..., :: dilation[0]]
    # A group's matrix has a row for each of its channels and taps, and a column for each frame.
    columns = frames.mT.reshape(*x.shape[:-2], groups, weight.shape[1] * weight.shape[2], frames.shape[-2])
    y = (weight.flatten(1).unflatten(0, (groups, -1)) @ columns).flatten(-3, -2)
    return y if bias is None else y + bias[:, None]
