"""Runs aggregators on the coordinator's machine, as child processes that are restarted if they die or hang."""

import logging
import os
import selectors
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, islice
from pathlib import Path

from fedwatt_agent.cli.access import Access
from fedwatt_common import console, logs
from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.page import LOOPBACK
from fedwatt_coordinator.fleet.supervisor import await_broker
from fedwatt_coordinator.service.remote.exchange import LOCAL_FOLDER, shared_folder
from fedwatt_wire import FedwattError
from fedwatt_wire.identity import SUFFIX

log = logging.getLogger(__name__)

IDENTITIES_FOLDER = "aggregators"  # in a fleet's folder
MIN_RESTART_S, MAX_RESTART_S = 0.25, 30.0  # the wait doubles each time that one ends within the longer time
MAX_FIRST_TRIES = 3
HUNG_S = 60.0  # without a sign of life on its standard output, after which one is killed
STOP_S = 2.0  # after which one that has been told to stop is killed


@contextmanager
def local_aggregators(number: int, parent: Path, access: Access, fleet: FleetFolder | None) -> Iterator[None]:
    """Run `number` aggregators for the length of a `with` block, with their folders in `parent`.

    They connect as the coordinator does by `access`, or with identities of their own from the `fleet`. The block begins
    once all have tried to connect, so that they share the first round. First, any updates and sums that an earlier
    coordinator's aggregators have left in `parent` are deleted.
    """
    for pattern in Path(LOCAL_FOLDER, "local-*", "runs"), shared_folder(Path(LOCAL_FOLDER), "*"):
        for stale in parent.glob(str(pattern)):
            shutil.rmtree(stale, ignore_errors=True)
    if not number:
        yield
        return
    names = list(islice(_names(fleet), number))
    # The URL is no argument, as it may hold a password.
    url = access.broker or (fleet.register().url(host=LOOPBACK) if fleet else "")
    environment = console.child_environment() | {
        "FEDWATT_BROKER": url,
        "FEDWATT_IDENTITY": "",
        "FEDWATT_LOG_FORMAT": logs.format_in_use(),
    }
    if fleet:
        _enroll(fleet, names)
    with ExitStack() as stack:
        children = []
        for name in names:
            options = [*access.arguments(), *(["--identity", str(_identity(fleet, name))] if fleet else [])]
            children.append(child := _Child(name, parent.absolute() / LOCAL_FOLDER / name, options, environment))
            stack.callback(child.stop)
        for child in children:
            child.wait_until_started()
        yield


def _names(fleet: FleetFolder | None) -> Iterator[str]:
    """Return local-1, local-2 and so on, but no name that the fleet has given to anyone else."""
    taken: set[str] = set()
    if fleet:
        register = fleet.register()
        own = {name for name in register.aggregators if _identity(fleet, name).is_file()}
        taken = {*register.enrolled, *register.unused_codes, *register.unused_links, *register.invitations} - own
    return (name for number in count(1) if (name := f"local-{number}") not in taken)


def _identity(fleet: FleetFolder, name: str) -> Path:
    return fleet.path.absolute() / IDENTITIES_FOLDER / f"{name}{SUFFIX}"


def _enroll(fleet: FleetFolder, names: list[str]) -> None:
    """Enrol those of the aggregators that are new or have been revoked."""
    if new := [name for name in names if name not in fleet.register().aggregators]:
        fleet.enroll(new, fleet.path / IDENTITIES_FOLDER, as_aggregators=True)
        await_broker(fleet)


class _Child:
    """Keeps one aggregator running, from a thread. It ends when its standard input closes, and so with its parent."""

    def __init__(self, name: str, folder: Path, options: list[str], environment: dict[str, str]) -> None:
        self._name, self._folder, self._environment = name, folder, environment
        self._arguments = ["aggregator", "--local", "--id", name, "--state", str(folder), *options]
        self._process: subprocess.Popen[bytes] | None = None
        self._has_started = False
        self._lock, self._is_settled, self._is_stopping = threading.Lock(), threading.Event(), threading.Event()
        threading.Thread(target=self._keep_running, name=f"aggregator {name}", daemon=True).start()

    def wait_until_started(self) -> None:
        self._is_settled.wait()
        if not self._has_started:
            raise FedwattError(f"the aggregator {self._name} cannot start; its error is above")

    def stop(self) -> None:
        """End the aggregator, and delete its folder if that was its own."""
        with self._lock:
            self._is_stopping.set()
        if process := self._process:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_S)
            process.kill()
            process.wait()
        if self._has_started:
            shutil.rmtree(self._folder, ignore_errors=True)
        with suppress(OSError):  # others may still be in it
            self._folder.parent.rmdir()

    def _keep_running(self) -> None:
        failures = 0
        while True:
            started_s = time.monotonic()
            outcome = self._run_once()
            failures = failures + 1 if time.monotonic() - started_s < MAX_RESTART_S else 1
            if self._is_stopping.is_set():
                return
            if failures >= MAX_FIRST_TRIES:
                self._is_settled.set()
            log.warning("the aggregator %s %s; starting it again", self._name, outcome)
            if self._is_stopping.wait(min(MIN_RESTART_S * 2 ** min(failures - 1, 16), MAX_RESTART_S)):
                return

    def _run_once(self) -> str:
        """Run the aggregator until it ends, and say how it did. It gets its own session, so that Ctrl-C misses it."""
        command, pipe = [sys.executable, "-m", "fedwatt", *self._arguments], subprocess.PIPE
        with self._lock:
            if self._is_stopping.is_set():
                return "was not started"
            try:
                cwd = self._folder.parent  # Python imports from there, so it must hold none of the user's files
                cwd.mkdir(0o700, parents=True, exist_ok=True)
                process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, cwd=cwd, env=self._environment, start_new_session=True
                )
            except OSError as error:
                return f"could not be run ({error.strerror})"
            self._process = process
        with process, selectors.PollSelector() as output:
            assert process.stdout
            output.register(process.stdout, selectors.EVENT_READ)
            while os.read(process.stdout.fileno(), 1024):
                self._has_started = True
                self._is_settled.set()
                if not output.select(HUNG_S):
                    process.kill()
                    return f"has hung for {HUNG_S:g} s"
            return f"has ended with status {process.wait()}"
