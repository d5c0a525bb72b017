"""A table of the user's, with its columns recognised and its cells read."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from fedwatt_power.analysis import cells, files
from fedwatt_power.errors import PowerError

Kind = Literal["text", "amount", "count", "time"]


@dataclass(frozen=True)
class Spelling:
    """What to assume where a file is ambiguous. `columns` maps our names to the file's."""

    decimal: str | None = None
    day_first: bool | None = None
    columns: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Column:
    """`scale` converts the file's unit to ours."""

    name: str
    kind: Kind
    scale: float = 1


def plain_name(header: str) -> str:
    """ "Compute time (s)" and "computeTimeS" are both compute_time_s."""
    return "_".join(
        re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", "_", unicodedata.normalize("NFKC", header)).casefold())
    )


class Table:
    """`recognise` maps a plain name to a column, or to None if it is of no use."""

    def __init__(self, path: Path, recognise: Callable[[str], Column | None], spelling: Spelling) -> None:
        self.path, self.headers = path, dict[str, Column | None]()
        renamed = {plain_name(theirs): plain_name(ours) for ours, theirs in spelling.columns.items()}
        self._recognise = lambda header: recognise(renamed.get(plain_name(header), plain_name(header)))
        self._decimal, self._day_first = spelling.decimal, spelling.day_first
        self._usual_decimal: str | None = "."

    def __iter__(self) -> Iterator[pd.DataFrame]:
        """Batches under our column names, without empty rows, repeated headers and totals."""
        start = 0
        try:
            for raw in self._batches():
                raw.index = pd.RangeIndex(start, start := start + len(raw))
                yield self._read(raw)
        except OSError as error:
            raise PowerError(f"{self.path}: {error.strerror or error}; check the path") from None
        except UnicodeDecodeError:
            raise PowerError(f"{self.path}: not text in UTF-8; save it as CSV UTF-8, JSON Lines or Parquet") from None
        except (cells.CellError, ValueError, csv.Error, pa.ArrowException) as error:
            fix = "; save it as CSV UTF-8" if "UTF8" in str(error) else ""
            raise PowerError(f"{self.path}: {error}{fix}") from None

    def _batches(self) -> Iterator[pd.DataFrame]:
        with self.path.open("rb") as file:
            start = file.read(4096)
        if start.startswith(b"PAR1"):
            return files.parquet_batches(self.path)
        if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[{", b"[\n")):
            return files.json_batches(self.path)
        at, separator, names = files.find_header(self.path, self._recognise)
        self._note(names)
        # Where commas do not separate cells, they may well be the decimal mark.
        self._usual_decimal = "." if separator == "," else None
        return (
            files.csv_batches(self.path, self._recognise, at, separator, names)
            if any(self.headers.values())
            else iter(())
        )

    def _note(self, headers: Any) -> dict[str, Column]:
        known: dict[str, Column] = {}
        for header in map(str, headers):
            column = self.headers[header] = self.headers.get(header) or self._recognise(header)
            if column and (twin := next((other for other, seen in known.items() if seen.name == column.name), None)):
                raise ValueError(f"the columns {twin!r} and {header!r} both give {column.name}; remove or rename one")
            known |= {header: column} if column else {}
        return known

    def _read(self, raw: pd.DataFrame) -> pd.DataFrame:
        columns = self._note(raw.columns)
        raw = raw[self._rows_with_data(raw, columns)]
        numeric = [
            (raw[header], column.kind == "count")
            for header, column in columns.items()
            if column.kind in ("amount", "count")
        ]
        self._decimal = self._decimal or cells.find_decimal(numeric, self._usual_decimal)
        read = {}
        for header, column in columns.items():
            if column.kind == "text":
                # A leading apostrophe keeps a spreadsheet from running the text as a formula.
                read[column.name] = cells.texts(raw[header]).str.replace(r"^'([=+@-])", r"\1", regex=True)
            elif column.kind == "time":
                self._day_first = cells.find_day_first(raw[header]) if self._day_first is None else self._day_first
                read[column.name] = cells.unix_s(raw[header], bool(self._day_first), self._decimal or ".")
            else:
                read[column.name] = cells.amounts(raw[header], self._decimal or ".") * column.scale
        return pd.DataFrame(read, raw.index)

    @staticmethod
    def _rows_with_data(raw: pd.DataFrame, columns: dict[str, Column]) -> Any:
        filled, echoes, is_total = np.zeros(len(raw), int), np.zeros(len(raw), int), np.zeros(len(raw), bool)
        has_number = np.zeros(len(raw), bool)
        for header, column in columns.items():
            if not pd.api.types.is_string_dtype(raw[header].dtype):
                is_filled = is_number = raw[header].notna().to_numpy()
            else:
                text = cells.texts(raw[header])
                is_filled = (text != "").to_numpy(bool)
                is_number = text.str.match(r"[\d+.,'-]").to_numpy(bool) & (column.kind != "text")
                echoes += (text == header.strip()).to_numpy(bool)
                is_total |= text.str.fullmatch(r"(?i)(grand |sub)?totals?:?|sum").to_numpy(bool)
            filled += is_filled
            has_number |= is_number
        # A lone piece of text is a note under the table.
        return (has_number | (filled > 1)) & (echoes < np.maximum(filled, 1)) & ~is_total
