"""The gateway's packet reader, its check of a device's rights, and its limits on rates and connections."""

import socket
import time
from contextlib import ExitStack, suppress
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedwatt_coordinator.gateway import listener, packets, rates
from fedwatt_coordinator.gateway.assets import Assets
from fedwatt_coordinator.gateway.packets import Connect, Packet, PacketReader, ProtocolError, Rights
from fedwatt_wire import FedwattError
from fedwatt_wire.topics import Topics
from tests.support.gateway import ROOT, mqtt_string

RIGHTS = Rights(Topics(), "a.b")
LEVELS = "up", "down", "peer", "a.b", "axb", "a.b\n", "_all", "+", "#", ""


def is_allowed(packet):
    try:
        RIGHTS.check(packet)
    except ProtocolError:
        return False
    return True


def publish(topic, kind=0x30):
    return Packet(kind, mqtt_string(topic) + b"{}")


def subscribe(*topics, qos=1):
    return Packet(packets.SUBSCRIBE, b"\0\1" + b"".join(mqtt_string(topic) + bytes([qos]) for topic in topics))


@given(st.lists(st.tuples(st.integers(0, 255), st.sampled_from([0, 1, 127, 128, 16383, 16384, 131068]))), st.randoms())
def test_packets_come_out_whole_however_the_stream_is_cut(shapes, random):
    sent = [Packet(kind, bytes([kind]) * size) for kind, size in shapes[:5]]
    stream, reader, received = b"".join(packet.encode() for packet in sent), PacketReader(), []
    cuts = sorted({*range(min(6, len(stream))), *(random.randint(0, len(stream)) for _ in range(5)), len(stream)})
    for start, end in zip([0, *cuts], cuts, strict=False):
        reader.feed(stream[start:end])
        received += iter(reader.next, None)
    assert received == sent


@pytest.mark.parametrize("head", [Packet(0x30, bytes(131069)).encode()[:4], b"\x30\x80\x80\x80"])
def test_a_packet_that_is_too_large_is_refused_by_its_first_bytes(head):
    reader = PacketReader()
    reader.feed(head)
    with pytest.raises(ProtocolError, match="over 131,072 bytes"):
        reader.next()


@given(st.binary(max_size=30), st.sampled_from([0x10, 0x30, 0x82]))
def test_any_bytes_give_a_protocol_error_or_a_connect_that_can_be_passed_on(body, kind):
    assert not is_allowed(Packet(kind, b"\0\1\0\1" + body))
    with suppress(ProtocolError):
        connect = Connect.parse(Packet(kind, b"\0\4MQTT\4" + body))
        assert Connect.parse(connect.packet("id")) == connect


@given(st.none() | st.tuples(st.binary(), st.binary()), st.none() | st.text(), st.none() | st.text())
def test_a_connect_is_read_as_it_was_written(will, user, password):
    connect = Connect(60, will, user, password)
    assert Connect.parse(connect.packet("id")) == connect


def test_a_device_may_publish_only_as_itself_and_subscribe_only_to_what_is_sent_to_it():
    for levels in (*product(LEVELS, repeat=3), *product(LEVELS, repeat=4)):
        topic, is_plain = "/".join([ROOT, *levels]), not {"#", "", "a.b\n"} & set(levels)
        way = levels[0], len(levels)
        is_from_it = way in (("up", 3), ("peer", 4)) and levels[-2] == "a.b" and "+" not in levels
        is_to_it = (way, levels[1]) in ((("down", 3), "a.b"), (("down", 3), "_all"), (("peer", 4), "a.b"))
        assert is_allowed(publish(topic)) == (is_plain and is_from_it), topic
        assert is_allowed(subscribe(topic)) == (is_plain and is_to_it), topic


def test_all_that_the_protocol_uses_is_allowed_and_nothing_else():
    own = [f"{ROOT}/{each}" for each in ("down/a.b/+", "down/_all/+", "peer/a.b/+/+")]
    hello = f"{ROOT}/up/a.b/hello"
    assert all(map(is_allowed, [subscribe(*own), publish(hello, 0x3A), publish(f"{ROOT}/peer/c/a.b/alive")]))
    others = [
        subscribe(*own, "#"),
        subscribe(f"{ROOT}/down/+/+"),
        subscribe(*own, qos=2),
        subscribe(f"$share/g/{own[0]}"),
    ]
    others += [publish(hello, 0x31), publish(hello, 0x34), publish(f"{ROOT}/up/axb/hello"), publish(f"{hello}/more")]
    others += [publish("fedwatt/1/other/up/a.b/hello"), Connect(60, None, None, None).packet("_coordinator")]
    assert not any(map(is_allowed, others))


@given(st.lists(st.floats(0, 0.3), max_size=60))
def test_a_rate_never_allows_more_than_its_burst_and_its_refill(gaps_s):
    rate, now_s = rates.Rate(10, 5, 0), 0
    for allowed, gap_s in enumerate(gaps_s, start=1):
        now_s += gap_s
        if wait_s := rate.take(now_s):
            now_s += wait_s + 1e-9
            assert rate.take(now_s) == 0
        assert allowed <= 5 + 10 * now_s + 1e-6


def test_senders_are_counted_apart_and_only_so_many_are_remembered(monkeypatch):
    monkeypatch.setattr(rates, "MAX_SENDERS", 2)
    limits = rates.Rates(1e-9, 1)
    assert [limits.allows(sender) for sender in "aabaca" + "b"] == [True, False, True, False, True, False, True]


def test_the_idlest_guest_makes_room_and_members_are_spared():
    with ExitStack() as stack:
        server = stack.enter_context(listener.Listener("127.0.0.1", 0))
        server.max_guests = 2

        def connect():
            client = stack.enter_context(socket.create_connection(server.getsockname(), timeout=10))
            return client, stack.enter_context(server.accept()[0])

        _, member = connect()
        member.allow(60, is_member=True)
        (_, active), (idle_client, _) = connect(), connect()
        active.allow(60)
        late_client, late = connect()
        assert idle_client.recv(1) == b"" and [*server.connections.values()] == [member, active, late]
        server.abort_overdue(time.monotonic() + listener.FIRST_REQUEST_WITHIN_S)
        assert late_client.recv(1) == b"" and [*server.connections.values()] == [member, active]
        with pytest.raises(FedwattError, match=r"it is taken.*--page-port"):
            listener.Listener(*server.getsockname())


def test_the_files_urls_change_with_their_content_and_only_known_kinds_are_served(tmp_path):
    for name in "page/index.html", "page/a.css", "page/notes.py", "page/.hidden.js", "src/deep/b.js", "test/c.js":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{{ app }}")
    assets = Assets(tmp_path)
    app = assets.by_url[""].content.decode().removeprefix("./")
    assert assets.by_url.keys() == {"", f"{app}page/a.css", f"{app}src/deep/b.js"}
    (tmp_path / "src/deep/b.js").write_text("changed")
    assets.refresh()
    assert assets.by_url[assets.by_url[""].content.decode().removeprefix("./") + "src/deep/b.js"].content == b"changed"
    assert f"{app}page/a.css" not in assets.by_url
