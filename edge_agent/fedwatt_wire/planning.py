"""The messages of I-EPOS. `docs/protocol.md` is the specification."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fedwatt_wire.messages import Name
from fedwatt_wire.schema import Amount, Count, PositiveAmount, PositiveCount, Rule, between

MAX_PLAN_VALUES = 2000
MAX_FANOUT = 64
DAY_SLOTS = 48
Slots = Annotated[tuple[Amount, ...], Rule(f"{DAY_SLOTS} values", lambda values: len(values) == DAY_SLOTS)]
# Little-endian float64 in Base64: exact, and half as long as digits.
Vector = Annotated[str, Rule("a vector", lambda text: len(text) <= 11 * (MAX_PLAN_VALUES + 2))]


@dataclass(frozen=True)
class Rollcall:
    """The coordinator asks who has plans of their own."""

    plan: Name


@dataclass(frozen=True)
class Enlist:
    plan: Name
    size: Annotated[int, between(1, MAX_PLAN_VALUES)]


@dataclass(frozen=True)
class Goal:
    cost: Literal["var", "rss", "rmse", "xcorr"] = "var"
    signal: tuple[float, ...] = ()
    scaling: Literal["std", "min-max", "unit-length"] = "std"


@dataclass(frozen=True)
class Day:
    """The goal of a training schedule. `taken` has the devices that were planned for each slot before."""

    name: Name
    starts_in_s: float
    window_slots: Annotated[int, between(1, DAY_SLOTS)]
    cap: PositiveCount
    quorum: PositiveCount
    agents: PositiveCount
    taken: Slots
    g_per_kwh: Slots
    usual_g_per_h: PositiveAmount


@dataclass(frozen=True)
class Place:
    """A device's place in the tree. A neighbour that says nothing for `patience_s` is left behind."""

    plan: Name
    agent: Count
    parent: Name | None
    children: tuple[Name, ...]
    fanout: Annotated[int, between(1, MAX_FANOUT)]
    iterations: Annotated[int, between(1, 100_000)]
    seed: Count
    is_priced: bool
    patience_s: Annotated[float, between(0.1, 3600)]
    lease_s: PositiveAmount
    goal: Goal = Goal()
    day: Day | None = None


@dataclass(frozen=True)
class Placed:
    """The answer to `Place`, and to `Ask` while there is no tally yet."""

    plan: Name


@dataclass(frozen=True)
class Ask:
    """The device is to finish as the root of its holon, and send its tally."""

    plan: Name


@dataclass(frozen=True)
class Tally:
    """The sum of the final picks of `agents`: the subtree, less the subtrees of the `missing`."""

    plan: Name
    total: Vector
    agents: PositiveCount
    missing: tuple[Name, ...]


@dataclass(frozen=True)
class Dismiss:
    plan: Name


@dataclass(frozen=True)
class Verdict:
    """From a parent: it judges the answer to the wave before, and asks for the next. The last asks for a tally."""

    plan: Name
    wave: PositiveCount
    iteration: Count
    is_approved: bool
    total: Vector
    agents: Count  # in the total, or 0 if there is none yet
    is_best: bool = False
    is_last: bool = False
    returns_to_best: bool = False


@dataclass(frozen=True)
class Proposal:
    """From a child: its subtree's sum as it is, and as it could be."""

    plan: Name
    wave: PositiveCount
    current: Vector
    proposed: Vector
    agents: PositiveCount
    missing: tuple[Name, ...] = ()


@dataclass(frozen=True)
class Alive:
    plan: Name


PeerMessage = Verdict | Proposal | Alive
PlanningMessage = Rollcall | Enlist | Place | Placed | Ask | Tally | Dismiss | PeerMessage
