"""Drafts a schema from a table: each column's kind, and its values or its mean and spread."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fedwatt_agent.data import cells
from fedwatt_agent.data.errors import DataError
from fedwatt_agent.data.features import each_cell, read_amounts
from fedwatt_agent.data.sheet import AMBIGUITIES, AS_UTF8, READERS, Sheet
from fedwatt_power.spreadsheet import plain_name
from fedwatt_wire.schema import SchemaError
from fedwatt_wire.table import MISSING, DateOrder, Decimal, Field, Kind, Table

log = logging.getLogger(__name__)

MAX_VALUES = 100
MAX_LABELS = 1000
MAX_COUNTED = 5000
MAX_CODES = 20
_PERSON = "(user|customer|client|account|member|row|record|contact)"
_IDENTITY = re.compile(rf"({_PERSON}_?)?(id|uuid|guid)|{_PERSON}_?(no|nr|num|number)|index|unnamed_\d+|")
_PERSONAL = re.compile(
    rf"(({_PERSON}|first|last|full|sur)_?)?name|(.*_)?(e_?mail|address|ssn|iban|(tele)?phone(_?(no|number))?|mobile)"
)
_CODE = re.compile(r"(.*_)?(id|code|type|zip|postcode)")


@dataclass(frozen=True)
class Hints:
    """What the user knows better than a guess. `missing` adds to the usual marks."""

    kinds: Mapping[str, Kind] = field(default_factory=dict)
    missing: tuple[str, ...] = ()
    decimal: Decimal | None = None
    dates: DateOrder | None = None


@dataclass
class _Tally:
    """How often each of a column's first distinct cells occurs."""

    missing: frozenset[str]
    counts: Counter[str] = field(default_factory=Counter)
    gaps: Counter[str] = field(default_factory=Counter)

    def add(self, column: Iterable[str]) -> None:
        if len(self.counts) < MAX_COUNTED:
            for cell, count in Counter(column).items():
                (self.gaps if cells.fold(cell) in self.missing else self.counts)[cell.strip()] += count

    def values(self, decimal: str = ".") -> dict[str, tuple[str, int]]:
        """For each distinct value, its commonest spelling and its rows. A number is spelt plainly."""
        merged: dict[str, tuple[str, int]] = {}
        for cell, count in self.counts.most_common():
            key = cells.identity(cell, decimal)
            spelling, so_far = merged.get(key, (key if cells.numbers(key) and not cell.isdigit() else cell, 0))
            merged[key] = spelling, so_far + count
        return merged


def _guess(header: str, tally: _Tally, is_label: bool) -> Kind:
    name, values, rows = plain_name(header), tally.values(), tally.counts.total()
    texts = {cell: cells.fold(cell) for cell in tally.counts}
    numbers = {cell: readings for cell, text in texts.items() if (readings := cells.numbers(text))}
    # A few cells that do not fit are typing errors or marks for no value, and reading the column will name them.
    has_few_words = len(numbers) > MAX_CODES and len(texts) - len(numbers) <= 3
    is_number = has_few_words or sum(tally.counts[cell] for cell in numbers) > 0.9 * rows
    amounts = [min(map(abs, readings.values())) for readings in numbers.values()]
    is_whole = is_number and all(amount == int(amount) for amount in amounts)
    is_unique = rows >= 10 and len(values) > (0.5 if len(values) > MAX_VALUES else 0.9) * rows
    if is_label:
        return "number" if is_number and (not is_whole or len(values) > MAX_VALUES or is_unique) else "category"
    is_code, is_personal = _CODE.fullmatch(name), _PERSONAL.fullmatch(name) and len(values) > 3
    if not rows or _IDENTITY.fullmatch(name) or is_personal or (is_unique and is_code) or all("@" in c for c in texts):
        return "ignore"
    if (not is_number or "date" in name.split("_")) and sum(
        tally.counts[cell] for cell, text in texts.items() if cells.days(text)
    ) > 0.9 * rows:
        return "date"
    if is_number:
        has_long_codes = len(values) <= min(MAX_CODES, rows // 5) and min(amounts) >= 1e6
        return "category" if is_whole and (is_code or has_long_codes) else "number"
    return "ignore" if is_unique else "category"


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


def _category(sheet: Sheet, at: int, tally: _Tally, limit: int, min_rows: int) -> Field:
    name, decimal = sheet.header[at], "."
    if any("\ufffd" in cell for cell in tally.counts):
        raise DataError(f"{sheet.path}: the column {name!r} is not UTF-8; {AS_UTF8}")
    if unclear := next((cell for cell in tally.counts if len(cells.category_keys(cells.fold(cell))) > 1), None):
        if (convention := sheet.convention("number", at, unclear)) is None:
            raise DataError(f"{sheet.path}, column {name!r}: {unclear!r} {AMBIGUITIES['number']}")
        decimal = convention
    common = sorted(tally.values(decimal).items(), key=lambda item: (-item[1][1], item[0]))[:limit]
    values = ordered({key: spelling for key, (spelling, count) in common if count >= min_rows})
    return Field(name, "category", values, rows=tally.counts.total()) if values else Field(name, "ignore")


def _label(sheet: Sheet, at: int, tally: _Tally) -> Field:
    if len(tally.values()) > MAX_LABELS:
        raise DataError(f"{sheet.path}: {sheet.header[at]!r} has over {MAX_LABELS:,} values; choose another --label")
    if not any(cells.numbers(cells.fold(cell)) for cell in tally.counts):  # among words, None is one too
        tally.counts.update({cell: tally.gaps.pop(cell) for cell in list(tally.gaps) if cells.fold(cell) == "none"})
    for mark, count in tally.gaps.items():
        log.warning("%s: %d rows have %r for a label, which counts as none unless you list it", sheet.path, count, mark)
    return _category(sheet, at, tally, MAX_LABELS, 1)


def _measure(sheet: Sheet, fields: list[Field], label_at: int, missing: frozenset[str]) -> None:
    """Fill in each number's and date's statistics, over the rows that have a label."""
    measured = {at: each for at, each in enumerate(fields) if each.kind in READERS}
    unlabelled = missing - set(map(cells.fold, fields[label_at].values))
    for block in sheet.blocks():
        is_labelled = each_cell(block.columns[label_at], lambda cell: cells.fold(cell) not in unlabelled, bool)
        for at, blank in measured.items():
            values = read_amounts(sheet, block, at, blank, missing)[is_labelled]
            if (known := values[~np.isnan(values)]).size:
                part = replace(blank, mean=float(known.mean()), std=float(known.std()), rows=known.size)
                fields[at] = pooled(fields[at], part)
            if known.size < values.size:
                fields[at] = replace(fields[at], flag_missing=True)


def draft(path: Path, label: str, hints: Hints, min_rows: int = 1) -> Table:
    """A category's value, or a mean, that fewer than `min_rows` share is left out."""
    sheet, marks = Sheet(path, [label, *hints.kinds], (hints.decimal, hints.dates)), (*MISSING, *hints.missing)
    label_at, given = sheet.index(label), {sheet.index(name): kind for name, kind in hints.kinds.items()}
    missing = frozenset(map(cells.fold, marks))
    tallies = [_Tally(missing) for _ in sheet.header]
    for block in sheet.blocks():
        for tally, column in zip(tallies, block.columns, strict=True):
            tally.add(column)
    if not tallies[label_at].counts:
        raise DataError(f"{path}: no row has a value under {label!r}; give labelled rows")
    kinds = [given.get(at) or _guess(sheet.header[at], tally, at == label_at) for at, tally in enumerate(tallies)]
    sheet.kinds, fields = dict(enumerate(kinds)), []
    for at, (name, kind, tally) in enumerate(zip(sheet.header, kinds, tallies, strict=True)):
        if kind != "ignore":
            sheet.index(name)  # refuses a name that stands twice
        if kind == "category":
            fields.append(
                _label(sheet, at, tally) if at == label_at else _category(sheet, at, tally, MAX_VALUES, min_rows)
            )
        else:
            fields.append(Field(name, kind, rows=tally.counts.total() * (kind == "ignore")))
    _measure(sheet, fields, label_at, missing)
    fields = [Field(each.name, "ignore") if each.kind in READERS and each.rows < min_rows else each for each in fields]
    try:
        label_field = fields.pop(label_at)
        return Table(label_field, tuple(each for each in fields if each.name), marks, hints.decimal, hints.dates)
    except SchemaError as error:
        raise DataError(f"{path}: {error}") from None
