"""Removes operators that change nothing, and merges those that compute the same value twice."""

from typing import Any

from torch.fx import GraphModule, Node

from fedwatt_export.graph import aten, is_static, is_tensor, is_zeros, prune, same_shape, value_of

_ALIASES = (aten.alias.default, aten.detach.default, aten.detach_.default)
_COPIES = (aten.clone.default, aten.lift_fresh_copy.default, aten._to_copy.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
_SQUEEZES = (aten.squeeze.dims, aten.unsqueeze.default)
SHAPE_CHANGES = (*_VIEWS, *_SQUEEZES, aten.expand.default, aten.slice.Tensor)
# These return their first argument's values, if the result has the same shape and type as that argument.
_NO_OPS = (*_ALIASES, *_COPIES, *SHAPE_CHANGES)
# The second operand with which each operator changes nothing.
_NEUTRAL = {
    **dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar, aten.div.Tensor, aten.div.Scalar), 1),
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar, aten.sub.Tensor), 0),
}


def _equivalent(node: Any) -> Node | None:
    """If a node only passes one of its arguments on, return that argument. Also drop the empty parts of a `cat`."""
    args = node.args
    if node.target in _NO_OPS or (node.target in _NEUTRAL and args[1] == _NEUTRAL[node.target]):
        candidate = args[0]
    elif node.target is aten.add.Tensor and not node.kwargs and any(map(is_zeros, args)):
        # Autograd adds such zeros for the old values of a tensor that was overwritten.
        candidate = args[0] if is_zeros(args[1]) else args[1]
    elif node.target is aten.copy.default:
        candidate = args[1]
    elif node.target is aten.cat.default:
        # Keep each part that is not known to be empty. One whose size depends on the batch may hold something.
        filled = [part for part in args[0] if not is_static(value_of(part).numel()) or value_of(part).numel()]
        node.update_arg(0, filled or args[0])
        candidate = filled[0] if len(filled) == 1 else None
    else:
        return None
    fits = is_tensor(candidate) and value_of(candidate).dtype == value_of(node).dtype and same_shape(candidate, node)
    return candidate if fits else None


def simplify(module: GraphModule) -> None:
    """Remove needless operators, collapse chains of reshapes, and merge common subexpressions."""
    seen: dict[Any, Node] = {}
    for node in module.graph.nodes:
        if node.op != "call_function":
            continue
        if node.target in _VIEWS:
            node.target = aten.reshape.default  # unlike a view, it stays valid when the copy before it goes
            while node.args[0].target in (aten.reshape.default, *_SQUEEZES):
                node.update_arg(0, node.args[0].args[0])
        # The node is replaced by the argument that it passes on, or else by the first node that made the same call.
        original = _equivalent(node) or seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
        if original is not node:
            node.replace_all_uses_with(original)
    prune(module)
