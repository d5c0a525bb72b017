"""Tells a spreadsheet's last row of totals from a row of data."""

import math
import re
from collections.abc import Callable, Iterable, Sequence

from fedwatt_agent.data import cells

_TOTAL = re.compile(r"(grand )?totals?\b|(sum|average|mean|count):?$")


def _size(cell: str) -> float:
    return min(cells.numbers(cells.fold(cell)).values(), default=0)


def _is_sum_of(cell: str, column: Iterable[str]) -> bool:
    readings = [cells.numbers(cells.fold(other)) for other in column]
    own = cells.numbers(cells.fold(cell)).items()
    return any(math.isclose(sum(each.get(mark, 0) for each in readings), value, rel_tol=1e-4) for mark, value in own)


def is_total(row: Sequence[str], nearby: Sequence[Sequence[str]], above: Callable[[int], Iterable[str]]) -> bool:
    """It is called one, by a word that is no value of its column. Or, in any language, it adds up a column.

    `nearby` are the last few rows before it. `above` reads a whole column, so it is called only for a likely total.
    """
    texts = [cells.fold(cell) for cell in row]
    words = [at for at, text in enumerate(texts) if text.strip("-") and not cells.numbers(text)]
    if len(words) == 1 and _TOTAL.match(texts[words[0]]):
        return texts[words[0]] not in map(cells.fold, above(words[0]))
    if len(words) > 1 or len(nearby) < 3 or (all(texts) and not words):
        return False
    for at, text in enumerate(texts):
        if max(cells.numbers(text).values(), default=0) > 1.5 * max(_size(other[at]) for other in nearby) > 0:
            return _is_sum_of(row[at], above(at))
    return False
