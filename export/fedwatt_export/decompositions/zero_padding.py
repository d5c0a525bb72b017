"""Lets a convolution take over the zeros that `F.pad` put around its input.

Networks that come from TensorFlow pad in this way, as do causal ones. The padded map has a size of its own, so it would
have to be copied out of its layout and into another, in both passes.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fedwatt_export.decompositions.registry import built_in, decomposes_layer
from fedwatt_export.decompositions.sources import note_sources, sources_of
from fedwatt_export.decompositions.tiles import Direction
from fedwatt_export.graph import aten, is_static


def note_padding(y: Tensor, x: Tensor, amounts: Sequence[int], value: float = 0) -> Any:
    """Return `y`, which is `x` padded. If only zeros were added, and only around the pixels, note that."""
    if value != 0 or not is_static(*amounts) or min(amounts, default=0) < 0 or any(amounts[2 * (x.ndim - 2) :]):
        return y
    # `amounts` holds a (before, after) pair for each padded dimension, starting from the last dimension.
    pairs = [*zip(amounts[::2], amounts[1::2], strict=True), *[(0, 0)] * x.ndim]
    return note_sources(y, "padding", x, pairs[: x.ndim - 2][::-1])


@decomposes_layer(aten.constant_pad_nd.default)
def constant_pad(*arguments: Any) -> Any:
    return note_padding(built_in(aten.constant_pad_nd.default, *arguments), *arguments)


def before_padding(x: Tensor, layer: Direction) -> tuple[Tensor, Direction]:
    """Return `x` as it was before any `F.pad`, and the layer that gives the same result from that."""
    sources = sources_of(x, "padding")
    if not sources or 0 in sources[0].shape[2:]:
        return x, layer
    unpadded, pairs = sources
    axes = (
        axis._replace(size=size, padding=axis.padding + before, end_padding=axis.end_padding + after)
        for axis, size, (before, after) in zip(layer.axes, unpadded.shape[2:], pairs, strict=True)
    )
    return unpadded, layer._replace(axes=tuple(axes))
