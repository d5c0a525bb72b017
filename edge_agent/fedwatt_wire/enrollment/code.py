"""An enrolment code: the text that `fedwatt enroll --code` prints, and the TLS credentials that it stands for.

Two whole certificates would make a code of over 1,000 characters. So it holds only the parts of them that vary, and the
device builds the certificates again. docs/protocol.md gives the layout.
"""

import base64
import hashlib
import math
import re
import secrets
import ssl
import struct
import zlib
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature, encode_dss_signature
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedwatt_wire.broker import Broker
from fedwatt_wire.client_tls import client_tls
from fedwatt_wire.enrollment.messages import CODE_PREFIX
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.topics import check_name

CODE_FORMAT = 1
CURVE, ECDSA = ec.SECP256R1(), ec.ECDSA(hashes.SHA256())
SECRET_BYTES = 16
# A code certificate outlasts its code by this long. Until then, a device that missed the answer can ask again, and one
# that comes too late is told so.
GRACE_S = 30 * 86400
MAX_TEXT_CHARS = 10_000

# The secret, the expiry, the authority's public key, and the two halves of its signature. Then come four lines of text.
_FIXED = struct.Struct(f">{SECRET_BYTES}sI33s32s32s")
_LENGTH, _CHECKSUM = struct.Struct(">H"), struct.Struct(">I")  # before and after those, to tell a whole code
_PREFIX = re.compile(r"fedwatt([0-9]{1,3})[-\u2010-\u2015]")  # a word processor may turn the hyphen into a dash
_MIN_LETTERS = 100  # fewer than any code has, and more than a device's name, which may look like a prefix
_COPY_IT = "copy all of it from `fedwatt enroll NAME --code`"
_VALID_FROM, _VALID_UNTIL = (datetime(year, 1, 1, tzinfo=timezone.utc) for year in (2000, 2200))
_SEQUENCE, _BIT_STRING, _ECDSA_WITH_SHA256 = 0x30, 0x03, bytes.fromhex("300a06082a8648ce3d040302")  # in DER


class IncompleteCodeError(FedwattError):
    """The text is too short to be a code, so more of it may follow."""


def compressed(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def x509_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _der(tag: int, content: bytes) -> bytes:
    """Return one element in DER: its tag, its length and its content."""
    if len(content) < 0x80:
        return bytes([tag, len(content)]) + content
    length = len(content).to_bytes(2, "big").lstrip(b"\0")
    return bytes([tag, 0x80 + len(length)]) + length + content


def _letters_in(pasted: str) -> str:
    """Return the letters and digits that follow the prefix of the one code in a text."""
    _, *pieces = _PREFIX.split(re.sub(r"\s", "", pasted[:MAX_TEXT_CHARS]).lower())
    candidates = [re.sub("[^a-z0-9]", "", piece) for piece in pieces[1::2]]
    if not candidates:
        raise IncompleteCodeError(f"that is not an enrolment code, which starts with fedwatt{CODE_FORMAT}-; {_COPY_IT}")
    if len([each for each in candidates if len(each) >= _MIN_LETTERS]) > 1:
        raise FedwattError("that is more than one code; give only this device's")
    version, letters = max(zip(pieces[::2], candidates, strict=True), key=lambda found: len(found[1]))
    if int(version) > CODE_FORMAT:
        raise FedwattError(f"the code's format is newer than {CODE_FORMAT}; upgrade fedwatt")
    return letters


def _from_base32(letters: str) -> bytes:
    return base64.b32decode(letters + "=" * (-len(letters) % 8), casefold=True)


def _fields_in(letters: str) -> bytes:
    """Return what lies between a code's length and its checksum. Raise ValueError if a letter is wrong."""
    [size_bytes] = _LENGTH.unpack_from(_from_base32(letters[:8].ljust(8, "a")))
    needed = max(math.ceil(size_bytes * 8 / 5), _MIN_LETTERS)
    if len(letters) < needed:
        raise IncompleteCodeError(f"that is not a whole enrolment code, as some characters are missing; {_COPY_IT}")
    data = _from_base32(letters[:needed])
    if data[-_CHECKSUM.size :] != _CHECKSUM.pack(zlib.crc32(data[: -_CHECKSUM.size])):
        raise ValueError("wrong checksum")
    return data[_LENGTH.size : -_CHECKSUM.size]


@dataclass(frozen=True)
class Code:
    """Lets one device, `name`, enrol at the `broker` of a `fleet`. `signature` is the code certificate's, as (r, s)."""

    name: str
    fleet: str
    broker: str
    expires_unix_s: int
    authority_name: str
    authority_key: bytes  # a compressed point
    secret: bytes = field(repr=False)
    signature: tuple[int, int]

    @classmethod
    def create(
        cls,
        name: str,
        fleet: str,
        broker: str,
        expires_unix_s: int,
        authority: x509.Certificate,
        authority_key: ec.EllipticCurvePrivateKey,
    ) -> "Code":
        """Make a code with a new secret."""
        [attribute] = authority.subject
        pinned = str(attribute.value), compressed(authority_key.public_key())
        code = cls(name, fleet, broker, expires_unix_s, *pinned, secrets.token_bytes(SECRET_BYTES), (0, 0))
        return replace(code, signature=decode_dss_signature(authority_key.sign(code._to_be_signed(), ECDSA)))

    @classmethod
    def parse(cls, pasted: str) -> "Code":
        """Read a code. Letter case, white space, punctuation and the words around it do not matter."""
        try:
            body = _fields_in(_letters_in(pasted))
            secret, expires_unix_s, authority_key, r, s = _FIXED.unpack_from(body)
            name, fleet, broker, authority_name = body[_FIXED.size :].decode("ascii").split("\n")
            ec.EllipticCurvePublicKey.from_encoded_point(CURVE, authority_key)
            x509_name(authority_name)
        except (ValueError, struct.error):
            raise FedwattError(f"the enrolment code has a wrong or missing character; {_COPY_IT}") from None
        check_name("the code's device name", name)  # it becomes the name of a file
        signature = int.from_bytes(r, "big"), int.from_bytes(s, "big")
        return cls(name, fleet, broker, expires_unix_s, authority_name, authority_key, secret, signature)

    def text(self) -> str:
        """Return the code as one word, which no shell alters."""
        r, s = (half.to_bytes(32, "big") for half in self.signature)
        lines = "\n".join([self.name, self.fleet, self.broker, self.authority_name])
        body = _FIXED.pack(self.secret, self.expires_unix_s, self.authority_key, r, s) + lines.encode("ascii")
        data = _LENGTH.pack(_LENGTH.size + len(body) + _CHECKSUM.size) + body
        letters = base64.b32encode(data + _CHECKSUM.pack(zlib.crc32(data))).decode()
        return f"fedwatt{CODE_FORMAT}-{letters.rstrip('=').lower()}"

    @property
    def key(self) -> ec.EllipticCurvePrivateKey:
        """The key of the code certificate. The server keeps only its public half, from which no code can be made."""
        # A number of 31 bytes is below the curve's order.
        number = HKDF(hashes.SHA256(), 31, salt=None, info=b"fedwatt code").derive(self.secret)
        return ec.derive_private_key(1 + int.from_bytes(number, "big"), CURVE)

    @property
    def user(self) -> str:
        """The code certificate's common name."""
        return CODE_PREFIX + hashlib.sha256(compressed(self.key.public_key())).hexdigest()[:16]

    def route(self, url: str | None = None) -> Broker:
        """Return the broker with the code's credentials. `url` replaces the address in the code."""
        signature = _der(_BIT_STRING, b"\0" + encode_dss_signature(*self.signature))
        certificate = _der(_SEQUENCE, self._to_be_signed() + _ECDSA_WITH_SHA256 + signature)
        tls = client_tls(self._trust_anchor())
        tls.present(ssl.DER_cert_to_PEM_cert(certificate).encode() + key_pem(self.key))
        return replace(Broker.parse(url or self.broker, tls=tls), is_enrolled=True)

    def _to_be_signed(self) -> bytes:
        """Return the part of the code certificate that the authority signs. DER makes it the same on every machine."""
        serial = 2**64 + int(self.user.removeprefix(CODE_PREFIX), 16)
        until = datetime.fromtimestamp(self.expires_unix_s + GRACE_S, timezone.utc)
        issuer, subject = x509_name(self.authority_name), x509_name(self.user)
        builder = x509.CertificateBuilder(issuer, subject, self.key.public_key(), serial)
        builder = builder.not_valid_before(_VALID_FROM).not_valid_after(until)
        builder = builder.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False)
        # The library gives these bytes only for a signed certificate. That signature is not used.
        return builder.sign(self.key, hashes.SHA256()).tbs_certificate_bytes

    def _trust_anchor(self) -> bytes:
        """Return the authority's name and public key in the form of a certificate, as OpenSSL wants them.

        A trust anchor's own signature is not checked, so any key may make it.
        """
        name, key = (
            x509_name(self.authority_name),
            ec.EllipticCurvePublicKey.from_encoded_point(CURVE, self.authority_key),
        )
        builder = (
            x509.CertificateBuilder(name, name, key, 1).not_valid_before(_VALID_FROM).not_valid_after(_VALID_UNTIL)
        )
        builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        signs_certificates = x509.KeyUsage(False, False, False, False, False, True, False, False, False)
        builder = builder.add_extension(signs_certificates, critical=True)
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(Encoding.DER)
