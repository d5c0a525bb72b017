"""Computes the end of a model for one token only, where only that token is read, as BERT's and ViT's classifiers do.

After its last attention, a transformer treats each token alone. If it then picks the first or last token, its work on
the others is wasted. So is their backward pass, whose gradients are all 0 up to that attention.

A *token tensor* has the shape (batch, length, ...), or (batch * length, width) around a matrix product. Its *narrow*
form has just the picked token: (batch, 1, ...) or (batch, width). Two kinds of token tensor get that form:

    sparse    those that are 0 for all other tokens: the gradient of the pick, and what is linear in that
    unread    those whose other tokens nothing reads
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.fake_mode import comparable
from fedwatt_export.graph import aten, has_tag, inputs_of, insert, is_static, is_tensor, is_zeros, value_of
from fedwatt_export.passes.simplify import simplify

_REDUCTIONS = (aten.sum.dim_IntList, aten.mean.dim)


def _shape(node: Any) -> list[Any]:
    """Return the sizes of a node's result in a form that can be compared, or none if it is no tensor."""
    return list(map(comparable, value_of(node).shape)) if is_tensor(node) else []


def _unsliced(node: Any) -> Any:
    return node.args[0] if node.target is aten.slice.Tensor else node


class _Narrowing:
    """Narrows one graph to the token that the node `pick` selects."""

    def __init__(self, module: GraphModule, pick: Any) -> None:
        self._module, self._nodes = module, list[Any](module.graph.nodes)
        self._leading, self._index = _shape(pick.args[0])[:2], pick.args[2]
        self._sparse: dict[Node, Node] = {}  # each with the part of the pick's gradient that holds the zeros
        self._unread: set[Node] = set()
        self._narrow: dict[Node, Node] = {}
        for node in self._nodes:
            if zeros := self._zeros_of(node):
                self._sparse[node] = zeros
        for node in reversed(self._nodes):
            if node not in self._sparse and self._is_tokenwise(node) and all(map(self._reads_one_token, node.users)):
                self._unread.add(node)

    @property
    def saves_products(self) -> bool:
        return any(node.target is aten.mm.default for node in (*self._sparse, *self._unread))

    def _token_axis(self, node: Any) -> int | None:
        """Return the axis along which a token tensor has its tokens, or None for anything else."""
        shape, (batch, length) = _shape(node), self._leading
        if len(shape) > 2 and shape[:2] == self._leading and is_static(*shape[2:]):
            return 1
        return 0 if len(shape) == 2 and shape[0] == batch * length and is_static(shape[1]) else None

    def _is_tokenwise(self, node: Any) -> bool:
        """Return whether a node gives a token tensor in which each token depends only on itself."""
        axis = self._token_axis(node)
        if axis is None or node.op != "call_function":
            return False
        if node.target is aten.reshape.default:
            return self._token_axis(node.args[0]) is not None
        if node.target is aten.mm.default:
            return self._token_axis(node.args[0]) == 0
        rank = len(_shape(node))
        if node.target in _REDUCTIONS:
            is_alike = self._token_axis(node.args[0]) == axis and len(_shape(node.args[0])) == rank
            return is_alike and all(dim % rank > axis for dim in node.args[1] or [0])
        if not has_tag(node, torch.Tag.pointwise) and node.target is not aten._to_copy.default:
            return False
        # Each operand must be a token tensor of the same form, or be the same for all tokens.
        operands = node.all_input_nodes
        alike = [each for each in operands if self._token_axis(each) == axis and len(_shape(each)) == rank]
        others = [each for each in operands if each not in alike]
        return all(self._token_axis(each) is None and ([1] * rank + _shape(each))[axis - rank] == 1 for each in others)

    def _zeros_of(self, node: Any) -> Node | None:
        """If a node is sparse, return the zeros of the pick's gradient that it stems from."""
        if node.target is aten.cat.default and node.args[1:] == (1,) and self._token_axis(node) == 1:
            parts = node.args[0]
            has_one_token = len(parts) == 2 and _shape(parts[self._index])[1] == 1
            return parts[~self._index] if has_one_token and is_zeros(_unsliced(parts[~self._index])) else None
        operands: Any = (*node.args, None, None)[:2]
        first, second = (self._sparse.get(each) if is_tensor(each) else None for each in operands)
        if not (first or second) or not self._is_tokenwise(node):
            return None
        if node.target is aten.mul.Tensor:
            return first or second
        if node.target in (aten.add.Tensor, aten.sub.Tensor):
            return first and second
        linear = aten.reshape.default, aten.mm.default, aten.mul.Scalar, aten.div.Tensor, aten.neg.default, *_REDUCTIONS
        return first if node.target in linear else None

    def _summed(self, node: Any) -> list[Node]:
        """If a node sums a sparse tensor over the tokens, as a weight's gradient does, return its token tensors."""
        if node.target is aten.sum.dim_IntList and node.args[0] in self._sparse:
            dims = [dim % len(_shape(node.args[0])) for dim in node.args[1] or ()]
            return [node.args[0]] if self._token_axis(node.args[0]) in dims else []
        if node.target is aten.mm.default and node.args[0].target is aten.permute.default:
            factors = [node.args[0].args[0], node.args[1]]
            is_gradient = list(node.args[0].args[1]) == [1, 0] and all(self._token_axis(each) == 0 for each in factors)
            return factors if is_gradient and any(each in self._sparse for each in factors) else []
        return []

    def _is_pick(self, node: Any) -> bool:
        is_select = node.target is aten.select.int and node.args[1:] == (1, self._index)
        return is_select and self._token_axis(node.args[0]) == 1

    def _reads_one_token(self, user: Any) -> bool:
        if user.target is aten.permute.default:
            return all(each.args[0] is user and self._summed(each) for each in user.users)
        if user in self._sparse or user in self._unread or user.target is aten.sym_size.int:
            return True
        return self._is_pick(user) or bool(self._summed(user))

    def rewrite(self) -> None:
        """Add the narrow forms, and have the rest of the graph read those. The old nodes are left, unused."""
        sizes: dict[Any, Node] = {}
        edits: list[tuple[Node, Node, Node]] = []  # a user of a sparse node, that node, and its whole value
        replacements: dict[Node, Node] = {}
        for node in self._nodes:
            new = None
            if isinstance(size := node.meta.get("val"), torch.SymInt):  # a size must not keep its tensor alive
                first = sizes.setdefault(comparable(size), node)
                new = first if node.target is aten.sym_size.int and node.args[0] in self._narrow else None
            elif node in self._sparse or node in self._unread:
                self._narrow[node] = self._narrowed(node)
                if node in self._sparse and not all(map(self._reads_one_token, node.users)):
                    wide = self._widened(node)
                    edits += [(user, node, wide) for user in node.users if not self._reads_one_token(user)]
            elif self._is_pick(node) and node.args[0] in self._narrow:
                new = insert(node, aten.squeeze.dims, self._narrow[node.args[0]], [1])
            elif summed := [self._narrow_form(each, node) for each in self._summed(node)]:
                if node.target is aten.mm.default:
                    summed[0] = insert(node, aten.permute.default, summed[0], [1, 0])
                new = insert(node, node.target, *summed, *node.args[len(summed) :], **node.kwargs)
            if new:
                replacements[node] = new
        # Only now are the old nodes changed, as the tests above read them.
        for user, old, wide in edits:
            user.replace_input_with(old, wide)
        for old, new in replacements.items():
            old.replace_all_uses_with(new)

    def _narrowed(self, node: Any) -> Node:
        """Add the narrow form of a sparse or unread node."""
        if node.target is aten.cat.default:
            return self._narrow_form(node.args[0][self._index], node)
        if node.target is aten.reshape.default:
            rest = _shape(node)[1:] if self._token_axis(node) == 0 else [1, *_shape(node)[2:]]
            return insert(node, node.target, self._narrow_form(node.args[0], node), [-1, *rest])
        first, *others = torch.fx.node.map_arg(node.args, lambda each: self._narrow_form(each, node))
        return insert(node, node.target, first, *others, **node.kwargs)

    def _narrow_form(self, node: Node, user: Node) -> Node:
        """Return the narrow form of a token tensor, cutting it from the whole if need be. Others stay as they are."""
        axis = self._token_axis(node)
        if axis is None or node in self._narrow:
            return self._narrow.get(node, node)
        if axis == 1:
            return insert(user, aten.unsqueeze.default, insert(user, aten.select.int, node, 1, self._index), 1)
        by_row = insert(user, aten.reshape.default, node, [self._batch_size(user), -1, _shape(node)[1]])
        return insert(user, aten.select.int, by_row, 1, self._index)

    def _widened(self, node: Node) -> Node:
        """Add a sparse node's whole value, which is its narrow form with zeros for the other tokens."""
        is_flat, batch = self._token_axis(node) == 0, self._batch_size(node)
        rest, others = _shape(node)[1 if is_flat else 2 :], _shape(self._sparse[node])[1]
        if not is_static(others):
            others = insert(node, aten.sym_size.int, self._sparse[node], 1)
        zeros = insert(node, aten.full.default, [batch, others, *rest], 0, dtype=value_of(node).dtype)
        token = insert(node, aten.reshape.default, self._narrow[node], [-1, 1, *rest])
        whole = insert(node, aten.cat.default, [zeros, token] if self._index else [token, zeros], 1)
        return insert(node, aten.reshape.default, whole, [-1, *rest]) if is_flat else whole

    def _batch_size(self, user: Node) -> Node:
        return insert(user, aten.sym_size.int, inputs_of(self._module)[0], 0)


def narrow_to_picked_token(module: GraphModule) -> None:
    """Narrow the graph if its last pick of a first or last token lets it skip matrix products. Simplify it first."""
    batch = _shape(inputs_of(module)[0])[:1]
    picks = [
        node
        for node in module.graph.find_nodes(op="call_function", target=aten.select.int)
        if node.args[1:] in ((1, 0), (1, -1)) and len(_shape(node)) == 2 and _shape(node)[:1] == batch
    ]
    if picks and _shape(picks[-1].args[0])[1] != 1 and (narrowing := _Narrowing(module, picks[-1])).saves_products:
        narrowing.rewrite()
        simplify(module)
