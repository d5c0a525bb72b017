"""A browser's WebSocket: its login, its rights on different brokers, its end, and backpressure."""

import queue
import subprocess
import sys
from contextlib import ExitStack, closing, suppress

import paho.mqtt.client as mqtt
import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from fedwatt_coordinator.gateway import bridge, listener, packets
from fedwatt_coordinator.gateway.packets import Connect, Packet
from fedwatt_wire.broker import Broker
from fedwatt_wire.identity import Identity
from tests.support.brokers import free_port
from tests.support.gateway import ROOT, WebClient, WebFleet, mqtt_string, page_files, web_fleet
from tests.support.secured import Client
from tests.support.waiting import until


@pytest.fixture
def web(tmp_path):
    with web_fleet(tmp_path, is_tls=False) as running:
        yield running


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


def log_in(stack, identity):
    return stack.enter_context(closing(WebClient(identity)))


def listen_as(stack, identity):
    client = Client(identity.header.broker, identity.tls)
    stack.callback(client.paho.disconnect)
    return client


def open_socket(stack, identity, **options):
    return stack.enter_context(
        connect(identity["broker"], subprotocols=["mqtt"], proxy=None, close_timeout=0.1, **options)
    )


def log_in_by_hand(stack, identity, will=None, client_id="anyone", **options):
    """Return the WebSocket, once it has sent CONNECT."""
    socket = open_socket(stack, identity, **options)
    will = (will or f"{ROOT}/up/{identity['name']}/bye").encode(), b"{}"
    socket.send(Connect(60, will, identity["user"], identity["password"]).packet(client_id).encode())
    return socket


def publish(topic, payload=b"{}"):
    return Packet(0x30, mqtt_string(f"{ROOT}/{topic}") + payload).encode()


def subscribe(topic):
    return Packet(packets.SUBSCRIBE, b"\0\1" + mqtt_string(topic) + b"\0").encode()


def all_until_closed(socket):
    received = b""
    with suppress(ConnectionClosed):
        while True:
            received += socket.recv(30)
    return received


ACCEPTED = packets.connack(packets.ACCEPTED)


def test_a_login_is_answered_with_its_cause(web, stack):
    identity = web.join(web.link("a"))
    assert log_in(stack, identity | {"password": "wrong"}).return_code == 4
    assert log_in(stack, identity | {"user": "_coordinator"}).return_code == 4
    newer = open_socket(stack, identity)
    newer.send(Packet(packets.CONNECT, b"\0\4MQTT\5\2\0\0\0\0\0").encode())
    assert all_until_closed(newer) == packets.connack(1)
    client = log_in(stack, identity)
    web.stop_broker()
    until(lambda: client.is_out)
    assert log_in(stack, identity).return_code == 3
    web.start_broker()
    assert log_in(stack, identity).is_in


def test_revoking_hangs_up_on_that_browser_alone_even_with_a_websocket_port(tmp_path, stack):
    web = stack.enter_context(web_fleet(tmp_path, is_tls=False, wss_port=free_port()))
    invitation = web.link("hall", 2)
    gone, kept = web.join(invitation), web.join(invitation)
    leaving, staying = log_in(stack, gone), log_in(stack, kept)
    coordinator = listen_as(stack, web.folder.coordinator())
    web.revoke("hall-1")
    until(lambda: leaving.is_out)
    assert log_in(stack, gone).return_code == 5
    staying.say("up/hall-2/hello")
    assert set(coordinator.heard_before("up/hall-2/hello")) <= {"up/hall-1/bye"}  # the will races with the reload
    assert not staying.is_out and not coordinator.is_out
    assert log_in(stack, web.join(web.link("hall-1"))).is_in and log_in(stack, gone).return_code == 5


def test_mosquittos_own_rules_confine_a_browser_without_the_gateways_check(web, stack, monkeypatch):
    monkeypatch.setattr(packets.Rights, "check", lambda *_: None)
    web.enroll("b")
    other, coordinator = (
        listen_as(stack, Identity.load(web.home / "b.fedwatt")),
        listen_as(stack, web.folder.coordinator()),
    )
    browser = stack.enter_context(closing(WebClient(web.join(web.link("a")), client_id="_coordinator")))
    browser.paho.subscribe("#", 1)
    browser.say("up/b/offer", "down/b/assign", "down/_all/call", "peer/b/c/alive", "peer/b/a/alive", "up/a/hello")
    assert coordinator.heard_before("up/a/hello") == other.heard_before("peer/b/a/alive") == []
    other.say("up/b/offer")
    coordinator.say("down/b/assign", "down/a/assign")
    assert browser.heard_before("down/a/assign") == []


@pytest.fixture(params=["mosquitto", "amqtt"])
def open_broker(request, stack):
    """The URL of a broker that has no access rules."""
    if request.param == "mosquitto":
        return request.getfixturevalue("mosquitto").url
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return stack.enter_context(
        subprocess.Popen([sys.executable, "-m", "fedwatt.demo.broker"], **pipes)
    ).stdout.readline()


def test_on_a_broker_with_no_rules_a_browser_still_has_only_a_devices_rights(tmp_path, open_broker, stack):
    stack.enter_context(page_files())
    web, broker = stack.enter_context(closing(WebFleet(tmp_path, is_tls=False))), Broker.parse(open_broker)
    web.start_gateway(broker)
    heard, other = queue.Queue(), mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, "default.b", reconnect_on_failure=False)
    other.on_connect, other.on_subscribe = lambda *_: other.subscribe(f"{ROOT}/#"), lambda *_: heard.put("subscribed")
    other.on_message = lambda _c, _u, message: heard.put(message.topic.removeprefix(f"{ROOT}/"))
    other.connect(broker.host, broker.port)
    other.loop_start()
    stack.callback(other.disconnect)
    assert heard.get(timeout=30) == "subscribed"

    identity = web.join(web.link("a"))
    assert all_until_closed(log_in_by_hand(stack, identity, will=f"{ROOT}/up/b/bye")) == b""
    for packet in publish("up/b/offer"), publish("down/b/assign"), subscribe("#"), subscribe(f"{ROOT}/up/b/+"):
        socket = log_in_by_hand(stack, identity, client_id="default.b")
        socket.send(packet)
        assert all_until_closed(socket) == ACCEPTED and heard.get(timeout=30) == "up/a/bye"
    browser = log_in(stack, identity)
    browser.say("up/a/hello")
    assert heard.get(timeout=30) == "up/a/hello"
    other.publish(f"{ROOT}/down/a/call")
    assert browser.heard_before("down/a/call") == []
    web.revoke("a")
    until(lambda: browser.is_out)


def test_a_browser_never_gets_the_password_in_a_coordinators_broker_url(tmp_path, start_mosquitto, stack):
    stack.enter_context(page_files())
    web = stack.enter_context(closing(WebFleet(tmp_path, is_tls=False)))
    subprocess.run(["mosquitto_passwd", "-b", "-c", tmp_path / "passwords", "boss", "secret"], check=True)
    pem = web.folder.broker_folder / "broker.pem"
    broker = start_mosquitto(f"certfile {pem}\nkeyfile {pem}\npassword_file {tmp_path / 'passwords'}")
    url, identity = f"mqtts://boss:secret@127.0.0.1:{broker.port}", None
    for given, return_code in (web.folder.coordinator().broker(url), 0), (url, 3):
        web.start_gateway(given)
        identity = identity or web.join(web.link("a"))
        assert log_in(stack, identity).return_code == return_code
        web.stop_gateway()


def test_the_will_is_sent_unless_the_browser_disconnects_in_form(web, stack, monkeypatch):
    identity, coordinator = web.join(web.link("a")), listen_as(stack, web.folder.coordinator())

    def logged_in():
        socket = log_in_by_hand(stack, identity)
        assert socket.recv(30) == ACCEPTED
        return socket

    polite = logged_in()
    polite.send(publish("up/a/log") + Packet(packets.DISCONNECT, b"").encode())
    polite.close()
    assert coordinator.heard_before("up/a/log") == []
    first = logged_in()
    first.send(publish("up/a/first"))
    assert coordinator.heard_before("up/a/first") == []
    second = logged_in()
    second.send(publish("up/a/second"))
    assert all_until_closed(first) == b"" and coordinator.heard_before("up/a/second") == ["up/a/bye"]
    second.close_socket()
    assert coordinator.heard_before("up/a/bye") == []
    silent = logged_in()
    monkeypatch.setattr(bridge, "SILENCE_S", 0.3)
    silent.send(publish("up/a/hello"))
    assert all_until_closed(silent) == b"" and coordinator.heard_before("up/a/bye") == ["up/a/hello"]


def test_what_exceeds_a_limit_is_hung_up_on(web, stack, monkeypatch):
    identity, coordinator = web.join(web.link("a")), listen_as(stack, web.folder.coordinator())
    chunk = publish("up/a/chunk", bytes(122_920))
    for message in publish("up/a/chunk", bytes(packets.MAX_PACKET_BYTES)), chunk * 69, "text":
        socket = log_in_by_hand(stack, identity)
        assert socket.recv(30) == ACCEPTED
        socket.send(chunk * 32)
        assert [coordinator.heard.get(timeout=30) for _ in range(32)] == ["up/a/chunk"] * 32
        with suppress(ConnectionClosed):
            socket.send(message)
        assert all_until_closed(socket) == b"" and coordinator.heard_before("up/a/bye") == []

    early, login = open_socket(stack, identity), Connect(60, None, identity["user"], identity["password"])
    with suppress(ConnectionClosed):
        early.send(login.packet("a").encode() + chunk * 8)
    assert all_until_closed(early) == b""
    monkeypatch.setattr(bridge, "CONNECT_WITHIN_S", 0.2)
    assert all_until_closed(open_socket(stack, identity)) == b""

    monkeypatch.setattr(listener, "MAX_MEMBERS", 1)
    web.stop_gateway()
    web.start_gateway()
    assert [log_in(stack, each).return_code for each in (identity, web.join(web.link("b")), identity)] == [0, 3, 0]


def test_a_side_that_does_not_read_slows_the_other_and_nobody_else(web, stack):
    """128 MB are sent each way. The gateway runs in this process, whose memory must not follow."""
    slow, quick = web.join(web.link("slow")), log_in(stack, web.join(web.link("quick")))
    coordinator, process, payload = listen_as(stack, web.folder.coordinator()), psutil.Process(), bytes(2**16)
    socket = log_in_by_hand(stack, slow, max_queue=1, ping_interval=None)
    socket.send(subscribe(f"{ROOT}/down/slow/+"))
    assert socket.recv(30) == ACCEPTED and socket.recv(30)[0] == 0x90
    before_bytes = process.memory_info().rss
    for _ in range(2000):
        coordinator.paho.publish(f"{ROOT}/down/slow/chunk", payload).wait_for_publish(30)
    coordinator.say("down/quick/call")
    assert quick.heard_before("down/quick/call") == [] and process.memory_info().rss - before_bytes < 40e6

    [mosquitto] = [child for child in process.children() if str(web.home) in " ".join(child.cmdline())]
    mosquitto.suspend()
    stack.callback(mosquitto.resume)
    frame = b"\x82\xff" + len(data := publish("up/slow/chunk", payload)).to_bytes(8, "big") + bytes(4) + data
    socket.socket.settimeout(1)
    with pytest.raises(TimeoutError):
        for _ in range(2000):
            socket.socket.sendall(frame)
    assert web.request().status == 200 and process.memory_info().rss - before_bytes < 40e6
