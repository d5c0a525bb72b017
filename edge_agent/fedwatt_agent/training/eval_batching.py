"""Divides rows into the batches in which they are evaluated, so that a batch's working memory stays within a budget.

What one row needs varies a million times over: a few hundred bytes for a table, and 100 MB for a language model's long
text. The manifest's cost model says how much, for each length of a sequence.
"""

import functools
import math

import numpy as np

from fedwatt_agent.data.padding import row_lengths
from fedwatt_agent.data.subset import Examples, Subset
from fedwatt_wire.manifest import Array, Manifest

MAX_ROWS = 128  # larger batches are no faster
BUDGET_BYTES = 2**27  # a single row may need more


def row_bytes(manifest: Manifest, length: int | None = None) -> int:
    """Return the working memory for each row of a batch that is padded to `length`, or to the greatest length."""
    # An older bundle states only the memory of a training step, which is more.
    return max((manifest.eval_bytes or manifest.train_bytes["sgd"]).at(length).per_example, 1)


def rows_at_once(manifest: Manifest, length: int | None = None, budget_bytes: int | None = None) -> int:
    """Return the most rows of such a batch. `budget_bytes` is for a device that cannot spare `BUDGET_BYTES`."""
    return max(min((budget_bytes or BUDGET_BYTES) // row_bytes(manifest, length), MAX_ROWS), manifest.min_batch)


def split(rows: Array, max_rows: int) -> list[Array]:
    """Split row numbers into the fewest groups of nearly equal size that have at most `max_rows` each."""
    return np.array_split(rows, math.ceil(len(rows) / max_rows))


def plan_batches(
    manifest: Manifest,
    data: Examples,
    rows: Array | None = None,
    may_sort: bool = False,
    budget_bytes: int | None = None,
) -> list[Array]:
    """Return the row numbers of each batch, which together are `rows`, or all those of `data`.

    They keep their order, unless `may_sort` lets sequences of like length share a batch, which saves padding. The
    longest then come first, so that later batches fit into the memory that the runtime has already.
    """
    rows = np.arange(data.size) if rows is None else rows
    if manifest.max_length is None:
        return split(rows, rows_at_once(manifest, None, budget_bytes))
    lengths = row_lengths(manifest, Subset(data, rows))
    if may_sort:
        order = np.argsort(-lengths, kind="stable")
        rows, lengths = rows[order], lengths[order]
    most = functools.cache(functools.partial(rows_at_once, manifest, budget_bytes=budget_bytes))
    starts, longest = [0], 0
    for at, length in enumerate(lengths.tolist()):
        longest = max(longest, length)
        # In sorted rows, a new batch also starts where over a quarter of a row would be padding.
        if at - starts[-1] >= most(longest) or (may_sort and length < 0.75 * longest):
            starts.append(at)
            longest = length
    return np.split(rows, starts[1:])
