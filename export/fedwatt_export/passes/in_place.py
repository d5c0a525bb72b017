"""Removes the in-place operators of a trace, such as `relu_`, `+=` and the update of BatchNorm's statistics."""

import functools
from operator import getitem
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.graph import aten, is_in_place

# These share their argument's memory, although PyTorch does not declare them as views.
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)


def _signature(operator: Any) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in operator._schema.arguments]


@functools.cache
def functional_version(operator: Any) -> Any:
    """Return the operator that returns what this one writes to its first argument, such as `add` for `add_`, or None.

    There is none for `copy_`, which is the write that remains, nor for an operator that changes a tensor's shape.
    """
    name = operator.overloadpacket.__name__
    if not name.endswith("_") or operator is aten.copy_.default or torch.Tag.inplace_view in operator.tags:
        return None
    packet = getattr(aten, name[:-1], None) if len(operator._schema.returns) == 1 else None
    overloads = (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))
    return next((f for f in overloads if _signature(f) == _signature(operator) and not f._schema.is_mutable), None)


def _is_view(node: Any) -> bool:
    """Return whether a node's result shares the memory of its first argument."""
    if node.target is getitem:
        return _is_view(node.args[0])
    return is_in_place(node) or node.target in _UNDECLARED_VIEWS or getattr(node.target, "is_view", False)


def remove_writes(module: GraphModule) -> bool:
    """Turn each `copy_` into `copy` and return True, or return False and change nothing if that would be wrong.

    In a trace, whatever later reads the written tensor reads the node of the write. So the write itself is not needed
    unless another view of that memory is read after it.
    """
    places = {node: at for at, node in enumerate(module.graph.nodes)}
    sharing: dict[Node, list[Node]] = {}  # for each node, those that have shared its memory since the last write
    writes = []
    for node, place in places.items():
        views = sharing[node] = sharing[node.all_input_nodes[0]] if _is_view(node) else []
        if is_in_place(node) and node.target is not aten.detach_.default:
            is_seen = any(view.op == "get_attr" or any(places[user] > place for user in view.users) for view in views)
            if is_seen or node.target is not aten.copy_.default:
                return False
            writes.append(node)
            views.clear()
        views.append(node)
    for node in writes:
        node.target = aten.copy.default
    return True
