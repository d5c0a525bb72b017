"""Reads the weights of a run's latest version, whether the run is finished, live or was killed."""

from contextlib import suppress
from pathlib import Path

from fedwatt_coordinator.store.model_file import MODEL_FILE, state_dict_of, weights_sha256
from fedwatt_coordinator.store.reading import reading
from fedwatt_coordinator.store.tensor_file import map_tensors
from fedwatt_wire import FedwattError
from fedwatt_wire.bundle import Bundle, read_tensors
from fedwatt_wire.files import blob_at
from fedwatt_wire.manifest import MANIFEST_FILE, Array, parse_manifest


def _is_outdated(folder: Path) -> bool:
    """Return whether the model file holds an earlier version. Release 0.1.0 left one when a resumed run was killed."""
    with reading(folder) as db:
        is_finished = db.execute("SELECT stop_reason FROM run").fetchone()[0]
        hashes = [sha256 for (sha256,) in db.execute("SELECT sha256 FROM versions ORDER BY version")]
    with suppress(OSError, FedwattError):
        if not is_finished:
            manifest = parse_manifest((folder / "bundle" / MANIFEST_FILE).read_bytes())
            sha256 = weights_sha256(folder / MODEL_FILE, manifest)
            return sha256 in hashes and sha256 != hashes[-1]
    return False


def result_file(folder: Path) -> Path | None:
    """Return the file in which a run that has ended left its latest weights, or None if there is none."""
    return folder / MODEL_FILE if (folder / MODEL_FILE).is_file() and not _is_outdated(folder) else None


def latest_state_dict(folder: Path) -> dict[str, Array]:
    """Return the latest version by the keys of the model's `state_dict`. The arrays may be read-only views of files."""
    path = result_file(folder)
    if path is None:
        return _from_checkpoint(folder)
    try:
        return map_tensors(path)
    except ValueError as error:
        raise FedwattError(f"{path}: damaged ({error}); remove it, and serve or simulate the task again") from None


def _from_checkpoint(folder: Path) -> dict[str, Array]:
    with reading(folder) as db:
        if db.execute("SELECT simulation FROM run").fetchone()[0]:
            problem = "a simulation writes it only as it ends; wait for that, or simulate again"
            raise FedwattError(f"{folder / MODEL_FILE}: {problem}")
    if not any(folder.glob("checkpoints/*.weights")):
        raise FedwattError(
            f"{folder}: it has no {MODEL_FILE} and no checkpoint, as after `fedwatt prune --models`; restore a backup"
        )
    bundle = Bundle.open(folder / "bundle")
    # Look the version up just before its file is read, as a live run soon deletes its older checkpoints.
    with reading(folder) as db:
        version, sha256 = db.execute("SELECT max(version), sha256 FROM versions").fetchone()
    path = folder / "checkpoints" / f"{version or 0:06}.weights"
    with suppress(FileNotFoundError):
        if blob_at(path).sha256 == sha256:
            return state_dict_of(bundle, list(read_tensors(bundle.manifest.weights, path)))
    raise FedwattError(f"{path}: missing or damaged; if the run is live try again, or else serve it to recover")
