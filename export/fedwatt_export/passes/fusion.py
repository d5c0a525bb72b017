"""Merges neighbouring operators into one.

Above all, an addition is folded into the matrix product or scatter before it, so that a weight's gradient is never
stored. A gradient is often such a product or scatter, and the optimiser's step adds it to the weight. That is a plain
addition, because the backward pass usually starts from `-lr`, so that its gradients are already scaled. Fused, the two
operations need no tensor of the weight's size between them.
"""

from typing import Any

from torch.fx import GraphModule

from fedwatt_export.graph import RESHAPES, aten, insert, is_static, is_tensor, is_zeros, prune, same_shape, value_of
from fedwatt_export.passes.layout import is_reshape


def _fused(node: Any, term: Any, addend: Any) -> Any:
    """Insert and return one node that computes `term + addend` in place of the addition `node`, or return None.

    That is possible if nothing else uses `term`, and `term` is a matrix product or a scatter into zeros.
    """
    if not (is_tensor(term) and is_tensor(addend) and len(term.users) == 1 and same_shape(term, node)):
        return None
    if value_of(term).dtype != value_of(addend).dtype:
        return None
    if term.target is aten.mm.default:
        return insert(node, aten.addmm.default, addend, *term.args)
    if term.target is aten.scatter_add.default and same_shape(addend, node) and is_zeros(term.args[0]):
        return insert(node, aten.scatter_add.default, addend, *term.args[1:])
    return None


def fuse_sums(module: GraphModule) -> None:
    """Turn `a + mm(b, c)` into `addmm(a, b, c)`, and `a + scatter_add(zeros, ...)` into `scatter_add(a, ...)`."""
    for node in module.graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if node.kwargs:  # an `alpha` scales the second term
            continue
        if fused := _fused(node, *node.args) or _fused(node, *reversed(node.args)):
            node.replace_all_uses_with(fused)
    prune(module)


def _moves_nothing(node: Any) -> bool:
    """Return whether a node only reshapes, as a transpose does if only axes of size 1 change places."""
    return node.target in RESHAPES or (node.target is aten.permute.default and is_reshape(value_of(node), node.args[1]))


def fuse_moves(module: GraphModule) -> None:
    """Make one node of each chain of reshapes, and of each chain of concatenations along one axis."""
    for node in list(module.graph.nodes):
        if _moves_nothing(node) and _moves_nothing(node.args[0]):
            sizes = [size if is_static(size) else -1 for size in value_of(node).shape]
            if sizes.count(-1) <= 1 and 0 not in sizes:
                node.target, node.args = aten.reshape.default, (node.args[0].args[0], sizes)
        elif node.target is aten.cat.default:
            parts: list[Any] = []
            for part in node.args[0]:
                is_inner = part.target is node.target and part.args[1:] == node.args[1:] and len(part.users) == 1
                parts += part.args[0] if is_inner else [part]
            node.update_arg(0, parts)
    prune(module)
