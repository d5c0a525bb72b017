"""Secure aggregation in a simulation: the real masks, tickets and keepers' rules, at a modelled cost."""

from dataclasses import replace
from itertools import count

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwatt_coordinator.engine.events import Lease
from fedwatt_coordinator.keeper.rules import Keeper, Releases
from fedwatt_coordinator.privacy.noise import CorrelatedNoise
from fedwatt_coordinator.run.protection import Protection
from fedwatt_coordinator.simulation.sessions import SimulatedSession
from fedwatt_coordinator.simulation.simulated_run import SimulatedRun
from fedwatt_coordinator.simulation.training import NO_FILE, Result
from fedwatt_coordinator.store.session_kinds import KEEPER_MARK
from fedwatt_privacy.fixed_point import Contribution
from fedwatt_privacy.tickets import Binding
from fedwatt_privacy.upload import mask
from fedwatt_wire.keepers import Request
from fedwatt_wire.manifest import Tensor
from fedwatt_wire.messages import Device, Power, Usage
from fedwatt_wire.privacy import keeper_name
from fedwatt_wire.schema import to_json
from fedwatt_wire.tensor_bytes import pack
from fedwatt_wire.topics import DEFAULT_FLEET

DEFAULT_KEEPERS = ("keeper-1", "keeper-2")
# A keeper's CPU time for each ticket, each word of a mask and each word of noise, as benchmarks/masking.py measures.
TICKET_S, MASK_WORD_S, NOISE_WORD_S = 3.7e-4, 8.7e-10, 4.9e-8
KEEPER_BPS = 1e9  # the assumed speed of a keeper's link
_NO_WATTS = 1e-9  # stands for 0, which a power model does not take


class SimulatedMasking:
    """Masks the updates of simulated devices, and answers as the keepers would. Creating it plans the run.

    Each keeper is priced as a busy core of the coordinator's machine. Its work moves the run's clock on.
    """

    def __init__(self, run: SimulatedRun, protection: Protection, devices: int, available: int) -> None:
        self._run, self._numbers, carbon = run, count(1), run.task.carbon
        names = list(map(keeper_name, protection.settings.keepers)) or DEFAULT_KEEPERS
        self._keepers = [Keeper(name, X25519PrivateKey.generate(), DEFAULT_FLEET, min_devices=2) for name in names]
        self._releases = {name: Releases() for name in names}
        self._noises: dict[str, CorrelatedNoise] = {}
        core_w = min(max(carbon.server_core_w * carbon.server_pue, _NO_WATTS), 10_000)
        power = Power((_NO_WATTS, core_w), _NO_WATTS, _NO_WATTS, "imputed", "imputed")
        self._device = Device("keeper", carbon.server_country, 1, power)
        protection.make_plan(devices, tuple(keeper.address for keeper in self._keepers), available)
        self._protection, self._unmasker = protection, protection.use_keepers(self._ask)
        run.replay_keeper_work = self._enter

    @property
    def upload(self) -> Tensor:
        """The one array of which a masked update consists."""
        return Tensor("masked", (), "int32", (self._unmasker.base.words,))

    def masked(self, session: SimulatedSession, result: Result) -> Result:
        """Return a session's result with its delta masked, as its device would send it now."""
        assert result.offer
        base, shared, lease, done = self._unmasker.base, self._run.split.shared, session.lease, result.progress
        received = list(self._run.split.shared_of(session.weights))[len(shared.parameters) :]
        staleness = self._run.latest.version - lease.version
        given = Contribution(result.delta, received, done.examples, done.loss, staleness, self._protection.scale)
        binding = Binding.of_request(DEFAULT_FLEET, base, lease.device, lease.session, lease.version, NO_FILE.sha256)
        ticket, blocks = mask(shared, given, binding)
        offer = replace(result.offer, delta=replace(NO_FILE, size_bytes=self.upload.size_bytes), ticket=ticket)
        return replace(result, offer=offer, delta=[np.concatenate(list(blocks)).view(np.int32)])

    def _ask(self, request: Request) -> list[bytes]:
        """Return each keeper's reply, and account for their work."""
        mechanism, replies = request.terms.mechanism, []
        cpu_s = TICKET_S * len(request.entries)
        if request.step == "release":
            cpu_s += request.words * (MASK_WORD_S * len(request.entries) + (NOISE_WORD_S if mechanism else 0))
        for keeper in self._keepers:
            releases = self._releases[keeper.name]
            if request.step == "check":
                replies.append(to_json(keeper.check(request, releases)).encode())
                continue
            if mechanism and keeper.name not in self._noises:
                self._noises[keeper.name] = CorrelatedNoise(mechanism, request.words)
            replies.append(pack([keeper.release(request, releases, self._noises.get(keeper.name))]))
        usage = Usage(compute_s=cpu_s, cpu_s=cpu_s, download_bytes=len(to_json(request)), upload_bytes=len(replies[0]))
        usage = replace(
            usage,
            download_s=8 * usage.download_bytes / KEEPER_BPS,
            upload_s=8 * usage.upload_bytes / KEEPER_BPS,
            runtime="simulated",
        )
        self._run.keeper_work.append(usage)
        self._enter(usage)
        return replies

    def _enter(self, usage: Usage) -> None:
        """Enter each keeper's work on a request in the ledger, and let its time pass. They work side by side."""
        run = self._run
        start_s, duration_s = run.elapsed_s, usage.download_s + usage.cpu_s + usage.upload_s
        for keeper in self._keepers:
            session = f"s{KEEPER_MARK}{next(self._numbers)}"
            lease = Lease(session, keeper.name, run.latest.version, 0, start_s, start_s + duration_s)
            self._protection.add_keeper_session(lease, run.start_unix_s + start_s, self._device, usage)
        run.elapsed_s += duration_s
