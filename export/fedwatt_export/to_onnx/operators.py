"""The ATen operators that devices have, each with its *lowering*: the function that writes it in ONNX.

A lowering takes the builder `net`, the operator's fake result `out`, and then the operator's own arguments. It returns
the name of the ONNX value. Every operator that is not here must be decomposed into those that are.

A fake tensor has a shape and a type, but no values. A tensor argument is a node of the traced graph: `value_of(x)`
gives its fake tensor, and `net.get(x, dtype)` the name of its ONNX value, cast to `dtype` if that is given.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedwatt_agent.runtimes.errors import check_name
from fedwatt_export.decompositions.range_checks import within
from fedwatt_export.decompositions.registry import Registry, registrar
from fedwatt_export.graph import Geometry, aten, is_static, is_tensor, size_at, value_of
from fedwatt_export.passes.layout import is_reshape, order_of
from fedwatt_export.to_onnx.builder import Builder

# The lowering of each operator. These first ones fit on a line; the rest of this file adds the others.
LOWERINGS: Registry = {
    aten._softmax.default: lambda net, out, x, dim, _half: net.op("Softmax", net.get(x), axis=dim),
    aten._log_softmax.default: lambda net, out, x, dim, _half: net.op("LogSoftmax", net.get(x), axis=dim),
    aten.bmm.default: lambda net, out, a, b: net.op("MatMul", net.get(a), net.get(b)),
    aten.cumsum.default: lambda net, out, x, dim, **_: net.op("CumSum", net.get(x, out.dtype), net.constant(dim)),
    aten.gather.default: lambda net, out, x, dim, at, **_: net.op("GatherElements", net.get(x), net.get(at), axis=dim),
    aten.rsqrt.default: lambda net, out, x: net.op("Reciprocal", net.op("Sqrt", net.get(x, out.dtype))),
    aten.select.int: lambda net, out, x, dim, index: net.op("Gather", net.get(x), net.get(index), axis=dim),
}
lowers = registrar(LOWERINGS)
MIN_COPIED_RUN = 8  # copying shorter runs of values is no faster than copying each value

# The ONNX operator for each ATen one, by name.
_ELEMENTWISE = {
    **{name.lower(): name for name in ("Abs", "Ceil", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal")},
    **{name.lower(): name for name in ("Div", "Mul", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sqrt", "Tanh")},
    **{f"{kind}_{name.lower()}": name for kind in ("logical", "bitwise") for name in ("And", "Or", "Xor", "Not")},
    "maximum": "Max",
    "minimum": "Min",
}
# On booleans, ONNX has only the logical operators.
_ON_BOOLS = {"Mul": "And", "Min": "And", "Add": "Or", "Max": "Or"}
_COMPARISONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}
_REDUCTIONS = {
    **dict.fromkeys((aten.sum.dim_IntList, aten.sum.default), "ReduceSum"),
    **dict.fromkeys((aten.mean.dim, aten.mean.default), "ReduceMean"),
    **dict.fromkeys((aten.prod.dim_int, aten.prod.default), "ReduceProd"),
    **dict.fromkeys((aten.amax.default, aten.max.default, aten.any.default, aten.any.dim, aten.any.dims), "ReduceMax"),
    **dict.fromkeys((aten.amin.default, aten.min.default), "ReduceMin"),
}


def _overloads(name: str) -> list[Any]:
    """Return the overloads of an ATen operator that take tensors or numbers."""
    packet = getattr(aten, name)
    return [getattr(packet, overload) for overload in ("default", "Tensor", "Scalar") if overload in packet.overloads()]


def _wide(dtype: torch.dtype) -> torch.dtype:
    """Return the type to compute in: int32 for a type of under 4 bytes, which has few kernels, or else `dtype`."""
    return torch.int32 if dtype.itemsize < 4 else dtype


def _reshaped(net: Builder, name: str, shape: Sequence[Any]) -> str:
    """Reshape the ONNX value `name`."""
    # If only one size is symbolic, -1 lets Reshape work it out, which saves computing the shape at run time.
    if sum(not isinstance(size, int) for size in shape) == 1:
        return net.op("Reshape", name, net.constant([size if isinstance(size, int) else -1 for size in shape]))
    return net.op("Reshape", name, net.vector(shape), allowzero=1)


def elementwise(op_type: str, net: Builder, out: Tensor, *operands: Any) -> str:
    """Apply the ONNX operator `op_type`, with all operands cast to the result's type."""
    if out.dtype == torch.bool:
        return net.op(_ON_BOOLS.get(op_type, op_type), *(net.get(operand, torch.bool) for operand in operands))
    dtype = _wide(out.dtype)
    return net.cast(net.op(op_type, *(net.get(operand, dtype) for operand in operands)), dtype, out.dtype)


def compare(op_type: str, net: Builder, _out: Tensor, a: Any, b: Any) -> str:
    """Apply the ONNX comparison `op_type`, in the type that PyTorch would compare in."""
    number = b if isinstance(b, float) else 1  # 1 stands for any integer, also a symbolic one
    dtype = _wide(torch.result_type(value_of(a), value_of(b) if is_tensor(b) else number))
    return net.op(op_type, net.get(a, dtype), net.get(b, dtype))


def reduce(op_type: str, net: Builder, out: Tensor, x: Any, dims: Any = None, keepdim: bool = False, **_: Any) -> str:
    """Apply the ONNX reduction `op_type` over `dims`, or over all axes."""
    axes = [dims] if isinstance(dims, int) else list(dims or ())
    axes = sorted(axis % value_of(x).ndim for axis in axes) if value_of(x).ndim else []
    are_leading = 0 < len(axes) < value_of(x).ndim and axes[-1] == len(axes) - 1  # 0, 1, ... but not all axes
    if op_type == "ReduceSum" and out.dtype == torch.float32 and are_leading:
        # Over leading axes, a product with ones is several times faster.
        rows = math.prod(value_of(x).shape[: len(axes)])
        ones = net.op("Expand", net.constant(1, out.dtype), net.vector([1, rows]))
        matrix = net.op("Flatten", net.get(x, out.dtype), axis=len(axes))
        return _reshaped(net, net.op("MatMul", ones, matrix), out.shape)
    source = net.cast(net.get(x, out.dtype), out.dtype, _wide(out.dtype))
    result = net.op(op_type, source, *([net.constant(axes)] if axes else []), keepdims=int(keepdim))
    return net.cast(result, _wide(out.dtype), out.dtype)


def arg_extreme(op_type: str, net: Builder, out: Tensor, x: Any, dim: int | None = None, keepdim: bool = False) -> str:
    """Apply ArgMax or ArgMin along `dim`, or over the flattened tensor."""
    dtype = value_of(x).dtype
    if dtype in (torch.int32, torch.int64):
        # GPUs search only floats, which would round large integers. So search for the first place of the extreme value.
        axes = [] if dim is None else [net.constant([dim])]
        extreme = net.op(op_type.replace("Arg", "Reduce"), net.get(x), *axes)
        op_type, source = "ArgMax", net.cast(net.op("Equal", net.get(x), extreme), torch.bool, torch.float32)
    else:
        source = net.get(x, torch.promote_types(dtype, torch.float32))
    if dim is None:
        return net.op("Reshape", net.op(op_type, net.op("Reshape", source, net.constant([-1]))), net.vector(out.shape))
    return net.op(op_type, source, axis=dim, keepdims=int(keepdim))


LOWERINGS |= {each: partial(elementwise, op) for name, op in _ELEMENTWISE.items() for each in _overloads(name)}
LOWERINGS |= {each: partial(compare, op) for name, op in _COMPARISONS.items() for each in _overloads(name)}
LOWERINGS |= {operator: partial(reduce, op) for operator, op in _REDUCTIONS.items()}
lowers(*_overloads("ne"))(lambda net, *args: net.op("Not", compare("Equal", net, *args)))
lowers(aten.argmax.default)(partial(arg_extreme, "ArgMax"))
lowers(aten.argmin.default)(partial(arg_extreme, "ArgMin"))


def scaled_sum(op_type: str, net: Builder, out: Tensor, a: Any, b: Any, alpha: Any = 1) -> str:
    """Lower `a + alpha * b` or `a - alpha * b`."""
    if alpha == 1:
        return elementwise(op_type, net, out, a, b)
    return net.op(op_type, net.get(a, out.dtype), elementwise("Mul", net, out, b, alpha))


lowers(aten.add.Tensor, aten.add.Scalar)(partial(scaled_sum, "Add"))
lowers(aten.sub.Tensor, aten.sub.Scalar)(partial(scaled_sum, "Sub"))


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def rounded_quotient(net: Builder, out: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> str:
    """Lower a division whose result is rounded down ("floor"), towards zero ("trunc"), or not at all."""
    if not out.is_floating_point():
        return _integer_quotient(net, out, a, b, is_floored=rounding_mode == "floor")
    quotient = net.op("Div", net.get(a, out.dtype), net.get(b, out.dtype))
    if rounding_mode == "trunc":
        quotient = net.op("Mul", net.op("Sign", quotient), net.op("Floor", net.op("Abs", quotient)))
    return net.op("Floor", quotient) if rounding_mode == "floor" else quotient


def _integer_quotient(net: Builder, out: Tensor, a: Any, b: Any, is_floored: bool) -> str:
    """Divide integers exactly. ONNX rounds towards zero, so a floored quotient is 1 less if that has rounded it up."""
    dtype = _wide(out.dtype)
    dividend, divisor, zero = net.get(a, dtype), net.get(b, dtype), net.constant(0, dtype)
    if not isinstance(b, int) or b == 0:
        # Older releases of ONNX Runtime crash on a division by 0, so that divides by 1.
        divisor = net.op("Add", divisor, net.cast(net.op("Equal", divisor, zero), torch.bool, dtype))
    quotient = net.op("Div", dividend, divisor)
    if is_floored:
        remainder = net.op("Sub", dividend, net.op("Mul", quotient, divisor))
        has_other_sign = net.op("Xor", net.op("Less", remainder, zero), net.op("Less", divisor, zero))
        is_rounded_up = net.op("And", has_other_sign, net.op("Not", net.op("Equal", remainder, zero)))
        quotient = net.op("Sub", quotient, net.cast(is_rounded_up, torch.bool, dtype))
    return net.cast(quotient, dtype, out.dtype)


@lowers(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(net: Builder, out: Tensor, base: Any, exponent: Any) -> str:
    if exponent == 1:
        return net.get(base, out.dtype)
    return elementwise("Mul", net, out, base, base) if exponent == 2 else elementwise("Pow", net, out, base, exponent)


@lowers(aten.clamp.default, aten.clamp.Tensor)
def clamp(net: Builder, out: Tensor, x: Any, min: Any = None, max: Any = None) -> str:
    dtype = _wide(out.dtype)
    result = net.get(x, dtype)
    if dtype == torch.float32 and isinstance(min, int | float) and isinstance(max, int | float):
        return net.op("Clip", result, net.get(min, dtype), net.get(max, dtype))
    for op_type, limit in ("Max", min), ("Min", max):
        result = result if limit is None else net.op(op_type, result, net.get(limit, dtype))
    return net.cast(result, dtype, out.dtype)


@lowers(aten.where.self)
def where(net: Builder, out: Tensor, condition: Any, a: Any, b: Any) -> str:
    dtype = _wide(out.dtype)
    selected = net.op("Where", net.get(condition, torch.bool), net.get(a, dtype), net.get(b, dtype))
    return net.cast(selected, dtype, out.dtype)


@lowers(aten._to_copy.default, aten.clone.default, aten.alias.default, aten.lift_fresh_copy.default)
@lowers(aten.scalar_tensor.default)
def convert(net: Builder, out: Tensor, x: Any, **_: Any) -> str:
    """Lower a cast, a copy or a number made into a tensor. Each is just its argument in the result's type."""
    return net.get(x, out.dtype)


@lowers(aten.topk.default)
def topk(net: Builder, _out: Any, x: Any, k: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Any:
    dtype = value_of(x).dtype
    values, indices = net.ops(2, "TopK", net.get(x, _wide(dtype)), net.vector([k]), axis=dim, largest=int(largest))
    return [net.cast(values, _wide(dtype), dtype), indices]


@lowers(aten.nonzero.default)
def nonzero(net: Builder, _out: Tensor, x: Any) -> str:
    return net.op("Transpose", net.op("NonZero", net.get(x, torch.bool)), perm=[1, 0])


@lowers(aten.mm.default, aten.addmm.default)
def product(net: Builder, out: Tensor, *operands: Any) -> str:
    """Lower `a @ b`, plus an addend if one comes first. Gemm can take over a transpose of either factor."""
    *addends, a, b = operands
    # Gemm takes over a transpose (the permutation [1, 0]) only if at most two operators use it. A matrix that many
    # products share, as in a recurrent layer, is better transposed once.
    flipped = [order_of(factor) == [1, 0] and len(factor.users) <= 2 for factor in (a, b)]
    if not addends and is_static(*out.shape) and min(out.shape) < size_at(value_of(a).shape[1], 1):
        # This is a weight's gradient, summed over many pixels. ONNX Runtime copies the right-hand factor, so that
        # should be the smaller one. MatMul keeps that order, whereas a Gemm would be swapped to take over a later
        # transpose.
        if not any(flipped):
            return net.op("MatMul", net.get(a), net.get(b))
        if flipped[1] and len(out) < out.shape[1]:
            right = net.get(a.args[0]) if flipped[0] else net.op("Transpose", net.get(a), perm=[1, 0])
            return net.op("Transpose", net.op("MatMul", net.get(b.args[0]), right), perm=[1, 0])
    factors = (net.get(factor.args[0] if flip else factor) for factor, flip in zip((a, b), flipped, strict=True))
    return net.op("Gemm", *factors, *map(net.get, addends), transA=int(flipped[0]), transB=int(flipped[1]))


@lowers(aten.convolution.default)
def convolution(net: Builder, out: Tensor, x: Any, weight: Any, bias: Any, *geometry: Any) -> str:
    stride, padding, dilation, transposed, extra, groups = Geometry.of(geometry, out.ndim - 2)
    operands = (net.get(operand) for operand in (x, weight, bias) if operand is not None)
    # ONNX lists the padding before each axis and then that after each, so `padding * 2` repeats the list.
    attributes = {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": groups}
    if transposed:
        # `extra` is the output padding. ONNX Runtime allows less of it than PyTorch, so the end is cropped less.
        attributes["pads"] = padding + [max(p - e, 0) for p, e in zip(padding, extra, strict=True)]
        attributes["output_padding"] = [max(e - p, 0) for p, e in zip(padding, extra, strict=True)]
    return net.op("ConvTranspose" if transposed else "Conv", *operands, **attributes)


@lowers(aten.reshape.default, aten.view.default, aten.squeeze.dims, aten.unsqueeze.default)
def reshape(net: Builder, out: Tensor, x: Any, *_: Any) -> str:
    return _reshaped(net, net.get(x), out.shape)


@lowers(aten.permute.default)
def permute(net: Builder, out: Tensor, x: Any, order: Sequence[int]) -> str:
    """Lower a transpose, in two parts if that is faster.

    ONNX Runtime is quick if one axis moves or the last one stays, and otherwise copies one value at a time. So the
    result's last axis is then put in place first.
    """
    if is_reshape(out, order):
        return reshape(net, out, x)
    *others, last = order = [dim % out.ndim for dim in order]
    without_last = [dim for dim in order if dim != len(others)]
    is_quick = last == len(others) or any(rest == sorted(rest) for rest in (others, without_last))
    if is_quick or is_static(*out.shape) or (is_static(out.shape[-1]) and out.shape[-1] < MIN_COPIED_RUN):
        return net.op("Transpose", net.get(x), perm=order)
    moved = net.barrier(net.op("Transpose", net.get(x), perm=[*sorted(others), last]), out.ndim)
    return net.op("Transpose", moved, perm=[*map(sorted(others).index, others), len(others)])


@lowers(aten.expand.default)
def expand(net: Builder, out: Tensor, x: Any, *_: Any, **__: Any) -> str:
    return net.op("Expand", net.get(x, out.dtype), net.vector(out.shape))


@lowers(aten.full.default, aten.full_like.default, aten.copy.default)
def fill(net: Builder, out: Tensor, _shape: Any, value: Any, *_: Any, **__: Any) -> str:
    """Lower an operator that broadcasts its second argument to the result's shape."""
    return expand(net, out, value)


@lowers(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default, aten.empty_like.default)
def empty(net: Builder, out: Tensor, *_: Any, **__: Any) -> str:
    return expand(net, out, 0)


@lowers(aten.arange.start_step)
def arange(net: Builder, out: Tensor, start: Any, end: Any, step: Any = 1, **_: Any) -> str:
    return elementwise("Range", net, out, start, end, step)


@lowers(aten.repeat.default)
def repeat(net: Builder, out: Tensor, x: Any, counts: Sequence[Any]) -> str:
    added = list(range(out.ndim - value_of(x).ndim))
    source = net.op("Unsqueeze", net.get(x), net.constant(added)) if added else net.get(x)
    return net.op("Tile", source, net.vector(counts))


@lowers(aten.cat.default)
def cat(net: Builder, out: Tensor, parts: Sequence[Any], dim: int = 0) -> str:
    return net.op("Concat", *(net.get(part, out.dtype) for part in parts), axis=dim)


@lowers(aten.split_with_sizes.default)
def split(net: Builder, out: Sequence[Tensor], x: Any, sizes: Sequence[Any], dim: int = 0) -> list[str]:
    return net.ops(len(out), "Split", net.get(x), net.vector(sizes), axis=dim)


@lowers(aten.slice.Tensor)
def slice_(net: Builder, _out: Tensor, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> str:
    # ONNX's Slice takes starts, ends, axes and steps. The largest int64 means "to the end".
    bounds = (0 if start is None else start, 2**63 - 1 if end is None else end, dim, step)
    return net.op("Slice", net.get(x), *(net.vector([bound]) for bound in bounds))


@lowers(aten.constant_pad_nd.default)
def pad(net: Builder, out: Tensor, x: Any, amounts: Sequence[Any], value: Any = 0) -> str:
    """Lower padding with a constant.

    ATen lists a (before, after) pair for each padded axis, starting from the last axis. ONNX lists the amount before
    each axis, starting from the first, and then the amount after each.
    """
    amounts, dtype = [*amounts, *[0] * (2 * out.ndim - len(amounts))], _wide(out.dtype)
    padded = net.op("Pad", net.get(x, dtype), net.vector([*amounts[-2::-2], *amounts[::-2]]), net.get(value, dtype))
    return net.cast(padded, dtype, out.dtype)


@lowers(aten.index_select.default)
def index_select(net: Builder, out: Tensor, x: Any, dim: int, index: Any) -> str:
    picked = net.op("Gather", net.get(x), net.get(index), axis=dim)
    # For an index with no dimensions, Gather drops the axis, whereas PyTorch keeps it with size 1.
    return picked if value_of(index).ndim else net.op("Reshape", picked, net.vector(out.shape))


@lowers(aten.scatter.src)
def scatter(net: Builder, _out: Tensor, x: Any, dim: int, index: Any, values: Any, reduction: str = "none") -> str:
    return net.op("ScatterElements", net.get(x), net.get(index), net.get(values), axis=dim, reduction=reduction)


lowers(aten.scatter_add.default)(partial(scatter, reduction="add"))


@lowers(within)
def range_check(net: Builder, out: Tensor, x: Any, low: Any, high: Any, ignored: int | None, cause: str) -> str:
    """Lower `within`: return `x`, but fail the step if a value is out of range.

    ONNX has no assertion, so a tensor of one zero is reshaped to the length 1 + the number of values out of range. That
    fails unless the number is 0, and unlike a Gather past the end, it fails on a GPU too. The zero is added to the
    result, so that the check cannot be pruned. The runtime's error gives the node's name, which holds the `cause`.
    """
    dtype = _wide(out.dtype)
    values = net.get(x, dtype)
    outside = net.op("Or", net.op("Less", values, net.get(low, dtype)), net.op("Greater", values, net.get(high, dtype)))
    if ignored is not None:
        outside = net.op("And", outside, net.op("Not", net.op("Equal", values, net.constant(ignored, dtype))))
    count = net.op("ReduceSum", net.cast(outside, torch.bool, torch.int64), keepdims=0)
    name = check_name(len(net.nodes), cause)
    zero = net.op("Reshape", net.constant([0], dtype), net.op("Add", count, net.constant([1])), name=name)
    return net.cast(net.op("Add", values, net.op("ReduceSum", zero, keepdims=0)), dtype, out.dtype)
