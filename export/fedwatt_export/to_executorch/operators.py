"""The *lowerings* of ATen operators to calls of an ExecuTorch program.

A lowering takes the builder `net`, a `Value` named `out` with the result's type and shape, and then the operator's own
arguments. It returns the result. An operator that has no lowering, or whose lowering returns None, gets its portable
kernel. `VECTORISED` holds the lowerings to XNNPACK, which are tried only for a float32 result that is never empty.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import sympy
import torch

from fedwatt_export.decompositions.channels_first import reorder, reorder_sources
from fedwatt_export.decompositions.range_checks import within
from fedwatt_export.decompositions.registry import Registry, registrar
from fedwatt_export.graph import aten, is_static
from fedwatt_export.to_executorch import portable, xnnpack
from fedwatt_export.to_executorch.builder import Builder, Contents, Size, Value, count, size_of
from fedwatt_export.to_executorch.xnnpack import binary, clamp, three_axes, unary

MIN_RUN, LONG_RUN = 16, 64  # the numbers of neighbouring values at which vector kernels start to pay, and to do well

LOWERINGS: Registry = {}
VECTORISED: Registry = {}
lowers = registrar(LOWERINGS)
vectorises = registrar(VECTORISED)
# In XNNPACK these may give a number where PyTorch gives NaN.
LOSING_NAN = {
    *(aten.relu.default, aten.clamp.default, aten.maximum.default, aten.minimum.default, aten.amax.default),
    *(aten._softmax.default, aten._log_softmax.default, aten.erf.default),
}
_INTEGERS = torch.int32, torch.int64


@lowers(aten.reshape.default, aten.view.default, aten.squeeze.dims, aten.unsqueeze.default, aten.alias.default)
@lowers(aten.clone.default, aten.lift_fresh_copy.default)
def reshape(net: Builder, out: Value, x: Value, *_: Any, **__: Any) -> Value:
    return net.view(x, out.shape)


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


def _portable_product(operator: Any, net: Builder, out: Value, a: Value, b: Value) -> Any:
    """Lower a matrix product. With nothing to sum over, the kernel writes no result, so zeros are then appended."""
    if not net.is_positive(a.shape[-1]):
        a, b = _with_zeros(net, a, len(a.shape) - 1), _with_zeros(net, b, len(b.shape) - 2)
    return portable.call(net, operator, out, a, b)


def _with_zeros(net: Builder, x: Value, dim: int) -> Any:
    """Append one slice of zeros along `dim`."""
    one, all_ = (Value(x.dtype, (*x.shape[:dim], size, *x.shape[dim + 1 :])) for size in (1, x.shape[dim] + 1))
    return cat(net, all_, [x, fill(net, one, one.shape, 0)], dim)


for _product in aten.mm.default, aten.bmm.default:
    lowers(_product)(partial(_portable_product, _product))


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


def _elementwise(operator: str, net: Builder, _out: Value, a: Any, b: Any, alpha: Any = 1) -> Value:
    return binary(net, operator, a, b if alpha == 1 else binary(net, "Multiply", b, alpha))


def _function(operator: str, net: Builder, out: Value, x: Value) -> Value:
    return unary(net, operator, net.cast(x, out.dtype))


for _name, _operator in {"add": "Add", "sub": "Subtract", "mul": "Multiply", "div": "Div"}.items():
    vectorises(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(partial(_elementwise, _operator))
vectorises(aten.maximum.default)(partial(_elementwise, "Maximum"))
vectorises(aten.minimum.default)(partial(_elementwise, "Minimum"))
vectorises(aten.reciprocal.default)(lambda net, out, x: binary(net, "Div", 1, x))
vectorises(aten.relu.default)(lambda net, out, x: clamp(net, x, 0, math.inf))
# XNNPACK also has roots and the logarithm, but they are wrong at 0, at infinity or at NaN.
for _name, _operator in {"abs": "Abs", "neg": "Negate", "sigmoid": "Sigmoid", "tanh": "Tanh"}.items():
    vectorises(getattr(aten, _name).default)(partial(_function, _operator))


@vectorises(aten.pow.Tensor_Scalar)
def power(net: Builder, out: Value, x: Value, exponent: Any) -> Value | None:
    """Lower a small whole power as products."""
    if exponent not in (1, 2, 3):
        return None
    result = net.cast(x, out.dtype)
    for _ in range(int(exponent) - 1):
        result = binary(net, "Multiply", result, x)
    return result


@vectorises(aten.exp.default)
def exp(net: Builder, out: Value, x: Value) -> Value | None:
    if x.operator is aten._log_softmax.default and Contents.NAN not in x.contents:
        return softmax(net, out, *x.arguments)
    x = net.cast(x, out.dtype)
    # XNNPACK's exponential of NaN is 0, which would hide that training has diverged. Its tanh keeps a NaN.
    return binary(net, "Add", unary(net, "Exp", x), binary(net, "Multiply", unary(net, "Tanh", x), 0))


@vectorises(aten.erf.default)
def erf(net: Builder, _out: Value, x: Value) -> Value:
    """Lower the error function through XNNPACK's GELU, which for z = x sqrt(2) is z (1 + erf(x)) / 2."""
    if Contents.INFINITY in x.contents:
        x = clamp(net, net.cast(x, torch.float32), -10, 10)
    z = binary(net, "Add", binary(net, "Multiply", x, math.sqrt(2)), 1e-30)  # which keeps 0 out of the divisor
    return binary(net, "Subtract", binary(net, "Multiply", binary(net, "Div", unary(net, "Gelu", z), z), 2), 1)


@vectorises(aten.clamp.default)
def limit(net: Builder, out: Value, x: Value, min: Any = None, max: Any = None) -> Value | None:
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    are_numbers = isinstance(low, int | float) and isinstance(high, int | float)
    return clamp(net, net.cast(x, out.dtype), low, high) if are_numbers and low < high else None


def _exceeds(net: Builder, a: Any, b: Any) -> Value:
    """Return 1 where a > b, and 0 elsewhere."""
    difference = net.cast(a, torch.float32) if not isinstance(b, Value) and b == 0 else binary(net, "Subtract", a, b)
    return unary(net, "Ceiling", clamp(net, difference, 0, 1))


def _differs(net: Builder, a: Any, b: Any) -> Value:
    return _exceeds(net, unary(net, "Abs", binary(net, "Subtract", a, b)), 0)


_COMPARISONS = {
    "gt": _exceeds,
    "lt": lambda net, a, b: _exceeds(net, b, a),
    "ge": lambda net, a, b: binary(net, "Subtract", 1, _exceeds(net, b, a)),
    "le": lambda net, a, b: binary(net, "Subtract", 1, _exceeds(net, a, b)),
    "ne": _differs,
    "eq": lambda net, a, b: binary(net, "Subtract", 1, _differs(net, a, b)),
}


def _is_small_table(x: Any) -> bool:
    """Return whether `x` is a constant of whole numbers that compare with any other as they would in float32."""
    return isinstance(x, Value) and x.data is not None and x.dtype in _INTEGERS and bool(x.data.abs().max() < 2**24)


def _compare_as_floats(a: Any, b: Any) -> bool:
    """Return whether the sign of `a - b` in float32 says how the two compare."""
    if _is_small_table(a) or _is_small_table(b):
        return all(isinstance(x, Value) and x.dtype in _INTEGERS for x in (a, b))
    if not isinstance(b, Value):
        is_finite = isinstance(b, int | float) and math.isfinite(b)
        return is_finite and a.dtype == torch.float32 and Contents.NAN not in a.contents
    is_undefined = Contents.NAN in a.contents | b.contents or Contents.INFINITY in a.contents & b.contents
    return a.dtype == b.dtype == torch.float32 and not is_undefined


@vectorises(aten._to_copy.default)
def mask(net: Builder, out: Value, x: Value, **_: Any) -> Value:
    """Cast to float32. A comparison is redone in arithmetic if it can be, which is ten times faster."""
    name = x.operator.overloadpacket.__name__ if x.dtype == torch.bool and x.operator else None
    if name in _COMPARISONS and _compare_as_floats(*x.arguments):
        return net.view(_COMPARISONS[name](net, *x.arguments), x.shape)
    if name in ("bitwise_and", "logical_and") and all(getattr(a, "dtype", None) == torch.bool for a in x.arguments):
        return binary(net, "Multiply", *(mask(net, out, each) for each in x.arguments))
    return net.cast(x, out.dtype)


def _untransposed(x: Value) -> Value | None:
    """Return the tensor that gives `x` when its last two axes are swapped, if the program has one."""
    if x.operator is not aten.permute.default or x.base:
        return None
    source, order = x.arguments
    rank = len(order)
    is_swap = [dim % rank for dim in order] == [*range(rank - 2), rank - 1, rank - 2]
    return source if is_swap else None


@vectorises(aten.mm.default, aten.bmm.default)
def product(net: Builder, out: Value, a: Value, b: Value) -> Value:
    """Lower a matrix product. XNNPACK takes over a transpose of the second factor, but not of the first.

    So for a transposed first factor, as in a weight's gradient, (B^T A^T)^T is used if that transposes fewer values.
    """
    plain_a, plain_b = _untransposed(a), _untransposed(b)
    swap = [*range(len(out.shape) - 2), len(out.shape) - 1, len(out.shape) - 2]
    transposed = net.largest_count(out.shape) + (0 if plain_b else net.largest_count(b.shape))
    if plain_a and transposed < net.largest_count(a.shape):
        return xnnpack.transpose(net, xnnpack.product(net, plain_b or xnnpack.transpose(net, b, swap), plain_a), swap)
    return xnnpack.product(net, a, plain_b or b, is_b_transposed=plain_b is not None)


@vectorises(aten._softmax.default)
def softmax(net: Builder, out: Value, x: Value, dim: int, _half: bool) -> Value | None:
    if not x.shape:
        return None
    x3 = three_axes(net, x, dim % len(x.shape), dim % len(x.shape))
    if x3.shape[2] == 1:
        return net.view(xnnpack.softmax(net, net.view(x3, x3.shape[:2])), out.shape)
    last = xnnpack.softmax(net, xnnpack.transpose(net, x3, [0, 2, 1]))
    return net.view(xnnpack.transpose(net, last, [0, 2, 1]), out.shape)


@vectorises(aten._log_softmax.default)
def log_softmax(net: Builder, out: Value, x: Value, dim: int, _half: bool) -> Value | None:
    if not x.shape:
        return None
    x3 = three_axes(net, x, dim % len(x.shape), dim % len(x.shape))
    shifted = binary(net, "Subtract", x3, _max(net, x3))
    sums = _sum(net, unary(net, "Exp", shifted))
    return net.view(binary(net, "Subtract", shifted, portable.call(net, aten.log.default, sums, sums)), out.shape)


# Each of the next three reduces the second of three axes to a size of 1. Both libraries are slow along the last axis.
def _sum(net: Builder, x3: Value) -> Value:
    outer, length, inner = x3.shape
    if inner != 1 or outer == 1:
        return net.call("aten::sum.IntList_out", [x3, [1], True, None], x3.dtype, (outer, 1, inner))
    ones = fill(net, Value(x3.dtype, (1, length)), None, 1)
    return net.view(xnnpack.product(net, net.view(x3, (outer, length)), ones, is_b_transposed=True), (outer, 1, 1))


def _mean(net: Builder, x3: Value) -> Value:
    outer, length, inner = x3.shape
    if inner != 1:
        return net.view(xnnpack.mean(net, x3), (outer, 1, inner))
    # A long row is first cut into equal runs, which are averaged with vector instructions.
    run = math.gcd(int(sympy.sympify(length).as_coeff_Mul()[0]), LONG_RUN)
    if MIN_RUN <= run != length:
        means = xnnpack.mean(net, net.view(x3, (outer, sympy.sympify(length) / run, run)))
        x3 = net.view(means, (outer, run, 1))
    return binary(net, "Div", _sum(net, x3), x3.shape[1])


def _sum_by_mean(net: Builder, x3: Value) -> Value:
    """Sum as a multiple of the mean, which is faster but rounds once more."""
    _, length, inner = x3.shape
    if inner == 1 and net.largest(length) <= LONG_RUN:
        return _sum(net, x3)
    return binary(net, "Multiply", _mean(net, x3), length)


def _max(net: Builder, x3: Value) -> Value:
    outer, length, inner = x3.shape
    if length == 1:
        return x3
    if not is_static(length):
        return net.call("aten::amax.out", [x3, [1], True], x3.dtype, (outer, 1, inner))
    source = xnnpack.transpose(net, x3, [2, 1, 0]) if inner == 1 else x3
    return net.view(xnnpack.maximum(net, source), (outer, 1, inner))


def _reduce(reducer: Any, net: Builder, out: Value, x: Value, dims: Any = None, *_: Any, **__: Any) -> Value:
    """Reduce each run of neighbouring axes in turn."""
    x, rank = net.cast(x, out.dtype), len(x.shape)
    axes = {dim % rank for dim in dims or range(rank) if rank}
    for first in sorted(axis for axis in axes if axis - 1 not in axes):
        last = next(axis for axis in range(first, rank) if axis + 1 not in axes)
        kept = (*x.shape[:first], *[1] * (last + 1 - first), *x.shape[last + 1 :])
        x = net.view(x if kept == x.shape else reducer(net, three_axes(net, x, first, last)), kept)
    return net.view(x, out.shape)


@vectorises(aten.sum.dim_IntList)
def sum_along(net: Builder, out: Value, x: Value, *args: Any, **_: Any) -> Value:
    return _reduce(_sum_by_mean if Contents.ROUNDED in x.contents else _sum, net, out, x, *args)


vectorises(aten.mean.dim, aten.mean.default)(partial(_reduce, _mean))
vectorises(aten.amax.default)(partial(_reduce, _max))
