"""Makes a service folder from a backup, without undoing what must not be undone.

The service that was backed up may have gone on. It may have spent more of a privacy budget (private_tasks.py). It may
have revoked devices, which stay revoked if its fleet folder can still be read.
"""

import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedwatt_coordinator.daemon.folder import OWN_FOLDER, ServiceFolder, is_service_folder
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.register import Register
from fedwatt_coordinator.inventory import sources
from fedwatt_coordinator.inventory.database import opened
from fedwatt_coordinator.privacy.totals import read_max_epsilon
from fedwatt_coordinator.store.connection import DamagedRunError, connect
from fedwatt_coordinator.upkeep.archive import fleet_contents, reading_archive
from fedwatt_coordinator.upkeep.private_tasks import hold_private_tasks, missing_charges
from fedwatt_coordinator.upkeep.scratch import scratch_folder
from fedwatt_wire import FedwattError
from fedwatt_wire.files import taking_turns, write_atomically
from fedwatt_wire.messages import NAME

STAGING_FOLDER = ".restoring"


@dataclass(frozen=True)
class Restored:
    """What was restored.

    Attributes:
        created_unix_s: When the backup was made.
        held: The tasks that were paused for their privacy, each with the reason.
        missing_charges: The file with the privacy that was spent since, if the fleet's total needs it and it is absent.
        revoked_since: The devices that the original fleet has revoked since the backup, and that stay revoked. It is
            None if that fleet's folder cannot be read, or if the backup has no fleet.
    """

    created_unix_s: int
    tasks: list[str]
    held: dict[str, str]
    missing_charges: str | None
    has_fleet: bool
    revoked_since: list[str] | None


def restore(file: Path, target: Path, fleet_dir: Path | None = None) -> Restored:
    """Restore a backup into the new or empty folder `target`. After an error, nothing is left there.

    The fleet goes there too, or else to `fleet_dir`. If that has the fleet already, it stays as it is.
    """
    target = target.expanduser().absolute()
    fleet_dir = None if fleet_dir is None or fleet_dir.resolve() == target.resolve() else fleet_dir.absolute()
    with reading_archive(file) as archive, _staging(target, "--dir") as staging:
        if archive.size_bytes > shutil.disk_usage(staging).free:
            size_mb = archive.size_bytes / 1e6
            raise FedwattError(f"{target}: the backup needs {size_mb:,.0f} MB; free some space, or give another --dir")
        archive.unpack(staging)
        header = archive.header
        try:
            folder = _checked(staging)
            folder.note_fleet_dir((fleet_dir or staging) if header.fleet_folder else None)
            held, charges = hold_private_tasks(folder), missing_charges(folder)
            revoked = _place_fleet(staging, Path(header.fleet_folder), fleet_dir) if header.fleet_folder else None
        except FedwattError as error:
            raise FedwattError(str(error).replace(f"{staging}/", f"{file}: ")) from None
        tasks = [entry.name for entry in folder.queue.entries()]
    return Restored(
        header.created_unix_s, tasks, held, str(charges) if charges else None, bool(header.fleet_folder), revoked
    )


@contextmanager
def _staging(target: Path, option: str) -> Iterator[Path]:
    """Yield a folder whose contents move into `target` when the block ends. It is inside, as that may be a volume."""
    if target.exists() and target.stat().st_uid != os.geteuid():  # its owner could not use the files
        raise FedwattError(
            f"{target}: it belongs to another user; run this as the user of the service, who must own it"
        )
    not_empty = FedwattError(f"{target}: it is not an empty folder, and restore never overwrites; give a new {option}")
    if target.exists() and not target.is_dir():
        raise not_empty
    made = [path for path in (target, *target.parents) if not path.exists()]
    target.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with taking_turns(target):
            if {path.name for path in target.iterdir()} - {"lost+found", STAGING_FOLDER}:
                raise not_empty
            with scratch_folder(target / STAGING_FOLDER) as staging:
                yield staging
                target.chmod(0o700)
                # The queue comes last, as it makes the folder a service's.
                for path in sorted(staging.iterdir(), key=lambda path: path.name == OWN_FOLDER):
                    path.rename(target / path.name)
    finally:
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


def _place_fleet(staging: Path, original: Path, fleet_dir: Path | None) -> list[str] | None:
    """Bring the unpacked fleet up to date, and move it to `fleet_dir` if that is given. Return `revoked_since`."""
    if fleet_dir is None:
        return _take_later_fleet(staging, original)
    is_there = FleetFolder(fleet_dir).register_file.exists()
    revoked = _take_later_fleet(staging, fleet_dir if is_there else original)
    contents = fleet_contents(FleetFolder(staging))
    if not is_there:
        with _staging(fleet_dir, "--fleet-dir") as place:
            _write_fleet(contents, place)
    elif revoked is None:
        raise FedwattError(f"{fleet_dir}: its fleet is damaged, another, or older than the backup's; move it away")
    for name in {path.parts[0] for path in contents}:
        if (staging / name).is_dir():
            shutil.rmtree(staging / name)
        else:
            (staging / name).unlink()
    return revoked


def _write_fleet(contents: dict[Path, bytes | None], folder: Path) -> None:
    for name, data in contents.items():
        (folder / name if data is None else folder / name.parent).mkdir(0o700, exist_ok=True)
        if data is not None:
            write_atomically(folder / name, data, 0o600)


def _take_later_fleet(path: Path, original_path: Path) -> list[str] | None:
    """Take the original fleet's files as they are now, and return the devices that it has revoked since the backup.

    Return None, and keep the backup's files, if that fleet is not on this machine. An older copy of it does not count.
    """
    fleet, original = FleetFolder(path), FleetFolder(original_path)
    register = fleet.register()
    try:
        contents, later = fleet_contents(original), original.register()
        if original.authority().certificate != fleet.authority().certificate or not _follows(later, register):
            return None
    except (FedwattError, OSError):
        return None
    _write_fleet(contents, path)
    return sorted(later.revoked - register.revoked)


def _follows(later: Register, earlier: Register) -> bool:
    """Return whether `later` has all the enrolments, links and revocations of `earlier`. A register drops none."""

    def facts(register: Register) -> set[tuple[str, bool]]:
        is_revoked = {member.user: member.is_revoked for member in register.members}
        is_revoked |= {link.sha256: link.is_revoked for link in register.links}
        return {(key, False) for key in is_revoked} | set(is_revoked.items())

    return facts(later) >= facts(earlier)
