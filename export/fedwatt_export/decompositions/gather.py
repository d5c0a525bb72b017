"""Gathers at positions that are known when tracing, from which convolution, pooling and padding are built.

The gradient of such a gather can be written with gathers too, and those are faster than scatters on every runtime. A
*tap* is one place within a window, so a 3x3 kernel has nine.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Positions = NDArray[np.int64]
PADDING = -1  # the position of a tap that lies outside the input
MAX_POSITIONS = 2**20  # the most entries in a layer's table of input pixels, which is stored in the graph
MAX_ADDED_PARTS = 16  # `collect` adds this many parts or fewer one by one, as ONNX Runtime is slow to sum a short axis


def pixels_first(x: Tensor) -> Tensor:
    """Transpose from (batch, channels, *pixels) to (*pixels, batch, channels).

    A pixel is then one long run of memory, which suits gathers, transforms and sums alike. `passes.layout` removes the
    transposes between neighbouring layers.
    """
    return x.permute(*range(2, x.ndim), 0, 1).contiguous()


def pixels_last(x: Tensor) -> Tensor:
    """Undo `pixels_first`."""
    return x.permute(x.ndim - 2, x.ndim - 1, *range(x.ndim - 2)).contiguous()


def _with_zeros(x: Tensor, dim: int) -> Tensor:
    """Append one slice of zeros along `dim`, for the PADDING positions to read."""
    return torch.cat([x, x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :])], dim)


def select(x: Tensor, dim: int, positions: Positions) -> Tensor:
    """Return `x` at `positions`, with zeros for PADDING. Dimension `dim` takes the shape of `positions`."""
    size, flat = x.shape[dim], positions.ravel()
    if (flat == PADDING).any():
        x = _with_zeros(x, dim)
    if not np.array_equal(flat, np.arange(size)):
        x = x.index_select(dim, torch.tensor(np.where(flat == PADDING, size, flat)))
    return torch.unflatten(x, dim, positions.shape)


def untiled(tiles: Tensor, dim: int, positions: Positions) -> Tensor:
    """Undo `select` with `positions` that name each value once, and drop what it read from the padding."""
    flat = positions.ravel()
    return select(tiles, dim, np.argsort(flat)[np.count_nonzero(flat == PADDING) :])  # PADDING sorts first


def overlaps(positions: Positions, size: int) -> Positions:
    """Return, in row r and for each of `size` positions, the r-th entry of `positions` that names it, or PADDING."""
    flat = positions.ravel()
    # `order` lists the entries by the position that they name. PADDING sorts first, and is dropped.
    order = np.argsort(flat, kind="stable")[np.count_nonzero(flat == PADDING) :]
    targets = flat[order]
    ranks = np.arange(len(order)) - np.searchsorted(targets, targets)  # how many earlier entries name the same position
    sources = np.full((ranks.max(initial=0) + 1, size), PADDING)
    sources[ranks, targets] = order
    return sources


def collect(parts: Tensor, dim: int, positions: Positions, size: int) -> Tensor:
    """Compute the gradient of `select`: add each part along `dim` to the position, out of `size`, that it came from.

    A part is one slice of `parts` along `dim`. There is one for each entry of `positions`, in flattened order.
    """
    sources = overlaps(positions, size)  # gathering by each row and adding the results sums the parts of each position
    if (sources == PADDING).any():  # all rows then read one copy of the parts, so that the other can be freed
        parts, sources = _with_zeros(parts, dim), np.where(sources == PADDING, positions.size, sources)
    if len(sources) > MAX_ADDED_PARTS:
        return select(parts, dim, sources).sum(dim)
    return reduce(torch.add, (select(parts, dim, row) for row in sources))


class _Take(torch.autograd.Function):
    """`select`, with `collect` as its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, positions: Positions) -> Tensor:
        ctx.where = dim, positions, x.shape[dim]  # the last three arguments of `collect`
        return select(x, dim, positions).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        dim, positions, _ = ctx.where
        return collect(grad.flatten(dim, dim + positions.ndim - 1), *ctx.where), None, None


# `take(x, dim, positions)` is `select` with a gradient that needs no scatter. Use it wherever autograd is recording.
take: Callable[[Tensor, int, Positions], Tensor] = _Take.apply


def windows(size: int, count: int, length: int, stride: int, padding: int, dilation: int = 1) -> Positions:
    """Return where each tap of `count` windows lies on an axis of `size` values, as a (length, count) table."""
    positions = np.arange(length)[:, None] * dilation + np.arange(count) * stride - padding
    return np.where((positions >= 0) & (positions < size), positions, PADDING)


def sliding_windows(size: int, length: int, stride: int, padding: int, dilation: int, ceil: bool = False) -> Positions:
    """Return where each tap of each window of a convolution or a pool lies on one axis, as a (taps, windows) table.

    The axis has `size` values, and a window has `length` taps. `ceil` is a pool's `ceil_mode`.
    """
    room = size + 2 * padding - dilation * (length - 1) - 1
    count = room // stride + 1
    if ceil and room % stride and count * stride < size + padding:  # a partial window must start inside the input
        count += 1
    return windows(size, count, length, stride, padding, dilation)


def across_axes(tables: Sequence[Positions], sizes: Sequence[int]) -> Positions:
    """Combine one (taps, windows) table for each axis into one for the flattened pixels."""
    combined = np.zeros((1, 1), np.int64)
    for table, size in zip(tables, sizes, strict=True):
        # Pair each tap and window of the axes so far with each of this axis. A pair is PADDING if either one is.
        outer, inner = combined[:, None, :, None], table[None, :, None, :]
        grid = np.where((outer == PADDING) | (inner == PADDING), PADDING, outer * size + inner)
        combined = grid.reshape(len(combined) * len(table), -1)
    return combined
