"""Which devices to list, and in what order. The command line imports this, so it needs no library."""

from dataclasses import dataclass

KINDS = ("training", "ready", "idle", "offline", "unseen", "revoked")  # of state; an unseen device never connected
SORTS = ("name", "contact", "expiry", "sessions", "energy", "co2e")


@dataclass(frozen=True)
class Query:
    """A device must match each field that is set, in any letter case.

    `state` is one of `KINDS`. `search` is part of its name or state, or of any text that it has stated.
    """

    state: str = ""
    dataset: str = ""
    tag: str = ""
    search: str = ""
    sort: str = "name"
    offset: int = 0
    limit: int | None = None
