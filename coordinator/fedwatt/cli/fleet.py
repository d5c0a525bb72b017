"""Commands that manage a fleet's certificates and its broker: `init`, `enroll`, `revoke` and `broker`."""

import logging
import socket
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedwatt.connection import DEFAULT_FOLDER, open_folder
from fedwatt_common import console, logs
from fedwatt_common.console import PATH, json_option, print_json
from fedwatt_wire import FedwattError
from fedwatt_wire.identity import date_of
from fedwatt_wire.topics import DEFAULT_FLEET

if TYPE_CHECKING:
    from fedwatt_coordinator.fleet.folder import FleetFolder
    from fedwatt_coordinator.fleet.register import Register

log = logging.getLogger(__name__)

DEFAULT_PORT = 8883
PORT = click.IntRange(1, 65535)

fleet_dir_option = click.option(
    "--fleet-dir",
    type=PATH,
    envvar="FEDWATT_FLEET_DIR",
    show_envvar=True,
    help=f"The folder from `fedwatt init`. [default: ./{DEFAULT_FOLDER}]",
)
# A name that is given twice counts once.
names_argument = click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, callback=lambda _, __, names: tuple(dict.fromkeys(names))
)


def _apply_to_broker(folder: "FleetFolder") -> bool:
    """Wait until the fleet's broker has applied a change to the folder. Return whether the broker is running."""
    from fedwatt_coordinator.fleet.supervisor import await_broker

    return await_broker(folder)


def _expiry(unix_s: int) -> str:
    return f"{'expires' if unix_s > time.time() else 'expired'} on {date_of(unix_s)}"


def show_fleet(register: "Register", as_json: bool, **more: object) -> None:
    """Print a fleet's broker and devices. `more` holds further keys for the JSON."""
    urls = [*dict.fromkeys([register.url(), register.url(over_websockets=True)])]  # one URL if both are the same
    members = {"enrolled": sorted(register.enrolled), "revoked": sorted(register.revoked)}
    certificates = {
        name: each.expires_unix_s for name, each in sorted(register.enrolled.items()) if each.expires_unix_s
    }
    codes = {name: code.expires_unix_s for name, code in sorted(register.unused_codes.items())}
    if as_json:
        expiries = {"certificate_expires_unix_s": certificates, "code_expires_unix_s": codes}
        print_json({"fleet": register.name, "brokers": urls, **members, **expiries, **more})
        return
    click.echo(f"The fleet {register.name!r} has its broker at {' and '.join(urls)}.")
    for title, names in members.items():
        if names:
            click.echo(f"{title.capitalize()}: {', '.join(names)}")
    for name, unix_s in certificates.items():
        click.echo(f"{name}'s certificate {_expiry(unix_s)}, and is renewed when the device is online.")
    for name, unix_s in codes.items():
        click.echo(f"{name}'s code is unused, and {_expiry(unix_s)}.")


@click.command()
@click.option(
    "--host",
    "hosts",
    multiple=True,
    help="A name or address at which devices reach this machine. Devices use the first. [default: host name]",
)
@click.option("--port", type=PORT, envvar="FEDWATT_PORT", show_envvar=True, help=f"[default: {DEFAULT_PORT}]")
@click.option("--wss-port", type=click.IntRange(0, 65535), help="A port for WebSockets, such as 443, or 0 for none.")
@click.option("--fleet", help=f"The fleet's name in MQTT topics. [default: {DEFAULT_FLEET}]")
@fleet_dir_option
@json_option
def init(
    hosts: tuple[str, ...],
    port: int | None,
    wss_port: int | None,
    fleet: str | None,
    fleet_dir: Path | None,
    as_json: bool,
) -> None:
    """Make a fleet's certificate authority and broker configuration. A rerun changes only the options given."""
    folder = open_folder(fleet_dir)
    # The register holds the fleet's settings and its devices' names. Options that were not given keep their values.
    old = folder.register() if folder.register_file.exists() else None
    if old:
        fleet, hosts, port = fleet or old.name, hosts or old.hosts, port or old.port
        wss_port = old.wss_port if wss_port is None else wss_port
    hosts = hosts or (socket.gethostname(),)
    # A --wss-port of 0 turns WebSockets off, which the register records as None.
    register = folder.init(fleet or DEFAULT_FLEET, hosts, port or DEFAULT_PORT, wss_port or None)
    try:
        _apply_to_broker(folder)
    except FedwattError as error:
        if old:  # undo the change, so that a running broker comes back
            folder.init(old.name, old.hosts, old.port, old.wss_port)
        raise FedwattError(f"{error}. Nothing was changed.") from None
    show_fleet(register, as_json, folder=str(folder.path))
    if old and old.enrolled and (old.hosts[0] not in register.hosts or old.port != register.port):
        log.warning("enrolled devices still look for %s; give their agents --broker %s", old.url(), register.url())
    elif not old:
        log.info("its keys are in %s, so keep a copy of that; next, run `fedwatt enroll NAME --code`", folder.path)


@click.command()
@names_argument
@click.option("--code", "by_code", is_flag=True, help="Print a one-time code, with which the device makes its own key.")
@click.option("--valid-hours", type=float, help="How long a code can be used. [default: 24]")
@click.option("--out", type=PATH, help="Without --code, the folder for the files. [default: the current one]")
@click.option("--websockets", is_flag=True, help="For a device whose network allows only the fleet's --wss-port.")
@fleet_dir_option
@json_option
def enroll(
    names: tuple[str, ...],
    by_code: bool,
    valid_hours: float | None,
    out: Path | None,
    websockets: bool,
    fleet_dir: Path | None,
    as_json: bool,
) -> None:
    """Admit devices. With --code, print for each a code to give to `fedwatt-agent enroll` on the device.

    Without it, make each device's key here, and write it into an identity file, NAME.fedwatt.
    """
    if by_code and out:
        raise click.UsageError("--code writes no files; give --out to `fedwatt-agent enroll` on the device")
    if valid_hours is not None and not by_code:
        raise click.UsageError("--valid-hours is for codes; add --code")
    folder = open_folder(fleet_dir)
    if by_code:
        _print_codes(folder, names, websockets, valid_hours, as_json)
        return
    paths = folder.enroll(names, out or Path(), websockets)
    _apply_to_broker(folder)
    if as_json:
        print_json({"identities": {name: str(path) for name, path in paths.items()}})
    else:
        click.echo(f"Wrote {', '.join(map(str, paths.values()))}. Each holds a secret key: move it to its device.")


def _print_codes(
    folder: "FleetFolder", names: tuple[str, ...], websockets: bool, valid_hours: float | None, as_json: bool
) -> None:
    """Issue a code for each device, and print one to a line."""
    from fedwatt_coordinator.fleet.folder import DEFAULT_CODE_HOURS

    codes = folder.issue_codes(names, websockets, DEFAULT_CODE_HOURS if valid_hours is None else valid_hours)
    is_running, [expires_unix_s] = _apply_to_broker(folder), {code.expires_unix_s for code in codes.values()}
    if as_json:
        texts = {name: code.text() for name, code in codes.items()}
        print_json({"codes": texts, "expires_unix_s": expires_unix_s, "broker_running": is_running})
        return
    for name, code in codes.items():
        click.echo(f"{name}: {code.text()}")
    first = "Then" if is_running else "Start `fedwatt serve` or `fedwatt broker`, and then"
    click.echo(
        f"Each code admits whoever uses it first, until {date_of(expires_unix_s)}, so pass it on privately. "
        f"{first} run `fedwatt-agent enroll CODE` on the device, or give the installer --code CODE.",
        err=True,
    )


@click.command()
@names_argument
@fleet_dir_option
@json_option
def revoke(names: tuple[str, ...], fleet_dir: Path | None, as_json: bool) -> None:
    """Shut devices out for good, also while they are connected, and withdraw their unused codes."""
    folder = open_folder(fleet_dir)
    folder.revoke(names)
    is_running = _apply_to_broker(folder)
    if as_json:
        print_json({"revoked": names, "broker_running": is_running})
    else:
        effect = "The broker has hung up on them." if is_running else "If you run Mosquitto yourself, restart it."
        click.echo(f"Revoked {', '.join(names)}. {effect}")


@click.command()
@fleet_dir_option
@logs.format_option
def broker(fleet_dir: Path | None) -> None:
    """Run the fleet's Mosquitto until stopped, so that devices can enrol and stay connected between runs."""
    folder, stopped = open_folder(fleet_dir), threading.Event()
    from fedwatt_coordinator.fleet.registrar import Registrar
    from fedwatt_coordinator.fleet.supervisor import Supervisor

    with console.stopping_on_signals(stopped.set), Supervisor(folder).running(), Registrar(folder).running():
        stopped.wait()
