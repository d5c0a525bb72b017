"""Lists the ways in which a tensor of scores could line up with the labels, judging by shapes and values alone."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from fedwatt_export.classification.classifier import Classifier

MAX_LABEL_COLUMNS = 32  # if `y` has several columns, each of its first ones is tried as the label


def sums_to_one(values: Tensor, axis: int) -> Tensor:
    """Return where the values along `axis` form a probability distribution."""
    return (values >= 0).all(axis) & ((values.float().sum(axis) - 1).abs() < 0.01)


def _alignments(candidate: Classifier, positions: int, labels: int) -> Iterator[Classifier]:
    """Yield the candidate in each usual alignment of a row's `positions` outputs with the row's `labels` labels.

    The two sequences start together or end together. In either case the labels may be shifted by one, as when a
    language model predicts the next token. A single output may predict any column of `y`.
    """
    # With a given shift, the output at position i predicts label i + shift.
    shifts = [0, 1, labels - positions, labels - positions + 1]
    if positions == 1:
        shifts += range(min(labels, MAX_LABEL_COLUMNS))
    for shift in dict.fromkeys(shifts):
        position, label = max(-shift, 0), max(shift, 0)
        if label < labels:
            span = min(positions - position, labels - label)
            yield replace(candidate, first_position=position, first_label=label, span=span)


def candidates(index: int, scores: Tensor, perturbed: list[Tensor], target: Tensor) -> Iterator[Classifier]:
    """Yield every way in which `scores`, the output's tensor at `index`, might classify. The likelier come first.

    `target` is the batch of labels, `y`. `perturbed` are the same tensor as `scores` for another batch size and other
    weights. They reveal its batch axis, and whether it always holds probabilities.
    """
    sizes = zip(scores.shape, perturbed[0].shape, strict=False)
    # The batch axis is the one that changes with the batch. Scores that cannot be divided among the rows along exactly
    # one such axis are not predictions for those rows.
    changed = [axis for axis, (size, other) in enumerate(sizes) if size != other]
    if len(changed) != 1 or scores.shape[changed[0]] % len(target):
        return
    batch_axis, samples = changed[0], (scores, *perturbed)
    # These count the scores and the label values of one row.
    row_size, labels = scores.numel() // len(target), target[0].numel()
    # The classes may lie along axis 1 or the last axis. An axis along which the scores always sum to 1 is preferred.
    axes = [axis for axis in {1, scores.ndim - 1} - {0, batch_axis} if axis < scores.ndim and scores.shape[axis] > 1]
    # A NaN is replaced by the uniform probability, so that a softmax which is all NaN for some row still counts.
    softmax_axes = [
        axis for axis in axes if all(sums_to_one(s.nan_to_num(1 / scores.shape[axis]), axis).all() for s in samples)
    ]
    if not softmax_axes and row_size <= labels:  # each score may stand for yes or no
        are_probabilities = not any(((sample < 0) | (sample > 1)).any() for sample in samples)
        # A yes-or-no classifier has no class axis (None), and 2 classes.
        for aligned in _alignments(Classifier(index, batch_axis, None, 2, are_probabilities), row_size, labels):
            if aligned.span == row_size:
                yield from (aligned, replace(aligned, lowest=-1))  # labels of 0 and 1, or of -1 and 1
    for axis in softmax_axes or axes:
        classes = scores.shape[axis]
        plain, positions = Classifier(index, batch_axis, axis, classes, axis in softmax_axes), row_size // classes
        for target_axis in {1, target.ndim - 1} & set(range(1, target.ndim)):
            if target.shape[target_axis] == classes:  # the labels may be one-hot or soft
                yield from _alignments(replace(plain, target_axis=target_axis), positions, labels // classes)
        for lowest in 0, 1:  # class numbers may count from 0 or from 1
            yield from _alignments(replace(plain, lowest=lowest), positions, labels)
