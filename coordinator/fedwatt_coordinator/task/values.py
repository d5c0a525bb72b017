"""The kinds of value that keys in several tables of a task have."""

import re
from typing import Annotated, Any

from fedwatt_wire.schema import OneOrMore, Rule

PART_IN_FILE = re.compile(r"[^\0]+\.py:\w+")  # a user's own part, as FILE.py:NAME
PART_AS_OBJECT = re.compile(r"<.*>", re.DOTALL)  # how a stored task describes a part that was given as an object


def part_rule(*built_in: str) -> Rule:
    """Return the rule for a key that chooses a part of the algorithm: by a built-in name, FILE.py:NAME or an object."""

    def holds(choice: object) -> object:
        if isinstance(choice, str):
            return choice.lower() in built_in or PART_IN_FILE.fullmatch(choice) or PART_AS_OBJECT.fullmatch(choice)
        # Any object passes here except a plain TOML value. Its class is checked when the run makes its parts.
        return not isinstance(choice, int | float | list | dict | None)

    return Rule(" or ".join([*map(repr, built_in), "a part of your own, as 'FILE.py:NAME'"]), holds)


FileName = Annotated[str, Rule("a path", lambda text: text and "\0" not in text)]
Decay = Annotated[float, Rule("from 0 to below 1", lambda decay: 0 <= decay < 1)]  # also `simulation.dropout`
OwnParts = OneOrMore[Annotated[Any, part_rule()]]
