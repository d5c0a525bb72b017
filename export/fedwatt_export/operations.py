"""Counts a graph's arithmetic, from which the simulator works out a device's time."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.passes.editing import batch_symbol, is_tensor, value_of
from fedwatt_wire.manifest import Operations

aten = torch.ops.aten
_BATCHES = 8, 40


def _count(node: Node) -> Any:
    """Two for each product that is summed, one for each element otherwise, and none for a view."""
    target: Any = node.target
    args: Any = node.args
    size = value_of(node).numel()
    if target in (aten.mm.default, aten.bmm.default, aten.addmm.default):
        return 2 * size * value_of(args[-1]).shape[-2]
    if target is aten.convolution.default:
        is_transposed = args[6]
        return 2 * (value_of(args[0]).numel() if is_transposed else size) * math.prod(value_of(args[1]).shape[1:])
    if torch.Tag.reduction in getattr(target, "tags", ()):
        return value_of(args[0]).numel()
    return 0 if getattr(target, "is_view", True) else size


def count_operations(module: GraphModule) -> Operations:
    counts = [_count(node) for node in module.graph.nodes if node.op == "call_function" and is_tensor(node)]
    batch = batch_symbol(module)

    def at(count: Any, size: int) -> int:
        if isinstance(count, int):
            return count
        # A size that depends on the data's values is taken as the batch's.
        return int(count.node.expr.xreplace(dict.fromkeys({batch, *count.node.expr.free_symbols}, size)))

    small, large = (sum(at(count, size) for count in counts) for size in _BATCHES)
    per_example = (large - small) // (_BATCHES[1] - _BATCHES[0])
    return Operations(max(small - per_example * _BATCHES[0], 0), per_example)
