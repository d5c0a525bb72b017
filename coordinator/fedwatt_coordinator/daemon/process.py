"""Starts, watches and ends the process of one task, from the service's side. `child.py` is the other side."""

import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path

from fedwatt_common import console
from fedwatt_coordinator.dispatch.dispatcher import Dispatcher
from fedwatt_coordinator.dispatch.pipes import TaskPipe
from fedwatt_coordinator.service.health import MAX_SILENT_S

STOP_WITHIN_S = 5.0  # after SIGTERM; then the process is killed
MAX_HOLDING_S = 20.0  # how long a process that has stopped handling its messages may keep devices from other tasks
MAX_DETAIL_CHARS = 2000
# Kills a process group once its own standard input closes, which happens even if the service is killed. Being a process
# of its own, it works on a task that is suspended or holds Python's lock, and on whatever a user's part has started.
_GUARD = 'read _; kill -s KILL -- "-$0"'


@dataclass(frozen=True)
class Job:
    """What a task's process is told. It finds the task by its `name` in the queue of `service_dir`.

    Attributes:
        is_broker_new: Whether the broker may have only just started, so that devices are yet to reconnect.
        summary_path: The folder in which to describe the task for the page that browsers open, if there is one.
        has_aggregators: Whether aggregators carry the devices' files.
        stays_finished: Whether to only send out the final model of a run that had finished.
    """

    service_dir: Path
    name: str
    log_format: str
    is_broker_new: bool
    summary_path: Path | None
    has_aggregators: bool
    stays_finished: bool


@dataclass(frozen=True)
class Outcome:
    """How a run ended: `reason` is the stop rule that it met or, if it `has_failed`, its error."""

    reason: str
    has_failed: bool = False

    def __post_init__(self) -> None:  # so that it fits into the pipe, which is read only once the process has ended
        object.__setattr__(self, "reason", self.reason[:MAX_DETAIL_CHARS].encode(errors="replace").decode())


class TaskProcess:
    """A task's process, in a process group of its own, and its pipe to the dispatcher.

    Attributes:
        outcome: What the process reported, once it has ended. None if it crashed, or was stopped.
        stays_finished: Whether it only sends out the final model of a run that had finished.
        has_hung: Whether it was killed for not handling its messages.
    """

    def __init__(self, job: Job, dispatcher: Dispatcher, run_path: Path, log_path: Path) -> None:
        self.run_path, self.started_unix_s = run_path, time.time()
        self.stays_finished = job.stays_finished
        (self._control, its_control), (pipe, its_pipe) = Pipe(), Pipe()
        self._control.send(job)
        with its_control, its_pipe, log_path.open("ab") as log:
            descriptors = its_control.fileno(), its_pipe.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", f"{__package__}.child", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=descriptors,
                cwd=log_path.parent,  # Python imports from there, so it must hold no one's Python files
                env=console.child_environment(),
                start_new_session=True,
            )
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._pipe, self._kill_s = TaskPipe(dispatcher, pipe), math.inf
        self.outcome: Outcome | None = None
        self.has_hung = False

    @property
    def is_stopping(self) -> bool:
        return self._kill_s < math.inf

    @property
    def cause(self) -> str:
        """How a process ended that has no `outcome`, such as "was killed by signal 9"."""
        status = self._process.returncode
        if self.has_hung:
            return "hung"
        if self._pipe.is_faulty:
            return "made a request that failed, as the service's log shows"
        if status == 0:
            return "was stopped, or exited"
        return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"

    def stop(self) -> None:
        """Ask the process to leave a run that can be resumed. `poll` kills it if that takes too long."""
        if not self.is_stopping:
            self._kill_s = time.monotonic() + STOP_WITHIN_S
            self._process.terminate()
            self._process.send_signal(signal.SIGCONT)

    def poll(self) -> bool:
        """Pass the process's messages on, and kill it if need be. Return whether it has ended; then `close` it."""
        self._pipe.pump()
        silent_s = self._pipe.silent_s
        if self._pipe.is_stuck or silent_s > MAX_SILENT_S or (silent_s > MAX_HOLDING_S and self._pipe.holds_devices):
            self.has_hung = True
        if self.has_hung or self._pipe.is_faulty or time.monotonic() >= self._kill_s:
            self._process.kill()
        return self._process.poll() is not None

    def close(self) -> None:
        """Kill what is left of the process group, free the task's devices, and read its `outcome`."""
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self._pipe.close()
        with self._control, suppress(EOFError, OSError):
            self.outcome = self._control.recv() if self._control.poll() else None
