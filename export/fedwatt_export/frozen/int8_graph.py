"""Rewrites an ONNX graph to read frozen weights in 8 bits, and to multiply by them in integers.

- A matrix product rounds each row of its other factor, the *activations*, to 8 bits with a scale of its own. What that
  loses can be rounded again, as a second and a third *term*: each adds 8 bits, and costs one more product.
- An embedding looks up its rows in 8 bits, and scales only those.
- Any other operator, such as a convolution or a loop, gets the weight turned back into float32 in each step.

The integer arithmetic is exact, and so the same, on every processor: see `_Rewriter.integer_product`.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedwatt_agent.runtimes.integer_check import ZERO_POINT
from fedwatt_export.frozen.int8 import MAX_INTEGER, TINY, Int8Weight, can_quantize
from fedwatt_export.frozen.store import FrozenStore
from fedwatt_export.to_onnx.builder import inputs_read, needed_for, rename

MAX_TERMS = 3  # which hold about as many bits as a float32
_PROBE_SIZE = 16
# The operators whose frozen operands are weights.
_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose", "Gather", "Scan")


class Use(NamedTuple):
    """One way in which a graph reads the frozen tensor `name`.

    `is_transposed` is False for the tensor as a matrix, True for that matrix transposed, and None for any other way.
    The forward and the backward product of a linear layer are two uses.
    """

    name: str
    is_transposed: bool | None


Terms = Mapping[Use, int]  # the number of terms in each use's products


def _attribute(node: onnx.NodeProto, name: str) -> Any:
    """Return a node's attribute, or 0 if it is not set."""
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), 0)


def _views(graph: onnx.GraphProto, store: FrozenStore) -> dict[str, Use]:
    """Return the graph's values that are frozen tensors, or reshapes or transposes of them."""
    constants = {each.name: each for each in graph.initializer}
    views = {name: Use(name, False if array.ndim == 2 else None) for name, array in store.arrays.items()}
    for node in graph.node:
        if node.op_type not in ("Transpose", "Reshape", "Expand") or (view := views.get(node.input[0])) is None:
            continue
        is_transposed = None
        if node.op_type == "Transpose" and view.is_transposed is not None:
            is_transposed = not view.is_transposed
        elif node.op_type == "Reshape" and node.input[0] == view.name and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]])
            is_transposed = False if len(shape) == 2 and (shape[0],) == store.arrays[view.name].shape[:1] else None
        views[node.output[0]] = Use(view.name, is_transposed)
    return views


def _product_use(node: onnx.NodeProto, views: Mapping[str, Use]) -> Use | None:
    """If the node multiplies activations by a frozen matrix, return how it reads that matrix."""
    view = views.get(node.input[1]) if node.op_type == "Gemm" else None
    if view is None or view.is_transposed is None:
        return None
    return Use(view.name, view.is_transposed != bool(_attribute(node, "transB")))


def _looks_up_rows(node: onnx.NodeProto, views: Mapping[str, Use]) -> bool:
    is_gather = node.op_type == "Gather" and not _attribute(node, "axis")
    return is_gather and views.get(node.input[0]) == Use(node.input[0], False)


def find_uses(graphs: Sequence[onnx.GraphProto], store: FrozenStore) -> list[Use]:
    """Return how layers read the frozen tensors that can be quantised, in the order of the graphs' nodes."""
    uses: dict[Use, None] = {}
    for graph in graphs:
        views = _views(graph, store)
        for node in (node for node in graph.node if node.op_type in _LAYERS):
            if use := _product_use(node, views):
                uses[use] = None
            else:
                operands = inputs_read(node) if node.op_type == "Scan" else node.input[:2]
                uses |= dict.fromkeys(Use(views[name].name, None) for name in operands if name in views)
    suitable = {name for name in {use.name for use in uses} if can_quantize(store.arrays[name])}
    return [use for use in uses if use.name in suitable]


class _Rewriter:
    """Collects the new nodes of a graph. Its methods take and return the names of ONNX values, which start with q."""

    def __init__(self) -> None:
        # ONNX Runtime starts with a node's latest input. So what depends only on weights is listed first, in `early`,
        # and is computed just before its use. Otherwise all of it would be held from the start of the step.
        self.early: list[onnx.NodeProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self._count = 0
        self._is_exact = self._probe()

    def op(self, op_type: str, *inputs: str, into: list[onnx.NodeProto] | None = None, **attributes: Any) -> str:
        """Add a node to the list `into`, or else to `nodes`, and return the name of its value."""
        self._count += 1
        name = f"q{self._count}"
        (self.nodes if into is None else into).append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: str = "int64") -> str:
        name = f"q_{dtype}_{value}"
        self.constants[name] = numpy_helper.from_array(np.array(value, dtype), name)
        return name

    def _probe(self) -> str:
        """Return the value that says whether the device's processor multiplies the largest integers exactly.

        It depends only on constants, so ONNX Runtime works it out on loading, and keeps one branch of each `If`.
        """
        shape, ones = self.constant([_PROBE_SIZE] * 2), ((255, "uint8"), (MAX_INTEGER, "int8"))
        factors = [self.op("Expand", self.constant(*one), shape, into=self.early) for one in ones]
        least = self.op("ReduceMin", self.op("MatMulInteger", *factors, into=self.early), keepdims=0, into=self.early)
        return self.op("Equal", least, self.constant(255 * MAX_INTEGER * _PROBE_SIZE, "int32"), into=self.early)

    def integer_product(self, activations: str, values: str) -> str:
        """Return the exact product of unsigned `activations`, less their zero point, and signed `values`.

        An x86 processor without VNNI adds pairs of products in 16 bits, which can overflow. There, the activations'
        top bit is multiplied apart from the other seven.
        """
        zero_point = self.constant(ZERO_POINT, "uint8")
        whole: list[onnx.NodeProto] = []
        self.op("MatMulInteger", activations, values, zero_point, into=whole)
        split: list[onnx.NodeProto] = []
        top, rest = (
            self.op("BitwiseAnd", activations, self.constant(bits, "uint8"), into=split) for bits in (128, 127)
        )
        of_top = self.op("MatMulInteger", top, values, zero_point, into=split)
        self.op("Add", of_top, self.op("MatMulInteger", rest, values, into=split), into=split)

        def branch(nodes: list[onnx.NodeProto]) -> onnx.GraphProto:
            result = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.INT32, [None, None])
            return helper.make_graph(nodes, result.name, [], [result])

        return self.op("If", self._is_exact, then_branch=branch(whole), else_branch=branch(split))

    def values(self, weight: Int8Weight, is_transposed: bool) -> str:
        """Return the int8 matrix, or its transpose."""
        if is_transposed == weight.is_transposed:
            return weight.values
        return self.op("Transpose", weight.values, perm=[1, 0], into=self.early)

    def times(self, x: str, scales: str | None, into: list[onnx.NodeProto] | None = None) -> str:
        """Return `x` with each column multiplied by its scale, if there are `scales`."""
        return self.op("Mul", x, scales, into=into) if scales else x

    def scaled(self, weight: Int8Weight, values: str, rows: str, into: list[onnx.NodeProto]) -> str:
        """Return some rows of the weight in float32, given their `values` and their scales."""
        floats = self.op("Cast", values, to=TensorProto.FLOAT, into=into)
        by_row = self.op("Mul", floats, self.op("Unsqueeze", rows, self.constant([-1]), into=into), into=into)
        result = self.times(by_row, weight.columns, into)
        return self.op("Add", result, weight.mean, into=into) if weight.mean else result

    def restored(self, weight: Int8Weight) -> str:
        """Return the whole weight in float32."""
        matrix = self.scaled(weight, self.values(weight, False), weight.rows, self.early)
        return self.op("Reshape", matrix, self.constant(list(weight.shape)), into=self.early)

    def looked_up(self, weight: Int8Weight, indices: str) -> str:
        """Return the rows of an embedding."""
        values, rows = (self.op("Gather", name, indices) for name in (self.values(weight, False), weight.rows))
        return self.scaled(weight, values, rows, self.nodes)

    def rounded(self, x: str, terms: int) -> tuple[str, str]:
        """Return the activations `x` in 8 bits, and each row's scale. Any further terms follow as further rows."""
        integers, scales = [], []
        for term in range(terms):
            largest = self.op("ReduceMax", self.op("Abs", x), self.constant([1]), keepdims=0)
            step = self.op("Mul", largest, self.constant(1 / MAX_INTEGER, "float32"))
            scales.append(self.op("Max", step, self.constant(TINY, "float32")))
            zero_points = self.op("Expand", self.constant(ZERO_POINT, "uint8"), self.op("Shape", step))
            integers.append(self.op("QuantizeLinear", x, scales[-1], zero_points, axis=0))
            if term < terms - 1:
                x = self.op("Sub", x, self.op("DequantizeLinear", integers[-1], scales[-1], zero_points, axis=0))
        if terms == 1:
            return integers[0], scales[0]
        return self.op("Concat", *integers, axis=0), self.op("Concat", *scales, axis=0)

    def product(self, x: str, weight: Int8Weight, is_transposed: bool, terms: int) -> str:
        """Return the activations `x` times the weight's matrix or its transpose."""
        before, after = (weight.columns, weight.rows) if is_transposed else (weight.rows, weight.columns)
        integers, scales = self.rounded(self.times(x, before), terms)
        sums = self.integer_product(integers, self.values(weight, is_transposed))
        y = self.op("DequantizeLinear", sums, scales, axis=0)
        if terms > 1:  # a product with ones adds the terms up faster than ReduceSum does
            width = weight.shape[0] if is_transposed else math.prod(weight.shape[1:])
            by_term = self.op("Reshape", y, self.constant([terms, -1]))
            total = self.op("MatMul", self.constant([[1] * terms], "float32"), by_term)
            y = self.op("Reshape", total, self.constant([-1, width]))
        y = self.times(y, after)
        if not weight.mean:
            return y
        # Add the product with the matrix in which every row is the mean.
        mean = self.op("Unsqueeze", weight.mean, self.constant([0]), into=self.early)
        if is_transposed:
            return self.op("Add", y, self.op("Gemm", x, mean, transB=1))
        return self.op("Add", y, self.op("Mul", self.op("ReduceSum", x, self.constant([1])), mean))


def integer_check_graph(like: onnx.ModelProto) -> bytes:
    """Return a graph with only the integer product of `rewritten`, of `d0` by `d1`, for a device to test."""
    net = _Rewriter()
    net.integer_product("d0", "d1")
    net.nodes[-1].output[0] = "output"
    types = {"d0": TensorProto.UINT8, "d1": TensorProto.INT8, "output": TensorProto.INT32}
    *inputs, output = (helper.make_tensor_value_info(name, kind, [None, None]) for name, kind in types.items())
    body = helper.make_graph(net.early + net.nodes, "integer_check", inputs, [output], list(net.constants.values()))
    model = helper.make_model(body, opset_imports=like.opset_import, ir_version=like.ir_version)
    return bytes(model.SerializeToString())


def rewritten(
    model: onnx.ModelProto, store: FrozenStore, weights: Mapping[str, Int8Weight], terms: Terms
) -> onnx.ModelProto:
    """Return a copy of `model` that reads each frozen tensor that `terms` mentions in its 8-bit form from `weights`.

    A product with such a tensor that `terms` leaves out gets `MAX_TERMS`.
    """
    graph, net = model.graph, _Rewriter()
    views, quantized = _views(graph, store), {use.name for use in terms}
    # An operator that is neither a product nor a lookup reads the weight in float32. If there is none, these nodes are
    # dropped below.
    restored = {value.name: net.restored(weights[value.name]) for value in graph.input if value.name in quantized}
    for node in graph.node:
        if (use := _product_use(node, views)) and use.name in quantized:
            x, _, *addends = (restored.get(name, name) for name in node.input)
            if _attribute(node, "transA"):
                x = net.op("Transpose", x, perm=[1, 0])
            y = net.product(x, weights[use.name], bool(use.is_transposed), terms.get(use, MAX_TERMS))
            for addend in addends:
                net.op("Add", y, addend)
        elif _looks_up_rows(node, views) and node.input[0] in quantized:
            net.looked_up(weights[node.input[0]], node.input[1])
        else:
            net.nodes.append(copy.deepcopy(node))
            rename(net.nodes[-1], restored)
            continue
        net.nodes[-1].output[0] = node.output[0]  # the last new node takes the place of the old one

    nodes, read = needed_for({value.name for value in graph.output}, net.early + net.nodes)
    inputs = [value for value in graph.input if value.name not in store.arrays]
    inputs += [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in store.arrays.items()
        if name in read
    ]
    constants = [each for each in (*graph.initializer, *net.constants.values()) if each.name in read]
    body = helper.make_graph(nodes, graph.name, inputs, graph.output, constants)
    return helper.make_model(body, opset_imports=model.opset_import, ir_version=model.ir_version)
