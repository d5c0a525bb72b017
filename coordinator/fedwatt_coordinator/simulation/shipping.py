"""Connects to a Dask cluster, and brings files to workers that share no disk with the caller.

A sweep and a single simulation both do this. Files travel as zip archives.
"""

import asyncio
import contextlib
import logging
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from fedwatt_coordinator.simulation.inputs import entries_of
from fedwatt_wire import FedwattError

CONNECT_S = 10  # the longest wait for the Dask scheduler


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop what Dask logs of losses that fedwatt reports itself.

    That is a traceback when a client is closed while it tries to reach a lost scheduler, and a warning for each
    attempt to fetch a result from a lost worker.
    """
    is_cancelled = record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError)
    return not (is_cancelled or str(record.msg).startswith("Couldn't gather"))


@contextlib.contextmanager
def connected(scheduler: str) -> Iterator[Any]:
    """Yield a Dask client of the scheduler at this address."""
    from distributed import Client

    logging.getLogger("distributed.client").addFilter(_is_worth_logging)
    # Made in two steps, as a client that fails to connect must be closed too. Otherwise it holds up Python's exit.
    client = Client.__new__(Client)
    try:
        Client.__init__(client, scheduler.strip(), timeout=CONNECT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        client.close()
        raise FedwattError(f"{scheduler}: no Dask scheduler answers ({error}); check --scheduler") from None
    with client, warnings.catch_warnings():
        # Files are sent as arguments of Dask tasks, and Dask warns that these are large. Its advice, `client.scatter`,
        # would lose the data with a worker that dies, whereas the scheduler keeps arguments.
        warnings.filterwarnings("ignore", "Sending large graph")
        yield client


def archive(files: Iterable[Path], root: Path, out: IO[bytes]) -> None:
    """Write a zip archive of the files, which are named by their paths relative to `root`."""
    with zipfile.ZipFile(out, "w", strict_timestamps=False) as zipped:
        for path in files:
            zipped.write(path, path.relative_to(root))


def archive_input(name: str, out: IO[bytes]) -> None:
    """Write a zip archive of a file or folder that a task names."""
    path = Path(name).resolve() if Path(name).name == ".." else Path(name).absolute()
    archive(entries_of(path), path.parent, out)


def unpack_input(name: str, source: IO[bytes], folder: Path) -> str:
    """Unpack what `archive_input` wrote for `name` into a new `folder`. Return the path that stands for `name` here."""
    folder.mkdir()
    with zipfile.ZipFile(source) as zipped:
        zipped.extractall(folder)
    # The one entry at the top of the archive is the file or folder itself. The user's path is the default, so that an
    # error about an input with no files can name it.
    return str(next(folder.iterdir(), name))


def with_users_paths(message: str, worker_paths: Mapping[str, str]) -> str:
    """Return a worker's message with the paths that the user gave in place of the worker's own."""
    for name, worker_path in worker_paths.items():
        message = message.replace(worker_path, name)
    return message
