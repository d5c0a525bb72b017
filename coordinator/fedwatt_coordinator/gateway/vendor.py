"""The third-party files that the page loads: onnxruntime-web and MQTT.js.

They are too large for the wheel, so `fedwatt setup-page` takes them from their npm packages. Each file is pinned by its
hash, so it does not matter where a package came from. Each is also stored compressed, as NAME.gz.

A set of files lies in a folder named by `VERSION`, which appears only once it is whole.
"""

import gzip
import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of, write_atomically
from fedwatt_wire.messages import Blob

ROOT_VARIABLE = "FEDWATT_PAGE_FILES"
MQTT_MODULE = "mqtt.esm.js"
NOTICE = "NOTICE.txt"
NPM_TIMEOUT_S = 900


@dataclass(frozen=True)
class Package:
    """An npm package, and the files that the page needs of it, by their paths within it."""

    name: str
    version: str
    files: dict[str, Blob]

    @property
    def spec(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def tarball(self) -> str:
        """The name of the file that `npm pack` makes."""
        return f"{self.name}-{self.version}.tgz"


# A browser loads only one of the two builds of ONNX Runtime. The one named "jspi" can also use WebGPU.
PACKAGES = (
    Package(
        "onnxruntime-web",
        "1.31.1",
        {
            "dist/ort-wasm-simd-threaded.mjs": Blob(
                "30ed0b5cd1182ede931fea448afb567d4dc705ec957af09f108a2be5f770dac3", 24738
            ),
            "dist/ort-wasm-simd-threaded.wasm": Blob(
                "4b884c203b0fa48d057be3332c65513ff85aa3c5bddd6946acc0fab7ecda001d", 14848852
            ),
            "dist/ort-wasm-simd-threaded.jspi.mjs": Blob(
                "eeb051cdbdb9f6edd8992cb4f81ad3c94ad01e4d8f767ffb415143e8afc41fc5", 51321
            ),
            "dist/ort-wasm-simd-threaded.jspi.wasm": Blob(
                "b89a3efceeb6df2ba29a66fef59f48fd7b7c22a62af54c3cfe05e63863a07fd5", 17920659
            ),
        },
    ),
    Package(
        "mqtt",
        "5.17.0",
        {
            f"dist/{MQTT_MODULE}": Blob("b37510f73e27881af8a8a6ff011b83423caf3bf2438e9daadc2122660dccfa4d", 346060),
            "LICENSE.md": Blob("81b51ef8ac2a8ac8f111ed34ab1a32d63e7f4f7de586bd65f5510fb1ba3a89eb", 1271),
        },
    ),
)
# The package of ONNX Runtime has no licence file, but the licence's terms are the same as those of MQTT.js.
_NOTICE_TEXT = """\
mqtt.esm.js is MQTT.js. Its copyright notice and its MIT License are in LICENSE.md.

The files whose names start with "ort" are ONNX Runtime Web: Copyright (c) Microsoft Corporation. All rights reserved.
They are licensed under the MIT License too, whose permission notice is in LICENSE.md.
"""
_BLOBS = {PurePosixPath(path).name: blob for package in PACKAGES for path, blob in package.files.items()}
FILES = (*_BLOBS, NOTICE)
# It changes whenever a file does, so a URL that has it can be cached for good.
VERSION = hashlib.sha256(" ".join(blob.sha256 for blob in _BLOBS.values()).encode()).hexdigest()[:16]
_OFFLINE_FIX = (
    f"on a machine that has npm and a network, run `npm pack {' '.join(package.spec for package in PACKAGES)}`, "
    "bring the two files here, and run `fedwatt setup-page --from FOLDER`"
)


def default_root() -> Path:
    """Return the folder that holds each version's files.

    It is the one that the environment names, or the installation's if an installer has made that, or the user's own.
    """
    if named := os.environ.get(ROOT_VARIABLE):
        return Path(named).expanduser()
    if (shared := Path(sys.prefix, "share", "fedwatt", "page")).is_dir():
        return shared
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "fedwatt", "page")


def find(root: Path | None = None) -> Path | None:
    """Return the folder that has all of `FILES` and their compressed forms, or None if they are not installed."""
    folder = (root or default_root()) / VERSION
    if not all((folder / name).is_file() and compressed(folder / name).is_file() for name in FILES):
        return None
    is_whole = all((folder / name).stat().st_size == blob.size_bytes for name, blob in _BLOBS.items())
    return folder if is_whole else None


def require(root: Path | None = None) -> Path:
    """Return what `find` does, or raise a `FedwattError` that says how to install the files."""
    if folder := find(root):
        return folder
    raise FedwattError(
        f"{root or default_root()}: the page's copies of onnxruntime-web and MQTT.js are not there; "
        f"run `fedwatt setup-page`, or name their folder in {ROOT_VARIABLE}"
    )


def ensure(root: Path | None = None) -> Path:
    """Return what `find` does, after fetching the files with npm if they are missing."""
    return find(root) or install(root)


def compressed(path: Path) -> Path:
    """Return the path of an installed file's gzip form."""
    return path.with_name(f"{path.name}.gz")


def is_intact(folder: Path) -> bool:
    """Return whether every file of a folder that `find` returned has its pinned content, in both of its forms."""
    try:
        return all(
            blob_of((folder / name).read_bytes()) == blob
            and blob_of(gzip.decompress(compressed(folder / name).read_bytes())) == blob
            for name, blob in _BLOBS.items()
        )
    except (OSError, EOFError, zlib.error):
        return False


def install(root: Path | None = None, source: Path | None = None) -> Path:
    """Install the files, unless they are there and intact, and return their folder.

    `source` is a folder with the packages, either as the tarballs that `npm pack` makes or unpacked as in
    `node_modules`. Without it, the user's npm fetches them from the registry that it is set up for.
    """
    root = root or default_root()
    if (folder := find(root)) and is_intact(folder):
        return folder
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=root) as scratch, _packages(source) as packages:
        draft = Path(scratch, VERSION)
        draft.mkdir()
        _store(draft / NOTICE, _NOTICE_TEXT.encode())
        for package in PACKAGES:
            for path, content in _read(package, packages).items():
                _store(draft / PurePosixPath(path).name, content)
        _publish(draft, root / VERSION)
    return root / VERSION


def _store(path: Path, content: bytes) -> None:
    write_atomically(path, content)
    write_atomically(compressed(path), gzip.compress(content, compresslevel=9, mtime=0))


def _publish(draft: Path, folder: Path) -> None:
    """Move the draft into place. If the folder is there, damaged or made by another process, replace its files."""
    try:
        draft.rename(folder)
    except OSError:
        for path in draft.iterdir():
            path.replace(folder / path.name)


@contextmanager
def _packages(source: Path | None) -> Iterator[Path]:
    """Yield a folder with the packages: `source`, or a temporary one that npm fills."""
    if source:
        yield source
        return
    npm = shutil.which("npm")
    if npm is None:
        raise FedwattError(
            f"fetching the page's files needs npm, which is not installed; install it, or {_OFFLINE_FIX}"
        )
    command = [npm, "pack", "--ignore-scripts", "--loglevel=error", *(package.spec for package in PACKAGES)]
    with tempfile.TemporaryDirectory(prefix="fedwatt-npm-") as folder:
        try:
            done = subprocess.run(
                command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=NPM_TIMEOUT_S, check=False
            )
        except subprocess.TimeoutExpired:
            raise FedwattError(f"npm did not finish in {NPM_TIMEOUT_S} s; try again, or {_OFFLINE_FIX}") from None
        if done.returncode:
            cause = " ".join(done.stderr.decode(errors="replace").split())[:300]
            raise FedwattError(f"npm could not fetch the page's files ({cause}); try again, or {_OFFLINE_FIX}")
        yield Path(folder)


def _read(package: Package, source: Path) -> dict[str, bytes]:
    """Return the content of the package's pinned files. Raise unless each has its hash."""
    if (origin := source / package.tarball).is_file():
        contents = _read_tarball(package, origin)
    elif (origin := source / package.name).is_dir():
        contents = {path: (origin / path).read_bytes() for path in package.files if (origin / path).is_file()}
    else:
        raise FedwattError(f"{source}: this is no folder with {package.tarball} in it; {_OFFLINE_FIX}")
    for path, blob in package.files.items():
        if blob_of(contents.get(path, b"")) != blob:
            raise FedwattError(f"{origin}: its {path} is not that of {package.spec}; fetch exactly that version again")
    return contents


def _read_tarball(package: Package, tarball: Path) -> dict[str, bytes]:
    """Read the members that have a pinned name and size. Nothing is unpacked under a name that the tarball gives."""
    contents = {}
    try:
        with tarfile.open(tarball, "r|*") as archive:
            for member in archive:
                path = member.name.removeprefix("package/")
                is_pinned = path in package.files and member.size == package.files[path].size_bytes
                if is_pinned and member.isfile() and (file := archive.extractfile(member)):
                    contents[path] = file.read()
    except (tarfile.TarError, EOFError, zlib.error):
        raise FedwattError(f"{tarball}: this tarball is damaged or cut short; fetch or copy it again") from None
    return contents
