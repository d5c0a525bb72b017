"""The TLS settings of a client of a fleet's own broker."""

import ssl
import tempfile
import threading
from pathlib import Path
from typing import Any


class _Socket(ssl.SSLSocket):
    """Reports why the broker hung up.

    In TLS 1.3 a broker refuses a certificate after the client has finished its handshake. If it is quick, the client's
    first write fails, and the alert with the cause is left unread.
    """

    def send(self, data: Any, flags: int = 0) -> int:
        try:
            return super().send(data, flags)
        except (ssl.SSLEOFError, ssl.SSLSyscallError, ConnectionError) as error:
            try:
                self.recv(1)
            except OSError as cause:
                if "_ALERT_" in str(cause):
                    raise
            raise error


class ClientTls(ssl.SSLContext):
    """TLS settings whose certificate may be replaced while another thread connects."""

    sslsocket_class = _Socket
    _lock = threading.Lock()

    def present(self, pem: bytes, key_file: Path | None = None) -> None:
        """Show this certificate on later connections. Its key is in `key_file`, or else in `pem`."""
        with tempfile.NamedTemporaryFile() as file, self._lock:  # Python loads certificates only from files
            file.write(pem)
            file.flush()
            self.load_cert_chain(file.name, key_file, password="")

    def wrap_socket(self, *arguments: Any, **options: Any) -> ssl.SSLSocket:
        with self._lock:  # the MQTT library shakes hands later, so this is brief
            return super().wrap_socket(*arguments, **options)


def client_tls(authority: bytes) -> ClientTls:
    """Return TLS settings that trust only this authority, whose certificate is given in DER."""
    tls = ClientTls(ssl.PROTOCOL_TLS_CLIENT)
    tls.verify_flags |= ssl.VERIFY_X509_STRICT
    tls.load_verify_locations(cadata=authority)
    return tls
