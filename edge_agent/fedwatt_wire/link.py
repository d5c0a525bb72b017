"""One end of the protocol: it sends and receives typed messages over an MQTT connection."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from fedwatt_wire.broker import Broker
from fedwatt_wire.connection import CertificateRefusedError, Connection
from fedwatt_wire.enrollment.renewal import Renewer
from fedwatt_wire.envelope import KINDS, Message, decode, encode
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.inbox import Connected, Inbox
from fedwatt_wire.messages import Bye, Chunk, Want
from fedwatt_wire.planning import PeerMessage
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.schema import SchemaError
from fedwatt_wire.topics import COORDINATORS, DOWN, EVERYONE, UP, Topics

log = logging.getLogger(__name__)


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
    """

    def __init__(self, broker: Broker, topics: Topics, client_id: str, device: str | None = None) -> None:
        self._topics, self._direction, self._bad_message_log = topics, UP if device else DOWN, RateLimitedLog(log)
        self._renewer = Renewer(broker.identity, broker) if broker.identity else None
        inbox = Inbox(limits_senders=device is None)
        if device:
            kind, payload = encode(Bye())
            filters, will = [topics.of(DOWN, device), topics.of(DOWN, EVERYONE)], (topics.of(UP, device, kind), payload)
            # The subscription to other devices' messages is optional: the link is online even if the broker refuses it.
            super().__init__(broker, client_id, inbox, filters, [topics.between(device)], will)
        else:
            super().__init__(broker, client_id, inbox, [topics.of(UP, "+"), topics.of(DOWN, COORDINATORS)])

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

    def send(self, device: str, message: Message, peer: str | None = None) -> None:
        """Send a message: from the coordinator to `device`, or from `device` to the coordinator or to its `peer`.

        While offline, the message is dropped. The protocol repeats whatever matters.
        """
        kind, payload = encode(message)
        topic = self._topics.between(peer, device, kind) if peer else self._topics.of(self._direction, device, kind)
        # QoS 0 has no acknowledgements. A file transfer needs none, as its receiver asks again for what is missing.
        self.publish(topic, payload, qos=0 if isinstance(message, (Chunk, Want)) else 1)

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
                if isinstance(message, PeerMessage) == self._topics.is_between_devices(item.topic):
                    yield Received(item.sender, message)
