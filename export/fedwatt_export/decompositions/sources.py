"""Lets a layer's decomposition see what the layer before it was given, so that the two can be computed together.

The first layer's own result is still traced. If nothing else reads it, it is pruned from the graph.
"""

from typing import Any

from torch import Tensor


def note_sources(y: Any, layer: str, *sources: Tensor) -> Any:
    """Note that `y` is the result of this kind of `layer` on the `sources`, and return it."""
    # PyTorch raises a tensor's `_version` at each in-place change.
    y.made_by = layer, sources, [each._version for each in (y, *sources)]
    return y


def sources_of(y: Tensor, layer: str) -> tuple[Tensor, ...]:
    """Return what this kind of `layer` made `y` from, or nothing if it did not or if a tensor has changed since."""
    maker, sources, versions = getattr(y, "made_by", (None, (), None))
    return sources if maker == layer and versions == [each._version for each in (y, *sources)] else ()
