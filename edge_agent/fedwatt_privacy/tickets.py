"""Seals the seeds of an update's masks for the keepers, and opens them again.

A seal is HPKE (RFC 9180) with X25519, HKDF-SHA256 and AES-256-GCM. It opens only under the same `Binding`, so the
coordinator cannot pass a ticket off as another device's, or move it to another run, version or set of terms.
"""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import InvalidSignature, InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, hpke, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.x509.oid import NameOID

from fedwatt_privacy.fixed_point import word_count
from fedwatt_privacy.masks import SEED_BYTES
from fedwatt_wire import FedwattError
from fedwatt_wire.keepers import Request
from fedwatt_wire.manifest import Manifest
from fedwatt_wire.messages import Assign
from fedwatt_wire.privacy import Terms, Ticket, keeper_key
from fedwatt_wire.schema import to_json

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_LABEL = b"fedwatt ticket 1\n"  # keeps these seals and signatures apart from any other use of the same keys
_ECDSA = ec.ECDSA(hashes.SHA256())


class TicketError(FedwattError):
    """A keeper cannot use a ticket."""


@dataclass(frozen=True)
class Binding:
    """What a ticket is good for. `manifest` and `weights` are the hashes of what the device trained, at `version`."""

    fleet: str
    run: str
    manifest: str
    terms: Terms
    words: int
    device: str
    session: str
    version: int
    weights: str

    @classmethod
    def of_session(cls, fleet: str, device: str, assign: Assign, shared: Manifest) -> "Binding":
        """Return the binding of a device's session. `shared` describes the tensors that it sends."""
        assert assign.privacy
        return cls(
            fleet=fleet,
            run=assign.run,
            manifest=assign.manifest.sha256,
            terms=assign.privacy,
            words=word_count(shared, assign.privacy),
            device=device,
            session=assign.session,
            version=assign.version,
            weights=assign.weights.sha256,
        )

    @classmethod
    def of_request(
        cls, fleet: str, request: Request, device: str, session: str, version: int, weights: str
    ) -> "Binding":
        """Return the binding that a session's ticket must have to count in a request."""
        return cls(
            fleet, request.run, request.manifest, request.terms, request.words, device, session, version, weights
        )

    def digest(self) -> bytes:
        return _LABEL + hashlib.sha256(to_json(self).encode()).digest()


@dataclass(frozen=True)
class Signer:
    """An enrolled device's certificate and key."""

    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def parse(cls, identity: bytes) -> "Signer":
        """Read the contents of an identity file."""
        key = serialization.load_pem_private_key(identity, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return cls(x509.load_pem_x509_certificate(identity), key)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _signed_bytes(digest: bytes, seals: Sequence[str]) -> bytes:
    return digest + " ".join(seals).encode()


def issue(binding: Binding, seeds: Sequence[bytes], signer: Signer | None) -> Ticket:
    """Return the ticket for an update that was masked with these `seeds`, one for each keeper."""
    assert binding.terms.masking
    keys = (X25519PublicKey.from_public_bytes(keeper_key(address)) for address in binding.terms.masking.keepers)
    digest = binding.digest()
    seals = tuple(_text(_SUITE.encrypt(seed, key, info=digest)) for seed, key in zip(seeds, keys, strict=True))
    if signer is None:
        return Ticket(seals)
    certificate = signer.certificate.public_bytes(serialization.Encoding.DER)
    return Ticket(seals, _text(certificate), _text(signer.key.sign(_signed_bytes(digest, seals), _ECDSA)))


def open_seal(ticket: Ticket, binding: Binding, position: int, key: X25519PrivateKey) -> bytes:
    """Return the seed for the keeper that has this `position` in the terms, or raise `TicketError`."""
    try:
        seed = _SUITE.decrypt(base64.b64decode(ticket.seals[position]), key, info=binding.digest())
    except (IndexError, ValueError, InvalidTag):
        seed = b""
    if len(seed) != SEED_BYTES:
        raise TicketError("its ticket does not open")
    return seed


def signer_of(ticket: Ticket, binding: Binding, authority: x509.Certificate) -> str:
    """Return the name in the certificate that signed a ticket. Raise `TicketError` unless it is the bound device's.

    Dates and revocation are left to the broker, which has already let the device in.
    """
    try:
        certificate = x509.load_der_x509_certificate(base64.b64decode(ticket.certificate))
        certificate.verify_directly_issued_by(authority)
        key, (name,) = certificate.public_key(), certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise InvalidSignature
        key.verify(base64.b64decode(ticket.signature), _signed_bytes(binding.digest(), ticket.seals), _ECDSA)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.InvalidVersion):
        raise TicketError("its ticket is not signed by an enrolled device") from None
    # A certificate's name is the first 47 characters of its device's name, a hyphen and a random suffix.
    if str(name.value).rpartition("-")[0] != binding.device[:47]:
        raise TicketError("its ticket is signed by another device")
    return str(name.value)
