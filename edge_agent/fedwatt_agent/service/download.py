"""Downloads the files that a session needs, unless the device's cache has them."""

from collections.abc import Callable, Iterator

from fedwatt_agent.data.source import Source
from fedwatt_agent.data.text.batches import tokenizer_files
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.residuals import Residuals
from fedwatt_wire import FedwattError
from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.final_model import prediction_files
from fedwatt_wire.frozen import blobs_of
from fedwatt_wire.manifest import MAX_MANIFEST_BYTES, WEIGHTS_FILE, Manifest, session_files, step_kind
from fedwatt_wire.messages import Assign, Blob, Chunk, Want
from fedwatt_wire.prefix import with_halves
from fedwatt_wire.transfer import PartialFile, Receiver

Screen = Callable[[Assign, Manifest], None]  # a check that raises if the session is sure to fail or be declined


class Downloader:
    """Fetches the manifest, then whichever of the graph, the frozen tensors and the weights are not cached.

    `screen` is called as soon as the manifest is here. It may raise, to spare the download of the larger files.
    The session's `data` decides whether it needs the bundle's tokenizer.
    """

    def __init__(
        self, assign: Assign, cache: Cache, runtimes: RuntimeSelection, screen: Screen, data: Source | None = None
    ) -> None:
        self._cache, self._runtimes, self._screen, self._data = cache, runtimes, screen, data
        self._transfers = self._fetch_all(assign)
        self._receiver = next(self._transfers, None)

    @property
    def is_complete(self) -> bool:
        return self._receiver is None

    def wants(self, now_s: float) -> list[Want]:
        """Return the requests for chunks that are due now."""
        return self._receiver.wants(now_s) if self._receiver else []

    def hurry(self) -> None:
        """Reset the growing wait between repeated requests for chunks, after a reconnection."""
        if self._receiver:
            self._receiver.hurry()

    def accept(self, chunk: Chunk, now_s: float) -> None:
        """Store a chunk. When a transfer is complete, check its files and move on to the next."""
        if self._receiver:
            self._receiver.accept(chunk, now_s)
            if self._receiver.is_complete:
                self._receiver = next(self._transfers, None)

    def _fetch_all(self, assign: Assign) -> Iterator[Receiver]:
        """Yield each transfer that the session needs. The caller completes each before it asks for the next."""
        if assign.manifest.size_bytes > MAX_MANIFEST_BYTES:
            raise FedwattError("the manifest is too large")
        yield from self._fetch([assign.manifest])
        manifest, local = self._cache.manifest(assign), assign.recipe
        names = prediction_files(manifest) if assign.final else []
        if assign.uses_data:
            fine_tunes = assign.personal and assign.personal.fine_tuning
            runtime = self._runtimes.runtime(manifest, step_kind(local), local.batch_size)
            names += with_halves(manifest, session_files(runtime, local, assign.only_scores and not fine_tunes))
        if self._data is not None and not assign.final:
            names += tokenizer_files(self._data, manifest)
        if assign.weights.size_bytes != encoded_bytes(manifest, assign.compression.download):
            raise FedwattError("the weights do not have the size that the manifest gives")
        self._screen(assign, manifest)
        needed = blobs_of(manifest, names)
        working_bytes = encoded_bytes(manifest, assign.compression.upload)
        in_use = [assign.manifest, *needed, assign.weights]
        if assign.compression.keeps_residual:  # error feedback keeps two residuals: the last session's and this one's
            key = Residuals(self._cache.folder, assign.task).key
            in_use.append(Blob(key, 2 * manifest.files[WEIGHTS_FILE].size_bytes))
        if assign.personal:  # at most an old and a new copy of the local tensors, or of the personal model
            working_bytes += 2 * manifest.files[WEIGHTS_FILE].size_bytes
        self._cache.replace_weights(assign.weights, assign.task)
        self._cache.make_room(in_use, working_bytes)
        yield from self._fetch(needed)
        yield from self._fetch([assign.weights])

    def _fetch(self, blobs: list[Blob]) -> Iterator[Receiver]:
        """Yield the transfer of the files that are not cached. Then check their hashes, and add them to the cache."""
        # The largest come first. After small files a link would seem fast, and be asked for too much at once.
        lacking = sorted((blob for blob in blobs if not self._cache.has(blob)), key=lambda blob: -blob.size_bytes)
        while lacking:
            for blob in lacking:
                self._cache.path(blob).unlink(missing_ok=True)
            files = [PartialFile(blob, self._cache.partial_path(blob), resumes=True) for blob in lacking]
            if not (receiver := Receiver(files)).is_complete:
                yield receiver
            damaged = []
            for file in files:
                if file.is_intact():
                    self._cache.add(file.blob)
                else:
                    file.path.unlink()
                    damaged.append(file)
            if not all(file.is_resumed for file in damaged):
                raise FedwattError("a downloaded file does not match its hash")
            lacking = [file.blob for file in damaged]  # a power cut may have damaged a resumed file, so try afresh
