"""The reference's `.plans` and `.target` files, also as editors and spreadsheets leave them."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from fedwatt_epos.costs import Array
from fedwatt_epos.errors import EposError

LocalCost = Literal["index", "disc", "pref"]
MAX_FILE_BYTES = 256 * 2**20
# It starts with a word, and is not a plan whose score was mistyped.
_TITLE = re.compile(r'(?i)(?!(nan|inf(inity)?)\b|[^:]*:[-+.\d e"]+[,;\t][-+.,;\d\se"]+$)[^\W\d_]')


@dataclass(frozen=True)
class AgentPlans:
    name: str
    values: Array
    scores: Array

    def local_costs(self, kind: LocalCost) -> Array:
        return np.arange(len(self.scores)) if kind == "index" else self.scores if kind == "disc" else 1 - self.scores


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    """Each line that has data, after its place for a message."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise EposError(f"{path}: larger than {MAX_FILE_BYTES:,} bytes; use fewer or shorter plans")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise EposError(f"{path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError:
        raise EposError(f"{path}: not text in UTF-8; save it as that") from None
    has_begun = False
    for number, raw in enumerate(text.splitlines(), start=1):
        line = raw.replace("\u2212", "-").strip().rstrip(",;\t ")
        if line.strip('",; ') and not line.startswith("#") and (has_begun or not _TITLE.match(line.lstrip('"'))):
            has_begun = True
            yield f"{path}, line {number}", line


def _numbers(text: str, place: str) -> Array:
    """Where semicolons, tabs or quotes part the values, a comma is a decimal mark."""
    if ";" in text or ("\t" in text and not re.search(r",\s|\s,", text)):
        cells = [cell.replace(",", ".") for cell in re.split("[;\t]", text.strip())]
    elif '","' in text:
        cells = [(quoted.replace(",", ".") or bare) for quoted, bare in re.findall(r'"([^"]*)"|([^,"]+)', text)]
    else:
        cells = text.split(",") if "," in text else text.split()
    try:
        values = np.array([cell.strip(' "') for cell in cells], float)
    except ValueError as error:
        raise EposError(f"{place}: {error!s:.80}; give numbers between commas") from None
    if not values.size or not np.isfinite(values).all():
        raise EposError(f"{place}: a value is missing, NaN or infinite; mend it")
    return values


def read_plans(file: str | os.PathLike[str]) -> AgentPlans:
    """One plan a line: `score:v1,v2,...`."""
    path, scores, rows = Path(file), [], list[Array]()
    for place, line in _lines(path):
        score, colon, values = line.partition(":")
        if not colon:
            raise EposError(f"{place}: it has no colon; write each plan as score:v1,v2,...")
        if len(own := _numbers(score.strip('" \t').replace(",", "."), place)) > 1:
            raise EposError(f"{place}: it has several numbers before its colon; give one score")
        scores.append(own[0])
        rows.append(_numbers('"' * line.startswith('"') + values, place))
        if len(rows[-1]) != len(rows[0]):
            raise EposError(f"{place}: it has {len(rows[-1])} values, and the first plan {len(rows[0])}; mend one")
    if not rows:
        raise EposError(f"{path}: it has no plan; write each as score:v1,v2,...")
    return AgentPlans(path.stem, np.array(rows), np.array(scores))


def read_goal(file: str | os.PathLike[str]) -> Array:
    """One line of values, or one value a line."""
    rows = [_numbers(line, place) for place, line in _lines(Path(file))]
    if not rows or (len(rows) > 1 and max(map(len, rows)) > 1):
        raise EposError(f"{file}: a goal is one line of numbers, but it has {len(rows)}; mend it")
    return np.concatenate(rows)


def numeric_order(name: str) -> list[tuple[int, str]]:
    """A key that puts agent_2 before agent_10, however either is capitalised or spaced."""
    return [(int(digits or -1), letters) for digits, letters in re.findall(r"(\d+)|([^\W\d_]+)", name.casefold())]


def read_folder(folder: str | os.PathLike[str]) -> list[AgentPlans]:
    """Its `.plans` files, in the agents' numeric order. Hidden files and all others are passed over."""
    if not Path(folder).is_dir():
        raise EposError(f"{folder}: no such folder; give one with files such as agent_0.plans")
    paths = [path for path in Path(folder).glob("[!.~]*") if path.suffix.lower().strip() == ".plans" and path.is_file()]
    numbered = [path for path in paths if re.fullmatch(r"(?i)\s*agent[ _-]*\d+\s*", path.stem)]
    if numbered and (stray := sorted(set(paths) - set(numbered))):
        raise EposError(f"{stray[0]}: it may be an agent or a copy; name it like {numbered[0].name}, or move it away")
    if not paths:
        raise EposError(f"{folder}: it has no .plans file; give a folder with files such as agent_0.plans")
    agents = list[AgentPlans]()
    for path in sorted(paths, key=lambda path: numeric_order(path.stem)):
        if agents and numeric_order(path.stem) == numeric_order(agents[-1].name):
            raise EposError(f"{path}: {agents[-1].name} is the same agent; remove one")
        agents.append(read_plans(path))
        if (size := agents[-1].values.shape[1]) != (usual := agents[0].values.shape[1]):
            raise EposError(f"{path}: its plans have {size} values, and {agents[0].name}'s {usual}; mend one")
    return agents
