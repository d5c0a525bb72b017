"""Weighted sums of updates: the request for one, its arithmetic, and the files in which aggregators hand it on.

Theory of operation
-------------------
The built-in stages only give each update a factor, so the mean of a round is a sum, which can be taken where the
updates lie. A `SumRequest` lists the factors. A run that holds the updates itself answers it with `add_up`.

With aggregators, all those that hold some of the updates get the same request. Each but one answers with
`write_partial_sum`. The last adds those files to its own updates with `write_total`, and the coordinator reads only
that total, with `read_total`.

Aggregators round each product for a float32 tensor to that type, and add the products in float64. Such additions
are exact unless the products differ by a factor of many millions. So the total, which is rounded once, does not depend
on which aggregator held which update.

A file has these arrays, one after the other: the sum for each parameter, or else the sum of the masked words; the sum
for each buffer; and a byte for each term, which is 1 if that update had a negative variance.
"""

import math
from base64 import b64decode, b64encode
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np

from fedwatt_coordinator.aggregation.model import rebased_buffers
from fedwatt_coordinator.algorithms.builtin.fedavg import add_scaled
from fedwatt_privacy.fixed_point import WORD
from fedwatt_wire import FedwattError
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.compression import view
from fedwatt_wire.manifest import Array, Manifest, Tensor
from fedwatt_wire.messages import Encoding
from fedwatt_wire.schema import Count
from fedwatt_wire.tensor_bytes import bytes_of, pack

# Gives a session's change to each parameter and buffer, in order. For a masked update it gives one array, of its words.
ReadChanges = Callable[[str], Iterable[Array]]


class InvalidSumError(FedwattError):
    """The file at `path` is not an answer to its request, as it has the wrong size or a value that is not finite."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"its sum {cause}")
        self.path = path


@dataclass(frozen=True)
class Term:
    """One update's part in a sum. Its parameters are multiplied by `factor`, and its buffers by `buffer_factor`.

    A factor of None leaves those tensors out. `staleness` says from which of the request's `buffers` it was trained.
    """

    session: str
    factor: float | None = None
    buffer_factor: float | None = None
    staleness: Count = 0


@dataclass(frozen=True)
class SumRequest:
    """Asks for the sum of some updates.

    Attributes:
        words: For masked updates, their length. Those are added modulo 2**32, without factors. Otherwise it is 0.
        buffers: The model's buffers as `encode_buffers` gives them, by their staleness, of which 0 is the latest
            version. They are needed to rebase stale changes and to find negative variances.
    """

    terms: tuple[Term, ...]
    words: Count = 0
    buffers: dict[str, str] = field(default_factory=dict)

    @property
    def sessions(self) -> list[str]:
        return [term.session for term in self.terms]

    @property
    def has_parameters(self) -> bool:
        return any(term.factor is not None for term in self.terms)

    @property
    def is_empty(self) -> bool:
        """Whether it asks for no tensor, so that no update need be read."""
        return not (self.words or self.has_parameters or self.buffers)

    def tensors_of(self, manifest: Manifest) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the parameters and the buffers whose sums it asks for."""
        return manifest.parameters if self.has_parameters else (), manifest.buffers if self.buffers else ()


@dataclass
class Sum:
    """The answer to a request, whose arrays are the caller's to change. Tensors that no term asked for are left out.

    `negative` has a byte for each term, which is 1 if its update had a negative variance.
    """

    words: Array
    parameters: dict[str, Array]
    buffers: dict[str, Array]
    negative: Array

    @property
    def arrays(self) -> list[Array]:
        """All its arrays, in the order of a file."""
        return [self.words, *self.parameters.values(), *self.buffers.values(), self.negative]


def encode_buffers(by_staleness: Mapping[int, Sequence[Array]]) -> dict[str, str]:
    """Return the buffers of some versions as text, for `SumRequest.buffers`."""
    return {str(staleness): b64encode(pack(buffers)).decode() for staleness, buffers in by_staleness.items()}


def read_upload(manifest: Manifest, encoding: Encoding, path: Path, *, is_masked: bool) -> Iterator[Array]:
    """Yield the arrays of an upload from its file, as `ReadChanges` does. `manifest` has only the shared tensors."""
    return iter([np.memmap(path, WORD, "r")]) if is_masked else view(manifest, encoding, path)


def add_up(request: SumRequest, manifest: Manifest, read: ReadChanges) -> Sum:
    """Return the sum of all the request's updates. It adds in the parameters' own type, to save memory."""
    total = _zeros(request, manifest, np.float32)
    _add_updates(total, request, manifest, read, set(request.sessions), np.float64)
    return total


def write_partial_sum(
    request: SumRequest, manifest: Manifest, read: ReadChanges, held: Container[str], path: Path
) -> None:
    """Write the sum of those of the request's sessions that are `held`, for `write_total` to add to others.

    It needs memory for twice the model, however many updates there are.
    """
    total = _zeros(request, manifest, np.float64)
    _add_updates(total, request, manifest, read, held, np.float32)
    with path.open("wb") as file:
        file.writelines(map(bytes_of, total.arrays))


def write_total(
    request: SumRequest,
    manifest: Manifest,
    read: ReadChanges,
    held: Container[str],
    path: Path,
    partial_sums: Iterable[Path] = (),
) -> None:
    """Write the sum of the sessions that are `held` and of the `partial_sums` of all the others, for `read_total`.

    Raise `InvalidSumError` for a partial sum that is not valid.
    """
    total = _zeros(request, manifest, np.float64)
    _add_updates(total, request, manifest, read, held, np.float32)
    for partial_sum in partial_sums:
        with _open_sum(partial_sum, sum_bytes(request, manifest, is_partial=True)) as file:
            for block in _blocks(total):
                block += _read_into(np.empty_like(block), file, partial_sum)
    with path.open("wb") as file:
        for array, (_, dtype) in zip(total.arrays, _layout(request, manifest, np.float32), strict=True):
            file.writelines(bytes_of(block.astype(dtype)) for block in blocks_of(array))


def read_total(request: SumRequest, manifest: Manifest, path: Path) -> Sum:
    """Return what `write_total` wrote. Raise `InvalidSumError` if the file is not valid."""
    total = _zeros(request, manifest, np.float32)
    with _open_sum(path, sum_bytes(request, manifest, is_partial=False)) as file:
        for block in _blocks(total):
            _read_into(block, file, path)
    return total


def sum_bytes(request: SumRequest, manifest: Manifest, *, is_partial: bool) -> int:
    """Return the size of a partial sum's file or of the total's, so that any other is refused before its transfer."""
    layout = _layout(request, manifest, np.float64 if is_partial else np.float32)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout)


def _layout(request: SumRequest, manifest: Manifest, least_type: type) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """Return the shape and type of each array in a sum whose parameters have at least the precision `least_type`."""
    parameters, buffers = request.tensors_of(manifest)
    return [
        ((request.words,), WORD),
        *((tensor.shape, np.result_type(tensor.dtype, least_type)) for tensor in parameters),
        *((tensor.shape, np.dtype(np.float64)) for tensor in buffers),
        ((len(request.terms),), np.dtype(np.uint8)),
    ]


def _zeros(request: SumRequest, manifest: Manifest, least_type: type) -> Sum:
    """Return a sum of no updates."""
    arrays = (np.zeros(shape, dtype) for shape, dtype in _layout(request, manifest, least_type))
    words = next(arrays)
    parameters, buffers = ({each.name: next(arrays) for each in tensors} for tensors in request.tensors_of(manifest))
    return Sum(words, parameters, buffers, next(arrays))


def _add_updates(
    total: Sum, request: SumRequest, manifest: Manifest, read: ReadChanges, held: Container[str], buffer_type: type
) -> None:
    """Add the request's updates that are `held` to `total`, one tensor at a time.

    The products for a buffer are rounded to `buffer_type`, unless it holds integers or float64, which need more digits.
    """
    if request.is_empty:
        return
    versions = {int(staleness): _decode_buffers(manifest.buffers, text) for staleness, text in request.buffers.items()}
    for position, term in enumerate(request.terms):
        if term.session not in held:
            continue
        changes = iter(read(term.session))
        if request.words:
            for block, words in zip(blocks_of(total.words), blocks_of(next(changes).view(WORD)), strict=True):
                np.add(block, words, out=block)
            continue
        for tensor, change in zip(manifest.parameters, changes, strict=False):  # leaves the buffers unread
            if term.factor is not None:
                add_scaled(total.parameters[tensor.name], change, term.factor, np.result_type(change, np.float32))
        if term.buffer_factor is not None:
            received = versions[term.staleness]
            for tensor, change, is_negative in rebased_buffers(manifest.buffers, changes, received, versions[0]):
                product_type = buffer_type if tensor.dtype == "float32" else np.float64
                add_scaled(total.buffers[tensor.name], change, term.buffer_factor, product_type)
                total.negative[position] |= is_negative


def _decode_buffers(tensors: Sequence[Tensor], text: str) -> list[Array]:
    data, start, arrays = b64decode(text), 0, []
    for tensor in tensors:
        little_endian = np.dtype(tensor.dtype).newbyteorder("<")
        arrays.append(np.frombuffer(data, little_endian, tensor.size, start).reshape(tensor.shape))
        start += tensor.size_bytes
    return arrays


def _blocks(total: Sum) -> Iterator[Array]:
    return (block for array in total.arrays for block in blocks_of(array))


def _open_sum(path: Path, expected_bytes: int) -> BufferedReader:
    if (size_bytes := path.stat().st_size) != expected_bytes:
        raise InvalidSumError(path, f"has {size_bytes:,} bytes instead of {expected_bytes:,}")
    return path.open("rb")


def _read_into(block: Array, file: BufferedReader, path: Path) -> Array:
    """Fill a block from a sum's file, and return it. Raise `InvalidSumError` if a value is not finite."""
    file.readinto(block.data)
    if not np.isfinite(block).all():
        raise InvalidSumError(path, "has a value that is not finite")
    return block
