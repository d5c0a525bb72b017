"""One end of the protocol: it sends and receives typed messages over an MQTT connection."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from fedwatt_wire.aggregators import Fetch
from fedwatt_wire.broker import Broker
from fedwatt_wire.connection import BrokerUnreachableError, CertificateRefusedError, Connection
from fedwatt_wire.enrollment.renewal import Renewer
from fedwatt_wire.envelope import KINDS, Message, decode, encode
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.inbox import Connected, Inbox
from fedwatt_wire.messages import Bye, Chunk, Noted, Want
from fedwatt_wire.planning import PeerMessage
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.schema import SchemaError
from fedwatt_wire.topics import AGGREGATORS, COORDINATORS, DOWN, EVERYONE, UP, Topics, is_aggregator

log = logging.getLogger(__name__)

# What a coordinator hears if aggregators carry the devices' files: all kinds for it but `want` and `chunk`.
CONTROL_KINDS = ("hello", "bye", "offer", "log", "enlist", "placed", "tally", "response", "status", "report", "fetch")


@dataclass(slots=True)
class Received:
    """A valid message, and the device that its topic names. Between two devices, that is the sender."""

    device: str
    message: Message


class Link(Connection):
    """The link of the named `device`, or the coordinator's link if there is no `device`.

    A device hears what the coordinator sends to it or to everyone, and what other devices send to it. If its connection
    dies, the broker says `Bye` for it. The coordinator hears every device, and any other coordinator of the fleet.
    If the credentials are an identity that was enrolled by a code, the link also renews its certificate.

    An aggregator gives its address as `device`. It, and a coordinator that `has_aggregators`, hear the file transfers
    only of those that they `follow`.
    """

    def __init__(
        self,
        broker: Broker,
        topics: Topics,
        client_id: str,
        device: str | None = None,
        *,
        has_aggregators: bool = False,
    ) -> None:
        self._is_aggregator = is_aggregator(device or "")
        self._topics, self._direction, self._bad_message_log = topics, UP if device else DOWN, RateLimitedLog(log)
        self._renewer = Renewer(broker.identity, broker) if broker.identity else None
        inbox = Inbox(limits_senders=device is None or self._is_aggregator)
        if device:
            kind, payload = encode(Bye())
            group = AGGREGATORS if self._is_aggregator else EVERYONE
            filters, will = [topics.of(DOWN, device), topics.of(DOWN, group)], (topics.of(UP, device, kind), payload)
            # The subscription to other devices' messages is optional: the link is online even if the broker refuses it.
            super().__init__(broker, client_id, inbox, filters, [topics.between(device)], will)
        else:
            filters = [topics.of(UP, "+", kind) for kind in (CONTROL_KINDS if has_aggregators else ["+"])]
            super().__init__(broker, client_id, inbox, [*filters, topics.of(DOWN, COORDINATORS)])

    def open_or_wait(self) -> None:
        """Connect. If the broker cannot be reached, say so, and go on trying in the background."""
        try:
            self.open()
        except BrokerUnreachableError:
            log.warning("cannot reach the broker %s; waiting for it", self._broker)
            self.keep_trying()

    def keep_trying(self) -> None:
        super().keep_trying()
        if self._renewer:
            self._renewer.start()

    def close(self) -> None:
        if self._renewer:
            self._renewer.close()
        super().close()

    def _open(self) -> None:
        """Connect. If the certificate is refused, as it is once it has expired, renew it and try again."""
        try:
            super()._open()
        except CertificateRefusedError:
            if not (self._renewer and self._renewer.renew()):
                raise
            super()._open()

    def _note_refusal(self, error: FedwattError) -> None:
        super()._note_refusal(error)
        if self._renewer and isinstance(error, CertificateRefusedError):
            self._renewer.wake()

    @property
    def address(self) -> str:
        """The broker's URL, without credentials."""
        return str(self._broker)

    @property
    def dropped(self) -> int:
        """The number of messages that were dropped for being too large or too many."""
        return self._inbox.dropped

    def follow(self, sender: str) -> None:
        """Begin to hear the `Want` and `Chunk` messages of a device, a keeper or an aggregator."""
        self.subscribe(self._topics.of_transfers(UP, sender))

    def unfollow(self, sender: str) -> None:
        self.unsubscribe(self._topics.of_transfers(UP, sender))

    def follows(self, sender: str) -> bool | None:
        """After `follow`, return whether the broker has agreed, or None if it has yet to answer."""
        answers = [self._subscriptions.added[each] for each in self._topics.of_transfers(UP, sender)]
        return None if None in answers else all(answers)

    def send(self, device: str, message: Message, peer: str | None = None) -> None:
        """Send a message: from the coordinator to `device`, or from `device` to the coordinator or to its `peer`.

        An aggregator sends as a device does, but if it names a real `device`, it speaks to that for the coordinator.
        While offline, the message is dropped. The protocol repeats whatever matters.
        """
        kind, payload = encode(message)
        direction = DOWN if self._is_aggregator and not is_aggregator(device) else self._direction
        topic = self._topics.between(peer, device, kind) if peer else self._topics.of(direction, device, kind)
        # QoS 0 has no acknowledgements. A file transfer needs none, as its receiver asks again for what is missing.
        # Nor does the answer to a check-in, which is repeated.
        self.publish(topic, payload, qos=0 if isinstance(message, (Chunk, Want, Fetch, Noted)) else 1)

    def poll(self, timeout_s: float) -> Iterator[Connected | Received]:
        """Wait up to `timeout_s` for an event, then yield all that have arrived. Log and skip invalid messages.

        An event is a message, or `Connected` each time that the link comes up.
        """
        for item in self.take(timeout_s):
            if isinstance(item, Connected):
                yield item
                continue
            try:
                message = decode(item.kind, item.payload)
            except SchemaError as error:
                if item.kind in KINDS:  # an unknown kind may be a newer release's, and is no fault
                    self._bad_message_log.warn(item.kind, f"ignoring a bad message on {item.topic!r}: {error}")
            else:
                # Accept device-to-device messages only on device-to-device topics, and nothing else there. Otherwise
                # one device could send another an order that only the coordinator may give.
                # Aggregators pass their files there.
                is_in_place = isinstance(message, PeerMessage) == self._topics.is_between_devices(item.topic)
                if is_in_place or (self._is_aggregator and is_aggregator(item.sender)):
                    yield Received(item.sender, message)
