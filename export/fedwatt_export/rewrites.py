"""Edits to a traced graph that has no mutation left in it."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten


def tidy(module: GraphModule) -> None:
    module.graph.eliminate_dead_code()
    module.recompile()


def drop_copies(module: GraphModule) -> None:
    """Without mutation an alias is its source, and so is a clone that no view depends on."""
    for node in reversed(module.graph.nodes):
        if node.target in (aten.alias.default, aten.detach.default) or (
            node.target is aten.clone.default and not node.kwargs.get("memory_format")
        ):
            node.replace_all_uses_with(node.args[0])
    tidy(module)


def drop_passed_through(module: GraphModule, sources: dict[int, int]) -> list[int]:
    """Remove each output that is just the input paired with it. Return those of `sources` that remain."""
    inputs = module.graph.find_nodes(op="placeholder")
    output: Node = module.graph.output_node()
    results: Any = output.args[0]
    kept = [i for i, result in enumerate(results) if i not in sources or result is not inputs[sources[i]]]
    output.args = ([results[index] for index in kept],)
    module.graph.set_codegen(torch.fx.graph.CodeGen())
    tidy(module)
    return [index for index in kept if index in sources]
