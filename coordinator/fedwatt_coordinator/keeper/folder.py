"""A keeper's state folder: its key, and a subfolder for each run with what it has released.

A run's subfolder has `releases.json`, the last reply, and the noise buffers. The JSON file is written last, and so
commits the others. Nothing is sent before that, so the same request always gets the same reply, also after a crash.
"""

import time
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedwatt_coordinator.keeper.rules import Keeper, Releases
from fedwatt_coordinator.privacy.noise import CorrelatedNoise
from fedwatt_coordinator.privacy.noise_store import NoiseStore
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_of, write_atomically
from fedwatt_wire.keepers import Request
from fedwatt_wire.schema import SchemaError, from_json, to_json
from fedwatt_wire.tensor_bytes import bytes_of

KEEPER_FORMAT = 1
KEY_FILE, RELEASES_FILE = "key.pem", "releases.json"
KEEP_BUFFERS_S = 7 * 24 * 3600  # after a run's last release; a keeper is not told when a run stops early


@dataclass
class _Stored:
    releases: Releases = field(default_factory=Releases)
    request: str = ""  # the hash of the last request that was released
    format: int = KEEPER_FORMAT


def _sha256(value: object) -> str:
    return blob_of(to_json(value).encode()).sha256


class KeeperFolder:
    """Creates or opens the folder at `path`, which only its owner may read."""

    def __init__(self, path: Path) -> None:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.path, self._runs = path, path / "runs"

    def key(self) -> X25519PrivateKey:
        """Return the keeper's private key, which is made on first use."""
        path = self.path / KEY_FILE
        if not path.exists() and not self._runs.exists():
            form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            write_atomically(path, X25519PrivateKey.generate().private_bytes(*form), 0o600)
        try:
            key = serialization.load_pem_private_key(path.read_bytes(), None)
        except (FileNotFoundError, ValueError, TypeError):
            key = None
        if not isinstance(key, X25519PrivateKey):
            raise FedwattError(f"{path}: missing or damaged; restore it, or give a new --state for a new address")
        return key

    def reply(self, keeper: Keeper, request: Request) -> bytes:
        """Return the keeper's reply to a request, after storing what that commits it to. May raise `RefusedError`."""
        # A device's account tells runs apart by the same fields. So to get fresh limits here, a coordinator has to make
        # devices pay for another run.
        folder = self._runs / _sha256([keeper.fleet, request.run, request.manifest, request.terms])
        stored = self._read(folder / RELEASES_FILE)
        if request.step == "check":
            return to_json(keeper.check(request, stored.releases)).encode()
        if stored.request != _sha256(request):
            self._release(keeper, request, stored.releases, folder)
        return (folder / f"{request.version}.reply").read_bytes()

    def erase_old_buffers(self) -> None:
        """Erase the noise buffers of the runs that have been idle for long. Resuming one then costs some accuracy."""
        for path in self._runs.glob(f"*/{RELEASES_FILE}"):
            if time.time() - path.stat().st_mtime > KEEP_BUFFERS_S:
                NoiseStore(path.parent).keep_only(0)

    def _release(self, keeper: Keeper, request: Request, releases: Releases, folder: Path) -> None:
        mechanism, buffers, noise = request.terms.mechanism, NoiseStore(folder), None
        if mechanism:
            noise = CorrelatedNoise(mechanism, request.words)
            buffers.read_into(noise.buffers, releases.version)
        reply, path = keeper.release(request, releases, noise), folder / f"{request.version}.reply"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, bytes_of(reply), 0o600)
        if mechanism and noise:
            buffers.write(request.version, noise.buffers if request.version < mechanism.versions else None)
        write_atomically(folder / RELEASES_FILE, to_json(_Stored(releases, _sha256(request))).encode(), 0o600)
        buffers.keep_only(request.version)
        for old in set(folder.glob("*.reply")) - {path}:
            old.unlink()

    def _read(self, path: Path) -> _Stored:
        try:
            stored = from_json(path.read_bytes(), _Stored) if path.exists() else _Stored()
        except SchemaError as error:
            raise FedwattError(f"{path}: {error}; without it this run cannot go on") from None
        if stored.format > KEEPER_FORMAT:
            raise FedwattError(f"{path}: its format is newer than {KEEPER_FORMAT}; upgrade fedwatt")
        return stored
