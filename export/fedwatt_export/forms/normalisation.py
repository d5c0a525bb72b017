"""Normalisation layers."""

from typing import Any

from torch import Tensor

from fedwatt_export.forms.table import EARLY, aten, form


@form(aten.native_batch_norm.default, aten._native_batch_norm_legit.default, table=EARLY)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Written out early, because the native operator hides its update of the running statistics."""
    dims, channel = [0, *range(2, x.ndim)], [1, -1] + [1] * (x.ndim - 2)
    if training or running_mean is None or running_var is None:
        mean = x.mean(dims)
        centred = x - mean.reshape(channel)
        variance = (centred * centred).mean(dims)
        if running_mean is not None and running_var is not None:
            count: Any = x.new_ones(x.shape[0]).sum() * x[0, 0].numel()
            running_mean.copy_((1 - momentum) * running_mean + momentum * mean)
            running_var.copy_((1 - momentum) * running_var + momentum * count / (count - 1) * variance)
    else:
        mean, variance = running_mean, running_var
        centred = x - mean.reshape(channel)
    inverse_std = (variance + eps).rsqrt()
    output = centred * (inverse_std if weight is None else inverse_std * weight).reshape(channel)
    return output if bias is None else output + bias.reshape(channel), mean, inverse_std
