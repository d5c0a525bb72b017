"""A CSV file as people and spreadsheets save it, read a block of rows at a time."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from fedwatt_agent.data import cells
from fedwatt_agent.data.errors import DataError
from fedwatt_power import spreadsheet

SUFFIXES = (".csv", ".tsv", ".txt")
BLOCK_CELLS = 50_000
MAX_COLUMNS = 10_000
AS_UTF8 = "save it as CSV UTF-8"
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|average|mean")


@dataclass(frozen=True)
class Block:
    lines: Sequence[int]
    columns: Sequence[Sequence[str]]


def name_key(header: str) -> str:
    return spreadsheet.plain_name(header).replace("_", "") or header.strip()


def is_sheet(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}; give the path of a CSV file") from None
    except (ValueError, csv.Error) as error:
        raise DataError(f"{path}: {error}") from None


class Sheet:
    """The header is the line that has the most of `names`. `assumed` is used where the file's locale is unclear."""

    def __init__(self, path: Path, names: Iterable[str], assumed: Collection[str | None] = ()) -> None:
        self.path, self._assumed = path, assumed
        keys = set(map(name_key, names))
        with _explained(path):
            self._at, self._separator, header = spreadsheet.find_header(path, lambda n: name_key(n) in keys, "replace")
        self.header = [name.strip() for name in header]
        self._proofs: dict[tuple[object, int], set[str]] = {}
        if "\0" in "".join(header):
            raise DataError(f"{path}: not text in UTF-8; {AS_UTF8}")
        if len(header) > MAX_COLUMNS:
            raise DataError(f"{path}: it has more than {MAX_COLUMNS:,} columns; use an .npz file")

    def find(self, name: str) -> int | None:
        found = [at for at, header in enumerate(self.header) if header == name]
        found = found or [at for at, header in enumerate(self.header) if name_key(header) == name_key(name)]
        if len(found) > 1:
            raise DataError(f"{self.path}: {len(found)} columns are called {name!r}; rename or remove all but one")
        return found[0] if found else None

    def index(self, name: str) -> int:
        if (at := self.find(name)) is not None:
            return at
        listing = ", ".join(map(repr, self.header))
        if not self.header:
            raise DataError(f"{self.path}: it is empty; give a table with a header row")
        if "\ufffd" in listing:
            raise DataError(f"{self.path}: not text in UTF-8; {AS_UTF8}")
        raise DataError(f"{self.path}: it has no column {name!r}, only {listing:.300}; add or rename one")

    def blocks(self) -> Iterator[Block]:
        """Without empty rows, notes, repeated headers and a last row of totals."""
        ahead = pairwise(chain(self._rows(), [(0, [])]))
        rows = (row for row, (following, _) in ahead if following or not _is_total(row[1]))
        while block := list(islice(rows, BLOCK_CELLS // len(self.header))):
            yield Block([line for line, _ in block], list(zip(*(row for _, row in block), strict=True)))

    def error(self, block: Block, column: int, cell: str, problem: str) -> DataError:
        line = block.lines[block.columns[column].index(cell)]
        problem = f"is not UTF-8; {AS_UTF8}" if "\ufffd" in cell else problem
        return DataError(f"{self.path}, line {line}, column {self.header[column]!r}: {cell[:40]!r} {problem}")

    def settle(self, read: Callable[[str], cells.Readings], block: Block, column: int, cell: str) -> float | None:
        """The cell's value. Of two readings, the one holds that other cells prove, those of its own column first."""
        readings = read(cells.fold(cell))
        if len(set(readings.values())) < 2:
            return next(iter(readings.values()), None)
        if not any(known is read for known, _ in self._proofs):
            self._prove(read)
        everywhere = set().union(*(proofs for (known, _), proofs in self._proofs.items() if known is read))
        usual = {"."} if self._separator == "," and "," not in cell else set()
        for proofs in self._proofs[read, column], everywhere, self._assumed, usual:
            if len(fitting := readings.keys() & proofs) == 1:
                return readings[fitting.pop()]
        if read is cells.numbers:
            problem = 'may have decimals or thousands; save it without a thousands mark, or set decimal = "." or ","'
        else:
            problem = 'may start with the day or the month; save it like 2020-01-31, or set dates = "dmy" or "mdy"'
        raise self.error(block, column, cell, f"{problem} in the schema (--decimal and --dates, when drafting it)")

    def _prove(self, read: Callable[[str], cells.Readings]) -> None:
        proofs: list[set[str]] = [set() for _ in self.header]
        for block in self.blocks():
            for found, column in zip(proofs, block.columns, strict=True):
                if not found:
                    found.update(*(each for cell in set(column) if len(each := read(cells.fold(cell))) == 1))
        self._proofs |= {(read, column): found for column, found in enumerate(proofs)}

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        width, names = len(self.header), [name_key(name) for name in self.header]
        with _explained(self.path):
            lines = islice(spreadsheet.lines(self.path, "replace"), self._at + 1, None)
            reader, line = csv.reader(lines, delimiter=self._separator, skipinitialspace=True), self._at + 1
            for row in reader:
                first, line = line + 1, self._at + 1 + reader.line_num
                if line > first and any(spreadsheet.swallows_rows(cell, self._separator, width) for cell in row):
                    raise ValueError(f"a cell in line {first} runs over whole rows; close or remove its quote")
                if "".join(row[width:]).strip():
                    raise ValueError(
                        f"line {first} has more cells than the header; quote cells that hold {self._separator!r}"
                    )
                # Spreadsheets drop empty cells from the end of a row, or add some.
                row = (row + [""] * width)[:width] if len(row) != width else row
                is_note = not "".join(row[1:] if width > 2 else row).strip()
                if not is_note and not (_is_spelt_like(row[0], names[0]) and list(map(name_key, row)) == names):
                    yield first, row


def _is_spelt_like(cell: str, key: str) -> bool:
    """A cheap first test for a repeated header."""
    return cell[-1:].isdigit() == key[-1:].isdigit() and name_key(cell) == key


def _is_total(row: Sequence[str]) -> bool:
    kinds = Counter(
        "total" if _TOTAL.fullmatch(text) else "number" if cells.numbers(text) or not text else "word"
        for text in map(cells.fold, row)
    )
    return (
        kinds["total"] == 1 and not kinds["word"] and bool(_TOTAL.fullmatch(cells.fold(next(filter(str.strip, row)))))
    )
