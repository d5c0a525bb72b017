"""Traces the rows' lengths where a model gives them to `pack_padded_sequence` or `ctc_loss` as a Python list.

A list cannot have a symbolic size, so making one would tie the trace to one batch size. The two usual ways to make one
give a stand-in instead, which `as_lengths` reads. A model that does more with a stand-in fails to trace, or fails the
parity check at another batch size.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import SymInt, Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor

from fedwatt_export.graph import aten, row_symbols


class _Listed:
    """Stands for `tensor.tolist()` or `tensor.numpy()`, whose values a trace does not know."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def tolist(self) -> "_Listed":
        return self

    def __getitem__(self, _index: Any) -> NoReturn:
        raise DataDependentOutputException(aten._local_scalar_dense.default)


def as_lengths(lengths: Any, rows: int) -> Tensor:
    """Return a tensor, a list or a stand-in as an int64 tensor with a length for each of the `rows`."""
    tensor = lengths.tensor if isinstance(lengths, _Listed) else lengths
    if not isinstance(tensor, Tensor):
        tensor = torch.stack([torch.full((), length) for length in lengths])
    return tensor.long().reshape(-1).expand(rows)


def _listed(tensor: Tensor, original: Any, *args: Any, **kwargs: Any) -> Any:
    is_per_row = tensor.ndim == 1 and row_symbols(tensor.shape[0])
    return _Listed(tensor) if is_per_row else original(tensor, *args, **kwargs)


def _repeated(count: SymInt, original: Any, items: Any) -> Any:
    """Compute `items * count`. For `[length] * rows` that is just `[length]`, which broadcasts over the rows."""
    is_one_number = isinstance(items, list | tuple) and len(items) == 1 and isinstance(items[0], int | SymInt)
    return items if is_one_number and row_symbols(count) else original(count, items)


def _ctc_loss(log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, *settings: Any) -> Any:
    rows = log_probs.shape[1] if log_probs.ndim == 3 else 1
    lengths = as_lengths(input_lengths, rows), as_lengths(target_lengths, rows)
    return aten.ctc_loss.Tensor(log_probs, targets, *lengths, *settings)


@contextmanager
def tracing_length_lists() -> Iterator[None]:
    """Make lists of lengths traceable within the block."""
    with ExitStack() as stack:
        for name in "tolist", "numpy":
            stack.enter_context(patch.object(FakeTensor, name, partialmethod(_listed, getattr(FakeTensor, name))))
        stack.enter_context(patch.object(SymInt, "__rmul__", partialmethod(_repeated, SymInt.__rmul__)))
        stack.enter_context(patch("torch.ctc_loss", _ctc_loss))
        yield
