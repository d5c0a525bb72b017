"""The Termux scripts, with stand-ins for Termux's programs and for Python."""

import os
import stat
import subprocess

import psutil
import pytest

from tests.deploy.machines import AWKWARD, DEPLOY, need, succeeded, write_programs, write_python
from tests.support.waiting import is_gone, until

# Its first life floods the log and fails. Later ones stay up.
AGENT = """
[[ $1 != enroll ]] || { mkdir -p "${3%/*}" && cat >"$3"; }
[[ $1 == run && $* != *--only-check ]] || exit 0
if mkdir "$HOME/crashed" 2>/dev/null; then
    yes "$(printf %0999d 0)" | head -n 3500
    exit 3
fi
trap 'echo last words; exit' TERM
printf '<%s>' "$@"
echo
echo $$ >>"$HOME/lives"
sleep 600 & wait
"""


class Phone:
    def __init__(self, folder):
        self.home, self.prefix, self.notes = folder / "my home", folder / "usr", folder / "notes"
        self.kept, self.boot = self.home / ".fedwatt-agent", self.home / ".termux/boot/fedwatt-agent"
        self.home.mkdir()
        write_python(folder / "stand-in")
        note = 'echo "${0##*/} $*" >>"$NOTES"'
        termux = dict.fromkeys(["pkg", "termux-wake-lock", "termux-wake-unlock"], note)
        write_programs(folder / "stand-in", termux | {"fedwatt-agent": AGENT})
        self._env = {"HOME": self.home, "PREFIX": self.prefix, "NOTES": self.notes, "FEDWATT_RESTART_S": "0.1"}
        self._env["PATH"] = f"{self.prefix}/bin:{folder}/stand-in:{os.defpath}"

    def run(self, *arguments):
        options = {"cwd": self.home, "env": self._env, "capture_output": True, "text": True, "timeout": 60}
        return succeeded(subprocess.run(arguments, **options))

    def life(self, number):
        """The agent's process once it has stayed up for that many times."""
        lives = self.home / "lives"
        until(lambda: lives.exists() and len(lives.read_text().split()) == number)
        return psutil.Process(int(lives.read_text().split()[-1]))


@pytest.fixture
def phone(tmp_path):
    need("flock", "setsid")
    phone = Phone(tmp_path)
    (phone.home / "a.fedwatt").write_text("PRIVATE KEY")
    (phone.home / "a b.npz").write_text("rows")
    files = "--identity", "a.fedwatt", "--data", "a b.npz"
    try:
        phone.run(DEPLOY / "termux/install.sh", *files, "--", "--device-model", AWKWARD)
        yield phone
    finally:
        phone.run(DEPLOY / "termux/service.sh", "stop")


def test_the_agent_comes_back_and_its_log_stays_small(phone):
    phone.life(1)
    log = phone.kept / "log"
    until(lambda: log.exists() and f"<--data><{phone.home}/a b.npz><--device-model><{AWKWARD}>" in log.read_text())
    assert "exited with status 3" in log.read_text()
    assert sorted(path.name for path in phone.kept.glob("log*")) == ["log", "log.old"]
    assert max(path.stat().st_size for path in phone.kept.glob("log*")) <= 10**6

    upgrade, packages, venv = phone.notes.read_text().splitlines()[:3]
    assert upgrade.startswith("pkg upgrade -y")
    assert {"python", "python-numpy", "python-lxml", "python-onnxruntime", "python-cryptography", "termux-api"} <= set(
        packages.split()
    )
    assert "--system-site-packages" in venv
    assert stat.S_IMODE((phone.kept / "identity.fedwatt").stat().st_mode) == 0o600


def test_a_code_replaces_the_identity(phone):
    phone.life(1)
    phone.run(DEPLOY / "termux/install.sh", "--code", "the-code", "--data", "a b.npz")
    phone.life(2)
    identity = phone.kept / "state/identity.fedwatt"
    until(lambda: f"<--identity><{identity}>" in (phone.kept / "log").read_text())
    assert identity.read_text() == "the-code\n" and not (phone.kept / "identity.fedwatt").exists()


def test_one_agent_runs_through_boots_and_upgrades_until_uninstalled(phone):
    first = phone.life(1)
    phone.run(phone.boot)
    phone.run("fedwatt-service", "stop")
    assert is_gone(first) and (phone.kept / "log").read_text().endswith("last words\n")

    phone.run(phone.boot)
    second = phone.life(2)
    phone.run(DEPLOY / "termux/install.sh")
    third = phone.life(3)
    assert is_gone(second) and third.nice() == 19

    phone.run(DEPLOY / "termux/uninstall.sh")
    assert is_gone(third) and not phone.boot.exists() and not list(phone.prefix.glob("*/*"))
    locks = [line.strip() for line in phone.notes.read_text().splitlines() if line.startswith("termux-wake")]
    assert locks == ["termux-wake-lock", "termux-wake-unlock"] * 3
    assert (phone.kept / "identity.fedwatt").exists()
    phone.run(DEPLOY / "termux/uninstall.sh", "--purge")
    assert not phone.kept.exists() and (phone.home / "a b.npz").exists()
