"""Finds the tensors of the user's model, and lets export run the model on other tensors without changing it.

A deep copy of the model would not do: a loss or a lambda that closes over the model would go on seeing the original.
So the user's own module objects are used, with their attributes swapped for private copies while they run.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args

from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from fedwatt_export.errors import warn
from fedwatt_wire.manifest import DType


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters, then the buffers, by name. A tied tensor appears once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def frozen_parts(model: nn.Module) -> dict[str, nn.Module]:
    """Return, by name, the outermost layers that have parameters, none of which trains."""
    parts: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        if any(parameter.requires_grad for parameter in child.parameters()):
            parts |= {f"{name}.{inner}": part for inner, part in frozen_parts(child).items()}
        elif next(child.parameters(), None) is not None:
            parts[name] = child
    return parts


def _copied(value: Any, replacements: Mapping[int, Tensor]) -> Any:
    """Copy an attribute's tensors and built-in containers, putting in `replacements` by `id`. Share all else."""
    if isinstance(value, Tensor):
        return replacements[id(value)] if id(value) in replacements else value.detach().cpu().clone()
    if type(value) in (dict, OrderedDict):
        return type(value)([(key, _copied(item, replacements)) for key, item in value.items()] if value else ())
    if type(value) in (list, tuple):
        return type(value)([_copied(item, replacements) for item in value])
    return copy.copy(value) if type(value) is set else value


class ModelState:
    """A private copy of every layer's attributes, with `tensors` in place of the parameters and buffers.

    The model uses this state only inside `with state.active():`. Afterwards, `state.tensors` holds any changes that
    running it made, such as BatchNorm's new statistics. With None for `training`, every layer keeps its mode.
    """

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor], *, training: bool | None = True) -> None:
        self._model, self.tensors = model, dict(tensors)
        replacements = {id(tensor): tensors[name] for name, tensor in tensors_of(model).items()}

        # A tensor that is a plain attribute is a constant, and must stay a real one while a trace runs.
        with _disable_current_modes():
            self._attributes = {module: _copied(vars(module), replacements) for module in model.modules()}
        # A layer that the user put in evaluation mode inside a training model stays in that mode.
        # So the mode is set only for evaluation, or to train a model that is in evaluation mode as a whole.
        if training is not None and not (training and model.training):
            # The frozen parts of such a model stay as they are, so that their features are fixed.
            kept = frozen_parts(model).values() if training else ()
            modes = {layer: layer.training for part in kept for layer in part.modules()}
            with self.active():
                model.train(training)
                for layer, mode in modes.items():
                    layer.training = mode

    @contextmanager
    def active(self) -> Iterator[None]:
        """Swap this state into the user's model, and swap the model's own back in afterwards."""
        originals = {module: vars(module) for module in self._attributes}
        try:
            for module, attributes in self._attributes.items():
                object.__setattr__(module, "__dict__", attributes)
            yield
            # A buffer may have been replaced rather than changed in place.
            self.tensors |= {name: tensor for name, tensor in self._model.named_buffers() if name in self.tensors}
        finally:
            for module, attributes in originals.items():
                object.__setattr__(module, "__dict__", attributes)


def extra_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the constant tensors in the model's `state_dict` that are neither parameters nor buffers.

    A bundle keeps them, so that `load_state_dict` finds every key. Warn of any other such entry: a safetensors file
    cannot hold a Python object, and a value that is computed from the weights would be out of date after training.
    """
    tensors = tensors_of(model)
    own = {id(tensor) for tensor in tensors.values()}
    extra = {key: value for key, value in model.state_dict(keep_vars=True).items() if id(value) not in own}
    if not extra:
        return {}
    # Add 1 to every weight. An entry of the `state_dict` that stays the same is not computed from the weights.
    with ModelState(model, {name: (t.detach().cpu() + 1).to(t.dtype) for name, t in tensors.items()}).active():
        on_other_weights = model.state_dict()
    kept = {
        key: value.detach().cpu().clone()
        for key, value in extra.items()
        if isinstance(value, Tensor)
        and str(value.dtype).removeprefix("torch.") in get_args(DType)
        and key not in tensors
        and value.cpu().equal(on_other_weights[key].cpu())
    }
    if lacking := [key for key in extra if key not in kept]:
        warn(
            f"model.safetensors will lack {', '.join(lacking)}, as it holds only parameters, buffers and constant "
            "tensors; load it with load_state_dict(..., strict=False)"
        )
    return kept
