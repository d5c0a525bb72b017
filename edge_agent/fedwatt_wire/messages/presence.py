"""The messages that say which devices and which coordinator are online."""

from dataclasses import dataclass
from typing import Annotated

from fedwatt_wire.messages.hardware import Device, UnpricedDevice
from fedwatt_wire.messages.names import DEFAULT_DATASET, Name
from fedwatt_wire.schema import Amount, Count, Rule, Text, omit_if_default

HELLO_EVERY_S = 20.0
DECLINED = "declined: "  # starts the reason why a device rules out a run, in a `Decline` or in `idle`
MAX_CAPABILITIES, MAX_CAPABILITY_CHARS = 128, 80
MAX_LISTED = 64  # datasets, tags, declined runs or final models in one `Hello`
_FEW = Rule(f"at most {MAX_LISTED} entries", lambda entries: len(entries) <= MAX_LISTED)
# One rule for the whole list is cheaper to check than a rule for each name, and devices say hello often.
_FEW_SHORT_NAMES = Rule(
    f"at most {MAX_CAPABILITIES} names of at most {MAX_CAPABILITY_CHARS} characters",
    lambda names: len(names) <= MAX_CAPABILITIES and max(map(len, names), default=0) <= MAX_CAPABILITY_CHARS,
)


@dataclass(frozen=True)
class Call:
    """The coordinator names its run and asks devices to check in at once.

    A call that `has_census` comes with a `Census`, and is only for the clients that do not know that message.
    """

    run: Name
    has_census: bool = False


omit_if_default(Call, "has_census")


@dataclass(frozen=True)
class Decline:
    """A device will not work for this `run`, though it may for others. `reason` says nothing about its data."""

    run: Name
    reason: Text


@dataclass(frozen=True, slots=True)  # a coordinator holds one for each device
class Hello:
    """A device checks in. It names the last run that it heard of, and the session that it is in, if any.

    `idle` says why the device cannot train now, such as "on battery", and is empty if it can. Under a green schedule,
    `day` names the planned day for which the device has a training window, and `is_in_window` says whether that window
    is open now.

    `instance` is a random token for one start of the agent, which tells apart two agents with the same name.
    `capabilities` lists what the device can do; see `fedwatt_wire.capabilities`. An older agent sends none, which
    stands for a fixed set.

    `finals` has the tags of the final models that the device keeps, and `final` that of the latest. While it
    `is_metered`, it is not sent another.

    A task chooses its devices by their `datasets` and `tags`. `version` is the client's release of fedwatt.

    `serial` numbers the check-ins of a client that can be quiet, so that `Noted` can say which one it answers.
    """

    device: Device | UnpricedDevice
    run: Name | None = None
    session: Name | None = None
    idle: Text = ""
    day: Name | None = None
    is_in_window: bool = False
    instance: Name | None = None
    capabilities: Annotated[tuple[str, ...], _FEW_SHORT_NAMES] | None = None
    final: Name | None = None
    is_metered: bool = False
    datasets: Annotated[tuple[Name, ...], _FEW] = (DEFAULT_DATASET,)
    tags: Annotated[tuple[Name, ...], _FEW] = ()
    version: Text = ""
    declines: Annotated[tuple[Decline, ...], _FEW] = ()
    finals: Annotated[tuple[Name, ...], _FEW] = ()
    serial: Count | None = None


omit_if_default(Hello, "final", "is_metered", "datasets", "tags", "version", "declines", "finals", "serial")


@dataclass(frozen=True)
class Noted:
    """The coordinator has this `instance`'s check-in number `serial`, so the device may be quiet until it has news.

    It is to check in again within `refresh_s` all the same. `census` is the latest census, in which it is now counted.
    It waits `delay_s` before it answers another, and before it reconnects, so that a fleet returns at a steady rate.
    """

    instance: Name
    serial: Count
    census: Name
    delay_s: Amount
    refresh_s: Amount


@dataclass(frozen=True)
class Census:
    """The coordinator has started or reconnected, and asks each device to check in once. Repeats have the same name."""

    name: Name


@dataclass(frozen=True)
class Probe:
    """The coordinator asks whether this `instance` of a device is still there. It answers by checking in at once.

    With `retry`, the device also drops its decline of that run, whose task may have been mended since.
    """

    instance: Name
    retry: Name | None = None


omit_if_default(Probe, "retry")


@dataclass(frozen=True)
class Bye:
    """A device has gone offline. The broker also sends this for a device whose connection dies, as its MQTT will."""


@dataclass(frozen=True)
class Refusal:
    """The coordinator will not work with this `instance` of a device, as another agent holds its name."""

    instance: Name
    detail: Text = ""


@dataclass(frozen=True)
class Claim:
    """A message between coordinators, which keeps two of them from serving one fleet.

    A coordinator that is starting sends it with `serving=False`. Any that already serves the fleet answers with
    `serving=True`. `instance` is the sender's random token.
    """

    instance: Name
    serving: bool
