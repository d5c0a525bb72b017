"""An earlier release, unpacked from this repository's history and run with today's dependencies."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.fleet import command

RELEASE_0_1_0 = "9c71ec0"
_REPOSITORY = Path(__file__).parents[2]
_SOURCE_FOLDERS = ("coordinator", "edge_agent", "export", "power_profiles")
_PROGRAMS = {"fedwatt": "-m fedwatt_coordinator", "fedwatt-agent": "-m fedwatt_agent", "python": ""}


def has_commit(commit):
    """False in a shallow clone or a source archive."""
    try:
        found = subprocess.run(["git", "cat-file", "-e", f"{commit}^{{commit}}"], cwd=_REPOSITORY, capture_output=True)
    except FileNotFoundError:
        return False
    return found.returncode == 0


def unpack(commit, folder):
    """Write the source of a commit into a folder."""
    archive = subprocess.check_output(["git", "archive", commit, *_SOURCE_FOLDERS], cwd=_REPOSITORY)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def python_path(folder):
    """Return the PYTHONPATH under which the source in a folder is run."""
    return os.pathsep.join(str(folder / name) for name in _SOURCE_FOLDERS)


class Release:
    """The commands of `commit`, as scripts in the folder `programs`."""

    def __init__(self, commit, folder):
        unpack(commit, folder)
        self.programs = folder / "bin"
        self.programs.mkdir()
        search_path = shlex.quote(python_path(folder))
        for name, arguments in _PROGRAMS.items():
            script = self.programs / name
            script.write_text(
                f'#!/bin/sh\nexport PYTHONPATH={search_path}\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
            )
            script.chmod(0o755)
        # Otherwise every test would compare today's code with itself.
        imported = command("python", "-c", "import fedwatt_wire; print(fedwatt_wire.__file__)", programs=self.programs)
        assert Path(imported.stdout.strip()).is_relative_to(folder)

    def operate(self, *arguments, cwd):
        """Run a `fedwatt` command to its end, and return its JSON."""
        result = command("fedwatt", *arguments, "--json", programs=self.programs, cwd=cwd)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def serve(self, fleet):
        return fleet.start(self.programs / "fedwatt", "serve", "task.toml", "--out", fleet.run)

    def agent(self, fleet, name, *options):
        return fleet.agent(name, *options, programs=self.programs)
