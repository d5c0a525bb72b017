"""The subcommands of `fedwatt-agent`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from fedwatt_agent.bench import DEFAULT_LENGTH
from fedwatt_agent.bench import bench as time_step
from fedwatt_agent.cli import shared_options
from fedwatt_agent.cli.access import Access, access_options, identity_option
from fedwatt_agent.cli.doctor import examine
from fedwatt_agent.cli.enroll import enroll
from fedwatt_agent.cli.options import Options, agent_options, compute_options
from fedwatt_agent.cli.predict import predict
from fedwatt_agent.data.names import parse_datasets
from fedwatt_agent.data.tables.drafting import draft
from fedwatt_agent.planning.own_plans import PlanAgent
from fedwatt_agent.service.agent import Agent
from fedwatt_common import allocator, console, logs
from fedwatt_common.console import PATH, json_option, print_json
from fedwatt_wire.bundle import Bundle

DATA_HELP = (
    "An .npz file with arrays x and y, a .csv table, texts in .jsonl or .csv, or a folder of photos. "
    "Repeat it with a NAME for each, by which a task picks its dataset."
)


@click.group(cls=console.Commands)
@click.version_option(package_name="fedwatt")
def main() -> None:
    """Train a coordinator's model on this device's data."""
    logs.to_stderr()


main.add_command(enroll)
main.add_command(predict)


@main.command()
@click.option("--data", multiple=True, required=True, metavar="[NAME=]PATH", help=DATA_HELP)
@agent_options
@logs.format_option
@click.option("--stop-with-parent", is_flag=True, hidden=True)
@click.option("--only-check", is_flag=True, hidden=True)
def run(data: tuple[str, ...], stop_with_parent: bool, only_check: bool, **given: Any) -> None:
    """Connect to the broker and train whenever asked and able, until stopped."""
    allocator.return_large_blocks()
    settings = Options(**given).settings(parse_datasets(data))
    # Making the settings has checked the options. An installer asks for only that, before it stops the running agent.
    if only_check:
        return
    agent = Agent(settings)
    if stop_with_parent:  # for the demo, whose agents must not outlive it
        console.stop_with_parent(agent.stop)
    with console.stopping_on_signals(agent.stop):
        agent.run()


@main.command()
@click.option("--data", multiple=True, metavar="[NAME=]PATH", help=DATA_HELP)
@agent_options
@logs.format_option
@json_option
def doctor(data: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Say what works here, and how to fix the rest. It takes the options of `run`, and exits 1 if that would fail."""
    checks = []
    for check in examine(Options(**given), parse_datasets(data)):
        checks.append(check)
        if not as_json:
            click.echo(f"{check.status:<5} {check.name:<12} {check.message}")
    is_ok = all(check.status != "fail" for check in checks)
    if as_json:
        print_json({"ok": is_ok, "checks": list(map(asdict, checks))})
    sys.exit(0 if is_ok else 1)


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--batch", type=click.IntRange(1, 2**16), default=32, show_default=True, help="Rows in one step.")
@click.option("--length", type=click.IntRange(1), help=f"Tokens in a row of a text model.  [default: {DEFAULT_LENGTH}]")
@compute_options
@json_option
def bench(
    bundle: Path,
    batch: int,
    length: int | None,
    threads: int,
    runtime: str,
    provider: str,
    max_memory_mb: int | None,
    as_json: bool,
) -> None:
    """Time BUNDLE's training step on this device."""
    result = time_step(
        Bundle.open(bundle), batch, threads, runtime, provider, length=length, max_memory_mb=max_memory_mb
    )
    if as_json:
        print_json(asdict(result))
    else:
        size = f"{batch} x {result.length} tokens" if result.length else batch
        if result.micro_batch:
            size = f"{size} in micro-batches of {result.micro_batch}"
        click.echo(
            f"{result.step_s * 1000:.3f} ms a step, {batch / result.step_s:,.0f} examples/s "
            f"(median of {result.steps} steps; batch {size}, threads {threads}, {result.runtime})"
        )


@main.command()
@click.argument("table", metavar="TABLE.csv", type=PATH)
@shared_options.drafting_options
@json_option
def summarise(table: Path, label: str | None, min_rows: int, as_json: bool, **hints: Any) -> None:
    """Print a table's labels, common categories, means and spreads as JSON, for `fedwatt schema`. It sends nothing."""
    if label is None:
        raise click.UsageError("name the column to predict with --label")
    summary = draft(table, label, shared_options.drafting_hints(hints), min_rows)
    print_json(asdict(summary))
    if listed := [field.name for field in (summary.label, *summary.columns) if field.values]:
        click.echo(
            f"It lists values of {', '.join(map(repr, listed))}; use --ignore for any that are personal.", err=True
        )


@main.command()
@click.argument("plans", metavar="FILE.plans", type=PATH)
@identity_option
@access_options
@click.option("--id", "name", metavar="NAME", help="This device's name in the fleet. [default: the file's name]")
@shared_options.weight_options
@click.option("--once", is_flag=True, help="Exit after one planning run.")
@json_option
def plan(
    plans: Path, identity: Path | None, access: Access, name: str | None, once: bool, as_json: bool, **weights: Any
) -> None:
    """Take part in `fedwatt plan serve` with this device's own plans, and print each plan that it selects."""

    def show(pick: int, values: list[float]) -> None:
        click.echo(json.dumps({"selected": pick, "values": values}) if as_json else f"selected plan {pick}")

    broker, topics, name = access.device_route(identity, name)
    agent = PlanAgent(plans, name or plans.stem, broker, topics, show, **weights)
    with console.stopping_on_signals(agent.stop):
        agent.run(once)
