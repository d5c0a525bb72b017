"""Passes a run's files among its coordinator and its aggregators: the bundle, weights, requests and sums.

A coordinator and the aggregators that it has started share a folder, into which each links the files that another will
want. Taking a file from there costs no copy and no hash. Any file that is not there travels through the broker.
"""

import os
import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from fedwatt_wire.aggregators import Fetch
from fedwatt_wire.frozen import Location
from fedwatt_wire.messages import Blob, Chunk
from fedwatt_wire.transfer import Inbound, Outbound

MAX_DOWNLOADS = 4  # under way at once; their chunks in flight come to 15 MiB
# A relay sends nothing until it has the whole file. So it may be silent for this time, plus the file's at this rate.
FALL_BACK_S, SLOW_BYTES_PER_S = 5.0, 250_000
LOCAL_FOLDER = "aggregators"  # in a service's or a run's folder, for the aggregators that its coordinator has started


def shared_folder(local_folder: Path, run: str) -> Path:
    """Return the folder that a run shares with the aggregators in `local_folder`. None of them can have its name."""
    return local_folder / f"_shared-{run}"


@dataclass
class _Download:
    blob: Blob
    source: str
    fallback: str | None
    inbound: Inbound | None = None  # once it is under way
    moved_s: float = 0.0
    waiting: dict[str, Callable[[], None]] = field(default_factory=dict)

    def fall_back(self) -> None:
        self.source, self.fallback = self.fallback or self.source, None


class Exchange:
    """One party's end of the exchange for the `run`. It downloads into `folder`, where each file is named by its hash.

    `shared` is the run's `shared_folder`, unless this is an aggregator that was started by itself.

    Attributes:
        files: What it has downloaded or was given by `add`, by hash. The file that was last used comes last.
        moved_s: When a chunk last came.
    """

    def __init__(self, run: str, folder: Path, shared: Path | None = None) -> None:
        self._run, self._folder, self._shared = run, folder, shared
        self.files: dict[str, Location] = {}
        self.moved_s = 0.0
        self._downloads: dict[str, _Download] = {}
        self._outbound = Outbound()

    def add(self, blob: Blob, draft: Path) -> None:
        """Move a file that was made here into the folder, and share it."""
        self.share(self._keep(blob, draft))

    def share(self, file: Location) -> None:
        """Link a whole file into the shared folder. If that fails, as where there is none, it is downloaded instead."""
        if self._shared:
            with suppress(OSError):
                os.link(file.path, self._shared / file.blob.sha256)

    def clear_shared(self) -> None:
        """Make the shared folder anew. Only the coordinator does this."""
        self.remove_shared()
        if self._shared:
            with suppress(OSError):  # its parent exists only if this coordinator has started aggregators
                self._shared.mkdir(0o700)

    def remove_shared(self) -> None:
        """Delete the shared folder. Any party that leaves the run does this, as a partial sum is private data."""
        if self._shared:
            shutil.rmtree(self._shared, ignore_errors=True)

    def fetch(self, blob: Blob, source: str, fallback: str | None = None) -> Location | None:
        """Return a file if it is here. Otherwise download it from `source` or, if that is silent, from `fallback`."""
        file = self.files.pop(blob.sha256, None)
        if file is None and blob.sha256 not in self._downloads:
            file = self._take_shared(blob)
        if file:
            self.files[blob.sha256] = file
        elif blob.sha256 not in self._downloads:
            self._downloads[blob.sha256] = _Download(blob, source, fallback)
        return file

    def fall_back(self) -> None:
        """Move all downloads to their fallbacks."""
        for download in self._downloads.values():
            download.fall_back()

    def when_fetched(self, blob: Blob, asker: str, action: Callable[[], None]) -> None:
        """Call `action` once a download is whole. Only each asker's first counts, as its later requests are repeats."""
        self._downloads[blob.sha256].waiting.setdefault(asker, action)

    def serve(self, peer: str, fetch: Fetch, file: Location) -> None:
        """Queue the chunks of a file that another party asks for."""
        self._outbound.add(f"{peer}/{file.blob.sha256}", fetch.want, *file)  # a queue for each file, as each is bounded

    def accept(self, chunk: Chunk, now_s: float) -> bool:
        """Store a chunk, and return whether its file is being downloaded. A damaged file is fetched again."""
        download = self._downloads.get(chunk.sha256)
        if download is None or download.inbound is None:
            return False
        self.moved_s = download.moved_s = now_s
        download.inbound.accept(chunk, now_s)
        if download.inbound.is_complete and download.inbound.is_intact():
            del self._downloads[chunk.sha256]
            self._keep(download.blob, download.inbound.path)
            for action in download.waiting.values():
                action()
        elif download.inbound.is_complete:
            download.inbound = None
            download.fall_back()
        return True

    def retain(self, needed: Container[str], spare: int = 0) -> None:
        """Delete the files and downloads whose hashes are not `needed`, but for the latest `spare` ones of each."""
        for sha256 in [each for each in reversed(self.files) if each not in needed][spare:]:
            self.files.pop(sha256).path.unlink(missing_ok=True)
        for sha256 in [each for each in reversed(self._downloads) if each not in needed][spare:]:
            if inbound := self._downloads.pop(sha256).inbound:
                inbound.path.unlink(missing_ok=True)

    def messages(self, has_room: Callable[[], bool], now_s: float) -> Iterator[tuple[str, Fetch | Chunk]]:
        """Yield the requests that are due, and then queued chunks while the link `has_room`, each with its receiver."""
        for download in list(islice(self._downloads.values(), MAX_DOWNLOADS)):
            if download.inbound is None:
                path = self._folder / f"{download.blob.sha256}.part"
                download.inbound, download.moved_s = Inbound(download.blob, path), now_s
            if now_s - download.moved_s > FALL_BACK_S + download.blob.size_bytes / SLOW_BYTES_PER_S:
                download.fall_back()
            download.inbound.hurry()  # no backoff, as a server that comes back is needed at once
            if want := download.inbound.want(now_s):
                yield download.source, Fetch(self._run, want, download.blob.size_bytes)
        while self._outbound and has_room():
            with suppress(FileNotFoundError):  # it has been deleted since it was asked for, as nobody needs it
                name, chunk = self._outbound.pop()
                yield name.partition("/")[0], chunk
            if not self._outbound:
                self._outbound = Outbound()  # forgets the files that have been served

    def _keep(self, blob: Blob, draft: Path) -> Location:
        file = self.files[blob.sha256] = Location(blob, draft.replace(self._folder / blob.sha256))
        return file

    def _take_shared(self, blob: Blob) -> Location | None:
        """Link a file from the shared folder into this party's own, if it is there."""
        if self._shared:
            with suppress(OSError):
                os.link(self._shared / blob.sha256, self._folder / blob.sha256)
                return Location(blob, self._folder / blob.sha256)
        return None
