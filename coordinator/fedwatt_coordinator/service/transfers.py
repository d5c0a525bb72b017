"""Moves files to and from the devices that are in a session. A coordinator does that, or else its aggregators do.

Files move in chunks, and the receiver sets the pace: it sends a `Want` that lists the chunks it needs next. A device
asks so for the model, and is asked for its update once it has announced that with an `Offer`.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from fedwatt_coordinator.aggregation.checks import RejectedError, measure_norms
from fedwatt_coordinator.algorithms.records import Norms
from fedwatt_coordinator.service.estimates import ObservedUsage, most_bytes
from fedwatt_wire.compression import view
from fedwatt_wire.frozen import Location
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import MAX_WANTED_CHUNKS, Blob, Chunk, Encoding, Want
from fedwatt_wire.transfer import Inbound, Outbound, chunk_count

# The most chunks that are asked for at once, over all uploads. They come to 47 MiB. The queue of received messages, and
# Mosquitto's queue for one client, each drop messages beyond 64 MiB. The margin is for chunks sent twice.
MAX_CHUNKS_IN_FLIGHT = 400


def check_upload(upload: Inbound, manifest: Manifest, encoding: Encoding, *, is_masked: bool) -> Norms | None:
    """Return the norms of a whole upload, or None if it is masked. Raise `RejectedError` if it must not be used."""
    if not upload.is_intact():
        raise RejectedError("the delta does not match its hash")
    return None if is_masked else measure_norms(manifest, view(manifest, encoding, upload.path))


class Transfers:
    """The downloads and uploads of some devices, each of which has one session.

    At most `max_in_flight` chunks are asked for at once.
    """

    def __init__(self, max_in_flight: int = MAX_CHUNKS_IN_FLIGHT) -> None:
        self._max_in_flight = max_in_flight
        self._open: dict[str, tuple[ObservedUsage, Blob]] = {}
        self._uploads: dict[str, Inbound] = {}
        self._outbound = Outbound()

    def open(self, device: str, seen: ObservedUsage, weights: Blob) -> None:
        """Begin to note a device's transfers in `seen`, and whether it has got all of these `weights`."""
        self._open[device] = seen, weights

    def close(self, device: str) -> None:
        """Drop a device's transfers, if it has any."""
        self._open.pop(device, None)
        self._uploads.pop(device, None)
        self._outbound.forget(device)

    def serve(self, device: str, want: Want, file: Location, session_bytes: int) -> None:
        """Queue the chunks that a device asks for, unless it has had far more than its session's files come to."""
        if self._open[device][0].download_bytes < most_bytes(session_bytes):
            self._outbound.add(device, want, *file)

    def begin_upload(self, device: str, delta: Blob, path: Path) -> None:
        """Prepare to receive an offered update into the file at `path`. `messages` then asks for its chunks."""
        self._uploads[device] = Inbound(delta, path)

    def receive(self, device: str, chunk: Chunk, now_s: float) -> Inbound | None:
        """Store a chunk of a device's update. Return the upload if this chunk completes it, and otherwise None."""
        upload = self._uploads.get(device)
        if upload is None:
            return None
        self._open[device][0].saw_upload(len(chunk.data), now_s)
        upload.accept(chunk, now_s)
        return self._uploads.pop(device) if upload.is_complete else None

    def hurry(self, device: str) -> None:
        """Ask again at once for a stalled upload, as its device has just been heard from."""
        if upload := self._uploads.get(device):
            upload.hurry()

    def messages(self, has_room: Callable[[], bool], now_s: float) -> Iterator[tuple[str, Want | Chunk]]:
        """Yield the requests that are due, and then queued chunks while the link `has_room`, each with its device."""
        yield from self._wants(now_s)
        while self._outbound and has_room():
            device, chunk = self._outbound.pop()
            seen, weights = self._open[device]
            seen.saw_download(len(chunk.data), now_s)
            if (chunk.sha256, chunk.index + 1) == (weights.sha256, chunk_count(weights)):  # the last chunk
                seen.has_weights = True
            yield device, chunk

    def _wants(self, now_s: float) -> list[tuple[str, Want]]:
        """The earliest uploads share the chunks in flight equally, with at least one chunk each. Any others wait."""
        limit = min(max(self._max_in_flight // max(len(self._uploads), 1), 1), MAX_WANTED_CHUNKS)
        first = list(islice(self._uploads.items(), self._max_in_flight))
        wants = [(device, want) for device, upload in first if (want := upload.want(now_s, limit))]
        for device, _ in wants:
            if self._uploads[device].is_stalled:  # move it to the back, so that vanished devices cannot block the rest
                self._uploads[device] = self._uploads.pop(device)
        return wants
