"""MQTT topics. A sender is identified by its topic, never by its payload, so that a broker can enforce identity."""

from dataclasses import dataclass

from fedwatt_wire.errors import FedwattError
from fedwatt_wire.messages import NAME

PROTOCOL = 1
DEFAULT_FLEET = "default"
UP, DOWN, PEER = "up", "down", "peer"  # to the coordinator, from the coordinator, and from device to device
REGISTRAR = "registrar"  # to and from the registrar, by the common name in a client's certificate
# These take the place of a device's name in a topic, to address all devices, coordinators or aggregators. No device's
# name can start with an underscore.
EVERYONE, COORDINATORS, AGGREGATORS = "_all", "_coordinators", "_aggregators"
_AGGREGATOR_PREFIX = "_aggregator-"  # without a dot, which some brokers refuse in a topic, or take for a slash


def aggregator_address(name: str) -> str:
    """Return what stands for the aggregator `name` in topics and in the ledger. No device can have that name."""
    return _AGGREGATOR_PREFIX + name


def is_aggregator(address: str) -> bool:
    return address.startswith(_AGGREGATOR_PREFIX) and bool(NAME.holds(aggregator_name(address)))


def aggregator_name(address: str) -> str:
    return address.removeprefix(_AGGREGATOR_PREFIX)


def check_name(what: str, name: str) -> str:
    """Return `name`, or raise if it cannot be part of a topic. `what` says in the error whose name it is."""
    if not NAME.holds(name):
        raise FedwattError(f"{what} {name!r} cannot be used: it must be {NAME.meaning}")
    return name


@dataclass(frozen=True)
class Topics:
    """The topics of one fleet: `fedwatt/1/<fleet>/<up or down>/<device>/<kind>`."""

    fleet: str = DEFAULT_FLEET

    def __post_init__(self) -> None:
        check_name("the fleet name", self.fleet)

    def of(self, direction: str, device: str, kind: str = "+") -> str:
        """Return a topic between a device and the coordinator. "+" is MQTT's wildcard."""
        return f"fedwatt/{PROTOCOL}/{self.fleet}/{direction}/{device}/{kind}"

    def between(self, receiver: str, sender: str = "+", kind: str = "+") -> str:
        """Return a topic from one device to another: `fedwatt/1/<fleet>/peer/<receiver>/<sender>/<kind>`."""
        return self.of(f"{PEER}/{receiver}", sender, kind)

    def of_transfers(self, direction: str, device: str) -> list[str]:
        """Return the topics of a device's file transfers, in one direction."""
        return [self.of(direction, device, kind) for kind in ("want", "chunk")]

    @staticmethod
    def is_between_devices(topic: str) -> bool:
        return topic.split("/")[3] == PEER

    @staticmethod
    def parse(topic: str) -> tuple[str, str]:
        """Return the device and the kind that end a fedwatt topic. Between two devices, that device is the sender."""
        device, kind = topic.split("/")[-2:]
        return device, kind
