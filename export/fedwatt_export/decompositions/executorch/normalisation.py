"""Batch normalisation for ExecuTorch."""

from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.registry import EXECUTORCH
from fedwatt_export.graph import aten


def _broadcast(per_channel: Tensor, x: Tensor) -> Tensor:
    """Shape one value for each channel to broadcast against `x`.

    Repeated over the batch, the values apply to long runs of memory in any layout, which is faster.
    """
    # (batch, channels), followed by a dimension of 1 for each further axis of `x`.
    return per_channel if x.ndim == 2 else per_channel.expand(x.shape[:2])[(..., *[None] * (x.ndim - 2))]


def _channel_sum(x: Tensor) -> Tensor:
    """Return the sum of each channel."""
    return (x.sum(list(range(2, x.ndim))) if x.ndim > 2 else x).sum(0)


class _BatchNorm(torch.autograd.Function):
    """BatchNorm in training. It returns the output, and the batch's mean and variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
        ctx.count = x.numel() // x.shape[1]
        mean = _channel_sum(x) / ctx.count
        centred = x - _broadcast(mean, x)
        variance = _channel_sum(centred * centred) / ctx.count
        inverse_std = (variance + eps).rsqrt()
        ctx.save_for_backward(centred, inverse_std, weight)
        ctx.mark_non_differentiable(mean, variance)
        return centred * _broadcast(inverse_std * weight, x) + _broadcast(bias, x), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
        centred, inverse_std, weight = ctx.saved_tensors
        grad_bias, grad_weight = _channel_sum(grad), _channel_sum(grad * centred) * inverse_std
        # `x` also affects the output through the batch's variance and mean. Those two terms are subtracted here.
        through_statistics = centred * _broadcast(grad_weight * inverse_std / ctx.count, grad)
        unscaled = grad - through_statistics - _broadcast(grad_bias / ctx.count, grad)
        return unscaled * _broadcast(inverse_std * weight, grad), grad_weight, grad_bias, None


@EXECUTORCH.decomposes_layer(aten.batch_norm.default, aten.native_batch_norm.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *cudnn: bool,
) -> Any:
    """Compute batch normalisation, and update the running statistics in training.

    The built-in operator hides that update from a trace, so it is written out here.
    """
    weight = x.new_ones(x.shape[1]) if weight is None else weight
    bias = x.new_zeros(x.shape[1]) if bias is None else bias
    if not training and running_mean is not None and running_var is not None:
        mean, variance = running_mean, running_var
        y = (x - _broadcast(mean, x)) * _broadcast((variance + eps).rsqrt() * weight, x) + _broadcast(bias, x)
    else:
        y, mean, variance = _BatchNorm.apply(x, weight, bias, eps)
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
            # As in PyTorch, the running variance is the unbiased estimate.
            running_var.copy_((1 - momentum) * running_var + momentum * variance * count / (count - 1))
    # `batch_norm` has the `cudnn` argument and returns one tensor. `native_batch_norm` lacks it and returns three.
    return y if cudnn else (y, mean, (variance + eps).rsqrt())
