"""The device's folder of downloaded files, which outlive a task so that the next one need not fetch them again.

Each file is named by its hash. When room is needed, the least recently used files go first; a file's modification time
says when it was last used. Those that a final model shares go last. The files of the current session and the pinned
ones never go.
"""

import json
import os
import re
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_wire.files import holds, write_atomically
from fedwatt_wire.manifest import Manifest, parse_manifest
from fedwatt_wire.messages import Assign, Blob
from fedwatt_wire.transfer import mark_all_missing

DEFAULT_MAX_DISK_MB = 4096
MIN_FREE_BYTES = 100 * 10**6  # left for the device's owner
PINS_FILE = "pins.json"
LAST_WEIGHTS_FILE = "last-weights"  # with `.TASK` in a service: the hash of the weights of the task's latest session
_HASH = re.compile("[0-9a-f]{64}")


def _key(path: Path) -> str:
    """Return a file's name without its suffixes. The files that share a key are kept or deleted together."""
    return path.name.partition(".")[0]


def _stamp(path: Path) -> tuple[int, int, int]:
    """Return what changes whenever a file is replaced or written to."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_linked(status: os.stat_result) -> bool:
    """Return whether a final model shares this file by a hard link, so that deleting it here frees no space."""
    return status.st_nlink > 1


class Cache:
    """The folder of downloaded files. A file that is still arriving has the suffix `.part`.

    A `Blob` identifies a file by its hash and size, and does not hold its contents.
    """

    def __init__(self, folder: Path, max_disk_mb: int = DEFAULT_MAX_DISK_MB) -> None:
        self.folder, self.max_bytes = folder, max_disk_mb * 10**6
        folder.mkdir(exist_ok=True)
        self._parsed: tuple[Blob, Manifest] | None = None  # the manifest that was parsed last, with its hash and size
        self._checked: dict[str, tuple[int, int, int]] = {}  # by hash, the stamp of each file that matched it
        self._in_use: dict[str, int] = {}  # by key, the full size of each file of the current session
        self._working_bytes = 0
        self._lock = threading.Lock()  # the training thread reserves room too
        try:
            self._pins: dict[str, list[str]] = json.loads((folder / PINS_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            self._pins = {}

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def partial_path(self, blob: Blob) -> Path:
        return self.path(blob).with_suffix(".part")

    def has(self, blob: Blob) -> bool:
        """Return whether the file is here and intact. If so, it counts as just used.

        A file is hashed again only if it has changed, as a base model would take seconds in every session.
        """
        path = self.path(blob)
        if path.is_file() and (self._checked.get(blob.sha256) == _stamp(path) or holds(path, blob)):
            self._note_intact(blob)
            return True
        return False

    def add(self, blob: Blob) -> None:
        """Take in the partial file of `blob`, which is complete and matches its hash."""
        self.partial_path(blob).replace(self.path(blob))
        self._note_intact(blob)

    def pin(self, name: str, blobs: Iterable[Blob]) -> None:
        """Keep these files, also after a restart, until the next call with this `name`."""
        with self._lock:
            pins = self._pins | {name: sorted(blob.sha256 for blob in blobs)}
            write_atomically(self.folder / PINS_FILE, json.dumps(pins).encode())
            self._pins = pins

    def replace_weights(self, new: Blob, task: str | None = None) -> None:
        """Drop the weights of the task's previous session, also after a restart, as it needs no older version again.

        If their file has the right size, it becomes the partial file of the `new` ones. Overwriting a file is faster
        than filling a new one.
        """
        # The note is not made safe against a power cut or a full disk. Without it, the file waits to be evicted.
        note, old_hash = self.folder / (f"{LAST_WEIGHTS_FILE}.{task}" if task else LAST_WEIGHTS_FILE), ""
        with suppress(OSError), os.fdopen(os.open(note, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            old_hash = file.read(len(new.sha256)).decode("latin-1")
            file.seek(0)
            file.write(new.sha256.encode())
        if not _HASH.fullmatch(old_hash) or old_hash == new.sha256 or old_hash in self._pinned():
            return
        old = self.folder / old_hash
        self._checked.pop(old_hash, None)
        old.with_suffix(".part").unlink(missing_ok=True)
        is_begun = self.path(new).exists() or self.partial_path(new).exists()
        if not is_begun and old.exists() and old.stat().st_size == new.size_bytes and not _is_linked(old.stat()):
            mark_all_missing(old)
            old.rename(self.partial_path(new))
        old.unlink(missing_ok=True)

    def manifest(self, assign: Assign) -> Manifest:
        """Return the assignment's manifest, which must be in the cache. The last one is kept parsed."""
        parsed = self._parsed
        if parsed is None or parsed[0] != assign.manifest:
            parsed = self._parsed = assign.manifest, parse_manifest(self.path(assign.manifest).read_bytes())
        return parsed[1]

    def make_room(self, needed: Iterable[Blob], working_bytes: int) -> None:
        """Make room for a new session, or raise `UnusableError` if --max-disk-mb or the disk cannot give it.

        `needed` are its files, and `working_bytes` is the space for those that it writes itself, such as its delta.
        """
        with self._lock:
            self._in_use, self._working_bytes = {blob.sha256: blob.size_bytes for blob in needed}, working_bytes
            self._evict_for(self._in_use)

    def reserve(self, path: Path, size_bytes: int) -> bool:
        """Make room for a file that the session derives itself, and keep it for the session. False if there is none.

        `path` lies in the cache's folder. Its name is 64 hexadecimal digits, with any suffix.
        """
        with self._lock:
            in_use = self._in_use | {_key(path): size_bytes}
            try:
                self._evict_for(in_use)
            except UnusableError:
                return False
            self._in_use = in_use
            if path.exists():
                os.utime(path)
            return True

    def _pinned(self) -> set[str]:
        return {key for keys in self._pins.values() for key in keys}

    def _note_intact(self, blob: Blob) -> None:
        now_ns = time.time_ns()
        os.utime(self.path(blob), ns=(now_ns, now_ns))
        self._checked[blob.sha256] = _stamp(self.path(blob))

    def _evict_for(self, in_use: dict[str, int]) -> None:
        """Delete the least recently used files until those `in_use` fit. If they cannot, raise and delete nothing."""
        files = {path: path.stat() for path in self.folder.iterdir() if _HASH.fullmatch(_key(path))}
        pinned = self._pinned() - in_use.keys()
        pinned_bytes = sum(status.st_size for path, status in files.items() if _key(path) in pinned)
        session_bytes = sum(in_use.values()) + self._working_bytes
        if session_bytes + pinned_bytes > self.max_bytes:
            beside = f", beside {pinned_bytes / 1e6:,.0f} MB for final models" if pinned_bytes else ""
            raise UnusableError(f"the model needs {session_bytes / 1e6:,.0f} MB of disk{beside}; raise --max-disk-mb")
        spare = [path for path in files if _key(path) not in in_use and _key(path) not in pinned]
        spare_bytes = sum(files[path].st_size for path in spare)
        present_bytes = sum(status.st_size for path, status in files.items() if _key(path) in in_use)
        lacking_bytes = session_bytes - present_bytes + MIN_FREE_BYTES - shutil.disk_usage(self.folder).free
        if lacking_bytes > sum(files[path].st_size for path in spare if not _is_linked(files[path])):
            raise UnusableError("the disk is nearly full; free some space, or choose another --state")
        excess_bytes = max(session_bytes + pinned_bytes + spare_bytes - self.max_bytes, lacking_bytes)
        for path in sorted(spare, key=lambda path: (_is_linked(files[path]), files[path].st_mtime_ns)):
            if excess_bytes <= 0:
                break
            path.unlink(missing_ok=True)
            excess_bytes -= files[path].st_size
