"""A private copy of the user's model, with what export has to know about it."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedwatt_export.errors import ExportError, summary
from fedwatt_export.example import Example, dtype_of
from fedwatt_export.labels import LossFn, find_labels
from fedwatt_wire import manifest

TRACED_BATCH = 5


class Subject:
    def __init__(self, model: nn.Module, example: Example, loss_fn: LossFn | None) -> None:
        if not isinstance(model, nn.Module):
            raise ExportError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        self.example = example
        self.loss_fn: LossFn = loss_fn if loss_fn is not None else nn.functional.cross_entropy
        try:
            self.model = copy.deepcopy(model).cpu()
        except Exception as error:
            raise ExportError(f"the model cannot be copied ({summary(error)})") from error
        # A layer that the user put in evaluation mode inside a training model stays so.
        if not self.model.training:
            self.model.train()
        self.tensors = tensors_of(self.model)
        self._check_tensors()
        output, self.trained = self._probe_any_batch()
        if not self.trained:
            raise ExportError("no parameter gets a gradient from the loss; check requires_grad")
        self.labels = find_labels(output, example, self.loss_fn)
        self.inputs = tuple(map(self._with_limit, range(len(example.columns) - 1)))
        # BatchNorm on flat features, for one, cannot train on a single example.
        self.min_batch = 2 if self._failure(example.batch(1)) else 1

    def run(self, model: Callable[..., Any], batch: Sequence[Tensor]) -> tuple[Tensor, Any]:
        """The loss and the output of `model`, which is a copy of ours or stands for it."""
        args, kwargs = self.example.arguments(batch[:-1])
        output = model(*args, **kwargs)
        loss = self.loss_fn(output, batch[-1])
        if loss.numel() != 1:
            raise ValueError(f"the loss must be one number, not of shape {tuple(loss.shape)}")
        return loss.reshape(()).float(), output

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def describe(self, names: Sequence[str]) -> tuple[manifest.Tensor, ...]:
        keys: dict[int, list[str]] = {}
        for key, tensor in self.model.state_dict(keep_vars=True).items():
            keys.setdefault(id(tensor), []).append(key)
        return tuple(
            manifest.Tensor(name, tuple(keys.get(id(tensor), ())), dtype_of(name, tensor), tuple(tensor.shape))
            for name, tensor in ((name, self.tensors[name]) for name in names)
        )

    def _check_tensors(self) -> None:
        for name, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise ExportError(f"{name} is not initialised yet; run the model once before export")
            if tensor.requires_grad and tensor.dtype != torch.float32:
                raise ExportError(f"{name} has type {tensor.dtype}; devices train float32, so call .float()")
            if tensor.requires_grad and not tensor.isfinite().all():
                raise ExportError(f"{name} holds NaN or infinity; initialise it")

    def _probe(self, batch: Sequence[Tensor]) -> tuple[Any, list[str]]:
        """Run one eager step on a copy. Return the output and the parameters that got a gradient."""
        model = copy.deepcopy(self.model)
        loss, output = self.run(model, batch)
        if loss.requires_grad:
            loss.backward()
        return output, [name for name, parameter in model.named_parameters() if parameter.grad is not None]

    def _failure(self, batch: Sequence[Tensor]) -> str | None:
        try:
            self._probe(batch)
        except Exception as error:
            return summary(error)
        return None

    def _probe_any_batch(self) -> tuple[Any, list[str]]:
        for size in TRACED_BATCH, TRACED_BATCH + 1:
            if failure := self._failure(self.example.batch(size)):
                if own := self._failure([tensor.clone() for tensor in self.example.tensors]):
                    raise ExportError(f"PyTorch cannot train the model on its example ({own}); make them fit")
                raise ExportError(
                    f"the model fails on a batch of {size} ({failure}); take the batch size from its input"
                )
        return self._probe(self.example.batch(TRACED_BATCH))

    def _with_limit(self, index: int) -> manifest.Column:
        """An integer input is bounded if the model rejects both -1 and the size of an embedding table."""
        column, batch = self.example.columns[index], self.example.batch(TRACED_BATCH)
        sizes = sorted({m.num_embeddings for m in self.model.modules() if isinstance(m, nn.Embedding)})

        def fails(value: int) -> bool:
            return bool(self._failure([torch.full_like(t, value) if at == index else t for at, t in enumerate(batch)]))

        if not sizes or column.dtype not in ("int32", "int64") or not fails(-1):
            return column
        # Several features in one array may each have a table of their own, so there only the largest is a bound.
        return replace(column, limit=next(filter(fails, sizes[-1:] if column.shape else sizes), None))


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, then buffers. A tied tensor appears once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
