"""Passes the aggregators' messages to the tasks that they concern, and paces a dispatcher that has aggregators."""

import math
from collections.abc import Collection, Sequence

from fedwatt_wire.aggregators import Fetch, Report, Status
from fedwatt_wire.envelope import Message
from fedwatt_wire.inbox import Connected
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Bye, Chunk, Want

PAUSE_PER_SESSION_S, PAUSE_SHARE_OF_AGE, MAX_PAUSE_S = 0.004, 0.1, 0.2
# After this many messages at once, more may be waiting: by default, Mosquitto sends only 20 before it is answered.
FULL_BATCH = 20


class Pacer:
    """Says for how long messages are left to gather after each batch.

    With aggregators the coordinator has only short messages to handle, and most of its CPU time would go to waking up
    and committing for each. The pause grows with the number of open sessions, or with the age of the newest, so it is
    small beside the time that they take. There is none while the coordinator has a backlog, or transfers a file itself.
    """

    def __init__(self) -> None:
        self._batch_s, self._newest_s = -math.inf, 0.0

    def note_session(self, now_s: float) -> None:
        self._newest_s = now_s

    def note_batch(self, events: Sequence[Connected | Received], now_s: float) -> None:
        has_transfer = any(isinstance(getattr(event, "message", None), Chunk | Fetch | Want) for event in events)
        if events:
            self._batch_s = now_s if len(events) < FULL_BATCH and not has_transfer else -math.inf

    def pause_s(self, sessions: int, now_s: float) -> float:
        """Return what is left of the pause, now that so many `sessions` are open. It ends with the last of them."""
        age_s = self._batch_s - self._newest_s if sessions else 0.0
        pause_s = min(max(sessions * PAUSE_PER_SESSION_S, age_s * PAUSE_SHARE_OF_AGE), MAX_PAUSE_S)
        return max(self._batch_s + pause_s - now_s, 0.0)


class AggregatorRoutes:
    """Knows which file each task is fetching, as a chunk does not name its run."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._fetching: dict[str, tuple[str, str]] = {}  # the aggregator and the hash, by run; a task fetches one file

    def note(self, run: str, address: str, fetch: Fetch) -> None:
        self._fetching[run] = address, fetch.want.sha256

    def forget(self, run: str) -> None:
        self._fetching.pop(run, None)

    def runs_for(self, address: str, message: Message, runs: Collection[str]) -> Collection[str]:
        """Return those of the `runs` that are to get a message from the aggregator at `address`."""
        match message:
            case Status():
                self._link.follow(address)
                return runs
            case Bye():
                self._link.unfollow(address)
                return runs
            case Report() | Fetch() if message.run in runs:
                return [message.run]
            case Chunk():
                return [run for run, file in self._fetching.items() if file == (address, message.sha256)]
        return ()
