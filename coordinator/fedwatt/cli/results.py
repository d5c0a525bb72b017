"""Commands that read a run: `report`, `status` and `dashboard`."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from fedwatt.cli.fleet import fleet_dir_option
from fedwatt.cli.fleet_status import show_fleet
from fedwatt.connection import open_folder
from fedwatt.extras import require
from fedwatt_common import console
from fedwatt_common.console import PATH, json_option, print_json
from fedwatt_power.cli.options import intensity_options
from fedwatt_power.model import Method

DASHBOARD_DEFAULT = "127.0.0.1:8470, or a free port"
dashboard_option = click.option(
    "--dashboard", metavar="HOST:PORT|off", help=f"Also has /metrics and /healthz. [default: {DASHBOARD_DEFAULT}]"
)


def show(result: Any, print_text: Callable[[Any], None], as_json: bool) -> None:
    """Print a command's result, as JSON or with `print_text`."""
    printer = print_json if as_json else print_text
    printer(result)


def show_report(
    run: Path,
    as_json: bool,
    sessions: Path | None = None,
    html: Path | None = None,
    compare: Sequence[Path] = (),
    **carbon: Any,
) -> None:
    """Print a run's report. Also write its session log to `sessions` and its web page to `html`, if given.

    The page compares the run with those in `compare`. `carbon` holds keys of the task's [carbon] table, with
    values that replace the run's own in this report.
    """
    from fedwatt_coordinator.report import summarise
    from fedwatt_coordinator.report.text import print_report

    if html:
        from fedwatt_coordinator.dashboard.page import check_replaceable, write_page

        check_replaceable(html)  # fail now, before `summarise` writes the session log
    summary = summarise(run, sessions, **carbon)
    if html:
        write_page(run, html, compare, **carbon)
    show(summary, print_report, as_json)


@click.command()
@click.argument("run", type=PATH)
@click.option("--html", type=PATH, metavar="FILE", help="Also write the dashboard, as one file.")
@click.option(
    "--compare", type=PATH, metavar="RUN", multiple=True, help="Another run for that page. Repeat it for more."
)
@click.option("--sessions", type=PATH, help="Also write the session log, as .csv, .jsonl or .parquet.")
@click.option("--method", type=click.Choice(get_args(Method)), help="The formula for a device's energy.")
@intensity_options
@click.option("--network-nj-per-bit", type=float, help="The network's energy, in nanojoules for each bit.")
@click.option("--server-core-w", type=float, help="The watts of one busy core of the server.")
@click.option("--server-pue", type=float, help="The power usage effectiveness of the server's data centre.")
@click.option("--server-country", help="The server's country, as a name or an ISO code.")
@json_option
def report(
    run: Path, html: Path | None, compare: tuple[Path, ...], sessions: Path | None, as_json: bool, **carbon: Any
) -> None:
    """Show what a finished, live or killed run achieved and cost.

    Options that are named after keys of the task's [carbon] table price the run under those assumptions instead.
    """
    require("coordinator")
    if compare and not html:
        raise click.UsageError("--compare is for the web page; add --html FILE")
    given = {key: value for key, value in carbon.items() if value not in (None, ())}
    show_report(run, as_json, sessions, html, compare, **given)


@click.command()
@click.argument("run", type=PATH, required=False)
@fleet_dir_option
@json_option
def status(run: Path | None, fleet_dir: Path | None, as_json: bool) -> None:
    """Show where RUN stands, and project its total time and CO2e. Without RUN, list the fleet's devices."""
    # RUN may also name a fleet folder, which `fedwatt init` makes and which is known by its fleet.json.
    if run is None or (run / "fleet.json").exists():
        show_fleet(open_folder(run or fleet_dir).register(), as_json)
        return
    require("coordinator")
    from fedwatt_coordinator.report import projection
    from fedwatt_coordinator.report.plans import print_status

    show(projection.status(run), print_status, as_json)


@click.command()
@click.argument("run", type=PATH)
@click.argument("others", type=PATH, nargs=-1, metavar="[OTHER_RUN]...")
@click.option("--listen", metavar="HOST:PORT", help=f"Where to serve it. [default: {DASHBOARD_DEFAULT}]")
def dashboard(run: Path, others: tuple[Path, ...], listen: str | None) -> None:
    """Serve the dashboard of any run until stopped, and compare it with any other runs.

    RUN may also be a service's folder. `fedwatt serve` and `fedwatt service` already serve their own dashboards.
    """
    require("coordinator")
    from fedwatt_coordinator.daemon.folder import ServiceFolder, is_service_folder
    from fedwatt_coordinator.dashboard import service_site
    from fedwatt_coordinator.dashboard.server import serving

    stopped = threading.Event()
    if is_service_folder(run):
        if others:
            raise click.UsageError(f"only runs can be compared; name one of those in {run / 'runs'}")
        with console.stopping_on_signals(stopped.set), service_site.serving(ServiceFolder(run), listen):
            stopped.wait()
        return
    with console.stopping_on_signals(stopped.set), serving(run, listen, compare=others) as announce:
        announce()
        stopped.wait()
