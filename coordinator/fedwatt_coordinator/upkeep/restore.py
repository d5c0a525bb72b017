"""Makes a service folder from a backup, without undoing what must not be undone.

The service that was backed up may have gone on. It may have spent more of a privacy budget, so a private task goes on
only where that can be ruled out. It may have revoked devices, which stay revoked if its fleet folder can still be read.
"""

import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fedwatt_coordinator.daemon.folder import OWN_FOLDER, ServiceFolder, is_service_folder
from fedwatt_coordinator.daemon.states import ACTIVE, Entry
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.inventory import sources
from fedwatt_coordinator.inventory.database import opened
from fedwatt_coordinator.privacy.totals import read_max_epsilon
from fedwatt_coordinator.service.private_state import PrivateState
from fedwatt_coordinator.store.database import DamagedRunError, connect, reading, stored_plan
from fedwatt_coordinator.upkeep.archive import reading_archive
from fedwatt_wire import FedwattError
from fedwatt_wire.messages import NAME
from fedwatt_wire.schema import SchemaError

STAGING_FOLDER = ".restoring"
_MAY_HAVE_RUN = "the original may have run it since the backup, and spent privacy; resume it only if it has not"


@dataclass(frozen=True)
class Restored:
    """What was restored.

    Attributes:
        created_unix_s: When the backup was made.
        held: The tasks that were paused for their privacy, each with the reason.
        revoked_since: The devices that the original fleet has revoked since the backup, and that stay revoked. It is
            None if that fleet's folder cannot be read, or if the backup has no fleet.
    """

    created_unix_s: int
    tasks: list[str]
    held: dict[str, str]
    has_fleet: bool
    revoked_since: list[str] | None


def restore(file: Path, target: Path) -> Restored:
    """Restore a backup into the new or empty folder `target`. After an error, nothing is left there."""
    target = target.expanduser().absolute()
    with reading_archive(file) as archive, _staging(target) as staging:
        if archive.size_bytes > shutil.disk_usage(staging).free:
            size_mb = archive.size_bytes / 1e6
            raise FedwattError(f"{target}: the backup needs {size_mb:,.0f} MB; free some space, or give another --dir")
        archive.unpack(staging)
        header = archive.header
        try:
            folder = _checked(staging)
            folder.note_fleet_dir(staging if header.fleet_folder else None)
            held = _hold_private_tasks(folder)
            revoked = _take_later_register(staging, Path(header.fleet_folder)) if header.fleet_folder else None
        except FedwattError as error:
            raise FedwattError(str(error).replace(f"{staging}/", f"{file}: ")) from None
        tasks = [entry.name for entry in folder.queue.entries()]
    return Restored(header.created_unix_s, tasks, held, bool(header.fleet_folder), revoked)


@contextmanager
def _staging(target: Path) -> Iterator[Path]:
    """Yield a folder whose contents move into `target` when the block ends. It is inside, as that may be a volume."""
    if target.exists() and (not target.is_dir() or any(path.name != "lost+found" for path in target.iterdir())):
        raise FedwattError(f"{target}: it is not an empty folder, and restore never overwrites; give a new --dir")
    made, staging = [path for path in (target, *target.parents) if not path.exists()], target / STAGING_FOLDER
    staging.mkdir(0o700, parents=True)
    try:
        yield staging
        target.chmod(0o700)
        # The queue comes last, as it makes the folder a service's.
        for path in sorted(staging.iterdir(), key=lambda path: path.name == OWN_FOLDER):
            path.rename(target / path.name)
    finally:
        shutil.rmtree(staging)
        for path in made:
            with suppress(OSError):  # it is not empty, so all went well
                path.rmdir()


def _checked(path: Path) -> ServiceFolder:
    """Open an unpacked folder. Raise if any part is of a newer format, or if its queue points outside it."""
    if not is_service_folder(path):
        raise zipfile.BadZipFile("it has no queue of tasks")
    folder = ServiceFolder(path)
    for entry in folder.queue.entries():
        name, inputs = str(entry.name), str(entry.inputs)
        if not NAME.holds(name) or not inputs.startswith(f"{name}-") or "/" in inputs or type(entry.number) is not int:
            raise zipfile.BadZipFile(f"its task {name!r:.100} is not valid")
    for run in sources.run_folders(folder):
        with suppress(DamagedRunError):  # the backup warned of it, and the others are worth having
            connect(run, "ro")[0].close()
    read_max_epsilon(path)
    with opened(path):
        return folder


def _hold_private_tasks(folder: ServiceFolder) -> dict[str, str]:
    """Pause each task that could spend a privacy budget a second time, and return the reasons by task."""
    obstacles = {run: _guard(run) for run in sources.run_folders(folder)}
    held = {}
    for entry in folder.queue.entries(ACTIVE):
        obstacle = obstacles.get(folder.latest_run(entry), _MAY_HAVE_RUN)
        if obstacle and _has_budget(folder, entry):
            held[entry.name] = obstacle
            folder.queue.change(entry.name, lambda old: replace(old.paused(), detail=held[old.name]))
    return held


def _has_budget(folder: ServiceFolder, entry: Entry) -> bool:
    try:
        privacy = folder.task_of(entry).privacy
    except SchemaError as error:
        raise zipfile.BadZipFile(f"its task {entry.name}: {error}") from None
    return bool(privacy and privacy.epsilon)


def _guard(run: Path) -> str:
    """Mark a private run that is under way as restored. Return why it may not go on by itself, or ""."""
    try:
        with reading(run) as db:
            plan, (run_id, stop_reason) = stored_plan(db), db.execute("SELECT id, stop_reason FROM run").fetchone()
            version = db.execute("SELECT max(version) FROM versions").fetchone()[0] or 0
    except FedwattError:
        return _MAY_HAVE_RUN
    if plan is None or stop_reason:
        return _MAY_HAVE_RUN
    if plan.terms.masking:  # its keepers release each version only once
        return ""
    state = PrivateState(run, run_id)
    state.mark_restored()
    return state.obstacle(version)


def _take_later_register(path: Path, original_path: Path) -> list[str] | None:
    """Take the original fleet's register as it is now, and return the devices that it has revoked since the backup.

    Return None, and keep the backup's register, if that fleet is not on this machine.
    """
    fleet, original = FleetFolder(path), FleetFolder(original_path)
    register = fleet.register()
    try:
        later = original.register()
        if original.authority().certificate != fleet.authority().certificate:
            return None
    except (FedwattError, OSError):
        return None
    with fleet.changing() as change:
        change.register = later
    return sorted(later.revoked - register.revoked)
