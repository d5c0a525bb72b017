"""Reads the user's example batch, from which export learns the data's shapes and takes rows for its checks.

None of those rows is stored in a bundle.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any, cast, get_args

import numpy as np
import torch
from torch import Tensor, nn

from fedwatt_export.errors import ExportError
from fedwatt_wire.manifest import Column, DType
from fedwatt_wire.messages import NAME

TRACED_BATCH = 5  # the batch size that export inspects and traces at; the graphs take any size
LARGE_ROW_VALUES = 2**16  # a photo of 224 pixels has more, and so has half a minute of sound
MAX_NESTING = 4  # how many containers deep a model's output is searched for tensors
LABELS = "labels"  # the argument by which a model that computes its own loss is given the target
_ALWAYS_ZERO = "token_type_ids"  # zeros in this input are no placeholder, and some models take no other value
IGNORED_LABEL = -100  # the label that PyTorch's cross-entropy leaves out


def tensors_in(output: Any, depth: int = MAX_NESTING) -> list[Tensor]:
    """Return the tensors of a model's output, from inside tuples, lists, dicts, dataclasses and plain objects."""
    if isinstance(output, Tensor):
        return [output]
    if not depth or isinstance(output, nn.Module | type):
        return []
    if isinstance(output, Mapping):
        members = list(output.values())
    elif isinstance(output, tuple | list):
        members = list(output)
    elif is_dataclass(output):
        members = [getattr(output, field.name, None) for field in fields(output)]
    else:
        members = list(getattr(output, "__dict__", {}).values())
    return [tensor for member in members for tensor in tensors_in(member, depth - 1)]


def dtype_of(name: str, tensor: Tensor) -> DType:
    """Return the manifest's name for the tensor's type, or refuse a type that devices lack."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if dtype not in get_args(DType):
        raise ExportError(f"{name} has type {dtype}, which devices do not support; convert it to float32")
    return cast(DType, dtype)


def widened(tensor: Tensor) -> Tensor:
    """Return a 16-bit float tensor in float32, which devices compute in. Any other is returned as it is."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _refuse_several_targets(y: Any) -> None:
    """Refuse a `y` that is a dict or a collection of tensors. A list of numbers or of NumPy rows is one target."""
    # NumPy arrays count as separate targets in a tuple, but as the rows of one target in a list.
    kinds = (Tensor, np.ndarray) if isinstance(y, tuple) else Tensor
    if isinstance(y, Mapping) or (isinstance(y, tuple | list) and any(isinstance(p, kinds) and p.ndim for p in y)):
        raise ExportError(
            "the example's y holds several targets, but a data file has one; pack them into one tensor, "
            "as torch.column_stack does, and take them apart in the loss, with .long() for class labels"
        )


class Example:
    """The example `(x, y)`, as `tensors` and as the manifest's `columns`. Both hold the inputs, then the target.

    `x` is a tensor, a tuple of tensors for several arguments, or a dict for keyword arguments. With None for `y`, as
    for an autoencoder, the first input is also the target and a data file needs no `y`.

    A dict alone stands for `(dict, None)`. If it holds `labels`, those are the target, and `holds_labels` is set.

    The manifest calls each of these tensors a *column*, and describes it by its name, its type and the shape of one
    row. Devices accept NaN in a column only if the example has one there.
    """

    min_length = 1

    def __init__(self, example: Any) -> None:
        try:
            x, y = (example, None) if isinstance(example, Mapping) else example
            self.holds_labels = y is None and isinstance(x, Mapping) and LABELS in x
            if isinstance(x, Mapping):
                named = dict(x)
                y = named.pop(LABELS) if self.holds_labels else y
            elif isinstance(x, tuple | list):
                named = {f"x{index}": part for index, part in enumerate(x)}
            else:
                named = {"x": x}
            self._keywords = list(named) if isinstance(x, Mapping) else None
            self.has_target = y is not None
            _refuse_several_targets(y)
            # The target comes last. Without a `y`, the first input is listed again in its place.
            target_name = LABELS if self.holds_labels else "y"
            given = [*named.items(), (target_name, y) if self.has_target else next(iter(named.items()))]
            parts = [(name, widened(torch.as_tensor(part).detach().cpu())) for name, part in given]
        except (TypeError, ValueError, RuntimeError, StopIteration):
            raise ExportError("the example must be a pair (x, y) of tensors, or (x, None) without labels") from None
        self.tensors = [tensor for _, tensor in parts]
        if "y" in named or not all(isinstance(name, str) and NAME.holds(name) for name in named):
            raise ExportError("the example's inputs need plain names, other than y")
        if not all(tensor.ndim and len(tensor) == len(self.tensors[0]) > 0 for tensor in self.tensors):
            shapes = ", ".join(f"{name} {tuple(tensor.shape)}" for name, tensor in parts)
            raise ExportError(f"the example's shapes are {shapes}; all must start with the same batch size")
        self.columns = tuple(
            Column(name, dtype_of(name, t), tuple(t.shape[1:]), allows_nan=bool(t.isnan().any())) for name, t in parts
        )

    @property
    def lengths(self) -> range | None:
        """The lengths that devices may give the sequences, or None if all shapes are fixed. See `free_length`."""
        longest = next((column.shape[0] for column in self.columns if column.padding is not None), None)
        return range(self.min_length, longest + 1) if longest else None

    def length_of(self, batch: Sequence[Tensor]) -> int | None:
        """Return the length of a batch's sequences, or None if all shapes are fixed."""
        pairs = zip(self.columns, batch, strict=False)
        return next((tensor.shape[1] for column, tensor in pairs if column.padding is not None), None)

    def call(self, model: nn.Module, inputs: Sequence[Tensor], **others: Tensor) -> Any:
        """Call the model on `inputs`, by position or by keyword as the example gave them, and on the `others`."""
        if self._keywords:
            return model(**dict(zip(self._keywords, inputs, strict=True)), **others)
        return model(*inputs, **others)

    def padding_mask(self, batch: Sequence[Tensor]) -> Tensor | None:
        """Return the batch's `attention_mask` if the target is the first input, whose padding is then no label."""
        mask = dict(zip(self._keywords or (), batch, strict=False)).get("attention_mask")
        return mask if not self.has_target and mask is not None and mask.ndim == batch[-1].ndim else None

    @property
    def has_large_rows(self) -> bool:
        """Whether rows are so large, as photos are, that checks should use as few as they can."""
        return sum(tensor[0].numel() for tensor in self.tensors) > LARGE_ROW_VALUES

    @property
    def cheap_rows(self) -> int:
        """The size of a batch for a check that any size suits."""
        return 2 if self.has_large_rows else TRACED_BATCH

    def cheap_batch(self, seed: int = 0) -> list[Tensor]:
        """Return a batch of `cheap_rows`."""
        return self.batch(self.cheap_rows, seed)

    def batch(self, size: int = TRACED_BATCH, seed: int = 0) -> list[Tensor]:
        """Return `size` of the example's rows at random, repeated if need be: the inputs, then the target.

        Placeholder data, such as all zeros, is given random values, so the rows may differ from the example's.
        """
        generator = torch.Generator().manual_seed(seed)
        count = len(self.tensors[0])
        rows = torch.randperm(max(size, count), generator=generator)[:size] % count
        batch = [tensor[rows].contiguous() for tensor in self.tensors]
        for column, whole, part in zip(self.columns, self.tensors[:-1], batch, strict=False):
            # An input of zeros, or of one repeated row, would hide wrong gradients. So it gets random values added.
            if whole.is_floating_point() and (whole == whole[0]).all():
                part += torch.rand(part.shape, generator=generator, dtype=part.dtype)
            elif whole.dtype != torch.bool and not whole.any() and column.name != _ALWAYS_ZERO:
                # Bytes may be pixels, so they get their full range. Other integers may be indices, so they get 0 or 1.
                limit = 256 if whole.dtype == torch.uint8 else 2
                part += torch.randint(limit, part.shape, generator=generator, dtype=part.dtype)
        if not self.has_target:
            batch[-1] = batch[0].clone()
        elif not self.tensors[-1].any():
            # Targets that are all zero hide gradients too: a loss may skip them as padding, or find no target that
            # ranks above another. So half become ones.
            bits = torch.randperm(batch[-1].numel(), generator=generator) % 2
            batch[-1] = bits.view(batch[-1].shape).to(batch[-1].dtype)
        return batch
