"""`fedwatt setup-page`, which installs the third-party files that the page for browsers loads."""

from pathlib import Path

import click

from fedwatt.extras import require
from fedwatt_common.console import PATH, json_option, print_json


@click.command("setup-page")
@click.option(
    "--from",
    "source",
    type=PATH,
    metavar="FOLDER",
    help="Take the packages from this folder, as tarballs of `npm pack` or unpacked. [default: fetch them with npm]",
)
@json_option
def setup_page(source: Path | None, as_json: bool) -> None:
    """Install onnxruntime-web and MQTT.js, which the page for browsers needs.

    They go into the folder that FEDWATT_PAGE_FILES names, or else into share/fedwatt/page: that of the Python
    environment if it is there, and otherwise that of ~/.local.
    """
    require("coordinator")
    from fedwatt_coordinator.gateway import vendor

    folder = vendor.install(source=source)
    packages = {package.name: package.version for package in vendor.PACKAGES}
    if as_json:
        print_json({"folder": str(folder), "packages": packages})
    else:
        click.echo(f"{' and '.join(f'{name} {version}' for name, version in packages.items())} are in {folder}")
