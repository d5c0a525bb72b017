"""Indexing, embeddings and padding, in terms of `index_select`, `scatter` and `cat`.

`@decomposes_layer` replaces an operator before autograd sees it, and `@decomposes` does so afterwards. A function that
returns NotImplemented leaves the operator as it is. `select` and `take` gather at positions that are known at export.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwatt_export.decompositions.constants import computed_at_export
from fedwatt_export.decompositions.gather import Positions, select, take
from fedwatt_export.decompositions.range_checks import is_mask
from fedwatt_export.decompositions.registry import OPERATORS, decomposes, decomposes_layer
from fedwatt_export.graph import aten, is_static, row_symbols

MAX_ONE_HOT_ROWS = 256  # for an embedding table of up to this many rows, a matrix product beats a scatter
_BAG_MEAN, _BAG_MAX = 1, 2  # ATen's numbers for the modes of an EmbeddingBag
Indices = Sequence[Tensor | None]


@decomposes(aten.embedding.default)
def embedding(weight: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return weight.index_select(0, ids.flatten()).reshape(*ids.shape, weight.shape[1])


@decomposes(aten.embedding_dense_backward.default)
def embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding_row: int, scale_by_count: bool) -> Any:
    """Add each gradient to the row of the table that its id names. The padding row gets no gradient."""
    if scale_by_count:
        return NotImplemented
    ids, grad = ids.reshape(-1, 1).long(), grad.reshape(-1, grad.shape[-1])
    if padding_row >= 0:
        grad = grad * (ids != padding_row).to(grad.dtype)
    if rows <= MAX_ONE_HOT_ROWS:
        # A (rows, ids) one-hot matrix, times the gradients.
        return (torch.arange(rows, dtype=grad.dtype)[:, None] == ids.t().to(grad.dtype)).to(grad.dtype) @ grad
    return grad.new_zeros(rows, grad.shape[1]).scatter_add(0, ids.expand(grad.shape), grad)


@decomposes_layer(aten.embedding.default)
def dense_embedding(
    weight: Tensor, ids: Tensor, padding_row: int = -1, scale: bool = False, sparse: bool = False
) -> Any:
    """Turn a sparse embedding into a dense one, whose gradient makes the same SGD step."""
    return aten.embedding(weight, ids, padding_row, scale, False) if sparse else NotImplemented


@decomposes_layer(aten.embedding_bag.default, aten.embedding_bag.padding_idx)
def embedding_bag(
    weight: Tensor,
    ids: Tensor,
    starts: Tensor,
    scale: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    sample_weights: Tensor | None = None,
    includes_last_offset: bool = False,
    padding_row: int | None = None,
) -> Any:
    """Look up all the ids, and sum or average the rows of each bag. `starts` says where in `ids` each bag begins.

    ATen's operator has four results, but callers use only the first, so the other three are only fillers.
    """
    if mode == _BAG_MAX or includes_last_offset:
        return NotImplemented
    # Mark where each bag starts. The running count of the marks is then the bag of each id.
    marks = torch.zeros(ids.shape[0] + 1, dtype=torch.int64)
    marks = marks.scatter_add(0, starts.long(), torch.ones_like(starts).long())
    bags = (marks[:-1].cumsum(0) - 1)[:, None]
    counted = (ids != (-1 if padding_row is None else padding_row)).to(weight.dtype)[:, None]
    rows = aten.embedding(weight, ids, -1, scale)
    rows = rows * (counted if sample_weights is None else counted * sample_weights[:, None])
    sums = weight.new_zeros(starts.shape[0], weight.shape[1]).scatter_add(0, bags.expand(rows.shape), rows)
    counts = weight.new_zeros(starts.shape[0], 1).scatter_add(0, bags, counted)
    return sums / counts.clamp(min=1) if mode == _BAG_MEAN else sums, bags, counts, counts


@decomposes_layer(aten.diagonal.default)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Read a diagonal as evenly spaced values of the flattened matrix."""
    x = x.movedim((dim1, dim2), (-2, -1))
    first, step = max(-offset, 0) * x.shape[-1] + max(offset, 0), x.shape[-1] + 1
    length = torch.sym_min(x.shape[-2] + min(offset, 0), x.shape[-1] - max(offset, 0))
    return x.flatten(-2).index_select(-1, first + step * torch.arange(length))


def _margin(x: Tensor, dim: int, positions: Positions) -> Tensor:
    """Gather from the stretch of `x` that `positions` span, so that no table of the gradient is as long as `x`."""
    first, last = int(positions.min()), int(positions.max())
    return take(x.narrow(dim, first, last - first + 1), dim, positions - first)


@decomposes_layer(aten.pad.default)
def pad(x: Tensor, amounts: Sequence[int], mode: str = "constant", _value: float | None = None) -> Any:
    """Pad by reflecting, replicating or wrapping. NumPy pads the list of positions, and the margins are gathered."""
    numpy_mode: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}.get(mode)
    if numpy_mode is None or min(amounts) < 0:
        return NotImplemented
    # `amounts` holds a (before, after) pair for each padded dimension, starting from the last dimension.
    for dim, before, after in zip(range(x.ndim - 1, -1, -1), amounts[::2], amounts[1::2], strict=False):
        positions = np.pad(np.arange(x.shape[dim]), (before, after), numpy_mode)
        start = [_margin(x, dim, positions[:before])] if before else []
        end = [_margin(x, dim, positions[-after:])] if after else []
        x = torch.cat([*start, x, *end], dim)
    return x


class _FlatIndex:
    """Turns `x[indices]` into one index into one dimension, which is all that the runtimes can do.

    Attributes:
        dims: The dimensions of `x` that are indexed. They are moved to the dimensions `front`, which gives `moved`.
        rows: `moved`, with the indexed dimensions flattened into one.
        position: The index into `rows`.
        own: The numbers of the dimensions of `position`: 0, 1 and so on.
        placed: Where PyTorch's indexing puts those dimensions in its result. The first is at `start`.
    """

    def __init__(self, x: Tensor, indices: Indices) -> None:
        expanded: list[Tensor | None] = []
        for index in indices:
            # A boolean mask stands for the positions of its true values: one index for each of its dimensions.
            expanded += index.nonzero().unbind(1) if index is not None and is_mask(index) else [index]
        given = {dim: index for dim, index in enumerate(expanded) if index is not None}
        self.dims, self.front = list(given), list(range(len(given)))
        self.moved = x.movedim(self.dims, self.front)
        self.rows = self.moved.flatten(0, len(given) - 1)
        # Combine the indices into one row-major position. A negative index counts from the end.
        position: Any = 0
        for dim, index in given.items():
            position = position * x.shape[dim] + torch.where(index < 0, index + x.shape[dim], index).long()
        self.position: Tensor = position
        # As in NumPy, neighbouring indices leave their result in place, and scattered ones put it first.
        self.start = self.dims[0] if self.dims[-1] - self.dims[0] == len(given) - 1 else 0
        self.own = list(range(self.position.ndim))
        self.placed = [self.start + dim for dim in self.own]


@decomposes(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: Indices) -> Tensor:
    """Compute `x[indices]` with one `index_select`."""
    flat = _FlatIndex(x, indices)
    picked = flat.rows.index_select(0, flat.position.flatten()).reshape((*flat.position.shape, *flat.rows.shape[1:]))
    return picked.movedim(flat.own, flat.placed)


@decomposes(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    """Compute `x[indices] = values`, or `+=` with `accumulate`, on a copy of `x`."""
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and values.ndim == 0:
        # `x[mask] = number` needs only a `where`. The mask gets trailing dimensions of 1, to broadcast against `x`.
        return torch.where(mask[(..., *[None] * (x.ndim - mask.ndim))], x + values if accumulate else values, x)
    flat = _FlatIndex(x, indices)
    rest = flat.rows.shape[1:]
    # Broadcast `values` to the shape of `x[indices]`, and then rearrange them to match `flat.rows`.
    values = values.expand((*rest[: flat.start], *flat.position.shape, *rest[flat.start :]))
    values = values.movedim(flat.placed, flat.own).reshape(flat.position.numel(), *rest).to(x.dtype)
    position = flat.position.reshape(flat.position.numel(), *[1] * len(rest)).expand(values.shape)
    rows = flat.rows.scatter_add(0, position, values) if accumulate else flat.rows.scatter(0, position, values)
    return rows.reshape(flat.moved.shape).movedim(flat.front, flat.dims).contiguous()


@decomposes_layer(aten.take_along_dim.default)
def take_along_dim(x: Tensor, index: Tensor, dim: int | None = None) -> Any:
    """Gather along `dim`, after broadcasting the other dimensions. As in PyTorch, each index is wrapped into range.

    PyTorch's own version would tie the trace to one batch size.
    """
    if dim is None:
        return NotImplemented
    x, index = x.movedim(dim, -1), index.movedim(dim, -1)
    rest = torch.broadcast_shapes(x.shape[:-1], index.shape[:-1])
    return x.expand(*rest, -1).gather(-1, index.expand(*rest, -1) % x.shape[-1]).movedim(-1, dim)


@decomposes(aten.slice_scatter.default)
def slice_scatter(x: Tensor, part: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    """Return `x` with a slice replaced by `part`, by joining pieces rather than scattering."""
    dim %= x.ndim
    if step == 1:
        start = 0 if start is None else start
        if start < 0:
            start = torch.sym_max(start + x.shape[dim], 0)
        return torch.cat([aten.slice(x, dim, 0, start), part, aten.slice(x, dim, start + part.shape[dim])], dim)
    # Append `part` to `x`, and gather with the slice's positions pointing into the appended values.
    size, joined = x.shape[dim], torch.cat([x, part], dim)
    if is_static(size, start or 0, end or 0, step):
        positions = np.arange(size)
        positions[start:end:step] = size + np.arange(part.shape[dim])
        return select(joined, dim, positions)
    # The positions depend on the batch's size or its length, so the graph computes them.
    own = torch.arange(size)
    sources = own.scatter(0, aten.slice(own, 0, start, end, step), size + torch.arange(part.shape[dim]))
    return joined.index_select(dim, sources)


@decomposes(aten.select_scatter.default)
def select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    # No end is needed, as with a step of 1 `slice_scatter` takes the length from the part.
    return slice_scatter(x, part.unsqueeze(dim), dim, index)


OPERATORS |= {
    each: partial(computed_at_export, each) for each in (aten.tril_indices.default, aten.triu_indices.default)
}


@decomposes(aten.flip.default)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, x.shape[dim] - 1 - torch.arange(x.shape[dim]))
    return x


@decomposes(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Roll along the batch by a gather, as conversion to ONNX lacks the remainder of sizes that PyTorch would use.

    PyTorch's version does all else, and comes back here for each of several `dims`.
    """
    if len(dims) != 1 or not row_symbols(x.shape[dims[0]]):
        return torch._refs.roll(x, tuple(shifts), tuple(dims))
    rows = x.shape[dims[0]]
    return x.index_select(dims[0], (torch.arange(rows) - shifts[0]) % rows)


@decomposes(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    """Sort by asking `topk` for all the values, as ONNX has no operator that sorts."""
    keys = x.int() if x.dtype == torch.bool else x  # topk takes no booleans
    values, indices = keys.topk(x.shape[dim], dim, largest=descending)
    return values.to(x.dtype), indices


@decomposes_layer(aten.masked_scatter.default)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Fill the places that `mask` marks with the first values of `source`, in order."""
    x, mask = torch.broadcast_tensors(x, mask)
    # The running count of the marks is the position in `source`, counted from 1. Other places read the first value.
    positions = (mask.flatten().cumsum(0) - 1) * mask.flatten()
    return torch.where(mask, source.flatten().index_select(0, positions).reshape(x.shape), x)


@decomposes_layer(aten.masked_select.default)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask) if x.shape != mask.shape else (x, mask)
    return x[mask]
