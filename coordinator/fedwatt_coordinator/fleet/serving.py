"""`serving/` in a fleet folder: the tasks that are being served, as the page shows them before a person agrees.

Each task's process writes a subfolder, and holds its lock while it serves. The gateway, which may be in another
process, reads those that are locked. So the summary of a process that was killed is never shown.
"""

import logging
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedwatt_wire.files import is_locked, lock_folder, write_atomically
from fedwatt_wire.manifest import Column, Labels
from fedwatt_wire.schema import SchemaError, from_json, to_json

log = logging.getLogger(__name__)

SERVING_FOLDER, SUMMARY_FILE = "serving", "summary.json"


@dataclass(frozen=True)
class TaskSummary:
    """What data a task takes, and what taking part in it sends and costs.

    Attributes:
        name: The task's name in a service.
        dataset: A browser must have this dataset, and all of `tags`. Both are in lower case.
        arrays: The model's inputs, then its target.
        holdout: The share of a device's rows that it scores instead of training on.
        first_download_bytes: The download of a device's first session. `download_bytes` is that of each later one.
        sends: Plain sentences on what leaves the device.
        privacy: A plain sentence on the differential privacy, if the task has any.
        lacks: The capabilities that the task needs and a browser does not have.
    """

    run: str
    name: str | None
    priority: int
    dataset: str
    tags: tuple[str, ...]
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
def describing(folder: Path, summary: TaskSummary) -> Iterator[None]:
    """Keep a summary in `folder` for the length of a `with` block. A run goes on even if that cannot be written."""
    name = f"{time.time_ns():020}-{secrets.token_hex(4)}"  # so that names sort by age
    draft, own = folder / f".{name}", folder / name
    with ExitStack() as stack:
        try:
            draft.mkdir(parents=True)
            stack.enter_context(lock_folder(draft, "it is in use"))
            write_atomically(draft / SUMMARY_FILE, to_json(summary).encode(), 0o644)
            draft.rename(own)  # only now, as other processes delete what is not locked
            for other in folder.glob("[!.]*"):
                if not is_locked(other):
                    shutil.rmtree(other, ignore_errors=True)
        except OSError as error:
            log.warning("the page for browsers cannot describe this task: %s", error)
        for path in draft, own:
            stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield


def read_serving(fleet_folder: Path, dataset: str, tags: Collection[str]) -> list[TaskSummary]:
    """Return the tasks that are served to a browser with this dataset and these tags.

    They are in the order in which the dispatcher would call it: those that it can train, then by priority and age.
    """
    summaries = []
    for folder in sorted((fleet_folder / SERVING_FOLDER).glob("[!.]*")):
        with suppress(OSError, SchemaError):
            if is_locked(folder):
                summaries.append(from_json((folder / SUMMARY_FILE).read_bytes(), TaskSummary))
    own = [each for each in summaries if each.dataset == dataset and set(each.tags) <= set(tags)]
    return sorted(own, key=lambda each: (bool(each.lacks), -each.priority))
