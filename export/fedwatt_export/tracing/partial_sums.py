"""Cuts the evaluation graph in two, so that data evaluated in batches gets the loss that it would get as one batch.

The first graph runs on each batch and gives *parts*, such as partial sums. The parts of all batches are combined, and
the second graph, the *finish*, computes the results from them. With class weights, for example, the parts are the sum
of the weighted losses and the sum of the weights, and the finish divides.

The cut is made as late as possible: going back from the results, it falls at the first value that can be combined
across batches. That is a sum, maximum or minimum over the rows ("sum", "max", "min"), a value that no row affects
("fixed"), or else a value for each row, which is kept for all rows ("rows"). The finish is also told the
counts that it needs, such as the number of rows ("size"). These parts are unrelated to the parts of an algorithm.

Two tests decide whether a value can be combined. No earlier operator may relate one row to another, or to its place in
the batch. And on real rows, combining the value from two batches must give its value for both as one batch.

A *batch axis* of a value is one whose size depends on the batch's rows. Batches of sequences differ in length too,
so neither a part nor the finish may depend on that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import floordiv
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node

from fedwatt_export.errors import LengthError
from fedwatt_export.graph import (
    aten,
    batch_axes,
    depends_on_length,
    has_tag,
    inputs_of,
    insert,
    is_tensor,
    operator_name,
    prune,
    results_of,
    row_symbols,
    size_at,
    value_of,
)
from fedwatt_export.inspection.example import dtype_of
from fedwatt_export.tracing.cost_model import largest_batch
from fedwatt_wire.manifest import MAX_SCORING_BYTES, Combination, Part

# Comparing the whole of a large value, such as attention over a long input, costs far more than computing it.
MAX_COMPARED_VALUES = 2**20
# Operators that can reduce over the rows. `_REDUCTIONS` says how each one's results for two batches combine.
_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mm.default, aten.bmm.default, aten.scatter_add.default)
_MAXIMA = (aten.amax.default, aten.max.default, aten.any.default, aten.any.dim, aten.any.dims)
_REDUCTIONS: dict[Any, Combination] = {
    **dict.fromkeys(_SUMS, "sum"),
    **dict.fromkeys(_MAXIMA, "max"),
    **dict.fromkeys((aten.amin.default, aten.min.default), "min"),
}
_OPERATIONS: dict[Combination, Any] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}
# Operators that read or write at the positions in their third argument.
_INDEXING = (aten.index_select.default, aten.gather.default, aten.scatter.src, aten.scatter_add.default)
# Operators that relate the values along one axis, and which of their arguments names it.
_AXIS_ARGUMENTS = {aten.topk.default: 2, aten.cumsum.default: 1, aten._softmax.default: 1, aten._log_softmax.default: 1}


@dataclass(frozen=True)
class Cut:
    """Where the evaluation graph is cut, and what comes after the cut."""

    sources: list[Node]  # the first graph's node for each part
    parts: tuple[Part, ...]
    finish: GraphModule
    max_rows: int  # the most rows whose parts the finish has memory for

    @property
    def is_poolable(self) -> bool:
        """Whether a device may send its parts to the coordinator, to be pooled with those of other devices.

        Each part must be a single sum, size or fixed value: a maximum, for example, would reveal one row's value.
        """
        has_rows = any(batch_axes(node) for node in self.finish.graph.nodes if node.op == "call_function")
        are_sums = all(part.combine in ("sum", "size", "fixed") and math.prod(part.shape) == 1 for part in self.parts)
        return are_sums and not has_rows


def is_proportional(size: Any) -> bool:
    """Return whether a size is a multiple of the number of rows, or of the number of values that a mask selects."""
    return len(row_symbols(size)) == 1 and size_at(size, 2) == 2 * size_at(size, 1)


def _means_as_sums(module: GraphModule) -> None:
    """Rewrite each mean over the rows as a sum and a division, since sums can be combined across batches."""
    for node in list(module.graph.nodes):
        if node.target in (aten.mean.default, aten.mean.dim) and batch_axes(node.args[0]) and not batch_axes(node):
            source = node.args[0]
            operator = aten.sum.dim_IntList if node.target is aten.mean.dim else aten.sum.default
            total = insert(node, operator, *node.args, **node.kwargs)
            count = insert(node, floordiv, insert(node, aten.sym_numel.default, source), value_of(node).numel())
            node.replace_all_uses_with(insert(node, aten.div.Tensor, total, count))
    prune(module)


def relates_rows(node: Node) -> bool:
    """Return whether a node's result for one row can depend on other rows, as far as operators and shapes show."""
    axes = batch_axes(node)
    # Two batch axes mean pairs of rows. A size such as batch - 1 means that rows were shifted or dropped.
    if len(axes) > 1 or (axes and not is_proportional(value_of(node).shape[axes[0]])):
        return True
    if node.target in _AXIS_ARGUMENTS:
        source: Any = node.args[0]
        axis: Any = node.args[_AXIS_ARGUMENTS[node.target]] if len(node.args) > _AXIS_ARGUMENTS[node.target] else -1
        return axis % max(value_of(source).ndim, 1) in batch_axes(source)
    # An operator that takes a batch axis and gives none reduces over the rows.
    return is_tensor(node) and not axes and any(map(batch_axes, node.all_input_nodes))


def _thinned(batch_axis: int, *values: Tensor) -> list[Tensor]:
    """Return every row of each value, but only evenly spread places along its longest other axis."""
    largest = values[-1]
    others = [axis for axis in range(largest.ndim) if axis != batch_axis]
    if not others:
        return list(values)
    axis, step = max(others, key=largest.size), math.ceil(largest.numel() / MAX_COMPARED_VALUES)
    return [value[(*[slice(None)] * axis, slice(None, None, step))] for value in values]


def _combines(how: Combination, node: Node, first: Tensor, second: Tensor, both: Tensor) -> bool:
    """Return whether combining a node's values for two batches gives its value for both as one batch."""
    if how == "rows" and both.numel() > MAX_COMPARED_VALUES:
        first, second, both = _thinned(batch_axes(node)[0], first, second, both)
    combined = torch.cat([first, second], batch_axes(node)[0]) if how == "rows" else _OPERATIONS[how](first, second)
    if combined.shape != both.shape or not both.is_floating_point() or not both.numel():
        return torch.equal(combined, both)
    # The tolerance is a share of the largest finite magnitude in any of the three values.
    scale = max(float(each.nan_to_num(0, 0, 0).abs().max()) for each in (first, second, both) if each.numel())
    return torch.allclose(combined, both, rtol=0, atol=1e-3 * scale, equal_nan=how == "rows")


def _confirmed(
    module: GraphModule, candidates: dict[Node, Combination], trials: Sequence[Sequence[Tensor]]
) -> set[Node]:
    """Run the graph on two batches and on both as one, and return the candidates that do combine.

    The three runs advance together, node by node, so that each value can be freed after its last use.
    """
    runs, confirmed = [Interpreter(module) for _ in trials], set()
    for run, trial in zip(runs, trials, strict=True):
        run.args_iter = iter(trial)
    for node in module.graph.nodes:
        values = [run.run_node(node) for run in runs]
        if node in candidates and _combines(candidates[node], node, *values):
            confirmed.add(node)
        for run, value in zip(runs, values, strict=True):
            run.env[node] = value
            for unneeded in run.user_to_last_uses.get(node, ()):
                del run.env[unneeded]
    return confirmed


def _combinations(
    module: GraphModule, results: Sequence[Node], trials: Sequence[Sequence[Tensor]]
) -> dict[Node, Combination]:
    """Return values that can be combined across batches, each with the way to combine it.

    They include the last such value on each path to the `results`.
    """
    varying: set[Node] = set()  # depend on the batch
    related: set[Node] = set()  # have passed through an operator that relates rows
    candidates: dict[Node, Combination] = {}  # must still be confirmed on real rows
    given: dict[Node, Combination] = {}  # need no confirmation
    for node in module.graph.nodes:
        sources = node.all_input_nodes
        if batch_axes(node) or not varying.isdisjoint(sources):
            varying.add(node)
        if node not in varying:
            if is_tensor(node):
                given[node] = "fixed"
        elif node.op == "placeholder":
            given[node] = "rows"
        elif not related.isdisjoint(sources):
            related.add(node)
        elif relates_rows(node):
            related.add(node)
            if node.target in _REDUCTIONS and not batch_axes(node):
                candidates[node] = _REDUCTIONS[node.target]
        elif batch_axes(node):
            candidates[node] = "rows"
    numbered_rows = from_row_numbers(module)
    candidates = {node: how for node, how in candidates.items() if node not in numbered_rows}
    # Comparing every value costs many times as much as computing it, and the last candidates nearly always do combine.
    last = {node: candidates[node] for node in _needed(module, results, given | candidates) if node in candidates}
    if _confirmed(module, last, trials) == last.keys():
        return given | last
    return given | {node: candidates[node] for node in _confirmed(module, candidates, trials)}


def _moves_row_numbers(node: Any) -> bool:
    """Return whether a value that comes from the rows' numbers may point at other rows, as that of `x.flip(0)` does.

    For each row to look itself up, it takes only their count from 0, a stride, the row's own index along another axis,
    and the test for a negative index.
    """
    name, numbers = operator_name(node), [each for each in node.args if isinstance(each, int)]
    if name == "arange":
        return numbers not in ([0], [0, 1])
    if name == "add":
        return any(numbers)
    if name == "mul":
        return any(number < 1 for number in numbers)
    return has_tag(node, torch.Tag.pointwise) and name not in ("lt", "where", "clone")


def from_row_numbers(module: GraphModule) -> set[Node]:
    """Return the values that depend on a row's place in its batch, which small trial batches may not show.

    Such values come from `torch.arange(batch_size)`. Using those numbers only to look each row up, as
    `scores[torch.arange(len(y)), y]` does, is not counted as depending on them.
    """
    found: set[Node] = set()
    moved: set[Node] = set()  # those of them that may point at other rows
    for node in module.graph.nodes:
        positions = node.args[2] if node.target in _INDEXING and node.args[2] not in moved else None
        sources = [source for source in node.all_input_nodes if source is not positions and not is_size(source)]
        if (node.target is aten.arange.start_step and batch_axes(node)) or not found.isdisjoint(sources):
            found.add(node)
            if _moves_row_numbers(node) or not moved.isdisjoint(sources):
                moved.add(node)
    return found


def _needed(module: GraphModule, results: Sequence[Node], combinations: dict[Node, Combination]) -> set[Node]:
    """Return the nodes of the finish: those from the cut to the results, inclusive."""
    needed = set(results)
    for node in reversed(module.graph.nodes):
        if node in needed and node not in combinations and not is_size(node):
            needed.update(node.all_input_nodes)
    return needed


def is_size(node: Node) -> bool:
    """Return whether a node gives a number that is computed from shapes, rather than tensors."""
    return not isinstance(value_of(node), Tensor | list | tuple)


def _selections(module: GraphModule) -> dict[Any, Any]:
    """Return the nodes that select by a mask, keyed by the symbol for how many values they select."""
    nodes = module.graph.find_nodes(op="call_function", target=aten.nonzero.default)
    return {value_of(node).shape[0].node.expr: node for node in nodes if batch_axes(node)}


def _sizes_read(module: GraphModule, needed: set[Node]) -> list[Any]:
    """Return the symbolic sizes that the finish must be told: the number of rows, and of values that a mask selects."""
    sizes = [value_of(node) for node in needed if is_size(node)]
    sizes += [size for node in needed if is_tensor(node) for size in value_of(node).shape]
    symbols = {symbol for size in sizes if hasattr(size, "node") for symbol in size.node.expr.free_symbols}
    masked = [node for symbol, node in _selections(module).items() if symbol in symbols and node not in needed]
    return [value_of(node).shape[0] for node in (inputs_of(module)[0], *masked)]


def cut(module: GraphModule, results: Sequence[int], trials: Sequence[Sequence[Tensor]]) -> Cut:
    """Cut the graph into the parts and the finish, from which the results at the indices `results` are computed.

    `trials` are the graph's inputs for two batches, and then for both as one batch. This adds nodes to `module`. The
    caller must make the cut's `sources` results of that graph.
    """
    _means_as_sums(module)
    wanted = [results_of(module)[at] for at in results]
    with torch.no_grad():
        combinations = _combinations(module, wanted, trials)
    needed = _needed(module, wanted, combinations)
    if any(map(depends_on_length, needed)):
        raise LengthError("the loss needs the places of all rows at once")

    finish, sources, parts = Graph(), list[Node](), list[Part]()
    for size in _sizes_read(module, needed):
        # The finish reads a size from the shape of an empty input, as the first graph does from that of its batch.
        with value_of(wanted[0]).fake_mode:
            finish.placeholder(f"size{len(parts)}").meta["val"] = torch.empty(size, 0)
        with module.graph.inserting_before(module.graph.output_node()):
            number = _size_node(module.graph, size)
        sources.append(insert(module.graph.output_node(), aten.scalar_tensor.default, number, dtype=torch.int64))
        parts.append(Part("size", "int64"))
    # Each value at the cut becomes a part, and an input of the finish. `copies` maps nodes to their copies there.
    copies: dict[Node, Node] = {}
    in_order = [node for node in module.graph.nodes if node in needed]
    for node in (node for node in in_order if node in combinations):
        copies[node] = finish.placeholder(node.name)
        copies[node].meta["val"] = value = value_of(node)
        sources.append(node)
        axis = next(iter(batch_axes(node)), None)
        shape = tuple(value.shape) if axis is None else ()
        parts.append(Part(combinations[node], dtype_of(node.name, value), axis, shape))
    # Copy everything after the cut into the finish.
    for node in in_order:
        if is_size(node):
            copies[node] = _size_node(finish, value_of(node))
        elif node not in combinations:
            copies[node] = finish.node_copy(node, copies.__getitem__)
    finish.output([copies[node] for node in wanted])
    finishing = GraphModule(torch.nn.Module(), finish)
    # A mask selects at most all its values. A later mask may apply to an earlier selection, so those come first.
    bounds = [(symbol, value_of(node.args[0]).numel()) for symbol, node in reversed(_selections(module).items())]
    return Cut(sources, tuple(parts), finishing, max(largest_batch(finishing, MAX_SCORING_BYTES, bounds), 1))


def _size_node(graph: Graph, size: Any) -> Node:
    """Add a node for a symbolic size. It needs no arguments, as conversion to ONNX reads only its expression."""
    node = graph.call_function(int)
    node.meta["val"] = size
    return node
