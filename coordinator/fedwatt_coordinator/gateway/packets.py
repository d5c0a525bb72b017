"""Reads the MQTT 3.1.1 packets that a browser sends, as far as is needed to confine it to a device's rights. No I/O."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from fedwatt_coordinator.fleet.mosquitto import device_topics
from fedwatt_wire.topics import Topics

MAX_PACKET_BYTES = 2**17  # as in the fleet's Mosquitto
# The first byte of each kind of packet. QoS 2 and retained messages are not part of the protocol, and so not listed.
CONNECT, CONNACK, PUBACK, SUBSCRIBE, UNSUBSCRIBE, PINGREQ, DISCONNECT = 0x10, 0x20, 0x40, 0x82, 0xA2, 0xC0, 0xE0
PUBLISH = 0x30, 0x32, 0x3A  # with QoS 0, with QoS 1, and repeated
# The return codes in a CONNACK.
ACCEPTED, WRONG_VERSION, UNAVAILABLE, WRONG_PASSWORD, NOT_AUTHORISED = 0, 1, 3, 4, 5
# The flags in a CONNECT.
_CLEAN_SESSION, _WILL, _WILL_QOS_1, _PASSWORD, _USER = 0x02, 0x04, 0x08, 0x40, 0x80
_VERSION = b"\x00\x04MQTT\x04"


class ProtocolError(Exception):
    """A packet is malformed, too large or not allowed. The text never quotes the packet."""


class VersionError(ProtocolError):
    """The client speaks another version of MQTT."""


@dataclass(frozen=True)
class Packet:
    kind: int  # the first byte: the type and its flags
    body: bytes = field(repr=False)

    def encode(self) -> bytes:
        """Return the packet's bytes. Its length takes 7 bits a byte, the lowest first; the eighth says "more"."""
        head, length = bytearray([self.kind]), len(self.body)
        while length >= 128:
            head.append(length % 128 | 128)
            length //= 128
        head.append(length)
        return bytes(head) + self.body


class PacketReader:
    """Cuts a stream of bytes into packets. WebSocket messages need not begin or end where packets do."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> Packet | None:
        """Return the next packet, or None if it is not complete yet."""
        length = 0
        for position, byte in enumerate(self._buffer[1:4]):
            length += byte % 128 << 7 * position
            start = position + 2
            if start + length > MAX_PACKET_BYTES or (byte >= 128 and position == 2):
                raise ProtocolError(f"a packet of over {MAX_PACKET_BYTES:,} bytes")
            if byte < 128:
                if len(self._buffer) < start + length:
                    return None
                packet = Packet(self._buffer[0], bytes(self._buffer[start : start + length]))
                del self._buffer[: start + length]
                return packet
        return None


class _Fields:
    """Reads a packet's body from the front."""

    def __init__(self, body: bytes) -> None:
        self._body, self._position = body, 0

    def take(self, size_bytes: int) -> bytes:
        start, self._position = self._position, self._position + size_bytes
        if self._position > len(self._body):
            raise ProtocolError("a packet that is cut short")
        return self._body[start : self._position]

    def string(self) -> bytes:
        return self.take(int.from_bytes(self.take(2), "big"))

    @property
    def is_at_end(self) -> bool:
        return self._position == len(self._body)


def _string(data: bytes) -> bytes:
    return len(data).to_bytes(2, "big") + data


def connack(return_code: int) -> bytes:
    return Packet(CONNACK, bytes([0, return_code])).encode()


@dataclass(frozen=True)
class Connect:
    """What the gateway takes from a CONNECT. `will` is a topic and a payload."""

    keepalive_s: int
    will: tuple[bytes, bytes] | None
    user: str | None
    password: str | None = field(repr=False)

    @classmethod
    def parse(cls, packet: Packet) -> "Connect":
        if packet.kind != CONNECT:
            raise ProtocolError("a first packet that is not CONNECT")
        fields = _Fields(packet.body)
        if fields.take(len(_VERSION)) != _VERSION:
            raise VersionError("another MQTT than 3.1.1")
        [flags], keepalive_s = fields.take(1), int.from_bytes(fields.take(2), "big")
        fields.string()  # the client id, which is not the browser's to choose
        will = (fields.string(), fields.string()) if flags & _WILL else None
        user = fields.string().decode(errors="replace") if flags & _USER else None
        password = fields.string().decode(errors="replace") if flags & _PASSWORD else None
        if not fields.is_at_end:
            raise ProtocolError("a CONNECT with bytes left over")
        return cls(keepalive_s, will, user, password)

    def packet(self, client_id: str) -> Packet:
        """Return a CONNECT for a clean session. Any will has QoS 1, and is not retained."""
        flags, strings = _CLEAN_SESSION, [client_id.encode()]
        if self.will:
            flags |= _WILL | _WILL_QOS_1
            strings += self.will
        for flag, text in (_USER, self.user), (_PASSWORD, self.password):
            if text is not None:
                flags |= flag
                strings.append(text.encode())
        head = _VERSION + bytes([flags]) + self.keepalive_s.to_bytes(2, "big")
        return Packet(CONNECT, head + b"".join(map(_string, strings)))


def _pattern(filters: Iterable[str], level: str) -> re.Pattern[bytes]:
    """Return a pattern for what these topic filters cover, if each "+" in them stands for the pattern `level`."""
    return re.compile("|".join(level.join(map(re.escape, each.split("+"))) for each in filters).encode())


class Rights:
    """What one device may send to the broker: the same topics as in Mosquitto's access rules."""

    def __init__(self, topics: Topics, name: str) -> None:
        reads, writes = device_topics(topics, name)
        self._reads, self._writes = _pattern(reads, r"(?:[\w.-]{1,64}|\+)"), _pattern(writes, r"[\w.-]{1,64}")

    def check_topic(self, topic: bytes) -> None:
        """Raise `ProtocolError` unless the device may publish on this topic."""
        if not self._writes.fullmatch(topic):
            raise ProtocolError("a message on a topic that is not its own")

    def check(self, packet: Packet) -> None:
        """Raise `ProtocolError` unless the device may send this packet once it has logged in."""
        if packet.kind in PUBLISH:
            self.check_topic(_Fields(packet.body).string())
        elif packet.kind == SUBSCRIBE:
            if not all(self._reads.fullmatch(topic) and qos <= 1 for topic, qos in _subscriptions(packet)):
                raise ProtocolError("a subscription to topics that are not its own, or with QoS 2")
        elif packet.kind not in (PUBACK, UNSUBSCRIBE, PINGREQ, DISCONNECT):
            raise ProtocolError("a kind of packet that the protocol does not use")


def _subscriptions(packet: Packet) -> Iterator[tuple[bytes, int]]:
    """Yield each topic filter of a SUBSCRIBE, with its QoS."""
    fields = _Fields(packet.body)
    fields.take(2)  # the packet's id
    while not fields.is_at_end:
        yield fields.string(), fields.take(1)[0]
