"""Saves memory by computing cheap activations again in the backward pass, instead of keeping them.

After a convolution, the backward pass reads the input of BatchNorm, that of the activation function, and the result.
The last two follow from the first by element-wise operators, so only the first is kept.

In general, values that follow from one large tensor by cheap operators form a tree. Of the values in a tree that the
backward pass reads, only their smallest common ancestor is kept. Attention's scores need not be kept at all if they are
larger than the queries and keys, as those are kept anyway.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.decompositions.channels_first import reorder
from fedwatt_export.decompositions.kernels import after, scale_rows, separate
from fedwatt_export.graph import (
    RESHAPES,
    aten,
    has_tag,
    insert,
    is_static,
    is_tensor,
    prune,
    same_shape,
    size_at,
    value_of,
)
from fedwatt_export.passes.saturation import SAME_VALUE

MIN_KEPT_BYTES = 4 * 2**20  # for each row. A step that keeps less needs little memory, and would only be slowed.
_VIEWS = (*RESHAPES, aten.permute.default)
_CHEAP = (
    *_VIEWS,
    aten.index_select.default,
    aten.cat.default,
    aten._to_copy.default,
    aten._softmax.default,
    reorder,
    scale_rows,
)


def _is_activation(node: Node) -> bool:
    """Return whether a node gives values that grow with the batch, other than a constant for every row."""
    return is_tensor(node) and not is_static(*value_of(node).shape) and node.target is not aten.full.default


def _row_bytes(node: Node) -> int:
    return size_at(value_of(node).numel(), 1) * int(value_of(node).element_size())


def _is_scores(node: Node) -> bool:
    """Return whether a node is a product of two activations that is larger than both together."""
    factors = list(filter(_is_activation, node.all_input_nodes)) if node.target is aten.bmm.default else []
    return len(factors) == 2 and sum(map(_row_bytes, factors)) < _row_bytes(node)


def _keeping_bytes(node: Node) -> int:
    """Return what it costs for each row to have an activation in the backward pass."""
    return 0 if node.op == "placeholder" or _is_scores(node) else _row_bytes(node)


def _viewed(node: Any) -> Any:
    """Return the node whose values this one gives in another shape, or else the node itself."""
    return _viewed(node.args[0]) if node.target in _VIEWS else node


def _total_bytes(nodes: Iterable[Node]) -> int:
    return sum(map(_keeping_bytes, set(map(_viewed, nodes))))


def _large_operands(node: Node) -> list[Node]:
    """Return the activations from which a cheap operator computes its result, apart from those that it broadcasts."""
    operands = list(filter(_is_activation, node.all_input_nodes))
    if has_tag(node, torch.Tag.pointwise):
        return [operand for operand in operands if same_shape(operand, node)]
    return operands if node.target in _CHEAP else []


class _Trees:
    """The activations of the forward pass. The parent of each is the latest one from which it cheaply follows alone."""

    def __init__(self, forward: Iterable[Node]) -> None:
        self._parents: dict[Node, Node | None] = {}
        for node in filter(_is_activation, forward):
            self._parents[node] = next(self.common_ancestors(_large_operands(node)), None)

    def ancestors(self, node: Node | None) -> Iterator[Node]:
        """Yield the node, its parent, and so on."""
        while node is not None:
            yield node
            node = self._parents[node]

    def common_ancestors(self, nodes: list[Node]) -> Iterator[Node]:
        """Yield the ancestors that all the nodes share, the latest first."""
        others = [set(self.ancestors(node)) for node in nodes[1:]]
        candidates = self.ancestors(nodes[0]) if nodes else ()
        return (each for each in candidates if all(each in ancestors for ancestors in others))


def _recompute(kept: Node, values: list[Node], backward: dict[Node, int]) -> None:
    """Make the backward pass compute these `values` from `kept`, just before it first reads one of them."""
    readers = [(user, value) for value in values for user in value.users if user in backward]
    first = min((user for user, _ in readers), key=backward.__getitem__)
    if _is_scores(kept):
        copies = {kept: insert(first, kept.target, insert(first, separate, kept.args[0]), kept.args[1])}
    else:
        copies = {kept: insert(first, separate, kept)}

    def copy_of(node: Node) -> Node:
        if node not in copies:
            operands = {operand: copy_of(operand) for operand in _large_operands(node)}
            node.meta.setdefault(SAME_VALUE, node.name)  # which the copy inherits
            with node.graph.inserting_before(first):
                copies[node] = node.graph.node_copy(node, lambda each: operands.get(each, each))
        return copies[node]

    for user, value in readers:
        user.replace_input_with(value, copy_of(value))


def recompute_cheap_values(module: GraphModule, lr: Node) -> None:
    """Recompute whatever saves memory. The first use of `lr` starts the backward pass."""
    nodes = list(module.graph.nodes)
    start = min(map(nodes.index, lr.users))
    backward = {node: place for place, node in enumerate(nodes[start:]) if node.target is not aten.sym_size.int}
    read = [node for node in nodes[:start] if _is_activation(node) and not backward.keys().isdisjoint(node.users)]
    if _total_bytes(read) < MIN_KEPT_BYTES:
        return
    trees, by_root = _Trees(nodes[:start]), dict[Node, list[Node]]()
    for node in read:
        if all(user.target is not after for user in node.users):  # or else a decomposition has chosen to keep it
            by_root.setdefault(list(trees.ancestors(node))[-1], []).append(node)
    for values in by_root.values():
        kept = _viewed(min(trees.common_ancestors(values), key=_keeping_bytes))
        if _total_bytes(values) > _keeping_bytes(kept):
            _recompute(kept, [each for each in values if _viewed(each) is not kept], backward)
    prune(module)
