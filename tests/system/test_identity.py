"""Enrolment, against the Mosquitto that fedwatt configures."""

import json
import socket
import ssl
import stat
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.register import Member
from fedwatt_coordinator.fleet.supervisor import Supervisor, await_broker, find_mosquitto
from fedwatt_wire import FedwattError
from fedwatt_wire.broker import Broker, tls_from_files
from fedwatt_wire.identity import Identity
from fedwatt_wire.link import Link
from fedwatt_wire.schema import to_json
from fedwatt_wire.topics import Topics
from tests.support.brokers import free_port
from tests.support.fleet import Fleet, assert_one_message, command
from tests.support.samples import blobs
from tests.support.secured import Client, doctor
from tests.support.waiting import is_gone, until

pytestmark = pytest.mark.skipif(not find_mosquitto(), reason="mosquitto is not installed")


@pytest.fixture(params=["mqtts", "wss"])
def served(tmp_path, request):
    """A running fleet with the devices a and b, and a way to connect."""
    folder, clients = FleetFolder(tmp_path / "the fleet"), []
    register = folder.init("default", ["127.0.0.1"], free_port(), free_port())
    folder.enroll(["a", "b"], tmp_path)

    def connect(who, **options):
        tls = who if isinstance(who, ssl.SSLContext) else Identity.load(tmp_path / f"{who}.fedwatt").tls
        clients.append(Client(register.url(request.param == "wss"), tls, **options))
        return clients[-1]

    with Supervisor(folder).running():
        yield folder, connect
    for client in clients:
        client.paho.loop_stop()


def test_a_device_speaks_only_as_itself_and_hears_only_its_own(served):
    folder, connect = served
    coordinator, a = connect(folder.coordinator().tls), connect("a")
    ids = [folder.register().enrolled["a"].user, "default.a", "_coordinator"]
    for client_id in ids:
        b = connect("b", client_id=client_id)
    b.say("up/a/offer", "down/a/assign", "down/b/assign", "down/_all/call", "down/_coordinators/claim")
    b.say("peer/a/a/alive", "peer/b/a/alive", "up/b/a/offer", "peer/a/b/alive", "up/b/hello")
    assert coordinator.heard_before("up/b/hello") == []
    a.say("up/a/chunk")
    assert coordinator.heard_before("up/a/chunk") == []
    coordinator.say("down/a/chunk", "down/_all/call")
    assert a.heard_before("down/_all/call") == ["peer/a/b/alive", "down/a/chunk"]
    assert b.heard_before("down/_all/call") == []


def test_clients_that_are_not_enrolled_are_refused(served, tmp_path):
    folder, connect = served
    authority, other = folder.broker_folder / "authority.crt", FleetFolder(tmp_path / "other")
    other.init("default", ["127.0.0.1"], 1, None)
    [foreign] = other.enroll(["a"], tmp_path / "foreign").values()
    for certificate in None, foreign, folder.broker_folder / "broker.pem":
        assert not connect(tls_from_files(authority, certificate, None)).is_in
    assert not connect(Identity.load(foreign).tls).is_in
    assert connect("a").is_in


def test_a_revoked_device_is_cut_off_and_stays_out_when_its_name_is_used_again(served, tmp_path):
    folder, connect = served
    old_tls = Identity.load(tmp_path / "a.fedwatt").tls
    old = connect(old_tls)
    folder.revoke(["a"])
    assert await_broker(folder)
    until(lambda: old.is_out)

    coordinator = connect(folder.coordinator().tls)
    folder.enroll(["a"], tmp_path)
    assert await_broker(folder)
    new, old = connect("a"), connect(old_tls)
    assert not old.is_in
    new.say("up/a/hello")
    assert coordinator.heard_before("up/a/hello") == []
    coordinator.say("down/a/chunk", "down/_all/call")
    assert new.heard_before("down/_all/call") == ["down/a/chunk"]
    assert old.heard.empty()


@pytest.fixture
def web_fleet(tmp_path):
    """A fleet with the devices a and b on WebSockets. No coordinator runs."""
    folder = FleetFolder(tmp_path / "fleet")
    folder.init("default", ["127.0.0.1"], free_port(), free_port())
    folder.enroll(["a", "b"], tmp_path, over_websockets=True)
    return folder


def test_a_revoked_device_on_websockets_is_told_so(web_fleet, tmp_path):
    with closing(Fleet(tmp_path, None, None)) as fleet, Supervisor(web_fleet).running():
        fleet.data("a", *blobs(50, 0))
        running = fleet.agent("a")
        running.says("is connected")
        web_fleet.revoke(["a"])
        assert await_broker(web_fleet)
        until(lambda: "revoked" in running.output or running.output.count("is connected") > 1)
        assert running.output.count("is connected") == 1
        running.kill()

        restarted = fleet.agent("a")
        restarted.ends(1)
        assert "revoked" in restarted.output and "is connected" not in restarted.output
        status, checks = doctor(tmp_path, "a")
        assert status == 1 and "revoked" in checks["broker"]["message"]
        status, checks = doctor(tmp_path, "b")
        assert (status, checks["broker"]["status"], checks["coordinator"]["status"]) == (0, "ok", "note")


def test_doctor_fails_a_device_that_a_broker_admits_but_mutes(web_fleet, tmp_path, start_mosquitto):
    web_fleet.revoke(["a"])
    files, port = web_fleet.broker_folder, web_fleet.register().wss_port
    start_mosquitto(
        f"acl_file {files}/access.acl\nlistener {port} 127.0.0.1\nprotocol websockets\nsocket_domain ipv4\n"
        f"cafile {files}/authority.crt\ncertfile {files}/broker.pem\nkeyfile {files}/broker.pem\n"
        "require_certificate true\nuse_identity_as_username true"
    )
    status, checks = doctor(tmp_path, "a")
    assert status == 1 and "revoked" in checks["broker"]["message"]


def test_many_revocations_do_not_lock_out_the_others(web_fleet, tmp_path):
    """A client takes at most 100 kB of certificates, and the copy of the authority that lists them is larger."""
    register = web_fleet.register()
    revoked = tuple(Member(f"d{n}", f"{n:064}", f"{n:x}", is_revoked=True) for n in range(1, 1500))
    web_fleet.register_file.write_text(to_json(replace(register, members=register.members + revoked)))
    broker = Identity.load(tmp_path / "b.fedwatt").broker()
    with Supervisor(web_fleet).running(), closing(Link(broker, Topics(), "b", "b")) as link:
        link.open(reconnects=False)
        assert link.is_online


def test_an_existing_broker_takes_certificate_files(tmp_path):
    folder = FleetFolder(tmp_path / "fleet")
    url = folder.init("default", ["localhost"], free_port(), None).url()
    [both] = folder.enroll(["a"], tmp_path).values()
    key = both.read_text().index("-----BEGIN PRIVATE")
    (tmp_path / "cert.pem").write_text(both.read_text()[:key].partition("\n")[2])
    (tmp_path / "key.pem").write_text(both.read_text()[key:])

    def log_in(*files):
        tls = tls_from_files(folder.broker_folder / "authority.crt", *files)
        with closing(Link(Broker.parse(url, tls=tls), Topics(), "a", "a")) as link:
            link.open()
            return link.is_online

    with Supervisor(folder).running():
        assert log_in(tmp_path / "cert.pem", tmp_path / "key.pem")
        with pytest.raises(FedwattError, match=r"certificate required.*--identity"):
            log_in(None, None)
        with pytest.raises(FedwattError, match="--key"):
            log_in(tmp_path / "cert.pem", None)


def test_a_fleet_trains_on_after_a_revocation_and_a_killed_broker(tmp_path, mlp_bundle):
    with closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet:
        fleet.operate("init", "--host", "127.0.0.1", "--port", free_port(), "--wss-port", free_port())
        fleet.operate("enroll", "a", "slow")
        fleet.operate("enroll", "web", "--websockets")
        secret = [tmp_path / "a.fedwatt", *(path for path in tmp_path.glob("fleet/**/*") if path.is_file())]
        assert {stat.S_IMODE(path.stat().st_mode) for path in secret} == {0o600}
        secret[0].chmod(0o644)
        fleet.task(
            devices={"slow": {"steps": 10**9}},
            local={"lr": 0.001},
            server={"concurrency": 3},
            stop={"max_versions": 10**6},
        )
        agents = {}
        for seed, name in enumerate(["a", "web", "slow"]):
            fleet.data(name, *blobs(50, seed))
            agents[name] = fleet.agent(name)
        coordinator = fleet.serve("--log-format", "json")
        until(lambda: fleet.sessions("slow"))
        agents["a"].says("is connected")
        assert stat.S_IMODE(secret[0].stat().st_mode) == 0o600
        second = fleet.start("fedwatt", "serve", "task.toml", "--out", "other")
        second.ends(1)
        assert "another coordinator" in second.output

        assert fleet.operate("revoke", "slow")["broker_running"]
        agents["slow"].says("certificate revoked")
        until(lambda: fleet.sessions("slow")[0]["detail"] == "it was revoked")
        assert fleet.operate("status")["revoked"] == ["slow"]
        [broker] = psutil.Process(coordinator.pid).children()
        broker.kill()
        coordinator.says("starting it again")
        before = len(fleet.sessions("web"))
        until(lambda: any(row["outcome"] == "accepted" for row in fleet.sessions("web")[before:]))

        [broker] = psutil.Process(coordinator.pid).children()
        coordinator.kill()
        until(lambda: is_gone(broker))
        lines = [json.loads(line) for line in coordinator.output.splitlines()]
        assert {"event": "version", "version": 1, "level": "info"}.items() <= next(
            line for line in lines if line.get("version") == 1 and line["event"] == "version"
        ).items()
        assert secret[0].read_text().splitlines()[-3] not in fleet.output
        agents["slow"].kill()
        assert_one_message(command("fedwatt", "enroll", "a", cwd=tmp_path), "enrolled already")


@pytest.mark.parametrize(
    "name", ["<b>a</b>", "a/b", "../a", "#", "+", "CN=a", "a\nuser b", "_coordinator", "", "a" * 65]
)
def test_a_name_with_special_characters_is_refused_and_nothing_is_written(tmp_path, name):
    folder = FleetFolder(tmp_path / "fleet")
    folder.init("default", ["localhost"], 1, None)
    with pytest.raises(FedwattError, match="letters, digits"):
        folder.enroll(["fine", name], tmp_path / "out")
    assert not folder.register().members
    assert not (tmp_path / "out").exists()


def test_init_again_keeps_the_authority_and_the_devices(tmp_path):
    def run(*arguments):
        return command("fedwatt", *arguments, cwd=tmp_path)

    assert_one_message(run("enroll", "a"), "fedwatt init")
    assert_one_message(run("init", "--host", "mqtts://localhost:1"), "--host")
    run("init", "--host", "LocalHost", "--port", 1)
    run("enroll", "a" * 64)
    assert_one_message(run("revoke", "b"), "'b'")
    port = free_port()
    assert "still look for" in run("init", "--port", port).stderr
    identity = Identity.load(tmp_path / f"{'a' * 64}.fedwatt")
    (tmp_path / "fleet").rename(tmp_path / "moved")
    with Supervisor(folder := FleetFolder(tmp_path / "moved")).running():
        with closing(Client(f"mqtts://localhost:{port}", identity.tls).paho.socket()) as connection:
            assert connection.getpeercert()
        FleetFolder(tmp_path / "twin").init("default", ["localhost"], port, None)
        assert_one_message(run("broker", "--fleet-dir", "twin"), "in use", "--port")
    assert not await_broker(folder)


def test_a_broker_that_is_killed_as_it_starts_gets_two_more_tries(tmp_path, monkeypatch):
    folder = FleetFolder(tmp_path / "fleet")
    folder.init("default", ["127.0.0.1"], port := free_port(), None)
    script = f'echo >> "$0.tries"; [ $(wc -l < "$0.tries") -le 5 ] && kill -9 $$; exec {find_mosquitto()} "$@"'
    (tmp_path / "mosquitto").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "mosquitto").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(FedwattError, match="ended by signal 9"), Supervisor(folder).running():
        pass
    with Supervisor(folder).running(), socket.create_connection(("127.0.0.1", port)):
        assert len((tmp_path / "mosquitto.tries").read_text()) == 6


def test_a_mosquitto_that_is_built_without_websockets_is_named_as_the_cause(web_fleet, tmp_path, monkeypatch):
    """The stand-in prints what conda-forge's 2.0.20 does."""
    (tmp_path / "mosquitto").write_text("#!/bin/sh\necho '1: Error: Websockets support not available.'; exit 3\n")
    (tmp_path / "mosquitto").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(FedwattError, match=r"has WebSockets.*--wss-port 0"), Supervisor(web_fleet).running():
        pass


def test_a_change_that_the_broker_cannot_take_is_undone(tmp_path):
    folder = FleetFolder(tmp_path / "fleet")
    before = folder.init("default", ["localhost"], free_port(), None)
    (folder.broker_folder / "conf.d/quiet.conf").write_text("log_type error\n")
    with Supervisor(folder).running(), socket.create_server(("127.0.0.1", 0)) as taken:
        changed = command("fedwatt", "init", "--port", taken.getsockname()[1], cwd=tmp_path)
        assert_one_message(changed, "in use", "Nothing was changed")
        assert folder.register() == before
        assert await_broker(folder)
    folder.register_file.unlink()
    assert_one_message(command("fedwatt", "init", cwd=tmp_path), "restore it")


@pytest.mark.parametrize("change", [lambda text: text[:-80], lambda text: text[5:], lambda text: "", str.lower])
def test_a_damaged_identity_is_named_and_not_quoted(tmp_path, change):
    folder = FleetFolder(tmp_path / "fleet")
    folder.init("default", ["localhost"], 1, None)
    [path] = folder.enroll(["a"], tmp_path).values()
    text = path.read_text()
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert Identity.load(path).header.name == "a"
    path.write_text(change(text))
    with pytest.raises(FedwattError, match=r"a\.fedwatt: not an identity, or damaged; copy"):
        Identity.load(path)
