"""The account of the privacy that a device has spent, over all runs with differential privacy.

The agent works out each run's mu for itself, from the noise and the limits in its terms. There are three rules:

1. A run is charged in full when the device first uploads to it, and the squares of the runs' mu add up.
2. An update that the run's limits do not allow is charged as if the device had joined that run once more, as is right
   for a run that is resumed from an older backup. Such charges share the run's noise, so their mu add up unsquared.
3. An update that never entered a version is taken back, once the run's next assignment shows that.

The last rule takes the coordinator's word. Pinned keepers enforce the limits whatever it says.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path

from fedwatt_agent.privacy.demands import OwnerDeclinedError
from fedwatt_privacy.accounting import is_within, mu_of, total_epsilon
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of, write_atomically
from fedwatt_wire.messages import Assign
from fedwatt_wire.privacy import Mechanism
from fedwatt_wire.schema import Count, SchemaError, from_json, to_json

ACCOUNT_FILE = "privacy.json"


@dataclass(frozen=True)
class Tally:
    """How many `times` a run is charged. The latest time has had `updates`, the last trained from `version`."""

    times: Count = 1
    updates: Count = 0
    version: Count = 0

    def with_update(self, version: int, mechanism: Mechanism) -> "Tally":
        is_allowed = self.updates < mechanism.max_participations and version >= self.version + mechanism.min_separation
        if is_allowed or not self.updates:
            return Tally(self.times, self.updates + 1, version)
        return Tally(self.times + 1, 1, version)


@dataclass(frozen=True)
class Charge:
    """One run's entry. `before` is the `tally` without the last update, whose assignment stated `participations`."""

    mu: float
    tally: Tally = Tally()
    before: Tally = Tally()
    participations: Count | None = None

    def with_update(self, assign: Assign, mechanism: Mechanism) -> "Charge":
        is_unchanged = assign.participations is not None and assign.participations == self.participations
        before = self.before if is_unchanged and assign.version >= self.tally.version else self.tally
        tally = before.with_update(assign.version, mechanism)
        return replace(self, tally=tally, before=before, participations=assign.participations)


@dataclass(frozen=True)
class _Stored:
    runs: dict[str, Charge] = field(default_factory=dict)  # by the run's name and the hash of its model and terms


def _epsilon(runs: dict[str, Charge]) -> float:
    return total_epsilon(charge.tally.times * charge.mu for charge in runs.values())


def _key(assign: Assign) -> str:
    return f"{assign.run} {blob_of(to_json([assign.manifest.sha256, assign.privacy]).encode()).sha256}"


def _mechanism(assign: Assign) -> Mechanism | None:
    """Return the mechanism of a session that costs privacy, which is one that uploads an update under it."""
    return assign.privacy.mechanism if assign.privacy and not (assign.only_scores or assign.final) else None


class Account:
    """The account in an agent's state `folder`. It is kept even without a `max_epsilon`, which may be set later."""

    def __init__(self, folder: Path, max_epsilon: float | None = None) -> None:
        self._path, self._max_epsilon = folder / ACCOUNT_FILE, max_epsilon
        try:
            self.runs = from_json(self._path.read_bytes(), _Stored).runs if self._path.exists() else {}
        except SchemaError as error:
            raise FedwattError(f"{self._path}: {error}; restore it, or remove it to start a new account") from None

    @property
    def epsilon(self) -> float:
        """The epsilon of all runs together, at `DEFAULT_DELTA`."""
        return _epsilon(self.runs)

    def check(self, assign: Assign) -> None:
        """Raise `OwnerDeclinedError` if this session's update would take the account past a limit.

        The limits are the owner's and the fleet's. A service applies the latter itself, but one that was restored from
        a backup may not know all that this device has spent.
        """
        limits = {"its owner's": self._max_epsilon, "the fleet's": assign.max_epsilon}
        lowest = min(((total, whose) for whose, total in limits.items() if total is not None), default=None)
        if lowest is None or (mechanism := _mechanism(assign)) is None:
            return
        runs = self._with_update(assign, mechanism)
        total, whose = lowest
        if is_within(epsilon := _epsilon(runs), total):
            return
        limit, charge = f"{whose} total of {total:g}", runs[_key(assign)]
        if charge.tally.times == charge.before.times:
            raise OwnerDeclinedError(f"this run would bring its epsilon to {epsilon:.3g}, above {limit}")
        cause = f"this update would break the run's limits on participation, and so {limit}"
        raise OwnerDeclinedError(cause, is_lasting=charge.before.updates >= mechanism.max_participations)

    def charge(self, assign: Assign) -> None:
        """Enter a session's update on disk. Call it once, before any of the update is sent."""
        if mechanism := _mechanism(assign):
            runs = self._with_update(assign, mechanism)
            write_atomically(self._path, to_json(_Stored(runs), indent=1).encode(), 0o600)
            self.runs = runs

    def _with_update(self, assign: Assign, mechanism: Mechanism) -> dict[str, Charge]:
        charge = self.runs.get(key := _key(assign)) or Charge(mu_of(mechanism))
        return self.runs | {key: charge.with_update(assign, mechanism)}
