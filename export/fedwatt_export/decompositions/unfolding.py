"""The convolutions that the other methods leave to the runtime's Conv, as matrix products for ExecuTorch.

XNNPACK convolves only with constant weights, and ExecuTorch's own kernel is a plain loop. So a transposed layer, or one
with a large kernel, is unfolded into patches (im2col) too, one axis at a time, although that takes more memory.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.convolution import convolution
from fedwatt_export.decompositions.gather import Positions, collect, pixels_first, pixels_last, select, take, windows
from fedwatt_export.decompositions.registry import EXECUTORCH
from fedwatt_export.decompositions.tiles import forward_direction
from fedwatt_export.graph import Geometry, aten, is_static

MAX_PATCH_VALUES = 2**23  # for each row of the batch


class _Overlap(torch.autograd.Function):
    """Adds up overlapping windows: `collect`, with `select` as its gradient. Axes `dim` and the next become one."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, dim: int, positions: Positions, size: int) -> Tensor:
        ctx.where = dim, positions
        return collect(parts.flatten(dim, dim + 1), dim, positions, size).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return select(grad, *ctx.where), None, None, None


def _plain(x: Tensor, weight: Tensor, tables: list[Positions], groups: int) -> Tensor:
    """Convolve (*sizes, batch, channels). Each axis has a table of the position that is read, by tap and output."""
    axes = len(tables)
    for axis, table in enumerate(tables):
        x = take(x, 2 * axis, table)
    # From (tap, output, tap, output, ..., batch, channel) to (channel, *taps, *outputs, batch).
    patches = x.permute(2 * axes + 1, *range(0, 2 * axes, 2), *range(1, 2 * axes, 2), 2 * axes)
    filters = weight.reshape(groups, weight.shape[0] // groups, -1)
    y = torch.bmm(filters, patches.reshape(groups, filters.shape[2], -1))
    return y.reshape(weight.shape[0], *patches.shape[axes + 1 :]).movedim(0, -1)


def _transposed(x: Tensor, weight: Tensor, tables: list[Positions], groups: int, outputs: list[int]) -> Tensor:
    """Do the same for a transposed layer. Here the tables hold the position that is written, by tap and input."""
    axes = len(tables)
    filters = weight.reshape(groups, weight.shape[0] // groups, -1)
    parts = torch.bmm(filters.transpose(1, 2), x.movedim(-1, 0).reshape(groups, filters.shape[1], -1))
    parts = parts.reshape(groups * weight.shape[1], *weight.shape[2:], *x.shape[:-1])
    y = parts.permute(*(dim for axis in range(1, axes + 1) for dim in (axis, axes + axis)), 2 * axes + 1, 0)
    for axis, (table, size) in enumerate(zip(tables, outputs, strict=True)):
        y = _Overlap.apply(y, axis, table, size)
    return y


def unfolded(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Compute any convolution of static sizes, or return NotImplemented if its patches would be too large."""
    (_, channels, *sizes), kernel = x.shape, weight.shape[2:]
    if not is_static(channels, *sizes, *weight.shape):
        return NotImplemented
    geometry = stride, padding, dilation, transposed, _, groups = Geometry.of(settings, len(kernel))
    if transposed:
        outputs = geometry.transposed_sizes(sizes, kernel)
    else:
        outputs = list(forward_direction(x.shape, weight.shape, geometry).written_sizes)
    wide, narrow = (outputs, sizes) if transposed else (sizes, outputs)
    if groups * math.prod(weight.shape[1:]) * math.prod(narrow) > MAX_PATCH_VALUES:
        return NotImplemented
    tables = list(map(windows, wide, narrow, kernel, stride, padding, dilation))
    x = pixels_first(x)
    y = _transposed(x, weight, tables, groups, outputs) if transposed else _plain(x, weight, tables, groups)
    return pixels_last(y if bias is None else y + bias)


@EXECUTORCH.decomposes_layer(aten.convolution.default)
def any_convolution(*arguments: Any) -> Any:
    y = convolution(*arguments)
    return unfolded(*arguments) if y is NotImplemented else y
