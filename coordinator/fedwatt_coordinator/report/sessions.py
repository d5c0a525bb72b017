"""A run's sessions as a log that `fedwatt-power ledger` and spreadsheets read."""

import json
import sqlite3
from pathlib import Path

from fedwatt_power.spreadsheet import write_csv
from fedwatt_wire import FedwattError

BATCH_ROWS = 50_000


def _write_parquet(db: sqlite3.Connection, rows: sqlite3.Cursor, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    types = {"TEXT": pa.string(), "INTEGER": pa.int64(), "REAL": pa.float64()}
    schema = pa.schema({column["name"]: types[column["type"]] for column in db.execute("PRAGMA table_info(sessions)")})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while batch := rows.fetchmany(BATCH_ROWS):
            writer.write_table(pa.Table.from_pylist(list(map(dict, batch)), schema))


def write_sessions(db: sqlite3.Connection, path: Path) -> None:
    rows = db.execute("SELECT * FROM sessions ORDER BY started_s, session")
    match path.suffix.lower():
        case ".csv":
            write_csv(path, [column[0] for column in rows.description], rows)
        case ".jsonl":
            with path.open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(dict(row)) + "\n" for row in rows)
        case ".parquet":
            _write_parquet(db, rows, path)
        case _:
            raise FedwattError(f"{path}: unknown kind of log; end the name in .csv, .jsonl or .parquet")
