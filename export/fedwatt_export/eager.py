"""Eager PyTorch behind the runtimes' interface: the reference that they are checked against."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedwatt_export.noise import Draws
from fedwatt_export.subject import Subject
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import Recipe


class EagerTrainer:
    label = "pytorch"

    def __init__(self, subject: Subject, manifest: Manifest) -> None:
        self._subject, self._manifest = subject, manifest

    def start(self, weights: Iterable[Array], recipe: Recipe) -> None:
        self._instance = self._subject.instance()
        for tensor, array in zip(self._tensors(self._manifest.weights), weights, strict=True):
            tensor.copy_(torch.from_numpy(array))
        self._parameters = [tensor for tensor in self._instance.state.values() if tensor.requires_grad]
        self._optimizer = torch.optim.SGD(
            self._parameters, recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay
        )

    def step(self, batch: Sequence[Array], is_last: bool = False) -> float:
        self._optimizer.zero_grad()
        with self._instance.active():
            loss = self._loss(batch)
            loss.backward()
        gradients = []
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
        self.gradient_norm = float(nn.utils.get_total_norm(gradients))
        self._optimizer.step()
        return loss.item()

    def weights(self) -> list[Array]:
        return [tensor.contiguous().numpy() for tensor in self._tensors(self._manifest.weights)]

    def frozen(self) -> list[Array]:
        return [tensor.numpy() for tensor in self._tensors(self._manifest.frozen)]

    def evaluate(self, batch: Sequence[Array]) -> float:
        with self._subject.instance(training=False).active():
            return self._loss(batch).item()

    def _tensors(self, described: Iterable[Any]) -> list[Tensor]:
        return [self._instance.state[tensor.name].detach() for tensor in described]

    def _loss(self, batch: Sequence[Array]) -> Tensor:
        count = len(self._manifest.columns)
        columns = [torch.tensor(array) for array in batch[:count]]
        with Draws(batch[count:]):
            return self._subject.run(columns)[0]
