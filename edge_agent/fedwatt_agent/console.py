"""What the agent's and the coordinator's commands have in common."""

import json
import logging
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from fedwatt_power import PowerError
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import DEFAULT_BROKER
from fedwatt_wire.topics import DEFAULT_FLEET

F = TypeVar("F", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
allow_plain_option = click.option("--allow-plain", is_flag=True, help="Allow unencrypted mqtt:// to another machine.")


class Commands(click.Group):
    """Turns each error that a user can mend into one message with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (FedwattError, PowerError) as error:
            raise click.ClickException(str(error)) from None
        except sqlite3.OperationalError as error:
            raise click.ClickException(f"{error}; check the free space and permissions of the folder") from None
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{where}{error.strerror or error}; check the path and the free space") from None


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


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, allow_nan=False))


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
