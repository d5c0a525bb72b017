"""Traces packed sequences as padded ones with a mask.

A `PackedSequence` sorts its rows and drops their padding, so its shapes depend on the data. A trace gets one with all
of PyTorch's fields, but the padded values are noted on its `data`, and a `_Packing` on its `batch_sizes`. Recurrent
layers and `pad_packed_sequence` read those notes. So unless the model itself uses a field, the graph neither sorts nor
packs, and treats each row alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, pad
from torch.nn.utils import rnn

from fedwatt_common.user_code import summary
from fedwatt_export.decompositions.range_checks import RangeChecker
from fedwatt_export.decompositions.recurrent import CELLS, run_layers
from fedwatt_export.errors import ExportError
from fedwatt_export.graph import bound_size, row_symbols
from fedwatt_export.inspection.packing import pads_to_width
from fedwatt_export.patching import replaced
from fedwatt_export.tracing.length_lists import as_lengths

_NEEDS_TOTAL_LENGTH = (
    "the output of pad_packed_sequence is only as long as the batch's longest row, which the model cannot be traced "
    "with; give the input's width as total_length"
)


def _true_places(mask: Tensor) -> Tensor:
    """Return the positions of a mask's true values, of which there is at least one."""
    places = mask.nonzero().squeeze(1)
    bound_size(places.shape[0], 1, mask.shape[0])
    return places


def _masked(padded: Tensor, lengths: Tensor, value: float) -> Tensor:
    """Return (steps, rows, ...) with `value` for what follows each row's length."""
    is_token = torch.arange(padded.shape[0])[:, None] < lengths
    return torch.where(is_token[(..., *[None] * (padded.ndim - 2))], padded, padded.new_full((), value))


class _Packing:
    """Where the values of a packed sequence lie in its padded form, which is (steps, rows, ...) with unsorted rows.

    Attributes:
        is_token: For each step and row, whether it is no padding.
        steps: The steps that any row has.
        order: The rows from the longest to the shortest, and `ranks` each row's place in that order.
    """

    def __init__(self, lengths: Tensor, width: int, returns_order: bool, is_training: bool) -> None:
        self.lengths, self.returns_order, self._is_training = lengths, returns_order, is_training
        rows, steps = lengths.shape[0], torch.arange(width)[:, None]
        self.is_token = steps < lengths
        self.steps = _true_places(self.is_token.any(1))
        # Rows of equal length keep their order, as in `inspection.packing`. ExecuTorch's sort is not stable.
        self.order = (lengths * rows - torch.arange(rows)).argsort(descending=True)
        self.ranks = torch.zeros_like(self.order).scatter(0, self.order, torch.arange(rows))
        # PyTorch's `data` goes step by step. Evaluation has it row by row instead, so that batches can be joined.
        if is_training:
            places = (steps + self.order * width).flatten()
            self._places = places.index_select(0, _true_places(self.is_token.index_select(1, self.order).flatten()))
        else:
            self._places = _true_places(self.is_token.t().flatten())

    def packed(self, padded: Tensor) -> Any:
        """Return the `data` of a packed sequence, with its padded form noted on it."""
        data: Any = padded.transpose(0, 1).flatten(0, 1).index_select(0, self._places)
        data.padded = padded, data._version
        return data

    def padded(self, data: Tensor) -> Any:
        """Return the padded form of `data`. Its padding is finite, but need not be 0."""
        padded, version = getattr(data, "padded", (None, None))
        if version == data._version:
            return padded
        width, rows = self.is_token.shape
        by_row = data.new_zeros(rows * width, *data.shape[1:]).index_copy(0, self._places, data)
        return by_row.unflatten(0, (rows, width)).transpose(0, 1)

    def dropout(self, padded: Tensor, p: float) -> Tensor:
        """Apply dropout, using for each value the random number that PyTorch would use for it in `data`."""
        counts = self.is_token.sum(1, keepdim=True)
        places = counts.cumsum(0) - counts + self.ranks
        scales = dropout(torch.ones_like(padded).flatten(0, 1), p)
        return padded * scales.index_select(0, places.flatten()).view(padded.shape)


def _packing_of(sequence: rnn.PackedSequence) -> _Packing:
    packing: _Packing | None = getattr(sequence.batch_sizes, "packing", None)
    if packing is None or (packing.returns_order and sequence.sorted_indices is not packing.order):
        raise ExportError("a PackedSequence must keep the batch_sizes and sorted_indices of pack_padded_sequence")
    return packing


def _pack(
    check: RangeChecker,
    is_training: bool,
    _original: Any,
    input: Tensor,
    lengths: Any,
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> rnn.PackedSequence:
    """Trace `pack_padded_sequence`. The rows may come in any order: see `inspection.packing`."""
    padded = input.transpose(0, 1) if batch_first else input
    width, rows = padded.shape[:2]
    packing = _Packing(check(as_lengths(lengths, rows), "a length", 1, width), width, not enforce_sorted, is_training)
    batch_sizes: Any = packing.is_token.sum(1).index_select(0, packing.steps)
    batch_sizes.packing = packing
    order = (packing.order, packing.ranks) if packing.returns_order else ()
    return rnn.PackedSequence(packing.packed(_masked(padded, packing.lengths, 0)), batch_sizes, *order)


def _pad(
    check: RangeChecker,
    longest_rows: list[Any],
    _original: Any,
    sequence: rnn.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Trace `pad_packed_sequence`. If the result is as long as the longest row, add that size to `longest_rows`."""
    packing = _packing_of(sequence)
    padded, lengths = packing.padded(sequence.data), packing.lengths
    width = padded.shape[0]
    if total_length is not None and total_length < width:
        padded, lengths = padded[:total_length], check(lengths, "a length", 1, total_length)
    elif total_length is not None and total_length > width:
        padded = pad(padded, [0, 0] * (padded.ndim - 1) + [0, total_length - width])
    padded = _masked(padded, lengths, padding_value)
    if total_length is None and not pads_to_width.get():
        padded = padded.index_select(0, packing.steps)
        longest_rows.append(padded.shape[0])
    # PyTorch's result is contiguous if it has restored the rows' order, and models count on that in `view`.
    return (padded.transpose(0, 1) if batch_first else padded).contiguous(), lengths


def _forward(original: Any, layer: Any, input: Any, hx: Any = None) -> Any:
    """Trace the `forward` of an LSTM, a GRU or an RNN."""
    if not isinstance(input, rnn.PackedSequence):
        return original(layer, input, hx)
    packing, directions, is_lstm = _packing_of(input), 2 if layer.bidirectional else 1, layer.mode == "LSTM"
    x = packing.padded(input.data).contiguous()
    if hx is None:
        widths = [layer.proj_size or layer.hidden_size, layer.hidden_size] if is_lstm else [layer.hidden_size]
        initial = [x.new_zeros(layer.num_layers * directions, x.shape[1], width) for width in widths]
    else:
        initial = hx if is_lstm else [hx]

    def between(y: Tensor) -> Tensor:
        return packing.dropout(y, layer.dropout) if layer.dropout and layer.training else y

    layer._update_flat_weights()
    cell, weights = CELLS[layer.mode], layer._flat_weights
    output, *final = run_layers(cell, x, initial, weights, layer.bias, directions, between, packing.is_token)
    return input._replace(data=packing.packed(output)), tuple(final) if is_lstm else final[0]


@contextmanager
def tracing_packed_sequences(check: RangeChecker, is_training: bool) -> Iterator[None]:
    """Make packed sequences traceable within the block."""
    longest_rows: list[Any] = []
    with ExitStack() as stack:
        stack.enter_context(replaced(rnn.pack_padded_sequence, partial(_pack, check, is_training)))
        stack.enter_context(replaced(rnn.pad_packed_sequence, partial(_pad, check, longest_rows)))
        for kind in nn.LSTM, nn.GRU, nn.RNN:
            stack.enter_context(replaced(kind.forward, _forward))
        try:
            yield
        except Exception as error:
            if longest_rows:
                raise ExportError(f"{_NEEDS_TOTAL_LENGTH} ({summary(error)})") from error
            raise
    # Where the model needs the longest row to be as long as something else, the trace assumes that it is.
    if not all(map(row_symbols, longest_rows)):
        raise ExportError(_NEEDS_TOTAL_LENGTH)
