"""The messages between the coordinator and a mask keeper, which uses a device's topics.

    coordinator                     keeper
    Query               ->          downloads the request, and works on it
                        <-          Response
    downloads the reply

The coordinator repeats `Query` until it has the whole reply. Requests and replies are files, as they outgrow a message.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from fedwatt_wire.messages import Blob, Device, Name
from fedwatt_wire.privacy import MAX_DEVICES_IN_SUM, Terms, Ticket
from fedwatt_wire.schema import Amount, Count, Rule, Sha256, Text, between

DEFAULT_MIN_DEVICES = 3  # in a sum; of two devices, each could work out the other's update
MAX_TICKET_BYTES = 2500  # as JSON; a signed ticket for eight keepers takes about 1,700
MAX_REQUEST_BYTES = 2**25  # enough for the largest sum of such tickets
MAX_WORDS = 2**28  # in a masked update, which is 1 GiB


@dataclass(frozen=True)
class Entry:
    """One update of a set: its ticket, and what its device bound the seals to.

    `version` is the one that the device trained from, and `weights` the hash of that version's weights.
    """

    device: Name
    session: Name
    version: Count
    weights: Sha256
    ticket: Ticket


@dataclass(frozen=True)
class Request:
    """What the coordinator wants of a keeper, about the set of updates that is to make `version`.

    To "check" a set commits nothing, and the reply is a `Findings`. To "release" one commits it, and the reply is the
    sum of its masks, as `words` 32-bit words.
    """

    step: Literal["check", "release"]
    run: Name
    manifest: Sha256
    terms: Terms
    words: Annotated[int, between(1, MAX_WORDS)]
    version: Count
    entries: Annotated[
        tuple[Entry, ...], Rule(f"at most {MAX_DEVICES_IN_SUM:,} updates", lambda all: len(all) <= MAX_DEVICES_IN_SUM)
    ] = ()


@dataclass(frozen=True)
class Findings:
    """Why a keeper would not take some updates of a set, by session."""

    faults: dict[Name, Text] = field(default_factory=dict)


@dataclass(frozen=True)
class Query:
    """The coordinator has a `Request` for a keeper to download."""

    request: Blob


@dataclass(frozen=True)
class Response:
    """A keeper has a `reply` to download for the request with this hash, or else says why not in `refusal`.

    The other fields price its work, as those of a device's usage record do.
    """

    request: Sha256
    reply: Blob
    device: Device
    compute_s: Amount = 0.0
    cpu_s: Amount = 0.0
    refusal: Text = ""


KeeperMessage = Query | Response
