"""The row floor: the fewest distinct rows that a device lets into one update.

Rows can be reconstructed from a gradient of one or very few of them. So the device's owner sets a floor, and the agent
declines any session that stays below it, whatever the coordinator asks for. `CountedRows` enforces the rule on the rows
that training really used. The other checks only spare a download or a training that could not pass it.

Rows are told apart by their place in the file. A row whose labels are all ignored teaches nothing and does not count.
The windows into which one long text is split count as one row.
"""

from itertools import islice

import numpy as np

from fedwatt_agent.data import DataError, Examples
from fedwatt_agent.data.dataset import targets_of
from fedwatt_agent.data.images import is_photos, may_have_photos
from fedwatt_agent.data.npz import read_headers
from fedwatt_agent.data.source import Arrays, Source
from fedwatt_agent.data.subset import text_numbers
from fedwatt_agent.data.tables.sheet import Sheet, is_sheet
from fedwatt_agent.data.text.batches import is_text
from fedwatt_agent.data.text.records import has_text_column, text_lines
from fedwatt_agent.data.text.tokenizer import require_tokenizers
from fedwatt_agent.training.loop import TrainingError, planned
from fedwatt_common import spreadsheet
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import LocalConfig

DEFAULT_MIN_ROWS = 8
ROWS_AT_ONCE = 32  # how many rows `has_rows` reads at a time


class DeclinedError(TrainingError):
    """A session would stay below the row floor. `cause` starts a sentence that goes on with "fewer than ..."."""

    def __init__(self, cause: str, min_rows: int, fix: str) -> None:
        super().__init__(
            f"declined: {cause} fewer than the {min_rows} distinct rows that this device requires behind an update; "
            f"{fix}, or its owner can lower --min-rows"
        )


class TooLittleDataError(DeclinedError):
    """The device's data is below the row floor, whatever the task asks for."""


def distinct_rows(rows: int, local: LocalConfig, min_batch: int) -> int:
    """Return how many distinct rows go into an update from a device with `rows` training rows.

    This is an upper bound. It assumes that every row has a label, and that a later pass reaches the rows which an
    earlier one left over. `min_batch` is the smallest batch that the model can train on.
    """
    if rows < max(min_batch, 1):
        return 0
    return min(rows, planned(rows, local, min_batch).batched)


class CountedRows:
    """Hands out batches of `data`, and notes whether they have held `min_rows` distinct rows with a label."""

    def __init__(self, data: Examples, manifest: Manifest, min_rows: int) -> None:
        self._data, self.size, self._manifest, self.min_rows = data, data.size, manifest, min_rows
        self._taken: set[int] = set()

    @property
    def meets_floor(self) -> bool:
        return len(self._taken) >= self.min_rows

    def take(self, rows: Array) -> list[Array]:
        """Return the batch with these row numbers. Until the floor is met, also count the rows that have a label."""
        batch = self._data.take(rows)
        if not self.meets_floor:
            self.count(rows, batch[len(self._manifest.inputs)])  # a batch has the inputs first, and then the labels
        return batch

    def count(self, rows: Array, targets: Array) -> None:
        """Count those of `rows` that have a label among their `targets`."""
        if labels := self._manifest.labels:
            # A row may have many labels, as in a sequence. Keep it unless the loss ignores them all.
            rows = rows[~labels.is_ignored(targets.reshape(len(rows), -1)).all(axis=1)]
        elif (padding := self._manifest.target.padding) is not None:
            # A language model predicts each token from those before it, so a row's first is no label.
            rows = rows[(targets[:, 1:].reshape(len(rows), -1) != padding).any(axis=1)]
        texts = text_numbers(self._data, rows)
        self._taken.update((rows if texts is None else texts).tolist())


def has_rows(data: Examples, manifest: Manifest, min_rows: int) -> bool:
    """Return whether at least `min_rows` rows of `data` have a label. It reads only as far as it must."""
    counted = CountedRows(data, manifest, min_rows)
    for start in range(0, data.size, ROWS_AT_ONCE):
        rows = np.arange(start, min(start + ROWS_AT_ONCE, data.size))
        counted.count(rows, targets_of(data, rows))
        if counted.meets_floor:
            return True
    return False


def may_have_rows(source: Source, min_rows: int) -> bool:
    """Return False if the data surely has fewer than `min_rows` rows, as far as can be told without a model.

    Raise `DataError` if its file is unreadable.
    """
    if callable(source):  # a function gives its rows only when a session calls it
        return True
    if is_text(source):
        require_tokenizers()
    if isinstance(source, Arrays):
        return source.rows >= min_rows
    if is_photos(source):
        return may_have_photos(source, min_rows)
    if not is_sheet(source) and not is_text(source):
        # An .npz file: which of its arrays the model uses is not known yet, so any long enough array will do.
        return any(header.shape and header.shape[0] >= min_rows for header in read_headers(source).values())
    if is_sheet(source) and not has_text_column(source):
        Sheet(source, ())  # raises unless it is readable as a table, whose rules are stricter than those for texts
    wanted = min_rows + 1 if is_sheet(source) else min_rows  # one line of a CSV file is its header
    with spreadsheet.explaining_errors(source, DataError):
        return len(list(islice(filter(str.strip, text_lines(source)), wanted))) == wanted


def check_source(source: Source, min_rows: int) -> None:
    """Raise `DeclinedError` if the data is surely too short."""
    if not may_have_rows(source, min_rows):
        raise _too_little_data(min_rows)


def _too_little_data(min_rows: int) -> DeclinedError:
    return TooLittleDataError("its labelled data has", min_rows, "give it more data")


def too_little_work(local: LocalConfig, min_rows: int) -> DeclinedError:
    """Return the error for a local training config that touches too few rows."""
    key, count = ("local.steps", local.steps) if local.steps else ("local.epochs", local.epochs or 1)
    cause = f"local.batch_size = {local.batch_size} and {key} = {count} use"
    return DeclinedError(cause, min_rows, f"raise local.batch_size or {key}")


def check_steps(local: LocalConfig, min_batch: int, min_rows: int) -> None:
    """Raise `DeclinedError` if the steps take too few rows, however many the device has."""
    if local.steps and local.steps * max(local.batch_size, min_batch) < min_rows:
        raise too_little_work(local, min_rows)


def check_data(whole: Examples, training: Examples, manifest: Manifest, local: LocalConfig, min_rows: int) -> None:
    """Raise `DeclinedError` if no order of the rows could meet the floor. `training` is `whole` less the hold-out."""
    if not has_rows(whole, manifest, min_rows):
        raise _too_little_data(min_rows)
    if not has_rows(training, manifest, min_rows):
        raise DeclinedError(f"local.holdout = {local.holdout:g} leaves", min_rows, "lower local.holdout")
    if distinct_rows(training.size, local, manifest.min_batch) < min_rows:
        raise too_little_work(local, min_rows)
