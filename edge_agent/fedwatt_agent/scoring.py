"""How well some weights do on held-out rows."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fedwatt_agent.data import Examples
from fedwatt_wire.manifest import Array, Manifest, draw
from fedwatt_wire.messages import Score

BATCH = 128


class Evaluator(Protocol):
    def run(self, weights: Sequence[Array], batch: Sequence[Array]) -> tuple[float, Array | None]: ...


def score(evaluator: Evaluator, manifest: Manifest, data: Examples, weights: Sequence[Array]) -> Score:
    """Over the labels that are not ignored."""
    loss_sum, correct, total = 0.0, 0, 0
    rng = np.random.default_rng(0)  # for a model that samples in evaluation too
    for rows in np.array_split(np.arange(data.size), math.ceil(data.size / BATCH)):
        batch = data.take(rows)
        loss, predicted = evaluator.run(weights, batch + draw(manifest.eval_noise, len(rows), rng))
        count = len(rows)
        if manifest.labels:
            counted = batch[-1] != manifest.labels.ignored
            count = int(counted.sum())
            correct += int(((predicted == batch[-1]) & counted).sum())
        if count:
            loss_sum, total = loss_sum + loss * count, total + count
    return Score(total, correct, loss_sum / total if total and math.isfinite(loss_sum) else None)
