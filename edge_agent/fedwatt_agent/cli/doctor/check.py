"""The result of one of the doctor's checks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """One line of the doctor's report. Only "fail" means that the agent could not train."""

    name: str
    status: Literal["ok", "note", "fail"]
    message: str
