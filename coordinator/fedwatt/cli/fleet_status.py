"""Prints a fleet's addresses, devices, codes and links, for `fedwatt init` and `fedwatt status`."""

import time
from typing import TYPE_CHECKING

import click

from fedwatt_common.console import print_json
from fedwatt_wire.broker import Broker
from fedwatt_wire.identity import date_of

if TYPE_CHECKING:
    from fedwatt_coordinator.fleet.page import Page
    from fedwatt_coordinator.fleet.register import Register


def _expiry(unix_s: int) -> str:
    return f"{'expires' if unix_s > time.time() else 'expired'} on {date_of(unix_s)}"


def _page_sentence(page: "Page") -> str:
    host, port = page.address
    if page.certificate:
        how = f"It is served over HTTPS on port {port}."
    elif page.url.startswith("https:"):
        how = f"Point your reverse proxy or tunnel at {Broker('http', host, port)}."
    else:
        how = "Only a browser on this machine can open it."
    return f"Its page for browsers is at {page.url}, in the name of {page.asker}. {how}"


def _browser_keys(register: "Register") -> dict[str, object]:
    """Return what the JSON says about the page, browsers, links and invitations."""
    page, joined = register.page, register.joined_by_link
    return {
        "page": page and {"url": page.url, "operator": page.asker, "port": page.address[1]},
        "browsers": sorted(register.browsers),
        "link_expires_unix_s": {name: link.expires_unix_s for name, link in sorted(register.unused_links.items())},
        "invitations": {
            name: {"devices": link.devices, "joined": joined[link.sha256], "expires_unix_s": link.expires_unix_s}
            for name, link in sorted(register.invitations.items())
        },
    }


def show_fleet(register: "Register", as_json: bool, **more: object) -> None:
    """Print a fleet's broker and devices. `more` holds further keys for the JSON."""
    urls = [*dict.fromkeys([register.url(), register.url(over_websockets=True)])]  # one URL if both are the same
    members = {"enrolled": sorted(register.enrolled), "revoked": sorted(register.revoked)}
    certificates = {
        name: each.expires_unix_s for name, each in sorted(register.enrolled.items()) if each.expires_unix_s
    }
    codes = {name: code.expires_unix_s for name, code in sorted(register.unused_codes.items())}
    if as_json:
        expiries = {"certificate_expires_unix_s": certificates, "code_expires_unix_s": codes}
        browsers = _browser_keys(register) if register.page or register.links else {}
        aggregators = {"aggregators": sorted(register.aggregators)} if register.aggregators else {}
        print_json({"fleet": register.name, "brokers": urls, **members, **expiries, **browsers, **aggregators, **more})
        return
    click.echo(f"The fleet {register.name!r} has its broker at {' and '.join(urls)}.")
    if register.page:
        click.echo(_page_sentence(register.page))
    notes = dict.fromkeys(register.browsers, " (browser)") | dict.fromkeys(register.aggregators, " (aggregator)")
    for title, names in members.items():
        if names:
            labels = (name + notes.get(name, "") for name in names)
            click.echo(f"{title.capitalize()}: {', '.join(labels)}")
    for name, unix_s in certificates.items():
        click.echo(f"{name}'s certificate {_expiry(unix_s)}, and is renewed when the device is online.")
    for name, unix_s in codes.items():
        click.echo(f"{name}'s code is unused, and {_expiry(unix_s)}.")
    for name, link in sorted(register.unused_links.items()):
        click.echo(f"{name}'s link is unused, and {_expiry(link.expires_unix_s)}.")
    joined = register.joined_by_link
    for name, link in sorted(register.invitations.items()):
        taken = f"{joined[link.sha256]:,} of {link.places:,}"
        click.echo(f"The invitation {name} has admitted {taken} devices, and {_expiry(link.expires_unix_s)}.")
