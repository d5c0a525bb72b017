"""Helps to trace selection by a boolean mask, whose result has a size that depends on the data's values."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fedwatt_export.graph import aten, has_tag, is_in_place
from fedwatt_export.tracing.recorder import Recorder

# The operators that select by a mask, and which of their arguments may hold masks.
MASK_ARGUMENTS = {
    **dict.fromkeys((aten.index.Tensor, aten.index_put.default, aten.index_put_.default), 1),
    aten.masked_select.default: 1,
    aten.nonzero.default: 0,
}


def first_equal_mask(seen: dict[Hashable, Tensor], value: Any) -> Any:
    """Return the first mask of this trace that was computed in the same way as the mask `value`.

    A trace gives each mask tensor its own unknown count of true values. So it could not tell that the two selections in
    `output[y > 0] - y[y > 0]` have the same length, unless both use one tensor. `seen` holds the masks so far, and a
    new mask is added to it. Anything but a mask is returned as it is.
    """
    if not isinstance(value, Tensor) or value.dtype != torch.bool:
        return value
    traced = Recorder.active().node_of(value)
    if traced is None:  # a constant
        return value
    # Number the nodes so that two share a number if they apply the same operator to equal arguments, with no in-place
    # write between them. A random operator always gets a number of its own.
    numbers: dict[Node, int] = {}
    known: dict[Hashable, int] = {}
    writes = 0
    for node in traced.graph.nodes:
        if is_in_place(node):
            writes += 1
        arguments = repr(torch.fx.node.map_arg((node.args, node.kwargs), lambda source: f"#{numbers[source]}"))
        is_random = has_tag(node, torch.Tag.nondeterministic_seeded)
        numbers[node] = known.setdefault(node if is_random else (node.target, arguments, writes), len(known))
    return seen.setdefault((numbers[traced], writes), value)
