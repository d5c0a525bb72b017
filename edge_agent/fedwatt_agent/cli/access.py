"""The options that say which broker to use and how to log in."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

from fedwatt_common.console import PATH, with_options
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import DEFAULT_BROKER, KEEPALIVE_S, Broker, tls_from_files
from fedwatt_wire.identity import Identity
from fedwatt_wire.topics import DEFAULT_FLEET, Topics

allow_plain_option = click.option("--allow-plain", is_flag=True, help="Allow unencrypted mqtt:// to another machine.")
identity_option = click.option(
    "--identity",
    type=PATH,
    envvar="FEDWATT_IDENTITY",
    show_envvar=True,
    help="The file from `fedwatt-agent enroll`, or from `fedwatt enroll`.",
)
_KEEPALIVE = click.IntRange(5, 3600)
_OPTIONS = (
    click.option(
        "--broker",
        envvar="FEDWATT_BROKER",
        metavar="URL",
        show_envvar=True,
        help=f"mqtt://, mqtts:// or wss://, with USER:PASSWORD@ if needed. [default: the fleet's, or {DEFAULT_BROKER}]",
    ),
    click.option("--fleet", help=f"The fleet's name, if several share a broker. [default: {DEFAULT_FLEET}]"),
    click.option("--ca", type=PATH, help="The CA certificate of an existing broker. [default: the system's]"),
    click.option("--cert", type=PATH, help="A client certificate for an existing broker, in PEM."),
    click.option("--key", type=PATH, help="The private key for --cert. [default: in the same file]"),
    click.option("--keepalive-s", type=_KEEPALIVE, default=KEEPALIVE_S, show_default=True, help="MQTT's keepalive."),
    allow_plain_option,
)


@dataclass(frozen=True)
class Access:
    """The values of the options for reaching a broker."""

    broker: str | None
    fleet: str | None
    ca: Path | None
    cert: Path | None
    key: Path | None
    keepalive_s: int
    allow_plain: bool

    def arguments(self) -> list[str]:
        """Return these options as arguments for a child in any folder, without `broker`, which may hold a password."""
        files = {"ca": self.ca, "cert": self.cert, "key": self.key}
        values = {"fleet": self.fleet, "keepalive-s": self.keepalive_s}
        values |= {name: str(path.absolute()) for name, path in files.items() if path}
        arguments = [f"--{name}={value}" for name, value in values.items() if value is not None]
        return [*arguments, "--allow-plain"] if self.allow_plain else arguments

    def route(self, identity: Identity | None = None) -> tuple[Broker, Topics]:
        """Return the broker and the fleet's topics. An `identity` names its own fleet and has its own keys."""
        has_files = self.ca or self.cert or self.key
        if identity is None:
            tls = tls_from_files(self.ca, self.cert, self.key) if has_files else None
            broker = Broker.parse(self.broker or DEFAULT_BROKER, allow_plain=self.allow_plain, tls=tls)
            fleet = DEFAULT_FLEET if self.fleet is None else self.fleet
        else:
            broker, fleet = identity.broker(self.broker), identity.header.fleet
            if has_files or self.fleet not in (None, fleet):
                raise FedwattError(
                    "an enrolled identity has its own fleet and keys; drop --fleet, --ca, --cert and --key"
                )
        return replace(broker, keepalive_s=self.keepalive_s, authority_file=self.ca), Topics(fleet)

    def device_route(self, identity_file: Path | None, name: str | None) -> tuple[Broker, Topics, str | None]:
        """Return a device's broker, topics and name. The name is None if neither --id nor an identity gives one."""
        identity = Identity.load(identity_file) if identity_file else None
        if identity and name not in (None, identity.header.name):
            raise FedwattError(f"{identity_file}: it is the identity of {identity.header.name}; drop --id")
        return *self.route(identity), identity.header.name if identity else name


def access_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options for reaching a broker to a command, which gets them as one argument, `access`."""

    @functools.wraps(command)
    def gathering(**options: Any) -> Any:
        access = Access(**{field.name: options.pop(field.name) for field in fields(Access)})
        return command(access=access, **options)

    return with_options(*_OPTIONS)(gathering)
