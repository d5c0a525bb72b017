"""Commands that look after a service's folder: `backup`, `restore` and `prune`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedwatt.cli.service import dir_option
from fedwatt.cli.training import interruptible
from fedwatt.extras import require
from fedwatt_common.console import PATH, json_option, print_json
from fedwatt_wire.identity import date_of

if TYPE_CHECKING:
    from fedwatt_coordinator.upkeep.restore import Restored


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB" if size_bytes >= 1e5 else f"{size_bytes / 1e3:.1f} kB"


@click.command()
@dir_option
@click.option("--out", type=PATH, metavar="FILE", required=True, help="The backup. It may replace an earlier one.")
@json_option
def backup(folder: Path, out: Path, as_json: bool) -> None:
    """Save a service's tasks, runs, inventory and fleet in one file. The service may be running."""
    require("coordinator")
    from fedwatt_coordinator.daemon.folder import ServiceFolder
    from fedwatt_coordinator.report.formatting import counted
    from fedwatt_coordinator.upkeep.backup import back_up

    with interruptible():
        saved = back_up(ServiceFolder(folder), out.expanduser())
    if as_json:
        print_json({"file": str(out), "has_keys": bool(saved.fleet_folder), **asdict(saved)})
        return
    contents = f"{counted(len(saved.tasks), 'task')} and {counted(len(saved.runs), 'run')}"
    click.echo(f"Saved {contents} in {out} ({_megabytes(saved.size_bytes)}).")
    if saved.fleet_folder:
        click.echo(f"It holds the keys of the fleet in {saved.fleet_folder}, unencrypted. Keep it secret.")
    else:
        click.echo(
            "It holds the models and evaluation data, unencrypted, but no keys: the service has no fleet folder."
        )


def _fleet_news(restored: "Restored", fleet_dir: Path) -> str:
    """Say what became of the changes to the fleet since the backup."""
    if restored.revoked_since is None:
        return (
            f"The fleet is as it was at {date_of(restored.created_unix_s)}. Any device, code or link that was revoked "
            f"or used up since is valid again: run `fedwatt revoke --fleet-dir {fleet_dir}` for each before you "
            "start the service."
        )
    revoked = f" Revoked since the backup: {', '.join(restored.revoked_since)}." if restored.revoked_since else ""
    return (
        f"The original fleet folder is still there, so it was taken as it is now.{revoked} "
        f"From now on, enrol and revoke with --fleet-dir {fleet_dir}."
    )


@click.command()
@click.argument("file", type=PATH)
@dir_option
@click.option(
    "--fleet-dir",
    type=PATH,
    envvar="FEDWATT_FLEET_DIR",
    show_envvar=True,
    help="Where the fleet goes, or still is. [default: --dir]",
)
@json_option
def restore(file: Path, folder: Path, fleet_dir: Path | None, as_json: bool) -> None:
    """Make a service's folder, which must be new or empty, from a backup. `fedwatt service` then resumes its tasks."""
    require("coordinator")
    from fedwatt_coordinator.report.formatting import counted
    from fedwatt_coordinator.upkeep import restore as restoring

    with interruptible():
        restored = restoring.restore(file.expanduser(), folder, fleet_dir)
    if as_json:
        print_json(asdict(restored))
    else:
        click.echo(f"Restored {counted(len(restored.tasks), 'task')} as of {date_of(restored.created_unix_s)}.")
        options = f"--dir {folder}" + (f" --fleet-dir {fleet_dir}" if fleet_dir and restored.has_fleet else "")
        click.echo(f"Stop the original service if it is running. Then `fedwatt service {options}` resumes them.")
    for name, reason in restored.held.items():
        click.echo(f"{name} is paused: {reason}.", err=as_json)
    if restored.missing_charges:
        click.echo(
            "The fleet's total lacks any privacy that was spent since the backup. Before you start the service, copy "
            f"{restored.missing_charges} from the original machine, if that has it.",
            err=as_json,
        )
    if restored.has_fleet:
        click.echo(_fleet_news(restored, fleet_dir or folder), err=as_json)


@click.command()
@dir_option
@click.option(
    "--keep",
    type=click.IntRange(0),
    default=1,
    show_default=True,
    help="How many of each task's latest runs keep their last checkpoint.",
)
@click.option("--older-than", metavar="PERIOD", help='Only runs that were last served this long ago, such as "30d".')
@click.option("--models", is_flag=True, help="Also delete the final models and bundles of the runs beyond --keep.")
@click.option("--dry-run", is_flag=True, help="List what would be deleted, and delete nothing.")
@json_option
def prune(folder: Path, keep: int, older_than: str | None, models: bool, dry_run: bool, as_json: bool) -> None:
    """Delete a service's old checkpoints. Ledgers stay, and all that a task needs. The service may be running."""
    require("coordinator")
    from fedwatt_coordinator.daemon.folder import ServiceFolder
    from fedwatt_coordinator.report.formatting import counted
    from fedwatt_coordinator.task.repeat import period_s
    from fedwatt_coordinator.upkeep import pruning

    min_age_s = 0.0 if older_than is None else period_s(older_than)
    if min_age_s is None:
        raise click.BadParameter('give a period with its unit, such as "12h", "30d" or "8w"', param_hint="--older-than")
    sizes_bytes = pruning.prune(ServiceFolder(folder), pruning.Policy(keep, min_age_s, models), is_dry_run=dry_run)
    total_bytes = sum(sizes_bytes.values())
    if as_json:
        print_json({"dry_run": dry_run, "size_bytes": total_bytes, "paths": list(sizes_bytes)})
        return
    for path in sizes_bytes if dry_run else ():
        click.echo(click.format_filename(path))
    what = f"{counted(len(sizes_bytes), 'item')} of {_megabytes(total_bytes)}"
    click.echo(f"{'Would delete' if dry_run else 'Deleted'} {what}." if sizes_bytes else "There is nothing to prune.")
