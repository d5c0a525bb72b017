"""Whether the model is a classifier, found by trying its loss. The answer decides the data checks and the metrics."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedwatt_export.example import TRACED_BATCH, Example
from fedwatt_wire.manifest import Labels

LossFn = Callable[[Any, Tensor], Tensor]


def _loss(loss_fn: LossFn, scores: Tensor, target: Tensor) -> Tensor | None:
    try:
        return loss_fn(scores, target)
    except (IndexError, RuntimeError, ValueError, AttributeError):
        return None


def _ignored_label(loss_fn: LossFn, output: Tensor, target: Tensor, candidates: list[int]) -> int | None:
    """The label for which the loss does not look at the output."""
    for label in candidates:
        scores, labels = torch.randn_like(output).requires_grad_(), torch.full_like(target, int(label != 1))
        labels[0] = label if torch.iinfo(labels.dtype).min <= label <= torch.iinfo(labels.dtype).max else labels[0]
        if (loss := _loss(loss_fn, scores, labels)) is not None and loss.requires_grad:
            (gradient,) = torch.autograd.grad(loss, scores, allow_unused=True, materialize_grads=True)
            gradient = gradient.reshape(len(target), -1)
            if not gradient[0].any() and gradient[1:].any():
                return label
    return None


def _binary(output: Tensor, target: Tensor, loss_fn: LossFn) -> Labels | None:
    if not ((target == 0) | (target == 1)).all():
        return None
    scores, bits = torch.randn_like(output), target.reshape(output.shape).to(output.dtype)
    ours = nn.functional.binary_cross_entropy_with_logits(scores, bits)
    for threshold, given in (0.0, scores), (0.5, scores.sigmoid()):
        if _agree(_loss(loss_fn, given, target), ours) or (not threshold and isinstance(loss_fn, nn.BCEWithLogitsLoss)):
            return Labels(2, threshold=threshold)
    return None


def _agree(theirs: Tensor | None, ours: Tensor) -> bool:
    return theirs is not None and bool(torch.isclose(theirs.to(ours.dtype), ours).all())


def _gain(output: Tensor, target: Tensor, axis: int, loss_fn: LossFn) -> float:
    """How much the loss prefers scores that name each label along `axis` to scores that say nothing."""
    labels = torch.randint_like(target, output.shape[axis])
    hot = nn.functional.one_hot(labels.long().reshape(output.select(axis, 0).shape), output.shape[axis])
    right, blank = 10 * hot.movedim(-1, axis).to(output.dtype).contiguous(), torch.zeros_like(output)
    for form in torch.log_softmax, torch.softmax:
        good, bad = (_loss(loss_fn, form(scores, axis), labels) for scores in (right, blank))
        if good is not None and bad is not None and (gain := float(bad - good)) > 0.1 * abs(bad):
            return gain
    return 0


def find_labels(output: Any, example: Example, loss_fn: LossFn) -> Labels | None:
    if not isinstance(output, Tensor):
        return None
    output, target = output.detach(), example.batch(TRACED_BATCH)[-1]
    if output.numel() == target.numel():
        return _binary(output, target, loss_fn)
    if output.ndim < 2 or example.columns[-1].dtype.startswith(("float", "bool")):
        return None
    # Class scores lie along dimension 1, as cross-entropy takes them, or along the last.
    axes = {axis for axis in (1, output.ndim - 1) if output.numel() == target.numel() * output.shape[axis]}
    gain, axis = max(((_gain(output, target, axis, loss_fn), axis) for axis in axes), default=(0, 0))
    if not gain:
        return None
    classes, seen = output.shape[axis], example.tensors[-1].unique().tolist()
    strays = [label for label in seen if not 0 <= label < classes]
    usual = [getattr(loss_fn, "ignore_index", -100), -1, 255, 0, 1, classes - 1, classes]
    ignored = _ignored_label(loss_fn, output, target, strays + usual)
    if set(strays) - {ignored}:
        return None
    # Log-probabilities are scores too, so this finds NLLLoss as well.
    scores = torch.randn_like(output).log_softmax(axis)
    flat = scores.movedim(axis, -1).reshape(-1, classes)
    ours = nn.functional.nll_loss(flat, target.long().flatten(), ignore_index=-100 if ignored is None else ignored)
    return Labels(classes, axis, ignored, _agree(_loss(loss_fn, scores, target), ours))


def predict(output: Tensor, target: Tensor, labels: Labels) -> Tensor:
    chosen = output.argmax(labels.axis) if labels.threshold is None else (output > labels.threshold).long()
    return chosen.reshape(target.shape)
