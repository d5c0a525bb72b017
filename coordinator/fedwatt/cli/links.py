"""What `fedwatt enroll --link` does: it issues links for browsers, and prints each with its QR code."""

import logging
import re
import time
from datetime import timedelta
from typing import TYPE_CHECKING

import click
from dateutil.parser import isoparse

from fedwatt.cli.fleet import apply_to_broker, apply_to_gateway
from fedwatt.cli.qr import qr_code
from fedwatt_common.console import print_json
from fedwatt_wire import FedwattError
from fedwatt_wire.identity import date_of

if TYPE_CHECKING:
    from fedwatt_coordinator.fleet.folder import FleetFolder

log = logging.getLogger(__name__)

_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?:[ T](\d\d?:\d\d(?::\d\d)?) ?(Z|UTC|[+-]\d\d:?\d\d)?)?")


def parse_until(typed: str) -> int:
    """Return --until in Unix seconds. A date alone means its end, and a time with no zone is local."""
    from fedwatt_coordinator.fleet.enrolling import MAX_CODE_HOURS

    parts = _TIME.fullmatch(" ".join(typed.upper().split()))
    try:
        if parts is None:
            raise ValueError
        date, clock, zone = parts.groups("")
        if clock:
            moment = isoparse(f"{date}T{'0' if clock[1] == ':' else ''}{clock}{zone.replace('UTC', 'Z')}")
        else:
            moment = isoparse(date) + timedelta(days=1)
        unix_s = int(moment.timestamp())
    except (ValueError, OverflowError):
        raise FedwattError(f"--until {typed!r} is not a time; write it as 2030-12-31 or '2030-12-31 18:00'") from None
    if not 0 < unix_s - time.time() <= 3600 * MAX_CODE_HOURS:
        raise FedwattError(f"--until must be within the next {MAX_CODE_HOURS // 24} days, not {date_of(unix_s)}")
    return unix_s


def print_links(
    folder: "FleetFolder", links: dict[str, str], devices: int | None, expires_unix_s: int, as_json: bool
) -> None:
    """Put new links into effect, and print them. With `devices`, each is an invitation for that many."""
    # A link cannot be shown again, so it is printed even if the broker or the gateway has a fault.
    try:
        is_running = apply_to_broker(folder)
    except FedwattError as error:
        is_running = False
        log.warning("%s", error)
    is_served = apply_to_gateway(folder)
    if as_json:
        running = {"broker_running": is_running, "page_served": is_served}
        print_json({"links": links, "devices": devices or 1, "expires_unix_s": expires_unix_s, **running})
    else:
        for name, link in links.items():
            click.echo(f"{qr_code(link)}\n{name}: {link}")
        who = "browser that joins" if devices in (None, 1) else f"{devices:,} browsers that join"
        click.echo(
            f"Each link admits the first {who} by it, until {date_of(expires_unix_s)}, so pass it on with care.",
            err=True,
        )
        if not is_running and not is_served:
            click.echo("It opens while `fedwatt serve` or `fedwatt broker` runs.", err=True)
    if (page := folder.register().page) and page.is_local:
        click.echo(
            "It works only on this machine. For phones, run `fedwatt init --page-url https://HOST --operator NAME`, "
            "set up HTTPS as docs/how-to/join-by-link.md shows, and enrol again.",
            err=True,
        )
