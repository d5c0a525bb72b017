"""Enrolment by code, renewal and revocation, against the Mosquitto that fedwatt configures."""

import base64
import json
import os
import pty
import select
import signal
import socket
import ssl
import stat
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key

import fedwatt
from fedwatt_coordinator.fleet import admission, reloading, supervisor
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.registrar import MAX_REQUESTS_PER_S, Registrar
from fedwatt_coordinator.fleet.supervisor import Supervisor, await_broker, find_mosquitto
from fedwatt_wire import FedwattError
from fedwatt_wire.client_tls import client_tls
from fedwatt_wire.enrollment import code as codes
from fedwatt_wire.enrollment import enrolling, exchange, renewal
from fedwatt_wire.enrollment.code import Code
from fedwatt_wire.enrollment.renewal import Renewer
from fedwatt_wire.identity import Identity
from fedwatt_wire.link import Link
from fedwatt_wire.topics import Topics
from tests.support.brokers import free_port
from tests.support.fleet import BIN, Fleet, assert_one_message, command
from tests.support.samples import blobs
from tests.support.secured import ROOT, Client, doctor
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not find_mosquitto(), reason="mosquitto is not installed")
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


@pytest.fixture
def site(tmp_path, request):
    with closing(Site(tmp_path, getattr(request, "param", "") == "wss")) as site:
        site.start()
        yield site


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


def test_a_running_agent_renews_by_itself_and_keeps_its_session(site, mlp_bundle):
    with closing(Fleet(site.path, None, mlp_bundle.folder)) as fleet:
        fleet.data("a", *blobs(50, 0))
        fleet.task(local={"lr": 0.001, "steps": 10**9}, server={"concurrency": 1}, stop={"max_versions": 1})
        fleet.serve()
        with lasting(6):
            path = site.enroll("a").path
            first, agent = certificate_in(path), fleet.agent("a")
            until(lambda: fleet.sessions("a"))
            during = certificate_in(path)
            until(lambda: certificate_in(path) != during)
            renewed = certificate_in(path)
        assert (renewed.subject, renewed.public_key()) == (first.subject, first.public_key())
        until(lambda: days_left(path) == 365)
        assert [row["outcome"] for row in fleet.sessions("a")] == ["running"]
        assert agent.output.count("is connected") == 1

        assert fleet.operate("revoke", "a")["broker_running"]
        until(lambda: fleet.sessions("a")[0]["detail"] == "it was revoked")
        agent.says("revoked")


@on_both_listeners
def test_a_device_that_was_off_past_expiry_gets_back(site):
    with lasting(-60):
        a, b = site.enroll("a"), site.enroll("b")
    assert not site.connect(a.tls).is_in
    with closing(Fleet(site.path, None, None)) as fleet:
        fleet.data("a", *blobs(50, 0))
        fleet.agent("a").says("is connected")
    with fedwatt.Agent(data=blobs(50, 1), identity=b.path, state=site.path / "state-b"):
        assert days_left(a.path) == days_left(b.path) == 365


@pytest.mark.parametrize("clock_s", [0, 2**33])
def test_an_expired_link_that_waits_for_its_broker_gets_back_whatever_its_clock(site, monkeypatch, clock_s):
    with lasting(-60):
        a = site.enroll("a")
    site.services.close()
    monkeypatch.setattr(renewal, "time", SimpleNamespace(time=lambda: clock_s))
    asked = threading.Event()

    def ask(*arguments):
        if not asked.is_set():  # the request at the start, while the broker is down
            asked.set()
            raise FedwattError("no broker")
        return exchange.ask(*arguments)

    monkeypatch.setattr(renewal, "ask", ask)
    with closing(Link(a.broker(), Topics(), "a", "a")) as link:
        link.keep_trying()
        assert asked.wait(30)
        site.start()
        until(lambda: link.take(0.1) and link.is_online)
    assert days_left(a.path) == 365


def test_a_read_only_identity_is_renewed_in_memory_and_without_cryptography(site):
    if os.geteuid():
        pytest.skip("a read-only mount needs root")
    (site.path / "keys").mkdir()
    with lasting(-60):
        path = enrolling.enroll(site.code("a"), site.path / "keys/a.fedwatt").path
    (site.path / "a.fedwatt").symlink_to(path)
    program = "import sys, fedwatt_agent.cli; sys.modules['cryptography'] = None; fedwatt_agent.cli.main()"
    mount = 'mount --bind keys keys && mount -o remount,bind,ro keys && exec "$@"'
    with closing(Fleet(site.path, None, None)) as fleet:
        fleet.data("a", *blobs(50, 0))
        fleet.wrapper = ["unshare", "--mount", "sh", "-c", mount, "sh"]
        agent = fleet.start(
            BIN / "python", "-c", program, "run", "--identity", "a.fedwatt", "--data", "a.npz", "--state", "s"
        )
        agent.says("is connected")
        assert "fetched at each start" in agent.output and days_left(path) == 0

    [member] = site.folder.register().members
    os.chown(path, 1234, 1234)
    assert Renewer(Identity.load(site.path / "a.fedwatt")).renew()
    assert days_left(path) == 365 and path.stat().st_uid == 1234 and (site.path / "a.fedwatt").is_symlink()
    assert site.folder.register().members == (member,), "it got the same certificate again"


def test_a_renewal_does_not_overwrite_another_identity(site):
    with lasting(-60):
        a = site.enroll("a")
    site.enroll("b").path.replace(a.path)
    with pytest.raises(FedwattError, match="its key has changed"):
        Renewer(a).renew()
    assert Identity.load(a.path).header.name == "b"


@on_both_listeners
def test_a_revoked_device_loses_its_connections_and_every_certificate(site):
    with lasting(3600):
        code = site.code("a")
        earlier = enrolling.enroll(code, site.path / "a.fedwatt")
    latest, other = Identity.load(earlier.path), site.enroll("b")
    assert Renewer(latest).renew()
    [by_file] = site.folder.enroll(["c"], site.path).values()
    revoked_tls = [latest.tls, earlier.tls, renewal_tls(latest), code.route().tls, Identity.load(by_file).tls]
    live = [site.connect(tls) for tls in revoked_tls[1:]]
    b, coordinator = site.connect(other.tls), site.connect(site.folder.coordinator().tls)
    assert all(client.is_in for client in live)
    broker = site.broker_process()

    site.folder.revoke(["a", "c"])
    assert await_broker(site.folder)
    until(lambda: all(client.is_out for client in live))
    assert not any(site.connect(tls).is_in for tls in revoked_tls)
    with pytest.raises(FedwattError, match="revoked"):
        Renewer(latest).renew()
    assert broker.is_running() != site.is_web, "only a WebSocket listener needs a restart"
    if not site.is_web:
        b.say("up/b/hello")
        assert coordinator.heard_before("up/b/hello") == [] and not b.is_out and not coordinator.is_out
    assert not Renewer(other).renew()


def test_a_refusal_is_reported_even_if_the_broker_hangs_up_before_the_first_write(site):
    a = site.enroll("a")
    site.folder.revoke(["a"])
    assert await_broker(site.folder)
    address = "127.0.0.1", site.folder.register().port
    with (
        a.tls.wrap_socket(socket.create_connection(address), server_hostname=address[0]) as connection,
        pytest.raises(ssl.SSLError, match="CERTIFICATE_REVOKED"),
    ):
        until(lambda: not connection.send(b"\x10"))


@pytest.mark.parametrize(
    ("module", "name", "value"), [(signal, "SIGHUP", signal.SIGCONT), (reloading, "EVICT_WITHIN_S", 0)]
)
def test_a_broker_is_restarted_to_revoke_if_a_reload_fails_or_takes_too_long(site, monkeypatch, module, name, value):
    a = site.enroll("a")
    live = site.connect(a.tls)
    broker = site.broker_process()
    monkeypatch.setattr(module, name, value)
    site.folder.revoke(["a"])
    assert await_broker(site.folder) and not broker.is_running()
    until(lambda: live.is_out)
    assert not site.connect(a.tls).is_in


def test_a_change_counts_as_applied_only_once_the_broker_has_reloaded(site):
    """Mosquitto forgets a SIGHUP that comes while it reloads, which would leave a new device without access rules."""
    broker = site.broker_process()
    broker.suspend()
    try:
        site.folder.enroll(["a"], site.path)
        with ThreadPoolExecutor(1) as pool:
            applied = pool.submit(await_broker, site.folder)
            time.sleep(10 * supervisor.POLL_S)
            assert not applied.done()
            broker.resume()
            assert applied.result() and broker.is_running()
    finally:
        broker.resume()


def test_reloads_leave_a_websocket_listener_working(tmp_path, monkeypatch, caplog):
    """With a revocation list on that listener, Mosquitto 2.0.11 frees TLS settings that are still in use."""
    monkeypatch.setenv("MALLOC_PERTURB_", "165")  # glibc then overwrites freed memory, so that using it crashes
    with closing(Site(tmp_path, is_web=True)) as site:
        site.start()
        tls = Identity.load(site.folder.enroll(["a"], tmp_path)["a"]).tls
        for name in "bcd":
            assert await_broker(site.folder)
            client = site.connect(tls)
            assert client.is_in
            site.code(name)  # which reloads the broker
            assert await_broker(site.folder)
            client.paho.disconnect()
            time.sleep(0.3)  # the settings are freed once the broker has closed its last connection
        assert site.connect(tls).is_in
    assert "Mosquitto ended" not in caplog.text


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
