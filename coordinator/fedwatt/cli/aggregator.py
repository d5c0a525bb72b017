"""`fedwatt aggregator`, and the options by which a coordinator uses aggregators."""

import math
import os
from contextlib import suppress

import click

from fedwatt.cli.member import Membership, member_options
from fedwatt.connection import MAX_LOCAL_AGGREGATORS
from fedwatt_common import console, logs
from fedwatt_common.console import with_options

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
@member_options(
    "aggregator", name_help="A name that no other aggregator has.", state_help="Folder for the updates that it holds."
)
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
@click.option("--local", "is_local", is_flag=True, hidden=True)  # a coordinator has started it, and holds its pipes
@logs.format_option
def aggregator(own: Membership, max_sessions: int, max_kb_per_s: int | None, is_local: bool) -> None:
    """Run an aggregator, which serves devices' downloads, takes their uploads and sums them, for all tasks."""
    from fedwatt_coordinator.aggregator.process import Aggregator

    machine, max_bytes_per_s = None if is_local else own.describe_machine(), 1000 * (max_kb_per_s or math.inf)
    os.umask(0o077)  # its files are devices' updates
    process = Aggregator(own.name, own.folder, machine, own.broker, own.topics, max_sessions, max_bytes_per_s)
    if is_local:
        console.stop_with_parent(process.stop)
    with console.stopping_on_signals(process.stop):
        process.run(on_beat=_tell_parent if is_local else lambda: None)


def _tell_parent() -> None:
    """Show the coordinator that this process does not hang."""
    with suppress(BrokenPipeError):  # it has ended, so this process is about to
        os.write(1, b".")
