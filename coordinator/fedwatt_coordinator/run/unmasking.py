"""Turns a round's masked updates into their mean, with the help of the keepers.

1. The keepers check the tickets. An update that any of them finds fault with is rejected, and spoils nothing.
2. The others are summed, and that *set* is committed: its request and its masked sum are written to disk.
3. Each keeper releases the sum of its masks for the set, and these are subtracted.

A keeper releases each version only once. So after a crash, the committed set is replayed instead of trained again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedwatt_coordinator.aggregation.sums import SumRequest, Term
from fedwatt_coordinator.aggregation.uploads import Uploads
from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.run.offload import Offload
from fedwatt_privacy.fixed_point import WORD
from fedwatt_wire import FedwattError
from fedwatt_wire.files import write_atomically
from fedwatt_wire.keepers import Findings, Request
from fedwatt_wire.manifest import Array
from fedwatt_wire.schema import SchemaError, from_json, to_json
from fedwatt_wire.tensor_bytes import bytes_of

SET_FILE = "masked-set.bin"  # in the run folder, from when a set is committed until its version is

AskKeepers = Callable[[Request], Iterable[bytes]]  # gives each keeper's reply, or raises if one refuses


@dataclass(frozen=True)
class MaskedSet:
    """The `request` that releases a set's masks, and the `total` of its masked words."""

    request: Request
    total: Array

    @property
    def updates(self) -> list[Update]:
        latest = self.request.version - 1
        return [Update(e.session, e.device, 0, None, staleness=latest - e.version) for e in self.request.entries]

    def write(self, path: Path) -> None:
        """Write the request as one line of JSON, and then the words."""
        write_atomically(path, b"".join([to_json(self.request).encode(), b"\n", bytes_of(self.total)]), 0o600)

    @classmethod
    def read(cls, path: Path) -> "MaskedSet":
        line, _, words = path.read_bytes().partition(b"\n")
        try:
            request = from_json(line, Request)
            return cls(request, np.frombuffer(words, WORD).reshape(request.words))
        except (SchemaError, ValueError):
            raise FedwattError(f"{path}: damaged; restore it from a copy, or start a new run with start_from") from None


class Unmasker:
    """The coordinator's side of masking, for one run.

    `base` is a request with the run's name and terms, and `offload` runs slow work. Sets are committed to the file at
    `path`, unless that is None, as in a simulation.
    """

    def __init__(self, base: Request, ask: AskKeepers, offload: Offload, path: Path | None) -> None:
        self.base, self._ask, self._offload, self._path = base, ask, offload, path

    def check(self, version: int, updates: Sequence[Update] = ()) -> dict[str, str]:
        """Return, by session, why a keeper would not take an update into `version`. Raise if one refuses the run."""
        faults: dict[str, str] = {}
        for reply in self._ask(self._request(version, updates)):
            try:
                faults |= from_json(reply, Findings).faults
            except SchemaError as error:
                raise FedwattError(f"a keeper's reply is not valid ({error}); upgrade or replace it") from None
        return faults

    def commit(self, version: int, updates: Sequence[Update], uploads: Uploads) -> MaskedSet:
        """Sum the uploads of the updates that are to make `version`, and store that set. May raise `LostError`."""

        def summed() -> MaskedSet:
            total = uploads.sum(SumRequest(tuple(Term(each.session) for each in updates), self.base.words)).words
            masked = MaskedSet(replace(self._request(version, updates), step="release"), total)
            if self._path:
                masked.write(self._path)
            return masked

        masked: MaskedSet = self._offload(summed)
        return masked

    def unmask(self, masked: MaskedSet) -> Array:
        """Return the sum of a committed set's words without their masks, but with any noise that the keepers add."""
        total = masked.total.copy()
        for reply in self._ask(masked.request):
            total -= np.frombuffer(reply, WORD)
        return total

    def _request(self, version: int, updates: Sequence[Update]) -> Request:
        return replace(self.base, version=version, entries=tuple(each.entry for each in updates if each.entry))
