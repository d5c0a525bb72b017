"""Small tools for editing graphs."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def value_of(node: Node) -> Any:
    """The fake tensor or symbolic number that stands for the node's result."""
    return node.meta["val"]


def is_tensor(argument: object) -> bool:
    return isinstance(argument, Node) and isinstance(argument.meta.get("val"), torch.Tensor)


def same_shape(a: Node, b: Node) -> bool:
    return bool(statically_known_true(sym_eq(tuple(value_of(a).shape), tuple(value_of(b).shape))))


def batch_symbol(module: GraphModule) -> Any:
    return value_of(next(iter(module.graph.nodes))).shape[0].node.expr


def insert(before: Node, operator: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, args, kwargs)
    fake_args, fake_kwargs = torch.fx.node.map_arg((args, kwargs), value_of)
    with value_of(next(iter(before.graph.nodes))).fake_mode:
        node.meta["val"] = operator(*fake_args, **fake_kwargs)
    return node


def results_of(module: GraphModule) -> list[Node]:
    results: Any = module.graph.output_node().args[0]
    return list(results)


def prune(module: GraphModule) -> None:
    # Assertions about sizes are no work for a device, so only inputs and the output count as having effects.
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))


def with_results(module: GraphModule, indices: Sequence[int]) -> GraphModule:
    """A copy that computes only some of the results. It keeps every input."""
    part = GraphModule(module, copy.deepcopy(module.graph))
    results = results_of(part)
    part.graph.output_node().args = ([results[index] for index in indices],)
    prune(part)
    return part
