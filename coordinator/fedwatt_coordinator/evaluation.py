"""Scores a version on the coordinator's held-out data."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedwatt_agent.cores import big_cores
from fedwatt_agent.data import DataError, Dataset
from fedwatt_agent.runtimes.errors import GraphError
from fedwatt_agent.runtimes.onnx import OnnxEvaluator
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.manifest import EVAL_GRAPH, Array, draw

BATCH = 128
MAX_LOG = 700  # beyond this, exp overflows

Metrics = dict[str, float | None]


class Evaluation:
    def __init__(self, bundle: Bundle, data_path: Path, metric: str) -> None:
        self._path, self._labels = data_path, bundle.manifest.labels
        self._noise = bundle.manifest.eval_noise
        is_of_interest = bool(bundle.manifest.target.shape) or metric == "perplexity"
        self._has_perplexity = bundle.manifest.has_perplexity and is_of_interest
        self._data = Dataset(data_path, bundle.manifest)
        self._evaluator = OnnxEvaluator(bundle.folder / EVAL_GRAPH, bundle.frozen(), big_cores())

    def close(self) -> None:
        self._data.close()

    def score(self, weights: Sequence[Array]) -> Metrics:
        """Means over the labels that are not ignored. A loss that is not finite is None."""
        loss_sum, correct, total = 0.0, 0, 0
        rng = np.random.default_rng(0)  # for a model that samples in evaluation too
        for rows in np.array_split(np.arange(self._data.size), math.ceil(self._data.size / BATCH)):
            batch = self._data.take(rows)
            try:
                loss, predicted = self._evaluator.run(weights, batch + draw(self._noise, len(rows), rng))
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
        loss = loss_sum / total
        return {
            "loss": loss if math.isfinite(loss) else None,
            **({"perplexity": math.exp(loss) if loss < MAX_LOG else None} if self._has_perplexity else {}),
            "accuracy": correct / total if self._labels else None,
        }
