"""The command lines of the service's units and containers, really run, with no systemd and no Docker."""

import os
import re
import shlex
import shutil
from contextlib import closing

import psutil

from tests.deploy.machines import DEPLOY, compose_services, need, succeeded, write_programs
from tests.support.brokers import free_port
from tests.support.fleet import BIN, Fleet, rows_of
from tests.support.samples import blobs
from tests.support.secured import doctor
from tests.support.waiting import is_gone, until

HOME = "/var/lib/fedwatt"
AGGREGATORS = "SELECT DISTINCT device FROM sessions WHERE outcome = 'aggregated'"
# As ProtectSystem=strict and an empty CapabilityBoundingSet do: only the folders in $1 can be written to.
_CONFINED = """
for folder in $1; do mount --bind "$folder" "$folder"; done
for folder in / /etc /opt /usr/local /var /run; do mount -o remount,bind,ro "$folder"; done
mount -t tmpfs private /var/tmp
cd "$2"
shift 2
umask 077
exec setpriv --no-new-privs --bounding-set=-all "$@"
"""


def confined(machine, unit, **overrides):
    """Return the command that runs an installed unit's program with its variables and its limits on files.

    It runs as root without capabilities, as the unit's user may be unable to reach this Python.
    """
    text = machine.path(f"/etc/systemd/system/{unit}.service").read_text().replace("\\\n", "")

    def words(key):
        return [word for value in re.findall(f"^{key}=(.*)", text, re.MULTILINE) for word in shlex.split(value)]

    variables = dict(each.split("=", 1) for each in words("Environment")) | overrides
    line = re.sub(r"\$\{?(\w+)\}?", lambda name: variables[name[1]], " ".join(words("ExecStart")))
    writable = [*words("ReadWritePaths"), *(f"/var/lib/{name}" for name in words("StateDirectory"))]
    [folder] = words("WorkingDirectory") or ["/"]
    environment = [f"{name}={value}" for name, value in (variables | {"TMPDIR": "/var/tmp"}).items()]
    shell = "unshare", "--mount", "sh", "-ec", _CONFINED, "sh", " ".join(writable), folder
    return machine.inside(*shell, "env", *environment, *line.split())


def start_devices(fleet, names):
    for seed, name in enumerate(names):
        fleet.data(name, *blobs(100, seed))
        fleet.agent(name)
    fleet.task(server={"concurrency": len(names), "aggregation_goal": len(names)}, stop={"max_versions": 10**6})


def await_version_2(log):
    """The service says that a task is running a moment before it makes the task's log."""
    until(lambda: log.exists() and "version 2:" in log.read_text(), 120)


def test_the_units_train_with_local_and_remote_aggregators_and_stop_cleanly(machine, tmp_path, mlp_bundle):
    need("mosquitto", "setpriv")
    machine.stand_in_for_python()
    write_programs(machine.path("/usr/local/bin"), {"npm": "exit 1"})
    succeeded(machine.run(DEPLOY / "server/install.sh"))
    succeeded(machine.run(DEPLOY / "aggregator/install.sh", "--code", "stand-in"))
    write_programs(machine.path("/opt/stand-in"), {"fedwatt": f'exec {BIN}/fedwatt "$@"'})
    far = "/var/lib/fedwatt-aggregator/state"
    succeeded(machine.run("chown", "-R", "root:", HOME, far))

    with closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet:
        port = str(free_port())
        fleet.operate("init", "--host", "127.0.0.1", "--port", port)
        fleet.operate("enroll", "a", "b")
        code = fleet.operate("enroll", "far", "--aggregator", "--code")["codes"]["far"]
        shutil.move(tmp_path / "fleet", machine.path(HOME))
        fleet.spawn(confined(machine, "fedwatt-broker")).says("Mosquitto serves")
        succeeded(machine.run(BIN / "fedwatt-agent", "enroll", code, "--replace", "--out", f"{far}/identity.fedwatt"))
        aggregator = fleet.spawn(confined(machine, "fedwatt-aggregator"))
        service = fleet.spawn(confined(machine, "fedwatt-service", FEDWATT_PORT=port))
        start_devices(fleet, "ab")
        service.says("serving the tasks")
        succeeded(machine.run("fedwatt", "submit", tmp_path / "task.toml", "--name", "first", "--dir", f"{HOME}/farm"))
        service.says("first: running")
        run = machine.path(f"{HOME}/farm/runs/first")
        await_version_2(machine.path(f"{HOME}/farm/logs/first.log"))
        aggregator.says("is connected")

        children = psutil.Process(service.pid).children(recursive=True)
        assert sum("--local" in child.cmdline() for child in children) == 2
        for process in service, aggregator:
            process.terminate()
            process.ends()
        assert all(map(is_gone, children))
        assert (run / "model.safetensors").is_file()
        assert "Read-only" not in fleet.output + machine.path(f"{HOME}/farm/logs/first.log").read_text()


def test_the_containers_train_and_each_replica_takes_an_identity_of_its_own(tmp_path, mlp_bundle):
    need("mosquitto", "flock")
    port, dashboard = free_port(), f"127.0.0.1:{free_port()}"
    services = compose_services(tmp_path, "compose.yaml", "compose.service.yaml", port=port)

    def on_this_machine(words):
        return [re.sub(r"[\d.]+:8470", dashboard, word).replace("$$", "$") for word in words]

    def container(name, *instead):
        """Return the command of a container, with its volume's source in the place of /work."""
        service = services[name]
        [folder] = [volume["source"] for volume in service["volumes"]]
        variables = [f"{key}={value.replace('/work', folder)}" for key, value in service["environment"].items()]
        words = instead or [*(service.get("entrypoint") or ["fedwatt"]), *service["command"]]
        return ["env", "-C", folder, f"PATH={BIN}:{os.environ['PATH']}", *variables, *on_this_machine(words)]

    with closing(Fleet(tmp_path, None, mlp_bundle.folder)) as fleet:
        fleet.spawn(container("broker", "fedwatt", "init", "--host", "127.0.0.1")).ends()
        fleet.operate("enroll", "a", "b", "c")
        fleet.operate("enroll", "one", "two", "--aggregator", "--out", "aggregators")
        health_check = container("coordinator", *services["coordinator"]["healthcheck"]["test"][1:])
        assert fleet.spawn(health_check).wait() != 0
        fleet.spawn(container("broker")).says("Mosquitto serves")
        service = fleet.spawn(container("coordinator"))
        replicas = [fleet.spawn(container("aggregator")) for _ in range(services["aggregator"]["scale"])]
        start_devices(fleet, "ab")
        for replica in replicas:
            replica.says("is connected")
        surplus = fleet.spawn(container("aggregator"))
        surplus.ends(1)
        assert "no identity is free" in surplus.output

        service.says("serving the tasks")
        assert doctor(tmp_path, "c")[1]["coordinator"]["status"] == "ok", "a service answers before it has a task"
        fleet.spawn(container("coordinator", "fedwatt", "submit", "task.toml", "--name", "first")).ends()
        service.says("first: running")
        await_version_2(tmp_path / "farm/logs/first.log")
        fleet.spawn(health_check).ends()
        for process in service, *replicas:
            process.terminate()
            process.ends()
        used = {row["device"] for row in rows_of(tmp_path / "farm/runs/first", AGGREGATORS)}
        assert used == {"_aggregator-one", "_aggregator-two"}
