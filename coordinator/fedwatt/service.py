"""`Service`: submits tasks to a service, and manages them. The commands of the same names call this."""

import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedwatt.running import FilePath, prepare_task
from fedwatt_coordinator.daemon import submitting
from fedwatt_coordinator.daemon.folder import ServiceFolder, is_service_folder
from fedwatt_coordinator.daemon.late_records import close_sessions
from fedwatt_coordinator.daemon.listing import listed, listing
from fedwatt_coordinator.daemon.process import STOP_WITHIN_S
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.privacy.budget import spending_of
from fedwatt_coordinator.task import Task
from fedwatt_coordinator.upkeep.removing import remove
from fedwatt_wire.files import is_locked

START_WITHIN_S = 3.0  # how long to wait for a service that is just starting to make its folder
NOTICE_WITHIN_S = 1.0  # a running service has stopped a process by then, which may be yet to lock its run


def _wait_until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline_s:
        time.sleep(0.05)


def _await_end(folder: ServiceFolder, entry: Entry) -> None:
    """Wait until a task that was told to stop has left its run. A service that is down cannot close that run."""
    _wait_until(lambda: not is_locked(folder.latest_run(entry)), 2 * STOP_WITHIN_S)
    if not folder.is_served:
        close_sessions(folder.latest_run(entry))


class Service:
    """Manages the tasks of the `fedwatt service` whose `--dir` is `folder`. It must be this user's, but need not be up.

    Each method returns the task as `fedwatt tasks --json` lists it, with its `name`, `state` and `run` folder.
    """

    def __init__(self, folder: FilePath) -> None:
        self._path = Path(folder).expanduser()

    def submit(self, task: Task | FilePath, name: str, *, replace: bool = False) -> dict[str, Any]:
        """Check a task, copy its files into the service's folder, and queue it.

        With `replace`, it takes the place of the task called `name`, which must not be running, and whose run goes on.
        The result also has `privacy`, which says in words what the task spends, or is None.
        """
        task = prepare_task(task, (), simulated=False)
        folder = ServiceFolder(self._path, create=True)
        entry = submitting.submit(folder, task, name, replaces=replace)
        others = {other.name: other.task for other in folder.queue.entries() if other.name != entry.name}
        runs_done = entry.number if entry.state == "waiting" else entry.number - 1
        return asdict(listed(folder, entry)) | {"privacy": spending_of(task, others, runs_done)}

    def tasks(self) -> list[dict[str, Any]]:
        """Return all the tasks, in the order in which they were submitted."""
        return [asdict(each) for each in listing(self._open())]

    def pause(self, name: str) -> dict[str, Any]:
        """Stop a task until it is resumed. This returns once its process has left the run."""
        return self._stop(name, Entry.paused)

    def resume(self, name: str) -> dict[str, Any]:
        """Queue a paused or failed task again. A finished one gives its final model to the devices that lack it."""
        folder = self._open()
        return asdict(listed(folder, folder.queue.change(name, Entry.resumed)))

    def cancel(self, name: str) -> dict[str, Any]:
        """Stop a task for good, and keep its run. This returns once its process has left the run."""
        return self._stop(name, Entry.cancelled)

    def remove(self, name: str) -> dict[str, Any]:
        """Take a finished, failed or cancelled task off the list, and free its name.

        Its runs are kept under new names. The result has only its `name`, and their folders as `runs`.
        """
        folder = self._open()
        entry = folder.queue.change(name, Entry.withdrawn)
        if folder.is_served:
            time.sleep(NOTICE_WITHIN_S)
        _await_end(folder, entry)
        return {"name": entry.name, "runs": list(map(str, remove(folder, entry)))}

    def _open(self) -> ServiceFolder:
        _wait_until(lambda: is_service_folder(self._path), START_WITHIN_S)
        return ServiceFolder(self._path)

    def _stop(self, name: str, change: Callable[[Entry], Entry]) -> dict[str, Any]:
        folder = self._open()
        entry = folder.queue.change(name, change)
        _await_end(folder, entry)
        return asdict(listed(folder, entry))
