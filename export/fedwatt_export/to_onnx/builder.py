"""Collects the nodes and constants of an ONNX graph."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch.fx import Node

from fedwatt_export.errors import LengthError
from fedwatt_export.graph import is_static, is_tensor, value_of

# The ONNX operator for each kind of SymPy expression that a symbolic size may contain.
_SIZE_OPERATORS = {"Add": "Add", "Mul": "Mul", "Pow": "Pow", "PowByNatural": "Pow", "Max": "Max", "Min": "Min"}
_SIZE_OPERATORS |= dict.fromkeys(("FloorDiv", "CleanDiv"), "Div")
_SIZE_OPERATORS |= {"IntTrueDiv": "Div", "FloatTrueDiv": "Div", "ToFloat": "Identity", "FloatPow": "Pow"}


@functools.cache
def onnx_type(dtype: torch.dtype) -> int:
    """Return ONNX's number for a PyTorch type."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(str(dtype).removeprefix("torch.")))


def declared(name: str, value: torch.Tensor) -> onnx.ValueInfoProto:
    """Describe an input or output of a graph, given its fake tensor."""
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_value_info(name, onnx_type(value.dtype), shape)


def inputs_read(node: onnx.NodeProto) -> list[str]:
    """Return the values that a node reads, including those that a loop's body or the branches of an `If` read."""
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [name for each in (node, *inner) for name in each.input]


def rename(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    """Give new `names` to the values that a node reads or computes, also where a loop's body reads them."""
    for each in node, *(inner for attribute in node.attribute for inner in attribute.g.node):
        for values in each.input, each.output:
            values[:] = [names.get(value, value) for value in values]


def needed_for(outputs: Iterable[str], nodes: Sequence[onnx.NodeProto]) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return the nodes that the `outputs` depend on, and the names of all the values that those read."""
    read, kept = set(outputs), []
    for node in reversed(nodes):
        if read.intersection(node.output):
            read.update(inputs_read(node))
            kept.append(node)
    return kept[::-1], read


class Builder:
    """An ONNX graph under construction. Its methods take and return the names of ONNX values.

    The same operator on the same inputs is emitted only once, and so is the same constant.

    Attributes:
        names: The ONNX value of each traced node that has been converted.
        prefix: Starts the names that this builder gives. Those in a loop's body must differ from all outside it.
    """

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.names: dict[Node, Any] = {}
        self._sizes: dict[Any, tuple[str, int]] = {}  # for each symbolic size, a value and an axis that have it
        self._stacks: dict[str, Sequence[str]] = {}  # the parts of each result of `stack`
        self._known: dict[Any, Any] = {}  # the names of the operators and constants emitted so far
        self._values: dict[str, torch.Tensor] = {}  # of each constant

    def ops(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        """Add a node of the operator `op_type` that has `count` outputs, and return their names, which start with v."""
        key = op_type, inputs, repr(attributes)
        if key not in self._known:
            self._known[key] = [f"{self.prefix}v{len(self.nodes)}_{index}" for index in range(count)]
            self.nodes.append(helper.make_node(op_type, inputs, self._known[key], **attributes))
        return list(self._known[key])

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Emit an operator that has one output."""
        return self.ops(1, op_type, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: torch.dtype = torch.int64) -> str:
        """Add a constant to the graph, and return its name, which starts with c."""
        tensor = torch.as_tensor(values, dtype=dtype).detach()
        array = tensor.numpy()
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._known:
            self._known[key] = f"{self.prefix}c{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._known[key]))
            self._values[self._known[key]] = tensor
        return str(self._known[key])

    def cast(self, name: str, source: torch.dtype, target: torch.dtype) -> str:
        """Return the value `name`, cast from the type `source` to `target` if the two differ.

        A constant of float64, which is what NumPy makes, is cast now. The browser's WebGPU build lacks that type.
        """
        if source == torch.float64 and name in self._values:
            return self.constant(self._values[name], target)
        return name if source == target else self.op("Cast", name, to=onnx_type(target))

    def barrier(self, name: str, rank: int) -> str:
        """Add a Reshape that changes nothing, but stops ONNX Runtime from merging the operators on its two sides."""
        return self.op("Reshape", name, self.constant([0] * rank))  # in a shape, 0 keeps the size that the axis has

    def get(self, argument: Any, dtype: torch.dtype | None = None) -> str:
        """Return the ONNX value of a traced operator's argument (a tensor, a number or a size), cast to `dtype`."""
        if is_tensor(argument):
            own = value_of(argument).dtype
            return self.cast(self.names[argument], own, dtype or own)
        number = value_of(argument) if isinstance(argument, Node) else argument
        if isinstance(number, torch.SymInt | torch.SymFloat):
            natural = torch.int64 if isinstance(number, torch.SymInt) else torch.float32
            return self.cast(self._evaluate(number.node.expr, natural), natural, dtype or natural)
        return self.constant(number, dtype or torch.int64)

    def vector(self, sizes: Sequence[Any]) -> str:
        """Return fixed or symbolic sizes as a 1-D int64 value, such as a shape."""
        if is_static(*sizes):
            return self.constant(list(sizes))
        one = self.constant([1])
        parts = [self.constant([s]) if isinstance(s, int) else self.op("Reshape", self.get(s), one) for s in sizes]
        return self.op("Concat", *parts, axis=0)

    def stack(self, names: Sequence[str]) -> str:
        """Stack values along a new first axis."""
        stacked = self.op("Concat", *(self.op("Unsqueeze", name, self.constant([0])) for name in names), axis=0)
        self._stacks[stacked] = names
        return stacked

    def slice_of(self, name: str, index: int) -> str:
        """Return a value's slice at `index` of its first axis. A slice of a `stack` is the value that went into it."""
        return self._stacks[name][index] if name in self._stacks else self.op("Gather", name, self.constant(index))

    def graph(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> onnx.GraphProto:
        """Return the graph with these `declared` inputs and outputs, without the nodes that no output needs."""
        nodes, read = needed_for((output.name for output in outputs), self.nodes)
        return helper.make_graph(nodes, name, inputs, outputs, [each for each in self.constants if each.name in read])

    def note_sizes(self, node: Node) -> None:
        """Remember which symbolic sizes can be read from the shape of this node's value."""
        for dim, size in enumerate(value_of(node).shape):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                self._sizes.setdefault(size.node.expr, (self.names[node], dim))

    def _evaluate(self, expression: Any, dtype: torch.dtype) -> str:
        """Emit the arithmetic that computes a symbolic size at run time."""
        kind = type(expression).__name__
        if expression.is_number:
            return self.constant(float(expression) if dtype.is_floating_point else int(expression), dtype)
        if expression in self._sizes:
            name, dim = self._sizes[expression]
            return self.cast(self.op("Gather", self.op("Shape", name), self.constant(dim)), torch.int64, dtype)
        if dtype.is_floating_point and expression.is_integer:
            return self.cast(self._evaluate(expression, torch.int64), torch.int64, dtype)
        if expression.is_symbol:  # it is no tensor's size, so it came from `item`
            raise LengthError(
                "the model reads a tensor's value into Python, as item() and torch.arange(lengths.max()) do; "
                "use tensor operations, or a size such as x.size(1)"
            )
        if kind not in _SIZE_OPERATORS:
            fix = "use tensor operations"
            # If the size is the length of sequences, fixing that is a way out.
            raise LengthError(f"the model computes {expression} from a size or a value in Python; {fix}")
        first, *rest = (self._evaluate(term, dtype) for term in expression.args)
        # An expression with a single term, such as ToFloat, adds no node: that term already has the type `dtype`.
        return functools.reduce(lambda a, b: self.op(_SIZE_OPERATORS[kind], a, b), rest, first)
