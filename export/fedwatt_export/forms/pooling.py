"""The gradients of pooling."""

from typing import Any

import torch
from torch import Tensor

from fedwatt_export.forms.table import aten, form


@form(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(grad: Tensor, x: Tensor, *geometry_then_indices: Any) -> Tensor:
    indices = geometry_then_indices[-1]
    return torch.zeros_like(x).flatten(-2).scatter_add(-1, indices.flatten(-2), grad.flatten(-2)).reshape(x.shape)
