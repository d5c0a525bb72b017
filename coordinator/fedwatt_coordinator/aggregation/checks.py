"""The checks that an update must pass before the engine hears of it. A served and a simulated run share them."""

import math
from collections.abc import Iterable
from dataclasses import replace

from fedwatt_agent.training.statistics import classes_of
from fedwatt_coordinator.algorithms.records import Norms, Update, squared_norm
from fedwatt_coordinator.engine.events import Lease
from fedwatt_privacy.fixed_point import WORD, word_count
from fedwatt_wire import FedwattError
from fedwatt_wire.compression import encoded_bytes
from fedwatt_wire.keepers import MAX_TICKET_BYTES, Entry
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.messages import Blob, Encoding, Offer, Score
from fedwatt_wire.privacy import Terms
from fedwatt_wire.schema import as_text, to_json

# No honest device comes near these limits, so a claim beyond one is false.
MAX_EXAMPLES = 100_000_000
MAX_STEPS_PER_S = 1_000_000


class RejectedError(FedwattError):
    """An update must not be used. The message goes to its device and into the ledger."""


def check_offer(manifest: Manifest, encoding: Encoding, lease: Lease, offer: Offer, now_s: float) -> Update:
    """Return the update that a device offers, without its norms. Raise `RejectedError` if its claims are impossible.

    An offer is the message in which a device announces its update's size, examples and steps. The check needs none of
    the update's bytes, so a false offer is refused before they are fetched. If the offer claims more steps than the
    lease allows, the update counts only the allowed number.
    """
    # A device that only scores the version on its held-out rows does not train, and so has no delta.
    size_bytes = 0 if lease.only_scores else encoded_bytes(manifest, encoding)
    if offer.delta.size_bytes != size_bytes:
        raise RejectedError(f"wrong size: {offer.delta.size_bytes} bytes instead of {size_bytes}")
    # `offer.rows` is how many training rows the device has, and `offer.examples` is how many of them it used.
    local, rows = lease.local, max(offer.rows, offer.examples)
    if (claim := max(rows, offer.score.count if offer.score else 0)) > MAX_EXAMPLES:
        raise RejectedError(f"it claimed {claim:,} examples, and the limit is {MAX_EXAMPLES:,}")
    steps = min(offer.steps, local.steps or (local.epochs or 1) * math.ceil(rows / local.batch_size))
    if not lease.only_scores and not 0 < offer.examples <= steps * max(local.batch_size, manifest.min_batch):
        raise RejectedError(f"{offer.examples} examples cannot come from {steps} steps")
    if steps > MAX_STEPS_PER_S * (now_s - lease.started_s):
        raise RejectedError(f"it claimed more steps than the time allows, at {MAX_STEPS_PER_S:,} a second")
    if offer.score:
        check_statistics(manifest, offer.score)
    return Update(
        lease.session, lease.device, offer.examples, offer.loss, steps, offer.rows, offer.stepping_s, offer.score
    )


def check_private_offer(
    manifest: Manifest, encoding: Encoding, terms: Terms, lease: Lease, offer: Offer, weights: Blob
) -> Update:
    """Do the same for a session under privacy `terms`, whose offer claims nothing but its size and any ticket.

    `weights` are those that the device was given, to which its ticket is bound.
    """
    size_bytes = word_count(manifest, terms) * WORD.itemsize if terms.masking else encoded_bytes(manifest, encoding)
    if offer.delta.size_bytes != size_bytes:
        raise RejectedError(f"wrong size: {offer.delta.size_bytes} bytes instead of {size_bytes}")
    update = Update(lease.session, lease.device, 0, None)
    if not terms.masking:
        return update
    if offer.ticket is None or len(to_json(offer.ticket)) > MAX_TICKET_BYTES:
        raise RejectedError("its masked update has no ticket, or one that is too large")
    return replace(update, entry=Entry(lease.device, lease.session, lease.version, weights.sha256, offer.ticket))


def check_statistics(manifest: Manifest, score: Score) -> None:
    """Raise `RejectedError` unless the score's counts by class and sums of errors could come from its rows."""
    errors = score.errors
    if errors and (not errors.is_possible or errors.count > score.count * math.prod(manifest.target.shape)):
        raise RejectedError("its score has impossible sums of errors")
    if counts := score.class_counts:
        classes = classes_of(manifest)
        if classes is None or len(counts.labels) != classes.count:
            raise RejectedError(f"its score counts {len(counts.labels):,} classes, which the model does not have")
        labels, predicted = sum(counts.labels), sum(counts.predicted)
        # Unless the model is multi-label, each label has exactly one prediction.
        if max(labels, predicted) > score.count or (labels != predicted and not classes.is_multi_label):
            raise RejectedError("its score has counts by class that do not add up")


def measure_norms(manifest: Manifest, changes: Iterable[Array]) -> Norms:
    """Return the L2 norms of the changes to the parameters, the floating-point buffers and the integer buffers.

    `changes` has an array for each of the manifest's weights, parameters first. Raise `RejectedError` if a value is not
    finite, or is so large that it could overflow a sum.
    """
    parameters = statistics = counters = 0.0
    for index, (tensor, change) in enumerate(zip(manifest.weights, changes, strict=True)):
        square = squared_norm(change)
        if square == math.inf:  # `squared_norm` gives infinity for NaN too
            raise RejectedError(as_text(f"non-finite or overflowing value in {tensor.name}"))
        if index < len(manifest.parameters):
            parameters += square
        elif "float" in tensor.dtype:
            statistics += square
        else:
            counters += square
    return parameters**0.5, statistics**0.5, counters**0.5
