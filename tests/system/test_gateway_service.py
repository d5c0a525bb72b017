"""The gateway as an operator runs it: in `fedwatt broker` and `serve`, behind Caddy, and from a wheel."""

import re
import shutil
import socket
import subprocess
import sys
import tarfile
from contextlib import closing, suppress
from pathlib import Path

import pytest

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.supervisor import find_mosquitto
from fedwatt_coordinator.gateway import vendor
from fedwatt_coordinator.gateway.service import Gateway
from fedwatt_coordinator.gateway.state import await_gateway
from fedwatt_wire import FedwattError
from fedwatt_wire.files import lock_folder
from tests.support.brokers import free_port
from tests.support.fleet import Fleet, Process, assert_one_message, command
from tests.support.gateway import Visitor, WebClient, code_of, page_files
from tests.support.release import RELEASE_0_1_0, Release, has_commit
from tests.support.secured import Client
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
BEFORE_LINKS = "cfe6a1d"  # it knows format 2
# What keeps Caddy on loopback and in the test's folder, with an authority of its own.
CADDY_OPTIONS = """{{
	admin off
	local_certs
	skip_install_trust
	default_bind 127.0.0.1
	auto_https disable_redirects
	https_port {port}
	storage file_system {folder}
}}
"""


@pytest.fixture
def server(tmp_path, mlp_bundle):
    if not find_mosquitto():
        pytest.skip("mosquitto is not installed")
    with page_files(), closing(Fleet(tmp_path, None, mlp_bundle.folder)) as running:
        running.operate("init", "--host", "127.0.0.1", "--port", free_port())
        yield running
    print(running.output)  # shown if the test failed


def is_up(visitor):
    with suppress(OSError):
        return visitor.request().status == 200


def test_faults_are_named_and_mended_while_the_broker_runs(server, monkeypatch):
    files, port = vendor.require(), free_port()
    monkeypatch.setenv(vendor.ROOT_VARIABLE, str(server.folder / "files"))
    broker = server.start("fedwatt", "broker")
    broker.says("Mosquitto serves")
    with socket.create_server(("127.0.0.1", port)):
        assert "it is taken" in command("fedwatt", "init", "--page-port", port, cwd=server.folder).stderr
    broker.says("the page for browsers is at")
    result, visitor = (
        command("fedwatt", "enroll", "a", "--link", cwd=server.folder),
        Visitor(f"http://localhost:{port}/"),
    )
    assert "fedwatt setup-page" in result.stderr and visitor.request().status == 503
    (server.folder / "files").symlink_to(files.parent)
    until(lambda: is_up(visitor))
    with closing(WebClient(visitor.join(result.stdout.split()[-1]))) as client:
        assert client.is_in and server.operate("revoke", "a")["broker_running"]
        until(lambda: client.is_out)
    server.operate("init", "--page-port", 0)
    until(lambda: not is_up(visitor))
    broker.terminate()
    broker.ends()
    assert code_of(result.stdout.split()[-1]) not in broker.output


def test_a_coordinator_serves_the_page_with_its_task_and_hands_it_over(server):
    visitor = Visitor(server.operate("init", "--page-port", free_port(), "--operator", "Example Lab")["page"]["url"])
    server.task(server={"concurrency": 1}, stop={"max_versions": 1})
    coordinator = server.serve("--dashboard", "off")
    coordinator.says("the page for browsers is at")
    issued = server.operate("enroll", "a", "--link")
    assert issued["page_served"] and issued["broker_running"]
    task = until(lambda: visitor.post("preview", code=code_of(issued["links"]["a"]))["task"])
    assert task["arrays"] and task["sends"]
    identity = visitor.join(issued["links"]["a"])
    with closing(WebClient(identity)) as client, Gateway(FleetFolder(server.folder / "fleet")).running():
        coordinator.terminate()
        coordinator.ends(130)
        until(lambda: client.is_out and is_up(visitor))
        assert visitor.post("preview", user=identity["user"], password=identity["password"])["task"] is None


def test_a_gateway_that_cannot_serve_leaves_the_page_to_one_that_can(server, caplog):
    """Under systemd, only the broker's unit may open port 443. A broker that cannot be used stands in for that."""
    visitor = Visitor(server.operate("init", "--page-port", free_port())["page"]["url"])
    folder = FleetFolder(server.folder / "fleet")
    with Gateway(folder, "wss://127.0.0.1").running():
        until(lambda: "cannot pass browsers on" in caplog.text)
        with pytest.raises(FedwattError, match="cannot pass browsers on"), lock_folder(folder.path, "taken"):
            await_gateway(folder)
        with Gateway(folder).running():
            until(lambda: is_up(visitor))


def test_the_guides_caddyfile_serves_the_page_and_its_websocket(server, monkeypatch):
    if not shutil.which("caddy"):
        pytest.skip("caddy is not installed")
    guide, host = (ROOT / "docs/how-to/join-by-link.md").read_text(), "train.example.org"
    [site] = re.findall(r"```caddyfile\n(.*?)```", guide, re.DOTALL)
    assert server.operate("init", "--page-url", f"https://{host}")["page"]["port"] == 8480 and ":8480\n" in site
    # Only the two ports differ from the guide's. The page is under a path, which this proxy does not strip.
    public_port, local_port, storage = free_port(), free_port(), server.folder / "caddy"
    url = f"https://{host}:{public_port}/"
    server.operate("init", "--page-url", f"{url}lab", "--page-port", local_port)
    config = CADDY_OPTIONS.format(port=public_port, folder=storage) + site.replace("8480", str(local_port))
    (server.folder / "Caddyfile").write_text(config)
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _host, *rest: resolve("127.0.0.1", *rest))
    server.start("fedwatt", "broker").says(f"served on http://127.0.0.1:{local_port}")

    options = {"cwd": server.folder, "env": {"HOME": str(storage)}}
    with Process([shutil.which("caddy"), "run"], server.folder / "caddy.log", **options) as caddy:
        try:
            caddy.says("certificate obtained successfully")
            authority = storage / "pki/authorities/local/root.crt"
            visitor, link = Visitor(f"{url}lab/", authority), server.operate("enroll", "a", "--link")["links"]["a"]
            until(lambda: is_up(visitor) and is_up(Visitor(url, authority)))
            assert link.startswith(f"{visitor.url}#") and visitor.request("metrics").status == 404
            module = visitor.request(f"vendor/{vendor.VERSION}/{vendor.MQTT_MODULE}", None, {"Accept-Encoding": "gzip"})
            assert module.headers["Content-Encoding"] == "gzip"
            assert module.headers["Cross-Origin-Embedder-Policy"] == "require-corp"
            identity = FleetFolder(server.folder / "fleet").coordinator()
            coordinator, browser = (
                Client(identity.header.broker, identity.tls),
                WebClient(visitor.join(link), visitor.tls),
            )
            browser.say("up/a/hello")
            coordinator.say("down/a/call")
            assert coordinator.heard_before("up/a/hello") == browser.heard_before("down/a/call") == []
            browser.paho.loop_stop()
            browser.paho.socket().close()
            assert coordinator.heard_before("up/a/bye") == []
            coordinator.paho.disconnect()
        finally:
            caddy.kill()


@pytest.mark.parametrize("commit", [RELEASE_0_1_0, BEFORE_LINKS])
def test_an_earlier_releases_fleet_takes_links_and_that_release_then_refuses_it(commit, tmp_path):
    if not has_commit(commit):
        pytest.skip("needs the repository's history")
    (tmp_path / "old").mkdir()
    module = "fedwatt_coordinator" if commit == RELEASE_0_1_0 else "fedwatt"
    old = Release(commit, tmp_path / "old")

    def run_old(*arguments):
        return command("python", "-m", module, *arguments, programs=old.programs, cwd=tmp_path)

    assert run_old("init", "--host", "127.0.0.1").returncode == run_old("enroll", "a", "b").returncode == 0
    new = FleetFolder(tmp_path / "fleet")
    new.revoke(["b"])
    assert run_old("status").returncode == 0
    new.issue_links(["c"])
    before = new.register_file.read_bytes()
    assert_one_message(run_old("enroll", "d"), "upgrade fedwatt")
    register = new.register()
    assert new.register_file.read_bytes() == before and ([*register.enrolled], register.revoked) == (["a"], {"b"})


def test_a_wheel_that_is_built_from_the_sdist_serves_the_page(server, monkeypatch):
    python, built, site = Path(sys.executable).name, server.folder / "built", server.folder / "site"
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", built], cwd=ROOT, check=True)
    [sdist] = built.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if "node_modules" in name]
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", site
    command(python, "-m", "pip", "install", *options, sdist, check=True)
    packaged = site / "fedwatt_coordinator/gateway/web"
    sources = [path for part in ("page", "src") for path in (ROOT / "edge_agent/web" / part).rglob("*.*")]
    assert {path.relative_to(packaged) for path in packaged.rglob("*.*")} == {
        path.relative_to(ROOT / "edge_agent/web") for path in sources
    }
    (packaged / "src/arrays.js").write_text("from the wheel")
    visitor = Visitor(server.operate("init", "--page-port", free_port())["page"]["url"])
    monkeypatch.setenv("PYTHONPATH", str(site))
    server.start("fedwatt", "broker").says("the page for browsers is at")
    app = re.search(r"app/\w+/", visitor.request().body.decode())[0]
    assert visitor.request(f"{app}src/arrays.js").body == b"from the wheel"
