"""Sends one request to a fleet's registrar over a connection of its own, and waits for the answer."""

import time
from contextlib import closing, suppress

from fedwatt_wire.broker import Broker
from fedwatt_wire.connection import BrokerUnreachableError, Connection
from fedwatt_wire.enrollment.messages import ANSWER, Answer, Grant
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.files import blob_of
from fedwatt_wire.inbox import Inbox, RawMessage
from fedwatt_wire.schema import SchemaError, from_json
from fedwatt_wire.topics import REGISTRAR, Topics

ANSWER_WITHIN_S, REPEAT_EVERY_S = 20.0, 1.0


class RefusedError(FedwattError):
    """The registrar has refused, and would refuse the same request again."""


def ask(broker: Broker, topics: Topics, user: str, kind: str, payload: bytes) -> Grant:
    """Return the registrar's grant. `user` is the common name of the certificate in `broker`.

    The request is repeated until it is answered, also across a restart of the broker. Raise `BrokerUnreachableError`
    if no answer comes.
    """
    answers = topics.of(REGISTRAR, user, ANSWER)
    with closing(Connection(broker, user, Inbox(limits_senders=False), [answers], logs_losses=False)) as connection:
        deadline_s = time.monotonic() + ANSWER_WITHIN_S
        while time.monotonic() < deadline_s:
            connection.open(reconnects=False)  # does nothing while it is online
            connection.publish(topics.of(REGISTRAR, user, kind), payload, qos=1)
            if answer := _next_answer(connection, blob_of(payload).sha256):
                if answer.grant is None:
                    raise RefusedError(answer.refusal)
                return answer.grant
    raise BrokerUnreachableError(
        f"the broker {broker} is up, but its registrar does not answer; "
        "check that `fedwatt broker` or `fedwatt serve` runs there and is up to date, and read its log"
    )


def _next_answer(connection: Connection, request_sha256: str) -> Answer | None:
    """Wait for the answer to a request until it is time to repeat that."""
    deadline_s = time.monotonic() + REPEAT_EVERY_S
    while (left_s := deadline_s - time.monotonic()) > 0:
        for item in connection.take(left_s):
            if isinstance(item, RawMessage):
                with suppress(SchemaError):
                    if (answer := from_json(item.payload, Answer)).request_sha256 == request_sha256:
                        return answer
    return None
