import json
import os
import shutil
import subprocess

import pytest

from tests.deploy.machines import DEPLOY, need, succeeded


def test_shellcheck_passes_every_script():
    need("shellcheck")
    succeeded(subprocess.run(["shellcheck", *DEPLOY.rglob("*.sh")], capture_output=True, text=True))


def test_compose_publishes_only_the_broker_and_runs_nothing_as_root(tmp_path):
    program = os.environ.get("FEDWATT_COMPOSE") or shutil.which("docker-compose")
    if not program:
        pytest.skip("needs docker-compose on PATH or in FEDWATT_COMPOSE")
    result = subprocess.run(
        [program, "--file", DEPLOY / "compose.yaml", "config", "--format", "json"],
        env={"FEDWATT_DIR": str(tmp_path), "FEDWATT_PORT": "9000", "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    succeeded(result)
    services = json.loads(result.stdout)["services"]
    ports = {(port.get("host_ip"), port["target"]) for each in services.values() for port in each.get("ports", ())}
    assert ports == {(None, 9000), ("127.0.0.1", 8470)}
    assert {each["user"] for each in services.values()} == {"1000:1000"}
    assert "mqtts://127.0.0.1:9000" in services["coordinator"]["command"]
