"""Fetching what a session needs, through a cache of files named by their hashes."""

from collections.abc import Iterator
from pathlib import Path

from fedwatt_agent.runtimes.choice import Choice
from fedwatt_wire import FedwattError
from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.files import holds
from fedwatt_wire.manifest import (
    MAX_MANIFEST_BYTES,
    WEIGHTS_FILE,
    Manifest,
    parse_manifest,
    session_files,
    step_kind,
)
from fedwatt_wire.messages import Assign, Blob, Chunk, Want
from fedwatt_wire.transfer import Inbound


class Cache:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._parsed: tuple[Blob, Manifest] | None = None

    def path(self, blob: Blob) -> Path:
        return self._folder / blob.sha256

    def manifest(self, assign: Assign) -> Manifest:
        parsed = self._parsed
        if parsed is None or parsed[0] != assign.manifest:
            parsed = self._parsed = assign.manifest, parse_manifest(self.path(assign.manifest).read_bytes())
        return parsed[1]

    def keep_only(self, blobs: list[Blob]) -> None:
        for path in set(self._folder.glob("[0-9a-f]" * 64)) - set(map(self.path, blobs)):
            path.unlink()


class Downloader:
    """Fetches the manifest, then whichever of the graph, the frozen tensors and the weights are not cached."""

    def __init__(self, assign: Assign, cache: Cache, choice: Choice) -> None:
        self._cache, self._choice = cache, choice
        self._needed = self._list_needs(assign)
        self._inbound: Inbound | None = None
        self._advance()

    @property
    def is_complete(self) -> bool:
        return self._inbound is None

    def want(self, now_s: float) -> Want | None:
        return self._inbound.want(now_s) if self._inbound else None

    def accept(self, chunk: Chunk, now_s: float) -> None:
        if self._inbound is None:
            return
        self._inbound.accept(chunk, now_s)
        if self._inbound.is_complete:
            if not self._inbound.is_intact():
                raise FedwattError("a downloaded file does not match its hash")
            self._advance()

    def _list_needs(self, assign: Assign) -> Iterator[Blob]:
        if assign.manifest.size_bytes > MAX_MANIFEST_BYTES:
            raise FedwattError("the manifest is too large")
        yield assign.manifest
        manifest, recipe = self._cache.manifest(assign), assign.recipe
        files, runtime = manifest.files, self._choice.runtime(manifest, step_kind(recipe), recipe.batch_size)
        if assign.weights.size_bytes != encoded_bytes(manifest, assign.compression.download):
            raise FedwattError("the weights do not have the size that the manifest gives")
        self._cache.keep_only([assign.manifest, *(files | {WEIGHTS_FILE: assign.weights}).values()])
        yield from (files[name] for name in session_files(runtime, recipe, assign.only_scores))
        yield assign.weights

    def _advance(self) -> None:
        for blob in self._needed:
            if not holds(self._cache.path(blob), blob):
                self._inbound = Inbound(blob, self._cache.path(blob))
                if not self._inbound.is_complete:  # an empty file needs no transfer
                    return
        self._inbound = None
