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
from fedwatt_export.graph import aten, is_static

MAX_ROUNDS = 31  # enough for any length that 32 bits can count


def _places(x: Tensor, dim: int) -> Tensor:
    """Return 0, 1, 2, ... along `dim`, in a shape that broadcasts with `x`."""
    return torch.arange(x.shape[dim]).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


def _scan_any_length(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Scan along the batch, as the Cox loss does, or a free length. Rounds beyond the real length change nothing."""
    places = _places(x, dim)
    for distance in (2**count for count in range(MAX_ROUNDS)):
        earlier = x.index_select(dim, (places.flatten() - distance).clamp(min=0))
        x = torch.where(places >= distance, combine(earlier, x), x)
    return x


def _scan(combine: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Tensor:
    """Combine each value along `dim` with all those before it."""
    length, distance = x.shape[dim] if x.ndim else 1, 1
    if not is_static(length):
        return _scan_any_length(combine, x, dim)
    while distance < length:
        done, rest = x.split([distance, length - distance], dim)
        x = torch.cat([done, combine(x.narrow(dim, 0, length - distance), rest)], dim)
        distance *= 2
    return x.clone()


@decomposes_layer(aten.cumprod.default)
def cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    is_integer = not (x.is_floating_point() or x.is_complex())
    return _scan(torch.mul, x.to(dtype or (torch.int64 if is_integer else x.dtype)), dim)


@decomposes_layer(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Scan with -inf, as from a mask, raised to the lowest finite number: `logaddexp` of two has a gradient of NaN."""
    sums = _scan(torch.logaddexp, x.clamp(min=torch.finfo(x.dtype).min), dim)
    return sums.masked_fill((x != -torch.inf).cumsum(dim) == 0, -torch.inf)


def _running_extreme(extreme: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Any:
    """Return the running maximum or minimum, and its position. As in PyTorch, NaN or the last of equals wins."""
    is_record = (x == _scan(extreme, x.detach(), dim)) | x.isnan()
    positions = _scan(torch.maximum, _places(x, dim) * is_record, dim)
    return x.gather(dim, positions), positions


LAYERS |= {
    aten.cummax.default: partial(_running_extreme, torch.maximum),
    aten.cummin.default: partial(_running_extreme, torch.minimum),
}
