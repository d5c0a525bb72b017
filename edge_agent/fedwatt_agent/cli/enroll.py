"""`fedwatt-agent enroll`, which turns a one-time code into an identity file."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedwatt_common.console import json_option, print_json, require_extra
from fedwatt_wire.identity import SUFFIX, date_of

if TYPE_CHECKING:
    from fedwatt_wire.enrollment.code import Code


def _read_code(words: tuple[str, ...]) -> "Code":
    """Return the code in the arguments, or else on standard input. One that was wrapped is several words or lines."""
    from fedwatt_wire.enrollment.code import MAX_TEXT_CHARS, Code, IncompleteCodeError

    if words not in ((), ("-",)):
        return Code.parse(" ".join(words))
    if not sys.stdin.isatty():
        return Code.parse(sys.stdin.buffer.read(MAX_TEXT_CHARS).decode(errors="replace"))
    pasted = _ask("Code")
    while True:
        try:
            return Code.parse(pasted)
        except IncompleteCodeError:
            if not (line := _ask("The rest of it, if any")).strip():
                raise
            pasted += line


def _ask(question: str) -> str:
    """Return a line from the terminal. Unlike `click.prompt`, this writes nothing to standard output."""
    click.echo(f"{question}: ", nl=False, err=True)
    return sys.stdin.buffer.readline().decode(errors="replace")


@click.command()
@click.argument("words", metavar="[CODE]", nargs=-1)
@click.option("--out", type=click.Path(), help=f"The identity file to write, or its folder. [default: NAME{SUFFIX}]")
@click.option("--replace", "replaces", is_flag=True, help="Overwrite that file, whatever it holds.")
@click.option("--broker", metavar="URL", help="Where the fleet's broker is. [default: the address in the code]")
@json_option
def enroll(words: tuple[str, ...], out: str | None, replaces: bool, broker: str | None, as_json: bool) -> None:
    """Make this device's key, and join a fleet with the CODE from `fedwatt enroll NAME --code`.

    Without CODE it reads standard input, where other users cannot see it. The key never leaves this device.
    """
    require_extra("privacy", ["cryptography"])
    from fedwatt_wire.enrollment import enrolling

    code = _read_code(words)
    path = Path(out or ".")
    if path.is_dir() or (out and out.endswith("/")):
        path /= f"{code.name}{SUFFIX}"
    header = enrolling.enroll(code, path, broker, replaces=replaces).header
    assert header.renewal
    if as_json:
        where = {"identity": str(path), "name": header.name, "fleet": header.fleet, "broker": header.broker}
        print_json(where | {"expires_unix_s": header.renewal.expires_unix_s})
    else:
        click.echo(
            f"Enrolled {header.name} at {header.broker}. Give the agent or keeper --identity {path}. "
            f"Its certificate lasts until {date_of(header.renewal.expires_unix_s)}, and renews itself."
        )
