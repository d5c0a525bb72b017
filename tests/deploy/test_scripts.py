import subprocess

from fedwatt_coordinator.fleet.page import Page
from tests.deploy.machines import DEPLOY, compose_services, need, succeeded


def test_shellcheck_passes_every_script():
    need("shellcheck")
    succeeded(subprocess.run(["shellcheck", *DEPLOY.rglob("*.sh")], capture_output=True, text=True))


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


def test_compose_keeps_the_fleets_keys_from_the_services_aggregators(tmp_path):
    services = compose_services(tmp_path, "compose.yaml", "compose.service.yaml", "compose.page.yaml")
    assert published_ports(services) == {(None, 9000), ("127.0.0.1", 8470), (None, 80), (None, 443)}
    aggregator = services["aggregator"]
    assert [volume["source"] for volume in aggregator["volumes"]] == [str(tmp_path / "aggregators")]
    for key in "user", "init", "read_only", "cap_drop", "security_opt", "network_mode", "restart", "build":
        assert aggregator[key] == services["coordinator"][key]
