"""Passes the aggregators' messages to the tasks that they concern."""

from collections.abc import Collection, Sequence

from fedwatt_wire.aggregators import Fetch, Report, Status
from fedwatt_wire.envelope import Message
from fedwatt_wire.inbox import Connected
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Bye, Chunk, Want

PAUSE_PER_SESSION_S, MAX_PAUSE_S = 0.004, 0.2
# After this many messages at once, more may be waiting: by default, Mosquitto sends only 20 before it is answered.
FULL_BATCH = 20


class AggregatorRoutes:
    """Knows which file each task is fetching, as a chunk does not name its run."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._fetching: dict[str, tuple[str, str]] = {}  # the aggregator and the hash, by run; a task fetches one file

    def note(self, run: str, address: str, fetch: Fetch) -> None:
        self._fetching[run] = address, fetch.want.sha256

    def forget(self, run: str) -> None:
        self._fetching.pop(run, None)

    def pace(self, events: Sequence[Connected | Received], sessions: int) -> None:
        """After these events, let further messages gather for a time that grows with the number of open `sessions`.

        With aggregators the coordinator has only short messages to handle, and most of its CPU time would go to waking
        up and committing for each. There is no pause while it has a backlog, or transfers a file itself.
        """
        has_transfer = any(isinstance(getattr(event, "message", None), Chunk | Fetch | Want) for event in events)
        if 0 < len(events) < FULL_BATCH and not has_transfer:
            self._link.pause_reading(min(sessions * PAUSE_PER_SESSION_S, MAX_PAUSE_S))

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
