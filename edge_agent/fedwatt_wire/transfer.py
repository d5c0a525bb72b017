"""Chunked transfer. The receiver pulls, so it alone decides how much is in flight and what to ask again."""

import hashlib
import os
from collections import OrderedDict, deque
from collections.abc import Iterator
from pathlib import Path

from fedwatt_wire.files import holds
from fedwatt_wire.messages import CHUNK_BYTES, MAX_WANTED_CHUNKS, Blob, Chunk, Want

MIN_PATIENCE_S = 2.0
MAX_PATIENCE_S = 30.0


def chunk_count(blob: Blob) -> int:
    return -(-blob.size_bytes // CHUNK_BYTES)


# These take a third of the system calls of `open`. A thousand transfers could not each keep a file open.
def _read_chunk(path: Path, index: int) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, CHUNK_BYTES, index * CHUNK_BYTES)
    finally:
        os.close(descriptor)


def _write_chunk(path: Path, chunk: Chunk) -> None:
    descriptor, written = os.open(path, os.O_WRONLY), 0
    try:
        while written < len(chunk.data):  # after a short write, the next one says why
            written += os.pwrite(descriptor, chunk.data[written:], chunk.index * CHUNK_BYTES + written)
    finally:
        os.close(descriptor)


def _missing(blob: Blob, path: Path) -> Iterator[int]:
    """A chunk that was never written reads as zeros. One that really is all zeros is only fetched again."""
    with path.open("rb") as file:
        for index in range(chunk_count(blob)):
            data = file.read(CHUNK_BYTES)
            if len(data) < min(CHUNK_BYTES, blob.size_bytes - index * CHUNK_BYTES) or data == bytes(len(data)):
                yield index


class Inbound:
    """Pulls one blob into a file, over what is there. If it `resumes`, that is from an earlier try, and is kept."""

    def __init__(self, blob: Blob, path: Path, *, resumes: bool = False) -> None:
        self.blob, self.path = blob, path
        self.is_resumed = resumes and path.exists() and 0 < path.stat().st_size <= blob.size_bytes
        self._unasked = deque(_missing(blob, path) if self.is_resumed else range(chunk_count(blob)))
        self._awaited: set[int] = set()
        self._heard_s = self._nudged_s = 0.0
        self._gap_s = 0.5
        self._backoff = 1.0
        # Chunks mostly come in order, and are hashed while they are at hand.
        self._digest, self._hashed = hashlib.sha256(), 0
        path.touch()
        if path.stat().st_size > blob.size_bytes:
            os.truncate(path, blob.size_bytes)

    @property
    def is_complete(self) -> bool:
        return not self._unasked and not self._awaited

    @property
    def is_stalled(self) -> bool:
        return self._backoff > 1

    def hurry(self) -> None:
        self._backoff = 1.0

    def is_intact(self) -> bool:
        if self._hashed == chunk_count(self.blob):
            return self._digest.hexdigest() == self.blob.sha256
        return holds(self.path, self.blob)

    def want(self, now_s: float, limit: int = MAX_WANTED_CHUNKS) -> Want | None:
        """What to ask for now, if anything. Call it after each chunk and about once a second."""
        if self._awaited and now_s - max(self._heard_s, self._nudged_s) >= self._patience_s():
            self._nudged_s = now_s
            self._backoff = min(self._backoff * 2, MAX_PATIENCE_S)
            return Want(self.blob.sha256, tuple(sorted(self._awaited)))
        # About two seconds of data: more would hold up the keepalive on a slow link.
        window = min(limit, max(2, int(2 / max(self._gap_s, 0.01))))
        if len(self._awaited) > window // 2:
            return None
        fresh = [self._unasked.popleft() for _ in range(min(window - len(self._awaited), len(self._unasked)))]
        if not fresh:
            return None
        if not self._awaited:
            self._heard_s = now_s
        self._awaited.update(fresh)
        return Want(self.blob.sha256, tuple(fresh))

    def accept(self, chunk: Chunk, now_s: float) -> None:
        """Store a chunk that was asked for; ignore any other."""
        offset = chunk.index * CHUNK_BYTES
        if (
            chunk.sha256 != self.blob.sha256
            or chunk.index not in self._awaited
            or len(chunk.data) != min(CHUNK_BYTES, self.blob.size_bytes - offset)
        ):
            return
        _write_chunk(self.path, chunk)
        if chunk.index == self._hashed:
            self._digest.update(chunk.data)
            self._hashed += 1
        self._awaited.remove(chunk.index)
        self._gap_s += (now_s - self._heard_s - self._gap_s) / 2
        self._heard_s, self._backoff = now_s, 1.0

    def _patience_s(self) -> float:
        return min(max(MIN_PATIENCE_S, 4 * self._gap_s) * self._backoff, MAX_PATIENCE_S)


class Outbound:
    """Chunks that peers have asked for. They stay on disk until the link has room.

    Peers take turns of a window each: a device that is woken for every chunk spends twice the CPU time.
    """

    def __init__(self) -> None:
        self._owed: OrderedDict[str, dict[tuple[str, int], Path]] = OrderedDict()
        self._in_turn = 0

    def __bool__(self) -> bool:
        return bool(self._owed)

    def add(self, peer: str, want: Want, blob: Blob, path: Path) -> None:
        for index in want.chunks:
            if index < chunk_count(blob) and len(self._owed.get(peer, ())) < 2 * MAX_WANTED_CHUNKS:
                self._owed.setdefault(peer, {})[blob.sha256, index] = path

    def forget(self, peer: str) -> None:
        self._owed.pop(peer, None)

    def pop(self) -> tuple[str, Chunk]:
        peer, owed = next(iter(self._owed.items()))
        sha256, index = next(iter(owed))
        path = owed.pop((sha256, index))
        self._in_turn = (self._in_turn + 1) % MAX_WANTED_CHUNKS if owed else 0
        if not owed:
            del self._owed[peer]
        elif not self._in_turn:
            self._owed.move_to_end(peer)
        return peer, Chunk(sha256, index, _read_chunk(path, index))
