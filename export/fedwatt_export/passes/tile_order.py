"""Keeps maps in tile order from one layer to the next; see `decompositions.channels_first`.

Each layer puts its input's pixels in tile order, and its result's back. This pass moves the second step past the
operators that do not care about the order, until it meets the first step of the next layer and cancels. It runs after
the transposes have been moved, so these tensors are (channels, *sizes, batch).
"""

from typing import Any

import torch
from torch.fx import GraphModule

from fedwatt_export.decompositions.channels_first import reorder
from fedwatt_export.graph import aten, has_tag, insert, is_static, is_tensor, prune, same_shape, value_of
from fedwatt_export.passes.layout import REDUCTIONS


def _tile_of(node: Any) -> list[int] | None:
    """If a node takes a map out of tile order, return the tile."""
    return list(node.args[1]) if is_tensor(node) and node.target is reorder and not node.args[2] else None


def _in_order(at: Any, x: Any, tile: list[int] | None) -> Any:
    """Return a node for the map `x` in the order of `tile`. A new node is inserted before the node `at`."""
    return x.args[0] if _tile_of(x) == tile else insert(at, reorder, x, tile, True)


def _is_same_for_all_pixels(operand: Any, rank: int) -> bool:
    shape = [1] * rank + list(value_of(operand).shape)
    return all(is_static(size) and size == 1 for size in shape[1 - rank : -1])


def _elementwise(node: Any) -> Any:
    """Return a node that applies an element-wise operator in tile order, and then leaves that order. Or return None."""
    source: Any = next((each for each in node.args if _tile_of(each) and same_shape(each, node)), None)
    if source is None:
        return None
    tile, (_, *sizes, _) = _tile_of(source), value_of(node).shape
    args, rank = list(node.args), len(sizes) + 2
    for index, operand in enumerate(args):
        if not is_tensor(operand):
            continue
        shape = value_of(operand).shape
        if _is_same_for_all_pixels(operand, rank):
            if rank > 3 and len(shape) == rank and not is_static(shape[-1]):
                # A value for each channel and row, as in squeeze-and-excitation, would apply to runs of memory only as
                # long as the batch. Repeated along one axis of the map, it applies to long ones.
                args[index] = insert(node, aten.repeat.default, operand, [*[1] * (rank - 2), sizes[-1], 1])
        elif not is_static(*shape[1:-1]) or list(shape[1:-1]) != sizes:
            return None
        else:
            args[index] = _in_order(node, operand, tile)
    return insert(node, reorder, insert(node, node.target, *args, **node.kwargs), tile, False)


def _rewritten(node: Any) -> Any:
    """Return an equal node that leaves tile order last or not at all, or None if there is no such node."""
    if has_tag(node, torch.Tag.pointwise) or node.target is aten._to_copy.default:
        return _elementwise(node)
    parts = node.args[0] if node.target is aten.cat.default else node.args[:1]
    tile = _tile_of(parts[0]) if parts else None
    if tile is None:
        return None
    stored, rest, rank = parts[0].args[0], node.args[1:], len(tile) + 2
    if node.target is reorder:
        return stored if list(rest[0]) == tile and rest[1] else None
    dims = rest[0] if rest and node.target in REDUCTIONS else None
    if isinstance(dims, list | tuple) and {dim % rank for dim in dims} >= set(range(1, rank - 1)):
        return insert(node, node.target, stored, *rest, **node.kwargs)
    if isinstance(dims, list | tuple) and list(dims) == [0] and value_of(node).ndim == rank:  # as in LayerNorm
        return insert(node, reorder, insert(node, node.target, stored, *rest, **node.kwargs), tile, False)
    if node.target in (aten.cat.default, aten.slice.Tensor) and (rest or [0])[0] % rank == 0:  # along the channels
        operand = [_in_order(node, part, tile) for part in parts] if node.target is aten.cat.default else stored
        return insert(node, reorder, insert(node, node.target, operand, *rest, **node.kwargs), tile, False)
    return None


def keep_tile_order(module: GraphModule) -> None:
    """Take each map out of tile order as late as possible."""
    if not module.graph.find_nodes(op="call_function", target=reorder):
        return
    for node in list(module.graph.nodes):
        if node.op == "call_function" and (replacement := _rewritten(node)) is not None:
            node.replace_all_uses_with(replacement)
    prune(module)
