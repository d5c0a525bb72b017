"""Commands that admit devices to a fleet and shut them out: `enroll` and `revoke`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedwatt.cli.fleet import apply_to_broker, fleet_dir_option
from fedwatt.cli.links import parse_until, print_links
from fedwatt.connection import open_folder
from fedwatt_common.console import PATH, json_option, print_json
from fedwatt_wire.identity import date_of
from fedwatt_wire.messages import DEFAULT_DATASET

if TYPE_CHECKING:
    from fedwatt_coordinator.fleet.folder import FleetFolder

# A name that is given twice counts once.
names_argument = click.argument(
    "names", metavar="NAME...", nargs=-1, required=True, callback=lambda _, __, names: tuple(dict.fromkeys(names))
)


@click.command()
@names_argument
@click.option("--code", "by_code", is_flag=True, help="Print a one-time code, with which the device makes its own key.")
@click.option("--link", "by_link", is_flag=True, help="Print a one-time link and its QR code, for a browser.")
@click.option(
    "--devices", type=int, help="With --link, an invitation for this many browsers: NAME-1, NAME-2 and so on."
)
@click.option(
    "--dataset", metavar="NAME", help="With --link, the name of its browsers' data, by which tasks pick them."
)
@click.option("--tag", "tags", multiple=True, metavar="NAME", help="With --link, a tag of its browsers. Repeat it.")
@click.option("--valid-hours", type=float, help="How long a code or a link can be used. [default: 24]")
@click.option(
    "--until", metavar="TIME", help="Until when a link can be used, such as '2030-12-31 18:00' in local time."
)
@click.option("--out", type=PATH, help="The folder for identity files. [default: the current one]")
@click.option("--websockets", is_flag=True, help="For a device whose network allows only the fleet's --wss-port.")
@click.option(
    "--aggregator", "as_aggregators", is_flag=True, help="Enrol for `fedwatt aggregator`, and not as a device."
)
@fleet_dir_option
@json_option
def enroll(
    names: tuple[str, ...],
    by_code: bool,
    by_link: bool,
    devices: int | None,
    dataset: str | None,
    tags: tuple[str, ...],
    valid_hours: float | None,
    until: str | None,
    out: Path | None,
    websockets: bool,
    as_aggregators: bool,
    fleet_dir: Path | None,
    as_json: bool,
) -> None:
    """Admit devices. With --code, print for each a code to give to `fedwatt-agent enroll` on the device.

    With --link, print for each a link to open in a browser. With neither, make each device's key here, and
    write it into an identity file, NAME.fedwatt.
    """
    if by_code and out:
        raise click.UsageError("--code writes no files; give --out to `fedwatt-agent enroll` on the device")
    if by_link and (by_code or out or websockets or as_aggregators):
        raise click.UsageError("--link is for browsers, which need no --code, --out, --websockets or --aggregator")
    if valid_hours is not None and not (by_code or by_link):
        raise click.UsageError("--valid-hours is for codes and links; add --code or --link")
    if (devices is not None or until is not None) and not by_link:
        raise click.UsageError("--devices and --until are for links; add --link")
    if (dataset is not None or tags) and not by_link:
        raise click.UsageError("--dataset and --tag are for links; give an agent --data NAME=PATH and --tag itself")
    if valid_hours is not None and until is not None:
        raise click.UsageError("give either --valid-hours or --until")
    folder = open_folder(fleet_dir)
    from fedwatt_coordinator.fleet.enrolling import DEFAULT_CODE_HOURS, expiry_after

    hours = DEFAULT_CODE_HOURS if valid_hours is None else valid_hours
    if by_link:
        expires_unix_s = expiry_after(hours) if until is None else parse_until(until)
        links = folder.issue_links(
            names, devices, expires_unix_s, DEFAULT_DATASET if dataset is None else dataset, tags
        )
        print_links(folder, links, devices, expires_unix_s, as_json)
        return
    if by_code:
        _print_codes(folder, names, websockets, hours, as_json, as_aggregators)
        return
    paths = folder.enroll(names, out or Path(), websockets, as_aggregators=as_aggregators)
    apply_to_broker(folder)
    if as_json:
        print_json({"identities": {name: str(path) for name, path in paths.items()}})
    else:
        click.echo(f"Wrote {', '.join(map(str, paths.values()))}. Each holds a secret key: move it to its device.")


def _print_codes(
    folder: "FleetFolder",
    names: tuple[str, ...],
    websockets: bool,
    valid_hours: float,
    as_json: bool,
    as_aggregators: bool,
) -> None:
    """Issue a code for each device, and print one to a line."""
    codes = folder.issue_codes(names, websockets, valid_hours, as_aggregators=as_aggregators)
    is_running, [expires_unix_s] = apply_to_broker(folder), {code.expires_unix_s for code in codes.values()}
    if as_json:
        texts = {name: code.text() for name, code in codes.items()}
        print_json({"codes": texts, "expires_unix_s": expires_unix_s, "broker_running": is_running})
        return
    for name, code in codes.items():
        click.echo(f"{name}: {code.text()}")
    first = "Then" if is_running else "Start `fedwatt serve` or `fedwatt broker`, and then"
    click.echo(
        f"Each code admits whoever uses it first, until {date_of(expires_unix_s)}, so pass it on privately. "
        f"{first} run `fedwatt-agent enroll CODE` on the device, or give the installer --code CODE.",
        err=True,
    )


@click.command()
@names_argument
@click.option("--joined", is_flag=True, help="For an invitation, also revoke the browsers that it has admitted.")
@fleet_dir_option
@json_option
def revoke(names: tuple[str, ...], joined: bool, fleet_dir: Path | None, as_json: bool) -> None:
    """Shut devices out for good, also while they are connected, and withdraw codes, links and invitations."""
    folder = open_folder(fleet_dir)
    before = folder.register()
    folder.revoke(names, joined)
    is_running, after = apply_to_broker(folder), folder.register()
    gone = {name: member for name, member in before.enrolled.items() if name not in after.enrolled}
    revoked = [*dict.fromkeys([*names, *(gone if joined else ())])]
    if as_json:
        print_json({"revoked": revoked, "broker_running": is_running})
        return
    click.echo(f"Revoked {', '.join(revoked)}.", nl=False)
    # The gateway refuses browsers and links by itself, whoever runs the broker.
    links = {link.name for link in before.links}
    if any(not gone[name].link if name in gone else name not in links for name in revoked):
        click.echo(
            " The broker has hung up on them." if is_running else " If you run Mosquitto yourself, restart it.",
            nl=False,
        )
    click.echo()
    invitations = {link.sha256 for link in after.links if link.name in names}
    if staying := sum(member.link in invitations for member in after.enrolled.values()):
        click.echo(f"Browsers that have joined stay enrolled ({staying:,}); add --joined to revoke them too.")
