"""Helpers for all of fedwatt's commands: shared options, error messages, JSON output and stopping."""

import functools
import json
import os
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click

from fedwatt_wire import FedwattError

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")


def with_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine several click options into one decorator. The help lists them in the order given."""
    return lambda command: functools.reduce(lambda made, option: option(made), reversed(options), command)


class Commands(click.Group):
    """A group of commands that prints one message, and no traceback, for an error that the user can fix."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FedwattError as error:
            raise click.ClickException(str(error)) from None
        except sqlite3.OperationalError as error:
            raise click.ClickException(f"{error}; check the free space and permissions of the folder") from None
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{where}{error.strerror or error}; check the path and the free space") from None


def print_json(value: object) -> None:
    """Print the output of `--json`. NaN and infinity are errors, as JSON does not have them."""
    click.echo(json.dumps(value, indent=2, allow_nan=False))


def require_extra(extra: str, modules: Iterable[str]) -> None:
    """Tell the user to install `fedwatt[extra]` if any of its `modules` is missing, before an import fails."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise FedwattError(
            f"this needs fedwatt[{extra}] ({', '.join(missing)} not found); "
            f"in fedwatt's folder, run: pip install '.[{extra}]'"
        )


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on Ctrl-C or SIGTERM while the block runs.

    Outside the main thread this does nothing, because Python lets only that thread handle signals.
    """
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda *_: stop()) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def child_environment() -> dict[str, str]:
    """Return this process's environment, with a PYTHONPATH that means the same from another working folder."""
    folders = [str(Path(folder).absolute()) for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def stop_with_parent(stop: Callable[[], None]) -> None:
    """Call `stop`, from a background thread, once the parent process has ended.

    The parent must hold a pipe to this process's standard input. That pipe closes even if the parent is killed.
    """

    def watch() -> None:
        while os.read(sys.stdin.fileno(), 1024):
            pass
        stop()

    threading.Thread(target=watch, daemon=True).start()
