"""The systemd installers with a stand-in for Python. test_deployment_guide.py installs the real thing."""

import os
import re
import stat

import pytest

from tests.deploy.machines import AWKWARD, DEPLOY, succeeded, write_programs
from tests.support import boards

UNIT, HOME = "fedwatt-agent.service", "/var/lib/fedwatt-agent"
INSTALL, UNINSTALL = DEPLOY / "linux/install.sh", DEPLOY / "linux/uninstall.sh"
FILES = "--identity", "a.fedwatt", "--data", "a.npz"
JETPACK_6 = "--index-url https://pypi.jetson-ai-lab.io/jp6/cu126 onnxruntime-gpu>=1.23"


@pytest.fixture
def board(machine):
    machine.stand_in_for_python()
    (machine.folder / "a.fedwatt").write_text("PRIVATE KEY")
    (machine.folder / "a.npz").write_text("rows")
    return machine


def flash(board, release):
    major, revision = release.split(".", 1)
    board.path("/etc/nv_tegra_release").write_text(
        f"# R{major} (release), REVISION: {revision}, GCID: 1, BOARD: generic, EABI: aarch64\n# KERNEL_VARIANT: oot\n"
    )


def leftovers(machine):
    folders = "/opt", "/var/lib", "/usr/local/bin", "/etc/systemd/system", "/etc/systemd/system/multi-user.target.wants"
    found = {path.name for folder in folders for path in machine.path(folder).glob("fedwatt*")}
    return found | ({"user"} if "fedwatt" in machine.path("/etc/passwd").read_text() else set())


def test_awkward_paths_and_options_stay_text(board):
    data, profile = board.folder / f"{AWKWARD}.csv", board.folder / "my profile.xml"
    for path in data, profile:
        path.write_text(path.name)
        path.chmod(0o600)
    before = data.stat()
    options = ["--device-model", AWKWARD, "--country", "two\nlines\\", ";"]
    said = succeeded(
        board.run(INSTALL, "--identity=a.fedwatt", "--data", data.name, "--", *options, "--power-profile", profile.name)
    )

    board.verify(UNIT)
    user, (_, verb, *arguments) = board.service(UNIT)
    copies = ["--data", f"{HOME}/data/{data.name}", "--power-profile", f"{HOME}/profile/{profile.name}"]
    assert verb == "run"
    assert arguments == ["--identity", f"{HOME}/identity.fedwatt", "--state", f"{HOME}/state", *copies, *options]
    assert f"doctor as {user}: " + "".join(f"<{word}>" for word in arguments) in said
    assert "systemd is not running" in said

    read = board.run("runuser", "-u", user, "--", "cat", arguments[1], *copies[1::2])
    assert succeeded(read) == f"PRIVATE KEY{data.name}{profile.name}"
    assert stat.S_IMODE(board.path(arguments[1]).stat().st_mode) == 0o600
    assert board.run("runuser", "-u", "nobody", "--", "cat", copies[1]).returncode != 0
    assert data.stat().st_ctime_ns == before.st_ctime_ns


def test_each_named_dataset_gets_its_own_copy(board):
    (board.folder / "day=1").mkdir()
    (board.folder / "day=1/a.npz").write_text("other")
    datasets = "--data", "day=1/a.npz", "--data=x=a.npz", "--data", "y=day=1/a.npz"
    succeeded(board.run(INSTALL, "--identity", "a.fedwatt", *datasets, "--", "--tag", "lab"))
    user, arguments = board.service(UNIT)
    paths = [f"{HOME}/data/{folder}a.npz" for folder in ("", "named/x/", "named/y/")]
    assert arguments[6:] == ["--data", paths[0], "--data", f"x={paths[1]}", "--data", f"y={paths[2]}", "--tag", "lab"]
    assert succeeded(board.run("runuser", "-u", user, "--", "cat", *paths)) == "otherrowsother"
    succeeded(board.run(INSTALL, "--data", f"x={paths[2]}"))
    assert board.path(paths[1]).read_text() == "other" and not board.path(paths[2]).exists()


def test_state_outlives_an_upgrade_and_an_uninstall_but_not_a_purge(board):
    succeeded(board.run(INSTALL, *FILES, "--", "--country", "FR"))
    assert board.path(f"/etc/systemd/system/multi-user.target.wants/{UNIT}").is_symlink()
    service, kept = board.service(UNIT), board.path(f"{HOME}/state/agent.db")
    kept.touch()

    succeeded(board.run(UNINSTALL))
    assert leftovers(board) == {"fedwatt-agent", "user"} and not board.path("/opt/fedwatt-agent").exists()
    succeeded(board.run(INSTALL))
    assert board.service(UNIT) == service
    # The installed copies may be all that is left.
    succeeded(board.run(INSTALL, "--identity", f"{HOME}/identity.fedwatt", "--data", f"{HOME}/data/a.npz"))
    assert kept.exists() and board.path(f"{HOME}/data/a.npz").read_text() == "rows"

    for _ in range(2):
        succeeded(board.run(UNINSTALL, "--purge"))
    assert not leftovers(board)
    assert (board.folder / "a.npz").read_text() == "rows"


def test_a_code_is_used_as_the_services_user_and_a_refused_one_changes_nothing(board):
    enrolled, copied = f"{HOME}/state/identity.fedwatt", board.path(f"{HOME}/identity.fedwatt")
    succeeded(board.run(INSTALL, *FILES))
    before = board.service(UNIT)
    refused = board.run(INSTALL, "--code", "used", "--data", "a.npz")
    assert refused.returncode == 1 and "not enrolled" in refused.stderr
    assert board.service(UNIT) == before and copied.exists()

    succeeded(board.run(INSTALL, "--code", "wrapped", "code", "--data", "a.npz", "--", "--broker", "wss://there"))
    made = "fedwatt-agent: wrapped code --replace --broker wss://there\n"
    assert board.path(enrolled).read_text() == made and not copied.exists()
    for again in [], ["--data", "a.npz"], ["--code", "wrappedcode", "--data", "a.npz"]:
        succeeded(board.run(INSTALL, *again))
        assert board.service(UNIT)[1][2:4] == ["--identity", enrolled] and board.path(enrolled).read_text() == made

    succeeded(board.run(INSTALL, *FILES))
    assert board.service(UNIT) == before and not board.path(enrolled).exists()


def test_doctor_runs_while_the_service_is_stopped(board):
    board.path("/run/systemd/system").mkdir(parents=True)
    write_programs(board.path("/usr/local/bin"), {"systemctl": 'echo "systemctl $*"'})
    succeeded(board.run(INSTALL, *FILES))
    said = board.run(INSTALL, DOCTOR_STATUS="1").stdout
    steps = [said.index(step) for step in (f"stop {UNIT}", "daemon-reload", "doctor as", "enable", f"start {UNIT}")]
    assert steps == sorted(steps)
    assert f"stop {UNIT}" in succeeded(board.run(UNINSTALL))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage"),
        (["--identity", "a.fedwatt", "--data"], "--data: cannot read"),
        (["--identity", "a.npz", "--data", "a.fedwatt"], "not an identity"),
        (["--data", "a.npz"], "usage"),
        (["--data", "a.npz", "--code"], "--code needs"),
        (["--identity", f"fedwatt1-{'a' * 300}", "--data", "a.npz"], "give it to --code"),
        (["--code=x", *FILES], "either --code or --identity"),
        ([*FILES, "--country", "FR"], "go after --"),
        ([*FILES, "--", "--state", "/srv"], "leave out --state"),
        ([*FILES, "--", "--no-such-option"], "No such option"),
    ],
)
def test_bad_arguments_install_no_service(board, arguments, message):
    result = board.run(INSTALL, *arguments)
    assert result.returncode != 0 and message in result.stderr
    assert not leftovers(board) & {UNIT, "user"}


@pytest.mark.parametrize(
    ("release", "env", "source", "numpy"),
    [
        ("36.4.3", {}, JETPACK_6, " numpy<2"),
        ("36.5.0", {"FEDWATT_GPU_INDEX": "file:///wheels"}, "file:///wheels onnxruntime-gpu>=1.23", " numpy<2"),
        ("39.2.0", {}, "onnxruntime-gpu>=1.29", ""),
    ],
)
def test_a_recent_jetpack_gets_its_gpu_build_in_place_of_the_cpu_one(board, release, env, source, numpy):
    flash(board, release)
    succeeded(board.run(INSTALL, *FILES, **env))
    download, *then, swap = board.pip_calls()
    assert download.startswith("download") and download.endswith(source)
    assert ("--index-url" in download) == release.startswith("36")
    assert then == ["install .[privacy]", "uninstall --yes onnxruntime"]
    assert swap.startswith("install") and swap.endswith(f".whl{numpy}")


@pytest.mark.parametrize(("release", "env"), [("36.3.0", {}), ("35.6.0", {}), ("36.4.3", {"FEDWATT_GPU": "no"})])
def test_other_jetpacks_train_on_the_cpu(board, release, env):
    flash(board, release)
    said = succeeded(board.run(INSTALL, *FILES, **env))
    assert board.pip_calls() == ["install .[privacy]"]
    assert (f"known for Jetson Linux {release[:4]}, so the agent will train on the CPU" in said) == (not env)


@pytest.mark.parametrize(
    ("env", "message"), [({"FEDWATT_PYTHON": "false"}, "Python 3.10 or newer"), ({"NO_WHEEL": "1"}, "FEDWATT_GPU=no")]
)
def test_what_is_missing_is_named_before_fedwatt_is_touched(board, env, message):
    flash(board, "36.4.3")
    (board.folder / "notes").touch()
    result = board.run(INSTALL, *FILES, **env)
    assert result.returncode == 1 and message in result.stderr
    assert not [call for call in board.pip_calls() if "install" in call]


def pretend_systemd(board, version):
    write_programs(board.path("/usr/local/bin"), {"systemctl": f'[[ $1 != --version ]] || echo "systemd {version}"'})


@pytest.mark.parametrize(
    ("version", "unknown"),
    [
        ("237", {"ProtectHostname", "ProtectKernelLogs", "ProtectProc", "RestrictSUIDSGID"}),
        ("245 (245.4-4ubuntu3.24)", {"ProtectProc"}),
    ],
)
def test_an_older_systemd_gets_only_what_it_knows(board, version, unknown):
    pretend_systemd(board, version)
    succeeded(board.run(INSTALL, *FILES))
    unit, every = board.path(f"/etc/systemd/system/{UNIT}").read_text(), (DEPLOY / "hardening.conf").read_text()
    assert {key for key in re.findall(r"^(\w+)=", every, re.MULTILINE) if f"\n{key}=" not in unit} == unknown
    assert ("@system-service" in unit) == (version != "237")
    board.verify(UNIT, max_exposure=30)


def test_a_systemd_that_is_too_old_is_refused(board):
    pretend_systemd(board, 229)
    result = board.run(INSTALL, *FILES)
    assert result.returncode == 1 and "systemd 235 or newer" in result.stderr
    assert not leftovers(board)


@pytest.mark.parametrize("jetpack", [4, 5])
def test_rails_that_only_root_may_read_are_opened_to_the_service_at_each_start(board, jetpack):
    succeeded(board.run("mount", "-t", "tmpfs", "-o", "mode=755", "buses", "/sys/bus"))
    boards.lay_out(board.path("/"), jetpack, {"VDD_IN": 4000})
    [chip] = board.path("/sys/bus/i2c/drivers").glob("*/*")
    names = ["rail_name_0", "in_power0_input"] if jetpack == 4 else ["in1_label", "in1_input", "curr1_input"]
    files = [f"/{next(chip.rglob(name)).relative_to(board.path('/'))}" for name in names]

    def boot():
        for path in chip.rglob("*"):
            os.chown(path, 0, 0)
            path.chmod(0o700 if path.is_dir() else 0o600)

    def can_read(user):
        return board.run("runuser", "-u", user, "--", "cat", *files).returncode == 0

    boot()
    succeeded(board.run(INSTALL, *FILES))
    assert can_read("fedwatt-agent") and not can_read("nobody")
    board.verify(UNIT)
    boot()
    assert not can_read("fedwatt-agent")
    [before_start] = re.findall(r"ExecStartPre=-\+(.*)", board.path(f"/etc/systemd/system/{UNIT}").read_text())
    succeeded(board.run(*before_start.split()))
    assert can_read("fedwatt-agent")


@pytest.mark.parametrize(("version", "is_protected"), [(237, "no"), (245, "yes")])
def test_sysfs_is_writable_for_opening_the_rails_where_root_gets_no_exemption(board, version, is_protected):
    succeeded(board.run("mount", "-t", "tmpfs", "-o", "mode=755", "buses", "/sys/bus"))
    boards.lay_out(board.path("/"), 4, {"VDD_IN": 4000})
    pretend_systemd(board, version)
    succeeded(board.run(INSTALL, *FILES))
    unit = board.path(f"/etc/systemd/system/{UNIT}").read_text()
    assert re.findall(r"^ProtectKernelTunables=(.*)", unit, re.MULTILINE)[-1] == is_protected
    board.verify(UNIT, max_exposure=30)


def test_the_server_gets_sound_units_that_are_not_enabled(board):
    write_programs(board.path("/usr/local/bin"), {"mosquitto": ""})
    succeeded(board.run(DEPLOY / "server/install.sh"))
    torch, fedwatt = board.pip_calls()
    assert "whl/cpu torch==2." in torch and fedwatt == "install .[coordinator,export]"
    assert board.path("/opt/fedwatt/share/fedwatt/page").is_dir()
    succeeded(board.run("fedwatt"))
    board.verify("fedwatt-broker.service")
    board.verify("fedwatt-coordinator@first.service")
    board.verify("fedwatt-service.service")
    wanted = board.path("/etc/systemd/system/multi-user.target.wants")
    assert not list(wanted.glob("fedwatt*"))

    succeeded(board.run("systemctl", "enable", "fedwatt-broker", "fedwatt-coordinator@first", "fedwatt-service"))
    succeeded(board.run(DEPLOY / "server/uninstall.sh"))
    assert leftovers(board) == {"fedwatt", "user"} and board.path("/var/lib/fedwatt/tasks").is_dir()
    succeeded(board.run(DEPLOY / "server/uninstall.sh", "--purge"))
    assert not leftovers(board)


@pytest.mark.parametrize("role", ["keeper", "aggregator"])
def test_a_keeper_or_aggregator_gets_a_sound_unit_and_keeps_its_state_until_it_is_purged(board, role):
    install, uninstall, name = DEPLOY / role / "install.sh", DEPLOY / role / "uninstall.sh", f"fedwatt-{role}"
    assert "usage" in board.run(install).stderr
    said = succeeded(board.run(install, "--code", "fedwatt1-first", "second"))
    assert ("Its address" in said) == (role == "keeper")
    assert board.pip_calls() == ["install .[coordinator]"]
    board.verify(f"{name}.service")
    assert board.path(f"/etc/systemd/system/multi-user.target.wants/{name}.service").is_symlink()
    state = board.path(f"/var/lib/{name}/state")
    assert stat.S_IMODE(state.stat().st_mode) == 0o700
    succeeded(board.run(install))
    assert (state / "identity.fedwatt").read_text().startswith(f"{name}: fedwatt1-first second")

    succeeded(board.run(uninstall))
    assert leftovers(board) == {name, "user"} and state.is_dir()
    succeeded(board.run(uninstall, "--purge"))
    assert not leftovers(board)
