"""Computes at export what depends only on frozen tensors, such as a frozen BatchNorm's scale, so that no step does.

Such a value is *fixed*. Each fixed value that the rest of a graph reads becomes a frozen tensor of its own, and a
device no longer needs a tensor that only fed such values. There are two exceptions:

- A view costs a step nothing, so it is not stored. That is a reshape, a broadcast, or a transpose that a matrix product
  takes over.
- Some values are larger than what they replace, as Winograd's kernels are. They are stored, the smallest first, only
  while a device's frozen tensors grow by at most `MAX_GROWTH`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, get_args

import torch
from torch.fx import Node

from fedwatt_export.frozen.store import FrozenStore
from fedwatt_export.graph import RESHAPES, Graph, aten, inputs_of, is_tensor, prune, value_of
from fedwatt_export.passes.layout import order_of
from fedwatt_wire.manifest import DType

MAX_GROWTH = 0.1  # as a share of the frozen tensors' bytes
NEGLIGIBLE_BYTES = 2**14  # the growth that even a tiny model is allowed
_VIEWS = (*RESHAPES, aten.expand.default)


@dataclass(eq=False)
class _Fixed:
    """A fixed value, which several graphs may compute. Its `sources` are the frozen tensors that it depends on."""

    sources: frozenset[str]
    nodes: list[Node] = field(default_factory=list)  # that compute it


def _size_bytes(node: Node) -> int:
    return int(value_of(node).numel() * value_of(node).element_size())


def _find_fixed(graphs: Sequence[Graph], store: FrozenStore) -> dict[Node, _Fixed]:
    """Return the value of each fixed node. Nodes that do the same to the same values share one, also across graphs."""
    fixed: dict[Node, _Fixed] = {}
    known: dict[object, _Fixed] = {}
    for graph in graphs:
        names = dict(zip(inputs_of(graph.module), graph.inputs, strict=True))
        for node in graph.module.graph.nodes:
            key: object
            if names.get(node) in store.arrays:
                key, sources = names[node], frozenset([names[node]])
            elif node.op == "get_attr":
                constant = attrgetter(node.target)(graph.module)
                key, sources = (constant.dtype, constant.shape, constant.detach().numpy().tobytes()), frozenset()
            elif node.op == "call_function" and all(source in fixed for source in node.all_input_nodes):
                arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda source: f"#{id(fixed[source])}")
                key = node.target, repr(arguments)
                sources = frozenset().union(*(fixed[source].sources for source in node.all_input_nodes))
            else:
                continue
            fixed[node] = known.setdefault(key, _Fixed(sources))
            fixed[node].nodes.append(node)
    return fixed


def _is_view(node: Node) -> bool:
    """Return whether a runtime needs no pass over memory for this node. See `to_onnx.operators.product`."""
    users = {user.target for user in node.users}
    if order_of(node) == [1, 0]:
        return len(node.users) <= 2 and users <= {aten.mm.default, aten.addmm.default, *_VIEWS}
    return node.target in _VIEWS or (order_of(node) == [0, 2, 1] and users == {aten.bmm.default})


def _is_storable(node: Node) -> bool:
    value = node.meta.get("val")
    has_type = is_tensor(node) and str(value_of(node).dtype).removeprefix("torch.") in get_args(DType)
    return has_type and value is not None and all(isinstance(size, int) for size in value.shape)


def _to_store(node: Node, fixed: dict[Node, _Fixed]) -> Iterator[_Fixed]:
    """Yield what must be stored for `node`: its own value, or if that is a view or cannot be stored, its inputs'."""
    if not fixed[node].sources:
        return  # a constant, which the runtime folds itself
    if node.op == "placeholder" or (_is_storable(node) and not _is_view(node)):
        yield fixed[node]
    else:
        for source in node.all_input_nodes:
            yield from _to_store(source, fixed)


def _affordable(fixed: dict[Node, _Fixed], store: FrozenStore) -> dict[str, list[_Fixed]]:
    """Return the values to compute, under the name of the largest frozen tensor that each depends on."""
    read = (node for node in fixed if any(user not in fixed for user in node.users))
    by_source: dict[str, list[_Fixed]] = {}
    for value in dict.fromkeys(value for node in read for value in _to_store(node, fixed)):
        largest = max(sorted(value.sources), key=lambda name: store.arrays[name].nbytes)
        by_source.setdefault(largest, []).append(value)

    # A tensor that a graph reads as it is appears among its own values.
    def growth_bytes(source: str) -> int:
        return sum(_size_bytes(value.nodes[0]) for value in by_source[source]) - store.arrays[source].nbytes

    allowed_bytes = NEGLIGIBLE_BYTES + MAX_GROWTH * sum(store.arrays[source].nbytes for source in by_source)
    chosen = {}
    for source in sorted(by_source, key=growth_bytes):
        allowed_bytes -= max(growth_bytes(source), 0)
        if allowed_bytes >= 0:
            chosen[source] = [value for value in by_source[source] if value.nodes[0].op != "placeholder"]
    return chosen


def _compute(node: Any, fixed: dict[Node, _Fixed], store: FrozenStore, done: dict[Node, Any]) -> Any:
    """Return the real value of a fixed node. `done` keeps the values on the way to it."""
    if node.op == "placeholder":
        return torch.from_numpy(store.arrays[min(fixed[node].sources)])
    if node.op == "get_attr":
        return attrgetter(node.target)(node.graph.owning_module)
    if node not in done:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda each: _compute(each, fixed, store, done))
        done[node] = node.target(*args, **kwargs)
    return done[node]


def fold(graphs: Sequence[Graph], store: FrozenStore) -> None:
    """Add the graphs' fixed values to `store`, and change the graphs to take those as inputs."""
    fixed = _find_fixed(graphs, store)
    stored: dict[Node, str] = {}
    for source, values in _affordable(fixed, store).items():
        for index, value in enumerate(values):
            array = _compute(value.nodes[0], fixed, store, {}).detach().numpy()
            stored |= dict.fromkeys(value.nodes, store.add(array, source, str(index)))
    for graph in graphs:
        inputs = dict(zip(graph.inputs, inputs_of(graph.module), strict=True))
        for node in [node for node in graph.module.graph.nodes if node in stored]:
            if stored[node] not in inputs:
                with graph.module.graph.inserting_after(next(reversed(inputs.values()))):
                    inputs[stored[node]] = graph.module.graph.placeholder(stored[node])
                inputs[stored[node]].meta["val"] = value_of(node)
            node.replace_all_uses_with(inputs[stored[node]])
        prune(graph.module)
        for name in [name for name, node in inputs.items() if name in store.arrays and not node.users]:
            graph.module.graph.erase_node(inputs.pop(name))
        graph.inputs[:] = inputs
        graph.module.recompile()
