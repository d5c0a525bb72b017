"""Eager PyTorch behind the runtimes' interface: the reference that they are checked against."""

import copy
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from fedwatt_export.noise import Draws
from fedwatt_export.subject import Subject, tensors_of
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import Recipe


class EagerTrainer:
    label = "pytorch"

    def __init__(self, subject: Subject, manifest: Manifest) -> None:
        self._subject, self._manifest = subject, manifest

    def start(self, weights: Iterable[Array], recipe: Recipe) -> None:
        self._model = copy.deepcopy(self._subject.model)
        for tensor, array in zip(self._tensors(), weights, strict=True):
            tensor.copy_(torch.from_numpy(array))
        self._optimizer = torch.optim.SGD(
            self._model.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay
        )

    def step(self, batch: Sequence[Array], is_last: bool = False) -> float:
        self._optimizer.zero_grad()
        loss = self._loss(self._model, batch)
        loss.backward()
        gradients = []
        for parameter in self._model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
                gradients.append(parameter.grad)
        self.gradient_norm = float(nn.utils.get_total_norm(gradients))
        self._optimizer.step()
        return loss.item()

    def weights(self) -> list[Array]:
        return [tensor.contiguous().numpy() for tensor in self._tensors()]

    def evaluate(self, batch: Sequence[Array]) -> float:
        return self._loss(copy.deepcopy(self._subject.model).eval(), batch).item()

    def _tensors(self) -> list[Tensor]:
        tensors = tensors_of(self._model)
        return [tensors[tensor.name].detach() for tensor in self._manifest.weights]

    def _loss(self, model: nn.Module, batch: Sequence[Array]) -> Tensor:
        count = len(self._manifest.columns)
        columns = [torch.tensor(array) for array in batch[:count]]
        with Draws(batch[count:]):
            return self._subject.run(model, columns)[0]
