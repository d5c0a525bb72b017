"""Opens `inventory.db` in a service's folder. `schema.sql` explains its tables."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path

from fedwatt_coordinator.store.sqlite_errors import explaining_errors
from fedwatt_wire import FedwattError

INVENTORY_FILE, INVENTORY_FORMAT = "inventory.db", 1
BUSY_TIMEOUT_S = 30.0  # the service and a command may write at the same time


@contextmanager
def opened(folder: Path) -> Iterator[sqlite3.Connection]:
    """Open the inventory, creating it if need be. Writes are committed by `with db:`."""
    path = folder / INVENTORY_FILE
    fix_for_damage = "restore it from a backup, or remove it and lose only the costs of deleted runs"
    with explaining_errors(path, fix_for_damage), closing(sqlite3.connect(path, BUSY_TIMEOUT_S)) as db:
        db.row_factory = sqlite3.Row
        (found_format,) = db.execute("PRAGMA user_version").fetchone()
        if found_format > INVENTORY_FORMAT:
            raise FedwattError(f"{path}: its format is newer than {INVENTORY_FORMAT}; upgrade fedwatt")
        if not found_format:
            db.execute("PRAGMA journal_mode = WAL")
            db.executescript(files(__package__).joinpath("schema.sql").read_text("utf-8"))
        yield db


def json_rows(columns: int) -> str:
    """Return what follows SELECT to read the rows of the JSON array in the parameter `:rows`.

    One statement then writes a whole batch. With `executemany`, each row would wait for Python's global lock.
    More columns may precede the text, and conditions may follow it with AND. SQLite needs a WHERE before ON CONFLICT.
    """
    values = ", ".join(f"json_extract(value, '$[{index}]')" for index in range(columns))
    return f"{values} FROM json_each(:rows) WHERE 1"
