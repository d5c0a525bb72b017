"""The `fedwatt-agent` command."""

import ctypes
import hashlib
import json
import os
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

import click
import platformdirs

from fedwatt_agent import console, logs
from fedwatt_agent.access import Access, access_options, identity_option
from fedwatt_agent.bench import bench as time_step
from fedwatt_agent.cores import big_cores
from fedwatt_agent.data.drafting import draft
from fedwatt_agent.device import describe_device
from fedwatt_agent.planning.own_plans import PlanAgent
from fedwatt_agent.runtimes.choice import AUTO, PROVIDERS, RUNTIMES
from fedwatt_agent.service import Agent, AgentSettings
from fedwatt_power.console import PATH, json_option, print_json
from fedwatt_power.model import Link
from fedwatt_wire.bundle import Bundle

MIN_SUMMARISED_ROWS = 5

threads_option = click.option(
    "--threads", type=click.IntRange(1, 1024), default=big_cores, help="Training threads. [default: all big cores]"
)
runtime_option = click.option("--runtime", type=click.Choice(RUNTIMES), default=AUTO, show_default=True)
provider_option = click.option(
    "--provider", type=click.Choice(PROVIDERS), default=AUTO, show_default=True, help="Where ONNX Runtime computes."
)


def _give_back_large_blocks() -> None:
    """After one large block is freed, glibc keeps the next ones in its heap, and the agent stays that large."""
    m_mmap_threshold = -3
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**20)


@click.group(cls=console.Commands)
@click.version_option(package_name="fedwatt")
def main() -> None:
    """Train a coordinator's model on this device's data."""
    logs.to_stderr()


@main.command()
@click.option("--data", type=PATH, required=True, help="An .npz file with arrays x and y, or a .csv table.")
@identity_option
@access_options
@click.option("--id", "name", metavar="NAME", help="Unique in the fleet. [default: made up once, and kept]")
@click.option("--state", type=PATH, help="Folder for the cache and log. [default: the user's state folder]")
@click.option(
    "--power-profile", type=PATH, help="A power_profile.xml, APK or dumpsys output. [default: the phone's own]"
)
@click.option("--device-model", help='Such as "Pixel 7". A known model needs no power profile.')
@click.option("--country", help="Name or ISO code, for carbon intensity. [default: the world average]")
@click.option("--link", type=click.Choice(get_args(Link)), default="wifi", show_default=True, help="Whose watts apply.")
@click.option("--sensors/--no-sensors", default=True, help="Measure energy where a power sensor is readable.")
@click.option("--available", multiple=True, metavar="22:00-07:00", help="Local hours for training. [default: any]")
@threads_option
@runtime_option
@provider_option
@logs.format_option
@click.option("--stop-with-parent", is_flag=True, hidden=True)
def run(
    data: Path,
    identity: Path | None,
    access: Access,
    name: str | None,
    state: Path | None,
    power_profile: Path | None,
    device_model: str | None,
    country: str | None,
    link: Link,
    sensors: bool,
    available: tuple[str, ...],
    threads: int,
    runtime: str,
    provider: str,
    stop_with_parent: bool,
) -> None:
    """Connect to the broker and train whenever asked, until stopped."""
    _give_back_large_blocks()
    broker, topics, name = access.device_route(identity, name)
    folder = name or f"data-{hashlib.sha256(os.fsencode(data.resolve())).hexdigest()[:8]}"
    agent = Agent(
        AgentSettings(
            data=data,
            state=state or platformdirs.user_state_path("fedwatt") / topics.fleet / folder,
            broker=broker,
            topics=topics,
            description=describe_device(threads, device_model, country, power_profile, link, sensors),
            name=name,
            runtime=runtime,
            provider=provider,
            available=available,
        )
    )
    if stop_with_parent:
        console.stop_with_parent(agent.stop)
    with console.stopping_on_signals(agent.stop):
        agent.run()


@main.command()
@click.argument("bundle", type=PATH)
@click.option("--batch", type=click.IntRange(1, 2**16), default=32, show_default=True)
@threads_option
@runtime_option
@provider_option
@json_option
def bench(bundle: Path, batch: int, threads: int, runtime: str, provider: str, as_json: bool) -> None:
    """Time BUNDLE's training step on this device."""
    result = time_step(Bundle.open(bundle), batch, threads, runtime, provider)
    if as_json:
        print_json(asdict(result))
    else:
        click.echo(
            f"{result.step_s * 1000:.3f} ms a step, {batch / result.step_s:,.0f} examples/s "
            f"(median of {result.steps} steps; batch {batch}, threads {threads}, {result.runtime})"
        )


@main.command()
@click.argument("table", metavar="TABLE.csv", type=PATH)
@console.drafting_options
@json_option
def summarise(table: Path, label: str | None, as_json: bool, **hints: Any) -> None:
    """Print a table's labels, common categories, means and spreads as JSON, for `fedwatt schema`. It sends nothing."""
    if label is None:
        raise click.UsageError("name the column to predict with --label")
    summary = draft(table, label, console.drafting_hints(hints), MIN_SUMMARISED_ROWS)
    print_json(asdict(summary))
    if listed := [field.name for field in (summary.label, *summary.columns) if field.values]:
        click.echo(
            f"It lists values of {', '.join(map(repr, listed))}; use --ignore for any that are personal.", err=True
        )


@main.command()
@click.argument("plans", metavar="FILE.plans", type=PATH)
@identity_option
@access_options
@click.option("--id", "name", metavar="NAME", help="Unique in the fleet. [default: the file's name]")
@console.weight_options
@click.option("--once", is_flag=True, help="Exit after one plan.")
@json_option
def plan(
    plans: Path, identity: Path | None, access: Access, name: str | None, once: bool, as_json: bool, **weights: Any
) -> None:
    """Take part in `fedwatt plan serve` with this device's own plans, and print a line for each pick."""

    def show(pick: int, values: list[float]) -> None:
        click.echo(json.dumps({"selected": pick, "values": values}) if as_json else f"selected plan {pick}")

    broker, topics, name = access.device_route(identity, name)
    agent = PlanAgent(plans, name or plans.stem, broker, topics, show, **weights)
    with console.stopping_on_signals(agent.stop):
        agent.run(once)
