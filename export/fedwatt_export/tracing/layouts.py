"""Finds a model's grouped convolutions before it is traced, as the layers in front of them must know their layout."""

from contextlib import AbstractContextManager
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from fedwatt_export.decompositions import grouped
from fedwatt_export.decompositions.channels_first import storing
from fedwatt_export.decompositions.tiles import Direction, forward_direction, stored_tiles
from fedwatt_export.decompositions.zero_padding import before_padding, note_padding
from fedwatt_export.graph import Geometry, aten
from fedwatt_export.model_spec import ModelSpec


class _GroupedConvolutions(TorchDispatchMode):
    """Collects the convolutions that `decompositions.grouped` takes."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[Direction] = []
        self._paddings = WeakIdKeyDictionary()  # the arguments that gave each padded tensor

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.convolution.default:
            x, weight, _bias, *settings = args
            geometry = Geometry.of(settings, x.ndim - 2)
            if x in self._paddings:  # noted only now, as autograd had not yet seen the result of the padding
                note_padding(x, *self._paddings[x])
            _, layer = before_padding(x, forward_direction(x.shape, weight.shape, geometry))
            if not geometry.transposed and grouped.suits(layer):
                self.layers.append(layer)
        result = func(*args, **(kwargs or {}))
        if func is aten.constant_pad_nd.default:
            self._paddings[result] = args
        return result


def planned_layouts(spec: ModelSpec) -> AbstractContextManager[None]:
    """Return the context in which a trace stores the maps of the model's grouped convolutions with channels first."""
    found = _GroupedConvolutions()
    if any(tensor.ndim > 2 for tensor in spec.tensors.values()):  # or else the model has no kernels
        with spec.fresh_state(training=True).active(), found:
            spec.run(spec.example.cheap_batch())
    return storing(stored_tiles(found.layers))
