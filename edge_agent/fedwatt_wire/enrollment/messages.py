"""The messages between a device and the registrar. Certificates and signatures are DER in Base64."""

import base64
from dataclasses import dataclass
from typing import Annotated

from fedwatt_wire.schema import Count, Text, matching

ENROLL, RENEW, ANSWER = "enroll", "renew", "answer"  # the kinds of message; a `renew` has no fields
# The common names of code certificates and renewal certificates start with these, which no device's name can.
CODE_PREFIX, RENEWAL_PREFIX = "_code.", "_renewal."

Base64 = Annotated[
    str, matching(r"(?:[A-Za-z0-9+/]{4}){0,1000}(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?", "at most 3 kB in Base64")
]


def to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


@dataclass(frozen=True)
class Enroll:
    """Asks for a device's first certificate."""

    signing_request: Base64  # PKCS #10, for a P-256 key
    proof: Base64  # the code's key's signature of the signing request


@dataclass(frozen=True)
class Renewal:
    """What a device keeps in its identity file in order to renew its certificate."""

    user: Annotated[str, matching(r"_renewal\.[0-9a-f]{16}", "a renewal certificate's common name")]
    certificate: Base64  # the renewal certificate
    due_unix_s: Count  # from when the registrar replaces the yearly certificate
    expires_unix_s: Count  # when the yearly certificate expires


@dataclass(frozen=True)
class Grant:
    """A device's current certificates."""

    certificate: Base64
    authority: Base64
    renewal: Renewal


@dataclass(frozen=True)
class Answer:
    """The registrar's answer to either request: a grant, or else the cause of the refusal and its fix.

    `request_sha256` is the hash of the request's payload. Two holders of one code share a topic, and each must take
    only the answer to its own request.
    """

    grant: Grant | None = None
    refusal: Text = ""
    request_sha256: str = ""
