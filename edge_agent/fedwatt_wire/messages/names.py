"""The form of the names of devices, runs, sessions, datasets and tags."""

from typing import Annotated

from fedwatt_wire.schema import matching

DEFAULT_DATASET = "default"  # the name of data that its owner has not named

NAME = matching(
    "[A-Za-z0-9][A-Za-z0-9._-]{0,63}", "1 to 64 letters, digits, '.', '_' or '-', starting with a letter or digit"
)
Name = Annotated[str, NAME]
