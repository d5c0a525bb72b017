"""Chooses how the backward pass applies its masks: quickly, unless an infinity or NaN would then spread.

The backward pass of a ReLU multiplies the gradient by a mask of 0s and 1s, which is faster than `where`. But infinity
times 0 is NaN, where PyTorch gives 0. So masks that an infinite gradient can reach use `where` after all.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fedwatt_export.decompositions.kernels import ramp
from fedwatt_export.graph import aten, insert, is_static, is_tensor, prune, value_of


def _may_be_infinite(node: Any) -> bool:
    """Return whether a node divides by an activation, which may be 0. The gradients of roots and logarithms do."""
    if node.target is aten.div.Tensor:
        divisor = node.args[1]
    elif node.target is aten.reciprocal.default or (node.target is aten.pow.Tensor_Scalar and node.args[1] < 0):
        divisor = node.args[0]
    else:
        return False
    # An activation is recognised by its shape, which depends on the batch's size. A weight's shape is static.
    return is_tensor(divisor) and not is_static(*value_of(divisor).shape)


def guard_masks(module: GraphModule, lr: Node) -> None:
    """Use `where` for each mask that an infinity can reach.

    `lr` is the learning rate's input node. The training step is traced so that its first use starts the backward pass.
    """
    nodes: list[Any] = list(module.graph.nodes)
    # `reached` collects the nodes of the backward pass that may be infinite, or are computed from one that may be.
    reached: set[Node] = set()
    for node in nodes[min(map(nodes.index, lr.users)) :]:
        if not _may_be_infinite(node) and reached.isdisjoint(node.all_input_nodes):
            continue
        reached.add(node)
        # A mask is a boolean tensor that is cast to a number, and used as the second factor of a product.
        mask: Any = node.args[1] if node.target is aten.mul.Tensor else None
        if is_tensor(mask) and mask.target is aten._to_copy.default and value_of(mask.args[0]).dtype == torch.bool:
            zero = insert(node, aten.scalar_tensor.default, 0, dtype=value_of(node).dtype)
            selected = insert(node, aten.where.self, mask.args[0], node.args[0], zero)
            reached.add(selected)
            node.replace_all_uses_with(selected)
    prune(module)


def ramp_relu_masks(module: GraphModule, lr: Node) -> None:
    """Compute the mask for each ReLU's gradient as a very steep ramp from 0 to 1. The data must hold no NaN.

    On ONNX Runtime that takes one pass, where a comparison and a cast take two. But a NaN stays NaN in a ramp.
    """
    nodes: list[Any] = list(module.graph.nodes)
    for node in nodes[min(map(nodes.index, lr.users)) :]:
        if node.target is aten._to_copy.default and node.args[0].target is aten.gt.Scalar:
            y, limit = node.args[0].args
            is_float32 = value_of(y).dtype == value_of(node).dtype == torch.float32
            if y.target is aten.relu.default and limit == 0 and is_float32:
                node.replace_all_uses_with(insert(node, ramp, y, 2.0**126, 0.0))
    prune(module)
