"""`fedwatt aggregator`, and the options by which a coordinator uses aggregators."""

import math
import os
from contextlib import suppress
from pathlib import Path

import click

from fedwatt.connection import MAX_LOCAL_AGGREGATORS
from fedwatt.extras import require
from fedwatt_agent.cli.access import Access, access_options, identity_option
from fedwatt_agent.cli.options import default_state_root
from fedwatt_agent.device.description import describe_device
from fedwatt_common import console, logs
from fedwatt_common.console import PATH, with_options
from fedwatt_wire.topics import check_name

aggregator_options = with_options(
    click.option(
        "--aggregators",
        type=click.IntRange(0, MAX_LOCAL_AGGREGATORS),
        default=0,
        metavar="N",
        help="Start N aggregators on this machine, and leave all transfers with devices to aggregators. [default: 0]",
    ),
    click.option(
        "--remote-aggregators", is_flag=True, help="Leave all transfers to aggregators, even if none is started here."
    ),
)


@click.command()
@identity_option
@access_options
@click.option("--id", "name", metavar="NAME", help="A name that no other aggregator has. [default: the identity's]")
@click.option("--state", type=PATH, help="Folder for the updates that it holds. [default: the user's state folder]")
@click.option(
    "--max-sessions",
    type=click.IntRange(1, 2000),
    default=1000,
    show_default=True,
    help="The most devices that it serves at once. Each takes two subscriptions, so give 23 on AWS IoT Core.",
)
@click.option(
    "--max-kb-per-s",
    type=click.IntRange(100, 10**8),
    help="The most that it sends and receives together. Give 500 on AWS IoT Core. [default: no limit]",
)
@click.option("--watts", type=float, metavar="W", help="What this machine draws while it works. [default: imputed]")
@click.option("--country", help="Name or ISO code, for carbon intensity. [default: the zone's, or the world average]")
@click.option("--zone", metavar="NAME", help="The electricity grid, such as US-CAL-CISO. [default: the country's]")
@click.option("--local", "is_local", is_flag=True, hidden=True)  # a coordinator has started it, and holds its pipes
@logs.format_option
def aggregator(
    identity: Path | None,
    access: Access,
    name: str | None,
    state: Path | None,
    max_sessions: int,
    max_kb_per_s: int | None,
    watts: float | None,
    country: str | None,
    zone: str | None,
    is_local: bool,
) -> None:
    """Run an aggregator, which serves devices' downloads, takes their uploads and sums them, for all tasks."""
    require("coordinator")
    from fedwatt_coordinator.aggregator.process import Aggregator

    broker, topics, name = access.device_route(identity, name)
    if name is None:
        raise click.UsageError("give the aggregator's --identity, or on a broker without identities a name in --id")
    check_name("the aggregator's name", name)
    folder = state or default_state_root() / topics.fleet / f"_aggregator-{name}"
    machine = (
        None if is_local else describe_device(1, country=country, use_sensors=False, watts=watts, zone=zone).device
    )
    os.umask(0o077)  # its files are devices' updates
    process = Aggregator(name, folder, machine, broker, topics, max_sessions, 1000 * (max_kb_per_s or math.inf))
    if is_local:
        console.stop_with_parent(process.stop)
    with console.stopping_on_signals(process.stop):
        process.run(on_beat=_tell_parent if is_local else lambda: None)


def _tell_parent() -> None:
    """Show the coordinator that this process does not hang."""
    with suppress(BrokenPipeError):  # it has ended, so this process is about to
        os.write(1, b".")
