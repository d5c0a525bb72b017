"""Any message as a topic's last part and a payload."""

import struct
import zlib
from typing import get_args

from fedwatt_wire.messages import CHUNK_BYTES, Chunk, TrainingMessage
from fedwatt_wire.planning import PlanningMessage
from fedwatt_wire.schema import SchemaError, from_json, to_json

Message = TrainingMessage | PlanningMessage

KINDS: dict[str, type[Message]] = {kind.__name__.lower(): kind for kind in get_args(Message)}
_CHUNK_HEADER = struct.Struct("<32sII")
MAX_PAYLOAD_BYTES = _CHUNK_HEADER.size + CHUNK_BYTES


def encode(message: Message) -> tuple[str, bytes]:
    """Return the message's kind, which ends its topic, and its payload."""
    if isinstance(message, Chunk):
        header = _CHUNK_HEADER.pack(bytes.fromhex(message.sha256), message.index, zlib.crc32(message.data))
        return "chunk", header + message.data
    return type(message).__name__.lower(), to_json(message).encode()


def decode(kind: str, payload: bytes) -> Message:
    """Raise `SchemaError` for anything but a valid message."""
    if kind not in KINDS:
        raise SchemaError("unknown kind of message")
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise SchemaError(f"longer than {MAX_PAYLOAD_BYTES} bytes")
    if kind != "chunk":
        return from_json(payload, KINDS[kind])
    if len(payload) < _CHUNK_HEADER.size:
        raise SchemaError("shorter than a chunk's header")
    digest, index, crc = _CHUNK_HEADER.unpack_from(payload)
    data = payload[_CHUNK_HEADER.size :]
    if zlib.crc32(data) != crc:
        raise SchemaError("wrong checksum")
    return Chunk(digest.hex(), index, data)
