"""Whether the model is a classifier, found by trying its loss. The answer decides the data checks and the metrics."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedwatt_export.example import Example
from fedwatt_wire.manifest import Labels

LossFn = Callable[[Any, Tensor], Tensor]


def _loss(loss_fn: LossFn, scores: Tensor, target: Tensor) -> Tensor | None:
    try:
        return loss_fn(scores, target)
    except (IndexError, RuntimeError, ValueError):
        return None


def _ignored_label(loss_fn: LossFn, output: Tensor, target: Tensor, candidates: list[int]) -> int | None:
    """The label for which the loss does not look at the output."""
    for label in candidates:
        scores, labels = torch.randn_like(output).requires_grad_(), torch.full_like(target, int(label != 1))
        labels[0] = label if torch.iinfo(labels.dtype).min <= label <= torch.iinfo(labels.dtype).max else labels[0]
        if (loss := _loss(loss_fn, scores, labels)) is not None and loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss, scores)
            if not gradient[0].any() and gradient[1:].any():
                return label
    return None


def find_labels(output: Any, example: Example, loss_fn: LossFn) -> Labels | None:
    if not isinstance(output, Tensor) or output.ndim < 2 or example.columns[-1].dtype.startswith(("float", "bool")):
        return None
    target = example.batch(len(output))[-1]
    # Class scores lie along dimension 1, as cross-entropy takes them, or along the last.
    axes = [
        axis for axis in (output.ndim - 1, 1) if output.select(axis, 0).shape == target.shape and output.shape[axis] > 1
    ]
    if not axes:
        return None
    axis = (
        1
        if loss_fn is nn.functional.cross_entropy or isinstance(loss_fn, nn.CrossEntropyLoss | nn.NLLLoss)
        else axes[0]
    )
    classes, seen = output.shape[axis], example.tensors[-1].unique().tolist()
    strays = [label for label in seen if not 0 <= label < classes]
    usual = [getattr(loss_fn, "ignore_index", -100), -1, 255, 0, 1, classes - 1, classes]
    ignored = _ignored_label(loss_fn, output.detach(), target, strays + usual)
    if set(strays) - {ignored}:
        return None
    # Log-probabilities are scores too, so this finds NLLLoss as well.
    scores = torch.randn_like(output).log_softmax(axis)
    theirs = _loss(loss_fn, scores, target)
    ours = nn.functional.nll_loss(
        scores.movedim(axis, 1), target.long(), ignore_index=-100 if ignored is None else ignored
    )
    return Labels(classes, axis, ignored, theirs is not None and bool(torch.isclose(theirs.to(ours.dtype), ours).all()))
