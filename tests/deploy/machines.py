"""Throwaway machines, and stand-ins for the programs that are too slow or too foreign to run in a test."""

import codecs
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
AWKWARD = """50% of "$HOME" it's ${X} %i \\n ; é"""

# Whatever is written to these folders goes to memory. Without /run/systemd/system, no script calls the real systemd.
_MOUNTS = """
mount -t tmpfs layers "$1"
for folder in /etc /opt /usr/local /var /run; do
    mkdir -p "$1$folder/upper" "$1$folder/work"
    mount -t overlay overlay -o "lowerdir=$folder,upperdir=$1$folder/upper,workdir=$1$folder/work" "$folder"
done
rm -rf /run/systemd/system /etc/nv_tegra_release
echo ready
exec cat
"""
# Its venvs are copies of its own folder, and its pip only takes notes.
_PYTHON = """
case "$1 $2" in
    "-m venv") echo "$*" >>"$NOTES"; mkdir -p "${!#}/bin"; cp -sf "${0%/*}"/{python,fedwatt*} "${!#}/bin" ;;
    "-m pip")
        shift 4
        [[ $1 != show ]] || exit 1
        echo "pip $*" >>"$NOTES"
        [[ $1 != download || ! $NO_WHEEL ]]
esac
"""
_AGENT = """
[[ $1 != enroll ]] || { read -r code; [[ $code != used ]] && echo "$(id -un): $code ${*:4}" >"$3"; exit; }
[[ $1 != doctor ]] || { printf 'doctor as %s: ' "$(id -un)"; printf '<%s>' "${@:2}"; exit "${DOCTOR_STATUS:-0}"; }
[[ $* != *--no-such-option* ]] || { echo "No such option" >&2; exit 2; }
"""


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")]:
        pytest.skip(f"not installed: {', '.join(missing)}")


def write_programs(folder, scripts):
    folder.mkdir(parents=True, exist_ok=True)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)


def write_python(folder):
    write_programs(folder, {"python": _PYTHON, "fedwatt-agent": _AGENT, "fedwatt": "", "fedwatt-power": ""})


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def compose_services(folder, *files, port=9000):
    """Return the services of these Compose files, as Compose itself resolves them."""
    program = os.environ.get("FEDWATT_COMPOSE") or shutil.which("docker-compose")
    if not program:
        pytest.skip("needs docker-compose on PATH or in FEDWATT_COMPOSE")
    settings = {"FEDWATT_DIR": str(folder), "FEDWATT_PORT": str(port), "FEDWATT_PAGE_HOST": "train.example.org"}
    result = subprocess.run(
        [program, *(f"--file={DEPLOY / name}" for name in files), "config", "--format", "json"],
        env=settings | {"HOME": str(folder)},
        capture_output=True,
        text=True,
    )
    succeeded(result)
    return json.loads(result.stdout)["services"]


class Machine:
    """This machine as seen from a private mount namespace. `folder` stands for a home that only its owner can enter."""

    def __init__(self, folder):
        need("unshare", "nsenter", "runuser", "systemd-analyze")
        if os.geteuid():
            pytest.skip("the installers need root")
        if any(Path("/var/lib").glob("fedwatt*")):
            pytest.skip("fedwatt is installed on this machine")
        self.folder = folder
        folder.mkdir(mode=0o700)
        (folder / "layers").mkdir()
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        self._holder = subprocess.Popen(["unshare", "--mount", "sh", "-ec", _MOUNTS, "sh", folder / "layers"], **pipes)
        if self._holder.stdout.readline() != b"ready\n":
            pytest.skip(f"no private mounts here: {self._holder.communicate()[1].decode()}")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("FEDWATT_")}
        self.env["PATH"] = "/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin"

    def close(self):
        self._holder.communicate()

    def path(self, name):
        return Path(f"/proc/{self._holder.pid}/root{name}")

    def inside(self, *arguments):
        return ["nsenter", f"--mount=/proc/{self._holder.pid}/ns/mnt", f"--wd={self.folder}", *map(str, arguments)]

    def run(self, *arguments, **env):
        return subprocess.run(self.inside(*arguments), env=self.env | env, capture_output=True, text=True, timeout=300)

    def stand_in_for_python(self):
        write_python(self.path("/opt/stand-in"))
        self.env |= {"FEDWATT_PYTHON": "/opt/stand-in/python", "NOTES": str(self.folder / "notes")}

    def pip_calls(self):
        return re.findall(r"^pip (?!--version)(.*)", (self.folder / "notes").read_text(), re.MULTILINE)

    def verify(self, unit, max_exposure=25):
        result = self.run("systemd-analyze", "verify", unit)
        assert "fedwatt" not in succeeded(result)  # an unknown key is only a warning
        succeeded(self.run("systemd-analyze", "security", "--offline=true", f"--threshold={max_exposure}", unit))

    def service(self, unit):
        """The unit's user and command, as systemd itself parses them."""
        dump = succeeded(self.run("systemd-analyze", "verify", unit, SYSTEMD_LOG_LEVEL="debug"))
        dump = dump[dump.index(f"Unit {unit}:") :]
        line = re.search(r"Command Line: (.*)", dump)[1]
        words = [
            codecs.escape_decode(re.sub(r"\\(.)", _unescaped, quoted).encode())[0].decode() if quoted else plain
            for quoted, plain in re.findall(r'"((?:\\.|[^"])+)"|(\S+)', line)
        ]
        # systemd expands variables only when it starts the command.
        assert not any("$" in word.replace("$$", "") for word in words)
        return re.search(r"\bUser: (.*)", dump)[1], [word.replace("$$", "$") for word in words]


def _unescaped(match):
    return match[1] if match[1] in "$`" else match[0]
