"""Decides on a request to enrol or to renew, and signs the certificates. It does no I/O.

Each function returns the register as it must be saved before the answer is sent. The same request then gets the same
certificate again, so a lost answer or a crash loses nothing.
"""

import base64
import time
from dataclasses import replace
from datetime import timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm

from fedwatt_coordinator.fleet.authority import Authority, PublicKey, encoded
from fedwatt_coordinator.fleet.register import IssuedCode, Member, Register, new_user
from fedwatt_wire.enrollment.code import CURVE, ECDSA, x509_name
from fedwatt_wire.enrollment.messages import Answer, Enroll, Grant, Renewal
from fedwatt_wire.identity import date_of

RENEWED_LIFETIME = timedelta(days=365)
RENEW_WITH_SHARE_LEFT = 1 / 3


def enroll(register: Register, authority: Authority, user: str, request: Enroll) -> tuple[Register, Answer]:
    """Answer a signing request from the client whose code certificate names `user`."""
    code = next((each for each in register.codes if each.user == user), None)
    if code is None:
        cause = "this code was withdrawn, or replaced by a newer one"
        return register, Answer(refusal=f"{cause}; get a new one from `fedwatt enroll NAME --code`")
    key, fix = _requested_key(request, code), f"get a new one from `fedwatt enroll {code.name} --code`"
    if key is None:
        return register, Answer(refusal="the signing request is not for a P-256 key, or not signed with this code")
    member = next((each for each in register.members if each.code == user), None)
    if member is None:
        if time.time() >= code.expires_unix_s:
            return register, Answer(refusal=f"this code expired on {date_of(code.expires_unix_s)}; {fix}")
        member = Member(code.name, new_user(code.name), "0", code=user, is_aggregator=code.is_aggregator)
        member = _with_new_certificate(member, key, authority)
        register = replace(register, members=(*register.members, member))
    elif member.is_revoked:
        return register, Answer(refusal=f"this code was used already, and that enrolment is revoked; {fix}")
    elif _certificate_of(member).public_key() != key:
        fix = f"if that was not you, run `fedwatt revoke {code.name}` on the server, and get a new code"
        return register, Answer(refusal=f"this code was used already; {fix}")
    return register, _grant(member, authority)


def renew(register: Register, authority: Authority, user: str) -> tuple[Register, Answer]:
    """Answer the client whose renewal certificate names `user`, with a new certificate if one is due.

    TLS has shown that the client has the member's key. The certificate is for that key alone, so nobody else could use
    it anyway.
    """
    member = next((each for each in register.members if each.code and each.renewal_user == user), None)
    if member is None or member.is_revoked:
        cause = "this identity is revoked" if member else "the fleet has no record of this identity"
        return register, Answer(refusal=f"{cause}; get a new code from `fedwatt enroll NAME --code`")
    certificate = _certificate_of(member)
    # A certificate is not valid yet if the server's clock was ahead when it was issued.
    if certificate.not_valid_before_utc.timestamp() <= time.time() < _due_unix_s(certificate):
        return register, _grant(member, authority)
    renewed = _with_new_certificate(member, _key_of(certificate), authority)
    members = tuple(renewed if each is member else each for each in register.members)
    return replace(register, members=members), _grant(renewed, authority)


def _requested_key(request: Enroll, code: IssuedCode) -> PublicKey | None:
    """Return the key in a signing request that both that key and the code's have signed. Nothing else in it is used."""
    der = base64.b64decode(request.signing_request)
    try:
        code_key = PublicKey.from_encoded_point(CURVE, base64.b64decode(code.public_key))
        code_key.verify(base64.b64decode(request.proof), der, ECDSA)
        signing_request = x509.load_der_x509_csr(der)
        key = signing_request.public_key()
        if isinstance(key, PublicKey) and key.curve.name == CURVE.name and signing_request.is_signature_valid:
            return key
    except (ValueError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        pass
    return None


def _certificate_of(member: Member) -> x509.Certificate:
    return x509.load_der_x509_certificate(base64.b64decode(member.certificate))


def _key_of(certificate: x509.Certificate) -> PublicKey:
    key = certificate.public_key()
    assert isinstance(key, PublicKey)
    return key


def _expires_unix_s(certificate: x509.Certificate) -> int:
    return int(certificate.not_valid_after_utc.timestamp())


def _due_unix_s(certificate: x509.Certificate) -> int:
    return _expires_unix_s(certificate) - round(RENEW_WITH_SHARE_LEFT * RENEWED_LIFETIME.total_seconds())


def _with_new_certificate(member: Member, key: PublicKey, authority: Authority) -> Member:
    certificate = authority.certify(x509_name(member.user), key, lifetime=RENEWED_LIFETIME)
    serial, expires_unix_s = f"{certificate.serial_number:x}", _expires_unix_s(certificate)
    return replace(member, serial=serial, certificate=encoded(certificate), expires_unix_s=expires_unix_s)


def _grant(member: Member, authority: Authority) -> Answer:
    """Return the member's latest certificate, and a renewal certificate, which is revoked by name and so not kept."""
    certificate, user = _certificate_of(member), member.renewal_user
    for_renewal = encoded(authority.certify(x509_name(user), _key_of(certificate)))
    renewal = Renewal(user, for_renewal, _due_unix_s(certificate), _expires_unix_s(certificate))
    return Answer(Grant(member.certificate, encoded(authority.certificate), renewal))
