"""The *lowerings* of ATen operators to calls of an ExecuTorch program.

A lowering takes the builder `net`, a `Value` named `out` with the result's type and shape, and then the operator's own
arguments. It returns the result. An operator that has no lowering, or whose lowering returns None, gets its portable
kernel. `VECTORISED` holds the lowerings to XNNPACK, which are tried only for a float32 result that is never empty.
This file has the operators that move values. `elementwise`, `products` and `reductions` add the arithmetic.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import sympy
import torch

from fedwatt_export.decompositions.channels_first import reorder, reorder_sources
from fedwatt_export.decompositions.kernels import separate
from fedwatt_export.decompositions.range_checks import within
from fedwatt_export.decompositions.registry import Registry, registrar
from fedwatt_export.graph import aten, is_static
from fedwatt_export.to_executorch import portable, xnnpack
from fedwatt_export.to_executorch.builder import Builder, Size, Value, count, size_of
from fedwatt_export.to_executorch.xnnpack import three_axes

LOWERINGS: Registry = {}
VECTORISED: Registry = {}
lowers = registrar(LOWERINGS)
vectorises = registrar(VECTORISED)
# In XNNPACK these may give a number where PyTorch gives NaN.
LOSING_NAN = {
    *(aten.relu.default, aten.clamp.default, aten.maximum.default, aten.minimum.default, aten.amax.default),
    *(aten._softmax.default, aten._log_softmax.default, aten.erf.default),
}


@lowers(aten.reshape.default, aten.view.default, aten.squeeze.dims, aten.unsqueeze.default, aten.alias.default)
@lowers(aten.clone.default, aten.lift_fresh_copy.default)
def reshape(net: Builder, out: Value, x: Value, *_: Any, **__: Any) -> Value:
    return net.view(x, out.shape)


@lowers(separate)
def copy(net: Builder, out: Value, x: Value) -> Any:
    """Copy `x`, as the builder would merge what is computed from a view with what is computed from its base."""
    return portable.call(net, aten.clone.default, out, x)


@lowers(aten._to_copy.default, aten.scalar_tensor.default)
def convert(net: Builder, out: Value, x: Any, **_: Any) -> Value:
    return net.cast(x, out.dtype)


@lowers(aten.expand.default)
def expand(net: Builder, out: Value, x: Any, *_: Any, **__: Any) -> Value:
    source = net.cast(x, out.dtype)
    if count(source.shape) == count(out.shape):
        return net.view(source, out.shape)
    return net.call("aten::expand_copy.out", [source, out.shape, False], out.dtype, out.shape)


@lowers(aten.full.default, aten.full_like.default, aten.copy.default)
def fill(net: Builder, out: Value, _shape: Any, value: Any, *_: Any, **__: Any) -> Value:
    """Lower an operator that broadcasts its second argument to the result's shape."""
    if isinstance(value, Value):
        return expand(net, out, value)
    return net.call("aten::full.out", [out.shape, value], out.dtype, out.shape)


@lowers(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default, aten.empty_like.default)
def empty(net: Builder, out: Value, *_: Any, **__: Any) -> Value:
    return fill(net, out, out.shape, 0)


@lowers(aten.sum.default)
def total(net: Builder, out: Value, x: Value, **_: Any) -> Any:
    flat = net.view(net.cast(x, out.dtype), [count(x.shape)])
    return portable.call(net, aten.sum.dim_IntList, out, flat, [0])


def _narrow(net: Builder, x: Value, dim: int, start: Size, length: Size) -> Value:
    """Return `length` slices of `x` along `dim`, from `start` on. A negative start counts from the end."""
    dim %= len(x.shape)
    start = size_of(start + x.shape[dim]) if is_static(start) and start < 0 else start
    if is_static(start, length) and length and net.suits_xnnpack(x):
        return xnnpack.narrow(net, x, dim, start, length)
    shape = (*x.shape[:dim], length, *x.shape[dim + 1 :])
    return net.call("aten::slice_copy.Tensor_out", [x, dim, start, start + length, 1], x.dtype, shape)


@lowers(aten.select.int)
def select(net: Builder, out: Value, x: Value, dim: int, index: Size) -> Value | None:
    return net.view(_narrow(net, x, dim, index, 1), out.shape) if is_static(index) else None


@lowers(aten.slice.Tensor)
def slice_(net: Builder, out: Value, x: Value, dim: int = 0, start: Any = None, _end: Any = None, step: Any = 1) -> Any:
    start = start or 0
    return _narrow(net, x, dim, start, out.shape[dim]) if step == 1 and is_static(start) and start >= 0 else None


@lowers(aten.split_with_sizes.default)
def split(net: Builder, _outs: Any, x: Value, sizes: Sequence[Size], dim: int = 0) -> list[Value]:
    starts = accumulate(sizes, initial=0)
    return [_narrow(net, x, dim, size_of(start), size) for start, size in zip(starts, sizes, strict=False)]


@lowers(aten.cat.default)
def cat(net: Builder, out: Value, parts: Sequence[Value], dim: int = 0) -> Any:
    return portable.call(net, aten.cat.default, out, [net.cast(part, out.dtype) for part in parts], dim)


@lowers(aten.constant_pad_nd.default)
def pad(net: Builder, out: Value, x: Value, amounts: Sequence[Any], value: Any = 0) -> Any:
    """Lower padding with a constant. The kernel refuses negative amounts, so those crop the input first."""
    added = [size_of(sympy.Max(amount, 0)) for amount in amounts]
    for pair in range(0, len(amounts), 2):  # a (before, after) pair for each axis, starting from the last
        dim, before, after = -1 - pair // 2, *(added[at] - amounts[at] for at in (pair, pair + 1))
        if before != 0 or after != 0:
            x = _narrow(net, x, dim, size_of(before), size_of(x.shape[dim] - before - after))
    return x if x.shape == out.shape else portable.call(net, aten.constant_pad_nd.default, out, x, added, value)


@lowers(reorder)
def reorder_pixels(net: Builder, out: Value, x: Value, tile: Sequence[int], into_tiles: bool) -> Value:
    x3 = three_axes(net, x, 1, len(x.shape) - 2)
    sources = net.constant(reorder_sources(x.shape[1:-1], tile, into_tiles), torch.int64)
    if not all(size == 1 for size in tile):
        x3 = portable.call(net, aten.index_select.default, x3, x3, 1, sources)
    return net.view(x3, out.shape)


@lowers(aten.permute.default)
def permute(net: Builder, out: Value, x: Value, order: Sequence[int]) -> Any:
    order = [dim % len(order) for dim in order]
    moved = [dim for dim in order if x.shape[dim] != 1]
    if moved == sorted(moved):  # the values keep their order
        return net.view(x, out.shape)
    return xnnpack.transpose(net, x, order) if net.suits_xnnpack(x) else None


@lowers(within)
def range_check(net: Builder, _out: Value, x: Value, low: Any, high: Any, ignored: int | None, _cause: str) -> Value:
    """Lower `within`: return `x`, but fail the step if a value is out of range.

    ExecuTorch has no assertion, so the number of such values is used as an index into a table of one entry.
    """
    wide, flags = x if x.dtype.is_floating_point else net.cast(x, torch.int64), Value(torch.bool, x.shape)
    flag = partial(portable.call, net)
    below, above = flag(aten.lt.Scalar, flags, wide, low), flag(aten.gt.Scalar, flags, wide, high)
    outside = flag(aten.logical_or.default, flags, below, above)
    if ignored is not None:
        outside = flag(aten.logical_and.default, flags, outside, flag(aten.ne.Scalar, flags, wide, ignored))
    index = net.view(total(net, Value(torch.int64, ()), outside), [1])
    net.checks.append(net.call("aten::index_select.out", [net.constant([0]), 0, index], torch.float32, (1,)))
    return x
