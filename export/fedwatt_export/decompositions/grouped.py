"""Depthwise and other grouped convolutions as batches of small matrix products, one for each group.

The runtimes' own Conv is several times slower for these, above all in the backward pass. `tiles` explains the method,
and `channels_first` the layout. The backward pass gathers patches of the output's gradient, so it needs no scatter, and
nothing is kept for it but the input.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwatt_export.decompositions.channels_first import from_stored, stored_places, stored_tile, to_stored
from fedwatt_export.decompositions.gather import MAX_POSITIONS, PADDING, Positions, overlaps, select, untiled
from fedwatt_export.decompositions.tiles import Direction, Tiling

RUN_LENGTHS = 4, 2  # tiles are interleaved from the quarters or the halves of a map
MAX_TAPS = 128  # a table of taps times a matrix's entries is held in memory, so larger kernels use the runtime's Conv
MAX_TILING_GROWTH = 32  # as do long kernels over wide groups, whose patches exceed this many times a map's memory


def suits(layer: Direction) -> bool:
    """Return whether this method takes the convolution whose forward pass is `layer`."""
    taps = math.prod(axis.kernel for axis in layer.axes)
    if layer.groups == 1 or taps > MAX_TAPS or taps * math.prod(layer.written_sizes) > MAX_POSITIONS:
        return False
    return max(layer.patch_growth(), layer.opposite().patch_growth()) <= MAX_TILING_GROWTH


def _stored_tiling(direction: Direction) -> Tiling:
    """Return the cheapest tiling, with places in the stored maps instead of pixels."""
    _, tile = direction.best_tile(stored_tile(direction.written_sizes))
    writes, reads, taps = direction.tiling(tile)
    writes, reads = stored_places(writes, direction.written_sizes), stored_places(reads, direction.read_sizes)
    if writes.shape[1] > 1:
        return Tiling(writes, reads, taps)
    # A single tile and its patch may be in any order. In the stored order, they need no gather.
    rows, columns = np.argsort(writes[:, 0]), np.argsort(reads[:, 0])
    return Tiling(writes[rows], reads[columns], taps[rows][:, columns])


def _spreading(taps: Positions, count: int, like: Tensor) -> Tensor:
    """Return the 0s and 1s by which a row of `count` weights is spread over a matrix that has these `taps`."""
    return (torch.tensor(np.arange(count)[:, None]) == torch.tensor(taps.ravel())).to(like.dtype)


def _select_in_runs(x: Tensor, places: Positions) -> Tensor:
    """Return the values of a stored map at `places`, in that order, but in no particular shape after the channels.

    ONNX Runtime takes as long over each index as over copying dozens of values, and one place has only a batch of them.
    So runs of neighbouring places are moved whole, if that saves enough indices. Any run that `x` does not have is
    gathered first, and appended to `x`.
    """
    channels, size, batch = x.shape
    for length in RUN_LENGTHS:
        if size % length or len(places) % length:
            continue
        runs = places.reshape(-1, length)
        is_whole = (runs == runs[:, :1] // length * length + np.arange(length)).all(1) & (runs[:, 0] != PADDING)
        broken, which = np.unique(runs[~is_whole], axis=0, return_inverse=True)
        if 0 < 2 * broken.size < len(places) - len(runs):
            is_inside = torch.tensor(broken.reshape(-1, 1) != PADDING, dtype=x.dtype).expand(-1, batch).flatten()
            appended = select(x, 1, broken.ravel().clip(0)).flatten(1) * is_inside
            sources = runs[:, 0] // length
            sources[~is_whole] = size // length + which.ravel()
            by_run = torch.cat([x.flatten(1), appended], 1).reshape(channels, size // length + len(broken), -1)
            return select(by_run, 1, sources)
    return select(x, 1, places)


def _gathered(x: Tensor, places: Positions, groups: int) -> Tensor:
    """Return the tiles or patches at `places`, as (group, channel and place within one, tile and batch)."""
    rows = x.shape[0] // groups * places.shape[0]
    return _select_in_runs(x, places.ravel()).reshape(groups, rows, places.shape[1] * x.shape[2])


def _products(weight: Tensor, taps: Positions, columns: Tensor) -> Tensor:
    """Multiply by matrices of these `taps`. `weight` is (group, channel written, channel read, tap)."""
    groups, written, read, count = weight.shape
    entries = weight.reshape(-1, count) @ _spreading(taps, count, weight)
    matrices = entries.reshape(groups, written, read, *taps.shape).transpose(2, 3)
    return torch.bmm(matrices.reshape(groups, -1, columns.shape[1]), columns)


def _from_patches(weight: Tensor, patches: Tensor, tiling: Tiling, batch: int) -> Tensor:
    """Return the stored map that the `patches` give."""
    tiles = _products(weight, tiling.taps, patches).reshape(-1, tiling.writes.size, batch)
    return untiled(tiles, 1, tiling.writes)


def _by_overlap_add(weight: Tensor, x: Tensor, backwards: Tiling, pixels: int) -> Tensor:
    """Compute the forward pass as the transpose of the backward one: each tile of `x` adds to a patch of the output.

    After a stride the output has few pixels, so these patches are cheaper to gather than those of the input.
    """
    parts = _products(weight, backwards.taps.T, _gathered(x, backwards.writes, len(weight)))
    sources = overlaps(backwards.reads, pixels)
    gathered = _select_in_runs(parts.reshape(-1, backwards.reads.size, x.shape[2]), sources.ravel())
    return gathered.reshape(len(gathered), len(sources), -1).sum(1).reshape(len(gathered), pixels, -1)


class _Grouped(torch.autograd.Function):
    """Convolves the stored map `x` with `weight`, which is (group, output channel, input channel, tap)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Direction) -> Tensor:
        ctx.tiling = _stored_tiling(layer.opposite())
        ctx.save_for_backward(x, weight)
        if layer.prefers_overlap_add(stored_tile(layer.read_sizes), stored_tile(layer.written_sizes)):
            return _by_overlap_add(weight, x, ctx.tiling, math.prod(layer.written_sizes)).clone()
        tiling = _stored_tiling(layer)
        return _from_patches(weight, _gathered(x, tiling.reads, len(weight)), tiling, x.shape[2]).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), tiling = ctx.saved_tensors, ctx.tiling
        groups, outputs, inputs, count = weight.shape
        patches, grad_x, grad_weight = _gathered(grad, tiling.reads, groups), None, None
        if ctx.needs_input_grad[1]:
            # This is the gradient of each entry of the matrices. A tap's is the sum over the entries that hold it.
            entries = torch.bmm(patches, _gathered(x, tiling.writes, groups).transpose(1, 2))
            entries = entries.reshape(groups, outputs, len(tiling.reads), inputs, -1).transpose(2, 3)
            sums = entries.reshape(-1, tiling.taps.size) @ _spreading(tiling.taps.T, count, weight).t()
            grad_weight = sums.reshape(weight.shape)
        if ctx.needs_input_grad[0]:
            grad_x = _from_patches(weight.transpose(1, 2), patches, tiling, x.shape[2])
        return grad_x, grad_weight, None


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, layer: Direction) -> Tensor:
    """Compute the convolution whose forward pass is `layer`."""
    by_group = weight.reshape(layer.groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    y = _Grouped.apply(to_stored(x), by_group, layer)
    return from_stored(y if bias is None else y.flatten(1) + bias[:, None], layer.written_sizes, x.shape[0])
