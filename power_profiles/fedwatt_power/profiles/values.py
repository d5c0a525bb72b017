"""The numbers of a profile, by key."""

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_USED = re.compile(r"(cpu|wifi|modem|radio)\.[\w.]{1,60}", re.ASCII)


def _number(text: str) -> float:
    """NaN for what is no number, so that it can neither shift the rest of an array nor pass for a current."""
    with contextlib.suppress(ValueError):
        if math.isfinite(number := float(re.sub(r"^(\d+),(\d{1,2}|\d{4,})$", r"\1.\2", text.strip()))):
            return number
    return math.nan


@dataclass
class Values:
    by_key: dict[str, list[float]] = field(default_factory=dict)
    findings: list[str] = field(default_factory=list)

    def add(self, key: str, texts: Sequence[str | None]) -> None:
        """As on Android, empty elements are skipped and the last of duplicate keys wins."""
        key, numbers = key.strip().lower(), [_number(text) for text in texts if text and text.strip()]
        if not numbers or not _USED.fullmatch(key):
            return
        if self.by_key.get(key, numbers) != numbers:
            self.findings.append(f"{key} is given twice: the last counts")
        self.by_key[key] = numbers

    def array(self, key: str) -> list[float]:
        return self.by_key.get(key, [])

    def item(self, key: str) -> float:
        """0 if the key is missing, or holds an array."""
        return self.array(key)[0] if len(self.array(key)) == 1 else 0.0

    def numbers_after(self, prefix: str) -> list[int]:
        suffixes = (key.removeprefix(prefix) for key in self.by_key if key.startswith(prefix))
        return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal() and str(int(suffix)) == suffix)
