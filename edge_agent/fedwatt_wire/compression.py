"""Encodes weights and deltas for transfer: as they are, or as float16 or int8 with one scale for each block.

A compressed tensor is flattened and cut into blocks of `BLOCK` values. Its bytes are one float32 scale for each block,
followed by all its values, each divided by its block's scale.

Only parameters are compressed. Buffers, such as BatchNorm's statistics, are small and must stay exact.
"""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.manifest import Array, Manifest, Tensor
from fedwatt_wire.messages import Encoding
from fedwatt_wire.tensor_bytes import bytes_of, pack

BLOCK = 256  # values that share one scale
MIN_MAPPED_BYTES = 2**18  # `view` reads a smaller tensor instead of memory-mapping it
_TYPES: dict[str, np.dtype[Any]] = {"fp16": np.dtype("<f2"), "int8": np.dtype("i1")}
_FULL_SCALE = {"fp16": 1, "int8": 127}  # what the largest magnitude in a block is encoded as


def _layout(manifest: Manifest, encoding: Encoding) -> list[tuple[Tensor, Encoding]]:
    """Return each tensor of the weights, in order, with the encoding that applies to it."""
    return [*((tensor, encoding) for tensor in manifest.parameters), *((tensor, "none") for tensor in manifest.buffers)]


def _block_count(size: int) -> int:
    return math.ceil(size / BLOCK)


def _size_bytes(tensor: Tensor, encoding: Encoding) -> int:
    if encoding == "none":
        return tensor.size_bytes
    # A 4-byte scale for each block, then the values.
    return 4 * _block_count(tensor.size) + _TYPES[encoding].itemsize * tensor.size


def _in_blocks(values: Array) -> Array:
    """Return a float32 copy with one block in each row, padded with zeros."""
    blocks = np.zeros((_block_count(values.size), BLOCK), np.float32)
    blocks.ravel()[: values.size] = values.ravel()
    return blocks


def _compress(array: Array, encoding: Encoding) -> bytes | memoryview:
    """Return the bytes of one tensor in this encoding.

    Each block has its own scale, so one very large value costs precision only in its block, and float16 cannot
    overflow.
    """
    if encoding == "none":
        return bytes_of(array)
    blocks = _in_blocks(array)
    scales = _scales(blocks, encoding)
    return pack([scales, _scaled(blocks, scales, encoding)[: array.size]])


def _compress_in_pieces(array: Array, encoding: Encoding) -> Iterator[bytes | memoryview]:
    """Yield the same bytes as `_compress`, without a copy of the tensor. It is read twice, as its scales come first."""
    scales = [_scales(_in_blocks(part), encoding) for part in blocks_of(array)]
    yield pack(scales)
    for part, own_scales in zip(blocks_of(array), scales, strict=True):
        yield bytes_of(_scaled(_in_blocks(part), own_scales, encoding)[: part.size])


def _scales(blocks: Array, encoding: Encoding) -> Array:
    # max(largest, -smallest) is each block's largest magnitude, found without the copy that `abs` would make.
    return np.asarray(np.maximum(blocks.max(1), -blocks.min(1)) / np.float32(_FULL_SCALE[encoding]))


def _scaled(blocks: Array, scales: Array, encoding: Encoding) -> Array:
    """Return the values of the `blocks`, which are overwritten, divided by their scales and in the encoding's type."""
    blocks /= np.maximum(scales, np.finfo(np.float32).tiny)[:, None]  # a block of zeros has a scale of 0
    if encoding == "int8":
        np.rint(blocks, out=blocks)
    return blocks.ravel().astype(_TYPES[encoding])


def _decompress(data: bytes | memoryview, tensor: Tensor, encoding: Encoding) -> Array:
    """Return the tensor that `_compress` encoded as `data`. An uncompressed one shares its memory with `data`."""
    if encoding == "none":
        return np.frombuffer(data, np.dtype(tensor.dtype).newbyteorder("<")).reshape(tensor.shape)
    scales = np.frombuffer(data, "<f4", _block_count(tensor.size))
    blocks = _in_blocks(np.frombuffer(data, _TYPES[encoding], offset=scales.nbytes))
    with np.errstate(all="ignore"):  # a faulty device's values are checked afterwards
        blocks *= scales[:, None]
    return blocks.ravel()[: tensor.size].reshape(tensor.shape)


def encoded_bytes(manifest: Manifest, encoding: Encoding) -> int:
    """Return the size of the weights, or of a delta, in this encoding."""
    return sum(_size_bytes(*entry) for entry in _layout(manifest, encoding))


def decode(manifest: Manifest, encoding: Encoding, file: IO[bytes]) -> Iterator[Array]:
    """Yield the tensors of an encoded file one at a time, as writable arrays, and then close the file."""
    with file:
        for entry in _layout(manifest, encoding):
            data = np.empty(_size_bytes(*entry), np.uint8).data  # quicker to allocate than a bytearray
            if file.readinto(data) != len(data):  # type: ignore[attr-defined]
                raise FedwattError("a file of weights has been cut short")
            yield _decompress(data, *entry)


def view(manifest: Manifest, encoding: Encoding, path: Path) -> Iterator[Array]:
    """Yield the same tensors as `decode`, which may be read-only. Large ones are memory-mapped, which saves a copy."""
    with path.open("rb") as file:
        for entry in _layout(manifest, encoding):
            start, size_bytes = file.tell(), _size_bytes(*entry)
            if size_bytes < MIN_MAPPED_BYTES:
                yield _decompress(file.read(size_bytes), *entry)
            else:
                yield _decompress(np.memmap(file, np.uint8, "r", start, size_bytes).data, *entry)
                file.seek(start + size_bytes)


def encode(manifest: Manifest, encoding: Encoding, arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    """Yield the encoded bytes of each tensor in turn."""
    return (_compress(array, kind) for array, (_, kind) in zip(arrays, _layout(manifest, encoding), strict=True))


def encode_in_pieces(manifest: Manifest, encoding: Encoding, arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    """Yield the same bytes as `encode`, but without holding a whole compressed tensor."""
    for array, (_, kind) in zip(arrays, _layout(manifest, encoding), strict=True):
        yield from [bytes_of(array)] if kind == "none" else _compress_in_pieces(array, kind)


def decode_parts(manifest: Manifest, encoding: Encoding, parts: Iterable[bytes | memoryview]) -> list[Array]:
    """Decode the bytes that `encode` yielded for each tensor. An uncompressed tensor is not copied."""
    return [_decompress(data, *entry) for data, entry in zip(parts, _layout(manifest, encoding), strict=True)]


def as_received(manifest: Manifest, encoding: Encoding, arrays: Iterable[Array]) -> list[Array]:
    """Return the arrays as the receiver would have them, after the rounding of this encoding."""
    return decode_parts(manifest, encoding, encode(manifest, encoding, arrays))


def encode_with_feedback(
    manifest: Manifest, encoding: Encoding, arrays: Iterable[Array], carried: Iterable[Array]
) -> Iterator[tuple[bytes | memoryview, Array]]:
    """Encode a delta with error feedback: what rounding lost from the last delta is added to this one first.

    `carried` holds that earlier loss, the residual, with one array for each tensor. It is empty if there is none. Yield
    each tensor's bytes, together with its new residual.
    """
    earlier = iter(carried)
    for array, (tensor, kind) in zip(arrays, _layout(manifest, encoding), strict=True):
        corrected = np.asarray(array + next(earlier, 0))
        data = _compress(corrected, kind)
        yield data, np.asarray(corrected - _decompress(data, tensor, kind))
