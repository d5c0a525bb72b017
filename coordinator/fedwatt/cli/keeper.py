"""`fedwatt keeper`, which runs a mask keeper for secure aggregation."""

import base64
import json
import logging

import click

from fedwatt.cli.member import Membership, member_options
from fedwatt_common import console, logs
from fedwatt_common.console import json_option
from fedwatt_wire.keepers import DEFAULT_MIN_DEVICES
from fedwatt_wire.privacy import MAX_DEVICES_IN_SUM

log = logging.getLogger(__name__)


@click.command()
@member_options(
    "keeper", name_help="A name that no device has.", state_help="Folder for its key and what it has released."
)
@click.option(
    "--min-devices",
    type=click.IntRange(2, MAX_DEVICES_IN_SUM),
    default=DEFAULT_MIN_DEVICES,
    show_default=True,
    help="The fewest devices in a sum that it unmasks.",
)
@click.option("--show", is_flag=True, help="Print its NAME:KEY, for tasks and for owners to pin, and exit.")
@logs.format_option
@json_option
def keeper(own: Membership, min_devices: int, show: bool, as_json: bool) -> None:
    """Run a mask keeper for tasks with privacy.masking. Someone other than the coordinator's operator should."""
    from cryptography import x509

    from fedwatt_coordinator.keeper.folder import KeeperFolder
    from fedwatt_coordinator.keeper.rules import Keeper
    from fedwatt_coordinator.keeper.service import KeeperService

    machine, folder, authority = own.describe_machine(), KeeperFolder(own.folder), None
    if identity := own.broker.identity:
        authority = x509.load_der_x509_certificate(base64.b64decode(identity.header.authority))
    rules = Keeper(own.name, folder.key(), own.topics.fleet, authority, min_devices)
    if show:
        click.echo(json.dumps({"keeper": rules.address}) if as_json else rules.address)
        return
    if authority is None:
        log.warning("without --identity, the keeper cannot tell enrolled devices from made-up ones")
    service = KeeperService(rules, folder, machine, own.broker, own.topics)
    with console.stopping_on_signals(service.stop):
        service.run()
