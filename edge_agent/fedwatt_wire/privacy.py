"""The privacy terms of a session, and the ticket that comes with a masked update.

The terms are all that a device or a mask keeper needs to work a run's guarantee out for itself. `fedwatt_privacy` has
the arithmetic and the cryptography.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from fedwatt_wire.schema import Rule, SchemaError, between, matching

MAX_VERSIONS = 100_000  # of a run with differential privacy
MAX_NOISE_MULTIPLIER = 10**7
MAX_KEEPERS, MAX_BUFFERS = 8, 8
MAX_DEVICES_IN_SUM = 10_000
MAX_SUM = 2**29  # no honest sum of masked values exceeds this in magnitude, and three in four random words do

KEEPER = matching(
    "[A-Za-z0-9][A-Za-z0-9._-]{0,63}:[0-9a-fA-F]{64}", "a keeper's NAME:KEY, as `fedwatt keeper --show` prints it"
)
KeeperAddress = Annotated[str, KEEPER]
ClipNorm = Annotated[float, between(1e-9, 10**9)]
Scale = Annotated[float, Rule(f"above 0 and at most {MAX_SUM:,}", lambda scale: 0 < scale <= MAX_SUM)]
Versions = Annotated[int, between(1, MAX_VERSIONS)]
DevicesInSum = Annotated[int, between(2, MAX_DEVICES_IN_SUM)]
Base64 = Annotated[str, matching("[A-Za-z0-9+/=]{0,4096}", "at most 4,096 characters of Base64")]


def split_addresses(typed: Iterable[str]) -> tuple[str, ...]:
    """Return the keepers' addresses in what a user typed, where commas or spaces may part several."""
    return tuple(" ".join(typed).replace(",", " ").split())


def keeper_name(address: str) -> str:
    return address.partition(":")[0]


def keeper_key(address: str) -> bytes:
    """Return the X25519 public key in a keeper's NAME:KEY."""
    return bytes.fromhex(address.partition(":")[2])


def _are_distinct(addresses: tuple[str, ...]) -> bool:
    return len(addresses) == len(set(map(keeper_name, addresses))) == len(set(map(keeper_key, addresses)))


DISTINCT_KEEPERS = Rule(
    f"at most {MAX_KEEPERS} keepers, each with a name and key of its own",
    lambda addresses: len(addresses) <= MAX_KEEPERS and _are_distinct(addresses),
)


@dataclass(frozen=True)
class Mechanism:
    """The noise of a run, and the limits on participation under which that noise gives differential privacy.

    The run makes at most `versions` versions. A device's updates enter at most `max_participations` of them, which are
    at least `min_separation` apart. `noise_multiplier` is the deviation of each version's fresh noise, in units of the
    clipping norm. `theta` and `omega` are the decays and weights of the buffers that correlate the noise across
    versions, and are empty for independent noise.
    """

    noise_multiplier: Annotated[float, between(1e-9, MAX_NOISE_MULTIPLIER)]
    versions: Versions
    max_participations: Versions
    min_separation: Versions
    theta: tuple[Annotated[float, Rule("above 0 and at most 1", lambda decay: 0 < decay <= 1)], ...] = ()
    omega: tuple[Annotated[float, between(0, 1)], ...] = ()

    def __post_init__(self) -> None:
        if not len(self.theta) == len(self.omega) <= MAX_BUFFERS or math.fsum(self.omega) > 1:
            raise SchemaError(f"needs a theta for each of at most {MAX_BUFFERS} omega, which add up to at most 1")


@dataclass(frozen=True)
class Masking:
    """How updates are masked. The `keepers` unmask only a sum of `min_devices` to `max_devices` of them.

    With a `Mechanism`, `scale` is the integer that the clipping norm becomes. Without, it is the integer that a change
    of 1 at a weight of 1 becomes, unless a session has its own. An update's weight is then its examples if
    `by_examples`, or else 1.
    """

    keepers: Annotated[tuple[KeeperAddress, ...], DISTINCT_KEEPERS]
    min_devices: DevicesInSum
    max_devices: DevicesInSum
    scale: Annotated[int, between(1, MAX_SUM)]
    by_examples: bool = False

    def __post_init__(self) -> None:
        if not self.keepers or self.min_devices > self.max_devices:
            raise SchemaError("needs a keeper, and a min_devices of at most max_devices")


@dataclass(frozen=True)
class Terms:
    """What protects the updates of a run: differential privacy by a `mechanism`, `masking`, or both."""

    clip_norm: ClipNorm | None = None
    mechanism: Mechanism | None = None
    masking: Masking | None = None

    def __post_init__(self) -> None:
        if self.mechanism and self.clip_norm is None:
            raise SchemaError("has a mechanism but no clip_norm")
        # Far larger noise would have too few random bits to cover the lowest bits of the sum.
        if self.mechanism and self.masking and self.mechanism.noise_multiplier * self.masking.scale > MAX_SUM:
            raise SchemaError("has more noise than fits a masked sum")


@dataclass(frozen=True)
class Ticket:
    """The seeds of one update's masks, each sealed for one keeper, in the keepers' order.

    An enrolled device adds its `certificate`, in DER, and its `signature` of the seals.
    """

    seals: Annotated[tuple[Base64, ...], Rule(f"at most {MAX_KEEPERS} seals", lambda seals: len(seals) <= MAX_KEEPERS)]
    certificate: Base64 = ""
    signature: Base64 = ""
