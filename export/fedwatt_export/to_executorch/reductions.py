"""Lowers sums, means, maxima and the softmax to XNNPACK, along any axes."""

import math
from functools import partial
from typing import Any

import sympy

from fedwatt_export.graph import aten, is_static
from fedwatt_export.to_executorch import portable, xnnpack
from fedwatt_export.to_executorch.builder import Builder, Contents, Value
from fedwatt_export.to_executorch.operators import fill, vectorises
from fedwatt_export.to_executorch.xnnpack import binary, three_axes, unary

MIN_RUN, LONG_RUN = 16, 64  # the numbers of neighbouring values at which vector kernels start to pay, and to do well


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
    if run >= MIN_RUN and run != length:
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
