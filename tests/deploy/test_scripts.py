import json
import os
import shutil
import subprocess

import pytest

from fedwatt_coordinator.fleet.page import Page
from tests.deploy.machines import DEPLOY, need, succeeded


def test_shellcheck_passes_every_script():
    need("shellcheck")
    succeeded(subprocess.run(["shellcheck", *DEPLOY.rglob("*.sh")], capture_output=True, text=True))


def compose_services(folder, *files):
    program = os.environ.get("FEDWATT_COMPOSE") or shutil.which("docker-compose")
    if not program:
        pytest.skip("needs docker-compose on PATH or in FEDWATT_COMPOSE")
    settings = {"FEDWATT_DIR": str(folder), "FEDWATT_PORT": "9000", "FEDWATT_PAGE_HOST": "train.example.org"}
    result = subprocess.run(
        [program, *(f"--file={DEPLOY / name}" for name in files), "config", "--format", "json"],
        env=settings | {"HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    succeeded(result)
    return json.loads(result.stdout)["services"]


def published_ports(services):
    return {(port.get("host_ip"), port["target"]) for each in services.values() for port in each.get("ports", ())}


def test_compose_publishes_only_the_broker_and_runs_nothing_as_root(tmp_path):
    services = compose_services(tmp_path, "compose.yaml")
    assert published_ports(services) == {(None, 9000), ("127.0.0.1", 8470)}
    assert {each["user"] for each in services.values()} == {"1000:1000"}
    assert "mqtts://127.0.0.1:9000" in services["coordinator"]["command"]


def test_compose_publishes_the_page_only_through_a_proxy_that_cannot_read_the_fleet(tmp_path):
    services = compose_services(tmp_path, "compose.yaml", "compose.page.yaml")
    assert published_ports(services) == {(None, 9000), ("127.0.0.1", 8470), (None, 80), (None, 443)}
    assert {each["user"] for each in services.values()} == {"1000:1000"}
    proxy, (host, port) = services["proxy"], Page("https://train.example.org/").address
    assert proxy["command"][-3:] == ["train.example.org", "--to", f"{host}:{port}"]
    assert proxy["network_mode"] == services["broker"]["network_mode"]
    assert [volume["source"] for volume in proxy["volumes"]] == [str(tmp_path / "caddy")]
