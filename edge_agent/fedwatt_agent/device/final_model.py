"""Keeps the final model of each task in the agent's state folder, where `predict` finds it.

A model is named after its task. A coordinator with one task gives that no name, so its model is named after its
dataset. A new model replaces the one of the same name.

The folder `model/` holds the models' files, each named by its hash, and for each model an index that lists them:
`model.NAME.json`, or `model.json` for the name "default". A new model's files are added first, and then its index is
replaced in one step. So after any crash the folder has whole models, and a reader needs no lock. The files are linked
to the cache's, so they take no room twice, but outlive eviction.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of, committing, holds, write_atomically
from fedwatt_wire.final_model import prediction_files
from fedwatt_wire.frozen import blobs_of
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import DEFAULT_DATASET, MAX_LISTED, Assign, Blob, Name
from fedwatt_wire.schema import Count, SchemaError, from_json, to_json
from fedwatt_wire.tensor_bytes import pack

MODEL_FOLDER, INDEX_FILES = "model", "model*.json"
_OWN_FILE = re.compile(r"\.*[0-9a-f]{64}(\.\w+)?")  # a file that is named by its hash, or a draft of one


@dataclass(frozen=True)
class FinalModel:
    """The content of an index: the last `version` of a `run`, and its files.

    `tag` is the coordinator's name for this model. The device repeats it when it checks in, to show that it has it.
    `number` counts the deliveries to this device, and so puts its models in order.
    """

    tag: Name
    run: Name
    version: Count
    manifest: Blob
    weights: Blob
    others: tuple[Blob, ...]  # the graph, the frozen tensors and any tokenizer
    personal: Blob | None = None  # the weights of the device's personal model, if it has one, laid out like `weights`
    task: Name | None = None
    dataset: Name = DEFAULT_DATASET
    number: Count = 0

    @property
    def name(self) -> str:
        return self.task or self.dataset

    def is_called(self, typed: str) -> bool:
        """Return whether that is its name or its dataset's, in any letter case."""
        return typed.strip().lower() in (self.name.lower(), self.dataset)

    @property
    def blobs(self) -> tuple[Blob, ...]:
        return (self.manifest, self.weights, *self.others, *filter(None, [self.personal]))


def _shared_files(assign: Assign, manifest: Manifest) -> tuple[Blob, ...]:
    """Return the files of a delivery that are linked to the cache's: the manifest, and then the `others`."""
    return (assign.manifest, *blobs_of(manifest, prediction_files(manifest)))


class CachedFiles(Protocol):
    """What `ModelStore` needs of the agent's cache."""

    def path(self, blob: Blob) -> Path: ...

    def pin(self, name: str, blobs: Iterable[Blob]) -> None: ...


class ModelStore:
    """The final models in the state folder `state`. Only the agent writes them; any process may read them."""

    def __init__(self, state: Path) -> None:
        self.folder = state / MODEL_FOLDER

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def index_path(self, name: str) -> Path:
        return self.folder / ("model.json" if name == DEFAULT_DATASET else f"model.{name}.json")

    def names(self) -> list[str]:
        """Return the names of the models that have come, damaged or not, in alphabetical order."""
        return sorted(path.stem.partition(".")[2] or DEFAULT_DATASET for path in self.folder.glob(INDEX_FILES))

    def read(self, name: str = DEFAULT_DATASET) -> FinalModel | None:
        """Return a model's description, or None if no model of that name has come."""
        try:
            return from_json(self.index_path(name).read_bytes(), FinalModel)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except SchemaError as error:
            raise FedwattError(f"{self.index_path(name)}: damaged ({error}); {self.how_to_mend(name)}") from None

    def how_to_mend(self, name: str) -> str:
        return f"remove {self.index_path(name)}, restart the agent, and then serve or resume the finished task again"

    def models(self) -> list[FinalModel]:
        """Return the models whose index can be read, the oldest first."""
        models: list[FinalModel] = []
        for name in self.names():
            with suppress(FedwattError):
                models += filter(None, [self.read(name)])
        return sorted(models, key=lambda model: model.number)

    def whole_models(self) -> list[FinalModel]:
        """Return the models of which no file is missing or cut short, the oldest first."""
        whole = []
        with suppress(OSError):
            for model in self.models():
                with suppress(OSError):
                    if all(self.path(blob).stat().st_size == blob.size_bytes for blob in model.blobs):
                        whole.append(model)
        return whole

    def tags(self) -> tuple[str, ...]:
        """Return the tags of as many whole models as a check-in can list, the oldest first."""
        return tuple(model.tag for model in self.whole_models()[-MAX_LISTED:])

    def require_room(self, assign: Assign, manifest: Manifest, max_bytes: int) -> None:
        """Raise if a delivery would take the models past `max_bytes` together.

        No model is deleted to make room, as an app may be using it, and a personal one exists nowhere else.
        """
        others = [model for model in self.models() if model.name != (assign.task or assign.dataset)]
        blobs = {assign.weights, *_shared_files(assign, manifest), *(blob for model in others for blob in model.blobs)}
        size_bytes = sum(blob.size_bytes for blob in blobs)
        if others and size_bytes > max_bytes:
            raise UnusableError(
                f"its final models would take {size_bytes / 1e6:,.0f} MB together; raise --max-disk-mb, or remove one, "
                f"such as {MODEL_FOLDER}/{self.index_path(others[0].name).name} in its state folder"
            )

    def keep(
        self, assign: Assign, manifest: Manifest, cache: CachedFiles, personal: Sequence[Array] | None = None
    ) -> FinalModel | None:
        """Keep the model of a delivery, whose files are in the `cache`, together with any `personal` weights.

        Return the model that it replaces, if any.
        """
        assert assign.final
        shared, before = _shared_files(assign, manifest), self.models()
        model = FinalModel(assign.final, assign.run, assign.version, assign.manifest, assign.weights, shared[1:])
        model = replace(model, task=assign.task, dataset=assign.dataset, number=before[-1].number + 1 if before else 0)
        self.folder.mkdir(exist_ok=True)
        try:
            for blob in shared:
                self._link(blob, cache.path(blob))
            self._copy(assign.weights, cache.path(assign.weights))  # as the cache overwrites old weights in place
            if personal:
                data = pack(personal)
                model = replace(model, personal=(blob := blob_of(data)))
                write_atomically(self.path(blob), data, mode=0o600)
            self._pin(cache)
            write_atomically(self.index_path(model.name), to_json(model, indent=1).encode())
        finally:
            self._remove_unlisted()
            self._pin(cache)
        return next((old for old in before if old.name == model.name), None)

    def _link(self, blob: Blob, source: Path) -> None:
        """Share a cached file by a hard link or, as Android forbids those, a symbolic one. Failing both, copy it."""
        path = self.path(blob)
        if path.exists() and (path.samefile(source) or holds(path, blob)):  # such as the base of the model before
            return
        path.unlink(missing_ok=True)
        with source.open("rb") as file:
            os.fsync(file.fileno())  # the cache does not, as it can fetch a file again after a power cut
        try:
            os.link(source, path)
        except (OSError, AttributeError):  # Python on Android lacks `os.link`
            try:
                path.symlink_to(os.path.relpath(source, self.folder))
            except OSError:
                self._copy(blob, source)

    def _copy(self, blob: Blob, source: Path) -> None:
        path = self.path(blob)
        if not holds(path, blob):
            with committing(draft := path.with_suffix(".draft"), path):
                shutil.copyfile(source, draft)
                if not holds(draft, blob):
                    raise FedwattError(f"{source}: it changed while the final model was being stored")

    def _pin(self, cache: CachedFiles) -> None:
        """Keep the cache from evicting the files that this folder has only a symbolic link to."""
        links = [path for path in self.folder.iterdir() if path.is_symlink() and path.exists()]
        cache.pin(MODEL_FOLDER, [Blob(path.name, path.stat().st_size) for path in links])

    def _remove_unlisted(self) -> None:
        """Delete the files that no index lists: those of earlier models, and any that a failed attempt has left."""
        listed = {self.path(blob) for model in self.models() for blob in model.blobs}
        for path in self.folder.iterdir():
            if _OWN_FILE.fullmatch(path.name) and path not in listed:
                path.unlink()
