"""Sets up the MQTT library's client, and keeps track of its subscriptions. Only `connection` uses this."""

import socket
from collections.abc import Sequence
from typing import Any

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion

from fedwatt_wire.broker import Broker, tls_from_files

MAX_QUEUED_MESSAGES = 50_000  # outgoing messages that the MQTT library may hold
MAX_UNACKNOWLEDGED = 100  # messages that have been sent, and that the broker has not yet acknowledged
MAX_FILTERS_AT_ONCE = 8  # in one subscription request; AWS IoT Core hangs up on more


def new_client(broker: Broker, client_id: str, will: tuple[str, bytes] | None) -> mqtt.Client:
    """Return a client that is ready to connect to the broker."""
    client = mqtt.Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        clean_session=True,
        protocol=mqtt.MQTTv311,
        transport="websockets" if broker.scheme == "wss" else "tcp",
    )
    if broker.scheme != "mqtt":
        client.tls_set_context(broker.tls or tls_from_files(None, None, None))
    if broker.scheme == "wss":
        client.ws_set_options(path=broker.path or "/mqtt")
    if broker.username:
        client.username_pw_set(broker.username, broker.password)
    if will:
        client.will_set(*will, qos=1)
    client.max_queued_messages_set(MAX_QUEUED_MESSAGES)
    client.max_inflight_messages_set(MAX_UNACKNOWLEDGED)
    client.on_socket_open = _send_without_delay
    return client


def _send_without_delay(_client: mqtt.Client, _userdata: None, stream: Any) -> None:
    """Turn off Nagle's algorithm, which would add tens of milliseconds to every request."""
    # `stream` may be a WebSocket wrapper with no `setsockopt`, so borrow its descriptor. `detach` leaves that open.
    raw = socket.socket(fileno=stream.fileno())
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    raw.detach()


def _batches(filters: Sequence[str]) -> list[list[str]]:
    return [list(filters[i : i + MAX_FILTERS_AT_ONCE]) for i in range(0, len(filters), MAX_FILTERS_AT_ONCE)]


class Subscriptions:
    """The topic filters of a client: the `fixed` ones, at QoS 1, and those that are added later, at QoS 0.

    For QoS 1, a clustered broker may take seconds to replicate each new subscription's queue.

    Attributes:
        added: For each added filter, whether the broker has granted it, or None while its answer is awaited.
    """

    def __init__(self, client: mqtt.Client, fixed: Sequence[str]) -> None:
        self._client, self._fixed = client, fixed
        self.added: dict[str, bool | None] = {}
        self._requested: dict[int, Sequence[str]] = {}  # the filters of each unanswered request, by its message id

    @property
    def are_answered(self) -> bool:
        return not self._requested

    def request_all(self) -> None:
        """Subscribe to all filters, on a new connection."""
        self._requested, self.added = {}, dict.fromkeys(self.added)
        self._request([*self._fixed, *self.added])

    def add(self, filters: Sequence[str], *, is_connected: bool) -> None:
        new = [each for each in filters if each not in self.added]
        self.added |= dict.fromkeys(new)
        if is_connected:
            self._request(new)

    def remove(self, filters: Sequence[str], *, is_connected: bool) -> None:
        for each in filters:
            self.added.pop(each, None)
        for batch in _batches(filters) if is_connected else ():
            self._client.unsubscribe(batch)

    def note_answer(self, message_id: int, reasons: Any) -> dict[str, bool]:
        """Take in the broker's answer to a request. Return whether it has granted each of that request's filters."""
        filters = self._requested.pop(message_id, ())
        answers = {each: not reason.is_failure for each, reason in zip(filters, reasons, strict=False)}
        self.added |= {each: answers[each] for each in answers.keys() & self.added.keys()}
        return answers

    def _request(self, filters: Sequence[str]) -> None:
        for batch in _batches(filters):
            _, message_id = self._client.subscribe([(each, 0 if each in self.added else 1) for each in batch])
            if message_id is not None:
                self._requested[message_id] = batch
