"""The options that `fedwatt aggregator` and `fedwatt keeper` share, as members of a fleet that are not devices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from fedwatt.extras import require
from fedwatt_agent.cli.access import Access, access_options, identity_option
from fedwatt_agent.cli.options import default_state_root
from fedwatt_agent.device.description import describe_device
from fedwatt_common.console import PATH, with_options
from fedwatt_wire.broker import Broker
from fedwatt_wire.messages import Device
from fedwatt_wire.topics import Topics, check_name

Command = Callable[..., None]


@dataclass(frozen=True)
class Membership:
    """Under which name an aggregator or a keeper connects, where it keeps its files, and what prices its work."""

    name: str
    broker: Broker
    topics: Topics
    folder: Path
    watts: float | None
    country: str | None
    zone: str | None

    def describe_machine(self) -> Device:
        return describe_device(1, country=self.country, use_sensors=False, watts=self.watts, zone=self.zone).device


def member_options(role: str, *, name_help: str, state_help: str) -> Callable[[Command], Command]:
    """Add the shared options to the command for a `role`, which gets them checked, as its first argument."""
    add_options = with_options(
        identity_option,
        access_options,
        click.option("--id", "name", metavar="NAME", help=f"{name_help} [default: the identity's]"),
        click.option("--state", type=PATH, help=f"{state_help} [default: the user's state folder]"),
        click.option(
            "--watts", type=float, metavar="W", help="What this machine draws while it works. [default: imputed]"
        ),
        click.option(
            "--country", help="Name or ISO code, for carbon intensity. [default: the zone's, or the world average]"
        ),
        click.option(
            "--zone", metavar="NAME", help="The electricity grid, such as US-CAL-CISO. [default: the country's]"
        ),
    )

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathering(identity: Path | None, access: Access, name: str | None, state: Path | None, **rest: Any) -> None:
            require("coordinator")
            broker, topics, name = access.device_route(identity, name)
            if name is None:
                raise click.UsageError(
                    f"give the {role}'s --identity, or on a broker without identities a name in --id"
                )
            check_name(f"the {role}'s name", name)
            folder = state or default_state_root() / topics.fleet / f"_{role}-{name}"
            pricing = {key: rest.pop(key) for key in ("watts", "country", "zone")}
            command(Membership(name, broker, topics, folder, **pricing), **rest)

        return add_options(gathering)

    return decorate
