"""A fleet with a page for browsers, and clients that follow docs/protocol.md to use it."""

import base64
import hashlib
import json
import os
import queue
import secrets
import ssl
import urllib.error
import urllib.request
from collections import namedtuple
from contextlib import ExitStack, contextmanager, suppress
from unittest import mock
from urllib.parse import urlsplit

import paho.mqtt.client as mqtt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.page import Page
from fedwatt_coordinator.fleet.supervisor import Supervisor, await_broker, find_mosquitto
from fedwatt_coordinator.gateway import vendor
from fedwatt_coordinator.gateway.certificate import trial_certificate
from fedwatt_coordinator.gateway.service import Gateway
from tests.support.brokers import free_port
from tests.support.waiting import until
from tests.support.web import vendor_root

OPERATOR = "Example Lab"
ROOT = "fedwatt/1/default"

Reply = namedtuple("Reply", "status headers body")


def code_of(link):
    return link.partition("#")[2]


def mqtt_string(text):
    return len(text.encode()).to_bytes(2, "big") + text.encode()


class Visitor:
    """Speaks HTTP to a page, and trusts only the certificates in the file `authority`."""

    def __init__(self, url, authority=None):
        self.url, self.tls = url, ssl.create_default_context(cafile=authority) if authority else None
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self.tls)
        self._opener = urllib.request.build_opener(*handlers)

    def request(self, path="", body=None, headers=None, method=None):
        request = urllib.request.Request(self.url + path, body, headers or {}, method=method)
        try:
            response = self._opener.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Reply(response.status, response.headers, response.read())

    def post(self, action, **body):
        """Return the API's answer, which has a `reason` if it is a refusal."""
        return json.loads(self.request(f"api/{action}", json.dumps(body).encode()).body)

    def join(self, link):
        """Join, and return the identity as the library has it."""
        password = secrets.token_hex(16)
        answer = self.post("join", code=code_of(link), password=password)
        assert "reason" not in answer, answer
        return answer | {"password": password, "broker": f"ws{self.url.removeprefix('http')}mqtt"}


class WebClient:
    """Plain paho on the page's WebSocket. It subscribes to a device's topics, and has `bye` as its will."""

    def __init__(self, identity, tls=None, client_id="anyone"):
        self.heard, self.return_code, self.is_in, self.is_out = queue.Queue(), None, False, False
        name, url = identity["name"], urlsplit(identity["broker"])
        self.paho = mqtt.Client(
            mqtt.CallbackAPIVersion.VERSION2, client_id, transport="websockets", reconnect_on_failure=False
        )
        self._filters = [(f"{ROOT}/{each}", 1) for each in (f"down/{name}/+", "down/_all/+", f"peer/{name}/+/+")]
        self.paho.ws_set_options(url.path)
        self.paho.username_pw_set(identity["user"], identity["password"])
        self.paho.will_set(f"{ROOT}/up/{name}/bye", "{}", qos=1)
        if tls:
            self.paho.tls_set_context(tls)
        self.paho.on_connect = self._on_connect
        self.paho.on_subscribe = lambda *_: setattr(self, "is_in", True)
        self.paho.on_disconnect = lambda *_: setattr(self, "is_out", True)
        self.paho.on_message = lambda _c, _u, message: self.heard.put(message.topic.removeprefix(f"{ROOT}/"))
        self.paho.connect(url.hostname, url.port)
        self.paho.loop_start()
        until(lambda: self.is_in or self.is_out)

    def _on_connect(self, _client, _data, _flags, reason, _properties):
        self.return_code = {0: 0, 136: 3, 134: 4, 135: 5}[reason.value]  # paho gives MQTT 5's numbers
        self.paho.subscribe(self._filters)

    def say(self, *topics):
        for topic in topics:
            self.paho.publish(f"{ROOT}/{topic}", "{}", qos=1).wait_for_publish(10)

    def heard_before(self, last):
        return list(iter(lambda: self.heard.get(timeout=30), last))

    def close(self):
        with suppress(OSError):
            self.paho.disconnect()
        self.paho.loop_stop()


class WebFleet(Visitor):
    """The folder `home`/fleet, with a page on loopback, over TLS unless `is_tls` is false. Nothing runs yet.

    `samples` maps a device's name to its .npz file. A browser trusts the page if it is given `chromium_flags`.
    """

    def __init__(self, home, is_tls=True, wss_port=None):
        self.home, self.folder, self.port, self.samples = home, FleetFolder(home / "fleet"), free_port(), {}
        self.certificate = home / "page.pem" if is_tls else None
        self.chromium_flags = []
        if is_tls:
            self.certificate.write_bytes(pem := trial_certificate(["127.0.0.1"]))
            key = x509.load_pem_x509_certificate(pem).public_key()
            digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)).digest()
            self.chromium_flags = [f"--ignore-certificate-errors-spki-list={base64.b64encode(digest).decode()}"]
        super().__init__(f"{'https' if is_tls else 'http'}://127.0.0.1:{self.port}/", self.certificate)
        page = Page(self.url, OPERATOR, certificate=self.certificate and str(self.certificate))
        self.folder.init("default", ["127.0.0.1"], free_port(), wss_port, page)
        self._broker, self._gateway = ExitStack(), ExitStack()

    def link(self, name, devices=None, expires_unix_s=None, **data):
        return self.folder.issue_links([name], devices, expires_unix_s, **data)[name]

    def revoke(self, *names):
        self.folder.revoke(names)
        await_broker(self.folder)

    def enroll(self, *names):
        """Write NAME.fedwatt into `home` for each Python agent."""
        self.folder.enroll(names, self.home)
        await_broker(self.folder)

    def start_broker(self):
        self._broker.enter_context(Supervisor(self.folder).running())

    def stop_broker(self):
        self._broker.close()

    def start_gateway(self, broker=None):
        """Serve the page from this process. A `fedwatt serve` in `home` that is running takes over when this stops."""
        gateway = Gateway(self.folder, broker, self.samples.get if self.samples else None)
        self._gateway.enter_context(gateway.running(must_serve=True))

    def stop_gateway(self):
        self._gateway.close()

    def close(self):
        self.stop_gateway()
        self.stop_broker()


@contextmanager
def page_files():
    """Let this process and its children find the page's third-party files."""
    with mock.patch.dict(os.environ, {vendor.ROOT_VARIABLE: str(vendor_root())}):
        yield


@contextmanager
def web_fleet(home, is_tls=True, samples=None, wss_port=None):
    """Yield a `WebFleet` whose Mosquitto and gateway run. `Fleet(home, None, bundle)` starts coordinators on it."""
    if not find_mosquitto():
        pytest.skip("mosquitto is not installed")
    fleet = WebFleet(home, is_tls, wss_port)
    fleet.samples |= samples or {}
    with page_files():
        try:
            fleet.start_broker()
            fleet.start_gateway()
            yield fleet
        finally:
            fleet.close()
