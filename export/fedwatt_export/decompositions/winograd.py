"""Convolution by Winograd's minimal filtering, which needs fewer multiplications than the direct method.

The output is cut into small tiles. The patch of input behind each tile, and the kernel, are transformed by small fixed
matrices. One batched matrix product then sums over the channels, and a third transform gives each tile's outputs.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedwatt_export.decompositions.gather import across_axes, select, untiled, windows
from fedwatt_export.graph import Sizes

MAX_KERNEL = 5  # the longest kernel, along one axis, that `_POINTS` has enough points for
MAX_TILE = 4  # the most outputs along one axis of a tile
MAX_BAND_VALUES = 2**21  # the most values of transformed kernels that are held at once
# The finite interpolation points for each patch size (tile + kernel - 1). One more point lies at infinity. Larger
# patches lose too many digits in float32.
_POINTS = {
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0.5, -0.5, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0, 1, -1, 0.5, -0.5, 2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}


@functools.cache
def transforms(tile: int, kernel: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return matrices (d, g, a) such that a @ ((g @ w) * (d @ x)) is `tile` outputs of x correlated with w.

    They transform the data, the kernel and the result, in that order. `kernel` is the length of w.
    """
    if kernel == 1:
        return np.eye(1), np.eye(1), np.eye(1)
    points = _POINTS[tile + kernel - 1]

    def evaluate(length: int) -> NDArray[Any]:  # a polynomial at each point, and at infinity
        return np.vstack([np.vander(np.array(points, float), length, increasing=True), np.eye(length)[-1]])

    # With the denominators moved to the kernel's side, the data's transform is exact in binary.
    scale = np.array([*(math.prod(p - q for q in points if q != p) for p in points), 1.0])[:, None]
    data = np.round(np.linalg.inv(evaluate(len(points) + 1)).T * scale, 12)
    return data, evaluate(kernel) / scale, evaluate(tile).T


def _tile(outputs: int, kernel: int) -> int:
    """Return the tile size that needs the fewest products along one axis."""
    if kernel == 1:
        return 1
    return min(range(2, MAX_TILE + 1), key=lambda tile: math.ceil(outputs / tile) * (tile + kernel - 1))


class _Tiling:
    """The tiles of one convolution of stride 1, and their transforms. Tensors are (pixels, batch, channels)."""

    def __init__(self, sizes: Sizes, kernel: Sizes, padding: Sizes) -> None:
        self.outputs = [size + 2 * pad - length + 1 for size, length, pad in zip(sizes, kernel, padding, strict=True)]
        tiles = list(map(_tile, self.outputs, kernel))
        counts = [math.ceil(size / tile) for size, tile in zip(self.outputs, tiles, strict=True)]
        self._data, filters, self._results = zip(*map(transforms, tiles, kernel), strict=True)
        self.filters = functools.reduce(np.kron, filters)
        # The input pixels of each patch and the output pixels of each tile, as (place within it, tile) tables.
        self._reads = across_axes(list(map(windows, sizes, counts, map(len, filters), tiles, padding)), sizes)
        self._writes = across_axes(
            list(map(windows, self.outputs, counts, tiles, tiles, [0] * len(tiles))), self.outputs
        )

    def patches(self, x: Tensor) -> Tensor:
        """Return the input's transformed patches, as (place in a patch, tile and batch, channel)."""
        return _along_axes(self._data, select(x, 0, self._reads)).reshape(len(self._reads), -1, x.shape[2])

    def bands(self, weight: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield some rows of the kernel's transform, and the same places of each of the transformed `tensors`.

        A wide layer's transformed kernels are several times its weight, so they are made and used a band at a time.
        """
        rows = max(MAX_BAND_VALUES // (weight.shape[0] * weight.shape[1]), 1)
        for at in range(0, len(self.filters), rows):
            yield torch.tensor(self.filters[at : at + rows], dtype=weight.dtype), *(x[at : at + rows] for x in tensors)

    def pixels(self, products: Tensor, batch: int) -> Tensor:
        """Return the output, given the products of the patches and the kernels."""
        tiled = _along_axes(self._results, products).reshape(self._writes.size, batch, products.shape[2])
        return untiled(tiled, 0, self._writes)

    def products(self, y: Tensor) -> Tensor:
        """Apply the transpose of `pixels`."""
        tiles = select(y, 0, self._writes)
        return _along_axes([each.T for each in self._results], tiles).reshape(len(self._reads), -1, y.shape[2])


def _kernels(filters: Tensor, weight: Tensor) -> Tensor:
    """Return the transformed kernels, as (place in a patch, output channel, input channel) of the layer."""
    return (filters @ weight.reshape(-1, filters.shape[1]).t()).reshape(-1, *weight.shape[:2])


def _along_axes(matrices: Sequence[NDArray[Any]], x: Tensor) -> Tensor:
    """Multiply the leading axes of `x`, which may be flattened, each by its matrix."""
    done = 1
    for matrix in (each for each in matrices if each.size > 1):
        factor = torch.tensor(matrix, dtype=x.dtype).expand(done, -1, -1)
        x, done = torch.bmm(factor, x.reshape(done, matrix.shape[1], -1)), done * len(matrix)
    return x


class _Winograd(torch.autograd.Function):
    """A convolution that keeps only its input for the backward pass, as the transformed patches are much larger.

    The input's gradient is a convolution of the output's gradient with the flipped kernel. That is linear in the kernel
    too, so the weight's gradient comes from the same patches.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, forwards: _Tiling, backwards: _Tiling) -> Tensor:
        ctx.tiling = backwards
        ctx.save_for_backward(x, weight)
        bands = forwards.bands(weight, forwards.patches(x))
        products = torch.cat([patches @ _kernels(filters, weight).transpose(1, 2) for filters, patches in bands])
        return forwards.pixels(products, x.shape[1]).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), tiling = ctx.saved_tensors, ctx.tiling
        patches, grad_x, grad_weight = tiling.patches(grad), None, None
        if ctx.needs_input_grad[1]:
            bands = tiling.bands(weight, patches, tiling.products(x))
            by_tap = (filters.t() @ (a.transpose(1, 2) @ b).flatten(1) for filters, a, b in bands)
            grad_weight = functools.reduce(torch.add, by_tap).t().reshape(weight.shape)
        if ctx.needs_input_grad[0]:
            products = [part @ _kernels(filters, weight) for filters, part in tiling.bands(weight, patches)]
            grad_x = tiling.pixels(torch.cat(products), x.shape[1])
        return grad_x, grad_weight, None, None


def convolve(x: Tensor, weight: Tensor, padding: Sizes) -> Any:
    """Convolve with stride 1. `x` is (*sizes, batch, channels), and the result is (pixels, batch, channels)."""
    kernel = weight.shape[2:]
    forwards = _Tiling(x.shape[:-2], kernel, padding)
    backwards = _Tiling(
        forwards.outputs, kernel, [length - 1 - pad for length, pad in zip(kernel, padding, strict=True)]
    )
    backwards.filters = backwards.filters[:, ::-1].copy()  # which flips the kernel
    return _Winograd.apply(x.flatten(0, -3), weight, forwards, backwards)
