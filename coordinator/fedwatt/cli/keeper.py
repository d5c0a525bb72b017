"""`fedwatt keeper`, which runs a mask keeper for secure aggregation."""

import base64
import json
import logging
from pathlib import Path

import click

from fedwatt.extras import require
from fedwatt_agent.cli.access import Access, access_options, identity_option
from fedwatt_agent.cli.options import default_state_root
from fedwatt_agent.device.description import describe_device
from fedwatt_common import console, logs
from fedwatt_common.console import PATH, json_option
from fedwatt_wire.keepers import DEFAULT_MIN_DEVICES
from fedwatt_wire.privacy import MAX_DEVICES_IN_SUM
from fedwatt_wire.topics import check_name

log = logging.getLogger(__name__)


@click.command()
@identity_option
@access_options
@click.option("--id", "name", metavar="NAME", help="A name that no device has. [default: the identity's]")
@click.option(
    "--state", type=PATH, help="Folder for its key and what it has released. [default: the user's state folder]"
)
@click.option(
    "--min-devices",
    type=click.IntRange(2, MAX_DEVICES_IN_SUM),
    default=DEFAULT_MIN_DEVICES,
    show_default=True,
    help="The fewest devices in a sum that it unmasks.",
)
@click.option("--watts", type=float, metavar="W", help="What this machine draws while it works. [default: imputed]")
@click.option("--country", help="Name or ISO code, for carbon intensity. [default: the zone's, or the world average]")
@click.option("--zone", metavar="NAME", help="The electricity grid, such as US-CAL-CISO. [default: the country's]")
@click.option("--show", is_flag=True, help="Print its NAME:KEY, for tasks and for owners to pin, and exit.")
@logs.format_option
@json_option
def keeper(
    identity: Path | None,
    access: Access,
    name: str | None,
    state: Path | None,
    min_devices: int,
    watts: float | None,
    country: str | None,
    zone: str | None,
    show: bool,
    as_json: bool,
) -> None:
    """Run a mask keeper for tasks with privacy.masking. Someone other than the coordinator's operator should."""
    require("coordinator")
    from cryptography import x509

    from fedwatt_coordinator.keeper.folder import KeeperFolder
    from fedwatt_coordinator.keeper.rules import Keeper
    from fedwatt_coordinator.keeper.service import KeeperService

    broker, topics, name = access.device_route(identity, name)
    if name is None:
        raise click.UsageError("give the keeper's --identity, or on a broker without identities a name in --id")
    check_name("the keeper's name", name)
    device = describe_device(1, country=country, use_sensors=False, watts=watts, zone=zone).device
    folder = KeeperFolder(state or default_state_root() / topics.fleet / f"_keeper-{name}")
    authority = None
    if broker.identity:
        authority = x509.load_der_x509_certificate(base64.b64decode(broker.identity.header.authority))
    rules = Keeper(name, folder.key(), topics.fleet, authority, min_devices)
    if show:
        click.echo(json.dumps({"keeper": rules.address}) if as_json else rules.address)
        return
    if authority is None:
        log.warning("without --identity, the keeper cannot tell enrolled devices from made-up ones")
    service = KeeperService(rules, folder, device, broker, topics)
    with console.stopping_on_signals(service.stop):
        service.run()
