"""Enrolment by code, against the Mosquitto that fedwatt configures."""

import base64
import json
import os
import pty
import select
import socket
import ssl
import stat
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.registrar import MAX_REQUESTS_PER_S, Registrar
from fedwatt_coordinator.fleet.supervisor import Supervisor, find_mosquitto
from fedwatt_wire import FedwattError
from fedwatt_wire.enrollment import code as codes
from fedwatt_wire.enrollment import enrolling, exchange
from fedwatt_wire.enrollment.code import Code
from fedwatt_wire.identity import Identity
from tests.support.brokers import free_port
from tests.support.fleet import Fleet, assert_one_message, command
from tests.support.samples import blobs
from tests.support.secured import ROOT, doctor
from tests.support.site import Site, certificate_in, days_left, on_both_listeners, renewal_tls
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not find_mosquitto(), reason="mosquitto is not installed")


def forms_of(secret):
    """Return the ways in which these bytes could be written, with Base64 at each of its three alignments."""
    in_base64 = [base64.b64encode(secret[skipped:])[:-4] for skipped in range(3)]
    return [secret, secret.hex().encode(), str(int.from_bytes(secret, "big")).encode(), *in_base64]


@contextmanager
def tapping(folder, code):
    """Yield a URL that leads to the broker, and the decrypted bytes that pass. It has the server's keys to do so."""
    register, authority, seen = folder.register(), folder.authority(), bytearray()
    front = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    front.load_cert_chain(folder.broker_folder / "broker.pem")
    back = authority.log_in(codes.x509_name(code.user), register.url()).tls

    def relay():
        with (
            suppress(OSError),
            front.wrap_socket(listener.accept()[0], server_side=True) as device,
            back.wrap_socket(socket.create_connection(("127.0.0.1", register.port)), server_hostname="127.0.0.1") as up,
        ):
            while True:
                for source in select.select([device, up], [], [])[0]:
                    source.settimeout(0.1)  # TLS may have received only a session ticket
                    with suppress(TimeoutError):
                        if not (data := source.recv(2**16)):
                            return
                        seen.extend(data)
                        (up if source is device else device).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"mqtts://127.0.0.1:{listener.getsockname()[1]}", seen


def test_a_device_enrols_and_trains_and_its_key_is_never_on_the_server_or_the_wire(tmp_path, mlp_bundle):
    (tmp_path / "server").mkdir()
    (tmp_path / "device").mkdir()
    with (
        closing(Fleet(tmp_path / "server", None, mlp_bundle.folder)) as server,
        closing(Fleet(tmp_path / "device", None, None)) as device,
    ):
        [url] = server.operate("init", "--host", "127.0.0.1", "--port", free_port())["brokers"]
        issued = server.operate("enroll", "a", "later", "--code")
        text, folder = issued["codes"]["a"], FleetFolder(server.folder / "fleet")
        assert issued["expires_unix_s"] == pytest.approx(time.time() + 86400, abs=600)
        server.task(local={"lr": 0.01}, server={"concurrency": 1}, stop={"max_versions": 2})
        coordinator = server.serve()
        coordinator.says("Mosquitto serves")

        with tapping(folder, Code.parse(text)) as (tap, seen):
            result = command("fedwatt-agent", "enroll", "--broker", tap, "--json", input=text, cwd=device.folder)
        assert result.returncode == 0, result.stderr
        identity = device.folder / json.loads(result.stdout)["identity"]
        assert list(device.folder.iterdir()) == [identity] and stat.S_IMODE(identity.stat().st_mode) == 0o600
        assert days_left(identity) == 365
        assert_one_message(command("fedwatt-agent", "enroll", text, cwd=tmp_path), "used already")

        status = server.operate("status")
        assert status["enrolled"] == ["a"] and list(status["code_expires_unix_s"]) == ["later"]
        assert status["certificate_expires_unix_s"] == {"a": json.loads(result.stdout)["expires_unix_s"]}
        assert "later's code is unused, and expires" in command("fedwatt", "status", cwd=server.folder).stdout
        device.data("a", *blobs(50, 0))
        device.agent("a", "--broker", url)
        coordinator.ends()
        assert server.outcomes() == {"accepted": 2}

    key = load_pem_private_key(identity.read_bytes(), None).private_numbers().private_value.to_bytes(32, "big")
    assert any(form in identity.read_bytes().replace(b"\n", b"") for form in forms_of(key)), "the search finds a key"
    assert b"signing_request" in seen and b"grant" in seen
    stored = b"".join(path.read_bytes() for path in server.folder.rglob("*") if path.is_file()).replace(b"\n", b"")
    for secret in [*forms_of(key), *forms_of(Code.parse(text).secret), text[9:40].encode()]:
        assert secret.replace(b"\n", b"") not in stored and secret not in seen


@on_both_listeners
def test_codes_that_are_used_expired_withdrawn_or_altered_are_refused(site, monkeypatch):
    def refusal(code):
        with pytest.raises(FedwattError) as error:
            enrolling.enroll(code, site.path / "again/new.fedwatt")
        return str(error.value)

    expired, replaced, used = site.code("late", valid_hours=1e-9), site.code("a"), site.code("a")
    enrolling.enroll(used, site.path / "a.fedwatt")
    assert "used already" in refusal(used)
    assert "replaced by a newer one" in refusal(replaced)
    withdrawn = site.code("b")
    site.folder.revoke(["b"])
    assert "withdrawn" in refusal(withdrawn)
    until(lambda: time.time() > expired.expires_unix_s)
    assert "this code expired on" in refusal(expired)

    assert "refused the code" in refusal(replace(expired, expires_unix_s=expired.expires_unix_s + 3600))
    assert "refused the code" in refusal(replace(site.code("c"), secret=bytes(16)))
    monkeypatch.setattr(codes, "GRACE_S", -60)
    assert "has expired" in refusal(site.code("d", valid_hours=1e-9))
    assert list(site.folder.register().enrolled) == ["a"]
    assert not list((site.path / "again").iterdir())


def test_of_several_devices_that_use_one_code_at_once_one_is_enrolled(site):
    code = site.code("a")
    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(enrolling.enroll, code, site.path / f"{n}/a.fedwatt") for n in range(4)]
    errors = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert len(errors) == 3 and all("used already" in error for error in errors)
    [path] = site.path.glob("*/a.fedwatt")
    assert site.connect(Identity.load(path).tls).is_in


def test_a_wrapped_code_may_be_pasted_at_the_prompt(site):
    def paste(text):
        keyboard, terminal = pty.openpty()
        with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
            keys.write(text.encode())
            return command("fedwatt-agent", "enroll", "--out", "keys/", "--json", stdin=stdin, cwd=site.path)

    lines = ["a:", *textwrap.wrap(site.code("a").text(), 72)]
    assert "characters are missing" in paste("\n".join(lines[:-1]) + "\n\n").stderr
    assert json.loads(paste("\n".join(lines) + "\n").stdout)["identity"] == "keys/a.fedwatt"


def test_a_code_is_not_shown_to_another_fleets_broker(site):
    other = FleetFolder(site.path / "other")
    other.init("default", ["127.0.0.1"], site.folder.register().port, None)
    with pytest.raises(FedwattError, match="its certificate does not verify"):
        enrolling.enroll(other.issue_codes(["a"])["a"], site.path / "a.fedwatt")


@on_both_listeners
def test_a_code_or_a_renewal_certificate_reaches_only_the_registrar(site):
    a, code = site.enroll("a"), site.code("b")
    coordinator, device = site.connect(site.folder.coordinator().tls), site.connect(a.tls)
    holders = {code.user: site.connect(code.route().tls), a.header.renewal.user: site.connect(renewal_tls(a))}
    for holder in holders.values():
        holder.say("up/a/hello", "up/b/hello", "down/a/assign", "down/_all/call", "peer/a/b/alive")
        holder.say(*(f"registrar/{user}/answer" for user in holders))
    device.say("up/a/chunk")
    assert coordinator.heard_before("up/a/chunk") == []
    coordinator.say("down/b/assign", "down/_all/call", "down/a/chunk")
    assert device.heard_before("down/a/chunk") == ["down/_all/call"]
    for user, holder in holders.items():
        holder.say(f"registrar/{user}/renew")
        assert holder.heard_before(f"registrar/{user}/answer") == []
    assert all(holder.heard.empty() for holder in holders.values())


def test_a_client_that_asks_too_often_is_ignored_and_holds_up_nobody(site):
    site.enroll("first")  # so the registrar is listening
    code = site.code("noisy")
    noisy, start_s = site.connect(code.route().tls), time.monotonic()
    for _ in range(200):
        noisy.paho.publish(f"{ROOT}/registrar/{code.user}/enroll", "[", qos=1)
    site.enroll("a")
    assert 0 < noisy.heard.qsize() <= MAX_REQUESTS_PER_S * (time.monotonic() - start_s + 2)


def test_enrolment_survives_a_crash_of_either_side(tmp_path, monkeypatch):
    with closing(Fleet(tmp_path, None, None)) as fleet:
        fleet.operate("init", "--host", "127.0.0.1", "--port", free_port())
        text, folder = fleet.operate("enroll", "a", "--code")["codes"]["a"], FleetFolder(tmp_path / "fleet")
        # Each side dies at the worst moment: the server once the code is spent, and the device once it has its answer.
        die = "lambda *_: __import__('os')._exit(9)"
        server = f"import fedwatt.cli, fedwatt_coordinator.fleet.registrar as r; r.await_broker = {die}"
        doomed = fleet.start(sys.executable, "-c", f"{server}; fedwatt.cli.main()", "broker")
        doomed.says("Mosquitto serves")
        device = f"import fedwatt_agent.cli, fedwatt_wire.enrollment.enrolling as e; e._certifies = {die}"
        first = fleet.start(sys.executable, "-c", f"{device}; fedwatt_agent.cli.main()", "enroll", text)
        doomed.ends(9)
        [member] = folder.register().members
        first.ends(1)
        assert "run this again, with the same code" in first.output

        fleet.start("fedwatt", "broker").says("Mosquitto serves")
        fleet.start(*first.args).ends(9)
        assert not (tmp_path / "a.fedwatt").exists()
        fleet.start("fedwatt-agent", "enroll", text).ends()
        assert folder.register().members == (member,)
        assert f"{certificate_in(tmp_path / 'a.fedwatt').serial_number:x}" == member.serial
        assert not list(tmp_path.glob(".*"))
        status, checks = doctor(tmp_path, "a")
        assert status == 0 and "renews itself" in checks["certificate"]["message"]


def test_a_broker_without_a_registrar_is_named_and_a_second_registrar_takes_over(tmp_path, monkeypatch):
    with closing(Site(tmp_path, False)) as site, Supervisor(site.folder).running():
        code = site.code("a")
        with monkeypatch.context() as patch, pytest.raises(FedwattError, match="registrar does not answer"):
            patch.setattr(exchange, "ANSWER_WITHIN_S", 0.5)
            enrolling.enroll(code, tmp_path / "a.fedwatt")
        with Registrar(site.folder).running():
            enrolling.enroll(code, tmp_path / "a.fedwatt")
            site.services.enter_context(Registrar(site.folder).running())
            site.enroll("b")
        site.enroll("c")
        assert list(site.folder.register().enrolled) == ["a", "b", "c"]


def test_only_an_earlier_identity_of_the_same_device_is_overwritten(site):
    a = site.enroll("a")
    code, before = site.code("b"), a.path.read_bytes()
    with pytest.raises(FedwattError, match="exists already"):
        enrolling.enroll(code, a.path)
    assert a.path.read_bytes() == before and "b" in site.folder.register().unused_codes
    site.folder.revoke(["a"])
    assert site.connect(site.enroll("a").tls).is_in
    assert enrolling.enroll(code, a.path, replaces=True).header.name == "b"


def test_bad_options_get_one_message(tmp_path):
    FleetFolder(tmp_path / "fleet").init("default", ["localhost"], 1, None)
    for options, cause in {"--out=x": "--out", "--valid-hours=nan": "above 0", "--websockets": "--wss-port"}.items():
        assert_one_message(command("fedwatt", "enroll", "a", "--code", options, cwd=tmp_path), cause)
    line = command("fedwatt", "enroll", "a", "--code", cwd=tmp_path).stdout
    assert_one_message(command("fedwatt-agent", "enroll", line[:-9], cwd=tmp_path), "not a whole enrolment code")
    assert_one_message(command("fedwatt-agent", "enroll", line, "--out", "/proc/a", cwd=tmp_path), "--out")
    mistaken = command("fedwatt-agent", "run", "--identity", line, "--data", "a.npz", cwd=tmp_path)
    assert_one_message(mistaken, "fedwatt-agent enroll CODE")
    assert line[20:60] not in mistaken.stderr
