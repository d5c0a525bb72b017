"""One schema from sample files, and from the summaries that devices made of their own tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedwatt_agent.data import cells
from fedwatt_agent.data.drafting import draft, ordered, pooled
from fedwatt_agent.data.sheet import is_sheet, name_key
from fedwatt_coordinator.toml import MAX_TOML_BYTES
from fedwatt_wire import FedwattError
from fedwatt_wire.schema import SchemaError, from_json
from fedwatt_wire.table import DateOrder, Decimal, Field, Kind, Table

SIGNIFICANT_DIGITS = 6


def _summary(path: Path) -> Table:
    fix = "give a .csv table, or the output of `fedwatt-agent summarise`"
    if path.stat().st_size > MAX_TOML_BYTES:
        raise FedwattError(f"{path}: larger than {MAX_TOML_BYTES} bytes; {fix}")
    try:
        return from_json(path.read_bytes(), Table)
    except SchemaError as error:
        raise FedwattError(f"{path}: {error}; {fix}") from None


def _joined(a: Field, b: Field, path: Path) -> Field:
    if a.kind == b.kind == "category":
        spellings = {cells.category_keys(cells.fold(value))[0]: value for value in (*b.values, *a.values)}
        return replace(a, values=ordered(spellings), rows=a.rows + b.rows)
    if a.kind == b.kind:
        return replace(pooled(a, b), flag_missing=a.flag_missing or b.flag_missing)
    if "ignore" in (a.kind, b.kind):  # one file had too little in it to tell
        return a if b.kind == "ignore" else b
    raise FedwattError(
        f"{path}: {b.name!r} is a {b.kind} here and a {a.kind} in an earlier file; "
        f"draft or summarise each with --{a.kind} or --{b.kind} for that column"
    )


def _rounded(field: Field) -> Field:
    """So that the order of the rows leaves no trace. A constant column is scaled by its size."""
    std = field.std if field.std > 1e-9 * abs(field.mean) else max(abs(field.mean), 1.0)
    places = SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(std))
    return replace(field, mean=round(field.mean, places), std=round(std, places), rows=0)


def draft_schema(
    paths: Sequence[Path],
    label: str | None,
    kinds: Mapping[str, Kind],
    decimal: Decimal | None = None,
    dates: DateOrder | None = None,
) -> Table:
    fields: dict[str, Field] = {}
    merged: Field | None = None
    for path in paths:
        if is_sheet(path) and label is None:
            raise FedwattError(f"{path}: name the column to predict with --label")
        table = draft(path, label, kinds, decimal, dates) if label and is_sheet(path) else _summary(path)
        if name_key(table.label.name) != name_key(label := label or table.label.name):
            raise FedwattError(f"{path}: its label is {table.label.name!r}, not {label!r}; summarise it again")
        merged = _joined(merged, table.label, path) if merged else table.label
        decimal, dates, known = decimal or table.decimal, dates or table.dates, dict(fields)
        for field in table.columns:
            alike = [name for name in known if name_key(name) == name_key(field.name)]
            name = alike[0] if len(alike) == 1 else field.name
            fields[name] = _joined(fields[name], field, path) if name in known else field
    if merged is None or len(merged.values) == 1:
        raise FedwattError("the files show fewer than two labels; add a sample or a device's summary with the others")
    for name, kind in kinds.items():
        for key in (key for key, field in fields.items() if name_key(key) == name_key(name) and field.kind != kind):
            if kind != "ignore":
                raise FedwattError(f"{name!r} has no values as a {kind}; summarise its tables with --{kind} {name!r}")
            fields[key] = Field(key, kind)
    return Table(_rounded(merged), tuple(map(_rounded, fields.values())), decimal=decimal, dates=dates)
