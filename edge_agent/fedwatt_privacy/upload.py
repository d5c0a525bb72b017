"""A device's side of masking: it turns an update into the words to upload, and the ticket that goes with them."""

from collections.abc import Iterator

import numpy as np

from fedwatt_privacy.fixed_point import Contribution, to_words
from fedwatt_privacy.masks import Stream, new_seed
from fedwatt_privacy.tickets import Binding, Signer, issue
from fedwatt_wire.manifest import Array, Manifest
from fedwatt_wire.privacy import Ticket


def mask(
    manifest: Manifest, given: Contribution, binding: Binding, signer: Signer | None = None
) -> tuple[Ticket, Iterator[Array]]:
    """Return the ticket for a clipped update, and its masked words in blocks, so that no second copy is ever held."""
    assert binding.terms.masking
    seeds = [new_seed() for _ in binding.terms.masking.keepers]

    def masked_blocks() -> Iterator[Array]:
        streams = list(map(Stream, seeds))
        for block in to_words(manifest, binding.terms, given):
            words = block.view(np.uint32)
            for stream in streams:
                stream.add_to(words)
            yield words

    return issue(binding, seeds, signer), masked_blocks()
