"""Medians and other values of a given rank, by sorting, and the rank of a value among sorted ones, by counting."""

from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.registry import decomposes
from fedwatt_export.graph import aten


@decomposes(aten.kthvalue.default)
def kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    """Return the k-th smallest value along `dim`, and its position. Equal values are ranked by their positions."""
    picked = (each.narrow(dim, k - 1, 1) for each in x.sort(dim))
    return tuple(each if keepdim else each.squeeze(dim) for each in picked)


@decomposes(aten.median.dim)
def median_along(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """Return the lower of the middle values and its position. As in PyTorch, any NaN makes the median NaN."""
    values, positions = kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    if x.is_floating_point():
        values = torch.where(x.isnan().any(dim, keepdim), torch.nan, values)
    return values, positions


@decomposes(aten.median.default)
def median(x: Tensor) -> Any:
    return median_along(x.flatten(), 0)[0]


@decomposes(aten.searchsorted.Tensor)
def search_sorted(
    edges: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,  # a count needs no order
) -> Tensor:
    """Count the `edges` that lie below each value, or with `right` at or below it. NaN lies above them all."""
    edges, x = edges if edges.ndim == 1 else edges[..., None, :], x[..., None]
    is_above = edges > x if right or side == "right" else edges >= x
    return edges.shape[-1] - is_above.sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


@decomposes(aten.bucketize.Tensor)
def bucketize(x: Tensor, edges: Tensor, **options: Any) -> Tensor:
    return search_sorted(edges, x, **options)
