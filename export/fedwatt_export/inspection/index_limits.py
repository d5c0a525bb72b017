"""Finds the inputs that index an embedding table, so that devices can check their data against the table's size."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedwatt_export.inspection.model_runner import ModelRunner


class _LookUps(TorchFunctionMode):
    """Notes in `sizes` the size of each table in which the model looks up the whole of `indices`, as it is."""

    def __init__(self, indices: Tensor) -> None:
        super().__init__()
        self._indices = indices
        self.sizes: list[int] = []

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            given, table = args[:2]
            is_view = given is self._indices or given._base is self._indices
            if is_view and given.numel() == self._indices.numel() and given.is_contiguous():
                self.sizes.append(len(table))
        return func(*args, **(kwargs or {}))


def index_limit(runner: ModelRunner, index: int) -> int | None:
    """Return the limit below which the values of the input at `index` must lie, from 0 up, or None if it has none.

    That is the size of the table in which the model looks the input up. If the model first computes with the input or
    takes it apart, the limit is found by trial: it is the smallest size of an embedding table that, put in as a value,
    makes the model fail at every position of the input. A model that accepts -1 gets no limit.
    """
    batch, state = runner.example.batch(), runner.fresh_state()
    tables = [layer for layer in runner.model.modules() if isinstance(layer, nn.Embedding)]
    sizes: list[int] = sorted({table.num_embeddings for table in tables})
    if not sizes or batch[index].dtype not in (torch.int32, torch.int64):
        return None

    def fails(value: int, position: int | slice) -> bool:
        """Return whether the model fails when every row of the input has `value` at `position`."""
        changed = [column.clone() for column in batch]
        changed[index].view(len(batch[index]), -1)[:, position] = value
        try:
            runner.run(changed)
        except Exception:
            return True
        return False

    with state.active():
        if not fails(-1, slice(None)):
            return None
        columns = [column.clone() for column in batch]
        with _LookUps(columns[index]) as look_ups:
            runner.run(columns)
        if look_ups.sizes and not columns[index]._version:  # the model has not changed the input in place
            return int(min(look_ups.sizes))
        positions = range(batch[index][0].numel())
        for size in sizes:
            # An input that fails just below the size too is no index, but something else, such as a length.
            if all(fails(size, at) for at in positions) and not all(fails(size - 1, at) for at in positions):
                return size
    return None
