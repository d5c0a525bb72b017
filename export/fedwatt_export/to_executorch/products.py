"""Lowers matrix products."""

from functools import partial
from typing import Any

from fedwatt_export.graph import aten
from fedwatt_export.to_executorch import portable, xnnpack
from fedwatt_export.to_executorch.builder import Builder, Value
from fedwatt_export.to_executorch.operators import cat, fill, lowers, vectorises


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
