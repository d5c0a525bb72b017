"""The account of the privacy that a device has spent, over all runs with differential privacy.

The agent works out each run's mu for itself, from the noise and the limits in its terms. A run is charged in full when
the device first uploads to it, and the squares of the runs' mu add up.

An update that the run's limits do not allow is charged as if the device had joined that run once more. This also covers
a run that is resumed from an older backup. Such charges share the run's noise, so their mu add up without squaring.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedwatt_agent.privacy.demands import OwnerDeclinedError
from fedwatt_privacy.accounting import DEFAULT_DELTA, epsilon_for, mu_of
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of, write_atomically
from fedwatt_wire.messages import Assign
from fedwatt_wire.privacy import Mechanism
from fedwatt_wire.schema import Count, SchemaError, from_json, to_json

ACCOUNT_FILE = "privacy.json"
_ROUNDING = 1e-9  # so that a run of exactly the owner's epsilon fits on any processor


@dataclass(frozen=True)
class Charge:
    """What one run has cost: `times` its `mu`. The latest time has had `updates`, the last trained from `version`."""

    mu: float
    times: Count = 1
    updates: Count = 0
    version: Count = 0

    def with_update(self, version: int, mechanism: Mechanism) -> "Charge":
        """Return the charge after one more update, which was trained from `version`."""
        if self.updates and version == self.version:  # the coordinator lost the last one, and this takes its place
            return self
        is_allowed = self.updates < mechanism.max_participations and version >= self.version + mechanism.min_separation
        if is_allowed or not self.updates:
            return replace(self, updates=self.updates + 1, version=version)
        return replace(self, times=self.times + 1, updates=1, version=version)


@dataclass(frozen=True)
class _Stored:
    runs: dict[str, Charge] = field(default_factory=dict)  # by the run's name and the hash of its terms


def _epsilon(runs: dict[str, Charge]) -> float:
    return epsilon_for(math.hypot(*(charge.times * charge.mu for charge in runs.values())), DEFAULT_DELTA)


class Account:
    """The account in an agent's state `folder`. It is kept even without a `max_epsilon`, which may be set later."""

    def __init__(self, folder: Path, max_epsilon: float | None = None) -> None:
        self._path, self._max_epsilon = folder / ACCOUNT_FILE, max_epsilon
        try:
            self.runs = from_json(self._path.read_bytes(), _Stored).runs if self._path.exists() else {}
        except SchemaError as error:
            raise FedwattError(f"{self._path}: {error}; restore it, or remove it to start a new account") from None
        self._charged: tuple[str, dict[str, Charge]] | None = None  # the last session, and the runs without its update

    @property
    def epsilon(self) -> float:
        """The epsilon of all runs together, at `DEFAULT_DELTA`."""
        return _epsilon(self.runs)

    def check(self, assign: Assign) -> None:
        """Raise `OwnerDeclinedError` if this session's update would take the account past the owner's limit."""
        if self._max_epsilon is None or not (entry := self._entry(assign)):
            return
        key, charge, mechanism = entry
        epsilon = _epsilon(self.runs | {key: charge.with_update(assign.version, mechanism)})
        if epsilon <= self._max_epsilon * (1 + _ROUNDING):
            return
        limit = f"its owner's total of {self._max_epsilon:g}"
        if not charge.updates:
            raise OwnerDeclinedError(f"this run would bring its epsilon to {epsilon:.3g}, above {limit}")
        cause = f"this update would break the run's limits on participation, and so {limit}"
        raise OwnerDeclinedError(cause, is_lasting=charge.updates >= mechanism.max_participations)

    def charge(self, assign: Assign) -> None:
        """Enter a session's update on disk, unless that is done. Call it before any of the update is sent."""
        if (entry := self._entry(assign)) and not (self._charged and self._charged[0] == assign.session):
            key, charge, mechanism = entry
            without = self.runs | {key: charge}
            self._store(self.runs | {key: charge.with_update(assign.version, mechanism)})
            self._charged = assign.session, without

    def refund(self, session: str) -> None:
        """Take back an update that the coordinator has discarded. The charge for its run stays."""
        if self._charged and self._charged[0] == session:
            self._store(self._charged[1])
            self._charged = None

    def _entry(self, assign: Assign) -> tuple[str, Charge, Mechanism] | None:
        """Return the key, the charge so far and the mechanism of a session's run, if the session costs privacy."""
        if not (assign.privacy and (mechanism := assign.privacy.mechanism)) or assign.only_scores:
            return None
        key = f"{assign.run} {blob_of(to_json([assign.manifest, assign.privacy]).encode()).sha256}"
        return key, self.runs.get(key) or Charge(mu_of(mechanism)), mechanism

    def _store(self, runs: dict[str, Charge]) -> None:
        write_atomically(self._path, to_json(_Stored(runs), indent=1).encode(), 0o600)
        self.runs = runs
