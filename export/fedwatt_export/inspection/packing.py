"""Lets a model that packs its sequences run on the batches of a device.

Such a model often counts on its `collate_fn` to sort each batch by length, and to pad it only to its longest row.
Devices shuffle their rows, and may pad them all to one width. So during export, PyTorch's functions make up for that.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn

from fedwatt_export.inspection.example import Example
from fedwatt_export.inspection.free_length import are_close, loss_and_gradients
from fedwatt_export.inspection.model_runner import MODEL_ERRORS, LossFn, ModelRunner
from fedwatt_export.patching import replaced

MAX_SEARCHED_ROWS = 64  # of the example, for `SHORT_ROWS` rows that have padding
SHORT_ROWS = 4
SHIFT = 2.0  # an LSTM's or a GRU's outputs lie between -1 and 1
TOLERANCE = 1e-5  # strict, since a model that fails the trial is still exported exactly
pads_to_width = ContextVar("pads_to_width", default=False)  # as `padding_to_width_if_safe` has decided


def _pack_sorting(
    pack: Any, input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> Any:
    """Pack rows in any order, and note the input's `width` on the result's `batch_sizes`."""
    lengths, width = torch.as_tensor(lengths), input.shape[1 if batch_first else 0]
    if lengths.shape != (input.shape[0 if batch_first else 1],):
        raise ValueError("pack_padded_sequence needs one length for each row; check its batch_first")
    if lengths.max() > width:  # PyTorch would fail only later, if at all
        raise ValueError(f"pack_padded_sequence got a length of {lengths.max()}, but its input has {width} steps")
    # PyTorch's own sort puts rows of equal length in any order, and dropout would then differ from the graph's.
    lengths, order = lengths.sort(descending=True, stable=True)
    data, batch_sizes, *_ = pack(input.index_select(0 if batch_first else 1, order), lengths, batch_first)
    batch_sizes.width, batch_sizes.implied_order = width, order if enforce_sorted else None
    return rnn.PackedSequence(data, batch_sizes, order)


def _fields_keeping_order(fields: Any, data: Any, batch_sizes: Any, sorted_indices: Any, unsorted_indices: Any) -> Any:
    """Return the fields of a new `PackedSequence`. A model that expects sorted rows does not pass their order on."""
    if sorted_indices is None:
        sorted_indices = getattr(batch_sizes, "implied_order", None)
    return fields(data, batch_sizes, sorted_indices, unsorted_indices)


@contextmanager
def sorting_when_packing() -> Iterator[None]:
    """Within the block, `pack_padded_sequence` sorts the rows, even with `enforce_sorted`."""
    with (
        replaced(rnn.pack_padded_sequence, _pack_sorting),
        replaced(rnn._packed_sequence_init_args, _fields_keeping_order),
    ):
        yield


def _pad_to_width(
    padded_more: list[bool],
    pad: Any,
    sequence: Any,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> Any:
    """Pad to the packed input's width by default, and note in `padded_more` whether PyTorch would have padded less."""
    if total_length is None and hasattr(sequence.batch_sizes, "width"):
        total_length = sequence.batch_sizes.width
        padded_more.append(len(sequence.batch_sizes) < total_length)
    return pad(sequence, batch_first, padding_value, total_length)


def _pad_shifted(pad: Any, sequence: Any, *args: Any, **kwargs: Any) -> Any:
    """Pad a sequence whose features are shifted alternately down and up, so that the padding is an extreme of each.

    Over a long row, an untrained layer gives values on both sides of 0, so a maximum over time ignores the padding.
    A trained layer may not.
    """
    data = sequence.data
    if data.is_floating_point() and data.ndim > 1:
        data = data + torch.where(torch.arange(data.shape[-1]) % 2 == 0, -SHIFT, SHIFT)
    return pad(sequence._replace(data=data), *args, **kwargs)


def _short_rows(runner: ModelRunner, rows: Sequence[Tensor]) -> list[int]:
    """Return a few of the `rows` on which `pad_packed_sequence` gives less than the input's width."""
    found: list[int] = []
    with torch.no_grad(), runner.fresh_state(training=False).active():
        for row in range(len(rows[0])):
            padded_more: list[bool] = []
            with replaced(rnn.pad_packed_sequence, partial(_pad_to_width, padded_more)):
                runner.run([column[[row, row]] for column in rows])
            if any(padded_more):
                found.append(row)
            if not padded_more or len(found) == SHORT_ROWS:
                break
    return found


def _padding_matters(runner: ModelRunner, batch: Sequence[Tensor]) -> bool:
    """Return whether padding to the input's width changes the loss or a gradient. Raise if the model then fails."""
    with replaced(rnn.pad_packed_sequence, partial(_pad_to_width, [])):
        wide = loss_and_gradients(runner, batch)
    with suppress(*MODEL_ERRORS):
        return not are_close(loss_and_gradients(runner, batch), wide, TOLERANCE)
    return False


def _may_pad_to_width(runner: ModelRunner) -> bool:
    """Return whether padding to the input's width gives PyTorch's result wherever PyTorch has one."""
    rows = runner.example.batch(min(len(runner.example.tensors[0]), MAX_SEARCHED_ROWS))
    short = _short_rows(runner, rows)
    if not short:
        return False
    # Each row is also tried by itself, as a maximum over time changes only for the longest rows of a batch.
    for chosen in [short * 2, *([row, row] for row in short)]:
        if _padding_matters(runner, [column[chosen] for column in rows]):
            return False
    # A model may fail on shifted values, as where they are probabilities.
    with suppress(*MODEL_ERRORS), replaced(rnn.pad_packed_sequence, _pad_shifted):
        return not _padding_matters(runner, [column[[short[0]] * 2] for column in rows])
    return True


@contextmanager
def padding_to_width_if_safe(model: nn.Module, example: Example, loss_fn: LossFn | None) -> Iterator[None]:
    """Within the block, `total_length` defaults to the packed input's width, if that changes no result.

    PyTorch's default is the batch's longest row. That makes a row's result depend on the other rows, so that evaluation
    must hold them all at once. And a model that compares the output with its labels then fails on most batches.
    """
    is_safe = False
    if any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
        with suppress(*MODEL_ERRORS):  # a later check explains why the model fails
            is_safe = _may_pad_to_width(ModelRunner(model, example, loss_fn))
    with ExitStack() as stack:
        if is_safe:
            stack.enter_context(replaced(rnn.pad_packed_sequence, partial(_pad_to_width, [])))
            stack.callback(pads_to_width.reset, pads_to_width.set(True))
        yield
