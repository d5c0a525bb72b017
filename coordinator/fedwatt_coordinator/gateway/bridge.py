"""Carries each browser's MQTT between its WebSocket and a connection of its own to the broker.

Each direction reads only once it has written what it read before, so a slow side slows the other, and nothing piles up
here. When the WebSocket ends, the broker's connection is closed with no DISCONNECT of ours, so the will is sent.
"""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream
from starlette.websockets import WebSocket, WebSocketDisconnect

from fedwatt_coordinator.fleet.links import Browsers, Refusal
from fedwatt_coordinator.fleet.register import Member
from fedwatt_coordinator.gateway import packets
from fedwatt_coordinator.gateway.directory import Directory
from fedwatt_coordinator.gateway.listener import Connection
from fedwatt_coordinator.gateway.packets import Connect, Packet, PacketReader, ProtocolError, Rights
from fedwatt_coordinator.gateway.rates import Rate, Rates
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.topics import Topics

log = logging.getLogger(__name__)

SUBPROTOCOL = "mqtt"
CONNECT_WITHIN_S, BROKER_WITHIN_S, CLOSE_WITHIN_S = 10.0, 10.0, 2.0
SILENCE_S = 90.0  # one and a half times the protocol's keepalive
MAX_MESSAGE_BYTES = 2**23  # MQTT.js may put all the chunks that one `want` asks for into one WebSocket message
MAX_STEPS_PER_S = 2_000  # WebSocket messages and packets together. A browser that sends more is slowed down.
LOGINS_PER_S, LOGIN_BURST = 1, 20  # by one member
_RETURN_CODES = {"unknown": packets.WRONG_PASSWORD, "revoked": packets.NOT_AUTHORISED}
_BROKER_FAULTS = OSError, anyio.BrokenResourceError, anyio.EndOfStream, anyio.IncompleteRead


class _Browser:
    """A WebSocket, read as MQTT packets at a limited rate."""

    def __init__(self, socket: WebSocket, connection: Connection) -> None:
        self._socket, self.connection, self._reader = socket, connection, PacketReader()
        self._rate = Rate(MAX_STEPS_PER_S, MAX_STEPS_PER_S, time.monotonic())

    async def receive(self) -> Packet:
        """Return the next packet. Raise `WebSocketDisconnect` once there will be no more."""
        while True:
            await anyio.sleep(0)  # gives the other connections a turn
            while wait_s := self._rate.take(time.monotonic()):
                await anyio.sleep(wait_s)
            if packet := self._reader.next():
                return packet
            message = await self._socket.receive()
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            if message.get("bytes") is None:
                raise ProtocolError("a WebSocket message of text")
            self._reader.feed(message["bytes"])

    async def send(self, data: bytes) -> None:
        """Send bytes, unless the WebSocket has closed. `receive` reports that, after the browser's last packets."""
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.send_bytes(data)

    async def close(self) -> None:
        self.connection.allow(CLOSE_WITHIN_S)
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close()


@dataclass
class _Login:
    """One member's current connection."""

    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    ended: anyio.Event = field(default_factory=anyio.Event)


class Bridge:
    """Serves the WebSockets. `broker_for` returns the broker with the credentials that a member is to use there."""

    def __init__(
        self, directory: Directory, topics: Topics, broker_for: Callable[[Member], Broker], max_members: int
    ) -> None:
        self._directory, self._topics, self._broker_for, self._max_members = directory, topics, broker_for, max_members
        self._logins: dict[str, _Login] = {}  # by user name
        self._rates, self._warn = Rates(LOGINS_PER_S, LOGIN_BURST), RateLimitedLog(log).warn

    def drop_revoked(self, browsers: Browsers) -> None:
        """Hang up on the members that are no longer enrolled."""
        for user, login in self._logins.items():
            if not browsers.is_enrolled(user):
                login.scope.cancel()

    async def serve(self, socket: WebSocket, connection: Connection) -> None:
        """Serve one WebSocket until it ends."""
        if SUBPROTOCOL not in socket.scope["subprotocols"]:
            await socket.close()
            return
        await socket.accept(SUBPROTOCOL)
        connection.allow(CONNECT_WITHIN_S)
        browser, name = _Browser(socket, connection), None
        try:
            connect = Connect.parse(await browser.receive())
            member = self._directory.browsers().log_in(connect.user or "", connect.password or "")
            name = member.name
            await self._serve_member(browser, member, connect)
        except Refusal as refusal:
            await browser.send(packets.connack(_RETURN_CODES.get(refusal.reason, packets.UNAVAILABLE)))
        except packets.VersionError:
            await browser.send(packets.connack(packets.WRONG_VERSION))
        except ProtocolError as error:
            if name:  # what strangers send is not worth a line
                self._warn("protocol", f"hung up on {name}, which sent {error}")
        except WebSocketDisconnect:
            pass
        await browser.close()

    async def _serve_member(self, browser: _Browser, member: Member, connect: Connect) -> None:
        """Connect a member to the broker, in place of any earlier connection of its own, and carry its packets."""
        rights = Rights(self._topics, member.name)
        if connect.will:
            rights.check_topic(connect.will[0])
        earlier = self._logins.get(member.user)
        if not self._rates.allows(member.user):
            raise Refusal("busy", "too many logins")
        if not earlier and len(self._logins) >= self._max_members:
            self._warn("full", f"turning browsers away, as {self._max_members:,} are connected")
            raise Refusal("busy", "too many connections")
        login = self._logins[member.user] = _Login()
        browser.connection.allow(SILENCE_S, is_member=True)
        try:
            with login.scope:
                if earlier:  # its will must not arrive after the new connection's first messages
                    earlier.scope.cancel()
                    await earlier.ended.wait()
                async with self._connected(member, connect) as broker:
                    await browser.send(packets.connack(packets.ACCEPTED))
                    await _carry(browser, broker, rights)
        finally:
            login.ended.set()
            if self._logins.get(member.user) is login:
                del self._logins[member.user]

    @asynccontextmanager
    async def _connected(self, member: Member, connect: Connect) -> AsyncIterator[ByteStream]:
        """Log in to the broker as this member, and yield the stream after its CONNACK. Raise `Refusal` on failure."""
        async with AsyncExitStack() as stack:
            try:
                broker = self._broker_for(member)
                connect = replace(connect, user=broker.username, password=broker.password)
                with anyio.fail_after(BROKER_WITHIN_S):
                    stream = await _open(broker)
                    stack.push_async_callback(_close, stream)
                    await stream.send(connect.packet(f"{self._topics.fleet}.{member.name}").encode())
                    answer = await BufferedByteReceiveStream(stream).receive_exactly(4)
                if answer != packets.connack(packets.ACCEPTED):
                    raise FedwattError(f"it refused the login, with return code {answer[-1]}")
            except (FedwattError, *_BROKER_FAULTS) as error:
                self._warn("broker", f"browsers cannot reach the broker for now: {str(error) or 'it did not answer'}")
                raise Refusal("unavailable", "the broker is away") from None
            yield stream


async def _open(broker: Broker) -> ByteStream:
    if broker.scheme == "mqtt":
        return await anyio.connect_tcp(broker.host, broker.port)
    return await anyio.connect_tcp(broker.host, broker.port, tls=True, ssl_context=broker.tls)


async def _close(stream: ByteStream) -> None:
    """End TLS in form, even when cancelled, or Mosquitto would log an error."""
    with anyio.move_on_after(CLOSE_WITHIN_S, shield=True), suppress(*_BROKER_FAULTS):
        await stream.aclose()


async def _carry(browser: _Browser, broker: ByteStream, rights: Rights) -> None:
    """Pass bytes both ways until either side ends. Raise `ProtocolError` at a packet that `rights` do not allow."""
    fault: ProtocolError | None = None

    async def carry_down() -> None:
        with suppress(*_BROKER_FAULTS):
            while True:
                await browser.send(await broker.receive())
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(carry_down)
        try:
            await _carry_up(browser, broker, rights)
        except ProtocolError as error:
            fault = error  # raised here, it would be wrapped in a group
        tasks.cancel_scope.cancel()
    if fault:
        raise fault


async def _carry_up(browser: _Browser, broker: ByteStream, rights: Rights) -> None:
    with suppress(WebSocketDisconnect, *_BROKER_FAULTS):
        while True:
            packet = await browser.receive()
            rights.check(packet)
            browser.connection.allow(SILENCE_S, is_member=True)
            await broker.send(packet.encode())
            if packet.kind == packets.DISCONNECT:
                await anyio.sleep(CLOSE_WITHIN_S)  # the broker hangs up first, once it has read everything
                return
