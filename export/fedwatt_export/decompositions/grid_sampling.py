"""`grid_sample` and `affine_grid`, for spatial transformers and optical flow. ONNX has no gradient for its GridSample.

A sample is a weighted sum of the pixels around a point, its *taps*. Each axis gives the positions and weights of its
own taps. These are combined, and one gather reads all the taps. Autograd derives the gradients from that: a scatter for
the input, and the weights' slopes for the grid.

The input gets a margin of zeros, which every tap outside it reads. A weight of 0 would not do, as a NaN in the grid or
in the input would then reach pixels or samples that have nothing to do with it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fedwatt_export.decompositions.constants import computed_at_export
from fedwatt_export.decompositions.registry import decomposes_layer
from fedwatt_export.graph import Sizes, aten

# ATen's numbers for the modes of interpolation, and of padding.
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_CUBIC_SLOPE = -0.75  # of PyTorch's bicubic kernel, at a distance of one pixel


def _folded_in(at: Tensor, size: int, padding: int, align_corners: bool) -> Tensor:
    """Move coordinates that lie outside an axis of `size` pixels to the place whose value they take."""
    if padding == _ZEROS:
        return at
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        # Reflections repeat after two spans. The result is the distance from the nearest repeat of the lower edge.
        at = at - low
        at = (at - 2 * span * (at.detach() / (2 * span)).round()).abs() + low
    # As in PyTorch, and unlike with `clamp`, NaN becomes 0 and a coordinate exactly on the border gets no gradient.
    at = torch.where(at > 0, at, 0)
    return torch.where(at < size - 1, at, size - 1)


def _cubic_weights(fraction: Tensor) -> list[Tensor]:
    """Return the weights of four neighbouring pixels, for a point that lies this far beyond the second."""
    sides = fraction, 1 - fraction
    near = [((_CUBIC_SLOPE + 2) * side - (_CUBIC_SLOPE + 3)) * side * side + 1 for side in sides]
    bend = _CUBIC_SLOPE * sides[0] * sides[1]
    return [bend * sides[1], *near, bend * sides[0]]


def _taps(coordinates: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Return the positions and the weights of one axis' taps, as (batch, taps, points).

    `coordinates` are (batch, 1, points), and run from -1 to 1 across the axis. Positions count from the margin.
    """
    at = (coordinates + 1) * ((size - 1) / 2) if align_corners else (coordinates + 1) * (size / 2) - 0.5
    if mode != _BICUBIC:
        at = _folded_in(at, size, padding, align_corners)
    below = at.detach().floor()
    if mode == _NEAREST:
        positions, weights = at.detach().round(), at.nan_to_num() * 0 + 1  # the grid gets a gradient, which is 0
    elif mode == _BILINEAR:
        positions, weights = torch.cat([below, below + 1], 1), torch.cat([1 - (at - below), at - below], 1)
    else:  # the padding applies to each tap, and not to the point
        positions = _folded_in(below + torch.arange(-1.0, 3.0)[:, None], size, padding, align_corners)
        weights = torch.cat(_cubic_weights(at - below), 1)
    # What NaN or a huge number becomes in a cast depends on the processor, so the clamp comes after it.
    return (positions + 1).int().clamp(0, size + 1), weights


@decomposes_layer(aten.grid_sampler.default, aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Any:
    """Sample `x` at the points of `grid`, whose last dimension lists coordinates from the last axis of `x` on."""
    batch, channels, *sizes = x.shape
    coordinates = [each[:, None] for each in reversed(grid.flatten(1, -2).transpose(1, 2).unbind(1))]
    positions, weights = _taps(coordinates[0], sizes[0], mode, padding, align_corners)
    for along_axis, size in zip(coordinates[1:], sizes[1:], strict=True):
        # Pair each tap of the axes so far with each tap of this one.
        axis_positions, axis_weights = _taps(along_axis, size, mode, padding, align_corners)
        positions = (positions[:, :, None] * (size + 2) + axis_positions[:, None]).flatten(1, 2)
        weights = (weights[:, :, None] * axis_weights[:, None]).flatten(1, 2)
    index = positions.long().flatten(1)[:, None].expand(-1, channels, -1)
    values = torch.constant_pad_nd(x, [1, 1] * len(sizes)).flatten(2).gather(2, index).unflatten(2, weights.shape[1:])
    return (values * weights[:, None]).sum(2).reshape(batch, channels, *grid.shape[1:-1])


def _pixel_centres(size: int, align_corners: bool, dtype: torch.dtype) -> Tensor:
    """Return the coordinate of each pixel of an axis, rounded as in PyTorch."""
    centres = torch.linspace(-1, 1, size, dtype=dtype) if size > 1 else torch.zeros(1, dtype=dtype)
    return centres if align_corners else centres * (size - 1) / size


@decomposes_layer(aten.affine_grid_generator.default)
def affine_grid(theta: Tensor, shape: Sizes, align_corners: bool) -> Any:
    """Apply each affine matrix in `theta` to the coordinates of every pixel of a batch of this `shape`."""
    sizes = shape[2:]
    axes = [computed_at_export(_pixel_centres, size, align_corners, theta.dtype) for size in sizes]
    rows = [*reversed(torch.meshgrid(*axes, indexing="ij")), theta.new_ones(sizes)]
    # The points come last, which is the layout that `grid_sample` works in.
    points = theta @ torch.stack(rows).reshape(len(rows), math.prod(sizes))
    return points.transpose(1, 2).contiguous().unflatten(1, sizes)
