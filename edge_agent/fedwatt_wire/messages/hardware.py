"""What a device tells the coordinator about its hardware and location."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fedwatt_wire.schema import Count, Rule, Text, between, choose_by_key, matching, omit_if_default

Watts = Annotated[float, Rule("above 0 and at most 10,000", lambda watts: 0 < watts <= 10_000)]
# `Spread` and `Basis` are explained in the docstring of `Power`.
Spread = tuple[Annotated[float, between(0, 1)], Annotated[float, between(1, 100)]]
Country = Annotated[str, matching("[A-Z]{2}", "an ISO 3166 alpha-2 code")]
Threads = Annotated[int, between(1, 1024)]
Basis = Literal["profile", "imputed"]


@dataclass(frozen=True)
class Power:
    """A device's power model, in watts.

    `cpu_w[k]` is the draw with k busy cores. `rx_w` and `tx_w` are the radio's draw while it receives and transmits. A
    basis says whether the figures come from the device's own power profile or are imputed (estimated). A spread is the
    two factors that give the figures' likely range: (0.5, 2) means from half to double.

    `paper_w` is the watts of (CPU, receiving, transmitting) by the formula of Yousefpour et al., "Green Federated
    Learning", which a user may choose instead.
    """

    cpu_w: Annotated[tuple[Watts, ...], Rule("2 to 1,025 values", lambda curve: 2 <= len(curve) <= 1025)]
    rx_w: Watts
    tx_w: Watts
    cpu_basis: Basis
    radio_basis: Basis
    cpu_spread: Spread = (1.0, 1.0)
    radio_spread: Spread = (1.0, 1.0)
    paper_w: tuple[Watts, Watts, Watts] | None = None


@dataclass(frozen=True)
class Standby:
    """What a device draws while it is switched on and idle. `basis` and `spread` are as in `Power`."""

    watts: Watts
    basis: Basis
    spread: Spread = (1.0, 1.0)


@dataclass(frozen=True, slots=True)  # a coordinator holds one for each device
class Device:
    """What a device tells the coordinator about its hardware and location, so that its sessions can be priced.

    `zone` names its electricity grid, where that is smaller than its country.
    """

    model: Text
    country: Country | None
    threads: Threads
    power: Power
    memory_bytes: Count = 0  # 0 if unknown
    zone: Text | None = None
    standby: Standby | None = None


omit_if_default(Device, "zone", "standby")


@dataclass(frozen=True)
class UnpricedDevice:
    """What a client that cannot know its watts, such as a browser, says in place of a `Device`.

    The coordinator looks its `model` up. Without a `country`, that follows from the `time_zone`, such as Europe/Paris.
    """

    model: Text
    country: Country | None
    threads: Threads
    memory_bytes: Count = 0
    zone: Text | None = None
    time_zone: Text | None = None


choose_by_key("power", Device, UnpricedDevice)
