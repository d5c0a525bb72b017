"""The messages that transfer a file."""

from dataclasses import dataclass
from typing import Annotated

from fedwatt_wire.schema import Count, Rule, Sha256, between

CHUNK_BYTES = 120 * 1024  # larger chunks cost less CPU time, but some brokers take no packet over 128 kB
MAX_WANTED_CHUNKS = 32  # in one `Want`
MAX_BLOB_BYTES = 2**32
_FEW_CHUNKS = Rule(f"at most {MAX_WANTED_CHUNKS} numbers", lambda chunks: len(chunks) <= MAX_WANTED_CHUNKS)


@dataclass(frozen=True)
class Blob:
    """A reference to a file by its content: its hash and its size."""

    sha256: Sha256
    size_bytes: Annotated[int, between(0, MAX_BLOB_BYTES)]


@dataclass(frozen=True)
class Want:
    """The receiver of a file asks for some of its chunks, by their indices."""

    sha256: Sha256
    chunks: Annotated[tuple[Count, ...], _FEW_CHUNKS]


@dataclass(slots=True)  # not frozen, as a frozen dataclass takes three times as long to create
class Chunk:
    """One piece of a file: up to `CHUNK_BYTES` bytes, from offset `index` x `CHUNK_BYTES`."""

    sha256: str
    index: int
    data: bytes
