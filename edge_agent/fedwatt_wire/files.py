"""File helpers: hashing, writes that survive a crash, and locks on folders."""

import contextlib
import fcntl
import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from fedwatt_wire.errors import FedwattError
from fedwatt_wire.messages import Blob

LOCK_TRIES = 10


def blob_of(data: bytes) -> Blob:
    """Return the hash and size of `data`."""
    return Blob(hashlib.sha256(data).hexdigest(), len(data))


def blob_of_pieces(pieces: Iterable[bytes | memoryview]) -> Blob:
    """Return the hash and size of the pieces, one after the other, without joining them."""
    digest, size_bytes = hashlib.sha256(), 0
    for piece in pieces:
        digest.update(piece)
        size_bytes += len(piece)
    return Blob(digest.hexdigest(), size_bytes)


def blob_at(path: Path) -> Blob:
    """Return the hash and size of a file, reading it a block at a time."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
        return Blob(digest.hexdigest(), file.tell())


def holds(path: Path, blob: Blob) -> bool:
    """Return whether `path` is a file with exactly the content that `blob` names."""
    return path.is_file() and path.stat().st_size == blob.size_bytes and blob_at(path) == blob


@contextlib.contextmanager
def _descriptor_of(path: Path) -> Iterator[int]:
    """Open a file or a folder for reading. Python's `open` refuses a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Wait until a file's contents, or a folder's list of names, are on disk."""
    with _descriptor_of(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def committing(draft: Path, path: Path) -> Iterator[None]:
    """Replace `path` by the file `draft`, which the body of the `with` statement writes.

    When the body ends, the draft is flushed to disk and renamed. After an error, the draft is deleted and `path` stays
    as it was. An `OSError` is raised under the name of `path`, as the user does not know of the draft.
    """
    try:
        yield
        flush(draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        draft.unlink(missing_ok=True)  # on a full disk, the draft would use up the last free space


def write_atomically(
    path: Path, data: bytes | memoryview, mode: int = 0o666, owner: tuple[int, int] | None = None
) -> None:
    """Write a file so that, after a crash or power cut, it has either its old content or all of `data`.

    `owner` is the user and the group to give it to, which needs root.
    """
    with _replacing(path, mode) as file:
        if owner:
            os.fchown(file.fileno(), *owner)
        file.write(data)


def write_pieces(path: Path, pieces: Iterable[bytes | memoryview]) -> Blob:
    """Do as `write_atomically`, for data that comes in pieces. Return the file's hash and size."""

    def written(file: BinaryIO) -> Iterator[bytes | memoryview]:
        for piece in pieces:
            file.write(piece)
            yield piece

    with _replacing(path) as file:
        return blob_of_pieces(written(file))


@contextlib.contextmanager
def _replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a new file that takes the place of `path`, on disk, once it is complete."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)
    with committing(draft, path), os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        yield file
    flush(path.parent)  # the rename is on disk only then


@contextlib.contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Run a `with` block once no other such block is running for this folder, in any process.

    This is for short changes, and is independent of `lock_folder`, which is for a folder's owner and does not wait.
    """
    with _descriptor_of(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def is_locked(folder: Path) -> bool:
    """Return whether a running process holds `folder` through `lock_folder`."""
    try:
        with (folder / "lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error, such as a missing lock file, means that nobody holds the lock.
        return isinstance(error, BlockingIOError)
    return False


def lock_folder(folder: Path, if_taken: str) -> BinaryIO:
    """Lock `folder` until the returned file is closed or the process dies.

    If someone else holds the lock, raise `FedwattError` with the text `if_taken`.
    """
    file = os.fdopen(os.open(folder / "lock", os.O_RDONLY | os.O_CREAT, 0o644), "rb")
    for _ in range(LOCK_TRIES):  # another process's `is_locked` takes the lock for a moment
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        time.sleep(0.02)
    file.close()
    raise FedwattError(f"{folder}: {if_taken}")
