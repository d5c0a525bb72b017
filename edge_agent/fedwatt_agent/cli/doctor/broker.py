"""The checks that use the network: of the broker, the device's certificate and the coordinator."""

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import closing

from fedwatt_agent.cli.doctor.check import Check
from fedwatt_agent.cli.options import Options
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.enrollment.renewal import Renewer
from fedwatt_wire.identity import Identity, date_of, is_exposed
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import Call, Device, Hello, Power, Release
from fedwatt_wire.planning import Alive

# How long to wait for a coordinator's answer, and for a message that this device sends to itself.
ANSWER_WITHIN_S, ECHO_WITHIN_S = 2.0, 5.0
# A check-in must describe a device. The doctor never trains, so any valid description will do.
_PLACEHOLDER_DEVICE = Device("doctor", None, 1, Power((1, 1), 1, 1, "imputed", "imputed"))


def check_broker(options: Options) -> Iterator[Check]:
    """Check that the broker admits this device and passes its messages, and whether a coordinator is serving."""
    if not options.identity and not options.access.broker:
        yield Check("broker", "note", "not checked; give --identity or --broker")
        return
    broker, topics, name = options.access.device_route(options.identity, options.name)
    if options.identity and is_exposed(options.identity):
        yield Check("identity", "note", f"others can read {options.identity}; move it to a private folder")
    name = name or f"doctor-{secrets.token_hex(4)}"
    with closing(Link(broker, topics, f"{topics.fleet}.{name}", name)) as link:
        link.open(reconnects=False)  # or this and a running agent of that name would keep evicting each other
        # With no run, it gets no work. A task calls it to its run, and a service without one for it ends its "session".
        link.send(name, Hello(_PLACEHOLDER_DEVICE, session="doctor"))
        is_served = _receives(link, (Call, Release), ANSWER_WITHIN_S)
        # MQTT 3.1.1 does not report a message that the access rules drop, so the device tests them by writing to
        # itself, which needs no coordinator. It does so only if it is enrolled, as fedwatt's own rules allow this.
        # Another broker may forbid it, or hang up for it.
        is_blocked = broker.is_enrolled and not is_served and not _receives_own_message(link, name)
        if is_blocked and not link.is_online:
            raise FedwattError(f"{broker} hung up; stop any agent that runs as {name}, and try again")
    if is_blocked:
        raise FedwattError(
            f"{broker} lets {name} connect, but passes none of its messages; if `fedwatt status` lists it as revoked, "
            "get a new identity from `fedwatt enroll`, or else restart the broker"
        )
    encryption = ", without encryption" if broker.scheme == "mqtt" else ""
    yield Check("broker", "ok", f"{broker} admits {name}{encryption}")
    if broker.identity:
        yield from _certificate(broker.identity, broker)
    if is_served:
        yield Check("coordinator", "ok", f"one is serving the fleet {topics.fleet!r}")
    else:
        hint = "" if broker.is_enrolled else ", or check --fleet and the access rules"
        if not broker.is_enrolled and "." in topics.fleet + name:
            hint += ". Some brokers, such as RabbitMQ, pass on no message from a name with a dot"
        yield Check("coordinator", "note", f"none answers; start `fedwatt serve` or `fedwatt service`{hint}")


def _certificate(identity: Identity, broker: Broker) -> Iterator[Check]:
    """Check that a certificate which expires can be renewed, and renew it if that is due."""
    try:
        Renewer(identity, broker).renew()
    except FedwattError as error:
        yield Check("certificate", "note", f"it works for now, but cannot be renewed: {error}")
        return
    if renewal := identity.header.renewal:
        found = f"valid until {date_of(renewal.expires_unix_s)}, and renews itself from {date_of(renewal.due_unix_s)}"
        if not os.access(identity.path.resolve().parent, os.W_OK):
            found += f"; {identity.path} cannot be replaced, so the agent will then fetch it at each start"
        yield Check("certificate", "ok", found)


def _receives(link: Link, kind: type | tuple[type, ...], within_s: float) -> bool:
    """Wait for a message of this kind, and return whether one came in time."""
    deadline_s = time.monotonic() + within_s
    while (left_s := deadline_s - time.monotonic()) > 0:
        if any(isinstance(event, Received) and isinstance(event.message, kind) for event in link.poll(left_s)):
            return True
    return False


def _receives_own_message(link: Link, name: str) -> bool:
    """Send this device a message, and return whether it arrives. `Alive` is just a small device-to-device message."""
    link.send(name, Alive("doctor"), peer=name)
    return _receives(link, Alive, ECHO_WITHIN_S)
