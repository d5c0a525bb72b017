import select
import shutil
import socket
import subprocess
from contextlib import closing

import pytest

from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker
from fedwatt_wire.link import Link, Received
from fedwatt_wire.messages import CHUNK_BYTES, Chunk
from fedwatt_wire.planning import Alive
from fedwatt_wire.topics import Topics
from tests.support.brokers import free_port
from tests.support.samples import assign
from tests.support.waiting import until


def assert_carries_a_chunk(url):
    broker, chunk = Broker.parse(url), Chunk("ab" * 32, 1, bytes(CHUNK_BYTES))
    with closing(Link(broker, Topics(), "c")) as coordinator, closing(Link(broker, Topics(), "d", "d")) as device:
        coordinator.open()
        device.open()
        device.send("d", chunk)
        assert until(lambda: [e for e in coordinator.poll(1) if isinstance(e, Received)]) == [Received("d", chunk)]


@pytest.mark.parametrize(("scheme", "protocol"), [("mqtts", "mqtt"), ("wss", "websockets")])
def test_tls_checks_the_brokers_certificate(tmp_path, start_mosquitto, monkeypatch, scheme, protocol):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not installed")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext"
    subprocess.run([*request.split(), "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True)
    port = free_port()
    start_mosquitto(
        f"allow_anonymous true\nlistener {port} 127.0.0.1\nprotocol {protocol}\nsocket_domain ipv4\n"
        f"certfile {tmp_path}/cert.pem\nkeyfile {tmp_path}/key.pem"
    )
    with pytest.raises(FedwattError, match="SSL_CERT_FILE"):
        assert_carries_a_chunk(f"{scheme}://127.0.0.1:{port}")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
    assert_carries_a_chunk(f"{scheme}://127.0.0.1:{port}")


def test_a_device_can_send_another_only_the_messages_of_planning(mosquitto):
    broker = Broker.parse(mosquitto.url)
    with closing(Link(broker, Topics(), "a", "a")) as a, closing(Link(broker, Topics(), "b", "b")) as b:
        a.open()
        b.open()
        for message in assign(), Alive("p"):
            a.send("a", message, peer="b")
        assert until(lambda: [e for e in b.poll(1) if isinstance(e, Received)]) == [Received("a", Alive("p"))]


def test_a_link_that_pauses_its_reading_still_sends_and_wakes_and_loses_nothing(mosquitto):
    broker, chunk = Broker.parse(mosquitto.url), Chunk("ab" * 32, 1, b"x")
    with closing(Link(broker, Topics(), "c")) as coordinator, closing(Link(broker, Topics(), "d", "d")) as device:
        coordinator.open()
        device.open()
        list(coordinator.poll(0))
        coordinator.pause_reading(3600)
        device.send("d", chunk)
        coordinator.send("d", chunk)
        until(lambda: Received("d", chunk) in device.poll(1))
        assert select.select([coordinator], [], [], 60)[0]
        coordinator.wake()
        assert not list(coordinator.poll(3600))
        coordinator.pause_reading(0.01)
        assert list(coordinator.poll(60)) == [Received("d", chunk)]


def test_a_password_is_used_and_never_shown(tmp_path, start_mosquitto):
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "passwords", "ann", "p@ss"], check=True)
    port = start_mosquitto(f"password_file {tmp_path}/passwords").port
    assert_carries_a_chunk(f"mqtt://ann:p%40ss@127.0.0.1:{port}")
    with pytest.raises(FedwattError, match="refused the connection") as refusal:
        assert_carries_a_chunk(f"mqtt://ann:hunter2@127.0.0.1:{port}")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.slow
def test_a_server_that_is_no_broker():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(FedwattError, match="does not answer in MQTT"):
        assert_carries_a_chunk(f"mqtt://127.0.0.1:{silent.getsockname()[1]}")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("MQTT://LocalHost", "mqtt://localhost:1883"),
        ("mqtt://[::1]:5", "mqtt://[::1]:5"),
        (" mqtts://broker.example ", "mqtts://broker.example:8883"),
        ("wss://a:b@broker.example/path", "wss://broker.example:443"),
    ],
)
def test_urls(url, expected):
    assert str(Broker.parse(url)) == expected


def test_plain_mqtt_to_another_machine_must_be_asked_for():
    with pytest.raises(FedwattError, match="--allow-plain"):
        Broker.parse("mqtt://broker.example")
    assert Broker.parse("mqtt://broker.example", allow_plain=True).host == "broker.example"
