"""The messages of I-EPOS, a decentralised algorithm by which devices coordinate, such as on when each will train.

Each device has several possible *plans*, which are vectors, and picks one. The aim is that the sum of all picks has a
low global cost. The coordinator arranges the devices in a tree. In each *wave*, a `Verdict` travels down the tree and
`Proposal`s travel back up.

The field `plan` of every message is not such a vector, but the name of the planning run. `docs/protocol.md` is the
specification.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from fedwatt_wire.messages import Name
from fedwatt_wire.schema import Amount, Count, PositiveAmount, PositiveCount, Rule, between, omit_if_default

MAX_PLAN_VALUES = 2000
MAX_FANOUT = 64  # children of one device in the tree
DAY_SLOTS = 48  # half hours
Slots = Annotated[tuple[Amount, ...], Rule(f"{DAY_SLOTS} values", lambda values: len(values) == DAY_SLOTS)]
# A sum of plans, followed by two more numbers: the sum of their local costs, and the sum of those costs' squares. It is
# little-endian float64 in Base64, which is exact and takes under 11 characters for each number.
Vector = Annotated[str, Rule("a vector", lambda text: len(text) <= 11 * (MAX_PLAN_VALUES + 2))]


@dataclass(frozen=True)
class Rollcall:
    """The coordinator asks which devices have a file of their own plans."""

    plan: Name


@dataclass(frozen=True)
class Enlist:
    """A device answers `Rollcall`: it takes part, and each of its plans has `size` values."""

    plan: Name
    size: Annotated[int, between(1, MAX_PLAN_VALUES)]


@dataclass(frozen=True)
class Goal:
    """The global cost: a function of the sum of all picks.

    `var` is the sum's variance. The others compare the sum with `signal`: by the residual sum of squares (`rss`) after
    both are normalised as `scaling` says, by the root mean square error (`rmse`), or by cross-correlation (`xcorr`).
    """

    cost: Literal["var", "rss", "rmse", "xcorr"] = "var"
    signal: tuple[float, ...] = ()
    scaling: Literal["std", "min-max", "unit-length"] = "std"


@dataclass(frozen=True)
class Day:
    """The goal when devices plan their training windows for one day, in half-hour slots.

    Each of the `agents` devices picks a window of `window_slots` slots. A slot in use should have at least `quorum`
    devices, enough for a round, and at most `cap`. For each slot, `taken` counts the devices that earlier planning has
    already put there, and `g_per_kwh` is the carbon intensity. `usual_g_per_h` is the CO2e of an hour's training on an
    average device, which is the unit of each device's own cost. `others` is the part of `taken` that trains for other
    tasks, and so counts towards the cap but not the quorum.

    `name` is a random identifier of this day's schedule. The first slot begins `starts_in_s` from now, which is
    negative if the day has already begun.
    """

    name: Name
    starts_in_s: float
    window_slots: Annotated[int, between(1, DAY_SLOTS)]
    cap: PositiveCount
    quorum: PositiveCount
    agents: PositiveCount
    taken: Slots
    g_per_kwh: Slots
    usual_g_per_h: PositiveAmount
    others: Slots | None = None


omit_if_default(Day, "others")


@dataclass(frozen=True)
class Place:
    """The coordinator gives a device its place in the tree, and the settings of the planning run.

    `agent` is the device's number, and `fanout` the most children that any device has. A neighbour that is silent for
    `patience_s` is left out. `is_priced` selects the "priced" variant of I-EPOS, in which the root adjusts the total
    that it hands down (see `docs/explanation/i-epos.md`). With a `day`, devices plan training windows; otherwise they
    pick among their own plans, for `goal`.

    A device gives up on a planning run that has not finished `lease_s` after this message arrived.
    """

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
    """A device acknowledges `Place`. It also answers `Ask` with this until its `Tally` is ready."""

    plan: Name


@dataclass(frozen=True)
class Ask:
    """The coordinator asks a device to finish as the root of its own subtree, and to send its `Tally`.

    It asks the tree's root first, and then any device that a tally leaves out or whose parent stays silent.
    """

    plan: Name


@dataclass(frozen=True)
class Tally:
    """The sum of the final picks of a subtree's `agents`. It leaves out the subtrees of the `missing` devices."""

    plan: Name
    total: Vector
    agents: PositiveCount
    missing: tuple[Name, ...]


@dataclass(frozen=True)
class Dismiss:
    """The coordinator ends the planning run."""

    plan: Name


@dataclass(frozen=True)
class Verdict:
    """A parent approves or rejects its child's last proposal, and asks for the next one.

    `total` is the sum of the picks of the whole tree. If that `is_best`, the cheapest so far, each device remembers
    its pick, and goes back to that pick on `returns_to_best`. After the verdict that `is_last`, picks are final.

    `wave` counts the waves that this parent has passed down, so that a child can tell a repeat or a gap. `iteration` is
    the root's count of I-EPOS iterations. The two can differ, as a new root's first wave only collects the sums.
    """

    plan: Name
    wave: PositiveCount
    iteration: Count
    is_approved: bool
    total: Vector
    agents: Count  # how many devices `total` covers; 0 if there is no total yet
    is_best: bool = False
    is_last: bool = False
    returns_to_best: bool = False


@dataclass(frozen=True)
class Proposal:
    """A child tells its parent the sum of its subtree's picks, as it is now and as it would be if approved.

    The sums cover `agents` devices. In the last wave, `missing` names the devices whose subtrees they leave out.
    """

    plan: Name
    wave: PositiveCount
    current: Vector
    proposed: Vector
    agents: PositiveCount
    missing: tuple[Name, ...] = ()


@dataclass(frozen=True)
class Alive:
    """A device tells a neighbour in the tree that it is still there."""

    plan: Name


PeerMessage = Verdict | Proposal | Alive
PlanningMessage = Rollcall | Enlist | Place | Placed | Ask | Tally | Dismiss | PeerMessage
