"""Masks a session's update for the run's keepers, in the name of this device."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from fedwatt_agent.training.client_session import ClientSession
from fedwatt_privacy.fixed_point import Contribution
from fedwatt_wire.identity import Identity
from fedwatt_wire.manifest import Array
from fedwatt_wire.messages import Stale
from fedwatt_wire.privacy import Ticket
from fedwatt_wire.tensor_bytes import bytes_of
from fedwatt_wire.topics import DEFAULT_FLEET


@dataclass(frozen=True)
class Masker:
    """Makes masked uploads. Their tickets are bound to the `fleet`, and signed by any `identity`."""

    fleet: str = DEFAULT_FLEET
    identity: Identity | None = None

    def mask(
        self, session: ClientSession, changes: Iterator[Array], stale: Stale | None
    ) -> tuple[Ticket, Iterator[memoryview]]:
        """Return the ticket and the bytes of a session's masked `changes`. `stale` is any latest notice."""
        from fedwatt_privacy import tickets, upload  # these need `cryptography`, which is an extra

        assign, shared, done = session.assign, session.split.shared, session.progress
        received = session.split.shared_of(session.read_weights(writable=False)) if shared.buffers else iter(())
        buffers = list(islice(received, len(shared.parameters), None))
        stale = stale or Stale(assign.session, 0, assign.scale)
        given = Contribution(list(changes), buffers, done.examples, done.loss, stale.staleness, stale.scale)
        signer = tickets.Signer.parse(self.identity.path.read_bytes()) if self.identity else None
        binding = tickets.Binding.of_session(self.fleet, session.device, assign, shared)
        ticket, blocks = upload.mask(shared, given, binding, signer)
        return ticket, map(bytes_of, blocks)
