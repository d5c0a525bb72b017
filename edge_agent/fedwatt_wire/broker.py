"""The address of an MQTT broker, with the credentials and TLS settings for connecting to it."""

import ipaddress
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from fedwatt_wire.errors import FedwattError

if TYPE_CHECKING:
    from fedwatt_wire.identity import Identity

DEFAULT_BROKER = "mqtt://127.0.0.1:1883"
# MQTT's keepalive: a connection that has been quiet for this long is tested with a ping.
KEEPALIVE_S = 60
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883, "wss": 443}


def is_address(host: str) -> bool:
    """Return whether `host` is an IP address rather than a name."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if is_address(host) else host == "localhost"


def tls_from_files(authority: Path | None, certificate: Path | None, key: Path | None) -> ssl.SSLContext:
    """Return the TLS settings for a broker that `fedwatt init` did not set up, from --ca, --cert and --key.

    `authority` is the certificate of the authority that signed the broker's. Without it, the system's authorities are
    trusted, or those in SSL_CERT_FILE. `certificate` and `key` are this client's own, if the broker asks for them.
    """
    if key and not certificate:
        raise FedwattError("--key needs its certificate; add --cert")
    try:
        tls = ssl.create_default_context(cafile=authority)
    except OSError as error:
        raise FedwattError(f"{authority}: {error.strerror}; give --ca a certificate in PEM") from None
    # From Python 3.13 the default also demands X.509 extensions that certificates made by Mosquitto's instructions
    # lack. The signatures, the dates and the host are checked either way.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    try:
        if certificate:
            tls.load_cert_chain(certificate, key, password="")  # with no password given, OpenSSL would prompt for one
    except OSError as error:
        files = f"{certificate} and {key}" if key else certificate
        raise FedwattError(
            f"{files}: {error.strerror}; give --cert a certificate and --key its key, in PEM and with no passphrase"
        ) from None
    return tls


@dataclass(frozen=True)
class Broker:
    """Where a broker is and how to log in. It `is_enrolled` if the credentials come from `fedwatt enroll`."""

    scheme: str
    host: str
    port: int
    path: str = ""
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None  # by default the system's authorities, and no certificate of our own
    keepalive_s: int = KEEPALIVE_S
    is_enrolled: bool = False
    authority_file: Path | None = None  # the file that `tls` trusts, named in error messages
    identity: "Identity | None" = field(default=None, repr=False)  # where `tls` is from, so that a link can renew it

    @classmethod
    def parse(cls, url: str, *, allow_plain: bool = False, tls: ssl.SSLContext | None = None) -> "Broker":
        """Read a URL such as `mqtts://user:password@host`. Plain mqtt:// to another machine needs `allow_plain`."""
        # The messages never repeat the URL, which may hold a password.
        usage = "write it as mqtt://HOST:PORT, mqtts://HOST:PORT or wss://HOST:PORT/PATH"
        try:
            parts = urlsplit(url.strip())
            if "@" in parts.path + parts.query + parts.fragment:
                raise FedwattError("the broker URL has '/', '?' or '#' in its password; write them as %2F, %3F and %23")
            port = parts.port
        except ValueError:
            raise FedwattError(f"the broker URL has a bad host or port; {usage}") from None
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise FedwattError(f"the broker URL lacks a known scheme or a host; {usage}")
        broker = cls(
            parts.scheme,
            parts.hostname,
            port or _DEFAULT_PORTS[parts.scheme],
            parts.path,
            parts.username and unquote(parts.username),
            parts.password and unquote(parts.password),
            tls,
        )
        if broker.scheme == "mqtt" and tls:
            raise FedwattError(
                f"the broker {broker} is not encrypted, so it takes no certificate; use mqtts:// or wss://"
            )
        if broker.scheme == "mqtt" and not allow_plain and not is_loopback(broker.host):
            raise FedwattError(
                f"the broker {broker} is not on this machine, and mqtt:// is not encrypted; "
                "use mqtts:// or wss://, or pass --allow-plain on a network that you trust"
            )
        return broker

    def __str__(self) -> str:
        """Return the URL without the credentials, for messages."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"
