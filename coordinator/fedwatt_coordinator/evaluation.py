"""Scores a version on the coordinator's held-out data."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedwatt_agent.data import DataError, Dataset
from fedwatt_agent.device import default_threads
from fedwatt_agent.runtimes.onnx import GraphError, OnnxEvaluator
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import EVAL_GRAPH, Array

BATCH = 128

Metrics = dict[str, float | None]


class Evaluation:
    def __init__(self, bundle: Bundle, data_path: Path) -> None:
        self._path, self._labels = data_path, bundle.manifest.labels
        self._data = Dataset(data_path, bundle.manifest)
        self._evaluator = OnnxEvaluator(bundle.folder / EVAL_GRAPH, bundle.frozen(), default_threads())

    def close(self) -> None:
        self._data.close()

    def score(self, weights: Sequence[Array]) -> Metrics:
        """Means over the labels that are not ignored. A loss that is not finite is None."""
        loss_sum, correct, total = 0.0, 0, 0
        for rows in np.array_split(np.arange(self._data.size), math.ceil(self._data.size / BATCH)):
            batch = self._data.take(rows)
            try:
                loss, predicted = self._evaluator.run(weights, batch)
            except GraphError as error:
                raise DataError(f"{self._path} does not fit the model: {error}") from None
            count = len(rows)
            if self._labels:
                counted = batch[-1] != self._labels.ignored
                count = int(counted.sum())
                correct += int(((predicted == batch[-1]) & counted).sum())
            if count:
                loss_sum, total = loss_sum + loss * count, total + count
        if not total:
            raise DataError(f"{self._path}: every label is ignored; give labelled examples")
        return {
            "loss": loss_sum / total if math.isfinite(loss_sum) else None,
            "accuracy": correct / total if self._labels else None,
        }
