"""Generates Mosquitto's configuration and access rules for a fleet.

Both come from the fleet's `Register`, which holds its name, its broker's addresses and its enrolled devices.
"""

from collections.abc import Iterator
from pathlib import Path

from fedwatt_coordinator.fleet.page import LOOPBACK
from fedwatt_coordinator.fleet.register import Register
from fedwatt_wire.broker import is_loopback
from fedwatt_wire.enrollment.messages import ANSWER, ENROLL, RENEW
from fedwatt_wire.topics import AGGREGATORS, COORDINATORS, DOWN, EVERYONE, REGISTRAR, UP, Topics, aggregator_address

CONFIG_FILE, RULES_FILE, CUSTOM_FOLDER = "mosquitto.conf", "access.acl", "conf.d"
AUTHORITY_FILE, REVOKED_FILE, BROKER_FILE = "authority.crt", "revoked.crl", "broker.pem"
# The listeners trust a copy of the authority's certificate which excludes the revoked devices by name. Unlike the
# revocation list, that also works on WebSockets, and for renewed certificates. The listeners present the whole chain,
# or OpenSSL would complete it with that copy, and send the revoked names to every client.
EXCLUDING_AUTHORITY_FILE, BROKER_CHAIN_FILE = "excluding-authority.crt", "broker-chain.pem"
OBSOLETE_FILES = "websocket-authority.crt", "websocket-broker.pem"  # the former names of those two
COORDINATOR_USER, REGISTRAR_USER = "_coordinator", "_registrar"  # no device's name can start with an underscore

# Templates of mosquitto.conf: the general settings, and those of one listener. `own` is the folder for users' settings.
_SETTINGS = """\
# fedwatt rewrites this file. Put your own settings in a .conf file in {own}.
# Started as root, it would otherwise become a user that may not read its key.
user root
allow_anonymous false
acl_file {folder}/{rules}
set_tcp_nodelay true
max_packet_size 131072
max_inflight_messages 64
# What exceeds these is dropped in silence. Every device may answer the coordinator at once.
max_queued_messages 50000
max_queued_bytes 67108864
persistence false
retain_available false
persistent_client_expiration 1h
connection_messages false
log_dest stderr
log_type error
log_type information
log_timestamp false
include_dir {own}
"""
_LISTENER = """
listener {address}
protocol {protocol}
cafile {folder}/{authority}
certfile {folder}/{broker}
keyfile {folder}/{broker}
require_certificate true
use_identity_as_username true
# A client that chose its own id could evict another.
use_username_as_clientid true
"""


def _listeners(register: Register, folder: Path) -> Iterator[str]:
    """Yield the settings of each listener. They bind to loopback if all hosts are local, else to every interface."""
    # An empty host means every interface.
    bind_hosts = sorted({*register.hosts, LOOPBACK} - {"localhost"}) if all(map(is_loopback, register.hosts)) else [""]
    files = {"folder": folder, "authority": EXCLUDING_AUTHORITY_FILE, "broker": BROKER_CHAIN_FILE}
    for protocol, port in ("mqtt", register.port), ("websockets", register.wss_port):
        for host in bind_hosts if port else ():  # a fleet that offers no WebSockets has no port for them
            yield _LISTENER.format(address=f"{port} {host}".strip(), protocol=protocol, **files)
            # On a WebSocket listener, Mosquitto 2.0 ignores this setting at first, and crashes after a reload.
            if protocol == "mqtt":
                yield f"crlfile {folder / REVOKED_FILE}\n"
            if host and ":" not in host:
                yield "socket_domain ipv4\n"  # without this, a WebSocket listener ignores an IPv4 address


def configuration(register: Register, folder: Path) -> str:
    """Return the text of mosquitto.conf, for a broker whose files are in `folder`."""
    settings = _SETTINGS.format(folder=folder, rules=RULES_FILE, own=folder / CUSTOM_FOLDER)
    return settings + "".join(_listeners(register, folder))


def device_topics(topics: Topics, name: str) -> tuple[list[str], list[str]]:
    """Return the topic filters that the device `name` may read, and those that it may write."""
    reads = [topics.of(DOWN, name), topics.of(DOWN, EVERYONE), topics.between(name)]
    return reads, [topics.of(UP, name), topics.between("+", name)]


def aggregator_topics(topics: Topics, name: str) -> tuple[list[str], list[str]]:
    """Return the topics that an aggregator may read, and those that it may write.

    Of the devices' topics it has only those of file transfers.
    """
    address, between = aggregator_address(name), ("fetch", "chunk")
    reads = [topics.of(DOWN, address), topics.of(DOWN, AGGREGATORS), topics.between(address)]
    writes = [topics.of(UP, address), *(topics.between("+", address, kind) for kind in between)]
    return reads + topics.of_transfers(UP, "+"), writes + topics.of_transfers(DOWN, "+")


def access_rules(register: Register) -> str:
    """Return the access control list, which confines each device to its own topics. All else is denied."""
    topics = Topics(register.name)
    # Each user has (topics to read, topics to write). UP is from a device to the coordinator, and DOWN the reverse.
    # `between(receiver, sender)` is from device to device, for I-EPOS. "+" is MQTT's wildcard for any name.
    users = {COORDINATOR_USER: ([topics.of(UP, "+"), topics.of(DOWN, COORDINATORS)], [topics.of(DOWN, "+")])}
    requests = [topics.of(REGISTRAR, "+", kind) for kind in (ENROLL, RENEW)]
    users[REGISTRAR_USER] = requests, [topics.of(REGISTRAR, "+", ANSWER)]
    for name, member in register.enrolled.items():
        users[member.user] = (aggregator_topics if member.is_aggregator else device_topics)(topics, name)
    # A pattern holds for every client, with "%u" as its own name. Code and renewal certificates have no other rule.
    lines = [f"pattern write {topics.of(REGISTRAR, '%u', kind)}" for kind in (ENROLL, RENEW)]
    lines += [f"pattern read {topics.of(REGISTRAR, '%u', ANSWER)}", ""]
    for user, (reads, writes) in users.items():
        lines += [f"user {user}", *(f"topic read {t}" for t in reads), *(f"topic write {t}" for t in writes), ""]
    return "\n".join(lines) + "\n"
