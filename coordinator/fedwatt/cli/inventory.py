"""`fedwatt devices`: the inventory of a service's fleet."""

import json
import logging
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedwatt.cli.service import dir_option
from fedwatt.extras import require
from fedwatt_common.console import json_option
from fedwatt_coordinator.inventory.query import KINDS, SORTS, Query
from fedwatt_wire.schema import as_text

if TYPE_CHECKING:
    from fedwatt_coordinator.privacy.totals import Total

log = logging.getLogger(__name__)

TABLE_ROWS = 1000


def _print_json(rows: Iterable[dict[str, Any]]) -> None:
    """Print a JSON list a row at a time, as that of a large fleet may not fit in memory."""
    sys.stdout.write("[")
    for number, row in enumerate(rows):
        sys.stdout.write(f"{',' if number else ''}\n  {json.dumps(row, allow_nan=False)}")
    sys.stdout.write("\n]\n")
    sys.stdout.flush()


def _print_table(rows: Iterable[dict[str, Any]], spent: Mapping[str, "Total"]) -> None:
    """Print one line for each device however narrow the terminal is, so that `grep` finds it whole.

    It has a column for the epsilon that is `spent`, once any device has trained with differential privacy.
    """
    from fedwatt_coordinator.inventory import text
    from fedwatt_coordinator.report.formatting import plain_console, table

    console = plain_console()
    console.width = 100_000
    if any(total.runs for total in spent.values()):
        lines = ([*text.cells(row), str(spent.get(row["name"], "-"))] for row in rows)
        console.print(table("", text.HEADINGS, [*text.COST_HEADINGS, "epsilon"], lines))
    else:
        console.print(table("", text.HEADINGS, text.COST_HEADINGS, map(text.cells, rows)))


@click.command()
@dir_option
@click.option("--state", type=click.Choice(KINDS, case_sensitive=False), help="Only those in this state.")
@click.option("--dataset", metavar="NAME", help="Only those that have this dataset.")
@click.option("--tag", metavar="NAME", help="Only those that have this tag.")
@click.option("--search", metavar="TEXT", help="Only those with this in their name, state, version or hardware.")
@click.option("--sort", type=click.Choice(SORTS, case_sensitive=False), help="The oldest, soonest or costliest first.")
@click.option("--limit", type=click.IntRange(1, 10**12), help=f"List this many. [default: {TABLE_ROWS}; in JSON, all]")
@json_option
def devices(folder: Path, limit: int | None, as_json: bool, **choices: str | None) -> None:
    """List a service's devices: their state, last contact, version, hardware, data, certificate and lifetime cost.

    The service need not be running. A device is "unseen" if it is enrolled, and has never connected.
    """
    require("coordinator")
    from fedwatt_coordinator.daemon.folder import ServiceFolder
    from fedwatt_coordinator.inventory.listing import listing
    from fedwatt_coordinator.privacy.totals import read_totals
    from fedwatt_coordinator.report.formatting import counted

    given: dict[str, Any] = {key: as_text(value).strip() for key, value in choices.items() if value}
    query, service = Query(**given, limit=limit), ServiceFolder(folder)
    with listing(service) as inventory:
        for problem in inventory.problems:
            log.warning("%s; the list has its earlier figures", problem.partition("; ")[0])
        spent = read_totals(service.path)
        if as_json:
            _print_json(
                row | {"privacy": vars(spent[row["name"]]) if row["name"] in spent else None}
                for row in inventory.devices(query)
            )
            return
        counts, matching, limit = inventory.counts(), inventory.count(query), limit or TABLE_ROWS
        if matching:
            _print_table(inventory.devices(replace(query, limit=limit)), spent)
    if matching > limit:
        click.echo(f"Those are the first {limit:,} of {matching:,}; --limit lists more.")
    states = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    if not states:
        click.echo("No device has checked in, and none is enrolled.")
    else:
        click.echo(
            f"{'' if matching else 'None matches. '}The fleet has {counted(sum(counts.values()), 'device')}: {states}."
        )
    if not service.is_served:
        click.echo("The service is not running.")
