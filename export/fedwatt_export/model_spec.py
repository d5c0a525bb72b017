"""Collects what inspection finds out about the user's model, for the later stages and for the manifest."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from torch import nn

from fedwatt_export.classification.search import find_classifier
from fedwatt_export.inspection import training_checks
from fedwatt_export.inspection.broadcasts import check_broadcasts
from fedwatt_export.inspection.example import Example, dtype_of
from fedwatt_export.inspection.index_limits import index_limit
from fedwatt_export.inspection.linear_backward import has_linear_backward
from fedwatt_export.inspection.model_runner import LossFn, ModelRunner
from fedwatt_export.inspection.model_state import tensors_of
from fedwatt_wire import manifest


class ModelSpec(ModelRunner):
    """A model that has passed inspection. Making one raises `ExportError` if devices could not train the model.

    Attributes:
        classifier: How the output predicts the labels, or None if the model has no accuracy.
        labels: The manifest's description of the target, if that holds only class numbers.
        inputs: The manifest's description of each input.
        target: The manifest's description of the target.
        min_batch: The smallest batch that the model can train on. It is 2 with BatchNorm on flat features, for example.
    """

    def __init__(self, model: nn.Module, example: Example, loss_fn: LossFn | None) -> None:
        super().__init__(model, example, loss_fn)
        self.trained = training_checks.find_trained_parameters(self)
        training_checks.refuse_constant_loss(self)
        check_broadcasts(self)
        self.classifier = find_classifier(self)
        self.labels = self.classifier.labels if self.classifier else None
        self.inputs = tuple(map(self._describe_input, range(len(example.columns) - 1)))  # the target is the last column
        self.target = self._describe_target()
        self.min_batch = 2 if training_checks.failure_on(self, example.batch(1)) else 1

    @cached_property
    def has_linear_backward(self) -> bool:
        """Whether scaling the gradient that the backward pass starts from scales all of its results alike."""
        return has_linear_backward(self)

    def arrays(self, names: Sequence[str]) -> list[manifest.Array]:
        """Return the initial values of the named tensors."""
        return [self.tensors[name].detach().numpy() for name in names]

    def describe(self, names: Sequence[str]) -> tuple[manifest.Tensor, ...]:
        """Return the manifest's entry for each named tensor, with its keys in the `state_dict`.

        A tensor that layers share (a tied tensor) has one name but several keys.
        """
        keys: dict[int, list[str]] = {}
        for key, tensor in (self.model.state_dict(keep_vars=True) | self.extra_state).items():
            keys.setdefault(id(tensor), []).append(key)
        tensors = tensors_of(self.model) | self.extra_state
        return tuple(
            manifest.Tensor(name, tuple(keys.get(id(tensor), ())), dtype_of(name, tensor), tuple(tensor.shape))
            for name, tensor in ((name, tensors[name]) for name in names)
        )

    def _describe_target(self) -> manifest.Column:
        """Describe the target. A language model's has no `labels`, as they are shifted, and gets a `limit` instead."""
        column, found = self.example.columns[-1], self.classifier
        if self.labels or not found or column.padding is None or not self.example.has_target:
            return column
        is_shifted_tokens = (found.first_label, found.label_range.stop) == (1, self.example.tensors[-1][0].numel())
        ignores_only_padding = {label for label in found.ignored if not 0 <= label < found.classes} <= {column.padding}
        is_numbered = found.class_axis is not None and not found.lowest and not found.mask
        return (
            replace(column, limit=found.classes)
            if is_shifted_tokens and ignores_only_padding and is_numbered
            else column
        )

    def _describe_input(self, index: int) -> manifest.Column:
        """Describe one input, with a `limit` if it indexes an embedding table, so that devices can check their data."""
        return replace(self.example.columns[index], limit=index_limit(self, index))
