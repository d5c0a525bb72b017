"""One schema from sample files, and from the summaries that devices made of their own tables."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedwatt_agent.data import cells
from fedwatt_agent.data.drafting import Hints, draft, ordered, pooled
from fedwatt_agent.data.sheet import is_sheet, name_key
from fedwatt_coordinator.documents import read_output
from fedwatt_wire import FedwattError
from fedwatt_wire.table import Field, Table

log = logging.getLogger(__name__)

SIGNIFICANT_DIGITS = 6


def _summary(path: Path) -> Table:
    return read_output(path, Table, "give a .csv table, or the output of `fedwatt-agent summarise`")


def _joined(a: Field, b: Field, path: Path) -> Field:
    if a.kind == b.kind == "category":
        spellings = {cells.identity(value): value for value in (*b.values, *a.values)}
        return replace(a, values=ordered(spellings), rows=a.rows + b.rows)
    if a.kind == b.kind:
        return replace(pooled(a, b), flag_missing=a.flag_missing or b.flag_missing)
    if "ignore" in (a.kind, b.kind):
        ignored, used = (a, b) if a.kind == "ignore" else (b, a)
        # A file with too little in the column has no say. One that ignores what it has may know it to be personal.
        return replace(
            ignored if ignored.rows else used, name=a.name, flag_missing=not ignored.rows and not used.values
        )
    raise FedwattError(
        f"{path}: {b.name!r} is a {b.kind} here and a {a.kind} in an earlier file; "
        f"draft or summarise each with --{a.kind} or --{b.kind} for that column"
    )


def _rounded(field: Field) -> Field:
    """So that the order of the rows leaves no trace. A constant column is scaled by its size."""
    std = field.std if field.std > 1e-9 * abs(field.mean) else max(abs(field.mean), 1.0)
    places = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(std))
    return replace(field, mean=round(field.mean, places), std=round(std, places), rows=0)


def _columns(tables: Sequence[Table], paths: Sequence[Path]) -> dict[str, Field]:
    fields = {field.name: field for field in tables[0].columns}
    for table, path in zip(tables[1:], paths[1:], strict=True):
        unmatched = dict(fields)
        for field in table.columns:
            alike = [name for name in unmatched if name_key(name) == name_key(field.name)]
            if known := unmatched.pop(alike[0] if len(alike) == 1 else field.name, None):
                fields[known.name] = _joined(known, field, path)
            else:
                unmatched[field.name] = field
        for name, field in unmatched.items():
            fields[name] = Field(name, "ignore", rows=1)
            if field.width:
                log.warning("%r is ignored, as %s or an earlier file lacks it", name, path)
    return fields


def draft_schema(paths: Sequence[Path], label: str | None, hints: Hints) -> Table:
    if label is None and (sheet := next(filter(is_sheet, paths), None)):
        raise FedwattError(f"{sheet}: name the column to predict with --label")
    tables = [draft(path, label, hints) if label and is_sheet(path) else _summary(path) for path in paths]
    merged, label = tables[0].label, label or tables[0].label.name
    for table, path in zip(tables, paths, strict=True):
        if name_key(table.label.name) != name_key(label):
            raise FedwattError(f"{path}: its label is {table.label.name!r}, not {label!r}; summarise it again")
        merged = merged if table is tables[0] else _joined(merged, table.label, path)
    if len(merged.values) == 1:
        raise FedwattError("the files show fewer than two labels; add a sample or a device's summary with the others")
    fields = _columns(tables, paths)
    for name, kind in hints.kinds.items():
        for key in (key for key, field in fields.items() if name_key(key) == name_key(name) and field.kind != kind):
            if kind != "ignore":
                raise FedwattError(f"{name!r} has no values as a {kind}; summarise its tables with --{kind} {name!r}")
            fields[key] = Field(key, kind)
    sources: list[Hints | Table] = [hints, *tables]
    return Table(
        _rounded(merged),
        tuple(map(_rounded, fields.values())),
        tuple(dict.fromkeys(mark for each in sources[::-1] for mark in each.missing)),
        next((each.decimal for each in sources if each.decimal), None),
        next((each.dates for each in sources if each.dates), None),
    )
