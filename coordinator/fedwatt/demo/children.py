"""Runs the demo's broker and agents as child processes that end with the demo, even if the demo is killed."""

import subprocess
import sys
from pathlib import Path

from fedwatt_common import console
from fedwatt_wire import FedwattError


class Children:
    """The demo's child processes, each of which logs to a file in `log_folder`."""

    def __init__(self, log_folder: Path) -> None:
        self._log_folder = log_folder
        self._running: dict[str, subprocess.Popen[str]] = {}

    def start(self, name: str, module: str, *arguments: object, broker_url: str = "") -> subprocess.Popen[str]:
        """Start `python -m module`, which must end when its standard input closes.

        The child gets its own process session, so that Ctrl-C reaches only the demo.
        """
        with (self._log_folder / f"{name}.log").open("w") as log:
            child = self._running[name] = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=self._log_folder,  # Python imports from there, so it must hold none of the user's files
                # The URL is no argument, as it may hold a password.
                env=console.child_environment() | {"FEDWATT_BROKER": broker_url},
                start_new_session=True,
            )
        return child

    def failure(self) -> FedwattError | None:
        """Return an error with the last log line of a child that has failed, or None if none has."""
        for name, child in list(self._running.items()):
            if child.poll():  # None while it runs, and 0 if it ended well
                lines = (self._log_folder / f"{name}.log").read_text().splitlines() or [f"status {child.returncode}"]
                return FedwattError(f"the demo's {name} stopped: {lines[-1]}")
        return None

    def close(self) -> None:
        """Kill the children. They keep nothing beyond the demo, so they need no time to finish."""
        for child in self._running.values():
            child.kill()
            child.communicate()
