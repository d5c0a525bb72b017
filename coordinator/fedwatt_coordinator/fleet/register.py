"""The contents of `fleet.json`: where the broker is, and which devices may connect."""

import secrets
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Annotated

from fedwatt_coordinator.fleet.page import HOST, Page, Port
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.enrollment.messages import RENEWAL_PREFIX, Base64
from fedwatt_wire.messages import DEFAULT_DATASET, Name
from fedwatt_wire.schema import Count, PositiveCount, Rule, Sha256, matching, omit_if_default

# The versions of the file's layout. Format 2 adds codes and renewed certificates, format 3 the page, links and
# browsers, and format 4 aggregators and a link's dataset and tags. A fleet keeps its format until it needs a later one,
# so that until then older releases can still manage it.
FLEET_FORMAT = 4  # the latest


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
    is_aggregator: bool = False


omit_if_default(IssuedCode, "is_aggregator")


@dataclass(frozen=True)
class IssuedLink:
    """What the server keeps of a link for browsers. It is never deleted, so that a late visitor learns its fate."""

    sha256: Sha256  # of its code
    name: Name  # the device that it admits, or the start of their names
    expires_unix_s: Count
    devices: PositiveCount | None = None  # how many an invitation admits, or None for a one-time link
    is_revoked: bool = False
    dataset: Name = DEFAULT_DATASET  # by which tasks pick its browsers, as by its `tags`
    tags: tuple[Name, ...] = ()

    @property
    def places(self) -> int:
        return self.devices or 1


omit_if_default(IssuedLink, "dataset", "tags")


@dataclass(frozen=True)
class Member:
    """An enrolled device or aggregator.

    `user` is the name in its certificate, which Mosquitto's access rules go by. It is new at each enrolment, so a
    revoked certificate gets no access when the device's `name` is enrolled again. A browser has no certificate of its
    own: it logs in to the gateway as `user`, with a password.
    """

    name: Name
    user: Name
    serial: Annotated[str, matching("[0-9a-f]+", "hex digits")]  # the certificate's serial number, or 0
    is_revoked: bool = False
    # Only for a device that was enrolled by a code: that code's `user`, and the latest certificate with its expiry.
    code: str | None = None
    certificate: Base64 = ""
    expires_unix_s: Count | None = None
    # Only for a browser: the `sha256` of the link that admitted it, and the hash of its password.
    link: Sha256 | None = None
    password_sha256: Sha256 | None = None
    is_aggregator: bool = False

    @property
    def renewal_user(self) -> str:
        """The name in the renewal certificate. It has the random part of `user`."""
        return RENEWAL_PREFIX + self.user[-16:]

    @property
    def users(self) -> tuple[str, ...]:
        """The names in all of this member's certificates, the code's included."""
        return (self.user, self.renewal_user, self.code) if self.code else (self.user,)


omit_if_default(Member, "code", "certificate", "expires_unix_s", "link", "password_sha256", "is_aggregator")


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
    page: Page | None = None
    links: tuple[IssuedLink, ...] = ()

    @property
    def enrolled(self) -> dict[str, Member]:
        """The members that are not revoked, by device name."""
        return {member.name: member for member in self.members if not member.is_revoked}

    @property
    def devices(self) -> dict[str, Member]:
        """The enrolled members that are not aggregators."""
        return {name: member for name, member in self.enrolled.items() if not member.is_aggregator}

    @property
    def aggregators(self) -> dict[str, Member]:
        return {name: member for name, member in self.enrolled.items() if member.is_aggregator}

    @property
    def browsers(self) -> set[str]:
        """The names of the enrolled devices that joined by a link."""
        return {name for name, member in self.enrolled.items() if member.link}

    @property
    def revoked(self) -> set[str]:
        """The names of the devices that were revoked and not enrolled again."""
        return {member.name for member in self.members} - self.enrolled.keys()

    @property
    def revoked_certificate_holders(self) -> list[Member]:
        """The revoked members whose certificates the broker must refuse.

        Browsers are not among them. Their certificates never leave the gateway, which refuses them itself.
        """
        return [member for member in self.members if member.is_revoked and not member.link]

    @property
    def unused_codes(self) -> dict[str, IssuedCode]:
        """The codes that no device has used, expired or not, by device name."""
        used = {member.code for member in self.members}
        return {code.name: code for code in self.codes if code.user not in used}

    @property
    def joined_by_link(self) -> Counter[str]:
        """How many browsers each link has admitted, by its `sha256`. One that has left or was revoked still counts."""
        return Counter(member.link for member in self.members if member.link)

    @property
    def unused_links(self) -> dict[str, IssuedLink]:
        """The one-time links that are neither used nor revoked, expired or not, by device name."""
        joined = self.joined_by_link
        return {link.name: link for link in self.links if not (link.devices or link.is_revoked or joined[link.sha256])}

    @property
    def invitations(self) -> dict[str, IssuedLink]:
        """The latest invitation of each name that is not revoked, even if it is full or has expired."""
        return {link.name: link for link in self.links if link.devices and not link.is_revoked}

    def withdrawing(self, names: Collection[str]) -> "Register":
        """Return the register with the unused codes and one-time links for these devices withdrawn."""
        old_codes = {code for name, code in self.unused_codes.items() if name in names}
        old_links = {link for name, link in self.unused_links.items() if name in names}
        links = (replace(link, is_revoked=True) if link in old_links else link for link in self.links)
        return replace(self, codes=tuple(code for code in self.codes if code not in old_codes), links=tuple(links))

    def revoking(self, users: Collection[str]) -> "Register":
        """Return the register with the members that have these `user` names revoked."""
        members = (replace(member, is_revoked=True) if member.user in users else member for member in self.members)
        return replace(self, members=tuple(members))

    def in_needed_format(self) -> "Register":
        """Return the register with its format raised so far that a release which would misread it refuses it."""
        has_aggregators = any(each.is_aggregator for each in self.members + self.codes)
        has_link_data = any(link.dataset != DEFAULT_DATASET or link.tags for link in self.links)
        is_needed = {2: bool(self.codes), 3: bool(self.page), 4: has_aggregators or has_link_data}
        return replace(self, format=max([self.format, *(number for number in is_needed if is_needed[number])]))

    def with_page(self, page: Page | None) -> "Register":
        """Return the register with these settings for its page, or with no page."""
        if page and page.address[1] in (self.port, self.wss_port):
            raise FedwattError(f"the broker has port {page.address[1]}; choose another with `fedwatt init --page-port`")
        return replace(self, page=page)

    def url(self, over_websockets: bool = False, host: str | None = None) -> str:
        """Return the broker's URL, by default at the first host."""
        scheme, port = ("wss", self.wss_port) if over_websockets and self.wss_port else ("mqtts", self.port)
        return str(Broker(scheme, host or self.hosts[0], port))


omit_if_default(Register, "codes", "page", "links")
