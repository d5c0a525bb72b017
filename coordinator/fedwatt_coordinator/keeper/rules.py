"""What a mask keeper releases, and what it refuses. It trusts nothing that the coordinator says.

For each run, it releases each version once, and in rising order. A set needs enough distinct devices, and each ticket
must be from training on the version that its device's last update entered, or on a later one. That one rule refuses a
replayed ticket, an overlapping set, and a second update that was trained on the same weights. With differential
privacy, the keeper also enforces the run's limits, and adds the full noise itself.
"""

from dataclasses import dataclass, field

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwatt_coordinator.privacy.noise import CorrelatedNoise
from fedwatt_privacy.masks import Stream
from fedwatt_privacy.participation import Participations
from fedwatt_privacy.tickets import Binding, TicketError, open_seal, signer_of
from fedwatt_wire import FedwattError
from fedwatt_wire.keepers import DEFAULT_MIN_DEVICES, Entry, Findings, Request
from fedwatt_wire.manifest import Array
from fedwatt_wire.privacy import Masking, keeper_key


class RefusedError(FedwattError):
    """A keeper will not serve a request. The message goes to the coordinator."""


@dataclass
class Releases:
    """What a keeper has released for one run: its last `version`, and the `participations` in all of them."""

    version: int = 0
    participations: Participations = field(default_factory=Participations)


@dataclass(frozen=True)
class Keeper:
    """A keeper of the named `fleet`. With an `authority`, it takes only tickets that enrolled devices have signed."""

    name: str
    key: X25519PrivateKey
    fleet: str
    authority: x509.Certificate | None = None
    min_devices: int = DEFAULT_MIN_DEVICES

    @property
    def address(self) -> str:
        """Its NAME:KEY, which tasks list and owners pin."""
        return f"{self.name}:{self.key.public_key().public_bytes_raw().hex()}"

    def check(self, request: Request, releases: Releases) -> Findings:
        """Return the faults of a set's tickets, and change nothing. Raise `RefusedError` if it can release no set."""
        return Findings(self._open(request, releases)[1])

    def release(self, request: Request, releases: Releases, noise: CorrelatedNoise | None) -> Array:
        """Return the sum of a set's masks, less the noise, and enter the set in `releases`. May raise `RefusedError`.

        `noise` has the buffers of the last version that was released. The caller must store both before it replies.
        """
        seeds, faults = self._open(request, releases)
        masking = self._masking(request)
        if faults:
            raise RefusedError(f"the set has an update that it cannot take: {min(faults.values())}")
        if len(seeds) < masking.min_devices:
            raise RefusedError(f"the set has {len(seeds)} devices, and the least is {masking.min_devices}")
        total = np.zeros(request.words, np.uint32)
        for seed in seeds:
            Stream(seed).add_to(total)
        if request.terms.mechanism:
            assert noise
            if request.version != releases.version + 1:  # the buffers would bring participations closer than they are
                noise.buffers[:] = 0
            # The updates' sum is a whole number, so rounding the noise is only post-processing.
            total -= np.rint(noise.draw() * masking.scale).astype(np.int64).astype(np.uint32)
        releases.participations.add((entry.device for entry in request.entries), request.version)
        releases.version = request.version
        return total

    def _masking(self, request: Request) -> Masking:
        """Return the request's terms of masking, or raise if this keeper does not work under them."""
        masking = request.terms.masking
        if masking is None or keeper_key(self.address) not in map(keeper_key, masking.keepers):
            raise RefusedError(f"its key is not among privacy.keepers; its address is {self.address}")
        if masking.min_devices < self.min_devices:
            raise RefusedError(
                f"it unmasks only sums of at least {self.min_devices} devices; raise privacy.min_devices to that, or "
                "its operator can lower --min-devices"
            )
        return masking

    def _open(self, request: Request, releases: Releases) -> tuple[list[bytes], dict[str, str]]:
        """Return the seeds of the sound tickets, and the fault of each other one by its session."""
        masking, mechanism = self._masking(request), request.terms.mechanism
        if request.version <= releases.version:
            raise RefusedError(
                f"it has already released version {releases.version} of this run, so the run folder is an older copy; "
                "restore the latest, or start a new run with start_from"
            )
        if mechanism and request.version > mechanism.versions:
            raise RefusedError(f"the run's {mechanism.versions} versions have spent its privacy budget")
        if len(request.entries) > masking.max_devices:
            raise RefusedError(f"the set has {len(request.entries)} updates, and the most is {masking.max_devices}")
        # A coordinator that gave devices different weights could tell their updates apart in the sum.
        weights = {(entry.version, entry.weights) for entry in request.entries}
        if len(weights) != len({version for version, _ in weights}):
            raise RefusedError("the set's devices were given different weights as the same version")
        position = list(map(keeper_key, masking.keepers)).index(keeper_key(self.address))
        seeds, faults, seen = [], {}, set[tuple[str, str]]()
        for entry in request.entries:
            try:
                seeds.append(self._seed(request, entry, position, releases.participations, seen))
            except TicketError as error:
                faults[entry.session] = str(error)
        return seeds, faults

    def _seed(
        self, request: Request, entry: Entry, position: int, past: Participations, seen: set[tuple[str, str]]
    ) -> bytes:
        """Return a ticket's seed, and add its device and certificate to those `seen`. May raise `TicketError`."""
        if not past.last_versions.get(entry.device, 0) <= entry.version < request.version:
            raise TicketError("its ticket was used before, or is out of order")
        if obstacle := past.obstacle(entry.device, request.version, request.terms.mechanism):
            raise TicketError(obstacle)
        binding = Binding.of_request(self.fleet, request, entry.device, entry.session, entry.version, entry.weights)
        names = {("device", entry.device)}
        if self.authority:
            names.add(("certificate", signer_of(entry.ticket, binding, self.authority)))
        seed = open_seal(entry.ticket, binding, position, self.key)
        if names & seen:
            raise TicketError("its device has another update in the set")
        seen |= names
        return seed
