"""Chooses where to cut a model's graphs, so that what comes before the cut can be cached for each row.

A node may be in the prefix if every graph computes it, and only from the model's inputs and frozen tensors, with a size
in proportion to the batch. That leaves out whatever follows a trained weight, a random number, the target, or a sum
over the rows, as in BatchNorm in training mode.

Among those nodes, the best cut is the one with the least cost for a row in a later session: the operations that remain,
plus `OPERATIONS_PER_BYTE` for each byte that must be read from the cache. That is a minimum cut of a flow network.
"""

import hashlib
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, get_args

import networkx
import sympy
import torch
from torch.fx import Node

from fedwatt_export.graph import Graph, inputs_of, is_tensor, size_at, value_of
from fedwatt_export.tracing.cost_model import node_operations
from fedwatt_wire.manifest import DType

OPERATIONS_PER_BYTE = 100  # a phone's core does about this many in the time that its flash takes to give one byte
LOOKUP_OPERATIONS = 200_000  # what it costs to find a row in the cache at all
MIN_SAVED_SHARE = 0.1  # of a training step; less is not worth a device's disk

Key = bytes  # stands for a computation, and is the same in every graph that has it


@dataclass(frozen=True)
class Cut:
    """`features` are the prefix's outputs. `keys` has, for each graph, the key of each node that could be in a prefix.

    `saved_operations` is what a cached row gains in a training step, after the cost of reading it.
    """

    features: list[Key]
    keys: list[dict[Node, Key]]
    saved_operations: int


def batch_symbol(graph: Graph) -> Any:
    return value_of(inputs_of(graph.module)[0]).shape[0].node.expr


def expression_of(size: Any) -> Any:
    """Return a fixed or symbolic number as a SymPy expression."""
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)


def tensors_of(node: Node) -> list[torch.Tensor]:
    """Return the fake tensors that a node gives. Some operators give several."""
    value = node.meta.get("val")
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, torch.Tensor)]


def row_axis(node: Node, batch: Any) -> int | None:
    """Return the axis that runs over the rows, if the node's value can be stored: each row has one fixed shape."""
    if not is_tensor(node) or str(value_of(node).dtype).removeprefix("torch.") not in get_args(DType):
        return None
    sizes = list(map(expression_of, value_of(node).shape))
    free = [axis for axis, size in enumerate(sizes) if not size.is_number]
    return free[0] if len(free) == 1 and sizes[free[0]] == batch else None


def _digest(*facts: object) -> Key:
    return hashlib.sha256(repr(facts).encode()).digest()[:16]


def _candidates(graph: Graph, input_count: int, also_fixed: Container[str]) -> tuple[dict[Node, Key], set[Node]]:
    """Return the key of each node that could be in a prefix, and those of them that depend on the rows' values."""
    names, batch = dict(zip(inputs_of(graph.module), graph.inputs, strict=True)), batch_symbol(graph)
    inputs = list(names)[:input_count]
    # Each trace has symbols of its own for the inputs' sizes, so they are numbered in order.
    sizes = (expression_of(size) for node in inputs for size in value_of(node).shape)
    symbols = {size: sympy.Symbol(f"n{at}") for at, size in enumerate(dict.fromkeys(s for s in sizes if s.is_Symbol))}
    keys: dict[Node, Key] = {}
    by_row = set(inputs)
    for node in graph.module.graph.nodes:
        if node in by_row or names.get(node, "").startswith("f") or names.get(node) in also_fixed:
            keys[node] = _digest(names[node])
        elif node.op == "get_attr":
            tensor = attrgetter(node.target)(graph.module)
            keys[node] = _digest(tensor.shape, tensor.dtype, hashlib.sha256(tensor.detach().numpy().tobytes()).digest())
        elif is_size(node):
            if (size := expression_of(value_of(node))).free_symbols <= symbols.keys():
                keys[node] = _digest(size.xreplace(symbols))
        elif node.op == "call_function" and all(source in keys for source in node.all_input_nodes):
            if any(source in by_row for source in node.all_input_nodes):
                per_row = [sympy.expand(expression_of(tensor.numel()) / batch) for tensor in tensors_of(node)]
                if not all(size.free_symbols <= symbols.keys() - {batch} for size in per_row):
                    continue  # it combines rows, or its size depends on their values
                by_row.add(node)
            keys[node] = _digest(str(node.target), torch.fx.node.map_arg((node.args, node.kwargs), keys.__getitem__))
    return keys, by_row


def _per_row(amount: Any) -> int:
    return size_at(amount, 2) - size_at(amount, 1)


def _cheapest_prefix(
    nodes: Mapping[Key, Node], keys: Mapping[Node, Key], needed: set[Key], batch: Any
) -> tuple[set[Key], int] | None:
    """Return the `nodes` that are best computed once, and the cost of a row with those cached.

    `needed` are the nodes that the suffix reads in any case. Return None if no cut has features that can be stored.
    """
    # The prefix is the source's side of the cut. An edge without a capacity cannot be cut.
    network = networkx.DiGraph()
    network.add_nodes_from(["source", "sink"])
    for key, node in nodes.items():
        if node.op == "placeholder":
            network.add_edge("source", key)
        else:  # paid if the node is left to the suffix. The 1 keeps a node that costs nothing in the prefix.
            network.add_edge("source", key, capacity=1 + _per_row(node_operations(node)))
        stored = key, "stored"
        if row_axis(node, batch) is None:
            network.add_edge(key, stored)
        else:  # paid if the node is in the prefix, and one of its users is not
            row_bytes = _per_row(value_of(node).numel()) * value_of(node).element_size()
            network.add_edge(key, stored, capacity=OPERATIONS_PER_BYTE * row_bytes)
        if key in needed:
            network.add_edge(stored, "sink")
        for source in (keys[each] for each in node.all_input_nodes if keys[each] in nodes):
            network.add_edge((source, "stored"), key)
            network.add_edge(key, source)  # a node is in the prefix only if its arguments are
    try:
        cost, (prefix, _) = networkx.minimum_cut(network, "source", "sink")
    except networkx.NetworkXUnbounded:
        return None
    return prefix & nodes.keys(), cost


def find_cut(
    graphs: Sequence[Graph], input_count: int, step_operations: int, also_fixed: Container[str] = ()
) -> Cut | None:
    """Return the best cut that all the `graphs` share, or None if caching would not pay.

    `input_count` is the number of the model's inputs, and `step_operations` is what a row costs in a training step.
    The graphs' inputs named in `also_fixed` count as frozen tensors.
    """
    found = [_candidates(graph, input_count, also_fixed) for graph in graphs]
    shared = set.intersection(*({keys[node] for node in by_row} for keys, by_row in found))
    first_keys = found[0][0]
    nodes = {key: node for node, key in first_keys.items() if key in shared}
    operations = sum(_per_row(node_operations(node)) for node in nodes.values())
    min_saved = max(MIN_SAVED_SHARE * step_operations, 1) + LOOKUP_OPERATIONS
    if operations < min_saved:
        return None

    def read_outside(inside: set[Key]) -> set[Key]:
        """Return those of the nodes `inside` whose values some other node of any graph reads."""
        return {
            key
            for keys, _ in found
            for node, key in keys.items()
            if key in inside and any(keys.get(user) not in inside and not is_size(user) for user in node.users)
        }

    best = _cheapest_prefix(nodes, first_keys, read_outside(shared), batch_symbol(graphs[0]))
    if best is None or operations - best[1] < min_saved:
        return None
    features = read_outside(best[0])
    return Cut([key for key in nodes if key in features], [keys for keys, _ in found], operations - best[1])
