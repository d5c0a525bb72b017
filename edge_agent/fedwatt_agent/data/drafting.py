"""Drafts a schema from a table: each column's kind, and its values or its mean and spread."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fedwatt_agent.data import cells
from fedwatt_agent.data.errors import DataError
from fedwatt_agent.data.features import read_amounts
from fedwatt_agent.data.sheet import AS_UTF8, Sheet
from fedwatt_power.spreadsheet import plain_name
from fedwatt_wire.schema import SchemaError
from fedwatt_wire.table import MISSING, DateOrder, Decimal, Field, Kind, Table

MAX_VALUES = 100
MAX_LABELS = 1000
MAX_COUNTED = 5000
MAX_CODES = 20
_MISSING = frozenset(map(cells.fold, MISSING))
_IDENTITY = re.compile(r"((user|customer|client|account|member|row|record)_?)?(id|uuid|guid)|index|unnamed_\d+|")
_CODE = re.compile(r"(.*_)?(id|code|type|zip|postcode)")


@dataclass
class _Tally:
    """How often each of a column's first distinct cells occurs."""

    counts: Counter[str] = field(default_factory=Counter)
    has_gaps: bool = False

    def add(self, column: Sequence[str]) -> None:
        is_full = len(self.counts) >= MAX_COUNTED
        for cell, count in Counter(column).items():
            if cells.fold(cell) in _MISSING:
                self.has_gaps = True
            elif not is_full:
                self.counts[cell.strip()] += count

    def values(self) -> dict[str, tuple[str, int]]:
        """For each distinct value, its commonest spelling and its rows."""
        merged: dict[str, tuple[str, int]] = {}
        for cell, count in self.counts.most_common():
            spelling, so_far = merged.get(key := cells.category_keys(cells.fold(cell))[0], (cell, 0))
            merged[key] = spelling, so_far + count
        return merged


def _guess(name: str, tally: _Tally, is_label: bool) -> Kind:
    values, rows = tally.values(), tally.counts.total()
    texts = {cell: cells.fold(cell) for cell in tally.counts}
    numbers = {cell: readings for cell, text in texts.items() if (readings := cells.numbers(text))}
    # A few cells that do not fit are typing errors, and reading the column will name them.
    is_number = sum(tally.counts[cell] for cell in numbers) > 0.9 * rows
    is_date = sum(tally.counts[cell] for cell, text in texts.items() if cells.days(text)) > 0.9 * rows
    amounts = [min(map(abs, readings.values())) for readings in numbers.values()]
    is_whole = is_number and all(amount == int(amount) for amount in amounts)
    is_unique = rows >= 10 and len(values) > (0.5 if len(values) > MAX_VALUES else 0.9) * rows
    if is_label:
        return "number" if is_number and (not is_whole or len(values) > MAX_VALUES or is_unique) else "category"
    is_code = bool(_CODE.fullmatch(plain_name(name)))
    if not rows or _IDENTITY.fullmatch(plain_name(name)) or (is_unique and is_code):
        return "ignore"
    if is_number:
        has_long_codes = len(values) <= min(MAX_CODES, rows // 5) and min(amounts) >= 1e6
        return "category" if is_whole and (is_code or has_long_codes) else "number"
    return "date" if is_date else "ignore" if is_unique else "category"


def ordered(values: Mapping[str, str]) -> tuple[str, ...]:
    """Spellings in the order of their keys, so that the order depends on no file."""
    keys = sorted(values, key=lambda key: (cells.numbers(key).get(".", math.inf), key))
    return tuple(values[key] for key in keys)


def pooled(a: Field, b: Field) -> Field:
    """The mean and spread of two sets of rows together."""
    share = b.rows / (a.rows + b.rows or 1)
    gap = b.mean - a.mean
    std = math.hypot(a.std * (1 - share) ** 0.5, b.std * share**0.5, gap * (share * (1 - share)) ** 0.5)
    return replace(a, mean=a.mean + gap * share, std=std, rows=a.rows + b.rows)


def _category(sheet: Sheet, drafted: Field, tally: _Tally, limit: int, min_rows: int) -> Field:
    if any("\ufffd" in cell for cell in tally.counts):
        raise DataError(f"{sheet.path}: the column {drafted.name!r} is not UTF-8; {AS_UTF8}")
    common = sorted(tally.values().items(), key=lambda item: (-item[1][1], item[0]))[:limit]
    values = ordered({key: spelling for key, (spelling, count) in common if count >= min_rows})
    return replace(drafted, kind="category" if values else "ignore", values=values, rows=tally.counts.total())


def draft(
    path: Path,
    label: str,
    kinds: Mapping[str, Kind],
    decimal: Decimal | None = None,
    dates: DateOrder | None = None,
    min_rows: int = 1,
) -> Table:
    """`kinds` overrule the guesses. A category's value, or a mean, that fewer than `min_rows` share is left out."""
    sheet = Sheet(path, [label, *kinds], (decimal, dates))
    label_at, given = sheet.index(label), {sheet.index(name): kind for name, kind in kinds.items()}
    tallies = [_Tally() for _ in sheet.header]
    for block in sheet.blocks():
        for tally, column in zip(tallies, block.columns, strict=True):
            tally.add(column)
    if not tallies[label_at].counts:
        raise DataError(f"{path}: no row has a value under {label!r}; give labelled rows")

    fields: list[Field] = []
    for at, (name, tally) in enumerate(zip(sheet.header, tallies, strict=True)):
        kind, is_label = given.get(at) or _guess(name, tally, at == label_at), at == label_at
        if kind != "ignore":
            sheet.index(name)  # refuses a name that stands twice
        if kind == "category" and is_label and len(tally.values()) > MAX_LABELS:
            raise DataError(f"{path}: {label!r} has more than {MAX_LABELS:,} values; choose another --label")
        if kind == "category":
            limits = (MAX_LABELS, 1) if is_label else (MAX_VALUES, min_rows)
            fields.append(_category(sheet, Field(name, "ignore"), tally, *limits))
        elif kind == "ignore" or tally.counts.total() < min_rows:
            fields.append(Field(name, "ignore", rows=tally.counts.total()))
        else:
            fields.append(Field(name, kind, flag_missing=tally.has_gaps and not is_label))
    for block in sheet.blocks():
        for at, each in enumerate(fields):
            if each.kind in ("number", "date"):
                values = read_amounts(sheet, block, at, each.kind, _MISSING)
                if (values := values[~np.isnan(values)]).size:
                    part = replace(each, mean=float(values.mean()), std=float(values.std()), rows=values.size)
                    fields[at] = pooled(each, part)
    try:
        label_field = fields.pop(label_at)
        return Table(label_field, tuple(each for each in fields if each.name), decimal=decimal, dates=dates)
    except SchemaError as error:
        raise DataError(f"{path}: {error}") from None
