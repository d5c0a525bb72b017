"""`serving.json` in a fleet folder: the task that is being served, as the page shows it before a person agrees.

The coordinator writes it, and the gateway, which may be in another process, reads it.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedwatt_wire.files import is_locked, write_atomically
from fedwatt_wire.manifest import Column, Labels
from fedwatt_wire.schema import SchemaError, from_json, to_json

log = logging.getLogger(__name__)

SERVING_FILE = "serving.json"


@dataclass(frozen=True)
class TaskSummary:
    """What data a task takes, and what taking part in it sends and costs.

    Attributes:
        arrays: The model's inputs, then its target.
        holdout: The share of a device's rows that it scores instead of training on.
        first_download_bytes: The download of a device's first session. `download_bytes` is that of each later one.
        sends: Plain sentences on what leaves the device.
        privacy: A plain sentence on the differential privacy, if the task has any.
        lacks: The capabilities that the task needs and a browser does not have.
    """

    run: str
    class_names: tuple[str, ...] | None
    takes_photos: bool
    arrays: tuple[Column, ...]
    labels: Labels | None
    holdout: float
    first_download_bytes: int
    download_bytes: int
    upload_bytes: int
    sends: tuple[str, ...]
    privacy: str | None
    lacks: tuple[str, ...]


@contextmanager
def describing(path: Path, summary: TaskSummary) -> Iterator[None]:
    """Keep a summary in its file for the length of a `with` block. A run goes on even if that cannot be written."""
    try:
        write_atomically(path, to_json(summary).encode(), 0o644)
    except OSError as error:
        log.warning("the page for browsers cannot describe this task: %s", error)
    try:
        yield
    finally:
        remove_summary(path)


def remove_summary(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def read_serving(fleet_folder: Path) -> TaskSummary | None:
    """Return the summary of the task that a live coordinator serves to this fleet, or None."""
    try:
        return from_json((fleet_folder / SERVING_FILE).read_bytes(), TaskSummary) if is_locked(fleet_folder) else None
    except (OSError, SchemaError):
        return None
