"""Pooling as gathers, one axis at a time.

The runtimes' own MaxPool is far slower when it must also give the maxima's positions, which the gradient needs. A *tap*
is one place within a window. A table `taps[tap, window]` holds the position on the axis that each tap reads, or PADDING
where the tap lies outside the input.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwatt_export.decompositions import gather
from fedwatt_export.decompositions.activations import before_relu
from fedwatt_export.decompositions.gather import PADDING, Positions, collect, select, sliding_windows, take, windows
from fedwatt_export.decompositions.kernels import after
from fedwatt_export.decompositions.range_checks import Arguments, RangeChecker, checks
from fedwatt_export.decompositions.registry import ONNX, decomposes_layer, traced_runtime
from fedwatt_export.graph import Sizes, aten, per_axis

MAX_PAIRWISE_TAPS = 4  # in larger windows, one argmax is used in place of comparing taps in pairs


class _PairwiseMax(torch.autograd.Function):
    """The maximum of each window, one tap after another. As in PyTorch, the first of equal values gets the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, taps: Positions) -> Tensor:
        best, *others = (select(x, dim, positions) for positions in taps)
        wins = []
        for other in others:
            wins.append(other > best)
            best = torch.maximum(best, other)
            if ctx.needs_input_grad[0] and traced_runtime.get() is ONNX:
                # ONNX Runtime would put the comparison off until the backward pass, and so keep both of its operands.
                best = after(best, wins[-1])
        ctx.where = dim, taps, x.shape[dim]  # for `collect`, which adds each gradient to the position that was read
        ctx.save_for_backward(*wins)
        return best.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # From the last tap back: a tap that beat all earlier ones takes the gradient that no later tap has taken. What
        # remains at the end belongs to the first tap.
        shares = []
        for win in reversed(ctx.saved_tensors):
            shares.append(grad * win.to(grad.dtype))
            grad = grad - shares[-1]
        return collect(torch.cat([grad, *reversed(shares)], ctx.where[0]), *ctx.where), None, None


class _FirstMax(torch.autograd.Function):
    """The maximum along the leading axis, and where it is first reached. The gradient needs no scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        position = x.argmax(0, keepdim=True)
        ctx.size = x.shape[0]
        ctx.save_for_backward(position)
        ctx.mark_non_differentiable(position)
        return x.amax(0, keepdim=True), position

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        ranks = torch.arange(ctx.size, dtype=torch.int32).reshape(-1, *[1] * (grad.ndim - 1))
        # Multiply by a one-hot mask of the maximum's position.
        return grad * (ranks == ctx.saved_tensors[0].int()).to(grad.dtype)


@decomposes_layer(aten.max.dim)
def max_along(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Compute `x.max(dim)`: the largest values, and their positions."""
    results = _FirstMax.apply(x.movedim(dim, 0))
    return tuple((result.movedim(0, dim) if keepdim else result[0]).contiguous() for result in results)


def _without_padding(taps: Positions) -> Positions:
    """Let a tap in the padding repeat the first real one, which changes neither the maximum nor where it is found."""
    first = np.take_along_axis(taps, (taps != PADDING).argmax(0)[None], 0)
    return np.where(taps == PADDING, first, taps)


def _window_max(x: Tensor, dim: int, taps: Positions) -> Any:
    """Return the maximum of each window along `dim`."""
    taps = _without_padding(taps)
    if len(taps) <= MAX_PAIRWISE_TAPS:
        return _PairwiseMax.apply(x, dim, taps)
    return take(x, dim, taps).max(dim).values


def _window_argmax(x: Tensor, indices: Tensor, dim: int, taps: Positions) -> tuple[Tensor, Tensor]:
    """Return the first maximum of each window along `dim`, and its entry in `indices`, which rise along `dim`."""
    taps = _without_padding(taps)
    if len(taps) > MAX_PAIRWISE_TAPS:
        values = select(x, dim, taps)
        best, tap = values.max(dim, keepdim=True)
        return best.squeeze(dim), select(indices, dim, taps).expand(values.shape).gather(dim, tap).squeeze(dim)
    best, found = select(x, dim, taps[0]), select(indices, dim, taps[0])
    for positions in taps[1:]:
        other = select(x, dim, positions)
        # A later tap has a larger index, so a maximum does the work of `where`, which is slower.
        found = torch.maximum(found, select(indices, dim, positions) * (other > best).to(indices.dtype))
        best = torch.maximum(best, other)
    return best, found


def _window_mean(x: Tensor, dim: int, taps: Positions, divisors: Positions) -> Tensor:
    """Return the sum of each window along `dim`, divided by that window's divisor."""
    taps = taps[(taps != PADDING).any(1)]  # with `ceil_mode`, a window may be far larger than the input
    along_dim = (-1, *[1] * (x.ndim - dim - 1))
    return take(x, dim, taps).sum(dim) * torch.tensor(1 / divisors, dtype=x.dtype).reshape(along_dim)


def _pixels_first(x: Tensor, axes: int) -> Tensor:
    """Move the last `axes` dimensions to the front, and add a batch dimension if `x` has none."""
    return gather.pixels_first(x if x.ndim == axes + 2 else x[None])


def _pixels_last(y: Tensor, like: Tensor) -> Tensor:
    """Undo `_pixels_first`, for a result with as many dimensions as `like`."""
    y = gather.pixels_last(y)
    return y if y.ndim == like.ndim else y[0]


def _pool(x: Tensor, reducers: Sequence[Callable[[Tensor, int], Tensor]]) -> Tensor:
    """Pool `x` with one reducer for each pooled axis. `reducer(tensor, dim)` pools a tensor along one dimension.

    The last axis goes first, so that ties are broken as in PyTorch.
    """
    y = _pixels_first(x, len(reducers))  # so that reducer number `dim` works on dimension `dim`
    for dim in reversed(range(len(reducers))):
        y = reducers[dim](y, dim)
    return _pixels_last(y, x)


def _max_pool(x: Tensor, tables: Sequence[Positions]) -> Tensor:
    """Pool `x` by the table of taps for each axis."""
    reducers = [partial(_window_max, taps=taps) for taps in tables]
    # ReLU and the maximum commute, and after pooling there are fewer values.
    raw = before_relu(x)  # the input of the ReLU that made `x`, or None if there was none
    return _pool(x, reducers) if raw is None else _pool(raw, reducers).relu()


def _max_indices(x: Tensor, tables: Sequence[Positions]) -> Tensor:
    """Return where the first maximum of each window lies among the flattened pixels.

    The comparisons are those of `_window_max`, so the graph makes them only once.
    """
    sizes = x.shape[-len(tables) :]
    dtype = torch.float32 if math.prod(sizes) <= 2**24 else torch.int64  # floats have faster kernels, while exact
    y = _pixels_first(x.detach(), len(tables))
    indices = gather.pixels_first(torch.arange(math.prod(sizes), dtype=dtype).reshape(1, 1, *sizes))
    for dim in reversed(range(len(tables))):
        y, indices = _window_argmax(y, indices, dim, tables[dim])
    return _pixels_last(indices.expand(y.shape).long(), x)


def _adaptive_windows(size: int, count: int) -> Positions:
    """Return the taps of an adaptive pool's `count` windows, which may differ in length."""
    # As in PyTorch, window i runs from floor(i * size / count) to ceil((i + 1) * size / count).
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    taps = starts + np.arange((ends - starts).max())[:, None]
    return np.where(taps < ends, taps, PADDING)


def _max_windows(
    sizes: Sizes,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> list[Positions]:
    """Return the table of taps for each axis of these `sizes`. The other arguments are those of ATen's max pools."""
    settings = (per_axis(values, len(sizes)) for values in (kernel, stride or kernel, padding, dilation))
    return list(map(partial(sliding_windows, ceil=ceil_mode), sizes, *settings))


def max_pool(axes: int, x: Tensor, *settings: Any) -> Tensor:
    """Run ATen's max pool over the last `axes` dimensions."""
    return _max_pool(x, _max_windows(x.shape[-axes:], *settings))


def max_pool_with_indices(axes: int, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    """Return the maxima and their positions. A ReLU stays in front of this pool, as it decides which values tie."""
    tables = _max_windows(x.shape[-axes:], *settings)
    return _pool(x, [partial(_window_max, taps=taps) for taps in tables]), _max_indices(x, tables)


def avg_pool(
    axes: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Run ATen's average pool over the last `axes` dimensions."""
    reducers = []
    settings = (per_axis(values, axes) for values in (kernel, stride or kernel, padding))
    for size, length, step, margin in zip(x.shape[-axes:], *settings, strict=True):
        taps = sliding_windows(size, length, step, margin, 1, ceil_mode)
        # With `count_include_pad`, taps in the padding count towards the divisor, as if the input were that wide.
        counted = windows(size + 2 * margin, taps.shape[1], length, step, 0) if count_include_pad else taps
        divisors = (counted != PADDING).sum(0)
        reducers.append(partial(_window_mean, taps=taps, divisors=np.ones(1, int) if divisor_override else divisors))
    return _pool(x, reducers) / divisor_override if divisor_override else _pool(x, reducers)


for _axes in 1, 2, 3:
    decomposes_layer(getattr(aten, f"max_pool{_axes}d").default)(partial(max_pool, _axes))
    decomposes_layer(getattr(aten, f"max_pool{_axes}d_with_indices").default)(partial(max_pool_with_indices, _axes))
    decomposes_layer(getattr(aten, f"avg_pool{_axes}d").default)(partial(avg_pool, _axes))


@decomposes_layer(aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
def global_avg_pool(x: Tensor, counts: Sizes) -> Any:
    """Pool to one value as a plain mean. For a permuted `x`, PyTorch's own kernel goes on to change the strides."""
    if any(count != 1 for count in counts):
        return NotImplemented
    return x.mean(list(range(-1, -len(counts) - 1, -1)), keepdim=True)


@decomposes_layer(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(x: Tensor, counts: Sizes) -> Tensor:
    tables = map(_adaptive_windows, x.shape[-len(counts) :], counts)
    return _pool(x, [partial(_window_mean, taps=taps, divisors=(taps != PADDING).sum(0)) for taps in tables])


@decomposes_layer(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def adaptive_max_pool(x: Tensor, counts: Sizes) -> tuple[Tensor, Tensor]:
    """Pool to `counts` values along the last axes. Return the maxima and their positions."""
    tables = list(map(_adaptive_windows, x.shape[-len(counts) :], counts))
    return _max_pool(x, tables), _max_indices(x, tables)  # the positions are pruned if the model does not use them


@decomposes_layer(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Tensor, indices: Tensor, sizes: Sizes, *_geometry: Sizes) -> Tensor:
    """Write each value to its index in a map of zeros. `F.max_unpool1d` uses a map with two axes.

    Overlapping windows may name one index several times. As in PyTorch, the last value stays on a CPU and any of them
    on a GPU, and all of them get that pixel's gradient.
    """
    values, at = (_pixels_first(each, len(sizes)).flatten(0, len(sizes) - 1) for each in (x, indices))
    pixels = values.new_zeros(math.prod(sizes), *values.shape[1:]).scatter(0, at, values)
    return _pixels_last(pixels.unflatten(0, sizes), x)


@checks(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _unpooled_indices(check: RangeChecker, x: Tensor, indices: Tensor, sizes: Sizes, *geometry: Sizes) -> Arguments:
    # The check reads the layout that pooling gives and unpooling takes, so that it adds no transposes.
    checked = check.index(_pixels_first(indices, len(sizes)), math.prod(sizes))
    return x, _pixels_last(checked, x), sizes, *geometry
