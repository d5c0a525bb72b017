"""The fleet's certificate authority, which issues and revokes the certificates for mutual TLS."""

import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedwatt_wire.broker import Broker
from fedwatt_wire.client_tls import client_tls
from fedwatt_wire.enrollment.code import key_pem, x509_name
from fedwatt_wire.enrollment.messages import to_base64

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey
PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER
# A verifier must refuse a certificate if it does not understand one of these.
CRITICAL_EXTENSIONS = (x509.BasicConstraints, x509.KeyUsage, x509.NameConstraints)
LIFETIME = timedelta(days=20 * 365)  # of every certificate that nothing renews
CLOCK_SLACK = timedelta(days=2)  # certificates are backdated, for devices whose clocks are behind


def _address(host: str) -> x509.GeneralName:
    """Return a host as a certificate names it: as an IP address if it is one, and otherwise as a DNS name."""
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _sign(
    subject: x509.Name,
    public: PublicKey,
    issuer_name: x509.Name,
    signing_key: PrivateKey,
    extensions: Iterable[x509.ExtensionType] = (),
    lifetime: timedelta = LIFETIME,
) -> x509.Certificate:
    """Make a certificate for the key `public`. If its subject is also its issuer, it is an authority's."""
    now, is_authority = datetime.now(timezone.utc), subject == issuer_name
    builder = x509.CertificateBuilder(issuer_name, subject, public, x509.random_serial_number())
    builder = builder.not_valid_before(now - CLOCK_SLACK).not_valid_after(now + lifetime)
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    # The first flag is digital_signature, which every key has. The sixth and seventh are key_cert_sign and crl_sign:
    # only the authority may sign certificates and revocation lists. The other flags are for encryption, key agreement
    # and non-repudiation, which are not needed.
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, is_authority, False, False)
    for extension in constraints, usage, x509.SubjectKeyIdentifier.from_public_key(public), *extensions:
        builder = builder.add_extension(extension, critical=isinstance(extension, CRITICAL_EXTENSIONS))
    return builder.sign(signing_key, hashes.SHA256())


def encoded(certificate: x509.Certificate) -> str:
    """Return a certificate as JSON holds it: as DER in Base64."""
    return to_base64(certificate.public_bytes(DER))


@dataclass(frozen=True)
class Credential:
    """A certificate and its private key."""

    certificate: x509.Certificate
    key: PrivateKey

    def pem(self) -> bytes:
        """Return the certificate and the unencrypted key, as one PEM file."""
        return self.certificate.public_bytes(PEM) + key_pem(self.key)


class Authority(Credential):
    """A self-signed credential that signs the others."""

    @classmethod
    def create(cls, name: str) -> "Authority":
        """Make an authority with a new key."""
        key = ec.generate_private_key(ec.SECP256R1())
        return cls(_sign(x509_name(name), key.public_key(), x509_name(name), key), key)

    @classmethod
    def parse(cls, pem: bytes) -> "Authority":
        """Read an authority from the bytes that `Credential.pem` returned. Raise ValueError if they are damaged."""
        key = serialization.load_pem_private_key(pem, None)
        if not isinstance(key, PrivateKey):
            raise ValueError("not an elliptic-curve key")
        return cls(x509.load_pem_x509_certificate(pem), key)

    def issue(self, common_name: str, hosts: Sequence[str] = ()) -> Credential:
        """Make a key, and issue a server's credential for `hosts`, or a client's if there are no hosts."""
        key = ec.generate_private_key(ec.SECP256R1())
        return Credential(self.certify(x509_name(common_name), key.public_key(), hosts), key)

    def certify(
        self, subject: x509.Name, key: PublicKey, hosts: Sequence[str] = (), lifetime: timedelta = LIFETIME
    ) -> x509.Certificate:
        """Return a server's certificate for `hosts`, or a client's if there are no hosts.

        Each is valid only for its own role, so that a device cannot pose as the broker.
        """
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        addresses = [x509.SubjectAlternativeName(map(_address, hosts))] if hosts else []
        extensions = [x509.ExtendedKeyUsage([purpose]), issuer_id, *addresses]
        return _sign(subject, key, self.certificate.subject, self.key, extensions, lifetime)

    def log_in(self, subject: x509.Name, url: str) -> Broker:
        """Return the broker at `url` with new credentials for `subject`, for the server's own connections."""
        key, tls = ec.generate_private_key(ec.SECP256R1()), client_tls(self.certificate.public_bytes(DER))
        tls.present(Credential(self.certify(subject, key.public_key(), lifetime=CLOCK_SLACK), key).pem())
        return Broker.parse(url, tls=tls)

    def certificate_excluding(self, common_names: Iterable[str]) -> x509.Certificate:
        """Return a copy of the authority's certificate under which the clients with these names do not verify.

        OpenSSL enforces a trust anchor's name constraints, so this revokes them even where no revocation list is read,
        and whatever the serial numbers of their renewed certificates.
        """
        excluded = [x509.DirectoryName(x509_name(common_name)) for common_name in common_names]
        if not excluded:
            return self.certificate
        constraints = x509.NameConstraints(permitted_subtrees=None, excluded_subtrees=excluded)
        name = self.certificate.subject
        return _sign(name, self.key.public_key(), name, self.key, [constraints])

    def revocation_list(self, serials: Iterable[int]) -> bytes:
        """Return a list, in PEM, that revokes the certificates with these serial numbers.

        The list is valid for as long as the authority, because Mosquitto refuses every client once its list expires.
        """
        since, until = self.certificate.not_valid_before_utc, self.certificate.not_valid_after_utc
        revoked = [x509.RevokedCertificateBuilder(serial, since).build() for serial in serials]
        builder = x509.CertificateRevocationListBuilder(self.certificate.subject, since, until, [], revoked)
        return builder.sign(self.key, hashes.SHA256()).public_bytes(PEM)
