"""Disconnects revoked clients from a running Mosquitto, which has no command for that.

MQTT has a broker drop a client when another connects with its id, and here the id is the certificate's common name. So
the server connects once under each revoked name.
"""

import time
from collections.abc import Collection
from contextlib import closing

from cryptography import x509
from cryptography.x509.oid import NameOID

from fedwatt_coordinator.fleet.authority import Authority
from fedwatt_coordinator.fleet.register import LOOPBACK, Register
from fedwatt_wire import FedwattError
from fedwatt_wire.connection import CertificateRefusedError, Connection
from fedwatt_wire.enrollment.code import x509_name
from fedwatt_wire.enrollment.messages import ANSWER
from fedwatt_wire.inbox import Inbox
from fedwatt_wire.topics import REGISTRAR, Topics

RELOAD_WITHIN_S, POLL_S = 3.0, 0.05
# The authority excludes the subjects that start with a revoked common name. With this in front, one gets past.
_EVICTOR = x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, "eviction")


def evict(authority: Authority, register: Register, users: Collection[str]) -> bool:
    """Wait until a reloading broker refuses these common names, then disconnect them. Return whether that worked."""
    if not users:
        return True
    deadline_s = time.monotonic() + RELOAD_WITHIN_S
    try:
        # One file excludes them all, so one name shows whether it has been read.
        while _is_admitted(authority, register, min(users)):
            if time.monotonic() > deadline_s:
                return False
            time.sleep(POLL_S)
        return all(_is_admitted(authority, register, user, _EVICTOR) for user in users)
    except FedwattError:
        return False


def _is_admitted(authority: Authority, register: Register, user: str, *in_front: "x509.NameAttribute[str]") -> bool:
    """Connect with a new certificate for `user`, and return whether the broker took it."""
    broker = authority.log_in(x509.Name([*in_front, *x509_name(user)]), register.url(host=LOOPBACK))
    topic = Topics(register.name).of(REGISTRAR, user, ANSWER)
    with closing(Connection(broker, user, Inbox(limits_senders=False), [topic], logs_losses=False)) as connection:
        try:
            connection.open(reconnects=False)
        except CertificateRefusedError:
            return False
    return True
