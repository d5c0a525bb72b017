"""Passes the aggregators' messages to the tasks that they concern."""

from collections.abc import Collection

from fedwatt_wire.aggregators import Fetch, Report, Status
from fedwatt_wire.envelope import Message
from fedwatt_wire.link import Link
from fedwatt_wire.messages import Bye, Chunk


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
