"""Commands that manage a service's tasks: `submit`, `tasks`, `pause`, `resume`, `cancel` and `remove`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

import fedwatt
from fedwatt.cli.results import show
from fedwatt.cli.service import dir_option
from fedwatt.cli.training import interruptible
from fedwatt_common.console import PATH, json_option, with_options

_one_task = with_options(click.argument("name"), dir_option, json_option)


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
