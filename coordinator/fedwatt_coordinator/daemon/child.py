"""A task's own process, which the service starts as `python -m fedwatt_coordinator.daemon.child`.

It serves the task's latest run, and tells the service its `Outcome`. A process that ends without one has crashed, or
was stopped from outside. What it prints goes to the task's log.
"""

import logging
import os
import re
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from fedwatt_common import logs
from fedwatt_common.allocator import use_one_heap
from fedwatt_common.console import stopping_on_signals
from fedwatt_common.garbage import keep_collections_short
from fedwatt_common.user_code import summary
from fedwatt_coordinator.daemon.folder import ServiceFolder
from fedwatt_coordinator.daemon.originals import Originals
from fedwatt_coordinator.daemon.process import Job, Outcome
from fedwatt_coordinator.dispatch.pipes import PipePort
from fedwatt_coordinator.service.coordinator import TaskCoordinator
from fedwatt_wire import FedwattError

log = logging.getLogger("fedwatt_coordinator.daemon.child")  # as `__name__` is "__main__"

_ANOTHER_OUT = re.compile("choose (a new folder for|another) --out")  # advice that only a user of `serve` can follow


def _serve(job: Job, port: PipePort) -> str | None:
    """Serve the run. Return the stop rule that was met, or None if the process was stopped first."""
    folder = ServiceFolder(job.service_dir)
    os.chdir(folder.path)  # the working folder of a user's parts
    entry = folder.queue.get(job.name)
    out = folder.latest_run(entry)
    log.info("serving %s, on %s", out, time.strftime("%Y-%m-%d"))
    Originals(folder.inputs / entry.inputs).follow()
    coordinator = TaskCoordinator(
        folder.task_of(entry),
        out,
        port,
        name=entry.name,
        service_dir=folder.path,
        is_broker_new=job.is_broker_new,
        summary_path=job.summary_path,
        stays_finished=job.stays_finished,
    )
    with stopping_on_signals(coordinator.stop):
        return coordinator.serve()


def _outcome_of(job: Job, port: PipePort) -> Outcome | None:
    try:
        reason = _serve(job, port)
    except FedwattError as error:
        message = _ANOTHER_OUT.sub("submit the task under a new name", str(error))
        log.error("%s", message)
        return Outcome(message, has_failed=True)
    except BaseException as error:  # a user's part may also raise SystemExit
        log.exception("the task has failed")
        return Outcome(summary(error), has_failed=True)
    return None if reason is None else Outcome(reason)


def main() -> None:
    """Take the descriptors of two pipes as arguments: that for the job and its outcome, and that to the dispatcher."""
    use_one_heap()
    keep_collections_short()
    control, pipe = (Connection(int(argument)) for argument in sys.argv[1:])
    with suppress(EOFError, OSError):  # the service has died
        job: Job = control.recv()
        logs.to_stderr(job.log_format)
        control.send(_outcome_of(job, PipePort(pipe, has_aggregators=job.has_aggregators)))
    sys.stdout.flush()
    os._exit(0)  # Python's own shutdown would wait for any thread that a user's part has left


if __name__ == "__main__":
    main()
