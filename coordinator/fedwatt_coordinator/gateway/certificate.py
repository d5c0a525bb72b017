"""The certificate with which the gateway speaks HTTPS, if no proxy does that for it."""

import logging
import ssl
from collections.abc import Sequence
from datetime import timedelta

from cryptography.hazmat.primitives.asymmetric import ec

from fedwatt_coordinator.fleet.authority import PEM, Authority, Credential
from fedwatt_coordinator.fleet.page import Page
from fedwatt_coordinator.gateway.stamps import stamp_of
from fedwatt_wire import FedwattError
from fedwatt_wire.enrollment.code import x509_name
from fedwatt_wire.rate_limited_log import RateLimitedLog

log = logging.getLogger(__name__)

TRIAL_LIFETIME = timedelta(days=30)


class ServerTls:
    """TLS settings that follow the certificate's files as they are renewed."""

    def __init__(self, page: Page) -> None:
        self._page, self._warn = page, RateLimitedLog(log).warn
        self._stamps = list(map(stamp_of, page.certificate_files))
        self.context = self._latest = self._load()
        self.context.sni_callback = self._use_latest

    def refresh(self) -> None:
        """Read the files again if they have changed. While they do not fit together, keep the last that did."""
        stamps = list(map(stamp_of, self._page.certificate_files))
        if stamps == self._stamps:
            return
        try:
            self._latest, self._stamps = self._load(), stamps
        except FedwattError as error:
            self._warn("renewal", f"the page keeps its earlier certificate: {error}")
        else:
            log.info("the page has taken up its renewed certificate")

    def _load(self) -> ssl.SSLContext:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._page.load_certificate(tls)
        return tls

    def _use_latest(self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _tls: object) -> None:
        connection.context = self._latest


def trial_certificate(hosts: Sequence[str]) -> bytes:
    """Return a certificate for `hosts`, its key and its authority's certificate, as one PEM file.

    The authority's key is thrown away. Nobody trusts it, so a browser warns before it opens the page.
    """
    authority = Authority.create("fedwatt trial")
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = authority.certify(x509_name("fedwatt page"), key.public_key(), hosts, TRIAL_LIFETIME)
    return Credential(certificate, key).pem() + authority.certificate.public_bytes(PEM)
