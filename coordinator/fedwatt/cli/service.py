"""Commands for a service: `service` itself, and `submit`, `tasks`, `pause`, `resume`, `cancel` and `remove`."""

import math
import sys
from contextlib import ExitStack, closing, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

import fedwatt
from fedwatt.cli.aggregator import aggregator_options
from fedwatt.cli.fleet import fleet_dir_option
from fedwatt.cli.results import dashboard_option, show
from fedwatt.cli.training import interruptible
from fedwatt.connection import aggregating, coordinating, open_folder, uses_folder
from fedwatt.extras import require
from fedwatt_agent.cli.access import Access, access_options
from fedwatt_common import console, logs
from fedwatt_common.console import PATH, json_option, with_options
from fedwatt_common.garbage import keep_collections_short

DEFAULT_MAX_TASKS = 16

dir_option = click.option(
    "--dir", "folder", type=PATH, required=True, envvar="FEDWATT_DIR", show_envvar=True, help="The service's folder."
)
_one_task = with_options(click.argument("name"), dir_option, json_option)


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


def _print_task(task: dict[str, Any]) -> None:
    detail = f" ({task['detail']})" if task["detail"] else ""
    click.echo(f"{task['name']} is {task['state']}{detail}. Its run is in {task['run']}, and its log in {task['log']}")
    if task.get("privacy"):
        click.echo(task["privacy"])


def _print_tasks(listed: list[dict[str, Any]]) -> None:
    from fedwatt_coordinator.report.formatting import plain_console, table

    def row(task: dict[str, Any]) -> list[str]:
        version = "-" if task["version"] is None else f"{task['version']} of {task['max_versions']}"
        return [task["name"], task["state"], task["dataset"], str(task["priority"]), str(task["runs"]), version]

    if not listed:
        click.echo("No task has been submitted; `fedwatt submit` adds one.")
        return
    headings = ["Task", "State", "Dataset"], ["Priority", "Run", "Version"]
    plain_console().print(table("Tasks", *headings, map(row, listed)))
    click.echo()
    for task in listed:
        if task["detail"]:
            click.echo(f"{task['name']}: {task['detail']}")
    click.echo(f"Each task's log is in {Path(listed[0]['log']).parent}")


@click.command()
@click.argument("task", metavar="TASK.toml", type=PATH)
@click.option("--name", required=True, help="A name of its own. Its run will be in DIR/runs/NAME.")
@click.option("--replace", is_flag=True, help="Change the task of that name, whose run then goes on.")
@dir_option
@json_option
def submit(task: Path, name: str, replace: bool, folder: Path, as_json: bool) -> None:
    """Check a task, copy its files into a service's folder, and queue it."""
    with interruptible(), redirect_stdout(sys.stderr):  # the user's code may print
        submitted = fedwatt.Service(folder).submit(task, name, replace=replace)
    show(submitted, _print_task, as_json)


@click.command()
@dir_option
@json_option
def tasks(folder: Path, as_json: bool) -> None:
    """List a service's tasks, with their states."""
    show(fedwatt.Service(folder).tasks(), _print_tasks, as_json)


@click.command()
@_one_task
def pause(name: str, folder: Path, as_json: bool) -> None:
    """Stop a service's task until it is resumed."""
    show(fedwatt.Service(folder).pause(name), _print_task, as_json)


@click.command()
@_one_task
def resume(name: str, folder: Path, as_json: bool) -> None:
    """Go on with a paused or failed task. A finished one gives its final model to the devices that lack it."""
    show(fedwatt.Service(folder).resume(name), _print_task, as_json)


@click.command()
@_one_task
def cancel(name: str, folder: Path, as_json: bool) -> None:
    """Stop a service's task for good. Its run is kept."""
    show(fedwatt.Service(folder).cancel(name), _print_task, as_json)


def _print_removed(removed: dict[str, Any]) -> None:
    kept = f" Its runs are kept, the latest in {removed['runs'][-1]}" if removed["runs"] else ""
    click.echo(f"{removed['name']} is removed.{kept}")


@click.command()
@_one_task
def remove(name: str, folder: Path, as_json: bool) -> None:
    """Take a task that has ended off a service's list, and free its name. Its runs are kept under new names."""
    show(fedwatt.Service(folder).remove(name), _print_removed, as_json)
