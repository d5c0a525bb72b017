"""The `fedwatt` command. Each subcommand imports its own parts, as they may not be installed."""

import logging
import sys
from pathlib import Path
from typing import Any, get_args

import click

from fedwatt_agent import console
from fedwatt_coordinator.extras import require
from fedwatt_power.model import Method
from fedwatt_wire.broker import Broker
from fedwatt_wire.manifest import Runtime
from fedwatt_wire.topics import Topics

log = logging.getLogger(__name__)

INTERRUPTED = 130


@click.group(cls=console.Commands)
@click.version_option(package_name="fedwatt")
def main() -> None:
    """Federated learning on edge devices, priced in joules and CO2e."""
    console.log_to_stderr()


def _show_report(run: Path, as_json: bool, sessions: Path | None = None, **carbon: Any) -> None:
    from fedwatt_coordinator.report import summarise
    from fedwatt_coordinator.report.text import print_report

    (console.print_json if as_json else print_report)(summarise(run, sessions, **carbon))


@main.command()
@click.argument("source", metavar="FILE.py:FUNC")
@click.option("--out", type=console.PATH, required=True, metavar="BUNDLE", help="The folder to write.")
@click.option(
    "--runtime",
    "runtimes",
    type=click.Choice(get_args(Runtime)),
    multiple=True,
    default=["onnx"],
    show_default=True,
    help="Give it twice for both.",
)
@click.option(
    "--max-batch", type=click.IntRange(1), default=128, show_default=True, help="The largest batch on ExecuTorch."
)
@console.json_option
def export(source: str, out: Path, runtimes: tuple[Runtime, ...], max_batch: int, as_json: bool) -> None:
    """Make a training bundle. FUNC() returns (model, (x, y)) or (model, (x, y), loss_fn)."""
    require("export")
    if "executorch" in runtimes:
        require("executorch")
    from contextlib import redirect_stdout

    from fedwatt_export import export as export_model
    from fedwatt_export.source import load

    with redirect_stdout(sys.stderr):  # the user's code may print
        model, example, *loss_fn = load(source)
        exported = export_model(model, example, out, *loss_fn, runtimes=runtimes, max_batch=max_batch)
    manifest = exported.bundle.manifest
    parameters = sum(tensor.size for tensor in manifest.parameters)
    size_bytes = sum(tensor.size_bytes for tensor in manifest.weights)
    if as_json:
        console.print_json(
            {
                "bundle": str(out),
                "max_abs_diff": exported.max_abs_diff,
                "parameters": parameters,
                "update_bytes": size_bytes,
            }
        )
    else:
        click.echo(
            f"Wrote {out}: {parameters:,} parameters, {size_bytes / 1e6:.3g} MB an update, "
            f"within {exported.max_abs_diff:.1e} of PyTorch."
        )


@main.command()
@click.argument("task", metavar="TASK.toml", type=console.PATH)
@click.option("--out", type=console.PATH, required=True, metavar="RUN", help="The run folder, new or to resume.")
@console.broker_options
@console.json_option
def serve(task: Path, out: Path, broker: str, fleet: str, allow_plain: bool, as_json: bool) -> None:
    """Coordinate a task until a stop rule is met. The same command again resumes."""
    require("coordinator")
    from fedwatt_coordinator.service import Coordinator
    from fedwatt_coordinator.task import load_task

    coordinator = Coordinator(load_task(task), out, Broker.parse(broker, allow_plain=allow_plain), Topics(fleet))
    with console.stopping_on_signals(coordinator.stop):
        reason = coordinator.serve()
    if reason is None:
        log.info("interrupted; the same command resumes")
        sys.exit(INTERRUPTED)
    _show_report(out, as_json)


@main.command()
@click.argument("run", type=console.PATH)
@click.option("--sessions", type=console.PATH, help="Also write the session log, as .csv, .jsonl or .parquet.")
@click.option("--method", type=click.Choice(get_args(Method)))
@click.option("--intensity", multiple=True, metavar="[COUNTRY=]FILE", help="A time series in g CO2e/kWh.")
@click.option("--network-nj-per-bit", type=float)
@click.option("--server-core-w", type=float)
@click.option("--server-pue", type=float)
@click.option("--server-country")
@console.json_option
def report(run: Path, sessions: Path | None, as_json: bool, **carbon: Any) -> None:
    """Show what a finished, live or killed run achieved and cost. Options named after [carbon] keys price it anew."""
    require("coordinator")
    _show_report(run, as_json, sessions, **{key: value for key, value in carbon.items() if value not in (None, ())})


@main.command()
@click.option(
    "--out",
    type=console.PATH,
    metavar="RUN",
    help="A new folder to keep the run in. [default: runs/demo-TIME]",
)
@click.option("--devices", type=click.IntRange(1, 64), default=5, show_default=True)
@click.option("--broker", metavar="URL", help="[default: an embedded one on a free loopback port]")
@console.allow_plain_option
@console.json_option
def demo(out: Path | None, devices: int, broker: str | None, allow_plain: bool, as_json: bool) -> None:
    """Run the whole system on this machine: export, broker, coordinator and agents."""
    require("demo")
    from fedwatt_coordinator.demo.show import new_run_folder, run_demo

    out = out or new_run_folder()
    try:
        run_demo(out, devices, broker, allow_plain)
    except KeyboardInterrupt:
        log.info("interrupted")
        sys.exit(INTERRUPTED)
    _show_report(out, as_json)
    log.info("The agents were timed on this machine and priced as phones. The run and its model are in %s", out)
