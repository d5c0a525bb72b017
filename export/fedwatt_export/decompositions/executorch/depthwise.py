"""Depthwise convolution as a sum of shifted products, which is faster than the runtimes' own Conv.

A *tap* is one position in the kernel, so a 3x3 kernel has nine. For each tap, the input is shifted and multiplied by
that tap's weights, in all channels at once. The runtimes' Conv does one small product for each channel instead.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.gather import Positions, collect, select

MAX_TAPS = 25  # each tap adds nodes to the graph, so larger kernels use the runtime's Conv


class Depthwise(torch.autograd.Function):
    """A depthwise convolution that keeps no shifted copy of its input for the backward pass.

    `x` is (pixels, batch, channels) and `weight` is (taps, batch, channels). `reads[tap, output pixel]` is the input
    pixel that the tap reads for that output. The caller repeats the same weights for every row of the batch, so
    autograd sums their gradient over the batch afterwards.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, reads: Positions) -> Tensor:
        ctx.reads = reads
        ctx.save_for_backward(x, weight)
        return reduce(torch.add, (select(x, 0, positions) * weight[tap] for tap, positions in enumerate(reads)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = None, []
        for tap, positions in enumerate(ctx.reads):
            # Move the output's gradient back to the input pixels that this tap read.
            shifted = collect(grad, 0, positions, x.shape[0])
            grad_weight.append((shifted * x).sum(0))
            grad_x = shifted * weight[tap] if grad_x is None else grad_x + shifted * weight[tap]
        return grad_x, torch.stack(grad_weight), None
