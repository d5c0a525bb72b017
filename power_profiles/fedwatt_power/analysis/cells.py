"""Numbers and times as people and spreadsheets write them. What could be read in two ways is refused."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

Cells = Any  # a pandas Series
_EMPTY = ["", "-", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"]
_MARKS = "[ '\u00a0\u202f\u2019_]"  # between thousands, and never a decimal mark
_DAY_AND_MONTH = r"^(\d{1,2})([./-])(\d{1,2})[./-](\d{4}|\d{2})\b,?"
_SPREADSHEET_EPOCH_DAYS = 25569


class CellError(Exception):
    """`row` counts from 1 after the header."""

    def __init__(self, cells: Cells, bad: Any, problem: str) -> None:
        row = cells.index[np.asarray(bad)][0]
        super().__init__(f"row {row + 1}, column {cells.name!r}: {str(cells[row])[:40]!r} {problem}")


def texts(cells: Cells) -> Cells:
    return cells.astype("string[pyarrow]").fillna("").str.strip()


def _spelled(decimal: str) -> str:
    """Numbers with this decimal mark."""
    group = "," if decimal == "." else r"\."
    return rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:{group}\d{{3}})+|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?"


def find_decimal(columns: Iterable[tuple[Cells, bool]], usual: str | None) -> str | None:
    """The decimal mark that the cells prove, else the `usual` one. Each column comes with whether it holds counts."""
    proofs, doubt = {".": 0, ",": 0}, None
    for cells, is_count in columns:
        if pd.api.types.is_numeric_dtype(cells):
            continue
        plain = texts(cells).str.replace(_MARKS, "", regex=True)
        plain = plain[plain.str.contains("[.,]")]
        fits = {mark: plain.str.fullmatch(_spelled(mark)) for mark in proofs}
        both = fits["."] & fits[","]
        for mark in proofs:
            proofs[mark] += int((fits[mark] & ~both).sum())
            proofs[mark] += int(
                (both & ~plain.str.contains(mark, regex=False)).any() and is_count and not usual == "." != mark
            )
        if both.any() and not is_count and (usual is None or plain[both].str.contains(",").any()):
            doubt = doubt or CellError(plain, both, "may have decimals or thousands; give --decimal . or --decimal ,")
    if any(proofs.values()):
        return max(proofs, key=proofs.__getitem__)
    if doubt:
        raise doubt
    return usual


def amounts(cells: Cells, decimal: str) -> Any:
    """Finite numbers from 0 up, with NaN for an empty cell."""
    if pd.api.types.is_numeric_dtype(cells):
        numbers = cells.to_numpy(float, na_value=np.nan)
    else:
        plain = texts(cells)
        if not plain.str.fullmatch(r"\d*(?:\.\d+)?" if decimal == "." else r"\d*").all():
            plain = plain.mask(plain.str.lower().isin(_EMPTY), "")
            bare = plain.str.replace(rf"(\d){_MARKS}(\d{{3}})", r"\1\2", regex=True).str.replace(
                rf"(\d){_MARKS}(\d{{3}})", r"\1\2", regex=True
            )
            bare = bare.str.removeprefix("'")
            if (bad := (bare != "") & ~bare.str.fullmatch(_spelled(decimal))).any():
                raise CellError(cells, bad, f"is not a number with the decimal mark {decimal!r}; mend it")
            plain = bare.str.replace("," if decimal == "." else ".", "", regex=False).str.replace(",", ".", regex=False)
        numbers = plain.mask(plain == "").astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
    if (bad := (numbers < 0) | np.isinf(numbers)).any():
        raise CellError(cells, bad, "is negative or infinite; mend it")
    return numbers


def find_day_first(cells: Cells) -> bool | None:
    """Whether dates such as 01/02/2020 start with the day. None if there are none."""
    if not pd.api.types.is_string_dtype(cells):
        return None
    parts = texts(cells).str.extract(_DAY_AND_MONTH).dropna()
    first, second = parts[0].astype(int), parts[2].astype(int)
    if (first > 12).any() or (parts[1] == ".").any():
        return True
    if (second > 12).any():
        return False
    if (first != second).any():
        raise CellError(
            cells[parts.index], first != second, "may start with the day or the month; give --dates dmy or mdy"
        )
    return None


def unix_s(cells: Cells, day_first: bool, decimal: str) -> Any:
    """Seconds since 1970, with NaN for an empty cell. A time with no zone is UTC."""
    if not pd.api.types.is_datetime64_any_dtype(cells):
        plain = texts(cells)
        if pd.api.types.is_numeric_dtype(cells) or (
            plain.str.fullmatch(r"[\d,. ]*").all() and not plain.str.match(_DAY_AND_MONTH).any()
        ):
            numbers = amounts(cells, decimal)
            # A spreadsheet counts days, and some systems milliseconds. In recent decades the three cannot be confused.
            return np.select(
                [numbers < 1e5, numbers > 1e11], [(numbers - _SPREADSHEET_EPOCH_DAYS) * 86400, numbers / 1000], numbers
            )
        # dateutil would read GMT+2 as two hours behind.
        plain = plain.str.replace(r"(?:GMT|UTC)([+-]\d[\d:]*)(?: \(.*\))?", r"\1", regex=True)
        plain = plain.str.replace(_DAY_AND_MONTH, r"\4-\3-\1" if day_first else r"\4-\1-\3", regex=True)
        plain = plain.str.replace(r"^(\d\d-\d\d?-\d\d?)\b", r"20\1", regex=True)
        times = pd.to_datetime(plain, format="ISO8601", utc=True, errors="coerce")
        if (rest := times.isna() & (plain != "")).any():
            times = times.astype("datetime64[ns, UTC]")
            times[rest] = pd.to_datetime(plain[rest], format="mixed", utc=True, errors="coerce")
        if (bad := (times.isna() | ~plain.str.contains(r"\d{4}|\d-[A-Za-z]{3}-\d\d")) & (plain != "")).any():
            raise CellError(cells, bad, "is not a date and time; write it like 2020-01-31 23:30")
        cells = times
    return (
        (pd.to_datetime(cells, utc=True) - pd.Timestamp(0, tz="UTC"))
        .dt.total_seconds()
        .to_numpy(float, na_value=np.nan)
    )
