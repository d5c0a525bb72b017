"""What a device's owner has pinned: the keepers, the least number of devices in a sum, and a total epsilon."""

from dataclasses import dataclass
from importlib import metadata

from fedwatt_agent.training.loop import TrainingError
from fedwatt_wire.local_tensors import Split
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import DECLINED, Assign
from fedwatt_wire.privacy import keeper_key

FIRST_RELEASE_WITH_HPKE = 47


class OwnerDeclinedError(TrainingError):
    """A session would break what the owner has pinned. If that `is_lasting`, so would every other of its run."""

    def __init__(self, cause: str, *, is_lasting: bool = True) -> None:
        super().__init__(DECLINED + cause)
        self.is_lasting = is_lasting


def can_mask() -> bool:
    """Return whether a release of `cryptography` with HPKE is installed, without loading it."""
    try:
        return int(metadata.version("cryptography").partition(".")[0]) >= FIRST_RELEASE_WITH_HPKE
    except metadata.PackageNotFoundError:
        return False


def check_buffers(assign: Assign, manifest: Manifest) -> None:
    """Raise `OwnerDeclinedError` if an update under differential privacy would hold buffers, which are not clipped.

    The coordinator refuses such a task too, but the device's account must not rest on that.
    """
    if not (assign.privacy and assign.privacy.mechanism):
        return
    if Split(manifest, assign.personal.local if assign.personal else ()).shared.buffers:
        raise OwnerDeclinedError("differential privacy cannot cover buffers that training changes")


@dataclass(frozen=True)
class Demands:
    """The values of `--keeper`, `--min-devices` and `--max-epsilon`. By default an owner demands nothing."""

    keepers: tuple[str, ...] = ()
    min_devices: int | None = None
    max_epsilon: float | None = None

    @property
    def need_masking(self) -> bool:
        return bool(self.keepers or self.min_devices)

    def check(self, assign: Assign) -> None:
        """Raise `OwnerDeclinedError` if the session's terms lack what is pinned, or its training undoes them.

        `Account` checks the epsilon.
        """
        if not assign.uses_data:
            return
        terms = assign.privacy
        masking, fine_tuning = terms.masking if terms else None, assign.personal and assign.personal.fine_tuning
        has_steps = assign.recipe.steps and not (fine_tuning and not fine_tuning.steps)
        if terms and (assign.recipe.holdout or (terms.mechanism and not has_steps)):
            raise OwnerDeclinedError("holding rows out, or training by epochs, would show how many rows it has")
        if self.max_epsilon is not None and not (terms and terms.mechanism):
            raise OwnerDeclinedError("its owner requires differential privacy, which privacy.epsilon gives")
        if self.need_masking and masking is None:
            raise OwnerDeclinedError("its owner requires privacy.masking")
        if masking is None:
            return
        # Further keepers do no harm, as one honest keeper is enough.
        keys = set(map(keeper_key, masking.keepers))
        if lacking := [address for address in self.keepers if keeper_key(address) not in keys]:
            raise OwnerDeclinedError(f"its owner requires {lacking[0]} among privacy.keepers")
        if masking.min_devices < (self.min_devices or 0):
            raise OwnerDeclinedError(f"its owner requires a privacy.min_devices of at least {self.min_devices}")
