"""Error messages for a failed TLS connection. The advice depends on the cause and on which credentials are in use.

`broker.is_enrolled` means that they come from an identity file, rather than from options such as --cert and --key.
"""

import os
import re
import ssl

from fedwatt_wire.broker import Broker

# OpenSSL's X509_V_ERR codes.
_NOT_YET_VALID, _EXPIRED, _HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH = 9, 10, 62, 64


def refusal_in(text: str, broker: Broker) -> str | None:
    """Return a message if OpenSSL's `text` says that the broker turned down our certificate, or wants one."""
    alert = re.search(r"_ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA|DECRYPT_ERROR)", text)
    if alert is None:
        return None
    if not broker.is_enrolled:
        fix = "check --cert and --key, or give --identity a file from `fedwatt enroll`"
    elif alert[1] != "CERTIFICATE_EXPIRED":
        fix = (
            "this identity is revoked or not of this fleet; "
            "check `fedwatt status`, and get a new one from `fedwatt enroll`"
        )
    elif broker.identity and broker.identity.header.renewal:
        fix = "it is renewed as soon as the fleet's registrar answers"
    else:
        fix = "check the server's clock, or get a new identity from `fedwatt enroll`"
    return f"the broker {broker} refused the connection ({alert[1].lower().replace('_', ' ')}); {fix}"


def explain(error: ssl.SSLError, broker: Broker) -> str:
    """Return the cause and the fix of a failed handshake."""
    if isinstance(error, ssl.SSLCertVerificationError):
        cause, fix = error.verify_message.removesuffix("."), _fix_for_certificate(error.verify_code, broker)
        return f"no TLS connection to the broker {broker}, as its certificate does not verify ({cause}); {fix}"
    return refusal_in(str(error), broker) or (
        f"no TLS connection to the broker {broker} ({error}); check the scheme and the port"
    )


def _fix_for_certificate(code: int, broker: Broker) -> str:
    """Return what to do when the broker's certificate fails to verify with OpenSSL's error `code`."""
    if code in (_NOT_YET_VALID, _EXPIRED):
        return "check this machine's clock" + ("" if broker.is_enrolled else ", or renew the certificate")
    if code in (_HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH):
        if broker.is_enrolled:
            return "use a host that was given to `fedwatt init`"
        return "use the name in that certificate as the URL's host; an IP address must be in its subjectAltName"
    if broker.is_enrolled:
        return "check that this identity is of the fleet that runs there"
    if broker.authority_file:
        given = str(broker.authority_file)
    elif from_environment := os.environ.get("SSL_CERT_FILE"):
        given = f"{from_environment}, from SSL_CERT_FILE,"
    else:
        return "use --identity, or name a private authority in --ca or SSL_CERT_FILE"
    return f"check that {given} holds the authority that signed it, and that the two certificates differ in subject"
