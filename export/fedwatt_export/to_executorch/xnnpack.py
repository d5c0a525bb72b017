"""Calls to XNNPACK, on float32 tensors.

ExecuTorch hands XNNPACK whole graphs, and here each has a single operator. XNNPACK reads the sizes anew in every call,
so one graph serves all the calls of its kind, and the program keeps control of views and of memory.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import serialize_xnnpack_binary
from executorch.backends.xnnpack.utils import xnnpack_constants as flags

from fedwatt_export.to_executorch.builder import Builder, Shape, Value, count


@functools.cache
def _graph(operator: str, ranks: tuple[int, ...], limits: Any, **settings: Any) -> bytes:
    """Return a graph of one operator. `ranks` are the numbers of axes of its inputs, and then of its output."""
    kind, output = getattr(schema, f"XNN{operator}"), len(ranks) - 1
    ids = [field.name for field in dataclasses.fields(kind) if field.name.endswith("_id")]
    node = kind(**{"flags": 0} | dict(zip(ids, range(len(ranks)), strict=True)) | settings)
    roles = [flags.XNN_VALUE_FLAG_EXTERNAL_INPUT] * output + [flags.XNN_VALUE_FLAG_EXTERNAL_OUTPUT]
    values = [
        schema.XNNTensorValue(schema.XNNDatatype.xnn_datatype_fp32, rank, [1] * rank, 0, at, role, at)
        for at, (rank, role) in enumerate(zip(ranks, roles, strict=True))
    ]
    graph = schema.XNNGraph(
        version="0",
        xnodes=[schema.XNode(node, 0, limits and schema.OutputMinMax(*limits))],
        xvalues=list(map(schema.XValue, values)),
        num_externs=len(ranks),
        input_ids=list(range(output)),
        output_ids=[output],
        constant_data=[schema.ConstantDataOffset(0, 0)],
    )
    return bytes(serialize_xnnpack_binary(graph, bytearray()))


def _call(
    net: Builder, operator: str, inputs: Sequence[Value], shape: Shape, limits: Any = None, **settings: Any
) -> Value:
    graph = _graph(operator, (*(len(x.shape) for x in inputs), len(shape)), limits, **settings)
    is_elementwise = operator != "Softmax" and not settings
    return net.calls_once(graph, inputs, [(torch.float32, shape)], is_elementwise)[0]


def unary(net: Builder, operator: str, x: Value, limits: Any = None) -> Value:
    """Apply an element-wise operator such as "Exp"."""
    return net.view(_call(net, operator, [net.view(x, [count(x.shape)])], (count(x.shape),), limits), x.shape)


def clamp(net: Builder, x: Value, low: float, high: float) -> Value:
    return unary(net, "Clamp", x, tuple(limit if math.isfinite(limit) else str(limit) for limit in (low, high)))


def binary(net: Builder, operator: str, a: Any, b: Any) -> Value:
    """Apply an element-wise operator such as "Add" to tensors or numbers, which are broadcast."""
    operands = [net.cast(a, torch.float32), net.cast(b, torch.float32)]
    rank = max(1, *(len(x.shape) for x in operands))
    first, second = ((1,) * (rank - len(x.shape)) + x.shape for x in operands)
    shape = tuple(other if size == 1 else size for size, other in zip(first, second, strict=True))
    result = _call(net, operator, [net.view(operands[0], first), net.view(operands[1], second)], shape)
    return result if any(x.shape for x in operands) else net.view(result, ())


def product(net: Builder, a: Value, b: Value, is_b_transposed: bool = False) -> Value:
    """Multiply matrices, or batches of them. With `is_b_transposed`, `b` holds the transpose of the second factor."""
    shape = (*a.shape[:-1], b.shape[-2 if is_b_transposed else -1])
    return _call(net, "BatchMatrixMultiply", [a, b], shape, flags=flags.XNN_FLAG_TRANSPOSE_B if is_b_transposed else 0)


def transpose(net: Builder, x: Value, order: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in order)
    return _call(net, "StaticTranspose", [x], shape, num_dims=len(order), perm=tuple(order))


def softmax(net: Builder, x: Value) -> Value:
    """Return the softmax along the last axis."""
    return _call(net, "Softmax", [x], x.shape)


def three_axes(net: Builder, x: Value, first: int, last: int) -> Value:
    """View `x` with three axes: one for those before `first`, one for those up to `last`, and one for the rest."""
    return net.view(x, [count(x.shape[:first]), count(x.shape[first : last + 1]), count(x.shape[last + 1 :])])


def narrow(net: Builder, x: Value, axis: int, start: int, length: int) -> Value:
    """Return `length` slices along `axis`, from `start` on."""
    x3 = three_axes(net, x, axis, axis)
    settings = {"num_dims": 3, "offsets": (0, start, 0), "sizes": (0, length, 0)}  # a size of 0 takes a whole axis
    part = _call(net, "StaticSlice", [x3], (x3.shape[0], length, x3.shape[2]), **settings)
    return net.view(part, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def maximum(net: Builder, x3: Value) -> Value:
    """Return the largest values along the second of three axes, whose size must be static and above 1."""
    outer, length, inner = x3.shape
    settings = {f"padding_{side}": 0 for side in ("top", "right", "bottom", "left")}
    settings |= {"pooling_height": length, "pooling_width": 1, "stride_height": 1, "stride_width": 1}
    settings |= {"dilation_height": 1, "dilation_width": 1}
    return _call(net, "MaxPooling2d", [net.view(x3, (outer, length, 1, inner))], (outer, 1, 1, inner), **settings)


def mean(net: Builder, x3: Value) -> Value:
    """Average a tensor of three axes along the second."""
    outer, length, inner = x3.shape
    pixels = net.view(x3, (outer, length, 1, inner))
    return _call(net, "GlobalAvgPooling2d", [pixels], (outer, 1, 1, inner), flags=flags.XNN_FLAG_KEEP_DIMS)
