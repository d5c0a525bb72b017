"""Stands between a browser and the gateway, to record all that passes and to play a network that fails."""

import asyncio
import ssl
import threading
from contextlib import suppress

import numpy as np


def unmasked(sent):
    """Return what a browser sent on one connection, with the masks of any WebSocket frames taken off."""
    head, _, rest = sent.partition(b"\r\n\r\n")
    if b"upgrade: websocket" not in head.lower():
        return sent
    pieces, at = [head], 0
    while at + 2 <= len(rest):
        assert not rest[at] & 0x40, "the frame is compressed, so it cannot be searched"
        length, at = rest[at + 1] & 0x7F, at + 2
        if width := {126: 2, 127: 8}.get(length):
            length, at = int.from_bytes(rest[at : at + width], "big"), at + width
        mask, payload = (np.frombuffer(part, np.uint8) for part in (rest[at : at + 4], rest[at + 4 : at + 4 + length]))
        pieces.append((payload ^ np.resize(mask, len(payload))).tobytes())
        at += 4 + length
    return b"".join(pieces)


class Relay:
    """Forwards a port on loopback to the page of a `WebFleet` that has TLS. It ends the TLS, and so sees plain bytes.

    `sent` has what the browser sent on each connection, and `received_bytes` counts what it got.
    """

    def __init__(self, web, is_tls=True):
        self._web, self._writers, self._is_cut = web, set(), False
        self.sent, self.received_bytes = [], 0
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(web.certificate)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._server = self._call(asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=tls if is_tls else None))
        self.url = f"{'https' if is_tls else 'http'}://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/"

    def link(self, name, **options):
        return self._web.link(name, **options).replace(self._web.url, self.url)

    def capture(self):
        """Return all that browsers have sent, by HTTP and by WebSocket."""
        return b"".join(unmasked(bytes(sent)) for sent in self.sent)

    def cut(self):
        """Drop every connection, and each new one until `mend`."""
        self._is_cut = True
        self._call(self._drop_all())

    def mend(self):
        self._is_cut = False

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _drop_all(self):
        while self._writers:
            for writer in self._writers:
                writer.transport.abort()
            await asyncio.sleep(0.01)

    async def _serve(self, from_browser, to_browser):
        writers = {to_browser}
        self._writers |= writers
        with suppress(OSError):
            if not self._is_cut:
                from_gateway, to_gateway = await asyncio.open_connection("127.0.0.1", self._web.port, ssl=self._web.tls)
                writers.add(to_gateway)
                self._writers |= writers
                self.sent.append(sent := bytearray())
                await asyncio.gather(
                    _pipe(from_browser, to_gateway, sent.extend), _pipe(from_gateway, to_browser, self._count)
                )
        to_browser.transport.abort()
        self._writers -= writers

    def _count(self, data):
        self.received_bytes += len(data)


async def _pipe(reader, writer, record):
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            record(data)
            writer.write(data)
            await writer.drain()
    writer.close()
