"""Computes sigmoid and tanh exactly where a tiny error near their limits (0, 1 or -1) would matter.

ONNX Runtime's kernels are rational approximations with an absolute error near 1e-7, so its sigmoid of -20 is 0 and not
2e-9. The sigmoid of XNNPACK, which ExecuTorch uses, reaches 1 later than PyTorch's. That is harmless on the way into a
linear layer, but a logarithm or a division turns it into a large error. The exact formulas take several kernels, so
they are used only where the result can reach such an operator.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.decompositions.loops import Loop, scan
from fedwatt_export.graph import aten, has_tag, inputs_of, insert, is_static, is_tensor, prune, value_of

# These turn a small absolute error into a large one.
# rsqrt is left out: it comes from normalisation layers, where the variance and epsilon dwarf the error.
_AMPLIFIERS = (aten.log.default, aten.reciprocal.default, aten.sqrt.default, aten.pow.Tensor_Tensor)
# The operators that apply a layer's weight.
PRODUCTS = (aten.mm.default, aten.bmm.default, aten.convolution.default)
_IS_SENSITIVE = "is_sensitive"  # the key of a mark in the `meta` of a loop's node
SAME_VALUE = "same_value"  # the key of a label in `meta`, which a node shares with those that recompute it


def amplified_operand(node: Any) -> Any:
    """Return the operand in which a tiny error near 0 would change the node's result greatly, or None.

    That is the argument of a logarithm or a root, or a divisor.
    """
    if node.target in _AMPLIFIERS or (node.target is aten.pow.Tensor_Scalar and node.args[1] < 1):
        return node.args[0]
    return node.args[1] if node.target is aten.div.Tensor else None


def _layer_weights(module: GraphModule, weights: set[Node]) -> set[Node]:
    """Return `weights`, and each node that stands for one, such as its transpose.

    The test is rough: a node counts if it takes such a node as an input, is neither pointwise nor a softmax, and has a
    shape that does not depend on the batch.
    """
    found = set(weights)
    for node in module.graph.nodes:
        is_linear = not has_tag(node, torch.Tag.pointwise) and node.target is not aten._softmax.default
        if is_tensor(node) and is_linear and is_static(*value_of(node).shape) and found & set(node.all_input_nodes):
            found.add(node)
    return found


def _exact_sigmoid(node: Node) -> Node:
    """Insert 1 / (exp(-x) + 1)."""
    exponential = insert(node, aten.exp.default, insert(node, aten.neg.default, *node.args))
    return insert(node, aten.reciprocal.default, insert(node, aten.add.Tensor, exponential, 1))


def _exact_tanh(node: Node) -> Node:
    """Insert sign(x) (1 - 2 / (exp(2 |x|) + 1)) for |x| > 1. Nearer 0 that loses digits, and the kernel is good."""
    emit = partial(insert, node)
    size = emit(aten.abs.default, *node.args)
    growth = emit(aten.add.Tensor, emit(aten.exp.default, emit(aten.mul.Tensor, size, 2)), 1)
    tail = emit(aten.add.Tensor, emit(aten.mul.Tensor, emit(aten.reciprocal.default, growth), -2), 1)
    signed = emit(aten.mul.Tensor, tail, emit(aten.sign.default, *node.args))
    return emit(aten.where.self, emit(aten.gt.Scalar, size, 1), signed, emit(aten.tanh.default, *node.args))


_EXACT = {aten.sigmoid.default: _exact_sigmoid, aten.tanh.default: _exact_tanh}


def make_saturation_exact(module: GraphModule, input_names: Sequence[str]) -> None:
    """Replace each sigmoid and tanh whose error can be amplified before it meets a trained weight.

    A product with a weight hides a small absolute error. `input_names` are the names of the graph's inputs, among
    which the weights are w0, w1 and so on. A loop whose error can be amplified is only marked, as its body is no part
    of the graph.
    """
    inputs = zip(inputs_of(module), input_names, strict=True)
    weights = _layer_weights(module, {node for node, name in inputs if re.fullmatch(r"w\d+", name)})
    # Walk back from each amplifying operator and mark all that feeds it, stopping at a product with a weight.
    sensitive: set[Node] = set()
    twins: dict[Any, list[Node]] = {}
    for node in module.graph.nodes:
        twins.setdefault(node.meta.get(SAME_VALUE, node), []).append(node)
    for node in reversed(list(module.graph.nodes)):
        if is_tensor(operand := amplified_operand(node)):
            sensitive.add(operand)
        if node not in sensitive or (node.target in PRODUCTS and weights & set(node.all_input_nodes)):
            continue
        sensitive.update(source for source in node.all_input_nodes if not isinstance(value_of(source), torch.SymInt))
        if node.target in _EXACT and value_of(node.all_input_nodes[0]).is_floating_point():
            for twin in twins[node.meta.get(SAME_VALUE, node)]:  # the gradient must be that of the exact value
                twin.replace_all_uses_with(_EXACT[twin.target](twin))
        elif node.target is scan:
            node.meta[_IS_SENSITIVE] = True
    prune(module)


def exact_loop(node: Node) -> Loop:
    """Return a node's loop. If `make_saturation_exact` has marked it, every sigmoid and tanh in it is replaced."""
    loop = Loop.of(node)
    for inner in list(loop.body.graph.nodes):
        if node.meta.get(_IS_SENSITIVE) and inner.target in _EXACT:
            inner.replace_all_uses_with(_EXACT[inner.target](inner))
    prune(loop.body)
    return loop
