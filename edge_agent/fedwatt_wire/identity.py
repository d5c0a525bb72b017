"""The file that `fedwatt enroll` writes: one line of JSON, then a certificate and its key in PEM."""

import base64
import contextlib
import ssl
from dataclasses import dataclass, replace
from pathlib import Path

from fedwatt_wire.broker import Broker
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.messages import Name
from fedwatt_wire.schema import SchemaError, parse_json, structure, to_json

IDENTITY_FORMAT = 1
SUFFIX = ".fedwatt"
MAX_HEADER_BYTES = 2**16


@dataclass(frozen=True)
class Header:
    name: Name
    fleet: Name
    broker: str
    authority: str  # its certificate, as DER in Base64
    format: int = IDENTITY_FORMAT

    def line(self) -> bytes:
        return to_json(self).encode() + b"\n"


@dataclass(frozen=True)
class Identity:
    header: Header
    tls: ssl.SSLContext

    @classmethod
    def load(cls, path: Path) -> "Identity":
        """A copy that other users can read is made private."""
        with path.open("rb") as file:
            line = file.readline(MAX_HEADER_BYTES)
        try:
            keys = parse_json(line)
            if isinstance(keys, dict) and keys.get("format", IDENTITY_FORMAT) != IDENTITY_FORMAT:
                raise FedwattError(f"{path}: its format is newer than {IDENTITY_FORMAT}; upgrade fedwatt")
            header = structure(keys, Header)
            # Only the fleet's own authority is trusted.
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.verify_flags |= ssl.VERIFY_X509_STRICT
            tls.load_verify_locations(cadata=base64.b64decode(header.authority))
            tls.load_cert_chain(path, password="")
        except (SchemaError, ssl.SSLError, ValueError):  # their texts could quote the key
            raise FedwattError(
                f"{path}: not an identity, or damaged; copy the {SUFFIX} file from `fedwatt enroll` unchanged"
            ) from None
        if is_exposed(path):
            with contextlib.suppress(OSError):
                path.chmod(0o600)
        return cls(header, tls)

    def broker(self, url: str | None = None) -> Broker:
        return replace(Broker.parse(url or self.header.broker, tls=self.tls), is_enrolled=True)


def is_exposed(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o077)
