"""Commands that set a fleet up and run its broker: `init` and `broker`."""

import logging
import socket
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedwatt.cli.fleet_status import show_fleet
from fedwatt.connection import DEFAULT_FOLDER, open_folder
from fedwatt_common import console, logs
from fedwatt_common.console import PATH, json_option
from fedwatt_wire import FedwattError
from fedwatt_wire.topics import DEFAULT_FLEET

if TYPE_CHECKING:
    from fedwatt_coordinator.fleet.folder import FleetFolder
    from fedwatt_coordinator.fleet.page import Page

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


def apply_to_broker(folder: "FleetFolder") -> bool:
    """Wait until the fleet's broker has applied a change to the folder. Return whether the broker is running."""
    from fedwatt_coordinator.fleet.supervisor import await_broker

    return await_broker(folder)


def apply_to_gateway(folder: "FleetFolder") -> bool:
    """Wait until the fleet's page is served with its current settings, and return whether it is. Log any fault."""
    from fedwatt_coordinator.gateway import vendor
    from fedwatt_coordinator.gateway.state import await_gateway

    try:
        if await_gateway(folder):
            return True
        if folder.register().page:
            vendor.require()
    except FedwattError as error:
        log.warning("the page does not work yet: %s", error)
    return False


def _changed_page(
    old: "Page | None", url: str | None, port: int | None, operator: str | None, cert: str | None, key: str | None
) -> "Page | None":
    """Return the page's settings with the options that were given, once they are known to work together."""
    from fedwatt_coordinator.fleet.page import Page, checked_operator, checked_url

    if (url, operator, cert, key) == (None,) * 4 and not port:
        return old if port is None else None
    if port == 0:
        raise click.UsageError("--page-port 0 turns the page off and forgets its settings, so give none with it")
    page = old or Page()
    if url is not None:
        page = replace(page, url=checked_url(url))
        if page.url.startswith("http:"):  # no proxy is in between, so the port follows the address
            page = replace(page, port=None)
    if port is not None:
        # On localhost, the address also follows the port.
        is_direct = url is None and page.url.startswith("http://localhost:")
        page = replace(page, url=f"http://localhost:{port}/" if is_direct else page.url, port=port)
    if operator is not None:
        page = replace(page, operator=checked_operator(operator))
    if cert is not None:
        page = replace(page, certificate=_absolute(cert), key=None)
    if key is not None:
        page = replace(page, key=_absolute(key))
    page.check()
    return page


def _absolute(typed: str) -> str | None:
    """Return a path that holds in any working folder. A symbolic link stays one, as renewal points it elsewhere."""
    return None if typed.strip().lower() in ("", "none") else str(Path(typed).expanduser().absolute())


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
@click.option("--page-url", metavar="URL", help="The HTTPS address at which browsers open the page.")
@click.option(
    "--page-port",
    type=click.IntRange(0, 65535),
    help="Where the page is served, or 0 for no page. [default: 8480 for a proxy, else the URL's]",
)
@click.option("--operator", metavar="NAME", help="Who asks people to train, as the page says. [default: its host]")
@click.option("--page-cert", metavar="FILE", help="A certificate in PEM, to serve HTTPS with no proxy; or none.")
@click.option("--page-key", metavar="FILE", help="The private key for --page-cert. [default: in the same file]")
@fleet_dir_option
@json_option
def init(
    hosts: tuple[str, ...],
    port: int | None,
    wss_port: int | None,
    fleet: str | None,
    page_url: str | None,
    page_port: int | None,
    operator: str | None,
    page_cert: str | None,
    page_key: str | None,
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
    page = _changed_page(old.page if old else None, page_url, page_port, operator, page_cert, page_key)
    # A --wss-port of 0 turns WebSockets off, which the register records as None.
    register = folder.init(fleet or DEFAULT_FLEET, hosts, port or DEFAULT_PORT, wss_port or None, page)
    try:
        apply_to_broker(folder)
    except FedwattError as error:
        if old:  # undo the change, so that a running broker comes back
            folder.init(old.name, old.hosts, old.port, old.wss_port, old.page)
        raise FedwattError(f"{error}. Nothing was changed.") from None
    apply_to_gateway(folder)
    show_fleet(register, as_json, folder=str(folder.path))
    if old and old.page and old.browsers and old.page.url != (page and page.url):
        log.warning("enrolled browsers keep their identity and data at %s, and work only there", old.page.url)
    if old and old.enrolled and (old.hosts[0] not in register.hosts or old.port != register.port):
        log.warning("enrolled devices still look for %s; give their agents --broker %s", old.url(), register.url())
    elif not old:
        way = "--link" if page else "--code"
        log.info("its keys are in %s, so keep a copy of that; next, run `fedwatt enroll NAME %s`", folder.path, way)


@click.command()
@fleet_dir_option
@logs.format_option
def broker(fleet_dir: Path | None) -> None:
    """Run the fleet's Mosquitto and page until stopped, so that devices can enrol and stay connected between runs."""
    folder, stopped = open_folder(fleet_dir), threading.Event()
    from fedwatt_coordinator.fleet.registrar import Registrar
    from fedwatt_coordinator.fleet.supervisor import Supervisor
    from fedwatt_coordinator.gateway.service import Gateway

    with (
        console.stopping_on_signals(stopped.set),
        Supervisor(folder).running(),
        Registrar(folder).running(),
        Gateway(folder).running(),
    ):
        stopped.wait()
