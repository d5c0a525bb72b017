"""Writes a run's sessions as a log that `fedwatt-power ledger` and spreadsheets read.

Each row also has the [carbon] settings that priced it and an equal share of the server's CPU time. So that command
reproduces the report's figures from the log alone, even after logs have been filtered or joined.
"""

import csv
import json
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from fedwatt_common.output import check_output, replacing
from fedwatt_common.spreadsheet import MAX_LINE_BYTES, write_csv
from fedwatt_coordinator.store.migration import column_or_null
from fedwatt_coordinator.store.reading import stored_task
from fedwatt_wire import FedwattError

BATCH_ROWS = 50_000
# The columns that the log has besides those of the table of sessions.
_ADDED_TYPES = {
    "carbon_method": "TEXT",
    "network_nj_per_bit": "REAL",
    "server_cpu_share_s": "REAL",
    "server_core_w": "REAL",
    "server_pue": "REAL",
    "server_country": "TEXT",
}
# The columns of the table of sessions that run format 1 lacks.
_LATER_TYPES = {"prefix_rows": "REAL", "screen_s": "REAL", "zone": "TEXT", "intensity_source": "TEXT"}
# Every release's log has these columns, so they tell a log from a user's other files.
_SIGNATURE = {"session", "device", "version", "started_unix_s", "device_outcome", "g_per_kwh", "from_series"}

Types = dict[str, str]  # the SQLite type of each column


def _write_csv(rows: sqlite3.Cursor, types: Types, path: Path) -> None:
    write_csv(path, list(types), rows)


def _write_json_lines(rows: sqlite3.Cursor, types: Types, path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(dict(zip(types, row, strict=True))) + "\n" for row in rows)


def _write_parquet(rows: sqlite3.Cursor, types: Types, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    arrow_types = {"TEXT": pa.string(), "INTEGER": pa.int64(), "REAL": pa.float64()}
    schema = pa.schema({name: arrow_types[kind] for name, kind in types.items()})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := rows.fetchmany(BATCH_ROWS):
            writer.write_table(pa.Table.from_pylist(list(map(dict, batch)), schema))


_WRITERS = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}


def _columns_of(path: Path) -> Iterable[str]:
    """Return the names of the columns in an existing .parquet, .csv or .jsonl file."""
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        return list(pyarrow.parquet.read_schema(path).names)
    with path.open(encoding="utf-8-sig") as file:
        line = file.readline(MAX_LINE_BYTES)
    return next(csv.reader([line])) if path.suffix.lower() == ".csv" else dict(json.loads(line))


def _is_log(path: Path, types: Types) -> bool:
    """Return whether a file is an earlier log, and so may be replaced. It is not if a user has added a column."""
    try:
        return _SIGNATURE <= set(_columns_of(path)) <= set(types)
    except (ValueError, TypeError, RecursionError, csv.Error):
        return False


def _lacking_columns(db: sqlite3.Connection) -> Types:
    """Return the columns that the log of an older run has empty, so that it can be joined with newer logs."""
    return {name: kind for name, kind in _LATER_TYPES.items() if column_or_null(db, "sessions", name) != name}


def session_rows(db: sqlite3.Connection) -> sqlite3.Cursor:
    """Return the rows of the log, in the order in which the sessions started."""
    cpu_s, sessions = db.execute("SELECT server_cpu_s, (SELECT count(*) FROM sessions) FROM run").fetchone()
    carbon = stored_task(db).carbon
    added = vars(carbon) | {"carbon_method": carbon.method, "server_cpu_share_s": cpu_s / max(sessions, 1)}
    lacking = _lacking_columns(db)
    added |= dict.fromkeys(lacking)
    constants = ", ".join(f":{name} AS {name}" for name in (*lacking, *_ADDED_TYPES))
    # Sessions that start together are in the order of their numbers: s-9 is shorter than s-10.
    return db.execute(f"SELECT *, {constants} FROM sessions ORDER BY started_s, length(session), session", added)


def write_sessions(db: sqlite3.Connection, path: Path) -> None:
    """Write the log whole or not at all. It may replace an earlier log, but no other file."""
    types = {column["name"]: column["type"] for column in db.execute("PRAGMA table_info(sessions)")}
    types |= _lacking_columns(db) | _ADDED_TYPES
    if path.suffix.lower() not in _WRITERS and not path.is_dir():  # `check_output` has a better error for a folder
        raise FedwattError(f"{path}: unknown kind of log; end the name in .csv, .jsonl or .parquet")
    check_output(path, "session log", lambda earlier: _is_log(earlier, types))
    with replacing(path) as draft:
        _WRITERS[path.suffix.lower()](session_rows(db), types, draft)
