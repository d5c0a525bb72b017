"""Makes the maximum or minimum of data with missing values NaN, as it is in PyTorch.

ONNX Runtime's reductions skip a NaN or keep it, depending on where it lies. The test for one takes two more passes over
the values, so it is added only to reductions of what is computed from a column that allows NaN.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.graph import aten, inputs_of, insert, is_tensor, value_of
from fedwatt_wire.manifest import Column

_EXTREMES = (aten.amax.default, aten.amin.default, aten.max.default, aten.min.default)


def _with_nan(node: Any) -> Node:
    """Insert a copy of a reduction that gives NaN wherever one of its values is NaN."""
    emit, (x, *axes) = partial(insert, node), node.args
    is_missing = emit(aten.any.dims, emit(aten.ne.Tensor, x, x), *(axes if axes and axes[0] else [None, *axes[1:]]))
    nan = emit(aten.scalar_tensor.default, math.nan, dtype=value_of(node).dtype)
    return emit(aten.where.self, is_missing, nan, emit(node.target, *node.args))


def keep_missing_values(module: GraphModule, columns: Sequence[Column]) -> None:
    """Replace each maximum or minimum that a missing value may reach. The graph's first inputs are the `columns`."""
    reached = {node for node, column in zip(inputs_of(module), columns, strict=False) if column.allows_nan}
    for node in list(module.graph.nodes):
        holds_no_nan = is_tensor(node) and not value_of(node).is_floating_point()
        if holds_no_nan or isinstance(node.meta.get("val"), torch.SymInt) or reached.isdisjoint(node.all_input_nodes):
            continue
        if node.target in _EXTREMES:
            replacement = _with_nan(node)
            node.replace_all_uses_with(replacement)
            module.graph.erase_node(node)
            reached.add(replacement)
        else:
            reached.add(node)
