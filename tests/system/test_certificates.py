"""Renewal and revocation, against the Mosquitto that fedwatt configures."""

import os
import signal
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

import fedwatt
from fedwatt_coordinator.fleet import reloading, supervisor
from fedwatt_coordinator.fleet.supervisor import await_broker, find_mosquitto
from fedwatt_wire import FedwattError
from fedwatt_wire.enrollment import enrolling, exchange, renewal
from fedwatt_wire.enrollment.renewal import Renewer
from fedwatt_wire.identity import Identity
from fedwatt_wire.link import Link
from fedwatt_wire.topics import Topics
from tests.support.fleet import BIN, Fleet
from tests.support.samples import blobs
from tests.support.site import Site, certificate_in, days_left, lasting, on_both_listeners, renewal_tls
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not find_mosquitto(), reason="mosquitto is not installed")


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
