"""Converts between a message and what MQTT carries: a kind and a payload.

The kind is the message's class name in lower case, and is the last part of the topic. The payload is JSON, except for a
`Chunk`, a piece of a file, which is binary.
"""

import struct
from typing import get_args

import numpy as np

from fedwatt_wire.aggregators import AggregatorMessage
from fedwatt_wire.keepers import KeeperMessage
from fedwatt_wire.messages import CHUNK_BYTES, Chunk, TrainingMessage
from fedwatt_wire.planning import PlanningMessage
from fedwatt_wire.schema import SchemaError, from_json, to_json

Message = TrainingMessage | PlanningMessage | KeeperMessage | AggregatorMessage

KINDS: dict[str, type[Message]] = {kind.__name__.lower(): kind for kind in get_args(Message)}
_CHUNK_HEADER = struct.Struct("<32sII")  # the file's SHA-256, the chunk's index, its checksum
MAX_PAYLOAD_BYTES = _CHUNK_HEADER.size + CHUNK_BYTES


def _checksum(data: bytes) -> int:
    """Return the sum of the data's 32-bit words, modulo 2**32. The data is padded with zeros to a whole word.

    A weak sum is enough: SHA-256 guards the whole file, and this only saves fetching all of it again for one damaged
    chunk. CRC-32 would take a tenth of a round's CPU time.
    """
    return int(np.add.reduce(np.frombuffer(data + bytes(-len(data) % 4), "<u4"), dtype=np.uint32))


def encode(message: Message) -> tuple[str, bytes]:
    """Return the message's kind, which ends its topic, and its payload."""
    if isinstance(message, Chunk):
        header = _CHUNK_HEADER.pack(bytes.fromhex(message.sha256), message.index, _checksum(message.data))
        return "chunk", header + message.data
    return type(message).__name__.lower(), to_json(message).encode()


def decode(kind: str, payload: bytes) -> Message:
    """Return the message in a payload. Raise `SchemaError` if it is not a valid message of this kind."""
    if kind not in KINDS:
        raise SchemaError("unknown kind of message")
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise SchemaError(f"longer than {MAX_PAYLOAD_BYTES} bytes")
    if kind != "chunk":
        return from_json(payload, KINDS[kind])
    if len(payload) < _CHUNK_HEADER.size:
        raise SchemaError("shorter than a chunk's header")
    digest, index, checksum = _CHUNK_HEADER.unpack_from(payload)
    data = payload[_CHUNK_HEADER.size :]
    if _checksum(data) != checksum:
        raise SchemaError("wrong checksum")
    return Chunk(digest.hex(), index, data)
