"""Scores weights on held-out rows. It works a batch at a time, but gives the figures of all the rows as one batch.

The mean of the batches' losses is wrong for a loss with class weights, masks or sums. So the evaluation graph gives
*parts* of the loss, such as its numerator and denominator. These are combined across batches, and a second small graph
computes the figures from them. The manifest's `scoring` describes both.
"""

import functools
import hashlib
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from fedwatt_agent.data import Examples
from fedwatt_agent.runtimes import Observe
from fedwatt_agent.runtimes.noise import draw
from fedwatt_agent.training.eval_batching import MAX_ROWS, plan_batches, split
from fedwatt_wire.manifest import MAX_SCORING_BYTES, Array, Manifest, Part, Scoring
from fedwatt_wire.messages import Score

log = logging.getLogger(__name__)


class Evaluator(Protocol):
    """Runs a bundle's evaluation graph. `OnnxEvaluator` implements and documents the methods."""

    def run(self, weights: Sequence[Array], batch: Sequence[Array]) -> tuple[float, Array | None]: ...

    def parts(self, scoring: Scoring, weights: Sequence[Array], batch: Sequence[Array]) -> list[Array]: ...

    def finish(self, scoring: Scoring, parts: Sequence[Array]) -> dict[str, float]: ...

    def observed(self, names: Sequence[str], observe: Observe) -> "Evaluator": ...


@functools.cache
def warn_once(text: str) -> None:
    """Log a warning, unless this process has already logged the same text."""
    log.warning("%s", text)


def finite(value: float) -> float | None:
    """Return `value`, or None if it is NaN or infinite, which JSON cannot hold."""
    return value if math.isfinite(value) else None


def combine(part: Part, values: Sequence[Array]) -> Array:
    """Combine the values that one part of the loss has in each batch into its value for all the rows."""
    match part.combine:
        case "rows":
            return np.concatenate(values, part.axis)
        case "sum" | "size":  # a "size" is a count, such as of rows
            return np.asarray(np.sum(values, 0, np.float64))
        case "max":
            return np.asarray(np.max(values, 0))
        case "min":
            return np.asarray(np.min(values, 0))
        case "fixed":  # the same in every batch
            return values[0]


def mean_by_count(scores: Sequence[Score], values: Sequence[float | None]) -> float | None:
    """Return the mean of one value for each score, weighted by its count. None if a value that counts is None."""
    total = sum(each.count for each in scores)
    pairs = [(each.count, value) for each, value in zip(scores, values, strict=True) if each.count]
    if not pairs:
        return None
    return finite(sum((math.nan if value is None else value) * (count / total) for count, value in pairs))


def score(
    evaluator: Evaluator, manifest: Manifest, data: Examples, weights: Sequence[Array], budget_bytes: int | None = None
) -> Score:
    """Score all the rows of `data`, in batches within `budget_bytes`. Labels that the loss ignores do not count."""
    batches = functools.partial(plan_batches, manifest, data, budget_bytes=budget_bytes)
    if manifest.scoring is None:
        return _score_format_1(evaluator, manifest, data, weights, batches())
    # Sums do not depend on the rows' order. A loss that keeps a value for each row might.
    may_sort = all(part.combine != "rows" for part in manifest.scoring.parts)
    if data.size <= manifest.scoring.max_rows:
        return score_from_parts(evaluator, manifest, data, weights, batches(may_sort=may_sort))
    warn_once(
        f"this loss relates rows to each other, and has memory for {manifest.scoring.max_rows:,} at once; "
        "on more held-out rows, the reported loss is its mean over equal groups of at most that many"
    )
    # Too many rows to score as one. Group them by a hash, so that the result does not depend on the file's order.
    groups = split(_in_order_of_content(manifest, data), manifest.scoring.max_rows)
    scores = [score_from_parts(evaluator, manifest, data, weights, batches(rows)) for rows in groups]
    return _averaged(scores, from_parts=True)


def score_from_parts(
    evaluator: Evaluator, manifest: Manifest, data: Examples, weights: Sequence[Array], batches: Sequence[Array]
) -> Score:
    """Score the rows of `batches`, each an array of row numbers, as if they were one batch."""
    scoring = manifest.scoring
    assert scoring is not None
    # For each part, its values from the batches so far. Where possible they are combined at once, to save memory.
    collected: list[list[Array]] = [[] for _ in scoring.parts]
    for batch in _with_noise(manifest, data, batches):
        for part, values, value in zip(scoring.parts, collected, evaluator.parts(scoring, weights, batch), strict=True):
            values.append(value)
            if part.combine != "rows":
                values[:] = [combine(part, values)]
    parts = [combine(part, collected.pop(0)) for part in scoring.parts]  # `pop` frees each list once it is combined
    results = evaluator.finish(scoring, parts)
    count = int(results.get("count", sum(map(len, batches))))
    # The coordinator gets the parts themselves if it can combine them with other devices' parts.
    sends_parts = scoring.is_poolable and all(np.isfinite(value).all() for value in parts)
    return Score(
        count,
        int(results.get("correct", 0)),
        finite(results["loss"]),
        finite(results["cross_entropy"] / count) if count and "cross_entropy" in results else None,
        from_parts=True,
        parts=tuple(float(value.item()) for value in parts) if sends_parts else None,
    )


def _with_noise(manifest: Manifest, data: Examples, batches: Sequence[Array]) -> Iterator[list[Array]]:
    """Yield the data for each array of row numbers, followed by any random inputs of the evaluation graph."""
    rng = np.random.default_rng(0)  # for a model that samples in evaluation too
    for rows in batches:
        batch = data.take(rows)
        yield batch + draw(manifest.eval_noise, len(rows), rng, manifest.length_of(batch))


def _in_order_of_content(manifest: Manifest, data: Examples) -> Array:
    """Return the row numbers sorted by each row's hash, which is a shuffle that does not depend on the file's order."""
    hashes = []
    # A sequence is taken alone, since its padding would depend on its neighbours.
    for rows in split(np.arange(data.size), 1 if manifest.max_length else MAX_ROWS):
        for row in zip(*data.take(rows), strict=True):
            hashes.append(hashlib.blake2b(b"".join(column.tobytes() for column in row), digest_size=8).digest())
    return np.argsort(np.frombuffer(b"".join(hashes), "<u8"), kind="stable")


def _averaged(scores: Sequence[Score], *, from_parts: bool) -> Score:
    """Merge the scores of separate groups of rows: add up the counts, and take weighted means of the losses."""
    return Score(
        sum(each.count for each in scores),
        sum(each.correct for each in scores),
        mean_by_count(scores, [each.loss for each in scores]),
        mean_by_count(scores, [each.cross_entropy for each in scores]),
        from_parts,
    )


def _score_format_1(
    evaluator: Evaluator, manifest: Manifest, data: Examples, weights: Sequence[Array], batches: Sequence[Array]
) -> Score:
    """Score with a bundle of format 1, whose graph gives only each batch's loss.

    The result is exact for plain cross-entropy, or if all the rows fit in one batch.
    """
    labels = manifest.labels
    if not manifest.is_plain_cross_entropy:
        # The memory of one training step on all the rows serves as an estimate for scoring them as one batch.
        if manifest.train_bytes["sgd"].of(1, data.size) <= MAX_SCORING_BYTES:
            batches = [np.arange(data.size)]
        elif len(batches) > 1:
            warn_once(
                "this bundle is of format 1, so the reported loss is a mean over batches, which is wrong for a loss "
                "with class weights, masks or sums; export the model again"
            )
    scores = []
    for batch in _with_noise(manifest, data, batches):
        loss, predicted = evaluator.run(weights, batch)
        target = batch[len(manifest.inputs)]
        count, correct = len(target), 0
        if labels:
            counted = ~labels.is_ignored(target)
            # For a yes-or-no score, the graph predicts True or False, so turn the target into the same.
            wanted = target if labels.threshold is None else target > 0.5
            count, correct = int(counted.sum()), int(((predicted == wanted) & counted).sum())
        scores.append(Score(count, correct, finite(loss)))
    return _averaged(scores, from_parts=False)
