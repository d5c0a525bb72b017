"""An identity file: one line of JSON, then a certificate and its key in PEM."""

import base64
import contextlib
import os
import re
import ssl
import time
from dataclasses import dataclass, replace
from pathlib import Path

from fedwatt_wire.broker import Broker
from fedwatt_wire.client_tls import ClientTls, client_tls
from fedwatt_wire.enrollment.messages import Renewal
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.files import taking_turns, write_atomically
from fedwatt_wire.messages import Name
from fedwatt_wire.schema import SchemaError, omit_if_default, parse_json, structure, to_json

# Format 2 adds `renewal`. A file without that stays of format 1, which every release reads.
IDENTITY_FORMAT = 2
SUFFIX = ".fedwatt"
MAX_HEADER_BYTES = MAX_PEM_BYTES = 2**16
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----\s*", re.DOTALL)
_CODE = re.compile(r"fedwatt\d+-[a-z2-7]{60}", re.IGNORECASE)  # the start of an enrolment code


@dataclass(frozen=True)
class Header:
    """The first line of an identity file: whose it is, and which broker and certificate authority it is for."""

    name: Name
    fleet: Name
    broker: str  # a URL
    authority: str  # the certificate of the fleet's authority, as DER in Base64
    format: int = 1
    renewal: Renewal | None = None  # only if the device was enrolled by a code

    def line(self) -> bytes:
        return to_json(self).encode() + b"\n"


omit_if_default(Header, "renewal")


@dataclass(eq=False)
class Identity:
    """The credentials of one enrolled device or coordinator, from the file `path`.

    `certificate` is the one in use, in PEM. It is newer than the file's if a renewal could not be saved.
    """

    header: Header
    tls: ClientTls
    path: Path
    certificate: bytes

    @classmethod
    def load(cls, path: Path) -> "Identity":
        """Read an identity file. If other users can read the file, also make it private."""
        if _CODE.search(path.name):  # the error of a missing file would put the code into the log
            raise FedwattError("that is a code, not an identity file; make the file with `fedwatt-agent enroll CODE`")
        with path.open("rb") as file:
            line, certificate = file.readline(MAX_HEADER_BYTES), _CERTIFICATE.search(file.read(MAX_PEM_BYTES))
        damaged = FedwattError(
            f"{path}: not an identity, or damaged; copy the {SUFFIX} file from `fedwatt enroll` unchanged, "
            "or make one from a code with `fedwatt-agent enroll`"
        )
        try:
            keys = parse_json(line)
            if isinstance(keys, dict) and keys.get("format", 1) not in range(1, IDENTITY_FORMAT + 1):
                raise FedwattError(f"{path}: its format is newer than {IDENTITY_FORMAT}; upgrade fedwatt")
            header = structure(keys, Header)
            tls = client_tls(base64.b64decode(header.authority))
            # OpenSSL skips the line of JSON. The empty password keeps it from prompting if the key is encrypted.
            tls.load_cert_chain(path, password="")
        except (SchemaError, ssl.SSLError, ValueError):  # their messages could quote the private key
            raise damaged from None
        if certificate is None:
            raise damaged
        if is_exposed(path):
            with contextlib.suppress(OSError):
                path.chmod(0o600)
        return cls(header, tls, path.absolute(), certificate[0])

    def broker(self, url: str | None = None) -> Broker:
        """Return the fleet's broker with these credentials. `url` replaces the address in the file."""
        return replace(Broker.parse(url or self.header.broker, tls=self.tls), is_enrolled=True, identity=self)

    def present(self, tls: ClientTls, certificate: bytes) -> None:
        """Make `tls` show another certificate for this identity's key, which is not copied out of its file."""
        try:
            tls.present(certificate, self.path)
        except ssl.SSLError:
            raise FedwattError(f"{self.path}: its key has changed since it was read; restart this program") from None

    def use(self, certificate: bytes, renewal: Renewal) -> None:
        """Take a renewed certificate into use, for every later connection."""
        # A certificate that does not fit would leave the settings without a key, so try it on others first.
        for tls in ClientTls(ssl.PROTOCOL_TLS_CLIENT), self.tls:
            self.present(tls, certificate)
        self.header, self.certificate = replace(self.header, renewal=renewal), certificate

    def save(self) -> None:
        """Put the certificate in use into the file, in one step. The file keeps its owner, and a link stays a link."""
        path = self.path.resolve()
        with taking_turns(path.parent):  # an agent and `doctor` may both have renewed
            stat, pem = path.stat(), path.read_bytes().partition(b"\n")[2]
            owner = (stat.st_uid, stat.st_gid) if os.geteuid() == 0 else None
            write_atomically(path, self.header.line() + self.certificate + _CERTIFICATE.sub(b"", pem), 0o600, owner)


def is_exposed(path: Path) -> bool:
    """Return whether users other than the owner have any access to the file."""
    return bool(path.stat().st_mode & 0o077)


def date_of(unix_s: float) -> str:
    """Return the time at which a code or a certificate expires, for messages."""
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(unix_s))
