"""Masked updates and keepers without a run, for the tests of secure aggregation."""

from types import SimpleNamespace

import numpy as np

from fedwatt_coordinator.keeper.folder import KeeperFolder
from fedwatt_coordinator.keeper.rules import Keeper
from fedwatt_privacy.fixed_point import WORD, Contribution, word_count
from fedwatt_privacy.tickets import Binding
from fedwatt_privacy.upload import mask
from fedwatt_wire.keepers import Entry, Request
from fedwatt_wire.manifest import Tensor
from fedwatt_wire.privacy import Masking, Terms

SHA256 = "ab" * 32


def model(*shapes, buffers=()):
    """Return as much of a manifest as masking reads."""
    parameters = tuple(Tensor(f"p{index}", (), "float32", shape) for index, shape in enumerate(shapes))
    return SimpleNamespace(parameters=parameters, buffers=tuple(buffers))


class MaskedRun:
    """Two keepers with their folders. Each request opens those anew, as a restart would."""

    def __init__(self, folder, manifest, mechanism=None, authority=None, clip_norm=None, name="run", **masking):
        self.name = name
        self.folders = [folder / "k1", folder / "k2"]
        self.keepers = [Keeper(path.name, KeeperFolder(path).key(), "fleet", authority) for path in self.folders]
        masking = {"min_devices": 3, "max_devices": 5, "scale": 2**20} | masking
        self.terms = Terms(clip_norm, mechanism, Masking(tuple(each.address for each in self.keepers), **masking))
        self.manifest, self.words = manifest, word_count(manifest, self.terms)

    def upload(self, device, version=0, given=None, signer=None, session=None, weights=SHA256):
        """Return the entry and the masked words of an update, by default one of zeros."""
        given = given or Contribution([np.zeros(each.shape, np.float32) for each in self.manifest.parameters], (), 1)
        own = device, session or f"{device}-{version}", version, weights
        binding = Binding("fleet", self.name, SHA256, self.terms, self.words, *own)
        ticket, blocks = mask(self.manifest, given, binding, signer)
        return Entry(*own, ticket), np.concatenate(list(blocks))

    def request(self, version, entries, step="release"):
        return Request(step, self.name, SHA256, self.terms, self.words, version, tuple(entries))

    def ask(self, request, position=0):
        return KeeperFolder(self.folders[position]).reply(self.keepers[position], request)

    def unmasked(self, version, uploads):
        request = self.request(version, [entry for entry, _ in uploads])
        total = np.sum([words for _, words in uploads], axis=0, dtype=np.uint32)
        for position in range(len(self.keepers)):
            total -= np.frombuffer(self.ask(request, position), WORD)
        return total
