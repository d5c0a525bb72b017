"""Waits until Mosquitto has reloaded its files, and disconnects revoked clients. It has no command for either.

Both work by connecting to it. MQTT has a broker drop a client when another connects with its id, and here the id is the
certificate's common name. So the server connects once under each revoked name.
"""

import time
from collections.abc import Collection
from contextlib import closing, suppress
from dataclasses import replace

from cryptography import x509
from cryptography.x509.oid import NameOID

from fedwatt_coordinator.fleet.authority import Authority
from fedwatt_coordinator.fleet.page import LOOPBACK
from fedwatt_coordinator.fleet.register import Register
from fedwatt_wire import FedwattError
from fedwatt_wire.connection import CertificateRefusedError, Connection
from fedwatt_wire.enrollment.code import x509_name
from fedwatt_wire.enrollment.messages import ANSWER
from fedwatt_wire.inbox import Inbox
from fedwatt_wire.topics import REGISTRAR, Topics

SUPERVISOR_USER = "_supervisor"
HANDSHAKE_WITHIN_S = 15  # the MQTT library takes this limit from the keepalive
EVICT_WITHIN_S = 10.0  # `fedwatt revoke` is waiting, and for hundreds of devices a restart is quicker
# The authority excludes the subjects that start with a revoked common name. With this in front, one gets past.
_EVICTOR = x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, "eviction")


def await_reload(authority: Authority, register: Register) -> None:
    """Return once Mosquitto has acted on a SIGHUP, or has failed to answer. It ignores another SIGHUP until then.

    It has one thread, and reloads between two rounds of network events. Logging in takes several rounds.
    """
    with suppress(FedwattError):
        _is_admitted(authority, register, x509_name(SUPERVISOR_USER))


def evict(authority: Authority, register: Register, users: Collection[str]) -> bool:
    """Disconnect these revoked common names, if every listener refuses them. Return whether that worked in time."""
    if not users:
        return True
    deadline_s = time.monotonic() + EVICT_WITHIN_S
    try:
        # One file excludes them all, so one name shows whether a listener has read it.
        for over_websockets in {False, bool(register.wss_port)}:
            if _is_admitted(authority, register, x509_name(min(users)), over_websockets):
                return False
        subjects = (x509.Name([_EVICTOR, *x509_name(user)]) for user in users)
        return all(time.monotonic() < deadline_s and _is_admitted(authority, register, each) for each in subjects)
    except FedwattError:
        return False


def _is_admitted(authority: Authority, register: Register, subject: x509.Name, over_websockets: bool = False) -> bool:
    """Connect with a new certificate for `subject`, and return whether the broker took it."""
    broker = authority.log_in(subject, register.url(over_websockets, LOOPBACK))
    broker = replace(broker, keepalive_s=HANDSHAKE_WITHIN_S)
    # A connection needs a client id, which the broker replaces, and a topic, on which nothing arrives.
    topic = Topics(register.name).of(REGISTRAR, SUPERVISOR_USER, ANSWER)
    connection = Connection(broker, SUPERVISOR_USER, Inbox(limits_senders=False), [topic], logs_losses=False)
    with closing(connection):
        try:
            connection.open(reconnects=False)
        except CertificateRefusedError:
            return False
    return True
