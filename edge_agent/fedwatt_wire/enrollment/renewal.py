"""Keeps the certificate of an identity from `fedwatt-agent enroll` up to date.

The device asks the registrar for its current certificate when it starts, once a day, when renewal is due by its own
clock, and when the broker refuses the one that it has. The registrar's clock decides whether a new one is issued, so a
wrong clock on the device delays nothing. The key stays the same, and an open connection is not disturbed.
"""

import base64
import logging
import math
import ssl
import threading
import time
from dataclasses import replace

from fedwatt_wire.broker import Broker
from fedwatt_wire.client_tls import client_tls
from fedwatt_wire.enrollment.exchange import ask
from fedwatt_wire.enrollment.messages import RENEW, Renewal
from fedwatt_wire.errors import FedwattError
from fedwatt_wire.identity import Identity, date_of
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.topics import Topics

log = logging.getLogger(__name__)

ASK_EVERY_S = 86400.0
RETRY_S = 3600.0  # the wait after a failure, or while the device's clock is ahead of the registrar's
MIN_GAP_S = 2.0  # between two requests, however often the broker refuses the certificate


class Renewer:
    """Renews `identity` at `broker`, which by default is the one in the file. A `Link` does this by itself.

    For an identity that was made on the server, and so does not expire, every method does nothing.
    """

    def __init__(self, identity: Identity, broker: Broker | None = None) -> None:
        self._identity, self._broker = identity, broker or identity.broker()
        self._lock, self._woken, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self._warn = RateLimitedLog(log).warn

    def renew(self) -> bool:
        """Ask for the current certificate, and use and save it if it is new. Return whether it was."""
        identity = self._identity
        if identity.header.renewal is None:
            return False
        with self._lock:
            broker, user = self._route(identity.header.renewal), identity.header.renewal.user
            grant = ask(broker, Topics(identity.header.fleet), user, RENEW, b"{}")
            certificate = ssl.DER_cert_to_PEM_cert(base64.b64decode(grant.certificate)).encode()
            if certificate == identity.certificate:
                return False
            identity.use(certificate, grant.renewal)
            log.info("renewed %s's certificate, until %s", identity.header.name, date_of(grant.renewal.expires_unix_s))
            try:
                identity.save()
            except OSError as error:
                log.info("cannot save it in %s (%s), so it is fetched at each start", identity.path, error.strerror)
        return True

    def start(self) -> None:
        """Renew from a background thread, until `close`."""
        if self._identity.header.renewal:
            threading.Thread(target=self._keep_renewing, name="renewal", daemon=True).start()

    def wake(self) -> None:
        """Make the background thread ask now, because the broker has refused the certificate."""
        self._woken.set()

    def close(self) -> None:
        self._closed.set()
        self._woken.set()

    def _route(self, renewal: Renewal) -> Broker:
        """Return the broker with the renewal certificate, whose client id does not evict the device's other link."""
        tls = client_tls(base64.b64decode(self._identity.header.authority))
        self._identity.present(tls, ssl.DER_cert_to_PEM_cert(base64.b64decode(renewal.certificate)).encode())
        return replace(self._broker, tls=tls, identity=None)

    def _due_in_s(self) -> float:
        """Return the time until renewal is due by this device's clock."""
        renewal = self._identity.header.renewal
        return renewal.due_unix_s - time.time() if renewal else math.inf

    def _keep_renewing(self) -> None:
        while not self._closed.is_set():
            self._woken.clear()
            try:
                self.renew()
                # Waking a second late keeps a small difference between the two clocks from costing an hour.
                wait_s = min(self._due_in_s() + 1, ASK_EVERY_S) if self._due_in_s() > 0 else RETRY_S
            except (FedwattError, OSError) as error:
                if self._due_in_s() <= 0 and not self._closed.is_set():
                    self._warn("renewal", f"cannot renew the certificate yet: {error}")
                wait_s = RETRY_S
            self._closed.wait(MIN_GAP_S)
            self._woken.wait(wait_s - MIN_GAP_S)
