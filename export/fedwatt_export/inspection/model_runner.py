"""Runs the user's model and loss on private copies of its tensors. Every stage of export calls the model this way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from fedwatt_export.errors import ExportError
from fedwatt_export.inspection.default_loss import default_loss, own_loss, takes_labels
from fedwatt_export.inspection.example import IGNORED_LABEL, LABELS, Example, tensors_in
from fedwatt_export.inspection.model_state import ModelState, extra_state, tensors_of
from fedwatt_export.inspection.write_guard import WriteGuard
from fedwatt_export.pretrained.models import base_model, no_loss_error

LossFn = Callable[[Any, Tensor], Tensor]
# What a model raises when it cannot take its inputs or their type.
MODEL_ERRORS = (RuntimeError, IndexError, ValueError, TypeError, AssertionError)


def _check_tensor(name: str, tensor: Tensor) -> None:
    """Refuse a parameter that devices cannot train, or a tensor that they cannot store."""
    if tensor.is_complex():
        fix = "keep torch.view_as_real of it in the model, and call torch.view_as_complex in forward"
        raise ExportError(f"{name} is complex, but devices store only real numbers; {fix}")
    if tensor.requires_grad and tensor.dtype != torch.float32:
        raise ExportError(f"{name} has type {tensor.dtype}; devices train float32, so call .float()")
    if tensor.requires_grad and not tensor.isfinite().all():
        raise ExportError(f"{name} holds NaN or infinity; initialise it")


class ModelRunner:
    """The user's model, loss and example. Use it as `with runner.fresh_state().active(): runner.run(batch)`.

    Attributes:
        tensors: The initial parameters, buffers and `extra_state`, by name, on the CPU.
        extra_state: The constant tensors in the model's `state_dict` that are neither parameters nor buffers.
        trained: The names of the parameters that get a gradient. `ModelSpec` fills it in.
        passes_labels: Whether the model is given the target, as `labels`, to compute its own loss.
        read_only: The names of the frozen parameters that running the model leaves alone. They are never copied.
    """

    def __init__(self, model: nn.Module, example: Example, loss_fn: LossFn | None) -> None:
        base = base_model(model)
        if loss_fn is None and base is not None and not takes_labels(model):
            raise no_loss_error(base)
        self.model, self.example = model, example
        self.loss_fn: LossFn = loss_fn if loss_fn is not None else default_loss
        self.tensors: dict[str, Tensor] = {}
        for name, tensor in tensors_of(model).items():
            _check_tensor(name, tensor)
            self.tensors[name] = tensor.detach().cpu().requires_grad_(tensor.requires_grad)
        self.extra_state = extra_state(model)
        self.tensors |= self.extra_state
        self.trained: list[str] = []
        # Vectors are small, and batch normalisation writes to them in a way that `WriteGuard` cannot see.
        self.read_only = {name for name, each in model.named_parameters() if not each.requires_grad and each.ndim > 1}
        self.passes_labels = False
        self.passes_labels = self._needs_labels()
        if loss_fn is None and not example.has_target and not self._gives_loss():
            raise ExportError("an example without y needs a loss_fn(output, x), such as nn.MSELoss(); add one")
        self._find_written()

    @contextmanager
    def _guarded(self, training: bool = False) -> Iterator[list[Tensor]]:
        """Yield a small batch, on which the model can run before it is known which frozen parameters it writes to."""
        guard = WriteGuard({name: self.tensors[name] for name in self.read_only})
        try:
            with (
                torch.random.fork_rng(devices=[]),
                torch.no_grad(),
                self.fresh_state(training=training).active(),
                guard,
            ):
                yield self.example.batch(2)
        finally:
            self.read_only -= guard.written

    def _needs_labels(self) -> bool:
        """Return whether the model takes `labels`, and the example holds them or the loss cannot do without them."""
        if not takes_labels(self.model) or LABELS in (column.name for column in self.example.columns[:-1]):
            return False
        if self.example.holds_labels or (self.loss_fn is default_loss and base_model(self.model) is not None):
            return True
        with suppress(Exception), self._guarded() as batch:
            output = self.call(batch)
            self.loss_fn(output, batch[-1]).item()
            # A model with a structured output has a loss of its own, which comes before cross-entropy of its logits.
            return self.loss_fn is default_loss and not isinstance(output, Tensor)
        return True

    def _gives_loss(self) -> bool:
        """Return whether the model's output holds a loss. If the model fails, a later check explains why."""
        with suppress(Exception), self._guarded() as batch:
            return own_loss(self.call(batch)) is not None
        return True

    def _find_written(self) -> None:
        """Run the model in both modes, which takes the frozen parameters that it writes to out of `read_only`."""
        try:
            for training in (True, False) if self.read_only else ():
                with self._guarded(training) as batch, torch.enable_grad():
                    self.run(batch)
        except Exception:  # a later check explains why the model fails
            self.read_only = set()

    def fresh_state(self, *, training: bool = True, convert: Callable[[Tensor], Tensor] = Tensor.clone) -> ModelState:
        """Return a state with new copies of the initial tensors, each made by `convert`. `read_only` ones are shared.

        The model runs on those copies inside `with state.active():`, so its own tensors never change.
        """
        copies = {
            name: t.detach() if name in self.read_only else convert(t.detach()).requires_grad_(t.requires_grad)
            for name, t in self.tensors.items()
        }
        return ModelState(self.model, copies, training=training)

    def call(self, batch: Sequence[Tensor]) -> Any:
        """Return the model's output for `batch`, which holds the inputs and then the target."""
        if not self.passes_labels:
            return self.example.call(self.model, batch[:-1])
        labels, mask = batch[-1], self.example.padding_mask(batch)
        if mask is not None:
            labels = labels.masked_fill(mask == 0, IGNORED_LABEL)
        return self.example.call(self.model, batch[:-1], labels=labels)

    def predictions(self, output: Any) -> list[Tensor]:
        """Return the tensors of the model's output, in order, without the model's own loss."""
        loss = own_loss(output)
        return [tensor for tensor in tensors_in(output) if tensor is not loss]

    def run(self, batch: Sequence[Tensor], loss_fn: LossFn | None = None) -> tuple[Tensor, Any]:
        """Return the loss and the model's output for `batch`, which holds the inputs and then the target.

        The model runs in whichever `ModelState` is active. A `loss_fn` that is given here is used in place of the
        user's.
        """
        # Devices compute in float32, so `torch.autocast` in a model must switch nothing on. The patch replaces
        # the last argument, which is the on-off switch, and keeps any device type before it.
        set_autocast: Any = torch.set_autocast_enabled
        with patch("torch.set_autocast_enabled", lambda *args: set_autocast(*args[:-1], False)):
            output = self.call(batch)
            loss = (loss_fn or self.loss_fn)(output, batch[-1])
        if loss.numel() != 1:
            raise ValueError(f"the loss must be one number, not of shape {tuple(loss.shape)}")
        return loss.reshape(()).float(), output
