"""The gateway's view of the fleet's register, and the one way in which it changes that.

Each save rewrites the register and makes the broker reload. So the requests that arrive during one save are decided and
saved together in the next. They are decided under the folder's lock, so no link admits more than it should.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.links import Browsers, Refusal
from fedwatt_coordinator.fleet.register import Member
from fedwatt_coordinator.fleet.supervisor import await_broker
from fedwatt_coordinator.gateway.stamps import stamp_of
from fedwatt_wire import FedwattError
from fedwatt_wire.rate_limited_log import RateLimitedLog

log = logging.getLogger(__name__)

Attempt = tuple[str, str]  # a code and a password


@dataclass
class _Batch:
    """The requests for one save. `saved` then has the outcome of each join, or None if the save failed."""

    joins: list[Attempt] = field(default_factory=list)
    leavers: set[str] = field(default_factory=set)
    saved: "asyncio.Future[dict[Attempt, Member | Refusal] | None]" = field(default_factory=asyncio.Future)


def unavailable() -> Refusal:
    return Refusal("unavailable", "The server has a fault. Try again later.")


class Directory:
    """Reads the register when it has changed, and saves changes from a thread, as that waits for locks and the disk."""

    def __init__(self, folder: FleetFolder) -> None:
        self._folder, self._warn = folder, RateLimitedLog(log).warn
        self._stamp, self._browsers = self._read()
        self._has_requests, self._batch = asyncio.Event(), _Batch()

    def browsers(self) -> Browsers:
        """Return the links and the browsers as they are on disk now. Raise `Refusal` if they cannot be read."""
        if stamp_of(self._folder.register_file) != self._stamp:
            try:
                self._stamp, self._browsers = self._read()
            except (FedwattError, OSError) as error:
                self._warn("read", f"browsers cannot join or log in for now: {error}")
                raise unavailable() from None
        return self._browsers

    async def join(self, code: str, password: str) -> Member:
        """Admit a browser, and return its member once the broker has its access rules. Raise `Refusal` otherwise."""
        self._batch.joins.append((code, password))
        outcome = (await self._saved())[code, password]
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    async def leave(self, member: Member) -> None:
        """Revoke a browser at its own wish."""
        self._batch.leavers.add(member.user)
        await self._saved()

    async def keep_saving(self) -> None:
        """Save one batch after another, until cancelled."""
        while await self._has_requests.wait():
            self._has_requests.clear()
            batch, self._batch = self._batch, _Batch()
            try:
                batch.saved.set_result(await asyncio.to_thread(self._save, batch))
            except (FedwattError, OSError) as error:
                self._warn("save", f"browsers cannot join or leave for now: {error}")
                batch.saved.set_result(None)

    async def _saved(self) -> dict[Attempt, Member | Refusal]:
        self._has_requests.set()
        outcomes = await asyncio.shield(self._batch.saved)
        if outcomes is None:
            raise unavailable()
        return outcomes

    def _read(self) -> tuple[object, Browsers]:
        return stamp_of(self._folder.register_file), Browsers(self._folder.register())

    def _save(self, batch: _Batch) -> dict[Attempt, Member | Refusal]:
        outcomes: dict[Attempt, Member | Refusal] = {}
        with self._folder.changing() as change:
            browsers, members_before = Browsers(change.register), len(change.register.members)
            for attempt in batch.joins:
                try:
                    outcomes[attempt] = browsers.admit(*attempt, time.time())
                except Refusal as refusal:
                    outcomes[attempt] = refusal
            change.register = browsers.register.revoking(batch.leavers) if batch.leavers else browsers.register
        for position, member in enumerate(change.register.members):
            if position >= members_before:
                log.info("%s joined by a link", member.name)
            if member.user in batch.leavers:
                log.info("%s left the fleet", member.name)
        with suppress(FedwattError):  # the decisions stand, and whoever runs the broker reports its faults
            await_broker(self._folder)
        return outcomes
