"""Running products, maxima and log-sums. ONNX has only the running sum.

Each takes log2(length) rounds, in which every value is combined with the one 1, 2, 4, ... places before it. Autograd
derives the gradient from those rounds, so that of a product needs no division and is right at zeros too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.registry import LAYERS, decomposes_layer
from fedwatt_export.graph import aten


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Combine each value along `dim` with all those before it."""
    length, distance = int(x.shape[dim]) if x.ndim else 1, 1
    while distance < length:
        done, rest = x.split([distance, length - distance], dim)
        x = torch.cat([done, combine(x.narrow(dim, 0, length - distance), rest)], dim)
        distance *= 2
    return x.clone()


@decomposes_layer(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    is_integer = not (x.is_floating_point() or x.is_complex())
    return _scan(torch.mul, x.to(dtype or (torch.int64 if is_integer else x.dtype)), dim)


def _running_extreme(extreme: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Any:
    """Return the running maximum or minimum, and its position. As in PyTorch, the last of equal values counts."""
    is_record = x == _scan(extreme, x.detach(), dim)
    places = torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
    positions = _scan(torch.maximum, places * is_record, dim)
    return x.gather(dim, positions), positions


LAYERS |= {
    aten.logcumsumexp.default: partial(_scan, torch.logaddexp),
    aten.cummax.default: partial(_running_extreme, torch.maximum),
    aten.cummin.default: partial(_running_extreme, torch.minimum),
}
