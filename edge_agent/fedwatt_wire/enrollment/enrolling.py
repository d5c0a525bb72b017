"""The device's side of enrolment by a code: it makes a key, has it certified, and writes the identity file."""

import base64
import ssl
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedwatt_wire.connection import BrokerUnreachableError, CertificateRefusedError
from fedwatt_wire.enrollment.code import CURVE, ECDSA, Code, compressed, key_pem, x509_name
from fedwatt_wire.enrollment.exchange import RefusedError, ask
from fedwatt_wire.enrollment.messages import CODE_PREFIX, ENROLL, Enroll, Grant, to_base64
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.files import write_atomically
from fedwatt_wire.identity import IDENTITY_FORMAT, Header, Identity
from fedwatt_wire.schema import to_json
from fedwatt_wire.topics import Topics


def enroll(code: Code, path: Path, url: str | None = None, *, replaces: bool = False) -> Identity:
    """Use `code` to make the identity file `path`. `url` replaces the broker's address, in the file too.

    An existing file is overwritten only if it is an earlier identity of the same device, or with `replaces`. The key is
    saved beside `path` before it is used, so that calling this again after any failure or crash finishes the job.
    """
    if path.exists() and not replaces and not _is_same_device(path, code):
        raise FedwattError(f"{path}: it exists already; choose another --out, or pass --replace")
    broker, topics = code.route(url), Topics(code.fleet)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    key_file = path.with_name(f".{code.user.removeprefix(CODE_PREFIX)}.fedwatt-key")
    key = _saved_key(key_file)
    try:
        grant = ask(broker, topics, code.user, ENROLL, to_json(request_for(code, key)).encode())
    except RefusedError:
        key_file.unlink(missing_ok=True)
        raise
    except CertificateRefusedError:
        key_file.unlink(missing_ok=True)
        raise FedwattError(
            f"the broker {broker} refused the code, which has expired or was revoked; "
            f"get a new one from `fedwatt enroll {code.name} --code`"
        ) from None
    except BrokerUnreachableError as error:
        raise BrokerUnreachableError(
            f"{error}. Once `fedwatt serve` or `fedwatt broker` runs on the server, run this again, with the same code."
        ) from None
    if not _certifies(grant, key, code):
        raise FedwattError(f"the answer from {broker} is not a certificate for this device's key; run this again")
    header = Header(code.name, code.fleet, str(broker), grant.authority, IDENTITY_FORMAT, grant.renewal)
    certificate = ssl.DER_cert_to_PEM_cert(base64.b64decode(grant.certificate)).encode()
    write_atomically(path, header.line() + certificate + key_pem(key), mode=0o600)
    key_file.unlink(missing_ok=True)
    return Identity.load(path)


def request_for(code: Code, key: ec.EllipticCurvePrivateKey) -> Enroll:
    """Return the request to certify `key`. It holds no secret: neither the device's key nor the code's."""
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509_name(code.name))
    signing_request = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
    return Enroll(to_base64(signing_request), to_base64(code.key.sign(signing_request, ECDSA)))


def _saved_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Return the key that an earlier attempt left in `path`, or else make one and save it there."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        key = serialization.load_pem_private_key(path.read_bytes(), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    key = ec.generate_private_key(CURVE)
    try:
        write_atomically(path, key_pem(key), mode=0o600)
    except OSError as error:
        raise FedwattError(f"{path.parent}: {error.strerror}; choose another folder in --out") from None
    return key


def _has_pinned_key(authority: x509.Certificate, code: Code) -> bool:
    key = authority.public_key()
    return isinstance(key, ec.EllipticCurvePublicKey) and compressed(key) == code.authority_key


def _is_same_device(path: Path, code: Code) -> bool:
    """Return whether `path` is an identity of the code's device, which was revoked if the code is to work."""
    with suppress(FedwattError, ValueError):
        header = Identity.load(path).header
        authority = x509.load_der_x509_certificate(base64.b64decode(header.authority))
        return header.name == code.name and _has_pinned_key(authority, code)
    return False


def _certifies(grant: Grant, key: ec.EllipticCurvePrivateKey, code: Code) -> bool:
    """Return whether a grant names the authority in the code, and has certificates for `key`."""
    with suppress(ValueError):
        encoded = grant.authority, grant.certificate, grant.renewal.certificate
        authority, *own = (x509.load_der_x509_certificate(base64.b64decode(each)) for each in encoded)
        return _has_pinned_key(authority, code) and all(each.public_key() == key.public_key() for each in own)
    return False
