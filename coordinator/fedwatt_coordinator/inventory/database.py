"""Opens `inventory.db` in a service's folder. `schema.sql` explains its tables."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path

from fedwatt_wire import FedwattError

INVENTORY_FILE, INVENTORY_FORMAT = "inventory.db", 1
BUSY_TIMEOUT_S = 30.0  # the service and a command may write at the same time


@contextmanager
def opened(folder: Path) -> Iterator[sqlite3.Connection]:
    """Open the inventory, creating it if need be. Writes are committed by `with db:`."""
    path = folder / INVENTORY_FILE
    try:
        with closing(sqlite3.connect(path, BUSY_TIMEOUT_S)) as db:
            db.row_factory = sqlite3.Row
            (found_format,) = db.execute("PRAGMA user_version").fetchone()
            if found_format > INVENTORY_FORMAT:
                raise FedwattError(f"{path}: its format is newer than {INVENTORY_FORMAT}; upgrade fedwatt")
            if not found_format:
                db.execute("PRAGMA journal_mode = WAL")
                db.executescript(files(__package__).joinpath("schema.sql").read_text("utf-8"))
            yield db
    except sqlite3.OperationalError as error:
        raise FedwattError(f"{path}: {error}; check that you may write to its folder, and that it has room") from None
    except sqlite3.DatabaseError as error:
        fix = "restore it from a backup, or remove it and lose only the costs of deleted runs"
        raise FedwattError(f"{path}: damaged ({error}); {fix}") from None


def json_rows(columns: int) -> str:
    """Return SQL that selects the rows of the JSON array in the parameter `:rows`. More columns may precede it.

    One statement then writes a whole batch. With `executemany`, each row would wait for Python's global lock.
    """
    return (
        ", ".join(f"json_extract(value, '$[{index}]')" for index in range(columns)) + " FROM json_each(:rows) WHERE 1"
    )
