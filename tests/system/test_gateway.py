"""The page's address, over TLS and in front of a real Mosquitto: its files, its API and its limits."""

import asyncio
import gzip
import http.client
import json
import logging
import re
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fedwatt_coordinator.gateway import api, listener, service, vendor
from fedwatt_coordinator.gateway.assets import web_folder
from fedwatt_coordinator.gateway.certificate import trial_certificate
from tests.support.gateway import OPERATOR, Visitor, WebClient, code_of, web_fleet
from tests.support.waiting import until

PASSWORD = "a-password-of-22-chars"


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    home = tmp_path_factory.mktemp("web")
    (home / "sample.npz").write_bytes(b"rows")
    with web_fleet(home, samples={"sampler": home / "sample.npz"}) as running:
        yield running


def connect(web):
    return web.tls.wrap_socket(socket.create_connection(("127.0.0.1", web.port), 30), server_hostname="127.0.0.1")


def test_the_page_is_isolated_and_its_files_are_compressed_and_cached_for_good(web):
    page = web.request()
    policy = page.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and not re.search(r"'unsafe|\*|http", policy)
    assert (
        page.headers["Cross-Origin-Embedder-Policy"] == "require-corp" and page.headers["Cache-Control"] == "no-cache"
    )
    app, wasm = re.search(r"app/\w+/", page.body.decode())[0], "ort-wasm-simd-threaded.wasm"
    files = {
        f"{app}src/arrays.js": (web_folder() / "src/arrays.js", "text/javascript"),
        f"vendor/{vendor.VERSION}/{wasm}": (vendor.require() / wasm, "application/wasm"),
    }
    for url, (path, media_type) in files.items():
        packed, plain = (web.request(url, headers={"Accept-Encoding": each}) for each in ("br, gzip", "gzip;q=0"))
        assert gzip.decompress(packed.body) == plain.body == path.read_bytes()
        assert packed.headers.get_content_type() == media_type and "immutable" in packed.headers["Cache-Control"]
        assert packed.headers["Cross-Origin-Opener-Policy"] == "same-origin"


def test_nothing_else_is_there(web):
    app, files = re.search(r"app/\w+/", web.request().body.decode())[0], f"vendor/{vendor.VERSION}/"
    paths = ["metrics", "healthz", "update", "sessions", "plotly.js", "fleet.json", "mqtt", "api/", "api/join/", app]
    paths += [f"{app}src/", f"{app}page/index.html", f"{app}package.json", f"{app}src/../package.json", files]
    paths += [f"{files}..%2flock", f"{files}../lock", f"{files}NOTICE.txt.gz", "app/0/src/arrays.js", "%00", "/"]
    assert {path: web.request(path).status for path in paths} == dict.fromkeys(paths, 404)
    assert web.request("api/join").status == web.request("", b"{}").status == 405
    preflight = web.request("api/join", method="OPTIONS")
    assert preflight.status == 204 and preflight.headers["Access-Control-Allow-Origin"] == "*"


def test_a_link_is_spent_only_by_joining_and_the_answer_can_be_had_again(web, caplog):
    caplog.set_level(logging.DEBUG)
    code = code_of(web.link("sampler"))
    preview = {
        "operator": OPERATOR,
        "fleet": "default",
        "name": "sampler",
        "has_sample": True,
        "task": None,
        "tasks": [],
    }
    assert web.post("preview", code=code.upper()) == preview
    assert web.post("join", code=code, password="short")["reason"] == "malformed"
    assert web.post("sample", code=code)["reason"] == web.post("leave", code=code)["reason"] == "malformed"
    joined = web.post("join", code=code, password=PASSWORD)
    login = {"user": joined["user"], "password": PASSWORD}
    assert web.post("join", code=code, password=PASSWORD) == joined
    assert web.post("preview", **login) == web.post("preview", code=code, password=PASSWORD) == preview
    assert web.request("api/sample", json.dumps(login).encode()).body == b"rows"
    assert web.post("leave", user=joined["user"], password="x" * 22)["reason"] == "unknown"
    with closing(WebClient(joined | login | {"broker": f"wss://127.0.0.1:{web.port}/mqtt"}, web.tls)) as client:
        assert client.is_in and web.post("leave", **login) == {}
        until(lambda: client.is_out)
    assert web.post("preview", **login)["reason"] == "revoked" and "sampler" in web.folder.register().revoked
    assert "sampler joined" in caplog.text and code not in caplog.text and PASSWORD not in caplog.text


def test_each_dead_link_has_its_own_message(web):
    links = {"used": web.link("used"), "full": web.link("full", 1), "revoked": web.link("revoked", 5)}
    links |= {"expired": web.link("expired", expires_unix_s=int(time.time())), "unknown": f"{web.url}#abc"}
    member = web.join(links["used"])
    web.join(links["full"])
    web.revoke("revoked")
    messages = set()
    for reason, link in links.items():
        answer = web.post("join", code=code_of(link), password=PASSWORD)
        assert answer == web.post("preview", code=code_of(link)) and answer["reason"] == reason
        messages.add(answer["message"])
    assert len(messages) == len(links)
    assert web.post("sample", user=member["user"], password=member["password"])["reason"] == "no_sample"


def test_a_crowd_never_exceeds_its_invitation_while_the_operator_enrols_others(web):
    code = code_of(web.link("crowd", 30))
    with ThreadPoolExecutor(50) as pool:
        joining = [pool.submit(web.post, "join", code=code, password=f"{PASSWORD}{each % 45}") for each in range(50)]
        web.enroll("jetson")
    answers = [each.result() for each in joining]
    names = {f"crowd-{number}" for number in range(1, 31)}
    assert {answer.get("name") or answer["reason"] for answer in answers} == names | {"full"}
    assert answers[:5] == answers[45:]
    enrolled = web.folder.register().enrolled
    assert "jetson" in enrolled and {name for name in enrolled if name.startswith("crowd")} == names


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"null", b'{"code": 1}', b"\xff", b"[" * 4000, b" " * 5000 + b"{}"], ids=len
)
def test_a_bad_body_is_refused(web, body):
    reply = web.request("api/preview", body)
    assert (reply.status, json.loads(reply.body)["reason"]) == (400, "malformed")


def test_wrong_codes_do_not_use_up_the_allowance_of_a_right_one_at_the_same_address(web):
    def preview(code, address="192.0.2.1"):
        return web.request("api/preview", json.dumps({"code": code}).encode(), {"X-Forwarded-For": address}).status

    link = web.link("patient")
    with ThreadPoolExecutor(20) as pool:
        statuses = []
        while 429 not in statuses:
            statuses += pool.map(preview, ["wrong"] * 20)
            assert len(statuses) < 20 * api.REQUEST_BURST
        flood = [pool.submit(preview, "wrong") for _ in range(20)]
        assert {preview(code_of(link)) for _ in range(20)} == {200} and preview("wrong", "192.0.2.2") == 403
    assert {each.result() for each in flood} <= {403, 429} and statuses.count(403) >= api.REQUEST_BURST


def test_connections_that_stall_are_closed_and_hold_nobody_up(web, monkeypatch):
    with connect(web) as download:  # it never reads
        download.sendall(
            f"GET /vendor/{vendor.VERSION}/ort-wasm-simd-threaded.wasm HTTP/1.1\r\nHost: a\r\n\r\n".encode()
        )
        assert web.request().status == 200
    monkeypatch.setattr(api, "BODY_WITHIN_S", 0.1)
    with connect(web) as body:
        body.sendall(b"POST /api/join HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
        assert body.recv(12) == b"HTTP/1.1 400"
    monkeypatch.setattr(listener, "FIRST_REQUEST_WITHIN_S", 2)
    with connect(web) as head, socket.create_connection(("127.0.0.1", web.port), 30) as silent:
        head.sendall(b"GET / HTTP/1.1\r\n")
        assert silent.recv(1) == head.recv(1) == b""


def test_a_response_is_not_over_while_much_of_it_is_still_to_be_sent(tmp_path, monkeypatch):
    """Its connection would be closed as idle, and a slow phone would lose the rest. Here the phone pauses."""
    monkeypatch.setattr(service, "KEEP_ALIVE_S", 0.1)
    monkeypatch.setattr(asyncio.constants, "SSL_SHUTDOWN_TIMEOUT", 0.1, raising=False)  # Python 3.10 has none
    (sample := tmp_path / "sample.npz").write_bytes(bytes(480_000))
    with web_fleet(tmp_path, samples={"a": sample}) as web, socket.socket() as phone:
        identity = web.join(web.link("a"))
        accept = listener.Listener.accept

        def accept_with_the_buffer_of_a_slow_link(self):
            connection, peer = accept(self)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**14)
            return connection, peer

        monkeypatch.setattr(listener.Listener, "accept", accept_with_the_buffer_of_a_slow_link)
        phone.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**14)
        phone.connect(("127.0.0.1", web.port))
        with closing(http.client.HTTPConnection("127.0.0.1")) as client:
            client.sock = web.tls.wrap_socket(phone, server_hostname="127.0.0.1")
            client.request("POST", "/api/sample", json.dumps({key: identity[key] for key in ("user", "password")}))
            response = client.getresponse()
            time.sleep(1)
            assert response.read() == sample.read_bytes()


def test_a_renewed_certificate_is_taken_up_and_a_damaged_one_is_not(tmp_path, caplog):
    def is_served_to(visitor):
        try:
            return visitor.request().status == 200
        except OSError as error:
            assert isinstance(error.reason, ssl.SSLCertVerificationError)
            return False

    with web_fleet(tmp_path) as web:
        renewed = trial_certificate(["127.0.0.1"])
        web.certificate.write_bytes(renewed[:700])
        until(lambda: "keeps its earlier certificate" in caplog.text)
        assert is_served_to(web)
        web.certificate.write_bytes(renewed)
        until(lambda: is_served_to(Visitor(web.url, web.certificate)))
        assert not is_served_to(web)
