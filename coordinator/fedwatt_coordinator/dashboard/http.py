"""The HTTP server that a run's dashboard and a service's share."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from urllib.parse import urlsplit

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fedwatt_common.logs import event
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker, is_loopback

log = logging.getLogger(__name__)

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8470
MAX_CONNECTIONS = 100
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def whole_number(request: Request, name: str) -> int:
    text = request.query_params.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 16 else 0


def endpoint(
    answer: Callable[[Request], Response], before: Callable[[Request], Awaitable[None]] | None = None
) -> Callable[[Request], Awaitable[Response]]:
    """Return an endpoint that awaits `before`, and runs `answer` on a thread. What cannot be read yet gives a 503."""

    async def answering(request: Request) -> Response:
        if before:
            await before(request)
        try:
            return await run_in_threadpool(answer, request)
        except FedwattError as error:
            return PlainTextResponse(str(error), 503, HEADERS | {"Refresh": "2"})

    return answering


def healthz(problem: str | None) -> Response:
    return JSONResponse({"ok": not problem, "problem": problem}, 503 if problem else 200, HEADERS)


def _for_loopback_only(app: ASGIApp) -> ASGIApp:
    """Refuse requests that are not addressed to loopback.

    A web site could otherwise point its own name at loopback (DNS rebinding), and read the pages through a browser.
    """

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = PlainTextResponse("open it as localhost or 127.0.0.1", 403, HEADERS)
        answer = app if is_loopback(Request(scope).url.hostname or "") else refusal
        await answer(scope, receive, send)

    return guarded


def _listen(address: str | None) -> socket.socket:
    """Open a listening socket on HOST:PORT, either part of which may be left out."""
    if address is None:  # a second run on this machine finds the default port taken, and takes a free one
        with contextlib.suppress(OSError):
            return socket.create_server((DEFAULT_HOST, DEFAULT_PORT))
        return socket.create_server((DEFAULT_HOST, 0))
    try:
        # Parse it as the authority of a URL, which also handles [IPv6]:PORT. Bare digits are a port.
        parts = urlsplit(f"//:{address}" if address.isdecimal() else f"//{address.removeprefix('http://')}")
        host, port = parts.hostname or DEFAULT_HOST, DEFAULT_PORT if parts.port is None else parts.port
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FedwattError(f"the dashboard cannot listen on {address!r} ({cause}); give a free HOST:PORT") from None


class _Server(uvicorn.Server):
    """Sleeps until `stopped` has a result. Uvicorn's own loop would wake ten times a second to look for a stop."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopped: Future[None] = Future()

    async def main_loop(self) -> None:
        await asyncio.wrap_future(self.stopped)


@contextlib.contextmanager
def running(app: ASGIApp, address: str | None) -> Iterator[Callable[[], None]]:
    """Serve `app` from a thread, on HOST:PORT or else on loopback. Yield a function that logs the URL."""
    with _listen(address) as listener:
        host, port = listener.getsockname()[:2]
        url = f"{Broker('http', host, port)}/"  # `Broker` puts brackets around an IPv6 address
        open_to = "" if is_loopback(host) else ", open to anyone who can reach that address"
        config = uvicorn.Config(
            _for_loopback_only(app) if is_loopback(host) else app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=2,
        )
        server = _Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], name="dashboard", daemon=True)
        thread.start()
        try:
            yield lambda: log.info("the dashboard is at %s%s", url, open_to, extra=event("dashboard", url=url))
        finally:
            server.stopped.set_result(None)
            thread.join(5)
