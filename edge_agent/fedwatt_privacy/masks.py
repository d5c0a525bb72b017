"""Expands a secret seed into a stream of pseudorandom 32-bit words, by AES-256 in counter mode."""

import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedwatt_privacy.clipping import BLOCK
from fedwatt_privacy.fixed_point import WORD
from fedwatt_wire.manifest import Array

SEED_BYTES = 32
_ZEROS = memoryview(bytes(BLOCK * WORD.itemsize))


def new_seed() -> bytes:
    """Return a seed from the operating system."""
    return secrets.token_bytes(SEED_BYTES)


class Stream:
    """The words of one seed, in order. A seed is used only once, so the counter may always start at 0."""

    def __init__(self, seed: bytes) -> None:
        self._cipher = Cipher(algorithms.AES256(seed), modes.CTR(bytes(16))).encryptor()

    def add_to(self, words: Array) -> None:
        """Add the stream's next words to a flat array of uint32, in place and modulo 2**32."""
        for start in range(0, words.size, BLOCK):
            block = words[start : start + BLOCK]
            block += np.frombuffer(self._cipher.update(_ZEROS[: block.nbytes]), WORD)
