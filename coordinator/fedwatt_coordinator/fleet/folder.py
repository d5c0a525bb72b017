"""The folder that `fedwatt init` makes: the fleet's keys, register and broker files, readable only by its owner.

The register, `fleet.json`, has the broker's addresses, the enrolled devices, and the codes and links that were issued.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from fedwatt_coordinator.fleet import enrolling, mosquitto
from fedwatt_coordinator.fleet.authority import Authority, encoded
from fedwatt_coordinator.fleet.broker_files import broker_files
from fedwatt_coordinator.fleet.enrolling import DEFAULT_CODE_HOURS
from fedwatt_coordinator.fleet.page import LOOPBACK, Page, checked_host
from fedwatt_coordinator.fleet.register import FLEET_FORMAT, Member, Register, new_user
from fedwatt_wire import FedwattError
from fedwatt_wire.enrollment.code import Code
from fedwatt_wire.files import is_locked, taking_turns, write_atomically
from fedwatt_wire.identity import SUFFIX, Header, Identity
from fedwatt_wire.messages import DEFAULT_DATASET
from fedwatt_wire.schema import SchemaError, from_json, to_json
from fedwatt_wire.topics import check_name

REGISTER_FILE, AUTHORITY_FILE, COORDINATOR_FILE = "fleet.json", "authority.pem", f"coordinator{SUFFIX}"


@dataclass
class Change:
    """Holds the register during `FleetFolder.changing`."""

    register: Register


class FleetFolder:
    """Creates a fleet, and enrols and revokes its devices. Each change also rewrites the broker's files."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.broker_folder, self.register_file = self.path / "broker", self.path / REGISTER_FILE
        self.gateway_folder = self.path / "gateway"
        if not str(self.path).isprintable():
            raise FedwattError(f"{str(path)!r}: Mosquitto cannot be given this path; choose another --fleet-dir")
        self._parsed: tuple[bytes, Register] | None = None  # the register's text when it was last read, and its value

    def register(self) -> Register:
        """Read and return the register, `fleet.json`. Raise an error if the folder holds no fleet."""
        if not self.register_file.is_file():
            raise FedwattError(f"{self.path}: no fleet is here; run `fedwatt init`, or name its folder in --fleet-dir")
        text, parsed = self.register_file.read_bytes(), self._parsed
        if parsed and parsed[0] == text:  # running services ask often, and a large fleet's takes long to parse
            return parsed[1]
        try:
            register = from_json(text, Register)
        except SchemaError as error:
            raise FedwattError(f"{self.register_file}: {error}; restore it from a copy") from None
        if register.format > FLEET_FORMAT:
            raise FedwattError(f"{self.register_file}: its format is newer than {FLEET_FORMAT}; upgrade fedwatt")
        self._parsed = text, register
        return register

    def coordinator(self) -> Identity:
        """Return the identity with which the coordinator connects to the broker."""
        self.register()  # raises the error for a missing fleet
        return Identity.load(self.path / COORDINATOR_FILE)

    def init(
        self,
        name: str,
        hosts: Sequence[str],
        port: int,
        wss_port: int | None,
        page: Page | Literal["keep"] | None = "keep",
    ) -> Register:
        """Create the fleet, or change the addresses of an existing fleet, and return its register.

        An existing fleet keeps its authority and members. The broker and the coordinator always get new certificates.
        `wss_port` is the port for MQTT over WebSockets, if any. `page` says where browsers reach the fleet, if they do.
        """
        register = Register(check_name("the fleet name", name), tuple(map(checked_host, hosts)), port, wss_port)
        if port == wss_port:
            raise FedwattError(f"--port and --wss-port are both {port}; give each its own")
        if page != "keep":
            register = register.with_page(page)
        is_in_use = self.path.is_file() or (self.path.is_dir() and any(self.path.iterdir()))
        if is_in_use and not self.register_file.exists() and not (self.path / AUTHORITY_FILE).exists():
            raise FedwattError(f"{self.path}: it holds files that are not a fleet's; choose another --fleet-dir")
        self.path.mkdir(parents=True, exist_ok=True)
        self.path.chmod(0o700)
        with self._locked():
            if self.register_file.exists():
                old = self.register()
                if old.name != name:
                    raise FedwattError(f"{self.path}: its devices know this fleet as {old.name!r}; keep that --fleet")
                register = replace(old, hosts=register.hosts, port=port, wss_port=wss_port)
                register = register.with_page(old.page if page == "keep" else page)
                # `is_locked` tests the lock that a running coordinator holds, not the one that `_locked` takes.
                if old.port != port and is_locked(self.path):
                    raise FedwattError(f"a coordinator is using port {old.port}; stop it before you change that")
            # Access rules without a register mean that it was lost. An authority alone is left by an unfinished init.
            elif (self.broker_folder / mosquitto.RULES_FILE).exists():
                raise FedwattError(f"{self.register_file}: it is gone, with the revocations; restore it from a copy")
            elif not (self.path / AUTHORITY_FILE).exists():
                self.write(self.path / AUTHORITY_FILE, Authority.create(f"fedwatt {secrets.token_hex(8)}").pem())
            authority = self.authority()
            for folder in self.broker_folder, self.broker_folder / mosquitto.CUSTOM_FOLDER:
                folder.mkdir(mode=0o700, exist_ok=True)
            names = [*dict.fromkeys([*register.hosts, "localhost", LOOPBACK])]
            self.write(self.broker_folder / mosquitto.BROKER_FILE, authority.issue("fedwatt broker", names).pem())
            header = Header("coordinator", name, register.url(host=LOOPBACK), encoded(authority.certificate))
            self.write(self.path / COORDINATOR_FILE, header.line() + authority.issue(mosquitto.COORDINATOR_USER).pem())
            self._save(register)
        return register

    def enroll(
        self, names: Sequence[str], out: Path, over_websockets: bool = False, *, as_aggregators: bool = False
    ) -> dict[str, Path]:
        """Enrol devices with keys made here, write their identity files into `out`, and return those by name."""
        with self._locked():
            register, authority = self.register(), self.authority()
            paths = {name: out / f"{name}{SUFFIX}" for name in enrolling.new_names(register, names, over_websockets)}
            url, certificate = register.url(over_websockets), encoded(authority.certificate)
            headers = {name: Header(name, register.name, url, certificate) for name in paths}
            for name, path in paths.items():
                if path.exists() and not self._is_outdated(path, headers[name]):
                    raise FedwattError(f"{path}: it exists already; move it away, or choose another --out")
            out.mkdir(mode=0o700, parents=True, exist_ok=True)
            members = []
            for name, path in paths.items():
                user = new_user(name)
                issued = authority.issue(user)
                self.write(path, headers[name].line() + issued.pem(), owner_of=out)
                members.append(
                    Member(name, user, f"{issued.certificate.serial_number:x}", is_aggregator=as_aggregators)
                )
            self._save(replace(register.withdrawing(paths), members=(*register.members, *members)))
        return paths

    def issue_codes(
        self,
        names: Sequence[str],
        over_websockets: bool = False,
        valid_hours: float = DEFAULT_CODE_HOURS,
        *,
        as_aggregators: bool = False,
    ) -> dict[str, Code]:
        """Return a one-time code for each device, by name. It replaces any unused code for that device."""
        expires_unix_s = enrolling.expiry_after(valid_hours)
        with self.changing() as change:
            change.register, codes = enrolling.with_codes(
                change.register, self.authority(), names, over_websockets, expires_unix_s, as_aggregators=as_aggregators
            )
        return codes

    def issue_links(
        self,
        names: Sequence[str],
        devices: int | None = None,
        expires_unix_s: int | None = None,
        dataset: str = DEFAULT_DATASET,
        tags: Sequence[str] = (),
    ) -> dict[str, str]:
        """Return a link for a browser under each name: a one-time link, or an invitation for this many `devices`."""
        if expires_unix_s is None:
            expires_unix_s = enrolling.expiry_after(DEFAULT_CODE_HOURS)
        with self.changing() as change:
            change.register, links = enrolling.with_links(
                change.register, names, devices, expires_unix_s, dataset, tags
            )
        return links

    def revoke(self, names: Sequence[str], includes_joined: bool = False) -> None:
        """Revoke these devices, and withdraw the codes, links and invitations with these names.

        The browsers that an invitation has admitted stay, unless `includes_joined`.
        """
        with self.changing() as change:
            change.register = enrolling.with_revoked(change.register, names, includes_joined)

    @contextmanager
    def changing(self) -> Iterator[Change]:
        """Lock the folder for a `with` block, and then save the register if the block has put another in its place."""
        with self._locked():
            old = self.register()
            change = Change(old)
            yield change
            if change.register is not old:
                self._save(change.register)

    def configure_broker(self) -> Register:
        """Rewrite Mosquitto's files, whose absolute paths are wrong if the folder has moved. Return the register."""
        with self._locked():
            register = self.register()
            self._write_broker_files(register)
        return register

    def write(self, path: Path, data: bytes, owner_of: Path | None = None) -> None:
        """Write a private file. Under sudo, give it to the owner of the fleet's folder, or of the folder `owner_of`."""
        stat = (owner_of or self.path).stat()
        write_atomically(path, data, 0o600, (stat.st_uid, stat.st_gid) if os.geteuid() == 0 else None)

    def _is_outdated(self, path: Path, header: Header) -> bool:
        """Return whether a file is an earlier identity of the same device, and so may be overwritten."""
        with suppress(FedwattError):
            old = Identity.load(path).header
            is_same_device = (old.name, old.authority) == (header.name, header.authority)
            return is_same_device and path.parent.resolve() != self.path.resolve()  # never the coordinator's own file
        return False

    def authority(self) -> Authority:
        """Read the certificate authority, with its key."""
        path = self.path / AUTHORITY_FILE
        try:
            return Authority.parse(path.read_bytes())
        except (ValueError, TypeError):
            raise FedwattError(f"{path}: damaged; restore it from a copy") from None

    def _save(self, register: Register) -> None:
        register = register.in_needed_format()
        text = to_json(register, indent=1).encode()
        self._parsed = text, register  # first, so that no other thread has to parse it
        self.write(self.register_file, text)
        self._write_broker_files(register)

    def _write_broker_files(self, register: Register) -> None:
        for name, data in broker_files(register, self.authority(), self.broker_folder).items():
            self.write(self.broker_folder / name, data)
        for name in mosquitto.OBSOLETE_FILES:
            (self.broker_folder / name).unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the folder's lock, so that two commands do not change the fleet at once."""
        if not self.path.is_dir():
            self.register()  # raises the error for a missing fleet
        with taking_turns(self.path):
            yield
