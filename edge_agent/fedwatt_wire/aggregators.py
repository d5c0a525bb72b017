"""The messages between a coordinator and its aggregators. No device sends or hears them.

    coordinator                     aggregator
    Muster (to all)     ->
                        <-          Status, and again every 2 s
    Orders              ->          serves the sessions' downloads, takes their uploads, and works on jobs
                        <-          Report

Either side, and any two aggregators, pass files with `Fetch` and `Chunk`. `docs/protocol.md` is the specification.
"""

from dataclasses import dataclass, field, fields
from typing import Annotated

from fedwatt_wire.messages import MAX_BLOB_BYTES, Blob, Device, Encoding, Name, Want
from fedwatt_wire.schema import Amount, Count, Rule, Text, between, omit_if_default
from fedwatt_wire.topics import is_aggregator

REPEAT_EVERY_S = 2.0  # how often each side repeats its state
# The most entries in one message, and the most numbers in `Orders.kept`. They keep it within the largest payload.
MAX_ENTRIES, MAX_KEPT = 100, 5000

Address = Annotated[str, Rule("an aggregator's address", is_aggregator)]
Norm = Annotated[float, Rule("0 or more", lambda norm: norm >= 0)]


@dataclass(frozen=True)
class Muster:
    """A coordinator asks all aggregators for their `Status`."""


@dataclass(frozen=True)
class Status:
    """An aggregator is alive. It has these open `sessions` by run, and takes up to `capacity` in all.

    `machine` prices its work, and is None if the coordinator has started it on its own machine. `fault` says why the
    capacity is lower than usual. `waiting` has the runs whose latest orders say that they wait for room.
    """

    capacity: Count
    sessions: dict[Name, Count] = field(default_factory=dict)
    machine: Device | None = None
    fault: Text = ""
    waiting: tuple[Name, ...] = ()


@dataclass(frozen=True)
class Layout:
    """How a run's updates are laid out: the manifest without its `local` tensors, as `upload` encodes it, or masked."""

    manifest: Blob
    upload: Encoding = "none"
    local: tuple[Count, ...] = ()
    is_masked: bool = False


@dataclass(frozen=True)
class Order:
    """Serve a session: let `device` download the bundle and `weights`, and fetch its `delta` once that is given.

    A session gets a new `number` each time that it is placed on an aggregator.
    """

    number: Count
    session: Name
    device: Name
    weights: Blob
    delta: Blob | None = None


@dataclass(frozen=True)
class Addend:
    """A partial sum that an aggregator holds."""

    holder: Address
    answer: Blob


@dataclass(frozen=True)
class Job:
    """Sum those updates of the `request` that are held here, of which there must be `updates`.

    The answer is a partial sum, unless the job `is_total`. It then also takes in the `addends` of the other holders.
    """

    number: Count
    request: Blob
    updates: Count
    is_total: bool = False
    addends: tuple[Addend, ...] = ()


@dataclass(frozen=True)
class Orders:
    """What one run wants of an aggregator. The aggregator drops every session, update and answer that is not `kept`.

    `instance` names this serving of the run, and `sequence` rises with each message, so that a late one is ignored.
    Files are to be fetched from the aggregator `relay` if there is one. After `is_last`, the run needs nothing more.
    A run `is_waiting` if it finds no room anywhere, and has less than an equal share of this aggregator's capacity.
    """

    run: Name
    instance: Name
    sequence: Count
    layout: Layout
    kept: tuple[int, ...] = ()
    sessions: tuple[Order, ...] = ()
    jobs: tuple[Job, ...] = ()
    relay: Address | None = None
    is_waiting: bool = False
    is_last: bool = False


@dataclass(frozen=True)
class Progress:
    """The aggregator serves the session with this `number`, and has seen this much of it. It last moved `quiet_s` ago.

    `offered_after_s` is the time from the last chunk downloaded to the order for the delta. Once the delta is whole, it
    either `is_held`, with its `norms` unless it is masked, or there is a `rejection`.
    """

    number: Count
    download_s: Amount = 0.0
    download_bytes: Count = 0
    upload_s: Amount = 0.0
    upload_bytes: Count = 0
    has_weights: bool = False
    quiet_s: Amount = 0.0
    offered_after_s: Amount = 0.0
    is_held: bool = False
    norms: tuple[Norm, Norm, Norm] | None = None
    rejection: Text = ""


# Each field that is read costs the coordinator CPU time.
omit_if_default(Progress, *(each.name for each in fields(Progress)))


@dataclass(frozen=True)
class Result:
    """The job with this `number` has an `answer` to download, or else has failed with a `fault`.

    `culprit` is set if another aggregator's partial sum was the cause.
    """

    number: Count
    answer: Blob | None = None
    fault: Text = ""
    culprit: Address | None = None


@dataclass(frozen=True)
class Work:
    """What an aggregator has spent on a run, since the start that it calls `start`.

    The bytes leave out its transfers with devices, which are part of their sessions. Of those with other aggregators,
    only the receiver counts them.
    """

    start: Name
    cpu_s: Amount = 0.0
    download_bytes: Count = 0
    upload_bytes: Count = 0


@dataclass(frozen=True)
class Report:
    """An aggregator's news for one run. It has nothing under the `unknown` numbers, and will not serve them."""

    run: Name
    instance: Name
    work: Work
    sessions: tuple[Progress, ...] = ()
    results: tuple[Result, ...] = ()
    unknown: tuple[Count, ...] = ()
    is_last: bool = False


@dataclass(frozen=True)
class Fetch:
    """A `Want` for a file of a run. It gives the file's size, so that a relay can fetch a file that it lacks."""

    run: Name
    want: Want
    size_bytes: Annotated[int, between(0, MAX_BLOB_BYTES)]


AggregatorMessage = Muster | Status | Orders | Report | Fetch
