"""Batches of rows from CSV, JSON Lines or Parquet. A batch's index counts rows from the first after the header."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

BATCH_ROWS = 50_000
BATCH_BYTES = 8 * 2**20
MAX_LINE_BYTES = 2**20
MAX_TITLE_LINES = 50
SEPARATORS = ",;\t|"

Knows = Callable[[str], object]


def _first_lines(path: Path) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        lines = list(islice(iter(lambda: file.readline(MAX_LINE_BYTES), ""), MAX_TITLE_LINES))
    if any(len(line) >= MAX_LINE_BYTES for line in lines):
        raise ValueError(f"a line is longer than {MAX_LINE_BYTES:,} bytes")
    return lines


def _fields(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def find_header(path: Path, knows: Knows) -> tuple[int, str, list[str]]:
    """The line and separator that give the most known column names, and the names."""
    lines = _first_lines(path) or [""]
    options = ((at, separator, _fields(line, separator)) for at, line in enumerate(lines) for separator in SEPARATORS)
    return max(options, key=lambda option: (sum(bool(knows(name)) for name in option[2]), -option[0]))


def _check_quotes(frame: pd.DataFrame, separator: str) -> None:
    """A quote that is never closed swallows the rows behind it."""
    for label in frame:
        for cell in frame[label][frame[label].str.contains("[\r\n]")]:
            if any(line.count(separator) >= frame.shape[1] - 1 for line in cell.splitlines()[1:]):
                raise ValueError(f"the cell {cell[:40]!r} runs over whole rows; close or remove its quote")


def csv_batches(path: Path, at: int, separator: str, names: Sequence[str]) -> Iterator[pd.DataFrame]:
    labels = [str(index) for index in range(len(names))]
    uneven: list[str] = []

    def keep_aside(row: Any) -> str:
        """Spreadsheets drop empty cells from the end of a row, or add some."""
        uneven.append(row.text)
        return "skip"

    def evened(text: str) -> list[str]:
        fields = next(csv.reader(text.splitlines(keepends=True), delimiter=separator), [])
        if any(field.strip() for field in fields[len(names) :]):
            raise ValueError(
                f"the row {text[:60]!r} has more cells than the header; quote cells that hold {separator!r}"
            )
        return [*fields, *[""] * len(names)][: len(names)]

    if len(_first_lines(path)) <= at + 1:
        return
    reader = pyarrow.csv.open_csv(
        path,
        pyarrow.csv.ReadOptions(skip_rows=at + 1, column_names=labels, block_size=BATCH_BYTES, use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=keep_aside
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(labels, pa.string())),
    )
    for batch in chain(reader, [None]):
        frames = [] if batch is None else [batch.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)]
        frames += [pd.DataFrame(map(evened, uneven), columns=labels, dtype="string[pyarrow]")] if uneven else []
        uneven.clear()
        for frame in frames:
            _check_quotes(frame, separator)
            yield frame.set_axis(names, axis=1)


def _record(line: str, number: int) -> Any:
    try:
        record = json.loads(line) if line.strip() else {}
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise ValueError(f"line {number} is not one JSON object; give one object a line")
    return record


def json_batches(path: Path) -> Iterator[pd.DataFrame]:
    with path.open(encoding="utf-8-sig") as file:
        lines = enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), ""), start=1)
        while records := [_record(line, number) for number, line in islice(lines, BATCH_ROWS)]:
            yield pd.DataFrame(records)


def parquet_batches(path: Path) -> Iterator[pd.DataFrame]:
    for batch in pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches(BATCH_ROWS):
        fields = [field.with_type(pa.float64()) if pa.types.is_decimal(field.type) else field for field in batch.schema]
        yield batch.cast(pa.schema(fields)).to_pandas(ignore_metadata=True)
