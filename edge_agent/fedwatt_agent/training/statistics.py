"""Adds up counts by class and sums of errors while rows are scored, in the same runs of the graph as the loss."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from fedwatt_agent.data import Examples
from fedwatt_agent.training.scoring import Evaluator, finite, score
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import Score
from fedwatt_wire.statistics import ClassCounts, ClassOutputs, ErrorSums, Statistic, has_label_for_each_class


class Observer(Protocol):
    """Sees each batch that is scored. `outputs` names the outputs of the evaluation graph that it needs."""

    outputs: Sequence[str]

    def observe(self, values: Mapping[str, Array], target: Array) -> None: ...


def classes_of(manifest: Manifest) -> ClassOutputs | None:
    """Describe the model's classes, or return None if it is no classifier."""
    if manifest.scoring and manifest.scoring.classes:
        return manifest.scoring.classes
    labels = manifest.labels  # all that a bundle of format 1 has
    if labels is None:
        return None
    if labels.threshold is not None and has_label_for_each_class(manifest.target.shape):
        return ClassOutputs(math.prod(manifest.target.shape), is_multi_label=True)
    return ClassOutputs(labels.classes)


def estimate_of(manifest: Manifest) -> str | None:
    """Return the name of the graph's output that estimates a numeric target, or None if there is none."""
    if manifest.table and manifest.table.label.kind == "number":
        return "output"
    # In a padded target, nothing tells the padding from real numbers.
    return manifest.scoring.estimate if manifest.scoring and manifest.target.padding is None else None


class ClassTally:
    """Counts the labels, predictions and correct predictions of each class. `rows` counts the rows with a label."""

    def __init__(self, manifest: Manifest, classes: ClassOutputs) -> None:
        self._classes, self.rows = classes, 0
        self._counts = np.zeros((3, classes.count), np.int64)
        self._format_1_labels = None if manifest.scoring and manifest.scoring.classes else manifest.labels
        self.outputs: Sequence[str] = ["predicted"] if self._format_1_labels else ["true_class", "chosen_class"]

    def observe(self, values: Mapping[str, Array], target: Array) -> None:
        true, chosen = self._true_and_chosen(values, target)
        counted = true >= 0
        self.rows += int(counted.any(1).sum())
        if self._classes.is_multi_label:
            is_yes, said_yes = true == 1, (chosen == 1) & counted
            self._counts += [is_yes.sum(0), said_yes.sum(0), (is_yes & said_yes).sum(0)]
        else:
            lists = true[counted], chosen[counted], true[true == chosen]
            self._counts += [np.bincount(each, minlength=self._classes.count) for each in lists]

    def added_to(self, scored: Score) -> Score:
        return replace(scored, class_counts=ClassCounts(*map(tuple, self._counts.tolist())))

    def _true_and_chosen(self, values: Mapping[str, Array], target: Array) -> tuple[Array, Array]:
        labels, rows = self._format_1_labels, len(target)
        if labels is None:
            return values["true_class"], values["chosen_class"]
        true = np.where(labels.is_ignored(target), -1, target if labels.threshold is None else target > 0.5)
        return true.reshape(rows, -1).astype(np.int64), values["predicted"].reshape(rows, -1).astype(np.int64)


class ErrorTally:
    """Sums the errors of the output `estimate`, without targets that are NaN or masked. `rows` counts the rows left.

    A table's numeric label is standardised for training, so its errors are scaled back to the label's own unit.
    """

    def __init__(self, manifest: Manifest, estimate: str) -> None:
        self.outputs: Sequence[str] = [estimate]
        self._scale = manifest.table.label.scale if manifest.table else 1.0
        self._masked = manifest.scoring.masked_targets if manifest.scoring else ()
        self.rows = self._count = 0
        self._absolute = self._squared = 0.0

    def observe(self, values: Mapping[str, Array], target: Array) -> None:
        wanted = target.reshape(len(target), -1).astype(np.float64)
        counted = ~np.isnan(wanted)
        for low, high in self._masked:
            counted &= (wanted < low) | (wanted > high)
        with np.errstate(all="ignore"):  # a model that has diverged gets no figure
            errors = np.abs(values[self.outputs[0]].reshape(wanted.shape) - wanted)[counted] * self._scale
            self._absolute += float(errors.sum())
            self._squared += float(np.square(errors).sum())
        self._count += errors.size
        self.rows += int(counted.any(1).sum())

    def added_to(self, scored: Score) -> Score:
        return replace(scored, errors=ErrorSums(self._count, finite(self._absolute), finite(self._squared)))


def score_with_statistics(
    evaluator: Evaluator,
    manifest: Manifest,
    data: Examples,
    weights: Sequence[Array],
    statistics: Collection[Statistic],
    min_rows: int = 0,
    observers: Sequence[Observer] = (),
    budget_bytes: int | None = None,
) -> Score:
    """Score `data`, and add the `statistics` to the score. Any further `observers` see each batch too.

    A statistic is left out if the model cannot give it, or if it rests on fewer than `min_rows` rows.
    """
    tallies: list[ClassTally | ErrorTally] = []
    if "class_counts" in statistics and (classes := classes_of(manifest)):
        tallies.append(ClassTally(manifest, classes))
    if "errors" in statistics and (estimate := estimate_of(manifest)):
        tallies.append(ErrorTally(manifest, estimate))
    everyone: list[Observer] = [*tallies, *observers]

    def observe(values: Mapping[str, Array], batch: Sequence[Array]) -> None:
        for observer in everyone:
            observer.observe(values, batch[len(manifest.inputs)])

    if everyone:
        evaluator = evaluator.observed([name for observer in everyone for name in observer.outputs], observe)
    scored = score(evaluator, manifest, data, weights, budget_bytes)
    for tally in tallies:
        if tally.rows >= min_rows:
            scored = tally.added_to(scored)
    return scored
