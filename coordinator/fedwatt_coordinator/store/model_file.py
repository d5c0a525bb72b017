"""`model.safetensors`: the run's result, as a PyTorch state dict."""

from collections.abc import Sequence
from pathlib import Path

from fedwatt_coordinator.store.tensor_file import map_tensors
from fedwatt_wire.blocks import blocks_of
from fedwatt_wire.bundle import Bundle
from fedwatt_wire.files import blob_of_pieces
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.tensor_bytes import bytes_of

MODEL_FILE = "model.safetensors"


def state_dict_of(bundle: Bundle, weights: Sequence[Array]) -> dict[str, Array]:
    """Return these weights and the bundle's frozen ones, under their state-dict keys. Nothing is copied."""
    tensors = zip(bundle.manifest.weights + bundle.manifest.frozen, [*weights, *bundle.frozen()], strict=True)
    # A tied weight has several keys, and is stored under each. A buffer that is not persistent has none.
    return {key: array for tensor, array in tensors for key in tensor.keys}


def weights_sha256(path: Path, manifest: Manifest, unsaved: Sequence[Array] = ()) -> str | None:
    """Return the hash of a model file's weights, as a run records it for each version, or None if they cannot be read.

    The hash also covers buffers that are not persistent, which a state dict lacks. Those are taken from `unsaved`, a
    full list of weights in the manifest's order. If one is needed and `unsaved` is empty, the result is None.
    """
    try:
        saved = map_tensors(path)
        arrays = [saved[tensor.keys[0]] if tensor.keys else unsaved[at] for at, tensor in enumerate(manifest.weights)]
    except (ValueError, OSError, LookupError):
        return None
    return blob_of_pieces(bytes_of(block) for array in arrays for block in blocks_of(array)).sha256
