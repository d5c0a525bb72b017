"""Lets a layer's decomposition see what the layer before it was given, so that the two can be computed together.

The first layer's own result is still traced. If nothing else reads it, it is pruned from the graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from fedwatt_export.tracing.recorder import Recorder


def _state(y: Tensor, sources: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return what changes if the model does anything to the values of `y`, or to its gradient, between the layers."""
    # A version counts in-place changes. Tensors made in inference mode have none.
    versions = [each._version for each in (y, *sources) if isinstance(each, Tensor) and not each.is_inference()]
    # A change through `.data` is not counted, but the trace shows that it has read the tensor.
    node = Recorder.active().node_of(y) if isinstance(y, FakeTensor) else None
    return versions, node and len(node.users), y.grad_fn, len(y._backward_hooks or ()), torch.is_grad_enabled()


def note_sources(y: Any, layer: str, *sources: Any) -> Any:
    """Note that `y` is the result of this kind of `layer` on the `sources`, and return it."""
    y.made_by = layer, sources, _state(y, sources)
    return y


def sources_of(y: Tensor, layer: str) -> tuple[Any, ...]:
    """Return what this kind of `layer` made `y` from, if `y` has come straight from there. Otherwise return nothing."""
    maker, sources, state = getattr(y, "made_by", (None, (), None))
    return sources if maker == layer and state == _state(y, sources) else ()
