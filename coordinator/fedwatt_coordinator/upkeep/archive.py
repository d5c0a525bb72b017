"""The format of a backup: an uncompressed ZIP file with the service folder's files, and last a header, `backup.json`.

The files of the fleet's folder are at the top, beside the service's, wherever that folder was. Nothing is compressed,
so a backup cannot unpack to more than its own size.
"""

import os
import shutil
import stat
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, BinaryIO

from fedwatt_coordinator.aggregator.local import IDENTITIES_FOLDER
from fedwatt_coordinator.daemon.folder import OWN_FOLDER
from fedwatt_coordinator.fleet.folder import AUTHORITY_FILE, COORDINATOR_FILE, REGISTER_FILE, FleetFolder
from fedwatt_coordinator.inventory.database import INVENTORY_FILE
from fedwatt_coordinator.planning.calendar import DAY_FOLDER
from fedwatt_coordinator.privacy.totals import TOTALS_FILE
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of
from fedwatt_wire.identity import SUFFIX
from fedwatt_wire.schema import Count, SchemaError, between, from_json, to_json

BACKUP_FORMAT, HEADER_FILE = 1, "backup.json"
MAX_HEADER_BYTES, MAX_DEPTH = 2**16, 32
PLAIN_FOLDERS = (DAY_FOLDER, "logs")
_FLEET_FILES, _BROKER_FOLDER = (REGISTER_FILE, AUTHORITY_FILE, COORDINATOR_FILE), "broker"
_TOP_ENTRIES = {OWN_FOLDER, "runs", INVENTORY_FILE, TOTALS_FILE, *PLAIN_FOLDERS}
_TOP_ENTRIES |= {*_FLEET_FILES, _BROKER_FOLDER, IDENTITIES_FOLDER}
_DAMAGE = (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError, OverflowError, struct.error)


@dataclass(frozen=True)
class _Format:
    format: Count


@dataclass(frozen=True)
class Header:
    """`created_unix_s` is when the backup began, and `fleet_folder` where the fleet was, if the backup has one.

    ZIP has a checksum for each file, but none for their list. `names_sha256` shows if that has lost any.
    """

    format: Count
    created_unix_s: Annotated[int, between(0, 2**37)]
    fleet_folder: str | None
    names_sha256: str


def is_lasting(path: Path) -> bool:
    """Return whether a file or folder matters once the process that made it is gone."""
    return path.name not in ("lock", "spool", "__pycache__") and not path.name.endswith((".draft", ".db-shm"))


def lasting_tree(path: Path) -> Iterator[Path]:
    """Yield a file, or a folder and all that lasts in it. Links to folders within it are not followed."""
    if path.is_file() or path.is_dir():
        yield path
    with suppress(FileNotFoundError, NotADirectoryError):
        for child in sorted(filter(is_lasting, path.iterdir())):
            if child.is_file() or not child.is_symlink():
                yield from lasting_tree(child)


def fleet_contents(fleet: FleetFolder) -> dict[Path, bytes | None]:
    """Read what a backup holds of a fleet, at one moment, by relative path. A folder has None.

    That includes the identities of the service's own aggregators, which the register has enrolled.
    """
    with fleet.changing():
        paths = [*(fleet.path / name for name in _FLEET_FILES), *lasting_tree(fleet.broker_folder)]
        paths += sorted(fleet.path.glob(f"{IDENTITIES_FOLDER}/*{SUFFIX}"))
        return {path.relative_to(fleet.path): None if path.is_dir() else path.read_bytes() for path in paths}


def _sha256_of(entries: list[zipfile.ZipInfo]) -> str:
    return blob_of("\0".join(entry.filename for entry in entries).encode()).sha256


class Writer:
    """Adds files to a new archive."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def add(self, name: str, file: BinaryIO) -> None:
        with self._archive.open(self._entry(name, stat.S_IFREG | 0o600), "w", force_zip64=True) as target:
            shutil.copyfileobj(file, target)

    def add_folder(self, name: str) -> None:
        self._archive.writestr(self._entry(f"{name}/", stat.S_IFDIR | 0o700), b"")

    def finish(self, created_unix_s: int, fleet_folder: Path | None) -> None:
        fleet = str(fleet_folder) if fleet_folder else None
        header = Header(BACKUP_FORMAT, created_unix_s, fleet, _sha256_of(self._archive.infolist()))
        self._archive.writestr(HEADER_FILE, to_json(header))

    @staticmethod
    def _entry(name: str, mode: int) -> zipfile.ZipInfo:
        if name.encode(errors="replace").decode() != name:
            raise FedwattError(f"{name!r}: its name is not valid UTF-8; rename it")
        entry = zipfile.ZipInfo(name)
        entry.external_attr = mode << 16
        return entry


def is_backup(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return HEADER_FILE in archive.namelist()
    except _DAMAGE:
        return False


class Reader:
    """A backup whose header and list of files have been checked. `reading_archive` makes one."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path, self._archive = path, archive
        entries = archive.infolist()
        if HEADER_FILE not in archive.namelist():
            raise zipfile.BadZipFile(f"it has no {HEADER_FILE}")
        *self._entries, last = entries
        self.header = self._header(last)
        for entry in self._entries:
            self._check_plain(entry)
            parts = entry.filename.removesuffix("/").split("/")
            if parts[0] not in _TOP_ENTRIES or {"", ".", ".."} & set(parts) or len(parts) > MAX_DEPTH:
                raise zipfile.BadZipFile(f"{entry.filename!r:.100} has no place in a service's folder")
        self.size_bytes = sum(entry.file_size for entry in entries)
        if self.size_bytes > path.stat().st_size:
            raise zipfile.BadZipFile("its files are larger than itself")
        if self.header.names_sha256 != _sha256_of(self._entries):
            raise zipfile.BadZipFile("its list of files has changed")

    def unpack(self, folder: Path) -> None:
        """Write the files into an empty folder, for their owner only."""
        for entry in self._entries:
            path = folder / entry.filename
            try:
                for parent in reversed(path.relative_to(folder).parents):
                    (folder / parent).mkdir(0o700, exist_ok=True)
                if entry.is_dir():
                    path.mkdir(0o700, exist_ok=True)
                    continue
                path.touch(0o600, exist_ok=False)
            except FileExistsError:
                raise zipfile.BadZipFile(f"it has {entry.filename!r:.100} twice") from None
            with self._archive.open(entry) as source, path.open("wb") as file:
                shutil.copyfileobj(source, file)
                file.flush()
                os.fsync(file.fileno())

    def _header(self, entry: zipfile.ZipInfo) -> Header:
        if entry.filename != HEADER_FILE or entry.file_size > MAX_HEADER_BYTES:
            raise zipfile.BadZipFile(f"it does not end with a valid {HEADER_FILE}")
        self._check_plain(entry)
        text = self._archive.read(entry)
        try:
            if from_json(text, _Format).format > BACKUP_FORMAT:
                raise FedwattError(f"{self._path}: its format is newer than {BACKUP_FORMAT}; upgrade fedwatt")
            return from_json(text, Header)
        except SchemaError as error:
            raise zipfile.BadZipFile(f"{HEADER_FILE}: {error}") from None

    @staticmethod
    def _check_plain(entry: zipfile.ZipInfo) -> None:
        is_encoded = entry.compress_type != zipfile.ZIP_STORED or entry.flag_bits & 1  # that bit means encrypted
        if is_encoded or entry.compress_size != entry.file_size or entry.header_offset < 0:
            raise zipfile.BadZipFile(f"{entry.filename!r:.100} is not stored as it is")
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise zipfile.BadZipFile(f"{entry.filename!r:.100} is a link or a special file")


@contextmanager
def reading_archive(path: Path) -> Iterator[Reader]:
    """Open a backup. Damage that shows here or within the block becomes one `FedwattError`."""
    if not path.is_file():
        raise FedwattError(f"{path}: no such file; give one that `fedwatt backup` wrote")
    try:
        with zipfile.ZipFile(path) as archive:
            yield Reader(path, archive)
    except _DAMAGE as error:
        cause = str(error) or "it is cut short"
        raise FedwattError(f"{path}: damaged, or not from `fedwatt backup` ({cause}); use another copy") from None
