"""The layout (channels, pixels, batch), for the maps that a grouped convolution reads or writes.

Each channel is then one long run of memory. A depthwise convolution is a batch of matrix products, one for each
channel, and BatchNorm needs few passes. The pixels are stored in *tile order*, which is the order that those products
give: see `tiles`. The layers in between do not care about that order, so `passes.tile_order` keeps it from layer to
layer.

The layout depends only on a map's size, so neighbouring layers agree on it. Other maps are stored with their pixels
first: see `gather.pixels_first`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwatt_export.decompositions.gather import PADDING, Positions, select
from fedwatt_export.decompositions.kernels import define
from fedwatt_export.decompositions.registry import EXECUTORCH
from fedwatt_export.decompositions.tiles import Shape, tile_order
from fedwatt_export.graph import is_static

_stored_tiles: ContextVar[Mapping[Shape, Shape]] = ContextVar("stored_tiles")


@contextmanager
def storing(tiles: Mapping[Shape, Shape]) -> Iterator[None]:
    """Inside this block, store the maps of these sizes with their channels first, in the order of these tiles."""
    token = _stored_tiles.set(tiles)
    try:
        yield
    finally:
        _stored_tiles.reset(token)


def is_in_use() -> bool:
    """Return whether any map has this layout."""
    return bool(_stored_tiles.get({}))


def is_channels_first(sizes: Sequence[int]) -> bool:
    """Return whether maps of this size have this layout."""
    return is_static(*sizes) and tuple(sizes) in _stored_tiles.get({})


def stored_tile(sizes: Sequence[int]) -> Shape:
    """Return the tile in whose order such maps are stored. A tile of one pixel leaves the order as it is."""
    return _stored_tiles.get({}).get(tuple(sizes), (1,) * len(sizes))


def stored_pixels(sizes: Sequence[int]) -> Positions:
    """Return the pixel that is stored at each place."""
    return tile_order(tuple(sizes), stored_tile(sizes))


def stored_places(pixels: Positions, sizes: Sequence[int]) -> Positions:
    """Return the place at which each of `pixels` is stored. PADDING stays as it is."""
    return np.where(pixels == PADDING, PADDING, np.argsort(stored_pixels(sizes))[pixels])


def reorder_sources(sizes: Sequence[int], tile: Sequence[int], into_tiles: bool) -> Positions:
    """Return the place from which `reorder` takes each pixel."""
    order = tile_order(tuple(sizes), tuple(tile))
    return order if into_tiles else np.argsort(order)


def _reordered(x: Tensor, tile: Sequence[int], into_tiles: bool) -> Tensor:
    return select(x.flatten(1, -2), 1, reorder_sources(x.shape[1:-1], tile, into_tiles)).reshape(x.shape).clone()


# Moves the pixels of (channels, *sizes, batch) into tile order or back. The shape stays the same.
reorder = define("reorder(Tensor x, int[] tile, bool into_tiles) -> Tensor", _reordered)
del EXECUTORCH.operators[reorder]  # `passes.tile_order` must find it in every trace


class _Reorder(torch.autograd.Function):
    """`reorder` by the map's stored tile, with the opposite move as its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tile: Shape, into_tiles: bool) -> Any:
        ctx.opposite = tile, not into_tiles
        return reorder(x, tile, into_tiles)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Reorder.apply(grad, *ctx.opposite), None, None


def to_stored(x: Tensor) -> Tensor:
    """Turn (batch, channels, *sizes) into (channels, pixels, batch)."""
    stored: Tensor = _Reorder.apply(x.movedim(0, -1), stored_tile(x.shape[2:]), True)
    return stored.flatten(1, -2)


def from_stored(x: Tensor, sizes: Sequence[int], batch: int) -> Tensor:
    """Undo `to_stored`. The axes of `x` after the first may be flattened."""
    ordered: Tensor = _Reorder.apply(x.reshape(x.shape[0], *sizes, batch), stored_tile(sizes), False)
    return ordered.movedim(-1, 0).contiguous()
