"""Brings a run of an earlier format up to date when it is resumed. Reading one needs no migration."""

import json
import sqlite3
from pathlib import Path

from fedwatt_coordinator.algorithms import Update
from fedwatt_coordinator.algorithms.builtin.outlier_guard import sizes_of
from fedwatt_coordinator.algorithms.state import ARRAY
from fedwatt_coordinator.task.settings import Task
from fedwatt_wire.manifest import MANIFEST_FILE, parse_manifest
from fedwatt_wire.schema import from_json

# How many arrays of state (moments) each server optimiser keeps for each parameter. Other optimisers keep none.
_ARRAYS_PER_PARAMETER = {"momentum": 1, "adam": 2, "yogi": 2}
# The columns that formats 3 and 5 added to the table of sessions, and that pricing needs.
_PRICING_COLUMNS = {"zone": "TEXT", "intensity_source": "TEXT", "screen_s": "REAL DEFAULT 0"}
# The tables that format 3 added, as schema.sql has them.
_TABLES_OF_FORMAT_3 = (
    "presence (device TEXT NOT NULL, device_model TEXT NOT NULL, country TEXT, zone TEXT, standby TEXT, "
    "from_unix_s REAL NOT NULL, until_unix_s REAL)",
    "heartbeat (unix_s REAL NOT NULL, activity TEXT NOT NULL)",
)


def migrate(db: sqlite3.Connection, folder: Path, run_format: int) -> None:
    """Migrate a database to the latest format. The transaction is left open, so a refused resume changes nothing."""
    db.execute("BEGIN")
    if run_format < 2:
        _to_format_2(db, folder)
    if run_format < 3:
        _to_format_3(db)
    if run_format < 4:
        db.execute("ALTER TABLE run ADD COLUMN privacy TEXT")
    add_pricing_columns(db)
    db.execute("PRAGMA user_version = 5")


def add_empty_tables(db: sqlite3.Connection, run_format: int) -> None:
    """Give a reader of an older run the tables that it lacks. They are temporary, so the file is unchanged."""
    for table in _TABLES_OF_FORMAT_3 if run_format < 3 else ():
        db.execute(f"CREATE TEMP TABLE {table}")


def column_or_null(db: sqlite3.Connection, table: str, column: str) -> str:
    """Return SQL for a column that older runs lack: its name if this run has it, and otherwise NULL."""
    query = "SELECT 1 FROM pragma_table_info(?) WHERE name = ?"
    return column if db.execute(query, (table, column)).fetchone() else "NULL"


def add_pricing_columns(db: sqlite3.Connection) -> None:
    """Add to the table of sessions those of the columns for pricing that it lacks."""
    for column, kind in _PRICING_COLUMNS.items():
        if column_or_null(db, "sessions", column) != column:
            db.execute(f"ALTER TABLE sessions ADD COLUMN {column} {kind}")


def _to_format_3(db: sqlite3.Connection) -> None:
    db.execute("ALTER TABLE run ADD COLUMN revision INTEGER NOT NULL DEFAULT 0")
    for table in _TABLES_OF_FORMAT_3:
        db.execute(f"CREATE TABLE {table}")


def _to_format_2(db: sqlite3.Connection, folder: Path) -> None:
    """Add the columns and tables of format 2, and move the state of the algorithm's parts.

    Format 2 keeps the state of the algorithm's parts in the table `parts_state`. Format 1 kept the outlier guard's
    state in the column `run.bounds`, and stored the server optimiser's arrays with no description of their shapes. This
    function builds both entries. The files of the optimiser's arrays stay as they are.
    """
    db.execute("ALTER TABLE run ADD COLUMN declining_devices INTEGER")
    db.execute("ALTER TABLE sessions ADD COLUMN prefix_rows REAL")
    db.execute("CREATE TABLE parts_state (version INTEGER PRIMARY KEY, state TEXT NOT NULL)")
    db.execute(
        "CREATE TABLE personal_scores (device TEXT PRIMARY KEY, version INTEGER NOT NULL, tag TEXT NOT NULL, "
        "count INTEGER NOT NULL, metrics TEXT NOT NULL, undone TEXT)"
    )
    for task_json, bounds in db.execute("SELECT task, bounds FROM run WHERE bounds IS NOT NULL").fetchall():
        task, recent, moments = from_json(task_json, Task), {}, {}
        # Format 1 listed each device's latest update under "witnesses", with its norms and claimed counts.
        for device, latest in json.loads(bounds)["witnesses"].items():
            examples, steps, rows = (latest["claims"][name] for name in ("examples", "steps", "rows"))
            # `sizes_of` reads neither the session's name nor the loss, so those are "" and None.
            recent[device] = sizes_of(task, Update("", device, examples, None, steps, rows, norms=latest["norms"]))
        if count := _ARRAYS_PER_PARAMETER.get(task.server.optimizer):
            parameters = parse_manifest((folder / "bundle" / MANIFEST_FILE).read_bytes()).parameters
            # Each `ARRAY` entry is a placeholder, with a type and a shape, for the next of the stored arrays.
            moments = {tensor.name: [{ARRAY: ["float64", tensor.shape]}] * count for tensor in parameters}
        state = json.dumps({"server.optimizer": moments, "outliers": {"recent": recent, "drifts": {}}})
        # The version before the latest gets the state too, as a run falls back to it if the last checkpoint is damaged.
        db.execute("INSERT INTO parts_state SELECT version, ? FROM versions ORDER BY version DESC LIMIT 2", (state,))
    db.execute("UPDATE run SET bounds = NULL")
