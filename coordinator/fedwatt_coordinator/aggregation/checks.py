"""What keeps an update out of the model."""

from collections.abc import Iterable

from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import Assign, Offer
from fedwatt_wire.schema import as_text

# Finite values near float32's limit could still add up to infinity.
MAX_MAGNITUDE = 1e30


def find_false_claim(manifest: Manifest, assign: Assign, offer: Offer) -> str | None:
    """Why an offered update is not worth fetching."""
    size_bytes = 0 if assign.only_scores else encoded_bytes(manifest, assign.compression.upload)
    if offer.delta.size_bytes != size_bytes:
        return f"wrong size: {offer.delta.size_bytes} bytes instead of {size_bytes}"
    steps = min(offer.steps, assign.recipe.steps or offer.steps)
    if not assign.only_scores and not 0 < offer.examples <= steps * max(assign.recipe.batch_size, manifest.min_batch):
        return f"{offer.examples} examples cannot come from {steps} steps"
    return None


def find_flaw(manifest: Manifest, changes: Iterable[Array]) -> str | None:
    """Why an update of the right size must not be used."""
    for tensor, change in zip(manifest.weights, changes, strict=True):
        if not -MAX_MAGNITUDE < change.min(initial=0) <= change.max(initial=0) < MAX_MAGNITUDE:
            return as_text(f"non-finite or overflowing value in {tensor.name}")
    return None
