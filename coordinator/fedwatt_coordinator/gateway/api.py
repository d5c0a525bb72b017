"""The gateway's API: a browser previews a link, joins, fetches the demo's sample, and leaves.

Each request is counted against the member or the link that it proves, and only otherwise against its address. So wrong
codes never use up the allowance of a phone that shares the address.
"""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.links import PASSWORD, Refusal
from fedwatt_coordinator.fleet.register import IssuedLink, Member
from fedwatt_coordinator.fleet.serving import read_serving
from fedwatt_coordinator.gateway.directory import Directory
from fedwatt_coordinator.gateway.rates import Rates
from fedwatt_wire.broker import is_loopback
from fedwatt_wire.schema import SchemaError, from_json, to_json

MAX_BODY_BYTES, BODY_WITHIN_S = 4096, 10.0
REQUESTS_PER_S, REQUEST_BURST = 10, 100
BUSY_PAUSE_S = 1.0  # a request over the limit waits for its refusal, which slows a client that repeats at once
# There are no cookies, so a site that embeds the library may call the API from its own origin.
HEADERS = {"Cache-Control": "no-store", "Access-Control-Allow-Origin": "*"}
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": "Content-Type",
    "Access-Control-Max-Age": "86400",
}
_STATUS = {
    "malformed": 400,
    "unknown": 403,
    "no_sample": 404,
    **dict.fromkeys(("used", "expired", "revoked", "full"), 410),
    "busy": 429,
    "unavailable": 503,
}

Samples = Callable[[str], Path | None]


@dataclass(frozen=True, repr=False)
class _Credentials:
    """A request's body: a code, a code with the password to join by, or a member's user name and password."""

    code: str | None = None
    user: str | None = None
    password: str | None = None


def _malformed(cause: str) -> Refusal:
    return Refusal("malformed", f"The server could not read the request: {cause}.")


async def _read(request: Request) -> _Credentials:
    body = b""
    try:
        with anyio.fail_after(BODY_WITHIN_S):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise _malformed(f"it has over {MAX_BODY_BYTES:,} bytes")
        return from_json(body, _Credentials)
    except (TimeoutError, ClientDisconnect):
        raise _malformed("it did not arrive in time") from None
    except SchemaError:  # its text could quote a secret
        raise _malformed("it must be a JSON object of strings") from None


def _address(request: Request) -> str:
    """Return the sender's address. A proxy on this machine is trusted to add it at the end of X-Forwarded-For."""
    peer = request.client.host if request.client else ""
    forwarded = request.headers.getlist("X-Forwarded-For")
    return forwarded[-1].rpartition(",")[2].strip()[:64] if forwarded and is_loopback(peer) else peer


class Api:
    """Answers requests under api/. `samples` returns the data file for a device's name, if it has one."""

    def __init__(self, folder: FleetFolder, directory: Directory, samples: Samples | None) -> None:
        self._folder, self._directory, self._samples = folder, directory, samples
        self._rates = Rates(REQUESTS_PER_S, REQUEST_BURST)
        self.actions = {"preview": self._preview, "join": self._join, "leave": self._leave, "sample": self._sample}

    async def answer(self, action: str, request: Request) -> Response:
        """Return the response to a request for one of `actions`."""
        if request.method != "POST":
            status = 204 if request.method == "OPTIONS" else 405
            return Response(status_code=status, headers=HEADERS | _PREFLIGHT | {"Allow": "POST, OPTIONS"})
        try:
            return await self.actions[action](*await self._identify(request))
        except Refusal as refusal:
            body = {"reason": refusal.reason, "message": refusal.message}
            return JSONResponse(body, _STATUS[refusal.reason], HEADERS)

    async def _identify(self, request: Request) -> tuple[Member | IssuedLink, _Credentials]:
        """Return the member or the usable link that a request proves, and its credentials, or raise `Refusal`."""
        try:
            given, browsers = await _read(request), self._directory.browsers()
            if given.code is not None:
                proven = browsers.look_up(given.code, given.password, time.time())
            elif given.user is not None and given.password is not None:
                proven = browsers.log_in(given.user, given.password)
            else:
                raise _malformed("it needs a code, or a user and a password")
        except Refusal:
            await self._count(_address(request))
            raise
        if isinstance(proven, Member):
            await self._count(proven)
        else:
            await self._count((proven, _address(request)), shares=max(1, proven.places // REQUESTS_PER_S))
        return proven, given

    async def _count(self, sender: object, shares: int = 1) -> None:
        if not self._rates.allows(sender, shares):
            await asyncio.sleep(BUSY_PAUSE_S)
            raise Refusal("busy", "The server has had too many requests from here. Try again in a moment.")

    async def _preview(self, proven: Member | IssuedLink, _given: _Credentials) -> Response:
        browsers = self._directory.browsers()
        register, link = browsers.register, browsers.link_of(proven)
        tasks = read_serving(self._folder.path, link.dataset, link.tags)
        is_invitation = isinstance(proven, IssuedLink) and proven.devices is not None
        preview = {
            "operator": register.page.asker if register.page else "",
            "fleet": register.name,
            "name": None if is_invitation else proven.name,
            "has_sample": self._samples is not None and (is_invitation or self._samples(proven.name) is not None),
            "task": tasks[0] if tasks else None,
            "tasks": tasks,
        }
        return Response(to_json(preview), headers=HEADERS, media_type="application/json")

    async def _join(self, _proven: Member | IssuedLink, given: _Credentials) -> Response:
        if given.code is None or not PASSWORD.fullmatch(given.password or ""):
            raise _malformed("it needs a code, and a random password of 22 to 256 ASCII characters without spaces")
        member = await self._directory.join(given.code, str(given.password))
        browsers = self._directory.browsers()
        link, fleet = browsers.link_of(member), browsers.register.name
        joined = {"name": member.name, "fleet": fleet, "user": member.user, "dataset": link.dataset, "tags": link.tags}
        return JSONResponse(joined, headers=HEADERS)

    async def _leave(self, proven: Member | IssuedLink, _given: _Credentials) -> Response:
        await self._directory.leave(_member(proven))
        return JSONResponse({}, headers=HEADERS)

    async def _sample(self, proven: Member | IssuedLink, _given: _Credentials) -> Response:
        name = _member(proven).name
        path = self._samples(name) if self._samples else None
        if path is None or not path.is_file():
            raise Refusal("no_sample", "This fleet has no sample data for this device.")
        return FileResponse(path, headers=HEADERS, media_type="application/octet-stream")


def _member(proven: Member | IssuedLink) -> Member:
    if not isinstance(proven, Member):
        raise _malformed("it needs a user and a password")
    return proven
