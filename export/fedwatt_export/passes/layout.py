"""Moves transposes past later element-wise operators and reductions, until they meet their inverse and cancel.

The decompositions of convolution and pooling transpose their input to a faster layout, and their result back. After
this pass, a stack of such layers stays in that layout throughout.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.graph import aten, has_tag, insert, is_static, is_tensor, prune, same_shape, value_of

REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default, aten.argmax.default)


def order_of(node: Any) -> list[int] | None:
    """Return the permutation that a node applies, or None if it is no transpose."""
    return [dim % len(node.args[1]) for dim in node.args[1]] if node.target is aten.permute.default else None


def is_reshape(result: torch.Tensor, order: Sequence[int]) -> bool:
    """Return whether a transpose leaves the values in their order, because only axes of size 1 change places."""
    moved = [
        dim % result.ndim for dim, size in zip(order, result.shape, strict=True) if not is_static(size) or size != 1
    ]
    return moved == sorted(moved)


def _inverse(order: Sequence[int]) -> list[int]:
    """Return the permutation that undoes `order`."""
    return sorted(range(len(order)), key=order.__getitem__)


def _permuted(at: Node, x: Any, order: Sequence[int]) -> Any:
    """Return a node for `x` permuted by `order`. If `x` is itself a transpose, the two are merged, and may cancel.

    New nodes are inserted before the node `at`.
    """
    if inner := order_of(x):
        x, order = x.args[0], [inner[dim] for dim in order]
    if list(order) == sorted(order):
        return x
    # A product whose shape is static, that is, independent of the batch's size, is taken for a weight's gradient.
    is_weight_gradient = x.target is aten.mm.default and len(x.users) == 1 and is_static(*value_of(x).shape)
    if is_weight_gradient and any(map(order_of, x.args)):
        # Use (AB)^T = B^T A^T. No transpose then follows the product, so the weight's update can be fused into it.
        a, b = (_permuted(at, factor, order) for factor in x.args)
        return insert(at, aten.mm.default, b, a)
    return insert(at, aten.permute.default, x, list(order))


def _elementwise(node: Any) -> Any:
    """Return a node that applies an element-wise operator first, and its operands' transpose or broadcast afterwards.

    If nothing can move, return None. Even then, the node's operands lose any explicit `expand` that it does not need.
    """

    def is_full_size(argument: Any) -> bool:
        """Return whether an operand has the result's shape."""
        return is_tensor(argument) and same_shape(argument, node)

    # An operand that is broadcast has no layout of its own, so the operator takes it unexpanded.
    expanded: Any = next((a for a in node.args if is_full_size(a) and a.target is aten.expand.default), None)
    args: list[Any] = [a.args[0] if is_full_size(a) and a.target is aten.expand.default else a for a in node.args]
    full_size = [argument for argument in args if is_full_size(argument)]
    if expanded and not full_size:
        return insert(node, aten.expand.default, insert(node, node.target, *args, **node.kwargs), expanded.args[1])
    orders = [order_of(argument) for argument in full_size]
    order = next(filter(None, orders), None)
    # Leave the node if no operand is transposed. Also leave it if the operands' layouts differ and its shape is static:
    # it then works on a weight, which must stay in its stored layout.
    if order is None or (any(other != order for other in orders) and is_static(*value_of(node).shape)):
        node.args = tuple(args)
        return None
    # Undo the transpose on every operand, first giving each the full number of dimensions.
    for index, argument in enumerate(args):
        if is_tensor(argument) and value_of(argument).ndim:
            for _ in range(len(order) - value_of(argument).ndim):
                argument = insert(node, aten.unsqueeze.default, argument, 0)
            args[index] = _permuted(node, argument, _inverse(order))
    return insert(node, aten.permute.default, insert(node, node.target, *args, **node.kwargs), order)


def _reduction(node: Any, order: list[int]) -> Any:
    """Reduce before the transpose by `order`, and then transpose the axes that remain."""
    x, dims, *rest = node.args
    reduced = [order[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
    inner = insert(node, node.target, x.args[0], reduced[0] if isinstance(dims, int) else reduced, *rest, **node.kwargs)
    # Without `keepdim` the reduced axes are gone, so the remaining ones are numbered anew.
    if value_of(inner).ndim < len(order):
        kept = [dim for dim in order if dim not in reduced]
        order = [sorted(kept).index(dim) for dim in kept]
    return _permuted(node, inner, order)


def _rewritten(node: Any) -> Any:
    """Return a node with the same value as `node`, in which any transpose comes last. None if there is no such node."""
    if (order := order_of(node)) is not None:
        return _permuted(node, node.args[0], order)
    if has_tag(node, torch.Tag.pointwise) or node.target is aten._to_copy.default:
        return _elementwise(node)
    # The second argument has the axes to reduce. A reduction that names no axes is left as it is.
    if node.target in REDUCTIONS and len(node.args) > 1 and node.args[1] not in (None, []):
        order = order_of(node.args[0])
        return _reduction(node, order) if order else None
    if node.target is aten.cat.default and (order := order_of(node.args[0][0])):
        parts = [_permuted(node, part, _inverse(order)) for part in node.args[0]]
        joined = insert(node, aten.cat.default, parts, order[node.args[1] if len(node.args) > 1 else 0])
        # If a part is no transpose, the nodes just made stay unused, and `prune` removes them.
        return _permuted(node, joined, order) if all(map(order_of, node.args[0])) else None
    # A slice of the source's first axis is one run of memory. Such slices are the gradient of joining channels.
    if node.target is aten.slice.Tensor and len(node.args) > 1 and (order := order_of(node.args[0])):
        x, dim, *bounds = node.args
        return _permuted(node, insert(node, node.target, x.args[0], 0, *bounds), order) if order[dim] == 0 else None
    return None


def sink_transposes(module: GraphModule) -> None:
    """Move each transpose as far towards the graph's results as it can go."""
    for node in list(module.graph.nodes):
        if node.op == "call_function" and (replacement := _rewritten(node)) is not None:
            node.replace_all_uses_with(replacement)
            sources = node.all_input_nodes
            module.graph.erase_node(node)
            for source in sources:
                if not source.users and order_of(source):
                    module.graph.erase_node(source)
    prune(module)
