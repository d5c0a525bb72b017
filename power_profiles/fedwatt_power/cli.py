"""The `fedwatt-power` command."""

import json
import sys
from pathlib import Path

import click

from fedwatt_power.errors import PowerError
from fedwatt_power.profile import read_profile

BUSY_CORES = 4


@click.group()
@click.version_option(package_name="fedwatt")
def main() -> None:
    """Offline power analysis."""


@main.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
def show(files: tuple[Path, ...], as_json: bool) -> None:
    """Show the watts that an agent takes from each power_profile.xml."""
    rows = []
    for file in files:
        try:
            power = read_profile(file)
        except PowerError as error:
            click.echo(f"Error: {error}", err=True)
            continue
        cpu_w = power.cpu_w[: BUSY_CORES + 1][-1]
        rows.append(
            {
                "file": str(file),
                "cpu_w": cpu_w,
                "wifi_rx_w": power.wifi_rx_w,
                "wifi_tx_w": power.wifi_tx_w,
                "basis": {"cpu": power.cpu_basis, "wifi": power.wifi_basis},
                "findings": power.findings,
            }
        )
        if not as_json:
            click.echo(f"{file}\n  CPU, up to {BUSY_CORES} busy cores: {cpu_w:.2f} W ({power.cpu_basis})")
            click.echo(f"  Wi-Fi: {power.wifi_rx_w:.2f} W in, {power.wifi_tx_w:.2f} W out ({power.wifi_basis})")
            for finding in power.findings:
                click.echo(f"  - {finding}")
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    sys.exit(len(rows) < len(files))
