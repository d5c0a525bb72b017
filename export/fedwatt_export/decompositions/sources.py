"""Lets a layer's decomposition see what the layer before it was given, so that the two can be computed together.

The first layer's own result is still traced. If nothing else reads it, it is pruned from the graph.
"""

from typing import Any

from torch import Tensor


def _versions(*values: Any) -> list[int]:
    """Return each tensor's count of in-place changes. Those made in inference mode have none."""
    return [each._version for each in values if isinstance(each, Tensor) and not each.is_inference()]


def note_sources(y: Any, layer: str, *sources: Any) -> Any:
    """Note that `y` is the result of this kind of `layer` on the `sources`, and return it."""
    y.made_by = layer, sources, _versions(y, *sources)
    return y


def sources_of(y: Tensor, layer: str) -> tuple[Any, ...]:
    """Return what this kind of `layer` made `y` from, or nothing if it did not or if a tensor has changed since."""
    maker, sources, versions = getattr(y, "made_by", (None, (), None))
    return sources if maker == layer and versions == _versions(y, *sources) else ()
