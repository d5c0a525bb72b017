"""Broker URLs."""

import ipaddress
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from fedwatt_wire.errors import FedwattError

DEFAULT_BROKER = "mqtt://127.0.0.1:1883"
_PORTS = {"mqtt": 1883, "mqtts": 8883, "wss": 443}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Broker:
    scheme: str
    host: str
    port: int
    path: str = ""
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, url: str, *, allow_plain: bool = False) -> "Broker":
        # The messages never repeat the URL, which may hold a password.
        usage = "write it as mqtt://HOST:PORT, mqtts://HOST:PORT or wss://HOST:PORT/PATH"
        try:
            parts = urlsplit(url.strip())
            if "@" in parts.path + parts.query + parts.fragment:
                raise FedwattError("the broker URL has '/', '?' or '#' in its password; write them as %2F, %3F and %23")
            port = parts.port
        except ValueError:
            raise FedwattError(f"the broker URL has a bad host or port; {usage}") from None
        if parts.scheme not in _PORTS or not parts.hostname:
            raise FedwattError(f"the broker URL lacks a known scheme or a host; {usage}")
        broker = cls(
            parts.scheme,
            parts.hostname,
            port or _PORTS[parts.scheme],
            parts.path,
            parts.username and unquote(parts.username),
            parts.password and unquote(parts.password),
        )
        if broker.scheme == "mqtt" and not allow_plain and not _is_loopback(broker.host):
            raise FedwattError(
                f"the broker {broker} is not on this machine, and mqtt:// is not encrypted; "
                "use mqtts:// or wss://, or pass --allow-plain on a network that you trust"
            )
        return broker

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"
