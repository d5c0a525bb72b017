"""Cuts a grouped convolution into tiles, and chooses their size. This is arithmetic on positions, with no tensors.

A *map* is the grid of pixels of one channel, and a *tile* is a small block of it. The *patch* of a tile is the pixels
of the other map that the tile depends on. Forwards, tiles of the output depend on patches of the input. Backwards,
tiles of the input's gradient depend on patches of the output's. Either way, every tile is the same small matrix times
its patch, and each entry of that matrix is a *tap* (one position in the kernel) or zero.

A larger tile gathers fewer pixels twice, but multiplies by more zeros. The size is the one with the least estimated
cost.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from fedwatt_export.decompositions.gather import PADDING, Positions, across_axes, windows
from fedwatt_export.graph import Geometry

Shape = tuple[int, ...]
MAX_TILE = 16  # the most pixels along one axis of a tile
MOVE_COST = 24  # gathering a value takes about as long as this many multiply-adds in a matrix product
USUAL_ROWS = 16  # the batch for which costs are estimated


class Axis(NamedTuple):
    """How a convolution moves along one axis, which has `size` pixels in the input."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int
    end_padding: int

    @property
    def outputs(self) -> int:
        padded = self.padding + self.size + self.end_padding
        return (padded - self.dilation * (self.kernel - 1) - 1) // self.stride + 1


class Tiling(NamedTuple):
    """The tiles of one direction of a convolution. Any of these positions may be PADDING."""

    writes: Positions  # the pixel for each (place in a tile, tile)
    reads: Positions  # the pixel for each (place in a patch, tile)
    taps: Positions  # the tap for each (place in a tile, place in a patch)


@cache
def _axis_tiling(axis: Axis, backwards: bool, tile: int) -> Tiling:
    """Return the tiles along one axis. Backwards, `tile` must be a multiple of the stride or cover the whole axis."""
    places, reaches = np.arange(tile)[:, None], np.arange(axis.kernel) * axis.dilation - axis.padding
    # `sources[place, tap]` is the pixel that the first tile reads. Each later tile reads `step` pixels further on.
    if backwards:
        written, read, step = axis.size, axis.outputs, tile // axis.stride
        sources, remainders = np.divmod(places - reaches, axis.stride)
    else:
        written, read, step = axis.outputs, axis.size, tile * axis.stride
        sources = places * axis.stride + reaches
        remainders = np.zeros_like(sources)  # only backwards can a tap fall between two pixels
    count = math.ceil(written / tile)
    reads = np.unique(sources)[:, None] + np.arange(count) * step
    is_inside = (reads >= 0) & (reads < read)
    uses = (sources[:, None] == reads[:, :1]) & (remainders[:, None] == 0)  # by (place in tile, place in patch, tap)
    # The patch leaves out what no tile needs, but is never empty.
    is_needed = is_inside.any(1) & uses.any((0, 2))
    is_needed[0] |= not is_needed.any()
    taps = np.where(uses.any(2), uses.argmax(2), PADDING)
    reads = np.where(is_inside, reads, PADDING)
    return Tiling(windows(written, count, tile, tile, 0), reads[is_needed], taps[:, is_needed])


def _interleaved(tables: Sequence[Positions], sizes: Sequence[int]) -> Positions:
    """Combine a (place, tile) table for each axis, and list the same tile of each quarter of the map in turn.

    Neighbouring tiles are then neighbours in all quarters alike, so most of a patch can be gathered for all at once.
    An axis with an odd number of tiles is not halved.
    """
    halved = [
        size for table in tables for size in ((1, table.shape[1]) if table.shape[1] % 2 else (2, table.shape[1] // 2))
    ]
    tiles = np.arange(math.prod(halved)).reshape(halved)
    return across_axes(tables, sizes)[:, tiles.transpose(*range(1, tiles.ndim, 2), *range(0, tiles.ndim, 2)).ravel()]


def tile_order(sizes: Shape, tile: Shape) -> Positions:
    """Return a map's pixels, sorted by their place in a tile and then by their tile. `tile` must divide `sizes`."""
    tables = [windows(size, size // length, length, length, 0) for size, length in zip(sizes, tile, strict=True)]
    return _interleaved(tables, sizes).ravel() if math.prod(tile) > 1 else np.arange(math.prod(sizes))


class Direction(NamedTuple):
    """The forward or the backward pass of a grouped convolution, with the channels that each group reads and writes."""

    axes: tuple[Axis, ...]
    backwards: bool
    groups: int
    channels_read: int
    channels_written: int

    @property
    def read_sizes(self) -> Shape:
        return tuple(axis.outputs if self.backwards else axis.size for axis in self.axes)

    @property
    def written_sizes(self) -> Shape:
        return tuple(axis.size if self.backwards else axis.outputs for axis in self.axes)

    def opposite(self) -> "Direction":
        return Direction(self.axes, not self.backwards, self.groups, self.channels_written, self.channels_read)

    def tiling(self, tile: Shape) -> Tiling:
        writes, reads, taps = zip(*self._axis_tilings(tile), strict=True)
        kernel = [axis.kernel for axis in self.axes]
        return Tiling(
            _interleaved(writes, self.written_sizes), _interleaved(reads, self.read_sizes), across_axes(taps, kernel)
        )

    def best_tile(self, stored_tile: Shape) -> tuple[float, Shape]:
        """Return the least cost and its tile, if the written map is stored in the order of `stored_tile`."""
        cost, tile = _cheapest(self)
        # Any other tile must be gathered into the stored order. Backwards, the input is also gathered into tiles.
        values = self.channels_written * math.prod(self.written_sizes) * USUAL_ROWS
        reordered = cost + self._products * values * MOVE_COST, tile
        return min(reordered, (self.cost(stored_tile), stored_tile)) if self._allows(stored_tile) else reordered

    def cost(self, tile: Shape) -> float:
        """Estimate the multiply-adds for one group, with each gathered value counted as `MOVE_COST`."""
        patch, count = self._patches(tile)
        gathered = self.channels_read * patch * count * USUAL_ROWS if count > 1 else 0
        return self._products * self._product_cost(tile) + MOVE_COST * gathered

    def prefers_overlap_add(self, read_tile: Shape, written_tile: Shape) -> bool:
        """Return whether this forward pass is cheaper as the backward pass's transpose, given the stored tiles."""
        backwards = self.opposite()
        _, tile = backwards.best_tile(read_tile)
        # The output is gathered once for each patch that can overlap at one pixel.
        tilings = backwards._axis_tilings(tile)
        overlaps = math.prod(np.bincount(each.reads[each.reads != PADDING]).max(initial=1) for each in tilings)
        gathered = overlaps * self.channels_written * math.prod(self.written_sizes) * USUAL_ROWS
        cost = backwards._product_cost(tile) + MOVE_COST * gathered
        return bool(tile == read_tile and cost < self.best_tile(written_tile)[0])

    def patch_growth(self) -> float:
        """Return the size of the cheapest tiling's patches, as a multiple of the larger of the two maps."""
        read, written = math.prod(self.read_sizes), math.prod(self.written_sizes)
        gathered = self.channels_read * math.prod(self._patches(_cheapest(self)[1]))
        return gathered / max(self.channels_read * read, self.channels_written * written)

    def tiles(self) -> list[Shape]:
        """Return the tiles to choose from."""
        lengths = (
            range(1, min(size, max(MAX_TILE, axis.stride)) + 1)
            for axis, size in zip(self.axes, self.written_sizes, strict=True)
        )
        return list(filter(self._allows, product(*lengths)))

    @property
    def _products(self) -> int:
        """Backwards, the same patches give both the input's gradient and the weight's."""
        return 2 if self.backwards else 1

    def _patches(self, tile: Shape) -> tuple[int, ...]:
        """Return the pixels in a patch, and the number of patches."""
        return tuple(math.prod(each.reads.shape[dim] for each in self._axis_tilings(tile)) for dim in (0, 1))

    def _product_cost(self, tile: Shape) -> int:
        patch, count = self._patches(tile)
        columns = count * USUAL_ROWS + math.prod(axis.kernel for axis in self.axes)  # the taps are to fill the matrix
        return math.prod(tile) * patch * self.channels_read * self.channels_written * columns

    def _allows(self, tile: Shape) -> bool:
        pairs = zip(self.axes, tile, strict=True)
        return not self.backwards or all(length % axis.stride == 0 or length == axis.size for axis, length in pairs)

    def _axis_tilings(self, tile: Shape) -> list[Tiling]:
        return [_axis_tiling(axis, self.backwards, length) for axis, length in zip(self.axes, tile, strict=True)]


@cache
def _cheapest(direction: Direction) -> tuple[float, Shape]:
    return min((direction.cost(tile), tile) for tile in direction.tiles())


def forward_direction(x_shape: Sequence[int], weight_shape: Sequence[int], geometry: Geometry) -> Direction:
    """Return the forward pass of a convolution with these shapes."""
    stride, padding, dilation, *_ = geometry
    axes = map(Axis, x_shape[2:], weight_shape[2:], stride, padding, dilation, padding)
    return Direction(tuple(axes), False, geometry.groups, weight_shape[1], weight_shape[0] // geometry.groups)


def stored_tiles(layers: Iterable[Direction]) -> dict[Shape, Shape]:
    """Return, for each size of map that the layers read or write, the tile by whose order they are cheapest."""
    writers: dict[Shape, list[Direction]] = {}
    for layer in layers:
        for direction in layer, layer.opposite():
            writers.setdefault(direction.written_sizes, []).append(direction)

    def best(sizes: Shape) -> Shape:
        divisors = ([n for n in range(1, MAX_TILE + 1) if size % n == 0] for size in sizes)
        return min(
            product(*divisors), key=lambda tile: sum(each.groups * each.best_tile(tile)[0] for each in writers[sizes])
        )

    return {sizes: best(sizes) for sizes in writers}
