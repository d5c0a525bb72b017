"""Lowers element-wise operators to XNNPACK, and comparisons that become masks too."""

import math
from functools import partial
from typing import Any

import torch

from fedwatt_export.graph import aten
from fedwatt_export.to_executorch.builder import Builder, Contents, Value
from fedwatt_export.to_executorch.operators import vectorises
from fedwatt_export.to_executorch.reductions import softmax
from fedwatt_export.to_executorch.xnnpack import binary, clamp, unary

_INTEGERS = torch.int32, torch.int64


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
