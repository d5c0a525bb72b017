"""A traced graph, and the small tools with which the later stages read and edit one.

A graph is a `torch.fx` module of ATen operators, which are PyTorch's low-level operators. Each node carries a *fake
tensor*, which has a shape and a type but no values. A size that depends on the batch's rows, or on the free length of
its sequences, is a symbolic integer. Every other size is *static*, a plain `int`.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from fedwatt_export.fake_mode import comparable
from fedwatt_wire.manifest import Noise

aten: Any = torch.ops.aten
# A size can also depend on the data's values, as the length of `x[mask]` does. For each such size, this holds its
# symbol and the most that it can be.
SizeBounds = Sequence[tuple[Any, Any]]
Sizes = Sequence[int]
# Operators that give the same values in the same order. Runtimes give their results no memory of their own.
RESHAPES = (aten.reshape.default, aten.view.default, aten.squeeze.dims, aten.unsqueeze.default)


class SymbolicSizes(ShapeEnv):
    """PyTorch's record of a trace's symbolic sizes, with the symbol for the sequences' length if that is free."""

    length: Any = None
    lengths: range | None = None  # all that devices may use
    traced_length = 1

    @functools.cached_property
    def largest(self) -> dict[Any, Any]:
        """The most that a size which depends on the data's values can be, by its symbol: see `bound_size`."""
        return {}


@dataclass(frozen=True)
class Graph:
    """A traced function, with the names that docs/protocol.md gives its inputs and outputs."""

    module: GraphModule
    inputs: list[str]
    outputs: list[str]
    noise: tuple[Noise, ...]  # the inputs of random numbers, which come after the batch's own tensors


def numbered(prefix: str, count: int) -> list[str]:
    """Return names such as w0, w1, w2."""
    return [f"{prefix}{index}" for index in range(count)]


def value_of(node: Any) -> Any:
    """Return the fake tensor or symbolic number that stands for a node's result."""
    return node.meta["val"]


def is_tensor(argument: object) -> bool:
    """Return whether an operator's argument is a node whose result is a tensor."""
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def is_zeros(argument: Any) -> bool:
    """Return whether an operator's argument is a tensor that was made full of zeros."""
    makers = aten.full.default, aten.full_like.default
    return is_tensor(argument) and argument.target in makers and argument.args[1] == 0


def operator_name(node: Any) -> str:
    """Return the name of the node's ATen operator without its overload, such as "add", or "" for any other node."""
    return str(node.target.overloadpacket.__name__) if hasattr(node.target, "overloadpacket") else ""


def has_tag(node: Node, tag: torch.Tag) -> bool:
    """Return whether PyTorch gives the node's operator this tag, such as `pointwise`."""
    return tag in getattr(node.target, "tags", ())


def is_in_place(node: Any) -> bool:
    """Return whether the node's operator writes to one of its arguments."""
    return hasattr(node.target, "_schema") and bool(node.target._schema.is_mutable)


def same_shape(first: Node, second: Node) -> bool:
    """Return whether two nodes' results have the same shape at every batch size."""
    shapes = value_of(first).shape, value_of(second).shape
    return len(shapes[0]) == len(shapes[1]) and all(map(_same_size, *shapes))


def _same_size(first: Any, second: Any) -> bool:
    if comparable(first) == comparable(second):
        return True
    # Two symbolic sizes may be equal although they are written differently.
    return not is_static(first) and not is_static(second) and bool(statically_known_true(first == second))


def is_static(*sizes: Any) -> bool:
    """Return whether none of the sizes depends on the batch."""
    return all(isinstance(size, int) for size in sizes)


def per_axis(values: Sizes, axes: int) -> list[int]:
    """Return a stride, padding or dilation for each axis. ATen lets a single value stand for all axes."""
    return list(values) * (axes // len(values))


class Geometry(NamedTuple):
    """The last six arguments of ATen's `convolution`, which say how the kernel moves over the input."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @classmethod
    def of(cls, arguments: Sequence[Any], axes: int) -> "Geometry":
        """Read the arguments, and give each list a value for each of the kernel's `axes`."""
        return cls._make(each if isinstance(each, int) else per_axis(each, axes) for each in arguments)

    def transposed_sizes(self, sizes: Sizes, kernel: Sizes) -> list[int]:
        """Return the sizes that a transposed convolution gives, for an input with these `sizes`."""
        axes = zip(sizes, kernel, self.stride, self.padding, self.dilation, self.output_padding, strict=True)
        return [
            (size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1 + extra
            for size, taps, stride, padding, dilation, extra in axes
        ]


def bound_size(size: Any, least: int, most: Any) -> None:
    """Declare the range of a size that depends on the data's values. Costs and noise are then sized for the `most`."""
    torch._check(size >= least)
    torch._check(size <= most)
    if not is_static(size):
        most = at_most(most)
        size.node.shape_env.largest[size.node.expr] = most if is_static(most) else most.node.expr


def at_most(size: Any) -> Any:
    """Return the most that a size can be, with the limits from `bound_size` put in."""
    if is_static(size) or size.node.expr.free_symbols.isdisjoint(size.node.shape_env.largest):
        return size
    sizes = size.node.shape_env
    return sizes.create_symintnode(sympy.sympify(size.node.expr.xreplace(sizes.largest)), hint=None)


def size_at(size: Any, batch_size: int, bounds: SizeBounds = (), length: int | None = None) -> int:
    """Return the value of a static or symbolic size when the batch has `batch_size` rows of this `length`.

    The length is by default that of the trace. A size that depends on the data's values is taken to be its bound in
    `bounds` or from `bound_size`, or `batch_size` if it has no bound.
    """
    size = at_most(size)
    if isinstance(size, int):
        return size
    sizes, expression = size.node.shape_env, size.node.expr.subs(bounds) if bounds else size.node.expr
    return _evaluated(expression, batch_size, sizes.length, length or sizes.traced_length)


@functools.lru_cache(maxsize=4096)  # a graph has thousands of nodes, and few distinct sizes
def _evaluated(expression: Any, batch_size: int, length_symbol: Any, length: int) -> int:
    values = {symbol: length if symbol == length_symbol else batch_size for symbol in expression.free_symbols}
    return int(expression.xreplace(values))


def row_symbols(size: Any) -> set[Any]:
    """Return the symbols in a size that depend on the batch's rows, which are all but the sequences' length."""
    return set() if isinstance(size, int) else size.node.expr.free_symbols - {size.node.shape_env.length}


def depends_on_length(node: Any) -> bool:
    """Return whether a node's shape, or the number that it gives, depends on the sequences' free length."""
    sizes = value_of(node).shape if is_tensor(node) else [node.meta.get("val")]
    return any(map(varies_with_length, sizes))


def varies_with_length(size: Any) -> bool:
    """Return whether a size depends on the sequences' free length."""
    return hasattr(size, "node") and size.node.shape_env.length in size.node.expr.free_symbols


def batch_axes(node: Any) -> list[int]:
    """Return the axes of a node's result whose size depends on the batch's rows."""
    shape = value_of(node).shape if is_tensor(node) else ()
    return [axis for axis, size in enumerate(shape) if row_symbols(size)]


def inputs_of(module: GraphModule) -> list[Node]:
    """Return the nodes of the graph's inputs, in order."""
    return list(module.graph.find_nodes(op="placeholder"))


def results_of(module: GraphModule) -> list[Node]:
    """Return the nodes whose values the graph returns, in order."""
    results: Any = module.graph.output_node().args[0]
    return list(results)


def insert(before: Node, operator: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call of `operator` in front of the node `before`, and work out its fake result."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, args, kwargs)
    fake_args, fake_kwargs = torch.fx.node.map_arg((args, kwargs), value_of)
    # All fake tensors of a graph share one fake mode, so that of the first node will do.
    node.meta["val"] = value_of(next(iter(before.graph.nodes))).fake_mode.result(operator, fake_args, fake_kwargs)
    return node


def module_of(constants: torch.nn.Module, graph: torch.fx.Graph) -> GraphModule:
    """Return a module for `graph`, with the `constants` that it reads. Its Python code is written only if it is run."""
    return _LazyGraphModule(constants, graph)


def prune(module: GraphModule) -> None:
    """Remove every node that no result needs. That includes assertions about sizes, which devices do not run."""
    for node in reversed(module.graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            module.graph.erase_node(node)


def needed_for(module: GraphModule, results: Sequence[Node]) -> set[Node]:
    """Return the nodes `results`, and all those that they are computed from."""
    needed = set(results)
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def with_results(module: GraphModule, indices: Sequence[int]) -> GraphModule:
    """Return a copy of the graph that computes only the results at `indices`. It keeps every input."""
    results = results_of(module)
    needed = needed_for(module, [*inputs_of(module), *(results[index] for index in indices)])
    graph, copies = torch.fx.Graph(), dict[Node, Node]()
    for node in module.graph.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[results[index]] for index in indices])
    return module_of(module, graph)
