"""A fleet with its real broker and registrar, for the tests of enrolment and of certificates."""

import base64
import ssl
import time
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import psutil
import pytest
from cryptography import x509

from fedwatt_coordinator.fleet import admission
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.registrar import Registrar
from fedwatt_coordinator.fleet.supervisor import Supervisor
from fedwatt_wire.client_tls import client_tls
from fedwatt_wire.enrollment import enrolling
from tests.support.brokers import free_port
from tests.support.secured import Client

on_both_listeners = pytest.mark.parametrize("site", ["mqtts", "wss"], indirect=True)


class Site:
    """A fleet whose broker and registrar run in this process. It has a WebSocket port only if its devices use that."""

    def __init__(self, path, is_web):
        self.path, self.is_web, self.folder = path, is_web, FleetFolder(path / "fleet")
        self.url = self.folder.init("default", ["127.0.0.1"], free_port(), free_port() if is_web else None).url(is_web)
        self.services, self.clients = ExitStack(), []

    def start(self):
        self.services.enter_context(Supervisor(self.folder).running())
        self.services.enter_context(Registrar(self.folder).running())

    def close(self):
        self.services.close()
        for client in self.clients:
            client.paho.loop_stop()

    def code(self, name, **options):
        return self.folder.issue_codes([name], self.is_web, **options)[name]

    def enroll(self, name):
        return enrolling.enroll(self.code(name), self.path / f"{name}.fedwatt")

    def broker_process(self):
        [broker] = [child for child in psutil.Process().children() if child.name() == "mosquitto"]
        return broker

    def connect(self, tls):
        self.clients.append(Client(self.url, tls))
        return self.clients[-1]


@contextmanager
def lasting(seconds):
    """Make the registrar issue certificates that last this long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(admission, "RENEWED_LIFETIME", timedelta(seconds=seconds))
        yield


def certificate_in(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


def days_left(path):
    return round((certificate_in(path).not_valid_after_utc.timestamp() - time.time()) / 86400)


def renewal_tls(identity):
    tls = client_tls(base64.b64decode(identity.header.authority))
    identity.present(tls, ssl.DER_cert_to_PEM_cert(base64.b64decode(identity.header.renewal.certificate)).encode())
    return tls
