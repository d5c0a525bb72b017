"""A private instance of the user's model that borrows the user's own objects.

A deep copy would not do: a loss or lambda that closes over the model would go on seeing the original.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then buffers. A tied tensor appears once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


class Instance:
    """Has its own attributes for every module, with `state` in place of the parameters and buffers."""

    def __init__(self, model: nn.Module, state: Mapping[str, Tensor], *, training: bool = True) -> None:
        self._model, self.state = model, dict(state)
        replacements = {id(tensor): state[name] for name, tensor in tensors_of(model).items()}

        def own(value: Any) -> Any:
            if isinstance(value, Tensor):
                return replacements[id(value)] if id(value) in replacements else value.detach().cpu().clone()
            if type(value) in (dict, OrderedDict):
                return type(value)((key, own(item)) for key, item in value.items())
            if type(value) in (list, tuple):
                return type(value)(map(own, value))
            return copy.copy(value) if type(value) is set else value

        # A tensor that is a plain attribute is a constant, and must stay a real one while a trace runs.
        with unset_fake_temporarily(), disable_proxy_modes_tracing():
            self._attributes = {module: own(vars(module)) for module in model.modules()}
        # A layer that the user put in evaluation mode inside a training model stays so.
        if not (training and model.training):
            with self.active():
                model.train(training)

    @contextmanager
    def active(self) -> Iterator[nn.Module]:
        """While this lasts, the user's model is this instance."""
        originals = {module: vars(module) for module in self._attributes}
        try:
            for module, attributes in self._attributes.items():
                object.__setattr__(module, "__dict__", attributes)
            yield self._model
            # A buffer may have been replaced rather than changed in place.
            self.state |= {name: tensor for name, tensor in self._model.named_buffers() if name in self.state}
        finally:
            for module, attributes in originals.items():
                object.__setattr__(module, "__dict__", attributes)
