"""The first part of docs/how-to/deploy.md, followed as written, with a device that is really installed."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

from tests.deploy.machines import DEPLOY, ROOT, need, succeeded, write_programs
from tests.support.brokers import free_port
from tests.support.fleet import BIN, Process, command

SERVER, DEVICE, *_ = (
    block.replace("server.example", "127.0.0.1").splitlines()
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/how-to/deploy.md").read_text(), re.DOTALL)
)


def test_the_guide_trains_with_an_installed_agent(machine, tmp_path):
    need("mosquitto")
    assert len(SERVER) <= 5 and len(DEVICE) <= 2
    server = tmp_path / "fedwatt"
    server.mkdir()
    for name, text in re.findall(
        r"```\w+\n# (\S+)\n(.*?)```", (ROOT / "docs/tutorial/command-line.md").read_text(), re.DOTALL
    ):
        (server / name).write_text(text)
    subprocess.run([sys.executable, "data.py"], cwd=server, check=True)
    shutil.move(server / "a.npz", machine.folder)
    (machine.folder / "deploy").symlink_to(DEPLOY)
    write_programs(machine.path("/usr/local/bin"), {"sudo": 'exec "$@"'})

    # The server's installer would fetch PyTorch, so this venv stands in for it.
    install, *prepare, serve = SERVER
    assert install == "sudo deploy/server/install.sh"
    on_server = {"cwd": server, "env": {"PATH": f"{BIN}:/usr/bin:/bin", "FEDWATT_PORT": str(free_port())}}
    said = succeeded(subprocess.run(["sh", "-ec", "\n".join(prepare)], capture_output=True, text=True, **on_server))
    codes = dict(re.findall(r"^(\w): (fedwatt1-\w+)$", said, re.MULTILINE))

    with ExitStack() as stack:

        def start(name, arguments, **options):
            process = stack.enter_context(Process(arguments, tmp_path / f"{name}.log", **options))
            stack.callback(lambda: print(process.output))  # shown if the test failed
            stack.callback(process.kill)
            return process

        coordinator = start("serve", ["sh", "-c", f"exec {serve}"], **on_server)
        said = succeeded(machine.run("sh", "-ec", "\n".join(DEVICE).replace("CODE", codes["a"])))
        assert not re.findall(r"^fail +(\w+)", said, re.MULTILINE)
        assert re.search(r"^ok +certificate .* renews itself from [^;]*$", said, re.MULTILINE)
        machine.verify("fedwatt-agent.service")
        user, exec_start = machine.service("fedwatt-agent.service")

        on_device = {"env": {"PATH": machine.env["PATH"], "FEDWATT_REQUIRE": "none"}}  # this may be a laptop
        as_user = machine.inside("env", "-C", "/", "setpriv", "--reuid", user, "--regid", user, "--init-groups")
        start("a", [*as_user, *exec_start], **on_device)
        # One installation is enough: the other device borrows its program.
        succeeded(machine.run("fedwatt-agent", "enroll", codes["b"]))
        b = "--identity", "b.fedwatt", "--data", server / "b.npz", "--state", "b"
        start("b", machine.inside("fedwatt-agent", "run", *b), **on_device)
        coordinator.ends(timeout_s=240)

    report = json.loads(command("fedwatt", "report", server / "run", "--json").stdout)
    assert report["metrics"]["accuracy"] >= 0.95
    assert "version 0: completed" in (tmp_path / "a.log").read_text()

    succeeded(machine.run("deploy/linux/uninstall.sh"))
    assert not machine.path("/opt/fedwatt-agent").exists()
    assert machine.path("/var/lib/fedwatt-agent/state/agent.db").exists()
