"""Runs a fleet's Mosquitto as a child process, restarts it if it dies, and applies each change to `fleet.json`.

`fedwatt enroll` and `revoke` run in other processes. To tell them that their change is in force, the supervisor writes
the hash of `fleet.json` (the register) into the file `applied`, followed by the error if Mosquitto did not start.
"""

import ctypes
import logging
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from fedwatt_coordinator.fleet.folder import FleetFolder
from fedwatt_coordinator.fleet.mosquitto import CONFIG_FILE, CUSTOM_FOLDER
from fedwatt_coordinator.fleet.register import Register
from fedwatt_coordinator.fleet.reloading import await_reload, evict
from fedwatt_wire import FedwattError
from fedwatt_wire.files import blob_at, is_locked, lock_folder
from fedwatt_wire.rate_limited_log import RateLimitedLog
from fedwatt_wire.schema import as_text

log = logging.getLogger(__name__)

# How often the register is checked, the pause after a failure, how long Mosquitto may take to start, and how long a
# command waits for its change to be applied.
POLL_S, RETRY_S, START_WITHIN_S, APPLY_WITHIN_S = 0.25, 2.0, 20.0, 30.0
MAX_OPEN_FILES, START_TRIES = 100_000, 3
APPLIED_FILE = "applied"
ENVIRONMENT = {"MALLOC_TOP_PAD_": str(2**23)}  # otherwise glibc maps new memory for every chunk of a model
_PR_SET_PDEATHSIG = 1  # Linux's prctl option that sends a process a signal when its parent dies
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def find_mosquitto() -> str | None:
    """Return the path of the Mosquitto program, which distributions put in a folder that users' PATH may lack."""
    return shutil.which("mosquitto", path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/usr/local/sbin")


def _prepare_child() -> None:
    """Make the broker die with this process, and raise its limit on open files, of which each device takes one.

    A broker that lived on would keep the port, and would learn of no more revocations.
    """
    if _prctl:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, MAX_OPEN_FILES), hard))


class _KilledError(FedwattError):
    """Mosquitto was killed by a signal as it started. Unlike a bad setting, that is worth another try."""


def _launch(folder: FleetFolder) -> "subprocess.Popen[str]":
    """Start Mosquitto, and return its process once it is listening."""
    if not (program := find_mosquitto()):
        raise FedwattError("Mosquitto is not installed; run `sudo apt install mosquitto`, or give a --broker")
    process = subprocess.Popen(
        [program, "-c", folder.broker_folder / CONFIG_FILE],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,  # Ctrl-C must not reach the broker, which still carries our last messages
        preexec_fn=_prepare_child,
        env=ENVIRONMENT | dict(os.environ),
    )
    lines, errors = map(as_text, process.stdout or ()), []
    # Read Mosquitto's log until it says that it is running. The log ends early if it exits, or if the timer kills it.
    start_s, deadline = time.monotonic(), threading.Timer(START_WITHIN_S, process.kill)
    deadline.start()
    for line in lines:
        if line.endswith(" running"):
            deadline.cancel()
            threading.Thread(target=_log_errors, args=[lines], daemon=True).start()
            return process
        if "error" in line.lower():
            errors.append(line)
    is_late = time.monotonic() - start_s >= START_WITHIN_S
    deadline.cancel()
    if (status := process.wait()) < 0 and not is_late:
        raise _KilledError(f"Mosquitto was ended by signal {-status} as it started; see the system's log for why")
    cause = " ".join(errors[:2]) or "it never logged that it runs"
    if "Websockets support not available" in cause:
        fix = "install a build that has WebSockets, such as Debian's, or run `fedwatt init --wss-port 0`"
    elif re.search("in use|denied|listen", cause):
        fix = "if a port is taken or needs root, choose another with `fedwatt init --port` or `--wss-port`"
    else:
        fix = f"check the files in {folder.broker_folder / CUSTOM_FOLDER}"
    raise FedwattError(f"Mosquitto did not start ({cause}); {fix}")


def _log_errors(lines: Iterator[str]) -> None:
    """Pass Mosquitto's errors on to our log. Reading all its output also keeps it from blocking on a full pipe."""
    limited_log = RateLimitedLog(log)
    for line in lines:
        if "error" in line.lower():
            limited_log.warn("error", f"Mosquitto: {line}")


def _start(folder: FleetFolder) -> "subprocess.Popen[str]":
    """Launch Mosquitto, and try again if it is killed as it starts."""
    for _ in range(START_TRIES - 1):
        with suppress(_KilledError):
            return _launch(folder)
    return _launch(folder)


def _revoked_users(register: Register) -> set[str]:
    return {user for member in register.revoked_certificate_holders for user in member.users}


def _addresses(register: Register) -> object:
    return register.hosts, register.port, register.wss_port


class Supervisor:
    """Keeps the fleet's broker running and up to date, from a thread of its own."""

    def __init__(self, folder: FleetFolder) -> None:
        self._folder, self._stopping = folder, threading.Event()
        self._process: subprocess.Popen[str] | None = None
        self._register: Register | None = None
        self._stamp: object = None  # the register file's inode and time when it was last applied

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the broker for the length of a `with` block, which is entered once it is listening."""
        self._folder.register()  # raises an error if there is no fleet
        taken = "this fleet's broker is running already, in `fedwatt broker` or `fedwatt serve`"
        with lock_folder(self._folder.broker_folder, taken):
            started: Future[None] = Future()
            # Linux kills the child when the thread that started it ends, so one lasting thread does every start.
            thread = threading.Thread(target=self._supervise, args=[started], daemon=True)
            thread.start()
            try:
                started.result()
                yield
            finally:
                self._stopping.set()
                thread.join()

    def _supervise(self, started: "Future[None]") -> None:
        """Start the broker, report in `started` how that went, and keep the broker up to date until told to stop."""
        try:
            self._synchronise()
        except (FedwattError, OSError) as error:
            started.set_exception(error)
            self._stopping.set()
        else:
            started.set_result(None)
        limited_log = RateLimitedLog(log)
        while not self._stopping.wait(POLL_S):
            try:
                self._synchronise()
            except (FedwattError, OSError) as error:
                limited_log.warn("start", str(error))
                self._stopping.wait(RETRY_S)
        self._stop_process()

    def _stop_process(self) -> None:
        if self._process:
            self._process.kill()  # it has no state to save
            self._process.wait()
        self._process = None

    def _synchronise(self) -> None:
        """Start the broker if it is not running, and reload or restart it if the register has changed."""
        if self._process and (status := self._process.poll()) is not None:
            log.warning("Mosquitto ended with status %d; starting it again", status)
            self._process = None
        if not self._folder.register_file.exists():
            raise FedwattError(f"{self._folder.path}: the fleet is no longer here; put it back, or restart the broker")
        stat = self._folder.register_file.stat()
        stamp = stat.st_ino, stat.st_mtime_ns
        if stamp == self._stamp:
            self._process = self._process or _start(self._folder)
            return
        sha256, old = blob_at(self._folder.register_file).sha256, self._register
        new = self._folder.configure_broker()
        if old and _addresses(old) != _addresses(new):  # a reload opens no ports
            self._stop_process()
        if self._process and old:
            authority = self._folder.authority()
            self._process.send_signal(signal.SIGHUP)  # makes Mosquitto reload its files
            await_reload(authority, new)
            # In Mosquitto 2.0, a reload does not change which certificates a WebSocket listener accepts.
            if not evict(authority, new, _revoked_users(new) - _revoked_users(old)):
                log.info("restarting Mosquitto, as a reload has not cut the revoked devices off on every listener")
                self._stop_process()
        if not self._process:
            try:
                self._process = _start(self._folder)
            except FedwattError as error:
                self._folder.write(self._folder.broker_folder / APPLIED_FILE, f"{sha256}{error}".encode())
                raise
            log.info("Mosquitto serves %s, for %d enrolled devices", new.url(), len(new.devices))
        self._register, self._stamp = new, stamp
        self._folder.write(self._folder.broker_folder / APPLIED_FILE, sha256.encode())


def await_broker(folder: FleetFolder) -> bool:
    """Wait until the supervised broker has applied the register as it is now. Return False if none is running."""
    deadline_s, applied = time.monotonic() + APPLY_WITHIN_S, folder.broker_folder / APPLIED_FILE
    # Any later state of the register holds the change too. While browsers are joining, the latest is seldom in force.
    hashes = set()
    while is_locked(folder.broker_folder):
        hashes.add(sha256 := blob_at(folder.register_file).sha256)
        if applied.exists() and (answer := applied.read_text("utf-8"))[: len(sha256)] in hashes:
            if error := answer[len(sha256) :]:
                raise FedwattError(error)
            return True
        if time.monotonic() > deadline_s:
            raise FedwattError("the running broker has not applied the fleet folder's settings; restart it")
        time.sleep(POLL_S / 5)
    return False
