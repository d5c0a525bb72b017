"""The gateway's web application. It has the page, the page's files, the API and the WebSocket, and nothing else."""

import asyncio
import re
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from fedwatt_coordinator.fleet.page import Page
from fedwatt_coordinator.gateway import vendor
from fedwatt_coordinator.gateway.api import Api
from fedwatt_coordinator.gateway.assets import CONTENT_SECURITY_POLICY, MEDIA_TYPES, VENDOR_URL, Assets, web_folder
from fedwatt_coordinator.gateway.bridge import Bridge
from fedwatt_coordinator.gateway.listener import Listener

PROGRESS_WITHIN_S = 150.0  # from a request to its response, between two pieces of that, and until the next request
REFRESH_EVERY_S = 1.0
# A worker takes its policies from its own script's headers, so every file has them. The two on origins allow threads.
_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Vary": "Accept-Encoding",
    "Cache-Control": "no-cache",
}
# A site that embeds the library may load the runtime from here.
_FILE_HEADERS = _HEADERS | {"Cache-Control": "public, max-age=31536000, immutable", "Access-Control-Allow-Origin": "*"}
_GZIP = {"Content-Encoding": "gzip"}
_VENDOR_FILES = {VENDOR_URL + name: name for name in vendor.FILES}


def _takes_gzip(request: Request) -> bool:
    offers = request.headers.get("Accept-Encoding", "").lower().replace(" ", "").split(",")
    return any(re.fullmatch(r"gzip(;q=(1[.0]*|0\.0*[1-9]\d*))?", offer) for offer in offers)


class Site:
    """An ASGI application. Without the third-party files, it still serves the API and the WebSocket."""

    def __init__(self, page: Page, listener: Listener, api: Api, bridge: Bridge) -> None:
        self._prefix, self._listener, self._api, self._bridge = urlsplit(page.url).path, listener, api, bridge
        self._assets, self._refreshed_s = Assets(web_folder()), time.monotonic()
        self.vendor_folder: Path | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = self._listener.connection_of(scope)
        # A proxy may or may not have taken the public address's path off.
        urls = [scope["path"].removeprefix(prefix) for prefix in (self._prefix, "/")]
        if scope["type"] == "websocket":
            socket = WebSocket(scope, receive, send)
            with suppress(WebSocketDisconnect):
                await (self._bridge.serve(socket, connection) if connection and "mqtt" in urls else socket.close())
            return

        async def send_in_time(message: Message) -> None:
            if connection:
                connection.allow(PROGRESS_WITHIN_S)
            await send(message)
            if message.get("more_body") and not self._listener.connection_of(scope):
                raise ClientDisconnect  # or the rest of a large file would be read for nobody

        if connection:
            connection.allow(PROGRESS_WITHIN_S)
        request = Request(scope, receive)
        response = await self._answer(urls[0], request) or await self._answer(urls[1], request)
        with suppress(ClientDisconnect):
            await (response or PlainTextResponse("Not found", 404, _HEADERS))(scope, receive, send_in_time)

    async def _answer(self, url: str, request: Request) -> Response | None:
        """Return the response for a URL that is relative to the page, or None if there is nothing at it."""
        folder, _, action = url.partition("/")
        if folder == "api" and action in self._api.actions:
            return await self._api.answer(action, request)
        if url not in self._assets.by_url and url not in _VENDOR_FILES:
            return None
        if request.method not in ("GET", "HEAD"):
            return PlainTextResponse("Method not allowed", 405, _HEADERS | {"Allow": "GET, HEAD"})
        if self.vendor_folder is None:
            text = "This page is not ready: its server lacks some files. Tell whoever sent you the link."
            return PlainTextResponse(text, 503, _HEADERS)
        if url in _VENDOR_FILES:
            return _vendor_file(self.vendor_folder / _VENDOR_FILES[url], _takes_gzip(request))
        if url == "" and time.monotonic() > self._refreshed_s + REFRESH_EVERY_S:
            self._refreshed_s = time.monotonic()
            with suppress(OSError):  # while an upgrade replaces the files, the ones in memory serve
                await asyncio.to_thread(self._assets.refresh)
        asset, headers = self._assets.by_url[url], _FILE_HEADERS if url else _HEADERS
        if _takes_gzip(request):
            return Response(asset.gzipped, headers=headers | _GZIP, media_type=asset.media_type)
        return Response(asset.content, headers=headers, media_type=asset.media_type)


def _vendor_file(path: Path, is_gzipped: bool) -> Response | None:
    """Return a response that reads the file piece by piece, as fast as the browser takes it."""
    stored, headers = (vendor.compressed(path), _FILE_HEADERS | _GZIP) if is_gzipped else (path, _FILE_HEADERS)
    return FileResponse(stored, headers=headers, media_type=MEDIA_TYPES[path.suffix]) if stored.is_file() else None
