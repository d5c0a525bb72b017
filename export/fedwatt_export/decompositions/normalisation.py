"""Decompositions of batch, group and weight normalisation, and of the variance."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.channels_first import from_stored, is_channels_first, to_stored
from fedwatt_export.decompositions.kernels import row_dots, scale_rows
from fedwatt_export.decompositions.registry import decomposes, decomposes_layer
from fedwatt_export.decompositions.sources import sources_of
from fedwatt_export.graph import aten, is_static

MIN_DOT_PIXELS = 64  # on smaller maps, `row_dots` spends longer starting each row than a product and a sum take


def _broadcast(per_channel: Tensor, x: Tensor) -> Tensor:
    """Shape one value for each channel to broadcast against `x`.

    Unless channels come first, the values are repeated over the batch. They then apply to longer runs of memory.
    """
    if x.ndim == 2:
        return per_channel
    rows = 1 if is_channels_first(x.shape[2:]) else x.shape[0]
    return per_channel.expand(rows, -1)[(..., *[None] * (x.ndim - 2))]


class _ByChannel:
    """Sums and scales each channel of (batch, channels, *sizes). `passes.layout` gives these any layout."""

    def broadcast(self, per_channel: Tensor, x: Tensor) -> Tensor:
        return _broadcast(per_channel, x)

    def sum(self, x: Tensor) -> Tensor:
        return (x.sum(list(range(2, x.ndim))) if x.ndim > 2 else x).sum(0)

    def dot(self, a: Tensor, b: Tensor) -> Tensor:
        return self.sum(a * b)

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
        return x * self.broadcast(scale, x) + self.broadcast(shift, x)


class _ByRow(_ByChannel):
    """The same for (channels, values), where each takes one pass over memory."""

    def __init__(self, pixels: int) -> None:
        self._pixels = pixels

    def broadcast(self, per_channel: Tensor, x: Tensor) -> Tensor:
        return per_channel[:, None]

    def sum(self, x: Tensor) -> Tensor:
        return x.sum(1)

    def dot(self, a: Tensor, b: Tensor) -> Any:
        return row_dots(a, b) if self._pixels >= MIN_DOT_PIXELS else super().dot(a, b)

    def affine(self, x: Tensor, scale: Tensor, shift: Tensor) -> Any:
        return scale_rows(x, scale, shift)


class _BatchNorm(torch.autograd.Function):
    """BatchNorm in training. It returns the output, and the batch's mean and variance."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, channels: _ByChannel) -> Any:
        ctx.channels, ctx.count = channels, x.numel() // weight.shape[0]
        mean = channels.sum(x) / ctx.count
        centred = x - channels.broadcast(mean, x)
        variance = channels.dot(centred, centred) / ctx.count
        inverse_std = (variance + eps).rsqrt()
        scale = inverse_std * weight
        ctx.save_for_backward(centred, inverse_std, scale)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return channels.affine(centred, scale, bias), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
        (centred, inverse_std, scale), channels = ctx.saved_tensors, ctx.channels
        grad_bias, grad_weight = channels.sum(grad), channels.dot(grad, centred) * inverse_std
        # `x` also affects the output through the batch's variance and mean. Those two terms are subtracted here.
        through_statistics = channels.affine(centred, grad_weight * inverse_std / ctx.count, grad_bias / ctx.count)
        return (grad - through_statistics) * channels.broadcast(scale, grad), grad_weight, grad_bias, None, None


class _FoldedBatchNorm(torch.autograd.Function):
    """`_BatchNorm` of `filters @ x`, where that product has more rows than `x`.

    The product's mean and variance follow from the mean and covariance of `x`. So the backward pass works on `x`, and
    needs neither the product nor its gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, filters: Tensor, weight: Tensor, bias: Tensor, eps: float, rows: _ByRow) -> Any:
        source_mean = x.mean(1, keepdim=True)
        centred = x - source_mean
        product = filters @ centred
        # From the covariance, the variance would lose twice as many digits where a filter cancels most of its input.
        mean, variance = (filters @ source_mean).flatten(), rows.dot(product, product) / x.shape[1]
        inverse_std = (variance + eps).rsqrt()
        scale = inverse_std * weight
        ctx.save_for_backward(centred, filters, inverse_std, scale)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return rows.affine(product, scale, bias), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> Any:
        centred, filters, inverse_std, scale = ctx.saved_tensors
        count, sums = centred.shape[1], grad @ centred.t()
        grad_bias, grad_weight = grad.sum(1), (sums * filters).sum(1) * inverse_std
        # As in `_BatchNorm`, the terms for the batch's variance and mean are subtracted.
        scaled = filters * scale[:, None]
        through_variance = scaled * (grad_weight * inverse_std / -count)[:, None]
        through_mean = scaled.t() @ (grad_bias / -count)[:, None]
        grad_filters = sums * scale[:, None] + through_variance @ (centred @ centred.t())
        grad_x = scaled.t() @ grad + (filters.t() @ through_variance @ centred + through_mean)
        return grad_x, grad_filters, grad_weight, grad_bias, None, None


def _normalised(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Any:
    """Return `x` normalised by the batch's mean and variance, and those two."""
    batch, channels, *sizes = x.shape  # instance normalisation counts each row's channels apart, as one batch
    if x.dtype != torch.float32 or not is_static(channels) or not is_channels_first(sizes):
        return _BatchNorm.apply(x, weight, bias, eps, _ByChannel())
    settings = weight, bias, eps, _ByRow(math.prod(sizes))
    if sources := sources_of(x, "expansion"):
        y, *statistics = _FoldedBatchNorm.apply(*sources, *settings)
    else:
        y, *statistics = _BatchNorm.apply(to_stored(x).flatten(1), *settings)
    return from_stored(y, sizes, batch), *statistics


@decomposes_layer(aten.batch_norm.default, aten.native_batch_norm.default)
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
        scale = (variance + eps).rsqrt() * weight
        if scale.requires_grad:  # its gradient would lose digits to a large mean
            y = (x - _broadcast(mean, x)) * _broadcast(scale, x) + _broadcast(bias, x)
        else:
            y = x * _broadcast(scale, x) + _broadcast(bias - mean * scale, x)
    else:
        y, mean, variance = _normalised(x, weight, bias, eps)
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
            # As in PyTorch, the running variance is the unbiased estimate.
            running_var.copy_((1 - momentum) * running_var + momentum * count / (count - 1) * variance)
    # `batch_norm` has the `cudnn` argument and returns one tensor. `native_batch_norm` lacks it and returns three.
    return y if cudnn else (y, mean, (variance + eps).rsqrt())


@decomposes_layer(aten.group_norm.default)
def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *_: bool
) -> Tensor:
    """Compute group normalisation as a layer normalisation of each group of channels."""
    grouped = x.reshape(x.shape[0], groups, -1)
    y = torch.layer_norm(grouped, grouped.shape[2:], eps=eps).reshape(x.shape)
    y = y if weight is None else y * _broadcast(weight, x)
    return y if bias is None else y + _broadcast(bias, x)


@decomposes_layer(aten._weight_norm.default)
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """Scale each slice of `direction` along `dim` so that its norm is `length`. PyTorch calls these two `v` and `g`."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


@decomposes(aten.var_mean.correction)
def var_mean(
    x: Tensor, dims: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    dims = list(dims or range(x.ndim))
    mean = x.mean(dims, keepdim=True)
    centred = x - mean
    correction = 1 if correction is None else correction
    # A whole number stays an int, so that a divisor which depends on the batch size does too.
    divisor = math.prod(x.shape[dim] for dim in dims) - (correction if correction % 1 else int(correction))
    squares = centred.abs() ** 2 if x.is_complex() else centred * centred
    return squares.sum(dims, keepdim=keepdim) / divisor, mean if keepdim else mean.squeeze(dims)


@decomposes(aten.var.correction)
def var(*args: Any, **kwargs: Any) -> Tensor:
    return var_mean(*args, **kwargs)[0]
