"""Presents the user's model as devices will train it, for as long as export runs. The model itself is not changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from fedwatt_export.errors import ExportError
from fedwatt_export.inspection.example import widened
from fedwatt_export.inspection.model_state import ModelState, tensors_of
from fedwatt_export.inspection.packing import sorting_when_packing
from fedwatt_export.pretrained.settings import set_up_pretrained


@contextmanager
def prepared(model: nn.Module) -> Iterator[None]:
    """Within the block, the model is in float32, uses no gradient checkpointing, and is set up if it is pretrained."""
    if not isinstance(model, nn.Module) or any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        raise ExportError(f"the model must be a torch.nn.Module that is not scripted, not {type(model).__name__}")
    tensors = {name: _in_float32(name, tensor) for name, tensor in tensors_of(model).items()}
    with (
        ModelState(model, tensors, training=None).active(),
        _without_checkpointing(),
        sorting_when_packing(),
        _checking_ctc_labels(),
    ):
        set_up_pretrained(model)
        yield


def _in_float32(name: str, tensor: Tensor) -> Tensor:
    """Return a float32 copy of a 16-bit parameter or buffer. Any other is returned as it is."""
    if nn.parameter.is_lazy(tensor):
        raise ExportError(f"{name} is not initialised yet; run the model once before export")
    if tensor.is_meta:
        raise ExportError(f"{name} has no values, as it is on the meta device; load it with no device_map")
    if tensor._backward_hooks:
        raise ExportError(f"{name} has a gradient hook, which devices cannot run; do its work in forward")
    wide = widened(tensor.detach().cpu())
    if wide.dtype == tensor.dtype and tensor.is_cpu:
        return tensor
    return nn.Parameter(wide, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else wide


@contextmanager
def _without_checkpointing() -> Iterator[None]:
    """Make `torch.utils.checkpoint` simply call its function, which gives the same gradients and can be traced.

    Models hold their own references to `checkpoint`, so its two implementations are replaced instead.
    """

    def reentrant(function: Any, _preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    def non_reentrant(*_args: Any, **_kwargs: Any) -> Iterator[None]:
        yield  # `checkpoint` calls the function here

    with (
        patch.object(checkpoint.CheckpointFunction, "apply", reentrant),
        patch.object(checkpoint, "_checkpoint_without_reentrant_generator", non_reentrant),
    ):
        yield


@contextmanager
def _checking_ctc_labels() -> Iterator[None]:
    """Make the CTC loss refuse a label that is out of range. PyTorch's kernel would write past the end of its memory.

    Such a label may be in the example, and inspection also calls a loss on made-up labels.
    """
    ctc_loss = torch.ctc_loss

    def checked(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *settings: Any) -> Tensor:
        labels, classes = targets, log_probs.shape[-1]
        if targets.ndim == 2:
            labels = targets[torch.arange(targets.shape[1]) < torch.as_tensor(target_lengths).reshape(-1, 1)]
        if ((labels < 0) | (labels >= classes)).any():
            raise ValueError(f"ctc_loss got a label outside 0 to {classes - 1}")
        return ctc_loss(log_probs, targets, input_lengths, target_lengths, *settings)

    with patch("torch.ctc_loss", checked):
        yield
