"""Decides who joins by a link, and who may log in as a browser. It does no I/O.

A link holds a random code. A one-time link admits one browser under the link's name, and an invitation admits several,
as NAME-1, NAME-2 and so on. The browser makes up a password and sends it with the code. The same pair is answered again
for ever, so a lost answer loses nothing. Codes and passwords have at least 128 random bits, so a plain hash of each is
safe to store, and is quick enough that wrong guesses cost the server next to nothing.
"""

import base64
import hashlib
import hmac
import itertools
import re
import secrets
from collections import Counter
from dataclasses import replace
from urllib.parse import unquote

from fedwatt_coordinator.fleet.register import IssuedLink, Member, Register, new_user
from fedwatt_wire.identity import date_of

MAX_INVITED_DEVICES = 10_000
MAX_NAME_CHARS = 64
PASSWORD = re.compile(r"[!-~]{22,256}")  # 22 characters of Base64 hold 128 bits
_ASK = "Ask whoever sent it for a new one."


class Refusal(Exception):
    """A browser's request is refused. `reason` is a word for programs, and `message` a sentence for the person."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


def new_code() -> str:
    """Return 128 random bits as letters and digits, which survive messaging apps and any change of case."""
    return base64.b32encode(secrets.token_bytes(16)).decode().rstrip("=").lower()


def sha256_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def code_sha256(typed: str) -> str:
    """Return the hash of a code, whatever its letter case and any spaces or punctuation that pasting has added."""
    return sha256_of(re.sub("[^a-z0-9]", "", unquote(typed).lower()))


class Browsers:
    """A register's links and browsers, indexed so that no request takes longer in a large fleet."""

    def __init__(self, register: Register) -> None:
        self._register = register
        self._links = {link.sha256: link for link in register.links}
        self._names = {each.name for each in register.members} | {each.name for each in register.links}
        self._names.update(code.name for code in register.codes)
        self._by_user: dict[str, Member] = {}
        self._by_secrets: dict[tuple[str | None, str | None], Member] = {}
        self._joined = Counter[str | None]()
        self._admitted: list[Member] = []
        for member in register.members:
            if member.link:
                self._index(member)

    @property
    def register(self) -> Register:
        """The register, with the members that `admit` has added."""
        if not self._admitted:
            return self._register
        return replace(self._register, members=(*self._register.members, *self._admitted))

    def is_enrolled(self, user: str) -> bool:
        return user in self._by_user and not self._by_user[user].is_revoked

    def link_of(self, proven: Member | IssuedLink) -> IssuedLink:
        """Return the link by which a browser has joined, or a link itself."""
        return proven if isinstance(proven, IssuedLink) else self._links[str(proven.link)]

    def log_in(self, user: str, password: str) -> Member:
        """Return the browser with this user name and password, or raise `Refusal`."""
        member = self._by_user.get(user)
        if member is None or not hmac.compare_digest(member.password_sha256 or "", sha256_of(password)):
            raise Refusal("unknown", "This fleet does not know this device. Ask for a new link.")
        return _unless_revoked(member)

    def look_up(self, code: str, password: str | None, now_s: float) -> Member | IssuedLink:
        """Return the browser that joined with this code and password, or else the link if it still admits one.

        Raise `Refusal` if there is neither.
        """
        link = self._links.get(code_sha256(code))
        if link is None:
            raise Refusal("unknown", "This link is not valid. Check that all of it was copied, or ask for a new one.")
        if password and (member := self._by_secrets.get((link.sha256, sha256_of(password)))):
            return _unless_revoked(member)
        if link.is_revoked:
            raise Refusal("revoked", f"This link was revoked. {_ASK}")
        if self._joined[link.sha256] >= link.places:
            if link.devices is None:
                raise Refusal("used", f"This link was used already, and works only once. {_ASK}")
            raise Refusal("full", f"This invitation is full: all its places are taken. {_ASK}")
        if now_s >= link.expires_unix_s:
            raise Refusal("expired", f"This link expired on {date_of(link.expires_unix_s)}. {_ASK}")
        return link

    def admit(self, code: str, password: str, now_s: float) -> Member:
        """Return the member for this code and password, which is added if it is new. Raise `Refusal` otherwise."""
        link = self.look_up(code, password, now_s)
        if isinstance(link, Member):
            return link
        name = link.name if link.devices is None else self._next_name(link)
        member = Member(name, new_user(name), "0", link=link.sha256, password_sha256=sha256_of(password))
        self._index(member)
        self._admitted.append(member)
        return member

    def _next_name(self, invitation: IssuedLink) -> str:
        """Return NAME-N with the next number that no device, code or link has ever had."""
        suffixes = (f"-{number}" for number in itertools.count(self._joined[invitation.sha256] + 1))
        names = (invitation.name[: MAX_NAME_CHARS - len(suffix)] + suffix for suffix in suffixes)
        return next(name for name in names if name not in self._names)

    def _index(self, member: Member) -> None:
        self._names.add(member.name)
        self._by_user[member.user] = self._by_secrets[member.link, member.password_sha256] = member
        self._joined[member.link] += 1


def _unless_revoked(member: Member) -> Member:
    if member.is_revoked:
        raise Refusal("revoked", "This device was revoked, or has left the fleet. Ask for a new link to join again.")
    return member
