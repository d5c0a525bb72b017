"""Runs the gateway in a thread, for as long as the fleet has a page and no other process serves it."""

import asyncio
import logging
import math
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from fedwatt_common.logs import event
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.links import Refusal
from fedwatt_coordinator.fleet.page import LOOPBACK, Page
from fedwatt_coordinator.fleet.register import Member
from fedwatt_coordinator.gateway import state, vendor
from fedwatt_coordinator.gateway.api import Api, Samples
from fedwatt_coordinator.gateway.bridge import MAX_MESSAGE_BYTES, Bridge
from fedwatt_coordinator.gateway.certificate import ServerTls
from fedwatt_coordinator.gateway.directory import Directory
from fedwatt_coordinator.gateway.listener import Listener
from fedwatt_coordinator.gateway.site import PROGRESS_WITHIN_S, Site
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.enrollment.code import x509_name
from fedwatt_wire.files import is_locked, lock_folder
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.topics import Topics

log = logging.getLogger(__name__)

POLL_S = 0.1  # how soon a running gateway notices a revocation, other settings or a renewed certificate
STANDBY_S = 0.5  # how soon one that is not running notices a new page, a free port, or that the other has gone
PING_EVERY_S = 25.0  # proxies close WebSockets that are quiet for a minute
# A proxy keeps idle connections for up to two minutes, and a request fails if we close one just as it is used again.
KEEP_ALIVE_S, PROXY_KEEP_ALIVE_S = 20, 130
MAX_UNSENT_BYTES = 2**14


class Gateway:
    """Serves a fleet's page, its API and its WebSocket.

    Both `fedwatt broker` and a coordinator run one. The first to start serves, and the other takes over when it ends.

    Args:
        folder: The fleet. Nothing listens until its register has a page.
        broker: By default the fleet's Mosquitto on this machine. A URL names another broker that takes the fleet's
            certificates; any password in it is not used. A `Broker` is used as it is, with its credentials.
        samples: A function from a device's name to the .npz file that the page offers it, or to None.
    """

    def __init__(self, folder: FleetFolder, broker: str | Broker | None = None, samples: Samples | None = None) -> None:
        self._folder, self._broker, self._samples = folder, broker, samples
        self._stopping, self._warn = threading.Event(), RateLimitedLog(log).warn
        self._first_try: Future[None] = Future()  # of serving, if anyone waits for that

    @contextmanager
    def running(self, *, must_serve: bool = False) -> Iterator[None]:
        """Serve for the length of a `with` block.

        A fault such as a taken port is logged and tried again, so that it does not stop the fleet's other devices. With
        `must_serve`, the block is entered only once the page is served, and such a fault at the start is raised.
        """
        self._first_try = Future()
        if not must_serve:
            self._first_try.set_result(None)
        thread = threading.Thread(target=self._keep_serving, name="gateway", daemon=True)
        thread.start()
        try:
            self._first_try.result()
            yield
        finally:
            self._stopping.set()
            thread.join(10)

    def _keep_serving(self) -> None:
        while not self._stopping.is_set():
            try:
                if self._page() and not is_locked(self._folder.gateway_folder):
                    self._take_over()
                elif not self._first_try.done():
                    raise FedwattError(f"{self._folder.path}: it has no page, or another process serves that")
            except Exception as error:  # whatever it is, this thread must live to try again
                self._report(error)
            self._stopping.wait(STANDBY_S)

    def _page(self) -> Page | None:
        """Return the page's settings, or None if there are none or the register is unreadable, which others report."""
        try:
            return self._folder.register().page
        except (FedwattError, OSError):
            return None

    def _take_over(self) -> None:
        """Hold the gateway's lock, and serve each setting of the page in turn.

        A fault ends that, as the fleet's other gateway may not have it: only one of them may be allowed port 443.
        """
        self._folder.gateway_folder.mkdir(mode=0o700, exist_ok=True)
        if os.geteuid() == 0:
            owner = self._folder.path.stat()
            os.chown(self._folder.gateway_folder, owner.st_uid, owner.st_gid)
        try:
            lock = lock_folder(self._folder.gateway_folder, "taken")
        except FedwattError:
            return
        with lock:
            state.clear(self._folder)
            while not self._stopping.is_set() and (page := self._page()):
                try:
                    asyncio.run(self._serve(page))
                except (FedwattError, OSError) as error:
                    self._report(error, page)
                    self._stopping.wait(STANDBY_S)  # with the lock, so that a waiting command reads the message
                    return

    def _report(self, error: Exception, page: Page | None = None) -> None:
        if page:
            state.save(self._folder, page, str(error))
        if not self._first_try.done():
            self._stopping.set()
            self._first_try.set_exception(error)
        else:
            self._warn("failure", f"the page for browsers does not work for now: {error}")

    async def _serve(self, page: Page) -> None:
        """Serve until told to stop, or until the page's settings change."""
        if str(self._broker).strip().lower().startswith("wss:"):
            raise FedwattError("the page cannot pass browsers on to a wss:// broker; give --broker an mqtts:// address")
        tls, directory = ServerTls(page) if page.certificate else None, Directory(self._folder)
        with Listener(*page.address) as listener:
            bridge = Bridge(directory, Topics(self._folder.register().name), self._broker_for, listener.max_members)
            site = Site(page, listener, Api(self._folder, directory, self._samples), bridge)
            self._find_vendor_files(site, page)
            if self._stopping.is_set():
                return
            server = uvicorn.Server(_configuration(site, tls))
            serving, saving = (
                asyncio.create_task(server.serve([listener])),
                asyncio.create_task(directory.keep_saving()),
            )
            try:
                self._announce(page)
                while not (self._stopping.is_set() or serving.done() or saving.done()):
                    await asyncio.sleep(POLL_S)
                    listener.abort_overdue(time.monotonic())
                    if site.vendor_folder is None:
                        self._find_vendor_files(site, page)
                    if tls:
                        tls.refresh()
                    with suppress(Refusal):  # the register cannot be read, and the directory has said so
                        bridge.drop_revoked(browsers := directory.browsers())
                        if browsers.register.page != page:
                            break
            finally:
                server.should_exit = True
                await asyncio.wait([serving], timeout=1)  # lets the last messages out
                listener.abort_overdue(math.inf)
                await serving
            if saving.done():
                saving.result()  # raises what ended it

    def _find_vendor_files(self, site: Site, page: Page) -> None:
        """Give the site its third-party files, or report that they are missing. They may be installed at any time."""
        try:
            site.vendor_folder = vendor.require()
        except FedwattError as error:
            self._report(error, page)
        else:
            state.save(self._folder, page)

    def _announce(self, page: Page) -> None:
        host, port = page.address
        local = Broker("https" if page.certificate else "http", host or "0.0.0.0", port)  # only to format the URL
        log.info("the page for browsers is at %s, served on %s", page.url, local, extra=event("page", url=page.url))
        if not self._first_try.done():
            self._first_try.set_result(None)

    def _broker_for(self, member: Member) -> Broker:
        if isinstance(self._broker, Broker):
            return self._broker
        url = self._broker or self._folder.register().url(host=LOOPBACK)
        broker = self._folder.authority().log_in(x509_name(member.user), url)
        return Broker(broker.scheme, broker.host, broker.port, tls=broker.tls)  # without the coordinator's password


class _Http(H11Protocol):
    """Counts a response as sent only once little of it is left in this process.

    By default asyncio holds up to 512 KiB for TLS, and drops what is left 30 s after the connection is closed as idle.
    A slow phone would lose the end of every large file.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(MAX_UNSENT_BYTES)


def _configuration(site: Site, tls: ServerTls | None) -> uvicorn.Config:
    return uvicorn.Config(
        site,
        interface="asgi3",
        lifespan="off",
        http=_Http,
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,  # weights do not compress
        ws_ping_interval=PING_EVERY_S,
        ws_ping_timeout=PROGRESS_WITHIN_S,
        ssl_context_factory=(lambda *_: tls.context) if tls else None,
        proxy_headers=False,
        server_header=False,
        log_config=None,
        log_level="error",
        timeout_keep_alive=KEEP_ALIVE_S if tls else PROXY_KEEP_ALIVE_S,
        timeout_graceful_shutdown=5,
    )
