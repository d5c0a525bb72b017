"""The contents of `fleet.json`: where the broker is, and which devices may connect."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated

from fedwatt_wire.broker import Broker
from fedwatt_wire.enrollment.messages import RENEWAL_PREFIX, Base64
from fedwatt_wire.messages import Name
from fedwatt_wire.schema import Count, Rule, between, matching, omit_if_default

# The version of the file's layout. Format 2 adds codes and renewed certificates. A fleet stays of format 1 until its
# first code, so that until then older releases can still manage it.
FLEET_FORMAT = 2
LOOPBACK = "127.0.0.1"

# An IPv6 address or, after the "|", labels with dots between them, which covers host names and IPv4 addresses.
HOST = matching(
    r"[0-9a-f:]*:[0-9a-f:.]*|(?=.{1,253}$)[a-z0-9_]([a-z0-9_-]{0,62})(\.[a-z0-9_][a-z0-9_-]{0,62})*",
    "a host name or an IP address, with no scheme or port",
)
Port = Annotated[int, between(1, 65535)]


def new_user(name: str) -> str:
    """Return the common name for a new enrolment of the device `name`. A common name has at most 64 characters."""
    return f"{name[:47]}-{secrets.token_hex(8)}"


@dataclass(frozen=True)
class IssuedCode:
    """What the server keeps of an enrolment code. The code cannot be made from this.

    It is used once a member names it in its `code`. A code that is withdrawn is deleted.
    """

    user: str  # the common name of the code certificate
    public_key: Base64  # of the code certificate, as a compressed point
    name: Name  # the device that it admits
    expires_unix_s: Count


@dataclass(frozen=True)
class Member:
    """An enrolled device.

    `user` is the name in its certificate, which Mosquitto's access rules go by. It is new at each enrolment, so a
    revoked certificate gets no access when the device's `name` is enrolled again.
    """

    name: Name
    user: Name
    serial: Annotated[str, matching("[0-9a-f]+", "hex digits")]  # the certificate's serial number
    is_revoked: bool = False
    # Only for a device that was enrolled by a code: that code's `user`, and the latest certificate with its expiry.
    code: str | None = None
    certificate: Base64 = ""
    expires_unix_s: Count | None = None

    @property
    def renewal_user(self) -> str:
        """The name in the renewal certificate. It has the random part of `user`."""
        return RENEWAL_PREFIX + self.user[-16:]

    @property
    def users(self) -> tuple[str, ...]:
        """The names in all of this member's certificates, the code's included."""
        return (self.user, self.renewal_user, self.code) if self.code else (self.user,)


omit_if_default(Member, "code", "certificate", "expires_unix_s")


@dataclass(frozen=True)
class Register:
    """A fleet's name, its broker's addresses, and every enrolment so far, the revoked ones included."""

    name: Name
    hosts: Annotated[tuple[Annotated[str, HOST], ...], Rule("one host or more", len)]
    port: Port
    wss_port: Port | None  # for MQTT over WebSockets, if the fleet offers that
    members: tuple[Member, ...] = ()
    format: int = 1
    codes: tuple[IssuedCode, ...] = ()

    @property
    def enrolled(self) -> dict[str, Member]:
        """The members that are not revoked, by device name."""
        return {member.name: member for member in self.members if not member.is_revoked}

    @property
    def revoked(self) -> set[str]:
        """The names of the devices that were revoked and not enrolled again."""
        return {member.name for member in self.members} - self.enrolled.keys()

    @property
    def unused_codes(self) -> dict[str, IssuedCode]:
        """The codes that no device has used, expired or not, by device name."""
        used = {member.code for member in self.members}
        return {code.name: code for code in self.codes if code.user not in used}

    def without_unused_codes(self, names: Collection[str]) -> "Register":
        """Return the register with the unused codes for these devices withdrawn."""
        withdrawn = {code for name, code in self.unused_codes.items() if name in names}
        return replace(self, codes=tuple(code for code in self.codes if code not in withdrawn))

    def url(self, over_websockets: bool = False, host: str | None = None) -> str:
        """Return the broker's URL, by default at the first host."""
        scheme, port = ("wss", self.wss_port) if over_websockets and self.wss_port else ("mqtts", self.port)
        return str(Broker(scheme, host or self.hosts[0], port))


omit_if_default(Register, "codes")
