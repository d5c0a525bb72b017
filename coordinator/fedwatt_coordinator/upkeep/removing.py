"""Takes a task that has ended off a service's list, and frees its name.

Its runs are renamed, not deleted, as their ledgers belong in the service's account of energy.
"""

import shutil
import time
from pathlib import Path

from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.states import Entry
from fedwatt_coordinator.inventory.sources import rename_task
from fedwatt_wire.files import lock_folder, taking_turns


def remove(folder: ServiceFolder, entry: Entry) -> list[Path]:
    """Remove a cancelled task that has no process. Return the new paths of its runs.

    The entry goes last, so the same command completes a removal that was cut short.
    """
    new_name = entry.name + time.strftime("~%Y%m%dT%H%M%S", time.gmtime())
    moved = []
    with taking_turns(folder.runs):
        for number, path in enumerate(folder.run_paths(entry), start=1):
            if path.exists():
                with lock_folder(path, "it is in use; try again"):  # as the service may be entering a usage record
                    moved.append(path.rename(folder.run_path(new_name, number)))
        rename_task(folder, entry.name, new_name)
        log_path = folder.log_path(entry.name)
        if log_path.exists():
            log_path.rename(folder.log_path(new_name))
        Path(f"{log_path}.1").unlink(missing_ok=True)
        shutil.rmtree(folder.inputs / entry.inputs, ignore_errors=True)
        folder.queue.remove(entry.name)
    return moved
