"""FedAvg over updates spooled on disk, as a running sum: memory does not depend on their number."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fedwatt_wire.bundle import read_tensors
from fedwatt_wire.manifest import WEIGHTS_FILE, Array, Manifest
from fedwatt_wire.messages import Offer, Recipe
from fedwatt_wire.schema import as_text

# Finite values near float32's limit could still add up to infinity.
MAX_MAGNITUDE = 1e30


def find_false_claim(manifest: Manifest, recipe: Recipe, offer: Offer) -> str | None:
    """Why an offered update is not worth fetching."""
    if offer.delta.size_bytes != (size_bytes := manifest.files[WEIGHTS_FILE].size_bytes):
        return f"wrong size: {offer.delta.size_bytes} bytes instead of {size_bytes}"
    steps = min(offer.steps, recipe.steps or offer.steps)
    if not 0 < offer.examples <= steps * max(recipe.batch_size, manifest.min_batch):
        return f"{offer.examples} examples cannot come from {steps} steps"
    return None


def find_flaw(manifest: Manifest, path: Path) -> str | None:
    """Why the update at `path`, which has the right size, must not be used."""
    for tensor, change in zip(manifest.weights, read_tensors(manifest.weights, path), strict=True):
        if not -MAX_MAGNITUDE < change.min(initial=0) <= change.max(initial=0) < MAX_MAGNITUDE:
            return as_text(f"non-finite or overflowing value in {tensor.name}")
    return None


def mean_delta(manifest: Manifest, updates: Iterable[tuple[Path, int]]) -> list[Array]:
    """The mean of the deltas, weighted by their examples."""
    sums = [np.zeros(tensor.shape) for tensor in manifest.weights]
    total = 0
    for path, examples in updates:
        for running, change in zip(sums, read_tensors(manifest.weights, path), strict=True):
            running += np.multiply(change, examples, dtype=np.float64)
        total += examples
    for running in sums:
        running /= total
    return sums


def apply_delta(manifest: Manifest, weights: Sequence[Array], delta: Sequence[Array], lr: float) -> list[Array]:
    """Buffers are statistics, not things to optimise: they take the plain mean, rounded if they are integers."""
    updated = []
    for index, (old, change) in enumerate(zip(weights, delta, strict=True)):
        if index < len(manifest.parameters):
            new = old + lr * change
        else:
            new = old + (change if old.dtype.kind == "f" else np.rint(change).astype(old.dtype))
        updated.append(np.asarray(new, old.dtype))
    return updated
