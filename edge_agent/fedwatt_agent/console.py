"""What the agent's and the coordinator's commands have in common."""

import logging
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar, get_args

import click

from fedwatt_agent.data.drafting import Hints
from fedwatt_epos import EposError
from fedwatt_epos.files import LocalCost
from fedwatt_power import console
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import DEFAULT_BROKER
from fedwatt_wire.table import DateOrder, Decimal, Kind
from fedwatt_wire.topics import DEFAULT_FLEET

F = TypeVar("F", bound=Callable[..., Any])

allow_plain_option = click.option("--allow-plain", is_flag=True, help="Allow unencrypted mqtt:// to another machine.")


class Commands(console.Commands):
    fixes: ClassVar[dict[type[Exception], str]] = console.Commands.fixes | {
        EposError: "",
        FedwattError: "",
        sqlite3.OperationalError: "; check the free space and permissions of the folder",
    }


def drafting_options(command: F) -> F:
    """How a table's columns are to be read. `drafting_hints` gathers all but the label."""
    options = [
        click.option("--label", metavar="COLUMN", help="The column to predict."),
        *(
            click.option(f"--{kind}", multiple=True, metavar="COLUMN", help=f"Give a column the kind {kind!r}.")
            for kind in get_args(Kind)
        ),
        click.option("--missing", multiple=True, metavar="TEXT", help="Another cell that means no value."),
        click.option("--decimal", type=click.Choice(get_args(Decimal)), help="Where the file leaves it open."),
        click.option("--dates", type=click.Choice(get_args(DateOrder)), help="Where the file leaves it open."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def drafting_hints(options: Mapping[str, Any]) -> Hints:
    kinds = {name: kind for kind in get_args(Kind) for name in options[kind]}
    return Hints(kinds, options["missing"], options["decimal"], options["dates"])


def weight_options(command: F) -> F:
    """What an agent cares for in I-EPOS, besides the global cost."""
    kinds = click.Choice(get_args(LocalCost), False)
    local_cost = click.option(
        "--local-cost", type=kinds, default="index", help="A plan's line number (the default), score or 1 - score."
    )
    alpha = click.option("--alpha", type=click.FloatRange(0, 1), default=0.0, help="The weight of unfairness.")
    beta = click.option("--beta", type=click.FloatRange(0, 1), default=0.0, help="The weight of the local cost.")
    return local_cost(alpha(beta(command)))


def broker_options(command: F) -> F:
    broker = click.option(
        "--broker",
        default=DEFAULT_BROKER,
        envvar="FEDWATT_BROKER",
        metavar="URL",
        show_default=True,
        show_envvar=True,
        help="mqtt://, mqtts:// or wss://, with USER:PASSWORD@ if needed.",
    )
    fleet = click.option("--fleet", default=DEFAULT_FLEET, show_default=True, help="Keeps apart fleets on one broker.")
    return broker(fleet(allow_plain_option(command)))


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    for package in "fedwatt_agent", "fedwatt_coordinator", "fedwatt_wire":
        logging.getLogger(package).handlers = [handler]
        logging.getLogger(package).setLevel(logging.INFO)


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda *_: stop()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop_with_parent(stop: Callable[[], None]) -> None:
    """Call `stop` when standard input closes, which it does however the parent process dies."""

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        stop()

    threading.Thread(target=watch, daemon=True).start()
