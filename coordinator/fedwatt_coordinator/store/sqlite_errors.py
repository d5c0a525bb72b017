"""Explains SQLite's errors for the databases of a service. Those of a run's own are in `connection.py`."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedwatt_wire import FedwattError


@contextmanager
def explaining_errors(path: Path, fix_for_damage: str) -> Iterator[None]:
    """Within the block, turn an error of the database at `path` into a `FedwattError`."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise FedwattError(f"{path}: {error}; check the file, the folder's permissions and the free space") from None
    except sqlite3.DatabaseError as error:
        raise FedwattError(f"{path}: damaged ({error}); {fix_for_damage}") from None
