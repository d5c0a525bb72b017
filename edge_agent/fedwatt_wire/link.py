"""The MQTT connection. Network callbacks only enqueue; everything else runs on the caller's thread."""

import logging
import random
import re
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

from fedwatt_wire.broker import Broker
from fedwatt_wire.envelope import KINDS, Message, decode, encode
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.inbox import Connected, Inbox, Letter
from fedwatt_wire.messages import Bye
from fedwatt_wire.occasional import Occasional
from fedwatt_wire.planning import PeerMessage
from fedwatt_wire.schema import SchemaError
from fedwatt_wire.topics import COORDINATORS, DOWN, EVERYONE, UP, Topics

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 5.0
MAX_QUEUED_MESSAGES = 10_000
MAX_UNACKNOWLEDGED = 32
MAX_RECONNECT_S = 30.0


class BrokerUnreachableError(FedwattError):
    """Nothing answered. Unlike a refusal, this may pass."""


def reconnect_delay_s(failures: int, rng: random.Random) -> float:
    """Jitter keeps a fleet that lost its broker at one moment from coming back at one moment."""
    return min(1.5 ** min(failures, 16), MAX_RECONNECT_S) * rng.uniform(0.25, 1)


@dataclass(frozen=True)
class Received:
    device: str
    message: Message


class Link:
    """One end of the protocol: a device's if `device` is given, else the coordinator's."""

    def __init__(self, broker: Broker, topics: Topics, client_id: str, device: str | None = None) -> None:
        self._broker, self._topics, self._device = broker, topics, device
        self._inbox = Inbox(limits_senders=device is None)
        self._answered = threading.Event()
        self._refusal: str | None = None
        self._online = self._starved = self._closing = self._is_open = False
        self._warn = Occasional(log).warn
        self._failures, self._rng = 0, random.Random()
        self._lost_s: deque[float] = deque(maxlen=4)
        # Each counter has one writer, so neither needs a lock.
        self._published = self._acknowledged = 0
        self._client = client = mqtt.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=True,
            protocol=mqtt.MQTTv311,
            transport="websockets" if broker.scheme == "wss" else "tcp",
        )
        if broker.scheme != "mqtt":
            client.tls_set_context(broker.tls or ssl.create_default_context())
        if broker.scheme == "wss":
            client.ws_set_options(path=broker.path or "/mqtt")
        if broker.username:
            client.username_pw_set(broker.username, broker.password)
        if device:
            kind, payload = encode(Bye())
            client.will_set(topics.of(UP, device, kind), payload, qos=1)
        client.connect_timeout = CONNECT_TIMEOUT_S
        client.max_queued_messages_set(MAX_QUEUED_MESSAGES)
        client.on_socket_open = self._on_socket_open
        client.on_connect = self._on_connect
        client.on_connect_fail = self._back_off
        client.on_subscribe = self._on_subscribe
        client.on_disconnect = self._on_disconnect
        client.on_message = self._on_message
        client.on_publish = self._on_publish

    @property
    def is_online(self) -> bool:
        return self._online

    @property
    def dropped(self) -> int:
        """Messages that were too large or too many."""
        return self._inbox.dropped

    def open(self) -> None:
        """Connect, or raise. From then on the link reconnects by itself."""
        deadline_s, self._closing = time.monotonic() + CONNECT_TIMEOUT_S, False
        self._answered.clear()
        while True:
            try:
                self._client.connect(self._broker.host, self._broker.port, self._broker.keepalive_s)
                break
            except (OSError, UnicodeError) as error:
                if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError | ssl.SSLSyscallError):
                    raise self._no_tls(error) from None
                # A broker that was started together with us needs a moment.
                if time.monotonic() > deadline_s:
                    raise self._unreachable(getattr(error, "strerror", None) or str(error)) from None
                time.sleep(0.25)
        self._client.loop_start()
        if not self._answered.wait(CONNECT_TIMEOUT_S) or self._refusal:
            self.close()
            if not self._refusal:
                raise self._unreachable("it does not answer in MQTT")
            raise FedwattError(self._refusal)
        self._is_open = True

    def keep_trying(self) -> None:
        """Go on connecting in the background after `open` has failed."""
        self._closing, self._is_open = False, True
        self._client.connect_async(self._broker.host, self._broker.port, self._broker.keepalive_s)
        self._client.loop_start()

    def close(self) -> None:
        self._closing = True
        deadline_s = time.monotonic() + 1
        while self._online and self._published > self._acknowledged and time.monotonic() < deadline_s:
            time.sleep(0.005)
        self._client.disconnect()
        self._client.loop_stop()

    def send(self, device: str, message: Message, peer: str | None = None) -> None:
        """Publish to or as `device`, perhaps to a `peer`. Offline it is lost: the protocol repeats what matters."""
        if not self._online:
            return
        kind, payload = encode(message)
        topic = (
            self._topics.between(peer, device, kind)
            if peer
            else self._topics.of(UP if self._device else DOWN, device, kind)
        )
        if self._client.publish(topic, payload, qos=1).rc != mqtt.MQTT_ERR_QUEUE_SIZE:
            self._published += 1

    def has_room(self) -> bool:
        """Whether to send another chunk. After a no, `poll` returns as soon as there is room."""
        self._starved = True
        if not self._online or self._published - self._acknowledged >= MAX_UNACKNOWLEDGED:
            return False
        self._starved = False
        return True

    def wake(self) -> None:
        """End the current `poll`. Safe from any thread and from a signal handler."""
        self._inbox.signal(None)

    def poll(self, timeout_s: float) -> Iterator[Connected | Received]:
        """Wait for one event, then yield those that were queued behind it."""
        for item in self._inbox.take(timeout_s):
            if isinstance(item, Connected):
                yield item
                continue
            try:
                message = decode(item.kind, item.payload)
            except SchemaError as error:
                if item.kind in KINDS:  # others may come from a newer peer
                    self._warn(item.kind, f"ignoring a bad message on {item.topic!r}: {error}")
            else:
                # A device must not be able to give another the coordinator's orders.
                if isinstance(message, PeerMessage) == self._topics.is_between_devices(item.topic):
                    yield Received(item.sender, message)

    def _refused(
        self, what: str, fix: str = "check the user name and password in the URL, and its access rules"
    ) -> None:
        self._refusal = f"the broker {self._broker} refused {what}; {fix}"
        if self._is_open:
            self._warn("refusal", self._refusal)

    def _refused_certificate(self, alert: str) -> None:
        fix = "give --identity a file from `fedwatt enroll` that has not been revoked, or else check --cert and --key"
        self._refused(f"the connection ({alert.lower().replace('_', ' ')})", fix)

    def _no_tls(self, error: ssl.SSLError) -> FedwattError:
        fix = (
            "check this machine's clock, that the host is one given to `fedwatt init`, and that the fleet is the same"
            if self._broker.is_enrolled
            else "check the scheme and the port, use --identity, or name a private authority in --ca or SSL_CERT_FILE"
        )
        return FedwattError(f"no TLS connection to the broker {self._broker} ({error}); {fix}")

    def _unreachable(self, cause: str) -> BrokerUnreachableError:
        return BrokerUnreachableError(
            f"cannot reach the broker {self._broker} ({cause}); start it, or check the URL in --broker"
        )

    def _on_socket_open(self, client: mqtt.Client, _userdata: None, stream: Any) -> None:
        # Nagle's algorithm would add tens of milliseconds to every request.
        raw = socket.socket(fileno=stream.fileno())
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        raw.detach()
        client.on_log = self._on_log

    def _on_log(self, _client: mqtt.Client, _userdata: None, _level: int, text: str) -> None:
        """TLS 1.3 turns a certificate down after the handshake, and paho tells only its log."""
        if alert := re.search(r"_ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA|DECRYPT_ERROR)", text):
            self._refused_certificate(alert[1])
            self._answered.set()

    def _back_off(self, *_: Any) -> None:
        delay_s = reconnect_delay_s(self._failures, self._rng)
        self._failures += 1
        self._client.reconnect_delay_set(delay_s, delay_s)  # type: ignore[arg-type]

    def _on_connect(self, client: mqtt.Client, _userdata: None, _flags: Any, reason: Any, _: Any) -> None:
        client.on_log = None
        if reason.is_failure:
            self._refused(f"the connection ({reason})")
            self._answered.set()
            return
        if self._device:
            filters = [self._topics.of(DOWN, self._device), self._topics.of(DOWN, EVERYONE)]
            filters.append(self._topics.between(self._device))
        else:
            filters = [self._topics.of(UP, "+"), self._topics.of(DOWN, COORDINATORS)]
        client.subscribe([(topic_filter, 1) for topic_filter in filters])

    def _on_subscribe(self, _client: mqtt.Client, _userdata: None, _mid: int, reasons: Any, _: Any) -> None:
        if any(reason.is_failure for reason in reasons[:2]):  # training does without the peers' topic
            self._refused("a subscription")
        else:
            self._online, self._failures = True, 0
            self._inbox.signal(Connected())
        self._answered.set()

    def _on_disconnect(self, *_: Any) -> None:
        if self._online and not self._closing:
            self._lost_s.append(time.monotonic())
            if len(self._lost_s) == self._lost_s.maxlen and self._lost_s[-1] - self._lost_s[0] < 30:
                self._warn(
                    "flapping",
                    "the broker keeps hanging up; is this --id also in use on another device, or this identity?",
                )
            else:
                log.warning("lost the broker %s; reconnecting", self._broker)
        self._online = False
        self._back_off()

    def _on_message(self, _client: mqtt.Client, _userdata: None, message: mqtt.MQTTMessage) -> None:
        # Nothing of ours is retained, so a retained message is someone else's or stale.
        if not message.retain:
            sender, kind = self._topics.parse(message.topic)
            letter = Letter(message.topic, sender, kind, bytes(message.payload))
            if cause := self._inbox.put(letter):
                self._warn(cause, f"dropping messages from {letter.sender!r:.80}: {cause}")

    def _on_publish(self, *_: Any) -> None:
        self._acknowledged += 1
        if self._starved and self._published - self._acknowledged <= MAX_UNACKNOWLEDGED // 2:
            self._starved = False
            self.wake()
