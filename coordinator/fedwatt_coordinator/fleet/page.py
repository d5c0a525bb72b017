"""The settings of a fleet's page for browsers: its public address, where the gateway listens, and who runs it."""

import ipaddress
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from fedwatt_wire import FedwattError
from fedwatt_wire.broker import is_address, is_loopback
from fedwatt_wire.schema import Text, between, matching

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8480
MAX_OPERATOR_CHARS = 100

# An IPv6 address or, after the "|", labels with dots between them, which covers host names and IPv4 addresses.
HOST = matching(
    r"[0-9a-f:]*:[0-9a-f:.]*|(?=.{1,253}$)[a-z0-9_]([a-z0-9_-]{0,62})(\.[a-z0-9_][a-z0-9_-]{0,62})*",
    "a host name or an IP address, with no scheme or port",
)
Port = Annotated[int, between(1, 65535)]


def is_reachable_host(host: str) -> bool:
    """Return whether `host` is a well-formed name or address, other than a wildcard on which one can only listen."""
    is_numeric = ":" in host or host.rpartition(".")[2].isdigit()
    if is_numeric:
        return is_address(host) and bool(HOST.holds(host)) and not ipaddress.ip_address(host).is_unspecified
    return bool(HOST.holds(host))


def checked_host(typed: str) -> str:
    """Normalise a --host as it was typed, and refuse one that no device could connect to."""
    host = typed.strip().lower().strip("[]").removesuffix(".")
    if not is_reachable_host(host):
        raise FedwattError(f"--host {typed!r} cannot be used: it must be {HOST.meaning}, at which devices reach us")
    return host


def checked_url(typed: str) -> str:
    """Normalise the page's address as it was typed, and refuse one at which a browser could not train."""
    text = typed.strip()
    try:
        if "://" not in text:
            is_local = is_loopback(urlsplit(f"//{text}").hostname or "")
            text = f"http://{text}" if is_local else f"https://{text}"
        parts = urlsplit(text)
        host, port = (parts.hostname or "").removesuffix(".").encode("idna").decode(), parts.port
    except ValueError:
        host = ""
    usage = "write it as https://HOST, https://HOST:PORT or https://HOST/PATH"
    # The messages never repeat the URL, which may hold a password or a link's code.
    if not is_reachable_host(host) or port == 0 or parts.scheme not in ("http", "https"):
        raise FedwattError(f"--page-url has a bad scheme, host or port; {usage}")
    path = parts.path.rstrip("/")
    if "@" in parts.netloc or parts.query or parts.fragment or not re.fullmatch(r"(/[\w~-][\w.~-]*)*", path, re.ASCII):
        raise FedwattError(f"--page-url may have no user, '?' or '#', and only a plain path; {usage}")
    if parts.scheme == "http" and not is_loopback(host):
        raise FedwattError("--page-url must start with https://, as browsers train on plain HTTP only at localhost")
    authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")
    return f"{parts.scheme}://{authority}{path}/"


def checked_operator(typed: str) -> str:
    """Return the operator's name on one line, and refuse one that the page could not show."""
    name = " ".join(typed.split())
    if len(name) > MAX_OPERATOR_CHARS or not name.isprintable():
        raise FedwattError(f"--operator must be at most {MAX_OPERATOR_CHARS} printable characters")
    return name


@dataclass(frozen=True)
class Page:
    """Where browsers reach a fleet. The defaults serve a first try on this machine.

    Attributes:
        url: The page's public address, as `checked_url` returns it.
        operator: Who asks people to train. If it is empty, the page names its host.
        port: The port on which the gateway listens, if not the one that `address` works out.
        certificate: The absolute path of a certificate chain in PEM, with which the gateway itself speaks HTTPS.
        key: That of the certificate's key, unless it is in the same file.
        host: With a certificate, the address on which the gateway listens, if not the one that `address` works out.
    """

    url: str = f"http://localhost:{DEFAULT_PORT}/"
    operator: Text = ""
    port: Port | None = None
    certificate: str | None = None
    key: str | None = None
    host: str | None = None

    @property
    def is_local(self) -> bool:
        """Whether only a browser on this machine can open the page."""
        return is_loopback(urlsplit(self.url).hostname or "")

    @property
    def asker(self) -> str:
        """The name that the page gives for who asks."""
        return self.operator or urlsplit(self.url).hostname or ""

    @property
    def address(self) -> tuple[str, int]:
        """The host and port on which the gateway listens. An empty host means every interface.

        Plain HTTP is always on loopback. The port is the URL's, unless a proxy is in between to add the HTTPS.
        """
        parts = urlsplit(self.url)
        if parts.scheme == "https" and not self.certificate:
            return LOOPBACK, self.port or DEFAULT_PORT
        port = self.port or parts.port or (443 if parts.scheme == "https" else 80)
        if self.certificate and self.host is not None:
            return self.host, port
        if self.is_local:
            return LOOPBACK if parts.hostname == "localhost" else str(parts.hostname), port
        return "" if self.certificate else LOOPBACK, port

    def check(self) -> None:
        """Raise an error if the settings do not go together, or if the certificate cannot be used."""
        if self.key and not self.certificate:
            raise FedwattError("--page-key needs its certificate; add --page-cert")
        if self.certificate and not self.url.startswith("https:"):
            raise FedwattError("--page-cert needs the address that it certifies; add --page-url https://HOST")
        self.load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))

    def load_certificate(self, tls: ssl.SSLContext) -> None:
        """Make `tls` present the certificate, if there is one."""
        if not self.certificate:
            return
        try:
            tls.load_cert_chain(self.certificate, self.key, password="")  # with none given, OpenSSL would prompt
        except OSError as error:
            cause = "not a certificate and its key" if isinstance(error, ssl.SSLError) else error.strerror
            raise FedwattError(
                f"{' and '.join(map(str, self.certificate_files))}: {cause}; "
                "give --page-cert a certificate and --page-key its key, in PEM and with no passphrase"
            ) from None

    @property
    def certificate_files(self) -> list[Path]:
        return [Path(path) for path in (self.certificate, self.key) if path]
