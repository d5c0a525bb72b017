"""What `fedwatt enroll` and `fedwatt revoke` do to a register. It does no I/O.

A name has at most one unused code or link: issuing another, or an identity file, withdraws it.
"""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace

from fedwatt_agent.data.names import checked_name, checked_tags
from fedwatt_coordinator.fleet.authority import Authority
from fedwatt_coordinator.fleet.links import MAX_INVITED_DEVICES, code_sha256, new_code
from fedwatt_coordinator.fleet.page import Page
from fedwatt_coordinator.fleet.register import IssuedCode, IssuedLink, Register
from fedwatt_wire import FedwattError
from fedwatt_wire.enrollment.code import GRACE_S, Code, compressed
from fedwatt_wire.enrollment.messages import to_base64
from fedwatt_wire.identity import SUFFIX
from fedwatt_wire.messages import DEFAULT_DATASET
from fedwatt_wire.topics import check_name

DEFAULT_CODE_HOURS, MAX_CODE_HOURS = 24, 90 * 24


def expiry_after(valid_hours: float) -> int:
    """Return the time at which a code or a link expires, if it is issued now."""
    if not 0 < valid_hours <= MAX_CODE_HOURS:
        raise FedwattError(f"--valid-hours must be above 0 and at most {MAX_CODE_HOURS:,}, not {valid_hours:g}")
    return math.ceil(time.time() + 3600 * valid_hours)


def new_names(register: Register, typed: Sequence[str], over_websockets: bool = False) -> list[str]:
    """Return the names of the devices to enrol, without repeats. Raise if any of them cannot be enrolled."""
    if over_websockets and not register.wss_port:
        raise FedwattError("this fleet has no WebSocket port; run `fedwatt init --wss-port 443` first")
    # The shell may have completed a device's name to the name of its identity file.
    names = dict.fromkeys(check_name("the device name", name.removesuffix(SUFFIX)) for name in typed)
    if known := names.keys() & register.enrolled.keys():
        raise FedwattError(f"{min(known)} is enrolled already; for a new identity, `fedwatt revoke` it first")
    # An invitation may be on a poster, so it is never withdrawn in passing.
    joined = register.joined_by_link
    for name, link in register.invitations.items():
        if name in names and joined[link.sha256] < link.places and time.time() < link.expires_unix_s:
            raise FedwattError(f"{name} is an open invitation; choose another name, or `fedwatt revoke` it first")
    return list(names)


def with_codes(
    register: Register,
    authority: Authority,
    typed: Sequence[str],
    over_websockets: bool,
    expires_unix_s: int,
    *,
    as_aggregators: bool = False,
) -> tuple[Register, dict[str, Code]]:
    """Return the register with a one-time code for each device, and the codes by name."""
    where = register.name, register.url(over_websockets)
    codes = {
        name: Code.create(name, *where, expires_unix_s, authority.certificate, authority.key)
        for name in new_names(register, typed, over_websockets)
    }
    register = register.withdrawing(codes)
    # Forget the codes that can no longer log in.
    kept = [code for code in register.codes if code.expires_unix_s + GRACE_S > time.time()]
    for name, code in codes.items():
        public_key = to_base64(compressed(code.key.public_key()))
        kept.append(IssuedCode(code.user, public_key, name, expires_unix_s, as_aggregators))
    return replace(register, codes=tuple(kept)), codes


def with_links(
    register: Register,
    typed: Sequence[str],
    devices: int | None,
    expires_unix_s: int,
    dataset: str = DEFAULT_DATASET,
    tags: Sequence[str] = (),
) -> tuple[Register, dict[str, str]]:
    """Return the register with a link for each name, and the links by name. With `devices`, they are invitations.

    Its browsers have the `dataset` and the `tags`. A fleet that has no page gets one on localhost.
    """
    if devices is not None and not 1 <= devices <= MAX_INVITED_DEVICES:
        raise FedwattError(f"--devices must be from 1 to {MAX_INVITED_DEVICES:,}, not {devices}")
    codes, page = {name: new_code() for name in new_names(register, typed)}, register.page or Page()
    register = register.withdrawing(codes).with_page(page)
    dataset, tags = checked_name("--dataset", dataset), checked_tags(tags)
    issued = (
        IssuedLink(code_sha256(code), name, expires_unix_s, devices, dataset=dataset, tags=tags)
        for name, code in codes.items()
    )
    links = {name: f"{page.url}#{code}" for name, code in codes.items()}
    return replace(register, links=(*register.links, *issued)), links


def with_revoked(register: Register, typed: Collection[str], includes_joined: bool = False) -> Register:
    """Return the register with these devices, codes, links and invitations revoked.

    The browsers that an invitation has admitted stay, unless `includes_joined`.
    """
    names = {name.removesuffix(SUFFIX) for name in typed}
    known = {member.name for member in register.members} | {link.name for link in register.links}
    if unknown := names - known - register.unused_codes.keys():
        raise FedwattError(f"no device {min(unknown)!r} was enrolled; `fedwatt status` lists them")
    hashes = {link.sha256 for link in register.links if link.name in names}
    users = {each.user for each in register.members if each.name in names or (includes_joined and each.link in hashes)}
    links = (replace(link, is_revoked=True) if link.sha256 in hashes else link for link in register.links)
    return replace(register.withdrawing(names).revoking(users), links=tuple(links))
