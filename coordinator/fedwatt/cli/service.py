"""`fedwatt service`, and the option --dir, by which other commands name its folder."""

import math
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import click

from fedwatt.cli.aggregator import aggregator_options
from fedwatt.cli.fleet import fleet_dir_option
from fedwatt.cli.results import dashboard_option
from fedwatt.cli.training import interruptible
from fedwatt.connection import aggregating, coordinating, open_folder, uses_folder
from fedwatt.extras import require
from fedwatt_agent.cli.access import Access, access_options
from fedwatt_common import console, logs
from fedwatt_common.console import PATH
from fedwatt_common.garbage import keep_collections_short

DEFAULT_MAX_TASKS = 16

dir_option = click.option(
    "--dir", "folder", type=PATH, required=True, envvar="FEDWATT_DIR", show_envvar=True, help="The service's folder."
)


def _read_total(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    """Read --max-epsilon, where "none" is infinity."""
    if text is None:
        return None
    if text.strip().lower() == "none":
        return math.inf
    with suppress(ValueError):
        if 0.01 <= float(text) <= 10**9:
            return float(text)
    raise click.BadParameter("give a number from 0.01 to 1e9, or none for no limit")


@click.command()
@dir_option
@fleet_dir_option
@access_options
@click.option(
    "--max-tasks",
    type=click.IntRange(1, 200),
    default=DEFAULT_MAX_TASKS,
    show_default=True,
    help="How many tasks run at once.",
)
@click.option(
    "--max-epsilon",
    metavar="NUMBER|none",
    callback=_read_total,
    help="The most that all tasks together may spend on one device. It is kept until it is given again.",
)
@dashboard_option
@aggregator_options
@logs.format_option
def service(
    folder: Path,
    fleet_dir: Path | None,
    access: Access,
    max_tasks: int,
    max_epsilon: float | None,
    dashboard: str | None,
    aggregators: int,
    remote_aggregators: bool,
) -> None:
    """Run the tasks that are submitted to a folder, side by side, until stopped. The same command again resumes them.

    The folder is made if it is missing. If it is also a fleet folder, that fleet is served.
    """
    require("coordinator")
    from fedwatt_coordinator.daemon.folder import ServiceFolder

    opened = ServiceFolder(folder, create=True)  # first of all, as the other commands may be waiting for it
    from fedwatt_coordinator.daemon.loop import Daemon
    from fedwatt_coordinator.dashboard import service_site
    from fedwatt_coordinator.fleet.folder import REGISTER_FILE
    from fedwatt_coordinator.fleet.serving import SERVING_FOLDER
    from fedwatt_coordinator.inventory.recorder import Recorder
    from fedwatt_coordinator.privacy.totals import Totals

    keep_collections_short()
    if fleet_dir is None and not access.broker and (opened.path / REGISTER_FILE).exists():
        fleet_dir = opened.path
    fleet = open_folder(fleet_dir).path if uses_folder(access, fleet_dir) else None
    with interruptible(), ExitStack() as stack:
        stack.enter_context(opened.lock())
        with closing(Totals(opened.path)) as totals:
            totals.start_service(max_epsilon)
        recorder = stack.enter_context(Recorder(opened).running())
        route = stack.enter_context(coordinating(access, fleet_dir))
        opened.note_fleet_dir(fleet)
        local = aggregating(aggregators, opened.path, access, open_folder(fleet) if fleet else None)
        summary_path = fleet / SERVING_FOLDER if fleet else None
        daemon = Daemon(
            opened,
            recorder,
            *route,
            max_tasks=max_tasks,
            summary_path=summary_path,
            has_aggregators=aggregators > 0 or remote_aggregators,
        )
        if str(dashboard).lower() != "off":
            stack.enter_context(service_site.serving(opened, dashboard, daemon.health))
        with console.stopping_on_signals(daemon.stop):
            daemon.serve(on_claim=lambda: stack.enter_context(local))
