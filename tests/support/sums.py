"""Aggregators without processes, which do the real arithmetic on real files, and noise that a test can fix."""

from itertools import count
from types import SimpleNamespace
from zlib import crc32

from fedwatt_coordinator.aggregation.sums import SumRequest, read_total, sum_bytes, write_partial_sum, write_total
from fedwatt_coordinator.aggregation.uploads import LostError
from fedwatt_privacy import masks
from fedwatt_wire.schema import from_json, to_json


class Holders:
    """`count` aggregators, among which the sessions are spread. `held` reads an update where it lies.

    The updates of the sessions in `doomed` are lost once `patience` calls have been answered.
    """

    def __init__(self, count, manifest, held, folder, doomed=(), patience=0):
        self.count, self.manifest, self.held, self.folder = count, manifest, held, folder
        self.doomed, self.patience = set(doomed), patience
        self.requests, self.fetched = [], []

    def total(self, request):
        self._answer_for(request.sessions)
        self.requests.append(request := from_json(to_json(request), SumRequest))
        groups = [{s for s in request.sessions if crc32(s.encode()) % self.count == at} for at in range(self.count)]
        total, *partial_sums = (self.folder / f"sum-{at}" for at in range(self.count))
        for group, path in zip(groups[1:], partial_sums, strict=True):
            write_partial_sum(request, self.manifest, self.held, group, path)
            assert path.stat().st_size == sum_bytes(request, self.manifest, is_partial=True)
        write_total(request, self.manifest, self.held, groups[0], total, partial_sums)
        assert total.stat().st_size == sum_bytes(request, self.manifest, is_partial=False)
        return read_total(request, self.manifest, total)

    def fetch(self, session):
        self._answer_for([session])
        self.fetched.append(session)

    def read(self, session):
        """Read an update as the coordinator does, which it can only once it has fetched it."""
        assert session in self.fetched
        return self.held(session)

    def _answer_for(self, sessions):
        self.patience -= 1
        if self.patience < 0 and (lost := self.doomed.intersection(sessions)):
            raise LostError(lost)


def fixed_noise():
    """Return a stand-in for the `masks` of `fedwatt_coordinator.privacy.noise`, whose keys are the same in each run."""
    numbers, size = count(), len(masks.new_seed())
    return SimpleNamespace(Stream=masks.Stream, new_seed=lambda: next(numbers).to_bytes(size, "little"))
